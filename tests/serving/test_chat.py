"""Chat completions on a real server: settings, stats, caches and metrics."""

import pytest

from tests.server import PICTURES
from tests.serving.support import (
    at_once,
    cached,
    cold,
    events,
    eventually,
    logprobs,
    picture,
    same,
    saved,
)

pytestmark = pytest.mark.serving
TWO = PICTURES[:2]


@pytest.fixture(scope="module")
def stock(server):
    return server.chat(TWO, tofu={"tau": "off"}, **cold())


def test_off_takes_no_first_trip(server):
    before = server.metric("tofu_encode_seconds_count")
    reply = server.chat(TWO, tofu={"tau": "off"}, **cold())
    assert (reply["tofu"]["rule"], saved(reply), reply["tofu"]["encode_ms"]) == ("off", 0, 0)
    assert server.metric("tofu_encode_seconds_count") == before


def test_text_is_left_alone(server):
    before = server.metric("tofu_requests_total")
    assert "tofu" not in server.chat([], tofu={"keep": 0.1})
    assert server.metric("tofu_requests_total") == before


@pytest.mark.parametrize("scope", ["image", "request"])
def test_both_trips_at_tau_one_give_stock(server, stock, scope):
    reply = server.chat(TWO, tofu={"tau": 1, "scope": scope}, **cold())
    assert reply["tofu"]["encode_ms"] > 0
    assert reply["choices"][0]["message"] == stock["choices"][0]["message"]
    assert reply["usage"]["prompt_tokens"] == stock["usage"]["prompt_tokens"]
    assert logprobs(reply) == same(stock)


@pytest.mark.parametrize("scope", ["image", "request"])
@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({}, "cautious"),
        ({"tau": "paper"}, "paper"),
        ({"tau": 0.8}, "fixed"),
        ({"keep": 0.4}, "keep"),
        ({"budget": 100}, "budget"),
        ({"method": "random", "keep": 0.4}, "keep"),
    ],
)
def test_the_prompt_shrinks_by_what_is_reported(server, stock, settings, rule, scope):
    reply = server.chat(TWO, tofu=settings | {"scope": scope}, **cold())
    tofu, usage = reply["tofu"], reply["usage"]
    assert tofu["rule"] == rule
    assert stock["usage"]["prompt_tokens"] - usage["prompt_tokens"] == saved(reply) > 0
    unfused = stock["usage"]["prompt_tokens_details"]["multimodal_tokens"]["image"]
    assert usage["prompt_tokens_details"]["multimodal_tokens"] == {"image": unfused - saved(reply)}
    assert logprobs(reply) != same(stock)
    for sequence in tofu["images"] if scope == "image" else [tofu]:
        target = {"keep": 0.4 * sequence["tokens_in"], "budget": 100}.get(rule)
        if target:
            assert 0.95 * target <= sequence["tokens_out"] <= target


def test_vllms_kv_usage_falls(server):
    def usage_while_decoding(**tofu):
        eventually(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
        body = server.body(PICTURES, tofu=tofu, stream=True, max_tokens=2000, **cold())
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            return eventually(lambda: server.metric("vllm:kv_cache_usage_perc"))

    assert usage_while_decoding(keep=0.1) < 0.5 * usage_while_decoding(tau="off")


def test_a_stream_has_stats_on_its_first_and_its_usage_chunk(server):
    text = 'Say "choices":[] please.'
    whole = server.chat(TWO, text, {"keep": 0.4})
    options = {"stream": True, "stream_options": {"include_usage": True}}
    first, *middle, last = events(server.post(TWO, text, {"keep": 0.4}, **options))
    assert first["tofu"] == last["tofu"]
    assert saved(first) == saved(whole)
    assert last["usage"]["prompt_tokens"] == whole["usage"]["prompt_tokens"]
    assert not any("tofu" in chunk for chunk in middle)
    content = "".join(chunk["choices"][0]["delta"]["content"] for chunk in middle)
    assert content == whole["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("key", "value"), [("tau", 0.8), ("keep", 0.4), ("budget", 90)])
def test_a_number_typed_as_text(server, key, value):
    assert saved(server.chat(TWO, tofu={key: str(value)})) == saved(
        server.chat(TWO, tofu={key: value})
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"tua": 0.9}, "tofu_tua"),
        ({"tau": 1.5}, "tofu_tau"),
        ({"tau": "nan"}, "tofu_tau"),
        ({"keep": 0}, "tofu_keep"),
        ({"tau": 0.9, "budget": 5}, "tofu_tau"),
        ({"min_keep": 0.5}, "tofu_min_keep"),
        ({"budget": 1, "scope": "request"}, "tofu_budget"),
    ],
)
def test_a_bad_setting_is_named_every_time(server, settings, field, stream):
    before = server.metric("tofu_requests_total", outcome="invalid")
    for _ in range(2):
        response = server.post(TWO, tofu=settings, stream=stream)
        assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert server.metric("tofu_requests_total", outcome="invalid") == before + 2


