"""The panels on what the live test does not give: skipped tiles and dropped audits."""

from string import Template

import pytest

from tests.deploy.files import queries
from tests.deploy.simulated import Traffic, expect, with_canary

pytestmark = pytest.mark.slow
VARIABLES = {"model": "m", "instance": "a", "__range": "30m", "__rate_interval": "5m"}
CANARY = Traffic(fused=4, off=1, encoded=0.5, thinned_to=0.2, kept=0.25, audits=1, dropped=3)
REST, ALONE = '{preset="(none)"}', '{preset="canary"}'


@pytest.mark.parametrize(
    ("title", "legend", "percent"),
    [
        ("Encoder's work saved", "{{preset}}", {REST: 0, ALONE: 72}),
        ("Tokens saved", "{{preset}}", {REST: 0, ALONE: 60}),
        ("Saved over time", "{{preset}} encoder", {REST: 0, ALONE: 72}),
        ("Saved over time", "{{preset}} tokens", {REST: 0, ALONE: 60}),
        ("Encoder's work saved, all traffic", "total", {"{}": 4}),
        ("Share saved, all traffic", "total", {"{}": 3}),
        ("Kept of reduced traffic", "{{preset}} of all", {ALONE: 25}),
        ("Kept of reduced traffic", "{{preset}} of encoded", {ALONE: 50}),
        ("Audits scored", "{{preset}}", {ALONE: 3000}),
    ],
)
def test_panel_reads(title, legend, percent):
    query = Template(queries(title)[legend]).substitute(VARIABLES)
    expect(with_canary([CANARY] * 40), f"round(100 * ({query}))", 40, percent)
