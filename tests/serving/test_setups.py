"""Engine set-ups, each with real processes. Every one must answer as the single engine does."""

import json
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.checkpoints import checkpoint, serve_flags
from tests.server import PICTURES, free_port, running, serve, serve_command, vllm_command
from tests.serving import ray_cluster
from tests.serving.support import at_once, cached, cold, logprobs, lora_flags, same, saved

pytestmark = [pytest.mark.serving, pytest.mark.slow]
SETTINGS = [{"tau": 1}, {"tau": 0.8}, {"keep": 0.4, "scope": "request"}]
# The matrix holds the single engine to the oracle, with the gaps that the next two keep.
SETTINGS += [{}, {"tau": 0.8, "positions": "keep"}, {"tau": "off"}]
IMAGES = PICTURES[:4]
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "OMP_NUM_THREADS": "1"}


def arguments(*flags):
    common = ["--dtype", "float32", "--max-model-len", 4096, "--served-model-name", "tiny"]
    common += ["--max-num-batched-tokens", 512, "--limit-mm-per-prompt.video", 0]
    return checkpoint("internvl"), *serve_flags("internvl"), *common, *flags


def internvl(*flags, env=None, **options):
    return serve(*arguments(*flags), env=ENVIRONMENT | (env or {}), **options)


@contextmanager
def two_nodes(*, plugin_on_both):
    """Each is a command of its own, and the second has no API server."""
    both = ["--data-parallel-size", 2, "--data-parallel-size-local", 1]
    both += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()]
    second = arguments(*both, "--headless", "--data-parallel-start-rank", 1)
    with (
        running(serve_command(*second, plugin=plugin_on_both), ENVIRONMENT),
        internvl(*both, "--api-server-count", 1) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return [server.chat(IMAGES, tofu=tofu, **cold()) for tofu in SETTINGS]


def check_against(server, expected):
    replies = at_once(lambda tofu: server.chat(IMAGES, tofu=tofu, **cold()), SETTINGS)
    assert list(map(saved, replies)) == list(map(saved, expected))
    assert list(map(logprobs, replies)) == list(map(same, expected))
    return replies


def test_tensor_parallel_without_prefix_caching_or_a_processor_cache(expected):
    flags = ["--tensor-parallel-size", 2, "--no-enable-prefix-caching"]
    with internvl(*flags, "--mm-processor-cache-gb", 0) as server:
        check_against(server, expected)
        assert server.post(IMAGES, tofu={"budget": 1, "scope": "request"}).status_code == 400
        server.chat(IMAGES)
        assert cached(server.chat(IMAGES)) == [True] * 4


def test_pipeline_parallel(expected):
    # On a CPU, stock vLLM readies later stages only when it compiles the model.
    compiled = ["--no-enforce-eager", "--compilation-config", '{"mode": 2, "backend": "eager"}']
    with internvl("--pipeline-parallel-size", 2, *compiled) as server:
        check_against(server, expected)


def test_data_parallel_behind_two_api_servers(expected):
    with internvl("--data-parallel-size", 2, "--api-server-count", 2) as server:
        replies = check_against(server, expected)

        def on_a_new_connection(_):
            url, body = f"{server.url}/v1/chat/completions", server.body(IMAGES[:1])
            return httpx.post(url, json=body, timeout=120).json()

        for _ in range(4):
            replies += at_once(on_a_new_connection, range(8))
        one_copy = replies[-1]["tofu"]["tokens_out"] * 128 * 4
        held = sum(r["tofu"]["tokens_out"] for r in replies[:5]) * 128 * 4
        assert server.metric("tofu_cache_bytes") > held + 2 * one_copy  # Both have served.
        assert server.metric("tofu_requests_total") == len(replies)
        assert server.metric("tofu_visual_tokens_out_total") == sum(
            reply["tofu"]["tokens_out"] for reply in replies
        )
        assert server.metric("tofu_info") == 1
        server.http.post("/reset_encoder_cache")
        assert server.metric("tofu_cache_bytes") == 0


def test_a_headless_engine_on_a_second_node(expected):
    with two_nodes(plugin_on_both=True) as server:
        check_against(server, expected)
        for engine in "01":
            assert server.metric("vllm:prompt_tokens_total", engine=engine) > 0


def test_a_node_without_the_plugin_ends_the_start(capsys):
    with pytest.raises(RuntimeError, match="did not start"), two_nodes(plugin_on_both=False):
        pass
    assert "start every node with the same --plugin" in capsys.readouterr().err


def test_the_ray_executor(expected, request):
    with (
        ray_cluster.start(request.config.cache.mkdir("ray")) as env,
        internvl("--distributed-executor-backend", "ray", env=env) as server,
    ):
        check_against(server, expected)
        assert "RayWorkerProc" in server.log.read_text()


def test_speculative_decoding(expected):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    with internvl("--speculative-config", json.dumps(drafts)) as server:
        check_against(server, expected)
        server.chat(IMAGES, max_tokens=100)
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0


def test_a_language_model_lora(tmp_path):
    with internvl(*lora_flags(tmp_path)) as server:

        def ask(model, tau, **body):
            return server.chat(IMAGES[:1], tofu={"tau": tau}, model=model, **body)

        assert logprobs(ask("tuned", 1, **cold())) == same(ask("tuned", "off", **cold()))
        base, tuned = ask("tiny", 0.8, logprobs=True), ask("tuned", 0.8, logprobs=True)
        assert (cached(tuned), saved(tuned)) == ([False], saved(base))
        assert logprobs(tuned) != same(base)


def test_installed_but_not_switched_on(expected):
    with internvl(plugin=False) as server:
        reply = server.chat(IMAGES, tofu={"tau": 0.5, "no_such_key": 1}, **cold())
        assert "tofu" not in reply
        assert logprobs(reply) == same(expected[-1])
        assert not [sample for sample in server.metrics() if sample.name.startswith("tofu")]


def test_run_batch(server, expected, tmp_path):
    lines = [
        {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body}
        for index, body in enumerate(server.body(IMAGES, tofu=s, **cold()) for s in SETTINGS)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = vllm_command("run-batch", "--model", checkpoint("internvl"), "--plugin", "tofu")
    command += [*serve_flags("internvl"), "--served-model-name", "tiny", "--enforce-eager"]
    # A batch file is never told to try again.
    command += ["--dtype", "float32", "--tofu-config.max_waiting", "1"]
    subprocess.run([*command, "-i", "in.jsonl", "-o", "out.jsonl"], cwd=tmp_path, check=True)
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    replies = [r["response"]["body"] for r in sorted(results, key=lambda r: r["custom_id"])]
    assert list(map(saved, replies)) == list(map(saved, expected))
    assert list(map(logprobs, replies)) == list(map(same, expected))
