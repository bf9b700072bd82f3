"""Idefics3 and SmolVLM: every row is visual, since the row and column markers are text."""

from torch import Tensor

from vllm_tofu.models.base import Adapter, Resized
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import Tile, one_after_another


class Idefics3(Adapter):
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    tile_encoders = ("model.vision_model",)

    def tiles(self, item: Item) -> list[Tile]:
        return one_after_another(item["pixel_values"], item.tokens, item.mosaic_columns)

    def mosaic_columns(self, image: Resized) -> int | None:
        splitter = image.processor.image_processor
        _, _, columns = splitter.get_number_of_image_patches(
            image.height, image.width, dict(image.options)
        )
        return columns

    def tile_inputs(self, item: Item) -> list[Tensor]:
        return [] if item.pixels is None else [item.pixels, item["pixel_attention_mask"]]
