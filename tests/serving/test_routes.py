"""Every other route and option fuses as a plain chat completion does."""

import base64
import json

import pytest
import torch

from tests.server import PICTURES
from tests.serving.support import cold, embeds, events, eventually, logprobs, same, saved
from vllm_tofu import fuse
from vllm_tofu.measure.client import data_url

pytestmark = pytest.mark.serving
ONE, SETTINGS, XARGS = PICTURES[:1], {"keep": 0.4}, {"tofu_keep": 0.4}


@pytest.fixture(scope="module")
def plain(server):
    return server.chat(ONE, tofu=SETTINGS, **cold())


@pytest.fixture
def tokens_counted(server):
    before = server.metric("tofu_visual_tokens_out_total")
    return lambda: server.metric("tofu_visual_tokens_out_total") - before


def test_several_choices_count_once(server, plain, tokens_counted):
    reply = server.chat(ONE, tofu=SETTINGS, n=3, temperature=1, min_p=1, **cold())
    assert [logprobs(reply, choice) for choice in range(3)] == [same(plain)] * 3
    assert tokens_counted() == reply["tofu"]["tokens_out"] == plain["tofu"]["tokens_out"]


def test_prompt_logprobs_cover_the_fused_prompt(server, plain):
    reply = server.chat(ONE, tofu=SETTINGS, prompt_logprobs=0)
    assert len(reply["prompt_logprobs"]) == plain["usage"]["prompt_tokens"]


def test_beam_search(server, plain):
    reply = server.chat(ONE, tofu=SETTINGS, use_beam_search=True, n=2, max_tokens=2)
    assert reply["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]


def test_tools_and_structured_output(server, plain):
    schema = {
        "type": "object",
        "properties": {"bag": {"type": "boolean"}},
        "required": ["bag"],
        "additionalProperties": False,
    }
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    structured = server.chat(ONE, tofu=SETTINGS, max_tokens=60, response_format=shape)
    assert set(json.loads(structured["choices"][0]["message"]["content"])) == {"bag"}

    tool = {"type": "function", "function": {"name": "tag", "parameters": schema}}
    choice = {"type": "function", "function": {"name": "tag"}}
    called = server.chat(ONE, tofu=SETTINGS, max_tokens=200, tools=[tool], tool_choice=choice)
    assert called["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "tag"
    assert saved(structured) == saved(called) == saved(plain)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_responses(server, plain, tokens_counted, stream, background):
    content = [
        {"type": "input_image", "image_url": data_url(ONE[0]), "detail": "auto"},
        {"type": "input_text", "text": "Describe."},
    ]
    body = {"model": server.model, "input": [{"role": "user", "content": content}]}
    body |= {"max_output_tokens": 16, "vllm_xargs": XARGS, "cache_salt": cold()["cache_salt"]}
    response = server.http.post(
        "/v1/responses", json=body | {"stream": stream, "background": background}
    )
    assert response.status_code == 200, response.text
    sent = (
        [e["response"] for e in events(response) if "response" in e]
        if stream
        else [response.json()]
    )

    def finished():
        stored = server.http.get(f"/v1/responses/{sent[0]['id']}").json()
        return stored["usage"] and stored

    stored = eventually(finished)
    assert stored["usage"]["input_tokens"] == plain["usage"]["prompt_tokens"]
    assert [reply["tofu"] for reply in sent] == [stored["tofu"]] * len(sent)
    assert tokens_counted() == stored["tofu"]["tokens_out"] == plain["tofu"]["tokens_out"]


def anthropic_body(server):
    data = base64.b64encode(ONE[0].read_bytes()).decode()
    content = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}},
        {"type": "text", "text": "Describe."},
    ]
    return {"model": server.model, "messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_messages(server, plain, tokens_counted, stream):
    settings = XARGS if stream else {"vllm_xargs": XARGS}
    body = anthropic_body(server) | {"max_tokens": 4, "stream": stream} | settings
    response = server.http.post("/v1/messages", json=body)
    assert response.status_code == 200, response.text
    usage = (events(response)[0]["message"] if stream else response.json())["usage"]
    read = sum(value or 0 for key, value in usage.items() if key.endswith("input_tokens"))
    assert read == plain["usage"]["prompt_tokens"]
    assert tokens_counted() == plain["tofu"]["tokens_out"]


def test_counting_routes_give_the_unfused_length(server, plain, tokens_counted):
    body = {key: server.body(ONE)[key] for key in ("model", "messages")}
    tokenized = server.http.post("/tokenize", json=body).json()
    counted = server.http.post("/v1/messages/count_tokens", json=anthropic_body(server)).json()
    unfused = plain["usage"]["prompt_tokens"] + saved(plain)
    assert (tokenized["count"], counted["input_tokens"], tokens_counted()) == (unfused, unfused, 0)


def test_truncation_acts_on_the_unfused_prompt(server, plain):
    unfused = plain["usage"]["prompt_tokens"] + saved(plain)
    reply = server.chat(ONE, tofu=SETTINGS, truncate_prompt_tokens=unfused - 2)
    assert reply["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"] - 2


def test_the_batch_route(server, plain, tokens_counted):
    body = server.body(ONE, tofu=SETTINGS, **cold())
    body["messages"] = [body["messages"], server.body([])["messages"], body["messages"]]
    reply = server.http.post("/v1/chat/completions/batch", json=body).json()
    assert [logprobs(reply, 0), logprobs(reply, 2)] == [same(plain)] * 2
    assert tokens_counted() == reply["tofu"]["tokens_out"] == 2 * plain["tofu"]["tokens_out"]


def test_a_clients_embeddings_fuse_as_stock_reads_the_fused_rows(server):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(8, 128, generator=generator).repeat(8, 1)
    rows += 0.2 * torch.randn(64, 128, generator=generator)
    reply = server.chat([embeds(rows)], tofu={"tau": 0.9}, **cold())
    assert (reply["tofu"]["tokens_in"], reply["tofu"]["tokens_out"]) == (64, 8)
    stock = server.chat([embeds(fuse(rows, 0.9).tokens)], tofu={"tau": "off"}, **cold())
    assert logprobs(reply) == same(stock)


@pytest.mark.parametrize("rows", [torch.full((8, 128), torch.nan), torch.ones(8, 127)])
def test_unusable_embeddings_are_the_clients_error(server, rows):
    assert server.post([embeds(rows)]).status_code == 400
    server.chat(ONE, **cold())
