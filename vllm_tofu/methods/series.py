"""A series: one image, or all of a request's in order, which is reduced as one sequence."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vllm_tofu.rows import Encoded
from vllm_tofu.rule import Rule


@dataclass
class Grouping:
    """What Algorithm 1 found for the V visual rows of a series."""

    assignment: Tensor
    """[V] int64, on the host: each row's group, numbered by first appearance."""
    tau: float
    mass: Tensor | None = None
    """[V]: each row's weight in its group's mean, if they differ."""


@dataclass
class Series:
    images: list[Encoded]
    rule: Rule

    @cached_property
    def tokens(self) -> int:
        """As many as stock has."""
        return sum(image.tokens for image in self.images)

    @cached_property
    def least(self) -> list[int]:
        """The fewest rows that each image may keep."""
        return [min(self.rule.least_of(image.tokens), len(image.rows)) for image in self.images]

    def split(self, per_row: Tensor) -> tuple[Tensor, ...]:
        """[V] values, by image."""
        return per_row.split([image.visual_count for image in self.images])

    def founded(self, assignment: Tensor) -> list[int]:
        """How many groups begin in each image."""
        opens = assignment > assignment.cummax(0).values.roll(1)
        opens[:1] = True
        return torch.stack([part.sum() for part in self.split(opens)]).tolist()

    def counts(self, assignment: Tensor) -> list[int]:
        """How many rows each image would have in the prompt."""
        pairs = zip(self.founded(assignment), self.images, strict=True)
        return [max(founded, 1) + image.layout_count for founded, image in pairs]


def concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
