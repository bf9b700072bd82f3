"""Interleaved rounds, so that a drift in the machine's speed weighs on every side alike."""

import math
import statistics
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Self, TypeVar

from pydantic import BaseModel

from vllm_tofu.measure.intervals import outward
from vllm_tofu.measure.workers import progress_bar

_Found = TypeVar("_Found")
CONFIDENCE = 0.95


class Spread(BaseModel):
    """A median over rounds, between two of the rounds' values. They are the nearest that make
    a 95 % interval, whatever the distribution; fewer than six rounds give only their range."""

    median: float
    low: float
    high: float
    rounds: int
    confidence: float | None = None
    """The chance that such an interval holds the true median."""

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        found = sorted(values)
        count, trimmed = len(found), 0
        while _confidence(count, trimmed + 1) >= CONFIDENCE:
            trimmed += 1
        return cls(
            median=statistics.median(found),
            low=found[trimmed],
            high=found[-1 - trimmed],
            rounds=count,
            confidence=_confidence(count, trimmed),
        )

    @property
    def kind(self) -> str:
        return "95 %" if (self.confidence or 0) >= CONFIDENCE else "range"

    @classmethod
    def of_ratios(cls, above: Iterable[float], below: Iterable[float]) -> Self:
        return cls.of(a / b for a, b in zip(above, below, strict=True))

    def __format__(self, spec: str) -> str:
        """`spec` gives the decimals, as in `.2f`."""
        return f"{self.median:{spec}} [{outward(self.low, self.high, int(spec[1:-1]))}]"


def _confidence(count: int, trimmed: int) -> float:
    """The interval misses if no more than `trimmed` values fall on one side of the median."""
    return 1 - 2 * sum(math.comb(count, side) for side in range(trimmed + 1)) / 2**count


async def interleave(
    title: str, sides: Mapping[str, Callable[[int], Awaitable[_Found]]], rounds: int
) -> dict[str, list[_Found]]:
    """Calls each side with each round's number. Every other round runs in reverse order."""
    results: dict[str, list[_Found]] = {name: [] for name in sides}
    with progress_bar() as bar:
        task = bar.add_task(title, total=rounds * len(sides))
        for number in range(rounds):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                results[name].append(await sides[name](number))
                bar.advance(task)
    return results
