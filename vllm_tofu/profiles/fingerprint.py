"""Names a model's weights by a few bytes of every tensor.

That is quick at any size, and blind to the tensors' names and to how files divide them.
"""

import hashlib
import json
from pathlib import Path

import torch
from torch import Tensor

from vllm_tofu.errors import TofuError

SAMPLE_BYTES = 256


def fingerprint(samples: list[bytes]) -> str | None:
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16] if samples else None


def sample_tensor(tensor: Tensor) -> bytes:
    start = tensor.detach().reshape(-1)[:SAMPLE_BYTES].cpu().contiguous()
    return start.view(torch.uint8)[:SAMPLE_BYTES].numpy().tobytes()


def sample_files(model: str, revision: str | None) -> list[bytes]:
    """The same samples from the safetensors files of a folder or a downloaded Hub model."""
    samples = []
    for path in _weight_files(model, revision):
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            try:
                header = json.loads(file.read(min(header_size, path.stat().st_size)))
            except ValueError as error:
                raise TofuError(f"{path} is not a safetensors file") from error
            header.pop("__metadata__", None)
            for tensor in header.values():
                start, end = tensor["data_offsets"]
                file.seek(8 + header_size + start)
                samples.append(file.read(min(end - start, SAMPLE_BYTES)))
    return samples


def _weight_files(model: str, revision: str | None) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    folder = Path(model)
    if not folder.exists():
        config = try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return list(folder.glob("*.safetensors"))
