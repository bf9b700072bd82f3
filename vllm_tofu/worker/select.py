"""Select: decides which pixels pass through the encoder.

A choice is an [M] bool mask of an image's rows, on the host. It depends on that image alone.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_tofu.messages import Piece
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.tiles import Tile
from vllm_tofu.profiles.format import Skipping
from vllm_tofu.rule import Threshold
from vllm_tofu.worker.detail import Mosaic
from vllm_tofu.worker.repeats import changed_blocks, changed_frames


@dataclass
class Selection:
    first: Tensor | None
    """What is encoded first. `None` is everything."""

    def rest(self, rows: Tensor) -> Tensor | None:
        """What is encoded next, if anything, given [M, C] rows of which `first` are filled in."""
        return None


class Selector:
    def __init__(
        self, adapter: Adapter, skipping: Skipping, device: torch.device, *, blocks: bool
    ) -> None:
        """`blocks` says whether this encoder can be given some blocks of a picture."""
        self._adapter, self._skipping = adapter, skipping
        self._device, self._blocks = device, blocks
        if skipping.rating:
            self._units = torch.tensor(skipping.rating.units(), device=device)

    def select(self, piece: Piece, tiles: list[Tile]) -> Selection:
        """`tiles` is empty unless the encoder takes them independently."""
        item, skipping = piece.item, self._skipping
        least = piece.job.rule.least_of(item.tokens)
        change = skipping.image_change if item.modality == "image" else skipping.clip_change
        if change is not None and self._blocks:
            blocks = self._adapter.blocks(item).to(self._device)
            return Selection(_at_least(changed_blocks(blocks, change).flatten().cpu(), least))
        if not tiles:
            return Selection(None)
        if item.modality == "image":
            mosaic = Mosaic.of(tiles, self._device) if skipping.rating else None
            if mosaic:
                first = _without(mosaic.tiles, item.tokens)
                return _ByThumbnail(first, mosaic, skipping, self._units, piece)
        elif change is not None:
            frames = torch.stack([tile.pixels for tile in tiles]).to(self._device)
            fewest = math.ceil(least / tiles[0].grid.numel())
            chosen = _at_least(changed_frames(frames, change), fewest)
            skipped = [tile for tile, wanted in zip(tiles, chosen, strict=True) if not wanted]
            return Selection(_without(skipped, item.tokens))
        return Selection(None)


@dataclass
class _ByThumbnail(Selection):
    """The thumbnail first, and then the tiles that would add to it."""

    first: Tensor
    mosaic: Mosaic
    skipping: Skipping
    units: Tensor
    piece: Piece

    def rest(self, rows: Tensor) -> Tensor | None:
        mosaic, rule, tokens = self.mosaic, self.piece.job.rule, self.piece.item.tokens
        scores = self._scores(mosaic.features(rows[mosaic.thumbnail.grid]))
        guarded = mosaic.detail > self.skipping.max_detail
        ranks = scores.masked_fill(guarded, torch.inf).tolist()
        threshold, wanted = self.skipping.threshold, rule.least_of(tokens)
        fewest = self.skipping.least_tiles
        if not isinstance(rule.amount, Threshold):
            # Just enough for its share of the target, to which fusion then brings it down.
            sizes = self.piece.job.sizes
            target = rule.amount.target_for(sum(sizes), len(sizes))
            threshold, wanted, fewest = math.inf, max(wanted, target * tokens // sum(sizes)), 0
        chosen, count = torch.zeros(tokens, dtype=torch.bool), int(self.first.sum())
        for taken, index in enumerate(sorted(range(len(ranks)), key=lambda index: -ranks[index])):
            if ranks[index] < threshold and count >= wanted and taken >= fewest:
                break
            cells = mosaic.tiles[index].rows
            chosen[cells], count = True, count + len(cells)
        return chosen if chosen.any() else None

    def _scores(self, features: Tensor) -> Tensor:
        """[T]: how much answers lean on each tile, where 1 is usual."""
        assert self.skipping.rating
        inner, bias, outer = self.units[:, :-2], self.units[:, -2], self.units[:, -1]
        rates = ((features @ inner.T + bias).relu() @ outer + self.skipping.rating.offset).exp()
        # One scale for all images. Judged against its own, a page's lesser tiles would be skipped.
        return rates.mean(1)


def _without(tiles: list[Tile], tokens: int) -> Tensor:
    chosen = torch.ones(tokens, dtype=torch.bool)
    for tile in tiles:
        chosen[tile.rows] = False
    return chosen


def _at_least(chosen: Tensor, count: int) -> Tensor:
    """The mask with evenly spaced additions, if it has fewer."""
    others = (~chosen).nonzero()[:, 0]
    missing = min(max(count - int(chosen.sum()), 0), len(others))
    return chosen.index_fill(
        0, others[torch.arange(missing) * len(others) // max(missing, 1)], True
    )
