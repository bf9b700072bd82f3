"""2,000 mixed requests at once: no 5xx, no wrong result, flat memory and true counters."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest
from PIL import Image
from rich.progress import track

from tests.checkpoints import checkpoint, serve_flags
from tests.server import serve
from tests.serving.support import (
    clip,
    cold,
    encoded,
    events,
    eventually,
    logprobs,
    part,
    picture,
    same,
)

pytestmark = [pytest.mark.serving, pytest.mark.slow]
ROUNDS, PER_ROUND, AT_ONCE = 10, 200, 12
WARM_UP, FLAT = 4, 16
"""In rounds, and the MiB by which a process may grow in all the rest."""
STEP = 256
# Otherwise glibc keeps freed buffers for later, and a process's size says little of what is in use.
ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_TRIM_THRESHOLD_": "65536",
}
SETTINGS = [
    {},
    {"tau": "off"},
    {"tau": 1},
    {"tau": "paper"},
    {"tau": "0.85"},
    {"keep": 0.4},
    {"budget": 20},
    {"tau": 0.9, "positions": "keep"},
    {"tau": 0.9, "scope": "request"},
    {"keep": 0.5, "scope": "request"},
]
BAD_SETTINGS = [{"tau": 2}, {"kep": 1}, {"tau": 1, "keep": 1}, {"budget": 1, "scope": "request"}]
SIZES = [(224, 224), (224, 224), (448, 224), (60, 50)]


def memory(server):
    """In MiB, for the API server, the core and the worker."""
    process = psutil.Process(server.pid)
    family = [p for p in process.children(recursive=True) if p.name().startswith("VLLM")]
    return [p.memory_info().rss // 2**20 for p in [process, *family]]


def send(server, cases, number, abandon):
    """One request, checked. Returns its outcome, and its stats if it got any."""
    chance = random.Random(number)
    images, settings, expected = chance.choice(cases)
    fields = chance.choice([cold(), {"logprobs": True}, cold() | {"cache_salt": "regular"}])
    fields["priority"] = chance.randint(0, 3)
    refused = ["bad setting", "bad image", "bad sampling", "too long"]
    kind = chance.choice(["whole", "streamed"] * 5 + [*refused, "text"] + abandon)
    if kind == "bad setting":
        status = server.post(images * 2, tofu=chance.choice(BAD_SETTINGS)).status_code
    elif kind == "bad image":
        status = server.post([*images, part(b"no image")], tofu=settings).status_code
    elif kind == "bad sampling":
        status = server.post(images, tofu=settings, logit_bias={"99999": 1}, **cold()).status_code
    elif kind == "too long":
        status = server.post(images * 40, tofu={"tau": 1}, **cold()).status_code
    elif kind == "text":
        assert "tofu" not in server.chat([], tofu=settings)
        return kind, None
    elif kind == "abandoned":
        body = server.body(images, tofu=settings, stream=chance.random() < 0.5, **fields)
        with (
            suppress(httpx.TimeoutException),
            httpx.stream(
                "POST",
                f"{server.url}/v1/chat/completions",
                json=body | {"max_tokens": 200},
                timeout=10 ** chance.uniform(-2.5, 0),
            ) as response,
        ):
            assert response.status_code == 200
        return kind, expected["tofu"]
    else:
        reply = ask(server, images, settings, fields, kind == "streamed")
        assert logprobs(reply) == same(expected)
        assert reply["tofu"]["tokens_out"] == expected["tofu"]["tokens_out"]
        return "answered", reply["tofu"]
    assert 400 <= status < 500
    return kind, None


def ask(server, images, settings, fields, stream):
    if not stream:
        return server.chat(images, tofu=settings, **fields)
    first, *chunks = events(server.post(images, tofu=settings, stream=True, **fields))
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["logprobs"]["content"]]
    return {"tofu": first["tofu"], "choices": [{"logprobs": {"content": tokens}}]}


def counters(server):
    names = ("tofu_visual_tokens_in_total", "tofu_visual_tokens_out_total")
    answered = sum(server.metric("tofu_requests_total", outcome=o) for o in ("fused", "off"))
    return [answered, *map(server.metric, names)]


def totals(results, *kinds):
    stats = [tofu for kind, tofu in results if kind in kinds]
    return [len(stats), *(sum(tofu[key] for tofu in stats) for key in ("tokens_in", "tokens_out"))]


def meet_every_step_size(server):
    """On a CPU, vLLM keeps generated code for each layer at each number of tokens in a step.

    That is bounded, and none of the plugin's, but random load would take hours to meet them all.
    """
    before = memory(server)
    for length in range(1, STEP + 1):
        body = {"prompt": [50] * length, "max_tokens": 1, "cache_salt": f"warm-up {length}"}
        server.http.post("/v1/completions", json=body).raise_for_status()
    print(f"\nMiB before and after text of every length: {before}, {memory(server)}")


def refill_the_processors_cache(server):
    """An image in vLLM's cache is a view that keeps all of its request's pixels alive."""
    for seed in range(40):
        server.chat([picture(seed, (224, 224))], tofu={"tau": "off"}, max_tokens=1, **cold())


def test_soak():
    # Both caches are small, so that they are full after the first rounds and evict from then on.
    flags = ["--tofu-config.cache_gb", 0.004, "--mm-processor-cache-gb", 0.02]
    flags += ["--dtype", "float32", "--num-gpu-blocks-override", 64, "--max-model-len", 2048]
    flags += ["--max-num-batched-tokens", STEP, "--scheduling-policy", "priority"]
    with (
        serve(checkpoint("internvl"), *serve_flags("internvl"), *flags, env=ENVIRONMENT) as server,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        meet_every_step_size(server)
        pictures = [part(encoded(picture(seed, SIZES[seed % 4]))) for seed in range(8)]
        groups = [pictures[:1], pictures[1:3], pictures[3:6], [pictures[6]] * 2, pictures[7:]]
        # Rows that tie, and a request of several steps.
        groups += [
            [part(encoded(Image.new("RGB", (224, 224))))],
            [clip([picture(1, (64, 64))] * 4)],
        ]
        groups += [[pictures[0], pictures[1], pictures[3], pictures[4], pictures[5]] * 2]
        cases = [
            (images, settings, server.chat(images, tofu=settings, **cold()))
            for images in groups
            for settings in SETTINGS
        ]
        sizes, kinds = [], Counter()
        for index in track(range(ROUNDS), "Soaking"):
            # Only a round with none abandoned can be counted exactly.
            abandon = ["abandoned"] * 3 * (index % 2)
            before = counters(server)
            numbers = range(index * PER_ROUND, (index + 1) * PER_ROUND)
            results = list(pool.map(lambda n, a=abandon: send(server, cases, n, a), numbers))
            for queue in ("tofu_requests_waiting", "vllm:num_requests_running"):
                eventually(lambda name=queue: server.metric(name) == 0)
            least, most = totals(results, "answered"), totals(results, "answered", "abandoned")
            for old, new, low, high in zip(before, counters(server), least, most, strict=True):
                assert low <= new - old <= high
            kinds.update(kind for kind, _ in results)
            refill_the_processors_cache(server)
            sizes.append(memory(server))
        print(f"\n{dict(kinds)}\nMiB after each round: {sizes}")
        assert server.metric("tofu_requests_total", outcome="failed") == 0
        assert server.metric("tofu_requests_total", outcome="cancelled") > 0
        assert '" 50' not in server.log.read_text()  # No 5xx went to a client that had left.
        for by_round in zip(*sizes, strict=True):
            assert max(by_round[-2:]) - max(by_round[WARM_UP - 2 : WARM_UP]) <= FLAT
