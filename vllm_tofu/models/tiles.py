"""Which pixels each row of an image stands for."""

from dataclasses import dataclass
from math import isqrt

import torch
from torch import Tensor


@dataclass
class Tile:
    """One picture that the encoder is given."""

    pixels: Tensor
    """[3, height, width], as the processor left them: normalised or not, in any dtype."""
    grid: Tensor
    """[h, w]: the index of each cell's row among the item's; -1 where padding was cut away."""
    place: tuple[int, int] | None = None
    """Its row and column in the mosaic of a split image. `None` for a whole picture."""

    @property
    def rows(self) -> Tensor:
        return self.grid[self.grid >= 0]


@dataclass
class ClassAttention:
    """The class token's, in the encoder's first and last layer, summed over heads."""

    first: Tensor
    last: Tensor
    """Both are [T, h, w], in patches."""


def grid(start: int, height: int, width: int, *, newline: bool = False) -> Tensor:
    """Row indices in reading order, skipping one at the end of each line if there is a newline."""
    return start + torch.arange(height)[:, None] * (width + newline) + torch.arange(width)


def cut(pixels: Tensor, whole_grid: Tensor, columns: int) -> list[Tile]:
    """The tiles of a mosaic whose rows run across all of it."""
    side = whole_grid.shape[1] // columns
    grids = [cell for strip in whole_grid.split(side) for cell in strip.split(side, dim=1)]
    return [Tile(pixels[n], cells, divmod(n, columns)) for n, cells in enumerate(grids)]


def one_after_another(pixels: Tensor, tokens: int, columns: int | None) -> list[Tile]:
    """[T, 3, side, side] tiles, each of whose rows all come before the next one's.

    With `columns`, they are a mosaic and then its thumbnail.
    """
    side = isqrt(tokens // len(pixels))
    tiles = [Tile(tile, grid(n * side**2, side, side)) for n, tile in enumerate(pixels)]
    for n, tile in enumerate(tiles[:-1]):
        tile.place = divmod(n, columns) if columns else None
    return tiles


def is_mosaic(tiles: list[Tile]) -> bool:
    """Whether these are a split image, each of whose rows comes from one tile alone."""
    if sum(tile.place is not None for tile in tiles) < 2:
        return False
    cells = torch.cat([tile.rows for tile in tiles])
    return len(cells.unique()) == len(cells)


def as_shown(values: Tensor, tiles: list[Tile]) -> Tensor:
    """[T, h, w] values for the cells of a mosaic's tiles, laid out as its thumbnail shows them."""
    columns = 1 + max(tile.place[1] for tile in tiles if tile.place)
    shown = _join(torch.stack([tile.grid for tile in tiles]).to(values.device) >= 0, columns)
    return _join(values, columns)[shown.any(1)][:, shown.any(0)]


def _join(parts: Tensor, columns: int) -> Tensor:
    """[T, h, w] maps in reading order, as one."""
    return parts.unflatten(0, (-1, columns)).transpose(1, 2).flatten(2).flatten(0, 1)