def test_a_request_beats_its_preset(server):
    def rule(model, **tofu):
        return server.chat(TWO, tofu=tofu, model=model)["tofu"]["rule"]

    assert [rule("tiny"), rule("canary"), rule("plain")] == ["cautious", "keep", "off"]
    assert [rule("canary", tau=0.9), rule("canary", scope="request")] == ["fixed", "keep"]


def test_a_preset_is_named_in_the_response_and_the_metrics(server):
    def counted():
        return server.metric("tofu_visual_tokens_out_total", preset="canary")

    before, canary, other = counted(), server.chat(TWO, model="canary"), server.chat(TWO)
    assert (canary["tofu"]["preset"], other["tofu"]["preset"]) == ("canary", None)
    assert counted() - before == canary["tofu"]["tokens_out"]


@pytest.mark.parametrize("fields", [{"tofu_keep": 0.4}, {"tofu": {"keep": 0.4}}])
def test_a_setting_beside_the_messages_counts(server, fields):
    def post(**settings):
        body = server.body(TWO, tofu=settings) | fields
        return server.http.post("/v1/chat/completions", json=body).json()

    assert saved(post()) == saved(server.chat(TWO, tofu={"keep": 0.4}))
    conflict = post(keep=0.5)["error"]
    assert (conflict["code"], conflict["param"]) == (400, "tofu_keep")


def test_transfer_parameters_mean_nothing_without_a_connector(server):
    assert server.chat(TWO, kv_transfer_params={"x": 1})["tofu"]["rule"] == "cautious"


def test_the_rule_in_force_is_logged(server):
    line = "tofu: the rule is cautious, and the profile is none; canary has the rule keep; plain"
    assert server.log.read_text().count(line) == 1


def test_caches_hit_for_the_same_setting_only(server):
    def prefix_hit(reply):
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    tenant = cold()
    first = server.chat(TWO, tofu={"tau": 0.95}, **tenant)
    assert (cached(first), prefix_hit(first)) == ([False, False], 0)

    turns = [
        *server.body(TWO)["messages"],
        {"role": "assistant", "content": "A bag."},
        *server.body([picture(1)])["messages"],
    ]
    second = server.chat([], tofu={"tau": 0.95}, messages=turns, **tenant)
    assert cached(second) == [True, True, False]
    assert prefix_hit(second) > first["usage"]["prompt_tokens"] - 128  # All its whole blocks.

    other = server.chat(TWO, tofu={"tau": 0.951}, **tenant)
    assert (cached(other), prefix_hit(other)) == ([False, False], 0)
    stranger = server.chat(TWO, tofu={"tau": 0.95}, **cold())
    assert (cached(stranger), prefix_hit(stranger)) == ([False, False], 0)


def test_a_later_image_changes_an_earlier_one_under_request_scope(server):
    settings, tenant = {"tau": 0.8, "scope": "request"}, cold()
    server.chat(PICTURES[:2], tofu=settings, **tenant)
    reply = server.chat([PICTURES[0], PICTURES[6]], tofu=settings, **tenant)
    assert cached(reply) == [False, False]
    assert logprobs(reply) == same(server.chat([PICTURES[0], PICTURES[6]], tofu=settings, **cold()))


