"""What the plugin must know about a family of models. The defaults suit most."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from torch import Tensor, nn

from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import Tile

if TYPE_CHECKING:
    from transformers import ProcessorMixin
    from vllm.config import ModelConfig

NO_CLASS_TOKEN = "this model's encoder has none"


class Resized(NamedTuple):
    """An image that the processor has just cut into tiles."""

    height: int
    width: int
    tiles: Tensor
    """[T, 3, side, side], with the thumbnail."""
    processor: "ProcessorMixin"
    options: Mapping[str, object]
    """The server's `mm_processor_kwargs`, and the request's."""


class Adapter:
    architectures: ClassVar[tuple[str, ...]] = ()
    modalities: tuple[str, ...] = ("image", "video")
    """What is fused. Any other modality passes through."""
    tile_encoders: tuple[str, ...] = ()
    """Where the model may have a module that maps tiles to features, each from its own alone."""

    def __init__(self, model_config: "ModelConfig") -> None:
        self.model_config = model_config

    @property
    def paper_rule_holds(self) -> bool:
        """Whether the paper measured this very model, and found its accuracy kept."""
        return False

    @property
    def compared_columns(self) -> int | None:
        """How many leading columns of a row decide similarity, if not all."""
        return None

    @property
    def row_width(self) -> int:
        return self.model_config.get_hidden_size()

    def layout(self, model: nn.Module, item: Item, rows: Tensor) -> Tensor | None:
        """[M] bool, on any device: which of the [M, N] `rows` are newlines and separators."""
        return None

    def tiles(self, item: Item) -> list[Tile]:
        """What the encoder sees of an item that has pixels, in its order. Empty if unknown."""
        raise NotImplementedError

    def mosaic_columns(self, image: Resized) -> int | None:
        """For a family whose items would not otherwise say how their tiles lie. 0 is no mosaic."""
        return None

    def tile_encoder(self, model: nn.Module) -> nn.Module | None:
        modules = dict(model.named_modules())
        return next((modules[name] for name in self.tile_encoders if name in modules), None)

    def tile_inputs(self, item: Item) -> list[Tensor]:
        """All that the tile encoder reads of an item, as [T, ...] tensors with the pixels first."""
        pixels = item.pixels
        return [] if pixels is None else [pixels.reshape(-1, *pixels.shape[-3:])]

    def block_encoder(self, model: nn.Module) -> nn.Module | None:
        """The module that encodes whole pictures, if it can be given some of their blocks."""
        return None

    def blocks(self, item: Item) -> Tensor:
        """[frames, h, w, values]: the pixels of each row, for a family with a block encoder."""
        raise NotImplementedError

    def positions_taken(self, item: Item) -> int:
        """How far the item's visual tokens move the position of the text after them."""
        return item.tokens

    def hides_class_attention(self) -> str | None:
        """Why the attention of the encoder's class token cannot be read, if it cannot."""
        return NO_CLASS_TOKEN
