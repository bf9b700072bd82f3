import json

import pytest

from tests.evaluation.logs import chat_body, responses_body
from tests.evaluation.runs import write_lines
from tests.server import PICTURES
from vllm_tofu.measure.client import data_url
from vllm_tofu.tools.cli import main

pytestmark = pytest.mark.serving
CACHES = ["vllm:mm_cache_hits_total", "vllm:prefix_cache_hits_total", "tofu_cache_hits_total"]


def test_bench_repeats_pictures_without_hitting_any_cache(server, tmp_path):
    command = ["bench", str(PICTURES[0].parent), "--url", server.url, "-o", str(tmp_path)]
    load = ["--rounds", "2", "--requests", "2", "--concurrency", "2", "--max-tokens", "4"]
    hits = [server.metric(name) for name in CACHES]
    main([*command, *load, "--images", "2", "-s", "keep=0.5"])
    assert [server.metric(name) for name in CACHES] == hits
    stock, fused = json.loads((tmp_path / "bench.json").read_text())["sides"]
    assert stock["visual_tokens_out"] == fused["visual_tokens_in"]
    assert 0.4 < fused["visual_tokens_out"] / fused["visual_tokens_in"] <= 0.5
    assert fused["figures"]["first_token_alone"]["value"]["low"] > 0


def test_bench_replays_a_log_under_presets(server, tmp_path):
    photo = data_url(PICTURES[0])
    shaped = server.body(PICTURES[:1], structured_outputs={"choice": ["yes", "no"]})
    log = write_lines(tmp_path / "log.jsonl", [chat_body(photo), responses_body(photo), shaped])
    command = ["bench", str(log), "--url", server.url, "-o", str(tmp_path)]
    load = ["--rounds", "1", "--requests", "2", "--concurrency", "2"]
    main([*command, *load, "--stock", "plain", "-s", "preset=canary"])
    _, canary = json.loads((tmp_path / "bench.json").read_text())["sides"]
    assert 0.4 < canary["visual_tokens_out"] / canary["visual_tokens_in"] <= 0.5
    assert canary["figures"]["token_gap_p99"]["value"]["median"] > 0
