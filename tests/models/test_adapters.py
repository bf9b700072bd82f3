from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from vllm.multimodal.inputs import MultiModalKwargsItem, PlaceholderRange

from scripts.architectures import LISTED, PAGE, table
from tests.checkpoints import GENERATORS
from tests.models.families import FAMILIES
from vllm_tofu.integration.carrier import field
from vllm_tofu.integration.prompts import RenderedPrompt
from vllm_tofu.models import adapter_for
from vllm_tofu.models.generic import Generic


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
    for_benchmarks = {"internvl-8b-proportions", "qwen3-vl-8b-proportions", "qwen3-vl-8b-widths"}
    assert set(GENERATORS) - rows == for_benchmarks | {"internvl-8b", "qwen3-vl-8b"}


@pytest.mark.slow
@pytest.mark.skipif(not version("vllm").startswith("0.32."), reason="the list is of this release")
def test_the_docs_list_the_registrys_architectures():
    assert LISTED.search(PAGE.read_text(encoding="utf-8"))[0] == table()


def test_words_among_an_unknown_models_rows_are_layout():
    item = MultiModalKwargsItem({"pixel_values_videos": field(torch.zeros(2, 3, 4, 4))})
    data = {
        "prompt_token_ids": [1, 70, 9, 9, 9, 70, 9, 9, 9, 2],
        "mm_placeholders": {"video": [PlaceholderRange(1, 8)]},
        "mm_kwargs": {"video": [item]},
        "mm_hashes": {"video": ["clip"]},
    }
    (slot,) = RenderedPrompt(data, ("video",)).slots
    layout = Generic(None).layout(None, slot.item, torch.ones(8, 4))
    assert layout.nonzero().flatten().tolist() == [0, 4]
