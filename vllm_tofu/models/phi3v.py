"""Phi-3.5-vision: the mosaic's rows, a separator, then the thumbnail's; newlines end each line."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import Tile, cut, grid

TILE_PIXELS, SIDE = 336, 12


class Phi3V(Adapter):
    architectures = ("Phi3VForCausalLM",)
    tile_encoders = ("vision_embed_tokens.img_processor",)

    def layout(self, model: nn.Module, item: Item, rows: Tensor) -> Tensor:
        if item.pixels is None:
            return _like_separators(model.get_submodule("vision_embed_tokens"), rows)
        cells = torch.stack([tile.grid for tile in self.tiles(item)])
        return ~torch.isin(torch.arange(len(rows)), cells)

    def tiles(self, item: Item) -> list[Tile]:
        pixels = item["pixel_values"]
        rows, columns = (item["image_sizes"] // TILE_PIXELS).tolist()
        mosaic = grid(0, rows * SIDE, columns * SIDE, newline=True)
        thumbnail = grid(item.tokens - SIDE * (SIDE + 1), SIDE, SIDE, newline=True)
        return [Tile(pixels[0], thumbnail), *cut(pixels[1:], mosaic, columns)]

    def hides_class_attention(self) -> None:
        return None


def _like_separators(tower: nn.Module, rows: Tensor) -> Tensor:
    """A client's embeddings come with no geometry, and with another device's rounding."""
    learned = torch.stack([tower.get_parameter(name).flatten() for name in ("sub_GN", "glb_GN")])
    separators = tower.get_submodule("img_projection")(learned)
    return (normalize(rows.float()) @ normalize(separators.float()).T).amax(dim=1) > 0.999
