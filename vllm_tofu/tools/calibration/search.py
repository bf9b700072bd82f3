"""Spends a tolerance where it buys the most time: on thinning, skipping, fusing, or several."""

import math
from collections.abc import Callable
from functools import cache

from vllm_tofu.profiles.format import Measured
from vllm_tofu.tools.calibration.bounds import least_tolerance

Levels = tuple[int, ...]
"""How hard each means is used, from 0, which is not at all."""

LEAST_GAIN = 0.03
"""A level that saves less of stock's time than this is passed over without asking the model."""
OVERSHOOT = 1.3
"""It goes on to this many times the tolerance, to show what a larger one would buy."""


def explore(
    highest: Levels,
    time: Callable[[Levels], float],
    measure: Callable[[Levels], Measured],
    tolerance: float,
) -> dict[Levels, Measured]:
    """Walks up from stock, each time along the axis that last saved the most for its divergence."""
    time, here = cache(time), (0,) * len(highest)
    found = {here: measure(here)}

    def next_on(axis: int) -> Levels | None:
        for level in range(here[axis] + 1, highest[axis] + 1):
            levels = (*here[:axis], level, *here[axis + 1 :])
            if time(here) - time(levels) >= LEAST_GAIN:
                return levels
        return None

    yields = dict.fromkeys(range(len(highest)), math.inf)
    while yields:
        axis = max(yields, key=lambda axis: yields[axis])
        there = next_on(axis)
        if there and there not in found:
            found[there] = measure(there)
        if there is None or least_tolerance(found[there]) > OVERSHOOT * tolerance:
            del yields[axis]
            continue
        added = max(found[there].divergence - found[here].divergence, 1e-5)
        yields[axis] = (time(here) - time(there)) / added
        if yields[axis] == max(yields.values()):
            here = there
    return found


def best(found: dict[Levels, Measured], tolerance: float) -> Levels:
    within = [levels for levels in found if least_tolerance(found[levels]) <= tolerance]
    return min(within, key=lambda levels: (found[levels].time or 1, found[levels].divergence))
