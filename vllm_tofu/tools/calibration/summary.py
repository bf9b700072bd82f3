"""What `calibrate` tells its operator at the end."""

import json
import math
from pathlib import Path

from rich.console import Console
from rich.table import Table

from vllm_tofu.errors import TofuError
from vllm_tofu.profiles.format import Calibration, Measured, Profile
from vllm_tofu.tools.calibration.bounds import least_tolerance

WORTHWHILE = 0.02
"""The share of the time, or of the tokens, by which a profile must beat having none."""
ADVICE = {
    "holds": "The tolerance holds on the held-out images.",
    "too few to tell": "The held-out images are too few to tell whether the tolerance holds: "
    "give more images, and check with `vllm-tofu eval`.",
}


def show(profile: Profile, path: Path) -> None:
    """Raises if the profile must not be served."""
    found, console = profile.calibration, Console(markup=False, highlight=False, soft_wrap=True)
    assert found and found.no_profile
    console.print(_table(found), soft_wrap=False)
    if found.held_out:
        tasks = ", ".join(f"{task} {value:.3f}" for task, value in found.held_out.tasks.items())
        console.print(f"Held-out divergence by task: {tasks}")
    for resolution, result in found.elsewhere:
        used = "used" if resolution in (profile.resolutions or []) else "not used"
        console.print(
            f"At {json.dumps(resolution)}: divergence {result.divergence:.3f}, {used} there."
        )
    if found.verdict == "exceeded":
        raise TofuError(
            f"{path} exceeds the tolerance on the held-out images, and will not be served: "
            "give more images or a lower --tolerance"
        )
    chosen, default = found.fitted, found.no_profile
    gains = (default.time or 1) - (chosen.time or 1), default.kept - chosen.kept
    if max(gains) < WORTHWHILE:
        console.print(
            "At this tolerance the profile saves nothing over having none. "
            "Give more images, or take a larger --tolerance from the table: "
            "a second run reuses this one's work."
        )
    else:
        console.print(f"{ADVICE[found.verdict]}\nServe it with --tofu-config.profile {path}")


def _table(found: Calibration) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in "", "tolerance", "time saved", "encoder", "kept", "divergence", "labels read":
        table.add_column(heading, justify="right" if heading else "left", no_wrap=not heading)
    fastest = math.inf
    for result in sorted(found.tried, key=least_tolerance):
        if (result.time or 1) < fastest or result == found.fitted:  # The others buy nothing.
            fastest = result.time or 1
            table.add_row("chosen" if result == found.fitted else "", *_cells(result))
    for name, other in ("no profile", found.no_profile), ("held out", found.held_out):
        if other:
            table.add_row(name, *_cells(other))
    return table


def _cells(result: Measured) -> list[str]:
    needed = least_tolerance(result)
    return [
        "none" if needed == math.inf else f"{math.ceil(needed * 1000) / 1000:.3f}",
        f"{1 - (result.time or 1):.0%}",
        f"{result.encoder_work:.0%}",
        f"{result.kept:.0%}",
        f"{result.divergence:.3f}",
        "{} of {}".format(*result.small_print),
    ]
