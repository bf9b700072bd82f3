"""What a tolerance demands of a measurement."""

import math

from vllm_tofu.profiles.format import HeldOutVerdict, Measured

TASK_FACTOR, WORST_FACTOR = 2, 4
"""How many times the tolerance one task may have, and the worst tenth of the images."""
SMALL_PRINT = 0.95
"""The share of the planted labels that stock reads which must still be read."""
ENOUGH_HELD_OUT = 20
FAR = 2
"""A held-out measure at this many times its bound fails, however few the images are."""


def least_tolerance(found: Measured, *, with_margin: bool = True) -> float:
    """The least at which it passes. None makes up for lost print."""
    read, readable = found.small_print
    if read < SMALL_PRINT * readable:
        return math.inf
    return max(found.divergence + with_margin * (found.margin or 0), _spread(found))


def _spread(found: Measured) -> float:
    """The least tolerance at which its worst task and its worst images pass."""
    worst_task = max(found.tasks.values(), default=0)
    return max(worst_task / TASK_FACTOR, (found.worst_images or 0) / WORST_FACTOR)


def verdict(held_out: Measured | None, groups: int, tolerance: float) -> HeldOutVerdict:
    if held_out is None:
        return "too few to tell"
    if groups >= ENOUGH_HELD_OUT and least_tolerance(held_out, with_margin=False) <= tolerance:
        return "holds"
    read, readable = held_out.small_print
    clearly_over = held_out.divergence - (held_out.margin or math.inf) > tolerance
    lost_print = read < SMALL_PRINT * readable - 1  # One label can be a near tie.
    # A few ruined images widen the interval, and would so hide behind it.
    far_over = _spread(held_out) > FAR * tolerance
    return "exceeded" if clearly_over or far_over or lost_print else "too few to tell"
