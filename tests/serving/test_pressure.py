"""A server under more load than it can take, and its ends. The last test on it shuts it down."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from PIL import Image

from tests.checkpoints import checkpoint, serve_flags
from tests.server import ROOT, serve
from tests.serving.support import (
    ask_workers,
    cold,
    events,
    eventually,
    picture,
    poisoned_picture,
)

pytestmark = pytest.mark.serving
LIMIT, TILE = 24, (224, 224)


def faulty_server(*flags):
    return serve(
        checkpoint("internvl"),
        *serve_flags("internvl"),
        *("--dtype", "float32", "--max-model-len", 2048, "--max-num-batched-tokens", 64),
        *("--max-num-seqs", 1, "--limit-mm-per-prompt.video", 0),
        *("--worker-extension-cls", "tests.serving.faults.Faults", *flags),
        env={"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)},
    )


@pytest.fixture(scope="module")
def started():
    flags = ["--max-num-queued-reqs", LIMIT, "--scheduling-policy", "priority"]
    flags += ["--tofu-config.max_waiting_gb", 0.05, "--shutdown-timeout", 60]
    with faulty_server(*flags) as server:
        yield server


@pytest.fixture
def busy(started):
    ask_workers(started, "misbehave")
    return started


@pytest.fixture
def background(busy):
    with ThreadPoolExecutor(48) as pool:
        yield pool.submit
        with suppress(httpx.TransportError):  # A failed test must not leave its requests waiting.
            busy.http.post("/resume")


def send(server, images, priority=None, **fields):
    body = server.body(images, tofu=fields.pop("tofu", {"tau": 1}), **cold() | fields)
    headers = {} if priority is None else {"X-Vllm-Priority": str(priority)}
    return server.http.post("/v1/chat/completions", json=body, headers=headers)


def red(level):
    return Image.new("RGB", TILE, (level, 200, 0))


def waiting(server):
    return server.metric("tofu_requests_waiting")


def tiles(server):
    return int(ask_workers(server, "tiles")[0])


def test_vllms_queue_limit_refuses_before_encoding(busy, background):
    busy.http.post("/pause")
    burst = [background(send, busy, [picture(seed, TILE)]) for seed in range(40)]
    eventually(lambda: sum(request.done() for request in burst) == 40 - LIMIT)
    assert send(busy, []).status_code == 503  # Text must not take a place that was promised.
    busy.http.post("/resume")
    statuses = [request.result().status_code for request in burst]
    assert (statuses.count(200), statuses.count(503), tiles(busy)) == (LIMIT, 40 - LIMIT, LIMIT)


def test_what_waits_is_bounded_in_bytes(busy, background):
    many = [picture(seed, TILE) for seed in range(120)]
    busy.http.post("/pause")
    # Three are over the limit even where pixels are bytes.
    pending = [background(send, busy, many, tofu={"budget": 2}) for _ in range(3)]
    eventually(lambda: any(request.done() for request in pending))
    busy.http.post("/resume")
    responses = sorted((request.result() for request in pending), key=lambda r: r.status_code)
    assert (responses[0].status_code, responses[-1].status_code) == (200, 429)
    assert "max_waiting_gb" in responses[-1].text


@pytest.mark.parametrize(("prompts", "status"), [(LIMIT, 200), (LIMIT + 9, 503)])
def test_a_batchs_prompts_count_in_vllms_limit_and_not_against_themselves(busy, prompts, status):
    conversations = [[picture(4 * n + i, TILE) for i in range(4)] for n in range(prompts)]
    body = busy.body([], tofu={"budget": 2}, max_tokens=1, **cold())
    body["messages"] = [busy.body(images)["messages"] for images in conversations]
    assert busy.http.post("/v1/chat/completions/batch", json=body).status_code == status
    assert tiles(busy) == 4 * LIMIT if status == 200 else tiles(busy) <= 4 * LIMIT
    assert waiting(busy) == 0


def test_a_batchs_prompts_wait_together_and_one_failure_leaves_nothing_behind(busy, background):
    def post(images):
        body = busy.body([], **cold())
        body["messages"] = [busy.body([image])["messages"] for image in images]
        return busy.http.post("/v1/chat/completions/batch", json=body)

    ask_workers(busy, "misbehave", "memory")
    busy.http.post("/pause")
    failing = background(post, [red(1), poisoned_picture(), red(2)])
    eventually(lambda: waiting(busy) == 3)
    busy.http.post("/resume")
    assert (failing.result().status_code, waiting(busy)) == (503, 0)
    assert len(post([red(1), red(2), red(1)]).json()["tofu"]["images"]) == 3

    busy.http.post("/pause")
    many = background(post, [red(3)] * 20)
    eventually(lambda: waiting(busy) == 4)  # Four steps' worth, and the cache serves the rest.
    busy.http.post("/resume")
    assert sum(image["cached"] for image in many.result().json()["tofu"]["images"]) >= 20 - 2 * 4


def test_the_encoder_stays_just_ahead_of_the_scheduler(busy, background):
    endless = busy.body([], max_tokens=2000, ignore_eos=True, stream=True)
    with busy.http.stream("POST", "/v1/chat/completions", json=endless) as holder:
        next(lines := holder.iter_lines())  # It now has the scheduler's one seat.
        queued = [background(send, busy, [picture(seed, TILE)]) for seed in range(12)]
        eventually(lambda: waiting(busy) + busy.metric("vllm:num_requests_waiting") == 12)
        for _ in range(100):
            next(lines)
        assert tiles(busy) <= 2
    assert [request.result().status_code for request in queued] == [200] * 12


def test_the_encoder_follows_the_priority_header_and_the_most_urgent_sharer(busy, background):
    busy.http.post("/pause")
    pending = []
    for level, priority in (200, 5), (10, 9), (100, 3), (10, 1):
        pending.append(background(send, busy, [red(level)], priority, cache_salt="shared"))
        eventually(lambda: waiting(busy) == len(pending))
    busy.http.post("/resume")
    assert [request.result().status_code for request in pending] == [200] * 4
    reds = json.loads(ask_workers(busy, "order")[0])
    assert len(reds) == 3 and reds == sorted(reds)


@pytest.mark.parametrize("scope", ["image", "request"])
def test_one_image_passes_sixty(busy, background, scope):
    busy.http.post("/pause")
    sixty = [red(level) for level in range(100, 160)]
    large = background(send, busy, sixty, tofu={"keep": 0.2, "scope": scope})
    eventually(lambda: waiting(busy) == 1)
    small = background(send, busy, [red(0)])
    eventually(lambda: waiting(busy) == 2)
    busy.http.post("/resume")
    assert (small.result().status_code, large.result().status_code) == (200, 200)
    reds = json.loads(ask_workers(busy, "order")[0])
    assert len(reds) == 61  # Each once, and no more in a step than one of vLLM's has.
    assert reds.index(min(reds)) == 1


def test_a_graceful_shutdown_finishes_what_was_accepted(busy, background):
    ask_workers(busy, "misbehave", "none", "1.2")
    pending = [background(send, busy, [red(n)], stream=n == 4) for n in range(5)]
    mixed = busy.body([], **cold())
    mixed["messages"] = [mixed["messages"], busy.body([red(7), red(8)])["messages"]]
    batch = background(busy.http.post, "/v1/chat/completions/batch", json=mixed)
    eventually(lambda: waiting(busy) == 6)
    busy.process.terminate()
    eventually(lambda: "start mode=drain" in busy.log.read_text())
    assert send(busy, [red(99)]).status_code == 503
    *whole, streamed = (request.result() for request in pending)
    for reply in [*(response.json() for response in whole), events(streamed)[-1]]:
        assert reply["choices"][0]["finish_reason"] == "length"
    assert batch.result().status_code == 503  # vLLM would leave its text prompt's choice empty.
    assert busy.process.wait(50) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "flags"), [("device", []), ("second rank", ["--tensor-parallel-size", 2])]
)
def test_an_error_that_no_request_could_recover_from_ends_the_engine(fault, flags):
    with faulty_server(*flags) as server:
        ask_workers(server, "misbehave", "memory")
        assert send(server, [poisoned_picture()]).status_code == 503
        assert send(server, [red(0)]).status_code == 200
        ask_workers(server, "misbehave", fault)
        assert send(server, [poisoned_picture()]).status_code == 500
        server.process.wait(60)
