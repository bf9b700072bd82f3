"""The result of a fusion, and what can be read from an assignment."""

from typing import NamedTuple

import torch
from torch import Tensor


class Fused(NamedTuple):
    """The result of fusing M tokens into K."""

    tokens: Tensor
    """[K, N] means, in the input's dtype and on its device."""
    weights: Tensor
    """[K] int64: how many input rows each output row stands for."""
    assignment: Tensor
    """[M] int64: each input row's output row, numbered by first appearance."""


def count_rows(assignment: Tensor) -> int:
    """How many output rows an assignment has."""
    return int(assignment.max()) + 1 if len(assignment) else 0


def first_members(assignment: Tensor) -> Tensor:
    """The index of each output row's first input row."""
    positions = torch.arange(len(assignment), device=assignment.device)
    firsts = positions.new_full((count_rows(assignment),), len(assignment))
    return firsts.scatter_reduce_(0, assignment, positions, "amin")
