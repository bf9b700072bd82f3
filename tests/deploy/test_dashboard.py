"""A real Prometheus scrapes a real server under traffic, and answers every panel's query."""

import json
import math
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from string import Template

import httpx
import pytest
import yaml

from tests.checkpoints import checkpoint, serve_flags
from tests.deploy.files import ALERTS, DASHBOARD, PANELS, RULES, manifest, queries
from tests.server import PICTURES, free_port, serve
from tests.serving.support import eventually, picture

pytestmark = [pytest.mark.slow, pytest.mark.serving]
SCRAPE_SECONDS = 1
NONE = "(none)"
PRESETS = {"canary": {"tau": 0.9}, "whole": {"tau": 1}, "harsh": {"keep": 0.1}, "unused": {}}
# The last two get enough audits for the alert on drift.
REQUESTS = {NONE: 4, "canary": 2 * len(PICTURES), "whole": 52, "harsh": 52}
REDUCED = ("canary", "whole", "harsh")


@dataclass
class Watched:
    """Prometheus, and what the responses said between `start` and `end`."""

    http: httpx.Client
    start: float = 0
    end: float = 0
    replies: list = field(default_factory=list)

    def stats(self, preset=None):
        every = (reply["tofu"] for reply in self.replies)
        return [stats for stats in every if preset in (None, stats["preset"] or NONE)]

    def total(self, key, preset=None):
        return sum(stats[key] for stats in self.stats(preset))

    @property
    def stretch(self):
        """Prometheus stretches an increase from the outermost samples to the window's edges."""
        return self.panel("Visual tokens in")["total"] / self.total("tokens_in")

    def counts(self, title):
        """A panel's rates, as the counts that they came from."""
        scale = (self.end - self.start) / self.stretch
        return {name: rate * scale for name, rate in self.panel(title).items()}

    def query(self, expression, model=".+", instance=".+"):
        """The answer with Grafana's variables filled in, as (labels, value) pairs."""
        window = f"{round(1000 * (self.end - self.start))}ms"
        variables = {"__range": window, "__rate_interval": window}
        query = Template(expression).substitute(variables, model=model, instance=instance)
        answer = self.http.get("/api/v1/query", params={"query": query, "time": self.end})
        assert answer.is_success, answer.text
        return [(s["metric"], float(s["value"][1])) for s in answer.json()["data"]["result"]]

    def panel(self, title):
        """A panel's values by their names in its legend."""
        lines = [
            (re.sub(r"\{\{(\w+)\}\}", r"{\1}", legend).format(**labels), value)
            for legend, expression in queries(title).items()
            for labels, value in self.query(expression)
        ]
        assert len(dict(lines)) == len(lines), "two lines have one name"
        return dict(lines)

    def wait_for_scrape(self):
        """The time just after the next scrape that succeeds."""
        query = {"query": f"timestamp(up) > {time.time()} and up == 1"}

        def scraped():
            with suppress(httpx.TransportError):
                answer = self.http.get("/api/v1/query", params=query)
                return answer.is_success and answer.json()["data"]["result"]

        return float(eventually(scraped)[0]["value"][1]) + 0.01


