"""A rule: everything that decides how one series of images is reduced, with `auto` settled."""

import math
from dataclasses import dataclass

from msgspec import Struct


class Threshold(Struct, frozen=True, tag=True):
    """A τ, which is raised where less than the share `floor` of the series would stay."""

    tau: float
    floor: float = 0

    def tau_for(self, tokens: int) -> float:
        return self.tau


class PaperThreshold(Threshold, frozen=True):
    """0.9 up to 256 tokens, 0.7 from 3328, linear between."""

    tau: float = 0.9

    def tau_for(self, tokens: int) -> float:
        along = min(max((tokens - 256) / (3328 - 256), 0), 1)
        return round(self.tau - 0.2 * along, 6)


class Keep(Struct, frozen=True, tag=True):
    """At most this share of the tokens."""

    share: float

    def target_for(self, tokens: int, images: int) -> int:
        # Rounding first keeps 0.29 × 100 from becoming 28.
        return max(math.floor(round(self.share * tokens, 6)), images)


class Budget(Struct, frozen=True, tag=True):
    """At most this many tokens."""

    tokens: int

    def target_for(self, tokens: int, images: int) -> int:
        return self.tokens


@dataclass(frozen=True)
class Rule:
    name: str
    """As responses and metrics call it."""
    amount: Threshold | PaperThreshold | Keep | Budget
    min_keep: float = 0
    """The share of each image that stays, whatever `amount` says."""
    method: str = "tofu"
    seed: int = 0
    profile: str | None = None
    """The digest of the engine's profile, if that is used."""
    skip: bool = False
    """Whether pixels may be left unencoded."""

    def least_of(self, tokens: int) -> int:
        """The fewest tokens that an image of this many may keep."""
        return at_least(self.min_keep, tokens)

    def least_of_series(self, sizes: list[int]) -> int:
        """A bound that holds before anything is encoded."""
        share = 0.0
        if isinstance(self.amount, Threshold) and not self.skip:
            share = 1 if self.amount.tau == 1 else self.amount.floor
        return max(sum(map(self.least_of, sizes)), at_least(share, sum(sizes)))


def at_least(share: float, tokens: int) -> int:
    return max(math.ceil(round(share * tokens, 6)), 1)
