"""Select: decides which pixels pass through the encoder.

A choice is an [M] bool mask of an image's rows, on the host. It depends on that image alone.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_tofu.devices import take
from vllm_tofu.messages import Piece
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import Tile, is_mosaic
from vllm_tofu.profiles.format import Skipping
from vllm_tofu.rule import Threshold
from vllm_tofu.worker.detail import Mosaic
from vllm_tofu.worker.repeats import changed_blocks, changed_frames


class Selection:
    """Encodes everything. Subclasses choose in two rounds, each time from evidence that they
    compute on the device, and get back on the host together with the rest of their batch's."""

    def of_pixels(self) -> Tensor | None:
        return None

    def first(self, evidence: Tensor | None) -> Tensor | None:
        """What is encoded first. `None` is everything."""
        return None

    def of_rows(self, rows: Tensor) -> Tensor | None:
        """From [M, C] rows, of which those of the first round are filled in."""
        return None

    def rest(self, evidence: Tensor) -> Tensor | None:
        """What is encoded next, if anything."""
        return None


class Selector:
    def __init__(
        self, adapter: Adapter, skipping: Skipping, device: torch.device, *, blocks: bool
    ) -> None:
        """`blocks` says whether this encoder can be given some blocks of a picture."""
        self._adapter, self._skipping, self._blocks = adapter, skipping, blocks
        if skipping.rating:
            self._units = torch.tensor(skipping.rating.units(), device=device)

    def select(self, piece: Piece, on_device: Item, tiles: list[Tile]) -> Selection:
        """`tiles` is empty unless the encoder takes them independently."""
        item, skipping = piece.item, self._skipping
        least = piece.job.rule.least_of(item.tokens)
        change = skipping.image_change if item.modality == "image" else skipping.clip_change
        if change is not None and self._blocks:
            return _ByRepeats(changed_blocks(self._adapter.blocks(on_device), change), least)
        if not tiles:
            return Selection()
        pixels = self._adapter.tile_inputs(on_device)[0]
        if item.modality != "image" and change is not None:
            fewest = math.ceil(least / tiles[0].grid.numel())
            return _ByFrames(changed_frames(pixels, change), fewest, tiles, item.tokens)
        if skipping.rating and is_mosaic(tiles):
            return _ByThumbnail(Mosaic.of(tiles, pixels), skipping, self._units, piece)
        return Selection()


@dataclass
class _ByRepeats(Selection):
    changed: Tensor
    least: int

    def of_pixels(self) -> Tensor:
        return self.changed.flatten()

    def first(self, evidence: Tensor | None) -> Tensor:
        """With evenly spaced additions, if too few have changed."""
        assert evidence is not None
        others = (~evidence).nonzero()[:, 0]
        missing = min(max(self.least - int(evidence.sum()), 0), len(others))
        added = others[torch.arange(missing) * len(others) // max(missing, 1)]
        return evidence.index_fill(0, added, True)


@dataclass
class _ByFrames(_ByRepeats):
    frames: list[Tile]
    tokens: int

    def first(self, evidence: Tensor | None) -> Tensor:
        pairs = zip(self.frames, super().first(evidence), strict=True)
        return _without([frame for frame, wanted in pairs if not wanted], self.tokens)


@dataclass
class _ByThumbnail(Selection):
    """The thumbnail first, and then the tiles that would add to it."""

    mosaic: Mosaic
    skipping: Skipping
    units: Tensor
    piece: Piece

    def first(self, evidence: Tensor | None) -> Tensor:
        return _without(self.mosaic.tiles, self.piece.item.tokens)

    def of_rows(self, rows: Tensor) -> Tensor:
        """[T]: how much answers lean on each tile, where 1 is usual."""
        mosaic, rating, grid = self.mosaic, self.skipping.rating, self.mosaic.thumbnail.grid
        assert rating
        features = mosaic.features(take(rows, grid.flatten()).unflatten(0, grid.shape))
        inner, bias, outer = self.units[:, :-2], self.units[:, -2], self.units[:, -1]
        rates = ((features @ inner.T + bias).relu() @ outer + rating.offset).exp()
        # One scale for all images. Judged against its own, a page's lesser tiles would be skipped.
        return rates.mean(1).masked_fill(mosaic.detail > self.skipping.max_detail, torch.inf)

    def rest(self, evidence: Tensor) -> Tensor | None:
        rule, tokens, ranks = self.piece.job.rule, self.piece.item.tokens, evidence.tolist()
        threshold, fewest = self.skipping.threshold, self.skipping.least_tiles
        wanted = rule.least_of(tokens)
        if not isinstance(rule.amount, Threshold):
            # Just enough for its share of the target, to which fusion then brings it down.
            sizes = self.piece.job.sizes
            target = rule.amount.target_for(sum(sizes), len(sizes))
            threshold, wanted, fewest = math.inf, max(wanted, target * tokens // sum(sizes)), 0
        chosen, count = torch.zeros(tokens, dtype=torch.bool), int(self.first(None).sum())
        for taken, index in enumerate(sorted(range(len(ranks)), key=lambda index: -ranks[index])):
            if ranks[index] < threshold and count >= wanted and taken >= fewest:
                break
            cells = self.mosaic.tiles[index].rows
            chosen[cells], count = True, count + len(cells)
        return chosen if chosen.any() else None


def _without(tiles: list[Tile], tokens: int) -> Tensor:
    chosen = torch.ones(tokens, dtype=torch.bool)
    for tile in tiles:
        chosen[tile.rows] = False
    return chosen
