"""LLaVA and LLaVA-Interleave: an image is one tile, and every row is visual."""

from typing import TYPE_CHECKING, ClassVar

from torch import nn

from vllm_tofu.models.base import NO_CLASS_TOKEN, Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import Tile, grid

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class Llava(Adapter):
    architectures: ClassVar[tuple[str, ...]] = ("LlavaForConditionalGeneration",)
    tile_encoders = ("vision_tower",)

    def tiles(self, item: Item) -> list[Tile]:
        pixels, patch = item["pixel_values"], self.encoder_config.patch_size
        height, width = (side // patch for side in pixels.shape[1:])
        # The class token's row comes first, where the model keeps it.
        return [Tile(pixels, grid(item.tokens - height * width, height, width))]

    def tile_encoder(self, model: nn.Module) -> nn.Module | None:
        # Pixtral's takes pictures of any size, and returns a list.
        return None if self.encoder_config.model_type == "pixtral" else super().tile_encoder(model)

    def hides_class_attention(self) -> str | None:
        if self.encoder_config.model_type != "clip_vision_model":
            return NO_CLASS_TOKEN
        if self.model_config.hf_config.vision_feature_select_strategy != "default":
            return "this model also passes on that token's own row"
        return None

    @property
    def encoder_config(self) -> "PretrainedConfig":
        return self.model_config.hf_config.vision_config
