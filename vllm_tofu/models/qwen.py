"""Qwen2-VL to Qwen3.5: every row is visual, and has an M-RoPE position."""

from typing import ClassVar

from torch import Tensor, nn

from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import Tile, grid


class Qwen2VL(Adapter):
    architectures: ClassVar[tuple[str, ...]] = (
        "Qwen2VLForConditionalGeneration",
        "Qwen2_5_VLForConditionalGeneration",
    )

    def shape(self, item: Item) -> tuple[int, int, int]:
        """The item's frames, height and width, in rows."""
        merge = self.model_config.hf_config.vision_config.spatial_merge_size
        frames, height, width = item[f"{item.modality}_grid_thw"].tolist()
        return frames, height // merge, width // merge

    def tiles(self, item: Item) -> list[Tile]:
        config = self.model_config.hf_config.vision_config
        merge, patch = config.spatial_merge_size, config.patch_size
        _, height, width = self.shape(item)
        # The processor lists each row's patches together, and repeats an image over time.
        patches = item["pixel_values"].reshape(height, width, merge, merge, 3, -1, patch, patch)
        pixels = patches[:, :, :, :, :, 0].permute(4, 0, 2, 5, 1, 3, 6).flatten(4).flatten(1, 3)
        return [Tile(pixels, grid(0, height, width))]

    def block_encoder(self, model: nn.Module) -> nn.Module | None:
        # That mode deals whole pictures out to the ranks.
        dealt_out = self.model_config.multimodal_config.mm_encoder_tp_mode == "data"
        return None if dealt_out else getattr(model, "visual", None)

    def blocks(self, item: Item) -> Tensor:
        assert item.pixels is not None
        return item.pixels.reshape(*self.shape(item), -1)

    def positions_taken(self, item: Item) -> int:
        frames, height, width = self.shape(item)
        pace = getattr(self.model_config.hf_config.vision_config, "tokens_per_second", 1)
        if "second_per_grid_ts" in item.data:
            pace *= item["second_per_grid_ts"].item()
        return max(int((frames - 1) * pace) + 1, height, width)


class Qwen3VL(Qwen2VL):
    architectures = (
        "Qwen3VLForConditionalGeneration",
        "Qwen3VLMoeForConditionalGeneration",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
    )

    @property
    def compared_columns(self) -> int:
        """The columns after these are deep-stack features, which later layers add to the row."""
        return self.model_config.hf_config.vision_config.out_hidden_size

    @property
    def row_width(self) -> int:
        levels = len(
            getattr(self.model_config.hf_config.vision_config, "deepstack_visual_indexes", ())
        )
        return self.compared_columns * (1 + levels)

    def positions_taken(self, item: Item) -> int:
        """Each frame is a picture of its own, after a timestamp that is text."""
        frames, height, width = self.shape(item)
        return frames * max(height, width)
