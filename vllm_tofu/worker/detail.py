"""What the tiles of a mosaic show that its thumbnail cannot."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import (
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    interpolate,
    pad,
)

from vllm_tofu.devices import send
from vllm_tofu.models.tiles import Tile, as_shown

WINDOW = 16
"""In pixels: about two letters of the smallest print that a tile can show."""
NOISE = 0.01
"""Of an image's own range of values: steps below this are taken for noise."""
PIXEL_FIGURES = 7


@dataclass
class Mosaic:
    """The T tiles of a split image, of h × w cells each, beside its thumbnail."""

    thumbnail: Tile
    tiles: list[Tile]
    detail: Tensor
    """[T], 0 to 1: the most that any small window loses of its own sharpness.

    Being a share, it is as high for faint or coloured print as for black on white.
    """
    figures: Tensor
    """[T, h·w, PIXEL_FIGURES]."""

    @classmethod
    def of(cls, all_tiles: list[Tile], all_pixels: Tensor) -> Self:
        """For tiles that are a mosaic. `all_pixels` is theirs, as [T + 1, 3, h, w]."""
        tiles = [tile for tile in all_tiles if tile.place]
        (thumbnail,) = (tile for tile in all_tiles if not tile.place)
        pixels = (all_pixels[1:] if thumbnail is all_tiles[0] else all_pixels[:-1]).float()
        lowest, highest = pixels.amin((0, 2, 3), keepdim=True), pixels.amax((0, 2, 3), keepdim=True)
        pixels = (pixels - lowest) / (highest - lowest).max().clamp(min=1e-6)

        rows, columns = (last + 1 for last in max(tile.place or (0, 0) for tile in tiles))
        height, width = pixels.shape[2:]
        shrunk = interpolate(
            pixels, (height // rows, width // columns), mode="bicubic", antialias=True
        )
        blurred = interpolate(shrunk, (height, width), mode="bicubic")
        sharpness = _sharpness(pixels)
        lost = (sharpness - _sharpness(blurred)).clamp(min=0)
        share = (lost / (sharpness + NOISE)).amax(1, keepdim=True)

        shape = tiles[0].grid.shape[0], tiles[0].grid.shape[1]
        maps = [share, 10 * lost.amax(1, keepdim=True), 10 * sharpness.amax(1, keepdim=True)]
        figures = [pool(each, shape) for each in maps for pool in _POOLS]
        figures.append(adaptive_avg_pool2d(pixels.mean(1, keepdim=True), shape))
        return cls(thumbnail, tiles, share.amax((1, 2, 3)), torch.cat(figures, 1).flatten(2).mT)

    def features(self, overview: Tensor) -> Tensor:
        """[T, h·w, 2·C + PIXEL_FIGURES], from the thumbnail's rows as [its height, its width, C].

        For each cell: the thumbnail's row at its place, the mean of those rows, and its pixels.
        """
        overview, grids = overview.float(), torch.stack([tile.grid for tile in self.tiles])
        numbers = as_shown(torch.arange(grids.numel()).view_as(grids), self.tiles)
        enlarged = interpolate(overview.permute(2, 0, 1)[None], numbers.shape, mode="bilinear")
        below = overview.new_zeros(grids.numel(), overview.shape[-1])
        below.index_copy_(0, send(numbers.flatten(), below.device), enlarged[0].flatten(1).T)
        below = below.unflatten(0, (len(grids), -1))
        return torch.cat([below, overview.mean((0, 1)).expand_as(below), self.figures], dim=2)


_POOLS = adaptive_avg_pool2d, adaptive_max_pool2d


def _sharpness(pixels: Tensor) -> Tensor:
    """The root mean square of the steps between neighbours, in each colour.

    Windows overlap by half, so that none cuts all of a short word.
    """
    steps = pad(pixels.diff(dim=2).square(), (0, 0, 0, 1)) + pad(pixels.diff().square(), (0, 1))
    return avg_pool2d(avg_pool2d(steps, WINDOW // 2), 2, stride=1).sqrt()