@pytest.mark.parametrize("cache", ["mm", "encoder", "prefix"])
def test_vllms_resets_empty_the_cache(server, cache):
    server.chat(TWO)
    assert cached(server.chat(TWO)) == [True, True]
    assert server.http.post(f"/reset_{cache}_cache").status_code == 200
    assert server.metric("tofu_cache_bytes") == 0
    assert cached(server.chat(TWO)) == [False, False]


def test_concurrent_requests_get_what_they_get_alone(server):
    """Eight pictures also take several steps to encode, and their prefill is cut inside one."""
    settings = [{"tau": "off"}, {"tau": 0.8}, {"tau": 0.9}, {"keep": 0.5}, {"budget": 50}, {}]
    settings += [{"tau": 0.9, "scope": "request"}, {"method": "random", "keep": 0.5}]
    alone = [server.chat(PICTURES, tofu=tofu, **cold()) for tofu in settings]
    tenant = cold()
    together = at_once(lambda tofu: server.chat(PICTURES, tofu=tofu, **tenant), settings * 2)
    for expected, reply in zip(alone * 2, together, strict=True):
        assert logprobs(reply) == same(expected)


def test_random_sampling_keeps_tofus_count_and_follows_its_seed(server):
    def sampled(seed):
        return server.chat(TWO, tofu={"tau": 0.8, "method": "random", "seed": seed}, **cold())

    assert saved(sampled(1)) == saved(server.chat(TWO, tofu={"tau": 0.8}))
    assert logprobs(sampled(1)) == same(sampled(1))
    assert logprobs(sampled(1)) != same(sampled(2))


def test_metrics_add_up_to_the_responses(server):
    def read():
        unnamed = {"model_name": "tiny", "preset": ""}
        return {s.name: s.value for s in server.metrics() if s.labels == unnamed}

    before, tenant = read(), cold()
    replies = [server.chat(TWO, tofu={"tau": tau}, **tenant) for tau in (0.8, 0.8, "off")]
    gained = {name: value - before.get(name, 0) for name, value in read().items()}
    tokens_in = sum(reply["tofu"]["tokens_in"] for reply in replies)
    tokens_saved = sum(map(saved, replies))
    assert gained["tofu_visual_tokens_in_total"] == tokens_in
    assert gained["tofu_visual_tokens_off_total"] == replies[2]["tofu"]["tokens_in"]
    assert gained["tofu_answer_tokens_sum"] == sum(r["usage"]["completion_tokens"] for r in replies)
    first_tokens = gained["tofu_first_token_seconds_sum"]
    assert (
        replies[0]["tofu"]["encode_ms"] / 1000 < first_tokens < gained["tofu_request_seconds_sum"]
    )
    assert gained["tofu_visual_tokens_encoded_total"] == tokens_in
    assert gained["tofu_encoder_work_tokens_total"] == tokens_in
    assert gained["tofu_visual_tokens_out_total"] == tokens_in - tokens_saved
    # Keys and values × 2 layers × 2 heads × 32 dimensions × 4 bytes.
    assert gained["tofu_kv_bytes_saved_total"] == tokens_saved * 1024
    assert (gained["tofu_cache_hits_total"], gained["tofu_cache_misses_total"]) == (2, 2)
    assert gained["tofu_tau_sum"] == pytest.approx(4 * 0.8)
    assert gained["tofu_kept_share_count"] == 4
    assert {gained[f"tofu_{time}_seconds_count"] for time in ("queue", "encode", "fuse")} == {1}
    assert server.metric("tofu_requests_waiting") == 0
    assert server.metric("tofu_info", model_name="tiny", rule="cautious") == 1
    labels = {s.labels["model_name"] for s in server.metrics() if s.name.startswith("tofu_")}
    assert labels == {"tiny"}
