"""Chooses pairs of products that are alike, but not nearly the same."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from vllm_tofu.measure.journal import digest
from vllm_tofu.measure.workers import progress_bar
from vllm_tofu.tools.compairs.abo import Product

LOWEST_SCORE, HIGHEST_SCORE = 0.7, 0.9
TRIES_PER_PAIR = 50
Similarity = Callable[[str, str], float]


class Pair(NamedTuple):
    first: Product
    second: Product
    score: float


def choose_pairs(
    products: Iterable[Product], similarity: Similarity, types: int, per_type: int, seed: int
) -> list[Pair]:
    """Up to `per_type` pairs from each of `types` product types, taken in a seeded order."""
    by_type = defaultdict(list)
    for product in sorted(products, key=lambda product: digest(seed, product.id)):
        by_type[product.type].append(product)
    found: list[list[Pair]] = []
    with progress_bar() as bar:
        task = bar.add_task("Pairing", total=min(types, len(by_type)))
        for kind in sorted(by_type, key=lambda kind: digest(seed, kind)):
            candidates = islice(_candidates(by_type[kind]), per_type * TRIES_PER_PAIR)
            if pairs := list(islice(_alike(candidates, similarity), per_type)):
                found.append(pairs)
                bar.advance(task)
            if len(found) == types:
                break
    return [pair for pairs in found for pair in pairs]


def _candidates(shuffled: list[Product]) -> Iterator[tuple[Product, Product]]:
    """Every pair, neighbours first, so that the first few do not all share one product."""
    for gap in range(1, len(shuffled)):
        yield from zip(shuffled, shuffled[gap:], strict=False)


def _alike(candidates: Iterable[tuple[Product, Product]], similarity: Similarity) -> Iterator[Pair]:
    used: set[Product] = set()
    for first, second in candidates:
        # Variants of one product share their main picture, and cannot be told apart by it.
        if first in used or second in used or first.images[0] == second.images[0]:
            continue
        score = similarity(first.description, second.description)
        if LOWEST_SCORE <= score <= HIGHEST_SCORE:
            used |= {first, second}
            yield Pair(first, second, score)
