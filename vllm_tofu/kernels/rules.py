"""The two searches for τ: down to a target, and up to a floor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vllm_tofu.kernels.kernel import Scanner, count_rows
from vllm_tofu.kernels.search import Goal, Probe, Search, narrow, probe, run_together
from vllm_tofu.kernels.steps import Steps

# A search stops once it is this close to its target.
TOLERANCE = 0.05
# A count that grows by more rows than this, between two τ that cannot be told apart, has leapt.
LEAP = 3


@dataclass(frozen=True)
class Found:
    """A τ, the assignment that a scan at that τ gives, and its token count."""

    tau: float
    assignment: Tensor
    count: int


def search_at_most(
    scanner: Scanner,
    targets: Sequence[int | None],
    count: Callable[[int, Tensor], int] | None = None,
) -> Steps[list[Found | None]]:
    """For each sequence, the closest result seen under its target, or else the smallest seen.

    `count(index, assignment)` says how many tokens a result has: by default, its output rows.
    A target of None skips a sequence.
    """

    def search(index: int, target: int) -> Search:
        measure = partial(count, index) if count else count_rows
        goal = Goal(measure, math.ceil((1 - TOLERANCE) * target), target)
        unfused = yield from probe(1.0, goal)
        if unfused.level <= target or unfused.rows < 2:
            return [unfused]
        return (yield from narrow(scanner, index, goal, unfused))

    def closest(probes: list[Probe], target: int) -> Found:
        best = min(probes, key=lambda seen: (seen.level > target, abs(seen.level - target)))
        return Found(best.tau, best.assignment, int(best.level))

    searches = {i: search(i, target) for i, target in enumerate(targets) if target is not None}
    probes = yield from run_together(scanner, searches)
    return [
        None if target is None else closest(probes[i], target) for i, target in enumerate(targets)
    ]


def raise_until(
    scanner: Scanner, taus: Sequence[float | None], surplus: Callable[[int, Tensor], float]
) -> Steps[list[Found | None]]:
    """Scan at `taus`, and raise each τ that keeps too little until it keeps just enough.

    `surplus(index, assignment)` is kept / needed − 1. Where rows tie, the count leaps from too few
    to far too many: the result is then the one before the leap, for the caller to fill up.
    A τ of None skips a sequence, and `count` is the number of output rows.
    """

    def search(index: int, tau: float) -> Search:
        goal = Goal(lambda assignment: 1 + surplus(index, assignment), 1, 1 + TOLERANCE)
        start = yield from probe(tau, goal)
        if start.level >= 1:
            return [start]
        unfused = yield from probe(1.0, goal)
        if unfused.level <= 1:
            return [unfused]
        probes = yield from narrow(scanner, index, goal, start)
        return [unfused, start, *(seen for seen in probes if seen.tau > tau)]

    def closest(probes: list[Probe]) -> Found:
        best = min(probes, key=lambda seen: (seen.level < 1, seen.level, seen.tau))
        if too_few := [seen for seen in probes if seen.level < 1]:
            last = max(too_few, key=lambda seen: (seen.level, -seen.tau))
            if best.level > 1 + TOLERANCE and best.rows - last.rows > LEAP:
                best = last
        return Found(best.tau, best.assignment, best.rows)

    searches = {index: search(index, tau) for index, tau in enumerate(taus) if tau is not None}
    probes = yield from run_together(scanner, searches)
    return [None if tau is None else closest(probes[index]) for index, tau in enumerate(taus)]
