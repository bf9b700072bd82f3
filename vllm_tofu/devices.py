"""Crossings between the host and a device.

Rows stay on the device, and all bookkeeping about them on the host. Each wait for the device stalls
the decoding that shares it, so copies are queued, and what is needed back is fetched together.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

_Maybe = TypeVar("_Maybe", Tensor, Tensor | None)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """With no wait."""
    if tensor.is_cpu and device.type != "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def fetch(tensors: Sequence[_Maybe]) -> list[_Maybe]:
    """With one wait for all, and none if they are on the host already."""
    copies = [None if part is None else part.to("cpu", non_blocking=True) for part in tensors]
    for device in {part.device for part in tensors if part is not None}:
        wait_for(device)
    return copies  # type: ignore[return-value]


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, for an index on the host."""
    return rows.index_select(0, send(index, rows.device))


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
