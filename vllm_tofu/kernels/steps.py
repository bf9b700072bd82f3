"""Long work that its caller can interrupt, so that decoding goes on in between."""

from collections.abc import Generator
from typing import TypeVar

_Value = TypeVar("_Value")

Steps = Generator[None, None, _Value]
"""Yields after each bounded piece of work, and returns the result."""


def finish(steps: Steps[_Value]) -> _Value:
    """Run to the end with no interruption."""
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value
