"""Divergence: the chance that a sampled token differs between stock and a setting, averaged
along one answer that both are made to read."""

from collections.abc import Iterable, Mapping
from math import exp
from statistics import fmean

Likeliest = Mapping[int, float]
"""The log-probabilities of some tokens at one position, by token id."""
Steps = list[tuple[int, Likeliest]]
"""A greedy answer: each token, and what was likeliest in its place."""


def total_variation(stock: Likeliest, other: Likeliest) -> float:
    """Over the tokens that `stock` lists, with all the rest as one.

    Those that `other` does not list are taken to be as near to stock's as its unlisted
    probability allows. So short lists can understate the true figure, but never overstate it.
    """
    gaps = [exp(logprob) - exp(other[token]) for token, logprob in stock.items() if token in other]
    missing = sum(exp(logprob) for token, logprob in stock.items() if token not in other)
    unlisted = max(0.0, 1 - sum(map(exp, other.values())))
    gaps.append(max(0.0, missing - unlisted))
    return min(1.0, (sum(map(abs, gaps)) + abs(sum(gaps))) / 2)


def divergence(stock: Iterable[Likeliest], other: Iterable[Likeliest]) -> float:
    """Each has one entry for each position of the answer."""
    return fmean(total_variation(*pair) for pair in zip(stock, other, strict=True))


def until_parting(stock: Steps, other: Steps) -> list[float]:
    """For two answers that were each written freely: the distances while they can be compared."""
    distances = []
    for (token, likeliest), (other_token, others) in zip(stock, other, strict=False):
        distances.append(total_variation(likeliest, others))
        if token != other_token:
            break
    return distances
