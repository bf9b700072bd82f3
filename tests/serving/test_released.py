"""A profile that release 0.1.0 made goes on giving the tokens and answers that it gave then."""

import json

import pytest

from tests.checkpoints import checkpoint
from tests.server import PICTURES, ROOT, serve
from tests.serving.support import logprobs

pytestmark = pytest.mark.serving
RELEASED = ROOT / "tests" / "released"
SERVED = list(map(json.loads, (RELEASED / "llava-served.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    profile = json.loads((RELEASED / "llava-profile.json").read_text())
    # Generated weights can differ in their last bits from one machine to the next.
    profile["model"] |= {"name": str(checkpoint("llava")), "weights": None}
    (path := tmp_path_factory.mktemp("released") / "profile.json").write_text(json.dumps(profile))
    flags = ["--dtype", "float32", "--max-model-len", 1024, "--tofu-config.profile", path]
    flags += ["--tofu-config.allow", "tau,keep,budget,scope,positions,method,seed"]
    with serve(checkpoint("llava"), *flags) as server:
        yield server


@pytest.mark.parametrize("then", SERVED, ids=lambda then: str(then["settings"]))
def test_the_same_tokens_and_answers(upgraded, then):
    # The changelog's step for those who want the cautious rule as it was.
    upgrades = then["rule"] == "cautious"
    settings = {"tau": 0.96, "positions": "keep"} if upgrades else then["settings"]
    now = upgraded.chat([PICTURES[0], PICTURES[2], PICTURES[5]], tofu=settings, logprobs=True)
    assert now["tofu"]["rule"] == ("fixed" if upgrades else then["rule"])
    assert [image["tokens_out"] for image in now["tofu"]["images"]] == then["tokens_out"]
    assert logprobs(now) == pytest.approx(then["logprobs"], abs=2e-3)