@pytest.fixture(scope="module")
def server():
    """A rollout: fusion is off but under a preset's name, and every reduced request is audited."""
    config = json.dumps({"tau": "off", "audit": 1, "presets": PRESETS})
    with serve(
        checkpoint("internvl"),
        *serve_flags("internvl"),
        *("--served-model-name", "tiny", *PRESETS, "--tofu-config", config, "--dtype", "float32"),
    ) as running:
        yield running


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    [_, relabelled] = manifest("PodMonitor")["spec"]["podMetricsEndpoints"][0]["relabelings"]
    target = {
        "targets": [server.url.removeprefix("http://")],
        "labels": {relabelled["targetLabel"]: relabelled["replacement"]},
    }
    config = {
        "global": {
            "scrape_interval": f"{round(1000 * SCRAPE_SECONDS)}ms",
            "evaluation_interval": "1s",
        },
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "vllm", "static_configs": [target]}],
    }
    (folder / "config.yml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--web.listen-address={address}", "--config.file=config.yml", "--log.level=warn"]
    with subprocess.Popen(
        ["prometheus", *flags, "--storage.tsdb.path=data"], cwd=folder
    ) as process:
        try:
            with httpx.Client(base_url=f"http://{address}") as http:
                yield Watched(http)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def watched(prometheus, server):
    prometheus.start = prometheus.wait_for_scrape()
    prometheus.wait_for_scrape()

    def ask(*arguments, **body):
        start = time.monotonic()
        reply = server.chat(*arguments, **body)
        prometheus.replies.append(reply | {"seconds": time.monotonic() - start})
        reduced = sum(stats["rule"] != "off" for stats in prometheus.stats())
        eventually(lambda: server.metric("tofu_audit_requests_total") == reduced)

    for lap in range(2):  # The second lap hits the cache.
        for index, path in enumerate(PICTURES):
            ask(
                [path],
                f"{lap}?",
                {"tau": 0.85 if index % 2 else 0.95},
                model="canary",
                max_tokens=4,
            )
    for preset in (NONE, "whole", "harsh"):
        model, length = ("tiny", 6) if preset == NONE else (preset, 2)
        for index in range(REQUESTS[preset]):
            ask([picture(index % 4, (224, 224))], f"{index}?", model=model, max_tokens=length)
    ask(PICTURES[:1], tofu={"tau": "off"}, model="harsh")
    for _ in range(2):
        assert server.post(PICTURES[:1], tofu={"tau": 7}, model="canary").status_code == 400
    prometheus.wait_for_scrape()
    time.sleep(2)  # The rules have run since.
    prometheus.end = prometheus.wait_for_scrape()
    return prometheus


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_panel_has_data_and_obeys_the_filters(watched, server, panel):
    instance = server.url.removeprefix("http://")
    for target in panel["targets"]:
        found = watched.query(target["expr"], server.model, instance)
        assert found and all(math.isfinite(value) for _, value in found), target["expr"]
        assert watched.query(target["expr"], model="another") == []
        assert watched.query(target["expr"], instance="another") == []


def test_variables_list_the_model_and_the_instance(watched, server):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found[variable["name"]] = {labels[label] for labels, _ in watched.query(series)}
    assert server.model in found["model"]
    assert found["instance"] == {server.url.removeprefix("http://")}


def test_savings_agree_with_the_responses(watched):
    before, after = watched.total("tokens_in"), watched.total("tokens_out")
    assert after < before
    assert watched.panel("Share saved, all traffic")["total"] == pytest.approx(1 - after / before)
    seconds = watched.end - watched.start
    assert 1 <= watched.stretch <= seconds / (seconds - 4 * SCRAPE_SECONDS)
    assert watched.panel("Visual tokens out")["total"] == pytest.approx(after * watched.stretch)
    tokens = {"in": before, "encoded": watched.total("tokens_encoded"), "out": after}
    assert watched.counts("Visual tokens a second") == pytest.approx(tokens, 1e-3)
    kv_bytes = 2 * 2 * 2 * 32 * 4  # Keys and values, 2 layers, 2 heads of 32, and 4 bytes.
    saved = {"saved": (before - after) * kv_bytes}
    assert watched.counts("KV bytes saved a second") == pytest.approx(saved, 1e-3)

    shares, kv_saved = {}, {"unused": 0}
    for preset in REQUESTS:
        before, after = watched.total("tokens_in", preset), watched.total("tokens_out", preset)
        shares[preset] = 1 - after / before
        kv_saved[preset] = (before - after) * kv_bytes * watched.stretch
    assert watched.panel("Tokens saved") == pytest.approx(shares)
    assert watched.panel("KV bytes saved") == pytest.approx(kv_saved)


def test_requests_are_told_apart_by_preset(watched):
    served = {f"{preset} fused": REQUESTS[preset] for preset in REDUCED}
    served |= {f"{NONE} off": REQUESTS[NONE], "harsh off": 1}
    assert watched.counts("Image requests") == pytest.approx(served, 1e-3)
    assert watched.counts("Errors") == pytest.approx({"canary invalid": 2}, 1e-3)


