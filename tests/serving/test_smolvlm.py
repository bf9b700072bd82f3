"""Real weights."""

import pytest

from tests.server import PICTURES, serve
from tests.serving.support import saved

pytestmark = pytest.mark.serving
LIMIT = 2048
PROFILED = {"mm_processor_kwargs": {"size": {"longest_edge": 1536}}}


@pytest.fixture(scope="module")
def smolvlm():
    with serve(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        # A processor without bfloat16 would take minutes to emulate it.
        *("--max-model-len", LIMIT, "--dtype", "float32"),
        *("--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}'),
        "--trust-request-mm-kwargs",
        "--skip-mm-profiling",
    ) as server:
        yield server


def answer(reply):
    return reply["choices"][0]["message"]["content"]


def ask(smolvlm, tofu, **body):
    return smolvlm.chat([PICTURES[2]], "Which vitamin is this?", tofu, max_tokens=12, **body)


def test_tau_one_is_stock(smolvlm):
    stock, unmerged = ask(smolvlm, {"tau": "off"}), ask(smolvlm, {"tau": 1})
    assert (answer(unmerged), unmerged["usage"]) == (answer(stock), stock["usage"])


def test_the_shipped_profile_thins_around_a_label_and_still_reads_it(smolvlm):
    before = smolvlm.metric("tofu_encoder_work_tokens_total")
    default = ask(smolvlm, {}, **PROFILED)
    work = default["tofu"]["encoder_work"] * default["tofu"]["tokens_in"]
    assert smolvlm.metric("tofu_encoder_work_tokens_total") - before == pytest.approx(work)
    assert default["tofu"]["rule"].startswith("profile:")
    assert default["tofu"]["encoder_work"] < 1
    assert "vitamin e" in answer(default).lower()


def test_the_shipped_profile_skips_most_of_a_plain_photo(smolvlm):
    default = smolvlm.chat([PICTURES[-1]], max_tokens=1, **PROFILED)
    assert saved(default) > default["tofu"]["tokens_in"] / 2


def test_image_splitting_switched_off(smolvlm):
    whole = {"mm_processor_kwargs": {"do_image_splitting": False}, "max_tokens": 1}
    assert smolvlm.chat([PICTURES[2]], **whole)["tofu"]["tokens_in"] == 64


@pytest.mark.slow
def test_a_prompt_too_long_for_stock_fits_once_fused(smolvlm):
    assert smolvlm.post(PICTURES, tofu={"tau": "off"}).status_code == 400
    prompt = smolvlm.chat(PICTURES, tofu={"keep": 0.4}, max_tokens=1)["usage"]["prompt_tokens"]
    padding = " a" * (LIMIT - prompt - 20)
    reply = smolvlm.chat(
        PICTURES, f"Describe.{padding}", {"keep": 0.4}, max_tokens=None, ignore_eos=True
    )
    assert (reply["usage"]["completion_tokens"], reply["usage"]["total_tokens"]) == (20, LIMIT)
