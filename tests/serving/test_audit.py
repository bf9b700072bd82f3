"""The audit, on a real server that draws every reduced request."""

import json

import pytest

from tests.checkpoints import checkpoint, serve_flags
from tests.server import PICTURES, serve
from tests.serving.support import (
    cold,
    eventually,
    logprobs,
    lora_flags,
    picture,
    same,
    saved,
)
from vllm_tofu.measure.divergence import divergence

pytestmark = pytest.mark.serving
PRESETS = {
    "whole": {"tau": 1},
    "harsh": {"tau": 0.5},
    "mild": {"tau": 0.9},
    "plain": {"tau": "off"},
}
OUTCOMES = ("same", "different", "dropped")


def audited_server(*flags):
    config = json.dumps({"audit": 1, "presets": PRESETS})
    return serve(
        checkpoint("internvl"),
        *serve_flags("internvl"),
        *("--served-model-name", "tiny", *PRESETS, "--tofu-config", config),
        *("--dtype", "float32", "--max-model-len", 1024, "--max-num-seqs", 1),
        *("--limit-mm-per-prompt.video", 0, "--enable-prompt-tokens-details", *flags),
    )


@pytest.fixture(scope="module")
def audited():
    with audited_server() as server:
        yield server


def figures(server):
    counts = [server.metric("tofu_audit_requests_total", outcome=outcome) for outcome in OUTCOMES]
    return [*counts, server.metric("tofu_audit_divergence_sum")]


def audit_of(server, send):
    """What `send` returned, the audit's outcome, and its divergence."""
    before, reply = figures(server), send()
    eventually(lambda: sum(figures(server)[:3]) > sum(before[:3]))
    *counts, found = (new - old for new, old in zip(figures(server), before, strict=True))
    assert sum(counts) == 1
    return reply, OUTCOMES[counts.index(1)], found


@pytest.mark.parametrize("stream", [False, True])
def test_it_reads_nothing_at_tau_one_and_much_under_a_harsh_rule(audited, stream):
    def under(model):
        return audit_of(
            audited, lambda: audited.post(PICTURES[:1], model=model, stream=stream, **cold())
        )[1:]

    assert under("whole") == ("same", pytest.approx(0, abs=1e-3))
    outcome, found = under("harsh")
    assert outcome == "different" and found > 0.1
    assert audited.metric("tofu_audit_divergence_sum", preset="whole") < 0.002


def test_it_is_the_divergence_along_stocks_answer(audited):
    """Both read the first token from the same prompt, so the API alone gives the figure."""

    def first_token(model):
        options = {"top_logprobs": 20, "max_tokens": 1, "return_tokens_as_token_ids": True}
        reply = audited.chat(PICTURES[1:2], model=model, **cold() | options)
        rivals = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return [{rival["token"]: rival["logprob"] for rival in rivals}]

    mild, _, found = audit_of(audited, lambda: first_token("mild"))
    assert found == pytest.approx(divergence(first_token("plain"), mild), abs=1e-3) != 0


def test_it_stays_out_of_answers_usage_and_savings(audited):
    names = ["tofu_visual_tokens_in_total", "tofu_requests_total", "tofu_answer_tokens_count"]
    before, tenant = list(map(audited.metric, names)), cold()
    first, *_ = audit_of(audited, lambda: audited.chat([picture(1)], model="mild", **tenant))
    gained = [audited.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert gained == [first["tofu"]["tokens_in"], 1, 1]
    again, *_ = audit_of(audited, lambda: audited.chat([picture(1)], model="mild", **tenant))
    assert (logprobs(again), again["usage"]["total_tokens"]) == (
        same(first),
        first["usage"]["total_tokens"],
    )

    def cached_for(fields):
        usage = audited.chat([picture(1)], model="plain", **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    # Stock's prompt was read under the tenant's salt, and under no other.
    assert cached_for({}) == 0 < cached_for(tenant)
    assert "Describe" not in audited.log.read_text()


def test_a_prompt_that_fits_only_when_reduced_is_dropped(audited):
    images = [*map(picture, range(4))]
    reply, outcome, _ = audit_of(audited, lambda: audited.chat(images, model="harsh"))
    assert reply["usage"]["prompt_tokens"] + saved(reply) > 1024
    assert outcome == "dropped"


def test_it_waits_while_the_server_is_busy_and_what_is_too_much_is_dropped(audited):
    """The one seat is taken until the batch's last prompt is done."""
    before, body = figures(audited), audited.body([picture(2, (224, 224))], model="mild", **cold())
    body["messages"] = [body["messages"]] * 12
    assert audited.http.post("/v1/chat/completions/batch", json=body).status_code == 200
    eventually(lambda: sum(figures(audited)[:3]) == sum(before[:3]) + 12)
    assert figures(audited)[2] - before[2] == 4


@pytest.mark.slow
def test_it_uses_the_requests_lora(tmp_path):
    with audited_server(*lora_flags(tmp_path), "--tofu-config.tau", 1) as server:
        tenant = cold()
        _, outcome, _ = audit_of(server, lambda: server.chat(PICTURES[:1], model="tuned", **tenant))
        assert outcome == "same"

        def cached_for(model):
            usage = server.chat(PICTURES[:1], tofu={"tau": "off"}, model=model, **tenant)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert cached_for("tiny") == 0 < cached_for("tuned")
