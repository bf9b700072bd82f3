"""Finding a τ whose result lands in a window, in as few scans as possible.

A row usually merges if some earlier row is closer than τ, so the nearest neighbours of a sample of
rows predict how many stay. That gives the first τ and the first correction; secants do the rest.
Steps are taken in depth = −log(1 − τ), in which the count grows far more evenly than in τ.
"""

import math
from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple

from torch import Tensor

from vllm_tofu.kernels.kernel import Scanner, count_rows
from vllm_tofu.kernels.steps import Steps

LOWEST_TAU = 1e-6
# Float32 cosines cannot tell a τ any closer to 1 from 1.
SMALLEST_GAP = 1e-7
# A bracket this narrow is not divided further.
RESOLUTION = 2e-4
# How far from such a bracket the last depths lie.
AROUND = (0.002, 0.005, 0.012, 0.03)
MAX_SCANS = 40


class Probe(NamedTuple):
    """One scan, and the level at which the caller measured it."""

    tau: float
    assignment: Tensor
    rows: int
    level: float

    @property
    def depth(self) -> float:
        return _depth(1 - self.tau)


class Goal(NamedTuple):
    """A window for a level that grows, more or less, with the number of rows kept."""

    measure: Callable[[Tensor], float]
    lowest: float
    highest: float

    @property
    def aim(self) -> float:
        return (self.lowest + self.highest) / 2

    def is_met(self, by: Probe) -> bool:
        return self.lowest <= by.level <= self.highest


class Predictor:
    """Predicts from a sample of rows the depth at which a given number of rows stays."""

    def __init__(self, scanner: Scanner, index: int) -> None:
        self._length = scanner.lengths[index]
        gaps = sorted(scanner.neighbour_gaps(index), reverse=True)
        self._depths = [_depth(gap) for gap in gaps]

    def guess(self, last: Probe, aim: float) -> float:
        """The depth for a level, corrected by the miss at `last` as far as that is relevant."""
        wanted = last.rows * aim / max(last.level, 1e-3)
        relevance = min(last.rows / max(wanted, 1), 1) if last.tau < 1 else 0
        return self._quantile(wanted) + relevance * (last.depth - self._quantile(last.rows))

    def _quantile(self, rows: float) -> float:
        depths = self._depths
        place = min(max(rows / self._length * len(depths) - 0.5, 0), len(depths) - 1)
        low, high = depths[math.floor(place)], depths[math.ceil(place)]
        return low + (high - low) * (place % 1)


# Yields each τ to scan, is sent its assignment, and returns every probe that it made.
Search = Generator[float, Tensor, list[Probe]]


def probe(tau: float, goal: Goal) -> Generator[float, Tensor, Probe]:
    assignment = yield tau
    return Probe(tau, assignment, count_rows(assignment), goal.measure(assignment))


def narrow(scanner: Scanner, index: int, goal: Goal, start: Probe) -> Search:
    """From a probe outside the window, scan until one is inside or none is likely to be."""
    predictor = Predictor(scanner, index)
    # A probe at τ = 1 costs nothing, but says nothing about where the count begins to fall.
    probes = [start]
    if start.tau == 1:
        probes = [(yield from probe(_tau(predictor.guess(start, goal.aim)), goal))]
    bracket = _Bracket(goal, predictor)
    while len(probes) < MAX_SCANS and not goal.is_met(probes[-1]):
        depth = bracket.next_depth(probes)
        # A τ comes up twice at the end of its range.
        if depth is None or any(_tau(depth) == seen.tau for seen in probes):
            break
        probes.append((yield from probe(_tau(depth), goal)))
    return [start, *probes]


class _Bracket:
    """The closest probes on both sides of the window, and where to look next."""

    def __init__(self, goal: Goal, predictor: Predictor) -> None:
        self._goal, self._predictor = goal, predictor
        self._below: Probe | None = None
        self._above: Probe | None = None
        self._widths: list[float] = []
        self._around_leap: list[float] | None = None

    def next_depth(self, probes: list[Probe]) -> float | None:
        """Call it once after each probe. `None` gives up."""
        if self._around_leap is not None:
            return self._around_leap.pop(0) if self._around_leap else None
        last, aim = probes[-1], self._goal.aim
        if last.level < self._goal.lowest:
            self._below = last
        else:
            self._above = last
        below, above = self._below, self._above
        guesses = [*_secant(probes, aim), self._predictor.guess(last, aim)]
        if not (below and above):
            # The least step grows, or a plateau would never be crossed.
            direction, least = 1 if below else -1, 0.002 * 3 ** (len(probes) - 1)
            return last.depth + direction * max(direction * (guesses[0] - last.depth), least)
        if above.rows - below.rows == 1:
            return None
        self._widths.append(width := above.depth - below.depth)
        if width < RESOLUTION:
            # The count leaps over the window here. It is not monotone, so it may enter close by.
            self._around_leap = [last.depth + way * step for step in AROUND for way in (1, -1)]
            return self._around_leap.pop(0)
        stalled = len(self._widths) > 2 and width > self._widths[-3] / 2
        inside = [] if stalled else [g for g in guesses if below.depth < g < above.depth]
        return inside[0] if inside else (below.depth + above.depth) / 2


def run_together(scanner: Scanner, searches: Mapping[int, Search]) -> Steps[dict[int, list[Probe]]]:
    """Advance the searches in lockstep, so that a GPU scans all their sequences at once."""
    taus = {index: next(search) for index, search in searches.items()}
    finished = {}
    while taus:
        assignments = yield from scanner.scan(list(map(taus.get, range(len(scanner.lengths)))))
        for index, assignment in enumerate(assignments):
            if assignment is not None:
                try:
                    taus[index] = searches[index].send(assignment)
                except StopIteration as stop:
                    finished[index] = stop.value
                    del taus[index]
    return finished


def _secant(probes: list[Probe], aim: float) -> list[float]:
    """Where the line through the last two probes meets the aim, if that line rises."""
    if len(probes) < 2:
        return []
    previous, last = probes[-2:]
    run, rise = last.depth - previous.depth, last.level - previous.level
    return [last.depth + (aim - last.level) * run / rise] if run * rise > 0 else []


def _depth(gap: float) -> float:
    return -math.log(min(max(gap, SMALLEST_GAP), 1))


def _tau(depth: float) -> float:
    """With no more digits than the search can resolve, since responses report it."""
    depth = min(max(depth, 0), _depth(0))
    return max(round(-math.expm1(-depth), 5 + int(depth / math.log(10))), LOWEST_TAU)
