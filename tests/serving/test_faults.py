"""A server with too little of everything, and an encoder that misbehaves. The last test ends it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.checkpoints import checkpoint, serve_flags
from tests.server import PICTURES, ROOT, serve
from tests.serving.support import (
    ask_workers,
    at_once,
    cached,
    cold,
    eventually,
    logprobs,
    picture,
    poisoned_picture,
    same,
)

pytestmark = pytest.mark.serving
CONFIG = {
    "tau": False,  # What YAML makes of `off`.
    "min_keep": 0.2,
    "cache_gb": 100_000 / 2**30,
    "max_item_tokens": 1500,
    "max_request_tokens": 2500,
}


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "serve.yaml"
    file.write_text(yaml.safe_dump({"plugin": "tofu", "tofu-config": CONFIG}))
    with serve(
        checkpoint("internvl"),
        *serve_flags("internvl"),
        *("--config", file, "--tofu-config.max_waiting", 6, "--dtype", "float32"),
        *("--max-model-len", 1024, "--block-size", 128, "--num-gpu-blocks-override", 12),
        *("--max-num-batched-tokens", 96, "--max-num-seqs", 8),
        *("--limit-mm-per-prompt", json.dumps({"video": 0})),
        *("--mm-processor-cache-gb", 0.005),
        *("--worker-extension-cls", "tests.serving.faults.Faults"),
        plugin=False,
        env={"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)},
    ) as server:
        yield server


@pytest.fixture(autouse=True)
def healthy_encoder(tight):
    ask_workers(tight, "misbehave")


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


def fused(server, images, **body):
    return server.post(images, tofu={"tau": 0.9}, **cold() | body)


def waiting(server):
    return server.metric("tofu_requests_waiting")


def tiles(server):
    return int(ask_workers(server, "tiles")[0])


def test_the_config_file_sets_the_default(tight):
    assert tight.chat(PICTURES[:1])["tofu"]["rule"] == "off"


def test_baselines_need_the_operators_leave(tight):
    error = tight.post(PICTURES[:1], tofu={"method": "random"}).json()["error"]
    assert (error["code"], error["param"]) == (400, "tofu_method")


@pytest.mark.parametrize("settings", [{"tau": 0.1}, {"budget": 2}])
def test_min_keep_raises_tau(tight, settings):
    (image,) = tight.chat(PICTURES[:1], tofu=settings)["tofu"]["images"]
    assert 0.2 <= image["tokens_out"] / image["tokens_in"] < 0.25
    again = tight.chat(PICTURES[:1], tofu={"tau": image["tau"]})["tofu"]["images"][0]
    assert (again["tokens_out"], again["tau"]) == (image["tokens_out"], image["tau"])


@pytest.mark.parametrize(
    ("count", "scope", "limit"),
    [(5, "request", "max_item_tokens"), (8, "image", "max_request_tokens")],
)
def test_too_many_tokens_are_refused_before_any_encoding(tight, count, scope, limit):
    response = tight.post([*map(picture, range(count))], tofu={"keep": 0.2, "scope": scope})
    assert response.status_code == 400
    assert limit in response.text
    assert tiles(tight) == 0


@pytest.mark.parametrize(
    ("settings", "fields", "cause"),
    [
        ({"tau": 1}, {}, "at least"),
        ({"tau": "cautious"}, {"text": "x" * 500}, "at least"),
        ({"tau": 0.5}, {"text": "x" * 800}, "at least"),
        ({"tau": 0.5}, {"min_tokens": 900, "max_tokens": 900}, "at least"),
        ({"tau": 0.5}, {"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"tau": 0.5}, {"logprobs": True, "top_logprobs": 500}, "logprobs"),
    ],
)
def test_what_vllm_would_refuse_is_not_encoded(tight, settings, fields, cause):
    response = tight.post([*map(picture, range(4))], tofu=settings, **fields)
    assert (response.status_code, cause in response.text, tiles(tight)) == (400, True, 0)


def test_the_cache_stays_within_its_size(tight):
    """It holds one fused picture at most, and the processor's cache holds one too."""
    tenant, images = cold(), [*map(picture, range(3))]
    replies = [tight.chat(images, tofu={"keep": 0.4}, **tenant) for _ in range(2)]
    assert logprobs(replies[1]) == same(replies[0])
    assert sum(cached(replies[1])) == 1
    assert 0 < tight.metric("tofu_cache_bytes") <= 100_000
    larger_than_it = [tight.chat(images[:1], tofu={"tau": 1}, **tenant) for _ in range(2)]
    assert cached(larger_than_it[1]) == [False]


