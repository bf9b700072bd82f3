"""Meets the floors that no τ meets, by taking rows out of their groups again.

Equal rows merge at every τ below 1, and one image's floor must not raise τ for the others.
"""

import operator

import torch
from torch import Tensor

from vllm_tofu.devices import fetch, take
from vllm_tofu.kernels.kernel import first_members
from vllm_tofu.methods.series import Series
from vllm_tofu.rule import Threshold, at_least

ROWS_AT_ONCE = 4096
GOLDEN_RATIO = 0.6180339887


def floor_share(series: Series) -> float:
    amount = series.rule.amount
    return max(amount.floor if isinstance(amount, Threshold) else 0, series.rule.min_keep)


def floor_of(series: Series) -> int:
    """The fewest rows that the whole series may keep."""
    encoded = sum(len(image.rows) for image in series.images)
    return max(min(at_least(floor_share(series), series.tokens), encoded), sum(series.least))


def fill_up(series: Series, keys: Tensor, assignment: Tensor) -> Tensor:
    """The [V] assignment with every floor met. `keys` is [V, C]: what the scan compared."""
    if not floor_share(series):
        return assignment
    counts, floor = series.counts(assignment), floor_of(series)
    if sum(counts) >= floor and all(map(operator.ge, counts, series.least)):
        return assignment

    leaders = first_members(assignment)[assignment]
    rows = torch.arange(len(keys))
    ranks = _by_misfit(keys, leaders).argsort()
    for image, own, least in zip(series.images, series.split(rows), series.least, strict=True):
        _release(leaders, own, ranks, max(least - image.layout_count, 1))
    _release(leaders, rows, ranks, floor - sum(image.layout_count for image in series.images))
    return leaders.unique(return_inverse=True)[1]


def _by_misfit(keys: Tensor, leaders: Tensor) -> Tensor:
    """All rows, first those least like their group's first member. Ties are spread evenly."""
    pairs = zip(keys.split(ROWS_AT_ONCE), leaders.split(ROWS_AT_ONCE), strict=True)
    parts = [torch.cosine_similarity(a.float(), take(keys, b).float()) for a, b in pairs]
    (cosines,) = fetch([torch.cat(parts)])
    spread = (torch.arange(len(keys), dtype=torch.float64) * GOLDEN_RATIO % 1).argsort()
    return spread[cosines.round(decimals=5)[spread].argsort(stable=True)]


def _release(leaders: Tensor, rows: Tensor, ranks: Tensor, wanted: int) -> None:
    """Make the best-ranked of `rows` their own leaders, until `wanted` of them are."""
    members = rows[leaders[rows] != rows]
    missing = max(wanted - (len(rows) - len(members)), 0)
    released = members[ranks[members].argsort()[:missing]]
    leaders[released] = released
