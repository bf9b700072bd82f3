"""LLaVA-NeXT and OneVision: the thumbnail's rows, then the mosaic's without its padding.

A learned newline row ends each line of the mosaic, and each clip.
"""

import math

import torch
from torch import Tensor, nn

from vllm_tofu.models.item import Item
from vllm_tofu.models.llava import Llava
from vllm_tofu.models.tiles import Tile, cut, grid, one_after_another

ONEVISION_MAX_TILES = 9


class LlavaNext(Llava):
    architectures = ("LlavaNextForConditionalGeneration", "LlavaOnevisionForConditionalGeneration")

    def layout(self, model: nn.Module, item: Item, rows: Tensor) -> Tensor:
        # It is copied in after the projector, so equality finds it, in a client's embeddings too.
        newline = model.get_parameter("image_newline")
        return (rows.to(newline.dtype) == newline).all(dim=1)

    def tiles(self, item: Item) -> list[Tile]:
        from transformers.models.llava_next import modeling_llava_next as geometry

        if item.modality == "video":
            return one_after_another(item["pixel_values_videos"], item.tokens, None)
        pixels, size = item["pixel_values"], item["image_sizes"].tolist()
        side = self.encoder_config.image_size // self.encoder_config.patch_size
        rows, columns = geometry.get_anyres_image_grid_shape(
            size, self.model_config.hf_config.image_grid_pinpoints, self.encoder_config.image_size
        )
        mosaic = torch.full((rows * side, columns * side), -1)
        shown = geometry.unpad_image(mosaic[None], size)[0]
        height, width = shown.shape
        if side**2 + height * (width + 1) > item.tokens:  # OneVision scales a large mosaic down.
            ratio = math.sqrt(height * width / (ONEVISION_MAX_TILES * side**2))
            height, width = int(height // ratio), int(width // ratio)
        cells = grid(side**2, height, width, newline=True)[None, None].double()
        shown[:] = torch.nn.functional.interpolate(cells, shown.shape, mode="nearest-exact")[0, 0]
        return [Tile(pixels[0], grid(0, side, side)), *cut(pixels[1:], mosaic, columns)]
