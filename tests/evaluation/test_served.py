"""`vllm-tofu eval` against real vLLM."""

import asyncio

import pytest
from PIL import Image

from tests.evaluation.logs import SCHEMA, chat_body, responses_body
from tests.evaluation.runs import Workspace, read_lines
from tests.server import PICTURES
from vllm_tofu.measure.client import connect, data_url
from vllm_tofu.measure.reading import StockAnswer
from vllm_tofu.measure.responses import as_chat

pytestmark = pytest.mark.serving
CACHE_HITS = ["tofu_cache_hits_total", "vllm:prefix_cache_hits_total", "vllm:mm_cache_hits_total"]


def test_the_whole_pipeline_with_baselines_and_cold_caches(server, tmp_path):
    work = Workspace(tmp_path, server.url)
    first, second = map(str, PICTURES[:2])
    known = server.chat(PICTURES[:1], "What?", tofu={"tau": "off"}, max_tokens=4)
    known_reply = known["choices"][0]["message"]["content"]
    work.write(
        {"id": "known", "images": [first], "question": "What?", "answer": known_reply},
        {"id": "two", "images": [first, second], "question": "Is <image> like <image>?"},
    )
    random, smaller = "method=random,tau=0.9", "method=smaller,size=128"
    hits = list(map(server.metric, CACHE_HITS))

    rows = work.eval("--no-divergence", "--max-tokens", "4", "-s", "1", "0.9", random, smaller)

    assert list(map(server.metric, CACHE_HITS)) == hits
    assert rows["tau=off"].right == rows["tau=1"].right == 1
    assert rows["tau=1"].agreement.value == rows["tau=1"].cost.kept == 1
    assert rows[random].cost.kept == rows["tau=0.9"].cost.kept < 0.95
    assert rows[smaller].cost.kept < 1
    stock = read_lines(work.output / "outcomes.jsonl")[0]
    assert stock["kv_tokens"] == known["usage"]["total_tokens"]
    # K and V, for 2 layers of 2 heads of 32 float32 values.
    assert work.results.kv_bytes_per_token == 2 * 2 * 2 * 32 * 4
    Image.open(work.output / "plot.png").verify()


def test_logged_requests_under_presets_with_divergence(server, tmp_path):
    work, photo = Workspace(tmp_path, server.url), data_url(PICTURES[0])
    shape = {"type": "json_schema", "json_schema": {"name": "receipt", "schema": SCHEMA}}
    work.write(
        server.body(PICTURES[1:2], tofu={"keep": 0.1}, stream=True, temperature=1, n=2),
        responses_body(photo),
        server.body(PICTURES[:1], response_format=shape),
    )

    rows = work.eval("--max-tokens", "4", "--stock", "plain", "-s", "1", "preset=canary")

    assert [row.measured for row in rows.values()] == [3, 3, 3]
    noise, unfused, canary = (row.divergence.value for row in rows.values())
    assert max(noise, unfused) < 1e-4 and canary > 1e-2
    assert 0.4 < rows["preset=canary"].cost.kept <= 0.5
    stock = [each for each in read_lines(work.output / "replies.jsonl") if each["rule"] == "off"]
    stock = {each["id"]: each for each in stock}
    converted = server.http.post("/tokenize", json=as_chat(responses_body(photo))).json()
    assert stock["line-2"]["prompt_tokens"] == converted["count"]


@pytest.mark.slow
def test_a_tool_call_is_kept_and_read(server, tmp_path):
    work, forced = (
        Workspace(tmp_path, server.url),
        {"type": "function", "function": {"name": "book"}},
    )
    work.write(chat_body(data_url(PICTURES[0]), tool_choice=forced))
    stock, fused = work.eval("--max-tokens", "90", "-s", "keep=0.5").values()
    assert stock.divergence.value < 1e-4 and fused.divergence.value > 1e-2
    assert read_lines(work.output / "replies.jsonl")[0]["tool_calls"][0]["name"] == "book"


def test_an_answer_is_read_at_the_positions_where_it_was_written(server):
    letters = server.http.post("/tokenize", json={"prompt": "abcxyz"}).json()["tokens"]
    body = server.body(PICTURES[:1], tofu={"tau": "off"}, allowed_token_ids=letters[-6:])
    [written] = server.http.post(
        "/v1/chat/completions", json=body | {"return_token_ids": True}
    ).json()["choices"]

    async def stock_answer():
        async with connect(server.url) as client:
            return await StockAnswer.to(client, body)

    answer = asyncio.run(stock_answer())
    assert answer.read.tokens == written["token_ids"][:-1]
    assert len(answer.read.likeliest) == 6 and answer.noise < 1e-4
