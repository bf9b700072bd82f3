"""Any model that has no entry of its own. What it knows, `integration/survey.py` has found out."""

from dataclasses import dataclass
from math import isqrt
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from vllm_tofu.devices import send
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.qwen import Qwen2VL
from vllm_tofu.models.tiles import Tile, grid

if TYPE_CHECKING:
    from vllm.config import ModelConfig

VISUAL = ("image", "vision_chunk", "video")
"""vLLM's names for such media. The second is Kimi's, for pictures and pieces of clips alike."""
SAME_ROW = 0.9995
"""A cosine that leaves room for another batch's rounding."""
SKETCH, LIKENESS = 12, 0.04
"""A mosaic and its thumbnail are compared at this side, to within this share of their range."""

Geometry = Literal["squares", "blocks"]
"""Rows stand for the squares of each tile in reading order, or for blocks as in Qwen's models."""


@dataclass(frozen=True)
class Traits:
    """What test pictures have confirmed. The defaults assume nothing."""

    modalities: tuple[str, ...] = ()
    row_width: int | None = None
    geometry: Geometry | None = None
    thumbnail: Literal[0, -1] | None = None
    """Its place among the tiles of a split picture."""
    tile_encoder: str | None = None
    positions_by_grid: bool = False
    """A picture takes as many positions as its longer side has rows."""
    findings: tuple[str, ...] = ()
    """For the log."""


class Generic(Adapter):
    def __init__(self, model_config: "ModelConfig") -> None:
        super().__init__(model_config)
        self.layout_rows: Tensor | None = None
        """[L, N], of unit length. Only workers have them."""
        self.learn(Traits())

    def learn(self, traits: Traits) -> None:
        self.traits, self.modalities = traits, traits.modalities
        self.tile_encoders = (traits.tile_encoder,) if traits.tile_encoder else ()

    @property
    def row_width(self) -> int:
        return self.traits.row_width or super().row_width

    @property
    def compared_columns(self) -> int | None:
        """Columns beyond the embedding are features for later layers."""
        return super().row_width if self.row_width > super().row_width else None

    def layout(self, model: nn.Module, item: Item, rows: Tensor) -> Tensor | None:
        if self.layout_rows is None:
            return item.words
        known = (normalize(rows.float()) @ self.layout_rows.T).amax(dim=1) > SAME_ROW
        return known if item.words is None else known | send(item.words, rows.device)

    def positions_taken(self, item: Item) -> int:
        """At most, unless the grid is known to decide."""
        if self.traits.positions_by_grid and item.modality == "image":
            return Qwen2VL(self.model_config).positions_taken(item)
        return item.tokens

    def tiles(self, item: Item) -> list[Tile]:
        if self.traits.geometry == "blocks" and item.modality == "image":
            return Qwen2VL(self.model_config).tiles(item)
        return _squares(item, self.traits.thumbnail) if self.traits.geometry == "squares" else []

    def hides_class_attention(self) -> str:
        return "this model's encoder is not known to have one"


def _squares(item: Item, thumbnail: int | None) -> list[Tile]:
    """None, unless the item's pixels divide evenly among its rows."""
    pixels = item.pixels
    if pixels is None or pixels.ndim < 3 or pixels.shape[-3] != 3:
        return []
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    count, _, height, width = pixels.shape
    side = isqrt(count * height * width // item.tokens)
    shape = height // side, width // side
    if count * shape[0] * shape[1] != item.tokens:
        return []
    tiles = [Tile(tile, grid(n * item.tokens // count, *shape)) for n, tile in enumerate(pixels)]
    if thumbnail is not None and item.modality == "image" and count > 2:
        _place(tiles, adaptive_avg_pool2d(pixels.float(), SKETCH), thumbnail)
    return tiles


def _place(tiles: list[Tile], sketches: Tensor, thumbnail: int) -> None:
    """Makes the others a mosaic, of the shape in which they show what the thumbnail does."""
    others, count = slice(1, None) if thumbnail == 0 else slice(-1), len(tiles) - 1

    def error(columns: int) -> float:
        strips = [torch.cat(list(strip), dim=2) for strip in sketches[others].split(columns)]
        joined = adaptive_avg_pool2d(torch.cat(strips, dim=1), SKETCH)
        return float((joined - sketches[thumbnail]).abs().mean())

    columns = min((n for n in range(1, count + 1) if count % n == 0), key=error)
    if error(columns) <= LIKENESS * float(sketches.max() - sketches.min()):
        for n, tile in enumerate(tiles[others]):
            tile.place = divmod(n, columns)
