"""Finds pixels that repeat. A `change` is a share of the picture's own range of values."""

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
        _, earlier = latest.get(sample, (0, []))
        if len(earlier) != len(tile) or not all(map(torch.equal, tile, earlier)):
            latest[sample] = index, tile
        sources.append(latest[sample][0])
    return sources


def changed_frames(frames: Tensor, change: float) -> Tensor:
    """[T] bool, for [T, ...] frames."""
    return changed_blocks(frames.flatten(1)[:, None, None], change).flatten()


def changed_blocks(blocks: Tensor, change: float) -> Tensor:
    """[T, h, w] bool, for [T, h, w, values] blocks of pixels.

    A block repeats if none of its values is further than `change` from its left or upper
    neighbour's, or from those last seen at its place. So a slow drift is noticed in the end.
    """
    lowest, highest = blocks.aminmax()
    limit = change * (highest.float() - lowest.float())
    chosen, seen = [], blocks[0].float()
    for index, frame in enumerate(part.float() for part in blocks):
        new = ((frame - seen).abs().amax(-1) > limit) | (index == 0)
        seen = torch.where(new[..., None], frame, seen)
        new[1:] &= frame.diff(dim=0).abs().amax(-1) > limit
        new[:, 1:] &= frame.diff(dim=1).abs().amax(-1) > limit
        chosen.append(new)
    return torch.stack(chosen)
