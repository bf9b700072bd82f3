"""Made-up traffic, as the series that `promtool` runs rules and queries on."""

import subprocess
import tempfile
from dataclasses import dataclass
from itertools import accumulate

import yaml

from tests.deploy.files import ALERTS

TOKENS_A_REQUEST = 1000


@dataclass
class Traffic:
    """One preset's minute on one server. `encoded` and `kept` are shares of the reduced tokens."""

    fused: float = 0
    off: float = 0
    failed: float = 0
    overloaded: float = 0
    invalid: float = 0
    encoded: float = 1
    thinned_to: float = 1
    """Of the work on the encoded tokens."""
    kept: float = 0.5
    slow_share: float = 0
    audits: float = 0
    dropped: float = 0
    divergence: float = 0.02

    def increments(self):
        """(metric, its own labels, what a minute adds)."""
        off, reduced = self.off * TOKENS_A_REQUEST, self.fused * TOKENS_A_REQUEST
        for outcome in ("fused", "off", "failed", "overloaded", "invalid"):
            yield "tofu_requests_total", {"outcome": outcome}, getattr(self, outcome)
        for stage, share in (("in", 1), ("encoded", self.encoded), ("out", self.kept), ("off", 0)):
            yield f"tofu_visual_tokens_{stage}_total", {}, off + reduced * share
        yield "tofu_encoder_work_tokens_total", {}, off + reduced * self.encoded * self.thinned_to
        for bound, share in (("1", 1 - self.slow_share), ("10", 1), ("+Inf", 1)):
            yield "tofu_queue_seconds_bucket", {"le": bound}, self.fused * share
        yield "tofu_audit_divergence_sum", {}, self.audits * self.divergence
        yield "tofu_audit_divergence_count", {}, self.audits
        yield "tofu_audit_requests_total", {"outcome": "different"}, self.audits
        yield "tofu_audit_requests_total", {"outcome": "dropped"}, self.dropped


def series(metric, values, **labels):
    pairs = ", ".join(f'{key}="{value}"' for key, value in labels.items() if value)
    return {"series": f"{metric}{{{pairs}}}", "values": " ".join(f"{x:f}" for x in values)}


def counters(minutes, instance="a", preset="", model="m"):
    """The series of a list of `Traffic`, one for each minute."""
    shared = {"model_name": model, "instance": instance, "preset": preset}
    return [
        series(steps[0][0], accumulate((s[2] for s in steps), initial=0), **steps[0][1], **shared)
        for steps in zip(*(minute.increments() for minute in minutes), strict=True)
    ]


def with_canary(minutes, **where):
    """The canary's traffic beside 95 requests a minute that have no preset and take "off"."""
    rest = [Traffic(off=95)] * len(minutes)
    return counters(rest, **where) + counters(minutes, preset="canary", **where)


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def expect(inputs, query, minute, samples):
    """At that minute, the query gives exactly these values by their labels."""
    samples = [{"labels": labels, "value": value} for labels, value in samples.items()]
    expectation = {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [expectation]}
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        yaml.dump({"rule_files": [str(ALERTS)], "tests": [case]}, file)
        file.flush()
        promtool("test", "rules", file.name)


def expect_firing(inputs, minute, alerts, **labels):
    """Exactly these alerts fire at that minute, each once and with these labels."""
    query = f'count by (alertname, {", ".join(labels)}) (ALERTS{{alertstate="firing"}})'
    named = (series("", [], alertname=alert, **labels)["series"] for alert in alerts)
    expect(inputs, query, minute, dict.fromkeys(named, 1))
