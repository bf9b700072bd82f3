"""A front end's claims on rows that the core holds for it."""

import asyncio
import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor


class Vouchers:
    """A voucher is a tensor, so that it travels in a prompt in place of the rows.

    The cache, a request, a beam search and the audit each hold on to it as they would to the
    rows. When the last has let go, so can the core.
    """

    def __init__(self, give_up: Callable[[list[int]], None]) -> None:
        self._give_up, self._loop = give_up, asyncio.get_running_loop()
        self._unused: list[int] = []

    def issue(self) -> Tensor:
        """Its number cannot be guessed, so no client can name another's rows."""
        voucher = torch.tensor(number := secrets.randbits(63))
        weakref.finalize(voucher, self._collected, number).atexit = False
        return voucher

    def _collected(self, number: int) -> None:
        """In any thread."""
        with suppress(RuntimeError):  # The loop has closed, and the core with it.
            self._loop.call_soon_threadsafe(self._note, number)

    def _note(self, number: int) -> None:
        if not self._unused:
            self._loop.call_soon(self._flush)
        self._unused.append(number)

    def _flush(self) -> None:
        numbers, self._unused = self._unused, []
        self._give_up(numbers)
