"""Encode: runs the model's own encoder on what was selected."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from vllm_tofu.errors import TofuError
from vllm_tofu.messages import Piece
from vllm_tofu.models.base import Adapter
from vllm_tofu.models.item import Item
from vllm_tofu.models.tiles import ClassAttention, Tile, is_mosaic
from vllm_tofu.profiles.format import Skipping
from vllm_tofu.rows import Encoded
from vllm_tofu.worker.repeats import first_equals
from vllm_tofu.worker.replacing import replacing
from vllm_tofu.worker.select import Selection, Selector
from vllm_tofu.worker.store import TensorStore, key_of
from vllm_tofu.worker.thinning import Groups, Layers, Thinner, work_by_row

Masks = list[Tensor | None]
"""For each item, [M] bool: the rows that are wanted. `None` is all."""


class Tower(Protocol):
    """vLLM's model, as far as the first trip needs it. Every tensor-parallel rank calls alike."""

    model: nn.Module
    device: torch.device
    takes_blocks: bool
    tile_layers: Layers | None

    def embed(self, items: list[Item], blocks: Masks | None = None) -> list[Tensor]:
        """Each item's [M, N] rows. Those that `blocks` leaves out are zero."""

    def class_attention(self) -> AbstractContextManager[ClassAttention]: ...


@dataclass
class _Plan:
    """What is done for one item."""

    item: Item
    selection: Selection = field(default_factory=lambda: Selection(None))
    tiles: list[Tile] = field(default_factory=list)
    groups: Groups = field(default_factory=list)
    """Empty unless tiles are thinned."""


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
        self._selector = skipping and Selector(
            adapter, skipping, tower.device, blocks=tower.takes_blocks
        )
        thinning, layers = skipping and skipping.thinning, tower.tile_layers
        self._thinner = Thinner(thinning, layers) if thinning and layers else None

    def encode(self, pieces: list[Piece], *, skip: bool = True) -> list[Encoded]:
        plans = [self._plan(piece) if skip else _Plan(piece.item) for piece in pieces]
        chosen = [plan.selection.first for plan in plans]
        rows = self._rows(plans, chosen)

        compared = slice(self.adapter.compared_columns)
        rests = [p.selection.rest(part[:, compared]) for p, part in zip(plans, rows, strict=True)]
        if later := {n: rest for n, rest in enumerate(rests) if rest is not None}:
            more = self._rows([plans[n] for n in later], [*later.values()])
            for (n, rest), part in zip(later.items(), more, strict=True):
                rows[n] = part.where(rest.to(part.device)[:, None], rows[n])
                chosen[n] = None if (first := chosen[n]) is None else first | rest
        return list(map(self._image, plans, rows, chosen))

    def encode_whole(self, item: Item) -> Encoded:
        return self._image(_Plan(item), self._embed([item])[0], None)

    def _plan(self, piece: Piece) -> _Plan:
        item = piece.item
        if not (self._selector and piece.job.rule.skip) or item.pixels is None:
            return _Plan(item)
        tiles = self.adapter.tiles(item) if self._tile_encoder else []
        plan = _Plan(item, self._selector.select(piece, tiles), tiles)
        if self._thinner and is_mosaic(tiles):
            plan.groups = self._thinner.groups(tiles)
        return plan

    def _image(self, plan: _Plan, rows: Tensor, chosen: Tensor | None) -> Encoded:
        layout = self.adapter.layout(self._tower.model, plan.item, rows)
        columns = self.adapter.compared_columns
        work = work_by_row(plan.tiles, plan.groups, len(rows)) if plan.groups else None
        if chosen is None or chosen.all():
            return Encoded(rows, layout, columns, work=work)
        places = chosen.nonzero()[:, 0].to(rows.device)
        layout = None if layout is None else layout[places]
        return Encoded(rows[places], layout, columns, chosen, work=work)

    def _rows(self, plans: list[_Plan], wanted: Masks) -> list[Tensor]:
        """Each item's [M, N] rows, of which only the wanted ones mean anything."""
        if self._tile_encoder is not None:
            return self._by_tiles(self._tile_encoder, plans, wanted)
        items = [plan.item for plan in plans]
        if self._store is None:
            return self._embed(items, wanted)
        rows = []
        for item, mask in zip(items, wanted, strict=True):
            key = key_of(item.tensors + ([] if mask is None else [mask]))
            if (stored := self._store.get(key)) is None:
                self._store.put(key, stored := {"rows": self._embed([item], [mask])[0]})
            rows.append(stored["rows"].to(self._tower.device))
        return rows

    def _by_tiles(self, encoder: nn.Module, plans: list[_Plan], wanted: Masks) -> list[Tensor]:
        tiles: list[list[Tensor] | None] = []
        groups: Groups = []
        for plan, mask in zip(plans, wanted, strict=True):
            for n, inputs in enumerate(zip(*self.adapter.tile_inputs(plan.item), strict=True)):
                groups.append(own := plan.groups[n] if plan.groups else None)
                needed = mask is None or mask[plan.tiles[n].rows].any()
                tiles.append([*inputs, *([] if own is None else [own])] if needed else None)
        features: dict[int, Tensor] = {}
        keys = {n: key_of(tile) for n, tile in enumerate(tiles) if tile and self._store}
        for n, key in list(keys.items()):
            if self._store and (stored := self._store.get(key)):
                features[n] = stored["features"].to(self._tower.device)
                del keys[n]
        sources = first_equals(tiles)
        run = [own for n, own in enumerate(groups) if sources[n] == n and n not in features]
        thinning = self._thinner.running(run) if self._thinner else nullcontext()
        with encoding_only(encoder, sources, features), thinning:
            rows = self._embed([plan.item for plan in plans])
        for n, key in keys.items():
            if self._store and sources[n] == n:
                self._store.put(key, {"features": features[n]})
        return rows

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
