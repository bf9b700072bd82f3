"""Encode: runs the model's own encoder on what was selected."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from vllm_tofu.errors import TofuError
from vllm_tofu.messages import Piece
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import ClassAttention
from vllm_tofu.rows import Encoded
from vllm_tofu.worker.select import first_equals


class Tower(Protocol):
    """vLLM's model, as far as the first trip needs it. Every tensor-parallel rank calls alike."""

    model: nn.Module

    def embed(self, items: list[Item]) -> list[Tensor]:
        """Each item's [M, N] rows."""

    def class_attention(self) -> AbstractContextManager[ClassAttention]: ...


class Encoder:
    def __init__(self, tower: Tower, adapter: Adapter) -> None:
        self.adapter, self.class_attention = adapter, tower.class_attention
        self._tower = tower
        self._tile_encoder = adapter.tile_encoder(tower.model)

    def encode(self, pieces: list[Piece]) -> list[Encoded]:
        items = [piece.item for piece in pieces]
        if self._tile_encoder is None:
            return self._embed(items)
        tiles = [
            list(tile)
            for item in items
            for tile in zip(*self.adapter.tile_inputs(item), strict=True)
        ]
        with encoding_only(self._tile_encoder, first_equals([*tiles])):
            return self._embed(items)

    def encode_whole(self, item: Item) -> Encoded:
        return self._embed([item])[0]

    def _embed(self, items: list[Item]) -> list[Encoded]:
        images = []
        for item, rows in zip(items, self._tower.embed(items), strict=True):
            if rows.ndim != 2 or len(rows) != item.tokens:
                shape = tuple(rows.shape)
                raise TofuError(f"got rows of shape {shape} for {item.tokens} placeholders")
            layout = self.adapter.layout(self._tower.model, item, rows)
            images.append(Encoded(rows, layout, self.adapter.compared_columns))
        return images


@contextmanager
def encoding_only(encoder: nn.Module, sources: list[int | None]) -> Iterator[None]:
    """Of the tiles that reach `encoder` inside, in order, it runs those that are their own source.

    The others get their source's features, or zeros. `encoder` takes [T, ...] tensors and returns
    one. The model may call it several times.
    """
    features: dict[int, Tensor] = {}
    tiles, run = range(0), list[int]()

    def before(
        _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        nonlocal tiles, run
        count = next(len(a) for a in (*args, *kwargs.values()) if isinstance(a, Tensor))
        tiles = range(tiles.stop, tiles.stop + count)
        # No encoder takes an empty batch.
        run = [tile for tile in tiles if sources[tile] == tile] or [tiles.start]
        if len(run) == count:
            return None

        def fewer(value: object) -> object:
            return value[[t - tiles.start for t in run]] if isinstance(value, Tensor) else value

        return tuple(map(fewer, args)), {key: fewer(value) for key, value in kwargs.items()}

    def after(_: nn.Module, args: object, output: Tensor) -> Tensor:
        features.update(zip(run, output, strict=True))
        if len(run) == len(tiles):
            return output
        blank = torch.zeros_like(output[0])
        return torch.stack([blank if (s := sources[t]) is None else features[s] for t in tiles])

    with (
        encoder.register_forward_pre_hook(before, with_kwargs=True),
        encoder.register_forward_hook(after),
    ):
        yield
    if tiles.stop != len(sources):
        raise TofuError(f"the encoder got {tiles.stop} tiles where {len(sources)} were expected")
