"""Select: decides which tiles pass through the encoder."""

import torch
from torch import Tensor

SAMPLE = 1024
"""How many values of each tile pick the one earlier tile that it is compared with in full."""


def first_equals(tiles: list[list[Tensor] | None]) -> list[int | None]:
    """For each tile, the first one that equals it, as blank margins and still frames do.

    A tile is all that the encoder reads of it, the pixels first. `None` stays `None`.
    """
    sources: list[int | None] = []
    latest: dict[bytes, tuple[int, list[Tensor]]] = {}
    for index, tile in enumerate(tiles):
        if tile is None:
            sources.append(None)
            continue
        pixels = tile[0].flatten()
        # An odd stride does not stay in the same few columns of a tile.
        sample = pixels[:: len(pixels) // SAMPLE | 1].float().numpy().tobytes()
        if sample not in latest or not all(map(torch.equal, tile, latest[sample][1])):
            latest[sample] = index, tile
        sources.append(latest[sample][0])
    return sources
