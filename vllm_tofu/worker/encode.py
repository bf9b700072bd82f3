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
from vllm_tofu.profiles.format import Skipping
from vllm_tofu.rows import Encoded
from vllm_tofu.worker.repeats import first_equals
from vllm_tofu.worker.select import Selection, Selector
from vllm_tofu.worker.store import TensorStore, key_of

Masks = list[Tensor | None]
"""For each item, [M] bool: the rows that are wanted. `None` is all."""


class Tower(Protocol):
    """vLLM's model, as far as the first trip needs it. Every tensor-parallel rank calls alike."""

    model: nn.Module
    device: torch.device
    takes_blocks: bool

    def embed(self, items: list[Item], blocks: Masks | None = None) -> list[Tensor]:
        """Each item's [M, N] rows. Those that `blocks` leaves out are zero."""

    def class_attention(self) -> AbstractContextManager[ClassAttention]: ...


class Encoder:
    def __init__(
        self,
        tower: Tower,
        adapter: Adapter,
        skipping: Skipping | None = None,
        store: TensorStore | None = None,
    ) -> None:
        self.adapter, self.class_attention = adapter, tower.class_attention
        self._tower, self._store = tower, store
        self._tile_encoder = adapter.tile_encoder(tower.model)
        self._selector = Selector(adapter, skipping, tower.device, blocks=tower.takes_blocks)

    def encode(self, pieces: list[Piece], *, skip: bool = True) -> list[Encoded]:
        items, tiled = [piece.item for piece in pieces], self._tile_encoder is not None
        plans = [self._selector.select(p, tiled=tiled) if skip else Selection(None) for p in pieces]
        chosen = [plan.first for plan in plans]
        rows = self._rows(items, chosen)

        compared = slice(self.adapter.compared_columns)
        rests = [plan.rest(part[:, compared]) for plan, part in zip(plans, rows, strict=True)]
        if later := {n: rest for n, rest in enumerate(rests) if rest is not None}:
            more = self._rows([items[n] for n in later], [*later.values()])
            for (n, rest), part in zip(later.items(), more, strict=True):
                rows[n] = part.where(rest.to(part.device)[:, None], rows[n])
                chosen[n] = None if (first := chosen[n]) is None else first | rest
        return list(map(self._image, items, rows, chosen))

    def encode_whole(self, item: Item) -> Encoded:
        return self._image(item, self._embed([item])[0], None)

    def _image(self, item: Item, rows: Tensor, chosen: Tensor | None) -> Encoded:
        layout = self.adapter.layout(self._tower.model, item, rows)
        if chosen is None or chosen.all():
            return Encoded(rows, layout, self.adapter.compared_columns)
        places = chosen.nonzero()[:, 0].to(rows.device)
        layout = None if layout is None else layout[places]
        return Encoded(rows[places], layout, self.adapter.compared_columns, chosen)

    def _rows(self, items: list[Item], wanted: Masks) -> list[Tensor]:
        """Each item's [M, N] rows, of which only the wanted ones mean anything."""
        if self._tile_encoder is not None:
            return self._by_tiles(self._tile_encoder, items, wanted)
        if self._store is None:
            return self._embed(items, wanted)
        rows = []
        for item, mask in zip(items, wanted, strict=True):
            key = key_of(item.tensors + ([] if mask is None else [mask]))
            if (stored := self._store.get(key)) is None:
                self._store.put(key, stored := {"rows": self._embed([item], [mask])[0]})
            rows.append(stored["rows"].to(self._tower.device))
        return rows

    def _by_tiles(self, encoder: nn.Module, items: list[Item], wanted: Masks) -> list[Tensor]:
        tiles: list[list[Tensor] | None] = []
        for item, mask in zip(items, wanted, strict=True):
            inputs = [list(tile) for tile in zip(*self.adapter.tile_inputs(item), strict=True)]
            needed = range(len(inputs)) if mask is None else self._tiles_with(item, mask)
            tiles += [tile if n in needed else None for n, tile in enumerate(inputs)]
        features: dict[int, Tensor] = {}
        keys = {n: key_of(tile) for n, tile in enumerate(tiles) if tile and self._store}
        for n, key in list(keys.items()):
            if self._store and (stored := self._store.get(key)):
                features[n] = stored["features"].to(self._tower.device)
                del keys[n]
        sources = first_equals(tiles)
        with encoding_only(encoder, sources, features):
            rows = self._embed(items)
        for n, key in keys.items():
            if self._store and sources[n] == n:
                self._store.put(key, {"features": features[n]})
        return rows

    def _tiles_with(self, item: Item, mask: Tensor) -> list[int]:
        return [n for n, tile in enumerate(self.adapter.tiles(item)) if mask[tile.rows].any()]

    def _embed(self, items: list[Item], blocks: Masks | None = None) -> list[Tensor]:
        rows = self._tower.embed(items, blocks)
        for item, part in zip(items, rows, strict=True):
            if part.ndim != 2 or len(part) != item.tokens:
                shape = tuple(part.shape)
                raise TofuError(f"got rows of shape {shape} for {item.tokens} placeholders")
        return rows


@contextmanager
def encoding_only(
    encoder: nn.Module, sources: list[int | None], features: dict[int, Tensor]
) -> Iterator[None]:
    """Of the tiles that reach `encoder` inside, in order, it runs those that are their own source.

    They are added to `features`, unless they are there already. The others get their source's
    features, or zeros. `encoder` takes [T, ...] tensors, returns one, and may be called often.
    """
    forward, tiles = encoder.forward, range(0)

    def only_sources(*args: object, **kwargs: object) -> Tensor:
        nonlocal tiles
        count = next(len(a) for a in (*args, *kwargs.values()) if isinstance(a, Tensor))
        tiles = range(tiles.stop, tiles.stop + count)
        run = [tile for tile in tiles if sources[tile] == tile and tile not in features]
        if len(run) == count:
            features.update(zip(run, output := forward(*args, **kwargs), strict=True))
            return output

        def fewer(value: object) -> object:
            return value[[t - tiles.start for t in run]] if isinstance(value, Tensor) else value

        if run:
            output = forward(*map(fewer, args), **{k: fewer(value) for k, value in kwargs.items()})
            features.update(zip(run, output, strict=True))
        blank = torch.zeros_like(next(iter(features.values())))
        return torch.stack([blank if (s := sources[t]) is None else features[s] for t in tiles])

    with replacing(encoder, "forward", only_sources):
        yield
    if tiles.stop != len(sources):
        raise TofuError(f"the encoder got {tiles.stop} tiles where {len(sources)} were expected")


@contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
