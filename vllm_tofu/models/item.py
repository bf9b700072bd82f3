"""One image or clip, as vLLM's processor left it."""

from dataclasses import dataclass, replace

from torch import Tensor
from vllm.multimodal.inputs import MultiModalKwargsItem

MOSAIC_COLUMNS = "tofu_mosaic_columns"
"""The field in which the processor's choice is kept, since the pixels do not show it."""
RESOLUTION = "tofu_resolution"
"""The field with the code of the processor's settings."""


@dataclass
class Item:
    modality: str
    data: MultiModalKwargsItem
    tokens: int
    words: Tensor | None = None
    """[M] bool: the rows that stand on other tokens than the usual one, such as a frame's time."""

    def __getitem__(self, key: str) -> Tensor:
        return self.data[key].data

    @property
    def pixels(self) -> Tensor | None:
        """Normalised or not, in any dtype. `None` for embeddings, and under an unusual name."""
        return self[key] if (key := self._pixel_key) else None

    @property
    def is_embeddings(self) -> bool:
        return f"{self.modality}_embeds" in self.data

    def with_pixels(self, pixels: Tensor) -> "Item":
        changed = {self._pixel_key: replace(self.data[self._pixel_key], data=pixels)}
        return replace(self, data=MultiModalKwargsItem({**self.data, **changed}))

    @property
    def _pixel_key(self) -> str | None:
        keys = (key for key in self.data if key.startswith("pixel_values"))
        return next(keys, None)

    @property
    def mosaic_columns(self) -> int | None:
        return int(self[MOSAIC_COLUMNS]) if MOSAIC_COLUMNS in self.data else None

    @property
    def resolution(self) -> int | None:
        return int(self[RESOLUTION]) if RESOLUTION in self.data else None

    @property
    def tensors(self) -> list[Tensor]:
        return [self[key] for key in sorted(self.data) if isinstance(self[key], Tensor)]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)
