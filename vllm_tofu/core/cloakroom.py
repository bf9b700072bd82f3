"""Fused rows that wait in the core, so that a front end handles only their numbers."""

from dataclasses import replace

from torch import Tensor

from vllm_tofu.errors import TofuError
from vllm_tofu.messages import Result


class Cloakroom:
    """A front end chooses each number, and gives it up when its last use of it has ended."""

    def __init__(self) -> None:
        self._rows: dict[int, Tensor | None] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def reserve(self, number: int) -> None:
        self._rows[number] = None

    def hand_in(self, number: int, result: Result) -> Result:
        """The result with rows of no width. They are not kept if the number was given up."""
        if (image := result.image) is None:
            return result
        if number in self._rows:
            self._rows[number] = image.rows
        no_rows = image.rows.new_empty(len(image.rows), 0)
        return replace(result, image=replace(image, rows=no_rows, held_bytes=image.rows.nbytes))

    def rows(self, number: int) -> Tensor:
        """A request that has them keeps them, through preemption too."""
        if (rows := self._rows.get(number)) is None:
            raise TofuError("the request names fused rows that the engine does not hold")
        return rows

    def give_up(self, numbers: list[int]) -> None:
        for number in numbers:
            self._rows.pop(number, None)
