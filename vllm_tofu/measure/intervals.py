"""Shares and paired differences with 95 % intervals that stay honest on few questions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np
from pydantic import BaseModel

Z = NormalDist().inv_cdf(0.975)
DRAWS = 2000
FEW = 20
"""Fewer values than this say too little about how large the next could be."""


class Interval(BaseModel):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    value: float
    centre: float
    variance: float
    floor: float

    @classmethod
    def share(cls, hits: Sequence[bool]) -> "Estimate":
        """Agresti and Coull's adjustment."""
        n = len(hits) + Z**2
        centre = (sum(hits) + Z**2 / 2) / n
        return cls(fmean(hits), centre, centre * (1 - centre) / n, floor=0)

    @classmethod
    def difference(cls, changes: Sequence[int]) -> "Estimate":
        """Of pairs, each -1, 0 or 1. Agresti and Min add half a pair to each cell of the table,
        so a small sample in which nothing changed does not claim certainty."""
        n = len(changes) + 2
        centre = sum(changes) / n
        changed = sum(map(abs, changes)) + 1
        return cls(fmean(changes), centre, (changed / n - centre**2) / n, floor=-1)

    def interval(self) -> Interval:
        reach = Z * self.variance**0.5
        return Interval(
            value=round(self.value, 5),
            low=round(min(self.value, max(self.floor, self.centre - reach)), 5),
            high=round(max(self.value, min(1, self.centre + reach)), 5),
        )


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Of independent estimates, each with the same weight."""
    return Estimate(
        fmean(each.value for each in estimates),
        fmean(each.centre for each in estimates),
        fmean(each.variance for each in estimates) / len(estimates),
        estimates[0].floor,
    )


def mean_of_chances(groups: Sequence[Sequence[float]], few: int = FEW) -> Interval:
    """Of values from 0 to 1. Each group has the same weight.

    Most such values are near 0 and a few are large, so the normal interval ends too low. This is
    a Bayesian bootstrap with one unseen value more: 0 for the lower end, and for the upper end
    twice the largest seen, or 1 if there are under `few`.
    """
    random = np.random.default_rng(0)
    lows, highs = [], []
    for values in groups:
        weights = random.dirichlet(np.ones(len(values) + 1), DRAWS)
        lows.append(weights @ [*values, 0])
        highs.append(weights @ [*values, min(1, 2 * max(values)) if len(values) >= few else 1])
    return Interval(
        value=round(fmean(map(fmean, groups)), 5),
        low=round(float(np.quantile(np.mean(lows, axis=0), 0.025)), 5),
        high=round(float(np.quantile(np.mean(highs, axis=0), 0.975)), 5),
    )


def ratio_of_sums(pairs: Sequence[tuple[float, float]]) -> Interval:
    """The first values' sum over the second's, with a Bayesian bootstrap over the pairs."""
    random, values = np.random.default_rng(0), np.array(pairs)
    sums = np.array([random.exponential(size=len(values)) @ values for _ in range(DRAWS)])
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975])
    above, below = values.sum(0)
    return Interval(value=round(above / below, 5), low=round(low, 5), high=round(high, 5))


def outward(low: float, high: float, digits: int, sign: str = "") -> str:
    """Rounded away from each other: an end of 0.9946 must not read as 1.00."""
    scale = 10**digits
    ends = math.floor(round(low * scale, 6)), math.ceil(round(high * scale, 6))
    return ", ".join(f"{end / scale:{sign}.{digits}f}" for end in ends)
