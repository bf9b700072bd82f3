"""Swaps an attribute for the length of one pass of the encoder."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
