from importlib.metadata import version
from types import SimpleNamespace

import pytest

from scripts.architectures import LISTED, PAGE, table
from tests.checkpoints import GENERATORS
from tests.models.families import FAMILIES
from vllm_tofu.models import adapter_for


@pytest.mark.parametrize(
    ("model", "holds"),
    [
        ("OpenGVLab/InternVL2-4B", True),
        ("OpenGVLab/InternVL2-8B", True),
        ("/models/internvl2-8b/", True),
        ("/hub/models--OpenGVLab--InternVL2-8B/snapshots/0a1b2c", True),
        ("OpenGVLab/InternVL2_5-8B", False),
        ("OpenGVLab/InternVL2-26B", False),
        ("OpenGVLab/InternVL2-40B", False),
        ("OpenGVLab/InternVL2-8B-MPO", False),
        ("acme/medical-InternVL2-8B", False),
        ("/runs/InternVL2-8B/step-500", False),
    ],
)
def test_the_papers_rule_is_for_the_two_models_where_it_held(model, holds):
    config = SimpleNamespace(architecture="InternVLChatModel", model=model)
    assert adapter_for(config).paper_rule_holds is holds


def test_an_unknown_architecture_fuses_nothing_until_it_is_confirmed():
    assert adapter_for(SimpleNamespace(architecture="Unheard")).modalities == ()


def test_every_checkpoint_has_a_row_in_the_matrix():
    rows = {family.checkpoint for family in FAMILIES}
    assert set(GENERATORS) - rows == {"internvl-8b-proportions"}


@pytest.mark.slow
@pytest.mark.skipif(not version("vllm").startswith("0.32."), reason="the list is of this release")
def test_the_docs_list_the_registrys_architectures():
    assert LISTED.search(PAGE.read_text(encoding="utf-8"))[0] == table()
