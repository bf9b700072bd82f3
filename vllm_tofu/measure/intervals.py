"""Shares and paired differences with 95 % intervals that stay honest on few questions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from pydantic import BaseModel

Z = NormalDist().inv_cdf(0.975)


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
