"""A fixed pseudo-random choice of each task's questions, which every larger one contains."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from vllm_tofu.measure.journal import digest


class Named(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def task(self) -> str: ...


_Each = TypeVar("_Each", bound=Named)


class Sampler(Generic[_Each]):
    """Holds only those chosen so far, so a stream of any length can pass through."""

    def __init__(self, per_task: int | None) -> None:
        self._per_task = per_task
        self._heaps: dict[str, list[tuple[int, int, _Each]]] = defaultdict(list)
        self._added = 0

    def wants(self, name: str, task: str) -> bool:
        heap = self._heaps[task]
        return len(heap) != self._per_task or _rank(name) > heap[0][0]

    def add(self, item: _Each) -> None:
        heap = self._heaps[item.task]
        push = heapq.heappushpop if len(heap) == self._per_task else heapq.heappush
        push(heap, (_rank(item.id), self._added, item))
        self._added += 1

    def chosen(self) -> list[_Each]:
        """In the order in which they came."""
        entries = (entry for heap in self._heaps.values() for entry in heap)
        return [item for _, _, item in sorted(entries, key=lambda entry: entry[1])]


def _rank(name: str) -> int:
    return -int(digest(name), 16)


def sample(items: Iterable[_Each], per_task: int | None) -> list[_Each]:
    sampler: Sampler[_Each] = Sampler(per_task)
    for item in items:
        sampler.add(item)
    return sampler.chosen()


def mixed(items: Iterable[_Each]) -> list[_Each]:
    """In a fixed order, whose first N are a fair sample of all, even after N of each task."""
    return sorted(items, key=lambda item: -_rank(item.id))
