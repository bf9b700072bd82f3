"""Thinning: the plain patches of a tile pass through the encoder's layers a few as one.

Each group goes in as its mean, counts in attention for as many patches as it has, and gives its
output to all of them. A patch that shows anything stays alone, so print is never averaged.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from vllm_tofu.devices import send
from vllm_tofu.kernels.kernel import means_of
from vllm_tofu.models.tiles import Tile
from vllm_tofu.profiles.format import Thinning
from vllm_tofu.worker.replacing import replacing

SHADES = 8
"""Plain patches are of one colour if each channel agrees, in this many steps."""
WORTHWHILE = 0.85
"""A tile that would keep a larger share of its patches is left exact."""

Groups = list[Tensor | None]
"""For each tile, [h, w] on the host: each patch's group, from 0. `None` leaves the tile exact."""


class Layers(Protocol):
    """The transformer layers of a tile encoder."""

    module: nn.Module
    """Maps `inputs_embeds` of [T, P, C] to the same shape, or to a list of such."""
    positions: Tensor
    """[h, w, C]: the patches' position embeddings."""

    def attending_within(self, counts: list[Tensor]) -> AbstractContextManager[None]:
        """Inside, one sequence holds tile after tile, and each key weighs as its count says."""


class Thinner:
    def __init__(self, thinning: Thinning, layers: Layers) -> None:
        self._change, self._layers = thinning.change, layers
        positions = layers.positions.float().cpu()
        clusters = _clusters(positions.flatten(0, 1), thinning.share)
        self._neighbourhoods = clusters.view(positions.shape[:2])

    def shades(self, pixels: Tensor) -> Tensor:
        """[T, h, w] for an image's [T, 3, ...] tiles: each plain patch's colour, or else -1."""
        side = pixels.shape[-1] // self._neighbourhoods.shape[1]
        patches = pixels.unfold(2, side, side).unfold(3, side, side).flatten(4)
        lows, highs = (part.float() for part in patches.aminmax(dim=4))
        lowest = lows.amin((0, 2, 3), keepdim=True)
        spread = (highs - lowest).max().clamp(min=1e-6)
        steps = (((lows + highs) / 2 - lowest) / spread * SHADES).round().long()
        colours = sum(steps[:, n] * (SHADES + 1) ** n for n in range(steps.shape[1]))
        return torch.where((highs - lows).amax(1) <= self._change * spread, colours, -1)

    def groups(self, tiles: list[Tile], shades: Tensor) -> Groups:
        """From their shades on the host. A thumbnail stays exact, since answers lean on it most."""
        near = self._neighbourhoods
        alone = -1 - torch.arange(near.numel()).view_as(near)
        labels = torch.where(shades < 0, alone, shades * near.numel() + near)
        found = [each.unique(return_inverse=True)[1] for each in labels]
        return [
            groups if tile.place and groups.max() < WORTHWHILE * groups.numel() else None
            for tile, groups in zip(tiles, found, strict=True)
        ]

    @contextmanager
    def running(self, groups: Groups) -> Iterator[None]:
        """`groups` are those of the tiles that reach the layers inside, in order."""
        forward, waiting = self._layers.module.forward, iter(groups)

        def thinned(inputs_embeds: Tensor, **options: object) -> Tensor | list[Tensor]:
            these = [next(waiting) for _ in range(len(inputs_embeds))]
            if all(each is None for each in these):
                return forward(inputs_embeds, **options)
            index, sizes = _numbered(these, inputs_embeds.shape[1])
            means = means_of(inputs_embeds.flatten(0, 1), index)
            index, counts = (send(part, means.device) for part in (index, index.bincount()))
            with self._layers.attending_within(list(counts.split(sizes))):
                output = forward(means[None], **options)

            def spread(hidden: Tensor) -> Tensor:
                return hidden[0, index].view(inputs_embeds.shape)

            return spread(output) if isinstance(output, Tensor) else list(map(spread, output))

        with replacing(self._layers.module, "forward", thinned):
            yield


def work_by_row(tiles: list[Tile], groups: Groups, tokens: int) -> Tensor:
    """[M]: the share of each row's patches that the layers run."""
    work = torch.ones(tokens)
    for tile, found in zip(tiles, groups, strict=True):
        if found is not None:
            shares = 1 / found.flatten().bincount()[found]
            height, width = tile.grid.shape
            work[tile.rows] = adaptive_avg_pool2d(shares[None], (height, width))[0][tile.grid >= 0]
    return work


def _clusters(positions: Tensor, share: float) -> Tensor:
    """[P] labels, by farthest-point sampling.

    Squares of patches lose twice as much: encoders keep some places for other uses, and those
    places' embeddings stand apart.
    """
    distances = torch.cdist(positions, positions)
    nearest, labels = distances[0], torch.zeros(len(positions), dtype=torch.long)
    for label in range(1, round(share * len(positions))):
        from_new = distances[nearest.argmax()]
        labels[from_new < nearest] = label
        nearest = nearest.minimum(from_new)
    return labels


def _numbered(groups: Groups, length: int) -> tuple[Tensor, list[int]]:
    """[T·P] numbers that run on from tile to tile, and how many each tile has."""
    numbers, sizes = [], [0]
    for found in groups:
        patches = torch.arange(0) if found is None else found.flatten()
        leading = length - len(patches)  # Class tokens come first.
        own = torch.cat([torch.arange(leading), leading + patches])
        numbers.append(sum(sizes) + own)
        sizes.append(int(own.max()) + 1)
    return torch.cat(numbers), sizes[1:]
