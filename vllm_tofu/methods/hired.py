"""The baseline HiRED (Arif et al., AAAI 2025, arXiv:2408.10945): keep what a class token sees."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from vllm_tofu.messages import Piece
from vllm_tofu.methods.base import Dropping, EncoderView
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.tiles import ClassAttention, Tile, as_shown
from vllm_tofu.rows import Encoded
from vllm_tofu.settings import REQUEST_PREFIX, SettingError, Settings

THUMBNAIL = -1
THUMBNAIL_SHARE = 0.5
"""The paper's α."""


class HiRED(Dropping):
    def check(self, adapter: Adapter, settings: Settings) -> None:
        if obstacle := adapter.hides_class_attention():
            problem = f'"hired" ranks patches by the attention of a class token, and {obstacle}'
            raise SettingError(f"{REQUEST_PREFIX}method", problem)
        if settings.scope == "request":
            problem = 'must be "image": HiRED works within one image'
            raise SettingError(f"{REQUEST_PREFIX}scope", problem)

    def encode_all(self, encoder: EncoderView, pieces: list[Piece]) -> list[Encoded]:
        images = []
        for piece in pieces:
            with encoder.class_attention() as seen:
                image = encoder.encode_whole(piece.item)
            images.append(replace(image, hints=partitions(encoder.adapter.tiles(piece.item), seen)))
        return images

    def choose(self, image: Encoded, count: int, seed: int) -> Tensor:
        assert isinstance(image.hints, Partitions)
        return choose(image.hints, count)


@dataclass
class Partitions:
    """What the encoder's class token says about an image's visual rows."""

    importance: Tensor
    """[V]: the attention that a row's patches get in the last layer."""
    tile: Tensor
    """[V]: the number of a row's tile, or `THUMBNAIL`."""
    content: Tensor
    """[tiles]: the attention that a tile's region of the thumbnail gets in the first layer."""


def choose(partitions: Partitions, count: int) -> Tensor:
    """The thumbnail gets its share of `count`, and the tiles share the rest by their content.

    The paper rounds each tile's budget down. Sharing by highest averages gives each at least
    that, and also hands out what rounding and full tiles leave, so that `count` is met exactly.
    """
    ranked = partitions.importance.argsort(descending=True, stable=True)
    in_thumbnail = partitions.tile[ranked] == THUMBNAIL
    thumbnail, tiled = ranked[in_thumbnail], ranked[~in_thumbnail]
    thumbnail = thumbnail[: max(int(THUMBNAIL_SHARE * count), count - len(tiled))]

    tiles, by_tile = partitions.tile[tiled].sort(stable=True)
    rank_in_tile = torch.arange(len(tiles), device=tiles.device) - torch.searchsorted(tiles, tiles)
    claims = partitions.content[tiles] / (rank_in_tile + 1)
    winners = claims.argsort(descending=True, stable=True)[: count - len(thumbnail)]
    return torch.cat([thumbnail, tiled[by_tile[winners]]])


def partitions(tiles: list[Tile], seen: ClassAttention) -> Partitions:
    """The attention on patches, moved to the visual rows that they become."""
    grids = torch.stack([tile.grid for tile in tiles]).to(seen.last.device)
    importance = adaptive_avg_pool2d(seen.last[: len(tiles)], (grids.shape[1], grids.shape[2]))
    numbers = torch.arange(len(tiles), device=grids.device)[:, None, None].expand_as(grids).clone()
    # Without a mosaic, as in a clip, the pictures share the budget evenly.
    content = importance.new_ones(len(tiles))
    if mosaic := [n for n, tile in enumerate(tiles) if tile.place]:
        (thumbnail,) = set(range(len(tiles))) - set(mosaic)
        regions = as_shown(numbers[mosaic], [tiles[n] for n in mosaic])
        overview = seen.first[thumbnail]
        regions = interpolate(regions[None, None].float(), overview.shape, mode="nearest-exact")
        content.zero_().index_add_(0, regions.long().flatten(), overview.flatten())
        numbers[thumbnail] = THUMBNAIL
    in_order = grids.flatten().argsort()[int((grids < 0).sum()) :]
    return Partitions(importance.flatten()[in_order], numbers.flatten()[in_order], content)
