"""Each alert fires, under promtool, on the fault that it is for and on nothing milder."""

import pytest

from tests.deploy.files import ALERT_NAMES, DEPLOY, ROOT, manifest
from tests.deploy.simulated import (
    Traffic,
    counters,
    expect,
    expect_firing,
    promtool,
    series,
    with_canary,
)

NEARLY_FAULTY = {"fused": 900, "failed": 5, "overloaded": 5, "invalid": 90, "slow_share": 0.04}
SERVER_FAULTS = {
    "VllmDown": {},
    "TofuNotActive": {},
    "TofuRequestsFailing": {"failed": 20},
    "TofuOverloaded": {"overloaded": 20},
    "TofuRequestsInvalid": {"invalid": 150},
    "TofuQueueSlow": {"slow_share": 0.2},
}
# A canary of five requests a minute, unless a case says otherwise, and the alerts that it raises.
CANARIES = {
    "healthy": ({"audits": 1}, []),
    "idle": ({"fused": 0}, []),
    "off as well": ({"fused": 0, "off": 5}, []),
    "no profile, on documents": ({"kept": 0.97}, []),
    "a profile that skips most of each photo": ({"encoded": 0.15, "kept": 0.1}, []),
    "a profile at its floor": ({"kept": 0.2}, []),
    "merges too much": ({"kept": 0.16}, ["TofuKeepsTooLittle"]),
    "skips, then merges too much": ({"encoded": 0.5, "kept": 0.08}, ["TofuKeepsTooLittle"]),
    "skips too much": ({"encoded": 0.04, "kept": 0.04}, ["TofuKeepsTooLittle"]),
    "both too much": ({"encoded": 0.3, "kept": 0.01}, ["TofuKeepsTooLittle"]),
    "too few requests to judge": ({"fused": 0.3, "kept": 0.06}, []),
    "just enough requests": ({"fused": 0.4, "kept": 0.06}, ["TofuKeepsTooLittle"]),
    "saves nothing": ({"kept": 0.99}, ["TofuSavesNothing"]),
    "only thins": ({"kept": 1, "thinned_to": 0.8}, []),
    "long descriptions": ({"audits": 2, "divergence": 0.06}, []),
    "drifts": ({"audits": 2, "divergence": 0.1}, ["TofuAnswersDrift"]),
    "drifts, with few audits": ({"audits": 0.15, "divergence": 0.1}, ["TofuAnswersDrift"]),
    "too few audits to judge": ({"audits": 0.13, "divergence": 0.9}, []),
    "most audits dropped, but enough left": ({"audits": 0.5, "dropped": 4}, []),
    "too few audits left": ({"audits": 0.1, "dropped": 1}, ["TofuAuditStarved"]),
    "a few audits dropped": ({"audits": 0.01, "dropped": 0.1}, []),
    "one in ten fails": ({"failed": 0.5}, ["TofuRequestsFailing"]),
    "half is refused": ({"invalid": 5}, ["TofuRequestsInvalid"]),
}


def test_every_alert_is_tested_and_explained():
    tested = {*SERVER_FAULTS, *(alert for _, alerts in CANARIES.values() for alert in alerts)}
    assert tested == ALERT_NAMES
    manual = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    assert [name for name in ALERT_NAMES if f"| `{name}` |" not in manual] == []


@pytest.mark.slow
def test_configuration_is_valid():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


@pytest.mark.slow
@pytest.mark.parametrize("alert", SERVER_FAULTS)
def test_only_the_faulty_instance_raises_only_this_alert(alert):
    instances = {
        "healthy": Traffic(**NEARLY_FAULTY),
        "idle": Traffic(),
        "faulty": Traffic(**NEARLY_FAULTY | SERVER_FAULTS[alert]),
    }
    inputs = []
    for instance, traffic in instances.items():
        fault = alert if instance == "faulty" else None
        inputs.append(series("up", [fault != "VllmDown"] * 71, job="vllm", instance=instance))
        if fault not in ("VllmDown", "TofuNotActive"):
            inputs.append(series("tofu_info", [1] * 71, instance=instance))
            inputs += counters([traffic] * 70, instance)
    expect_firing(inputs, 70, [alert], instance="faulty")


@pytest.mark.slow
@pytest.mark.parametrize("case", CANARIES)
def test_a_small_canary_is_judged_alone(case):
    changes, alerts = CANARIES[case]
    inputs = with_canary([Traffic(**{"fused": 5} | changes)] * 380)
    expect_firing(inputs, 380, alerts, model_name="m", preset="canary")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "alerts"), [(0.1, ["TofuKeepsTooLittle"]), (0.9, []), (1, ["TofuSavesNothing"])]
)
def test_off_requests_under_the_same_name_do_not_count(kept, alerts):
    inputs = counters([Traffic(fused=5, off=95, kept=kept)] * 70)
    expect_firing(inputs, 70, alerts, model_name="m", preset="")


@pytest.mark.slow
def test_a_sound_preset_or_model_does_not_hide_a_destructive_one():
    sound = [Traffic(fused=1000, audits=100)] * 70
    destructive = [Traffic(fused=5, kept=0.1, audits=2, divergence=0.2)] * 70
    inputs = counters(sound) + counters(sound, "b", "canary", model="other")
    inputs += counters(destructive, preset="canary")
    alerts = ["TofuKeepsTooLittle", "TofuAnswersDrift"]
    expect_firing(inputs, 70, alerts, model_name="m", preset="canary")


@pytest.mark.slow
def test_replicas_pool_their_audits():
    minutes = [Traffic(fused=5, audits=0.3, divergence=0.2)] * 120
    one, other = (with_canary(minutes, instance=instance) for instance in "ab")
    expect_firing(one, 120, [], preset="canary")
    expect_firing(one + other, 120, ["TofuAnswersDrift"], preset="canary")


@pytest.mark.slow
def test_drift_on_a_busy_preset_is_raised_and_cleared_within_the_hour():
    sound, drifting = (Traffic(fused=500, audits=5, divergence=x) for x in (0.02, 0.15))
    inputs = counters([sound] * 360 + [drifting] * 360 + [sound] * 30)
    for minute, alerts in ((360, []), (395, ["TofuAnswersDrift"]), (750, [])):
        expect_firing(inputs, minute, alerts, model_name="m")


@pytest.mark.slow
def test_autoscaler_adds_both_queues_over_presets_and_replicas():
    [trigger] = manifest("ScaledObject")["spec"]["triggers"]
    queues = [
        ("vllm:num_requests_waiting", "a", "", 1),
        ("vllm:num_requests_waiting", "b", "", 2),
        ("tofu_requests_waiting", "a", "", 4),
        ("tofu_requests_waiting", "a", "canary", 8),
        ("tofu_requests_waiting", "b", "canary", 16),
    ]
    inputs = [
        series(metric, [waiting] * 3, app="vllm-tofu", instance=instance, preset=preset)
        for metric, instance, preset, waiting in queues
    ]
    expect(inputs, trigger["metadata"]["query"], 2, {"{}": 31})
