"""Interleaved rounds, so that a drift in the machine's speed weighs on every side alike."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Self, TypeVar

import numpy as np
from pydantic import BaseModel

from vllm_tofu.measure.workers import progress_bar

Result = TypeVar("Result")
RESAMPLES = 2000


class Spread(BaseModel):
    """A median over rounds and its 95 % bootstrap interval. With up to 5 rounds, their range."""

    median: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        found = np.fromiter(values, float)
        resampled = np.random.default_rng(0).choice(found, (RESAMPLES, len(found)))
        low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
        return cls(median=float(np.median(found)), low=low, high=high, rounds=len(found))

    @classmethod
    def of_ratios(cls, above: Iterable[float], below: Iterable[float]) -> Self:
        return cls.of(a / b for a, b in zip(above, below, strict=True))

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


async def interleave(
    title: str, sides: Mapping[str, Callable[[int], Awaitable[Result]]], rounds: int
) -> dict[str, list[Result]]:
    """Calls each side with each round's number. Every other round runs in reverse order."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    with progress_bar() as bar:
        task = bar.add_task(title, total=rounds * len(sides))
        for number in range(rounds):
            for name in list(sides)[:: -1 if number % 2 else 1]:
                results[name].append(await sides[name](number))
                bar.advance(task)
    return results