def test_preemption_and_chunks_change_nothing(tight):
    def ask(index):
        settings = {"budget": 96 + 8 * index}
        text = "x" * index * 7  # Moves the chunks' edges over the images.
        return tight.chat(PICTURES[:2], text, settings, max_tokens=160, **cold())

    alone = [ask(index) for index in range(6)]
    before = tight.metric("vllm:num_preemptions_total")
    together = at_once(ask, range(6))
    assert tight.metric("vllm:num_preemptions_total") > before
    assert [logprobs(reply) for reply in together] == [same(reply) for reply in alone]


def test_an_image_that_arrives_twice_at_once_is_encoded_once(tight):
    fused(tight, PICTURES[:1])
    once = tiles(tight)
    ask_workers(tight, "misbehave", "none", "1")
    tenant = cold()
    responses = at_once(lambda _: fused(tight, PICTURES[:1], **tenant), range(3))
    assert [response.status_code for response in responses] == [200] * 3
    assert tiles(tight) == once


@pytest.mark.parametrize(("fault", "status"), [("memory", 503), ("nan", 500)])
def test_a_failure_fails_its_own_request_alone(tight, background, fault, status):
    small = [picture(seed, (224, 224)) for seed in range(3)]
    expected = [fused(tight, [image]).json() for image in small]
    ask_workers(tight, "misbehave", fault)
    tight.http.post("/pause")  # So that all of them are encoded in one batch.
    pending = [background(fused, tight, [image]) for image in [*small, poisoned_picture()]]
    eventually(lambda: waiting(tight) == 4)
    tight.http.post("/resume")
    *good, bad = [request.result() for request in pending]
    assert bad.status_code == status
    assert [logprobs(response.json()) for response in good] == list(map(same, expected))


def test_a_full_queue_says_to_retry_and_the_abandoned_leave_it(tight, background):
    def impatient(seed):
        body = tight.body([picture(seed)], tofu={"tau": 0.9}, stream=seed % 2 == 0, **cold())
        with suppress(httpx.ReadTimeout):
            tight.http.post("/v1/chat/completions", json=body, timeout=4)

    before = tight.metric("tofu_requests_total", outcome="cancelled")
    tight.http.post("/pause")
    for seed in range(6):
        background(impatient, seed)
    eventually(lambda: waiting(tight) == 6)
    refusal = fused(tight, [picture(9)])
    assert (refusal.status_code, "max_waiting" in refusal.text) == (429, True)
    eventually(lambda: waiting(tight) == 0)
    tight.http.post("/resume")
    tight.chat([])
    assert tiles(tight) == 0
    assert tight.metric("tofu_requests_total", outcome="cancelled") == before + 6


def test_one_of_two_sharers_may_leave(tight, background):
    tenant = cold()
    tight.http.post("/pause")
    patient = background(fused, tight, [picture(1)], **tenant)
    with pytest.raises(httpx.ReadTimeout):
        body = tight.body([picture(1)], tofu={"tau": 0.9}, **tenant)
        tight.http.post("/v1/chat/completions", json=body, timeout=1)
    eventually(lambda: waiting(tight) == 1)
    tight.http.post("/resume")
    assert patient.result().status_code == 200


def test_decoding_goes_on_while_images_are_encoded(tight, background):
    ask_workers(tight, "misbehave", "none", "0.5")
    images = [*map(picture, range(7))]
    heavy = background(tight.chat, images, tofu={"keep": 0.2}, **cold())
    eventually(lambda: waiting(tight))
    tight.chat([], max_tokens=2)
    assert waiting(tight) == 1
    heavy.result()


def test_resets_under_load(tight, background):
    expected = fused(tight, PICTURES[:2]).json()
    pending = [background(fused, tight, PICTURES[:2], cache_salt="shared") for _ in range(6)]
    while not all(request.done() for request in pending):
        tight.http.post("/reset_mm_cache")
        tight.http.post("/reset_prefix_cache")
    assert [logprobs(request.result().json()) for request in pending] == [same(expected)] * 6


def test_waiting_requests_end_when_a_worker_dies(tight, background):
    ask_workers(tight, "misbehave", "death")
    tight.http.post("/pause")
    pending = []
    for image in poisoned_picture(), picture(1):
        pending.append(background(fused, tight, [image]))
        eventually(lambda: waiting(tight) == len(pending))
    tight.http.post("/resume")
    doomed = pending[0].result(timeout=60)
    assert doomed.status_code >= 500
    assert pending[1].result(timeout=60).status_code >= 500
