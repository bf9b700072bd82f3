"""What the pipeline knows of a rendered prompt."""

from dataclasses import dataclass
from typing import Protocol, Self

from vllm_tofu.models.item import Item
from vllm_tofu.rows import Reduced


@dataclass
class Slot:
    """An image or clip in a prompt."""

    item: Item
    hash: str


@dataclass
class Replacement:
    reduced: Reduced
    hash: str
    """Its name in vLLM's caches."""
    gap: int | None
    """The positions that it takes beyond one for each row. `None` closes the gaps."""


class Prompt(Protocol):
    @property
    def length(self) -> int: ...

    @property
    def salt(self) -> str | None: ...

    @property
    def slots(self) -> list[Slot]:
        """What can be fused, in the order in which the model reads it."""

    def rewritten(self, replacements: list[Replacement]) -> Self:
        """A copy in which each slot has only the placeholders of the rows that stay."""
