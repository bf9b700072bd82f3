"""The offline `LLM`, with its core in another process, as by default."""

import pytest
from PIL import Image

from tests.checkpoints import checkpoint
from tests.server import PICTURES
from tests.serving.support import cold, same

pytestmark = [pytest.mark.serving, pytest.mark.slow]


@pytest.fixture(scope="module")
def llm():
    from vllm import LLM

    engine = LLM(
        str(checkpoint("internvl")),
        trust_remote_code=True,
        dtype="float32",
        enforce_eager=True,
        served_model_name="offline",
        additional_config={"tofu": {"keep": 0.4}},
    )
    yield engine
    engine.llm_engine.engine_core.shutdown()


def sampling(**extra_args):
    from vllm import SamplingParams

    return SamplingParams(max_tokens=6, temperature=0, logprobs=0, extra_args=extra_args)


def logprobs_of(output):
    return [next(iter(step.values())).logprob for step in output.outputs[0].logprobs]


def tokens_counted():
    from prometheus_client import REGISTRY

    return REGISTRY.get_sample_value(
        "tofu_visual_tokens_out_total", {"model_name": "offline", "preset": ""}
    )


def test_chat_answers_as_the_server_does(llm, server):
    before, messages = tokens_counted(), server.body(PICTURES[:2])["messages"]
    outputs = llm.chat([messages] * 2, [sampling(), sampling(tofu_tau=0.9)])
    for output, settings in zip(outputs, [{"keep": 0.4}, {"tau": 0.9}], strict=True):
        served = server.chat(PICTURES[:2], tofu=settings, **cold())
        assert len(output.prompt_token_ids) == served["usage"]["prompt_tokens"]
        assert output.tofu["images"] == served["tofu"]["images"]
        assert logprobs_of(output) == same(served)
    assert tokens_counted() - before == sum(output.tofu["tokens_out"] for output in outputs)


def test_generate_caches_until_a_reset(llm):
    def was_cached():
        image, text = llm.generate([prompt, "Only text."], sampling())
        assert not hasattr(text, "tofu")
        return image.tofu["images"][0]["cached"]

    prompt = {
        "prompt": "<image>\nDescribe.",
        "multi_modal_data": {"image": Image.open(PICTURES[3])},
    }
    assert [was_cached(), was_cached()] == [False, True]
    llm.llm_engine.reset_encoder_cache()
    assert not was_cached()


def test_prompts_can_be_queued_while_scheduling_is_paused(llm, server):
    llm.sleep(level=0)
    llm.enqueue_chat(server.body(PICTURES[4:5])["messages"], sampling())
    llm.wake_up(tags=["scheduling"])
    (output,) = llm.wait_for_completion()
    assert output.tofu["tokens_out"] < output.tofu["tokens_in"]


def test_a_bad_setting_is_named(llm):
    with pytest.raises(Exception, match="tofu_tau must be"):
        llm.generate("Text.", sampling(tofu_tau=float("nan")))