@pytest.mark.parametrize("preset", REQUESTS)
def test_latency_and_length_of_each_preset(watched, preset):
    replies = [reply for reply in watched.replies if (reply["tofu"]["preset"] or NONE) == preset]
    length = fmean(reply["usage"]["completion_tokens"] for reply in replies)
    mean = f"{preset} mean"
    assert watched.panel("Answer length")[mean] == pytest.approx(length)
    first, last = (watched.panel(title)[mean] for title in ("Time to first token", "Request time"))
    assert 0 < first < last < fmean(reply["seconds"] for reply in replies)


def test_audit_panels_agree_with_the_server(watched, server):
    scored = {preset: REQUESTS[preset] for preset in REDUCED}
    stretched = {preset: count * watched.stretch for preset, count in scored.items()}
    assert watched.panel("Audits scored") == pytest.approx(stretched)

    def means(metric, **labels):
        return {p: server.metric(metric, preset=p, **labels) / n for p, n in scored.items()}

    divergence = watched.panel("Divergence from stock")
    assert divergence == pytest.approx(means("tofu_audit_divergence_sum"))
    assert divergence["whole"] < 0.005 and divergence["harsh"] > 0.1
    over_time = watched.panel("Divergence over time")
    assert over_time["harsh mean"] == pytest.approx(divergence["harsh"], 0.02)
    same = watched.panel("Same answer as stock")
    assert same == pytest.approx(means("tofu_audit_requests_total", outcome="same"))
    assert same["harsh"] < same["whole"] == 1
    assert watched.panel("Audits")["whole same"] == pytest.approx(scored["whole"], 0.02)


def test_fusion_panels_agree_with_the_responses(watched):
    images = [image for stats in watched.stats("canary") for image in stats["images"]]
    kept = fmean(image["tokens_out"] / image["tokens_in"] for image in images)
    assert watched.panel("Kept share")["canary mean"] == pytest.approx(kept)
    assert watched.panel("Threshold τ")["canary mean"] == pytest.approx(0.9)
    encoded = [stats for stats in watched.stats("canary") if not stats["images"][0]["cached"]]
    for title, key in (("Encode time", "encode_ms"), ("Fuse time", "fuse_ms")):
        reported = fmean(stats[key] for stats in encoded)
        assert 1000 * watched.panel(title)["canary mean"] == pytest.approx(reported, abs=0.1)

    reduced = [stats for stats in watched.stats() if stats["rule"] != "off"]
    hits = fmean(image["cached"] for stats in reduced for image in stats["images"])
    assert 0 < hits < 1 and watched.panel("Cache hits")["hit share"] == pytest.approx(hits)
    harsh = [stats for stats in reduced if stats["preset"] == "harsh"]
    kept = sum(stats["tokens_out"] for stats in harsh) / sum(stats["tokens_in"] for stats in harsh)
    assert watched.panel("Kept of reduced traffic")["harsh of all"] == pytest.approx(kept)


def test_alerts_are_pending_for_the_presets_that_deserve_them(watched):
    judged = "TofuKeepsTooLittle|TofuSavesNothing|TofuAnswersDrift|TofuAuditStarved"
    found = watched.query(f'ALERTS{{alertname=~"{judged}"}}')
    assert {(labels["alertname"], labels.get("preset")) for labels, _ in found} == {
        ("TofuKeepsTooLittle", "harsh"),
        ("TofuAnswersDrift", "harsh"),
        ("TofuSavesNothing", "whole"),
    }


def test_alerts_and_autoscaler_name_series_that_exist(watched):
    [trigger] = manifest("ScaledObject")["spec"]["triggers"]
    assert len(watched.query("count by (preset) (tofu_requests_waiting)")) == 1 + len(PRESETS)
    assert len(watched.query(trigger["metadata"]["query"])) == 1
    for rule in RULES:
        for selector in re.findall(r"\b(?:(?:preset:)?tofu_[\w:]+|up)(?:\{.*?\})?", rule["expr"]):
            assert watched.query(selector), selector
