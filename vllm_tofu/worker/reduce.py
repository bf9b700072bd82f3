"""Reduce: finds each series' τ under its rule, and hands the groups to the rule's method."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor

from vllm_tofu.errors import Refusal, TofuError
from vllm_tofu.kernels.kernel import NOT_FINITE, Scanner
from vllm_tofu.kernels.rules import Found, raise_until, search_at_most
from vllm_tofu.kernels.steps import Steps
from vllm_tofu.methods import METHODS
from vllm_tofu.methods.floors import fill_up, floor_of, floor_share
from vllm_tofu.methods.importance import Importance
from vllm_tofu.methods.series import Grouping, Series, concatenate
from vllm_tofu.rows import Reduced
from vllm_tofu.rule import Threshold
from vllm_tofu.settings import REQUEST_PREFIX


def reduce(batch: list[Series], importance: Importance | None) -> Steps[list[list[Reduced]]]:
    """Reduce several series, scanning them together. A target out of reach is a `Refusal`."""
    if not all(image.is_finite for series in batch for image in series.images):
        raise TofuError(NOT_FINITE)
    scans = []
    for series in batch:
        scans.append((yield from _Scan.of(series, importance)))
    scanner = Scanner([scan.keys for scan in scans], [scan.slack for scan in scans], vetted=True)

    def count(index: int, assignment: Tensor) -> int:
        return scans[index].count(assignment)

    def surplus(index: int, assignment: Tensor) -> float:
        return scans[index].surplus(assignment)

    searched = yield from search_at_most(scanner, [scan.search_target for scan in scans], count)
    for scan, found in zip(scans, searched, strict=True):
        scan.check_reached(found)
    starts = [scan.lowest_tau(found) for scan, found in zip(scans, searched, strict=True)]
    raised = yield from raise_until(scanner, starts, surplus)
    del scanner  # It holds a copy of the keys.
    results = []
    for scan, before, after in zip(scans, searched, raised, strict=True):
        if len(scan.series.images) > 1:
            yield  # Its means take one pass over all of its rows.
        results.append(scan.reduce(after or before))
    return results


@dataclass
class _Scan:
    """A series as Algorithm 1 sees it."""

    series: Series
    keys: Tensor
    """[V, C]: what is compared."""
    slack: Tensor | None = None
    mass: Tensor | None = None

    @classmethod
    def of(cls, series: Series, importance: Importance | None) -> Steps["_Scan"]:
        compared = [image.visual[:, : image.compared_columns] for image in series.images]
        if not (series.rule.profile and importance):
            return cls(series, concatenate(compared))
        weighed = []
        for rows in compared:
            weighed.append(importance(rows))
            if len(compared) > 1:
                yield
        return cls(series, *(concatenate(list(parts)) for parts in zip(*weighed, strict=True)))

    @property
    def target(self) -> int | None:
        """The most rows that may stay. Floors win over it."""
        amount = self.series.rule.amount
        if isinstance(amount, Threshold):
            return None
        target = amount.target_for(self.series.tokens, len(self.series.images))
        return max(target, floor_of(self.series)) if self.series.rule.min_keep else target

    @property
    def search_target(self) -> int | None:
        return None if METHODS[self.series.rule.method].meets_any_target else self.target

    def count(self, assignment: Tensor) -> int:
        """The rows that would stay. Among several images, each is filled up to its own floor."""
        counts = self.series.counts(assignment)
        return counts[0] if len(counts) == 1 else sum(map(max, counts, self.series.least))

    def surplus(self, assignment: Tensor) -> float:
        """By how much the series' floor is exceeded, as a share of it."""
        needed = round(floor_share(self.series) * self.series.tokens, 6)
        encoded = sum(len(image.rows) for image in self.series.images)
        return self.count(assignment) / min(needed, encoded) - 1 if needed > 1 else 0

    def check_reached(self, searched: Found | None) -> None:
        smallest = searched.count if searched else sum(self.series.least)
        if self.target and smallest > self.target:
            field = REQUEST_PREFIX + self.series.rule.name
            raise Refusal(
                f"{field} cannot be met: it asks for at most {self.target} of "
                f"{self.series.tokens} tokens, and the smallest count reached is {smallest}",
                field=field,
            )

    def lowest_tau(self, searched: Found | None) -> float | None:
        """Where the search for the floor starts, if one is needed."""
        amount = self.series.rule.amount
        if isinstance(amount, Threshold):
            return amount.tau_for(self.series.tokens)
        return searched.tau if searched and self.surplus(searched.assignment) < 0 else None

    def reduce(self, found: Found | None) -> list[Reduced]:
        series, method = self.series, METHODS[self.series.rule.method]
        if found is None:
            return method.reduce_to(series, self._shares_of_target(), None)
        assignment = fill_up(series, self.keys, found.assignment)
        return method.reduce(series, Grouping(assignment, found.tau, self.mass))

    def _shares_of_target(self) -> list[int]:
        assert self.target
        ends = list(accumulate((len(image.rows) for image in self.series.images), initial=0))
        marks = [end * self.target // ends[-1] for end in ends]
        least = self.series.least
        counts = list(map(max, (b - a for a, b in pairwise(marks)), least))
        for _ in range(sum(counts) - self.target):  # What floors have added comes from the others.
            counts[max(range(len(counts)), key=lambda n: counts[n] - least[n])] -= 1
        return counts
