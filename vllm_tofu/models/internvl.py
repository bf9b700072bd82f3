"""InternVL: every row is visual, since its `<img>` tags and frame markers are text."""

import re

from vllm_tofu.models.base import Adapter, Resized
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import Tile, one_after_another

# A hub name, a folder or a folder of the hub's cache. Only the name tells these two from
# InternVL2.5-8B and from their own fine-tunes, which have the same shapes.
MEASURED_BY_THE_PAPER = re.compile(r"(^|/|--)InternVL2-[48]B(/snapshots/\w+)?/?$", re.IGNORECASE)


class InternVL(Adapter):
    architectures = ("InternVLChatModel", "InternVLForConditionalGeneration")
    tile_encoders = ("vision_model", "vision_tower")

    @property
    def paper_rule_holds(self) -> bool:
        return bool(MEASURED_BY_THE_PAPER.search(self.model_config.model))

    def tiles(self, item: Item) -> list[Tile]:
        tiles = one_after_another(self.tile_inputs(item)[0], item.tokens, item.mosaic_columns)
        # That pixel shuffle transposes a tile.
        if getattr(self.model_config.hf_config, "ps_version", "v2") == "v1":
            return [Tile(tile.pixels, tile.grid.T, tile.place) for tile in tiles]
        return tiles

    def mosaic_columns(self, image: Resized) -> int | None:
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        count, side = len(image.tiles) - 1, image.tiles.shape[-1]
        if count < 2 or not getattr(self.model_config.hf_config, "use_thumbnail", True):
            return 0
        # Both formats' processors choose so. The count that they chose settles their limits.
        size = image.height, image.width
        return get_optimal_tiled_canvas(size, (side, side), count, count)[0]

    def hides_class_attention(self) -> str | None:
        if self.model_config.multimodal_config.mm_encoder_tp_mode == "data":
            return "that cannot be read under --mm-encoder-tp-mode data"
        return None
