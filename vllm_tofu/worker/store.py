"""Tensors on disk, by what they were made from, so that `calibrate` never repeats work."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor


def key_of(tensors: list[Tensor]) -> str:
    digest = hashlib.sha256(repr([(part.shape, part.dtype) for part in tensors]).encode())
    for part in tensors:
        digest.update(part.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class TensorStore:
    folder: Path

    def get(self, key: str) -> dict[str, Tensor] | None:
        path = self.folder / f"{key}.safetensors"
        return load_file(path) if path.exists() else None

    def put(self, key: str, tensors: dict[str, Tensor]) -> None:
        """In one step, so that neither an interruption nor another rank leaves half a file."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f".{key}.{os.getpid()}"
        save_file({name: part.cpu().contiguous().clone() for name, part in tensors.items()}, draft)
        draft.replace(self.folder / f"{key}.safetensors")
