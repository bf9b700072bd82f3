"""Encode: runs the model's own encoder on what was selected."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from vllm_tofu.devices import fetch, send, take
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
    on_device: Item
    selection: Selection = field(default_factory=Selection)
    tiles: list[Tile] = field(default_factory=list)
    shades: Tensor | None = None
    """On the device, until they have become `groups`."""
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
        plans = [self._plan(piece, skip=skip and piece.job.rule.skip) for piece in pieces]
        # A selection that starts with the thumbnail needs no shades yet, and so no wait.
        early = [plan for plan in plans if type(plan.selection) is Selection]
        evidence = self._fetch([plan.selection.of_pixels() for plan in plans], early)
        chosen = [plan.selection.first(seen) for plan, seen in zip(plans, evidence, strict=True)]
        rows = self._rows(plans, chosen)

        compared = slice(self.adapter.compared_columns)
        pairs = zip(plans, rows, strict=True)
        evidence = self._fetch([p.selection.of_rows(part[:, compared]) for p, part in pairs], plans)
        rests = {n: plans[n].selection.rest(e) for n, e in enumerate(evidence) if e is not None}
        if later := {n: rest for n, rest in rests.items() if rest is not None}:
            more = self._rows([plans[n] for n in later], [*later.values()])
            for (n, rest), part in zip(later.items(), more, strict=True):
                rows[n] = part.where(send(rest, part.device)[:, None], rows[n])
                chosen[n] = None if (first := chosen[n]) is None else first | rest
        return self._images(plans, rows, chosen)

    def encode_whole(self, item: Item) -> Encoded:
        return self._images([_Plan(item, item)], self._embed([item]), [None])[0]

    def _plan(self, piece: Piece, *, skip: bool) -> _Plan:
        item = piece.item
        if not isinstance(item.pixels, Tensor):
            return _Plan(item, item)
        # The selection and both rounds of encoding read the pixels, which cross only once.
        on_device = item.with_pixels(send(item.pixels, self._tower.device))
        if not (self._selector and skip):
            return _Plan(item, on_device)
        tiles = self.adapter.tiles(item) if self._tile_encoder else []
        plan = _Plan(item, on_device, self._selector.select(piece, on_device, tiles), tiles)
        if self._thinner and is_mosaic(tiles):
            plan.shades = self._thinner.shades(self.adapter.tile_inputs(on_device)[0])
        return plan

    def _fetch(self, evidence: Masks, thinned: list[_Plan]) -> Masks:
        """The evidence on the host. In the same wait, those plans get their groups."""
        found = fetch([*evidence, *(plan.shades for plan in thinned)])
        for plan, shades in zip(thinned, found[len(evidence) :], strict=True):
            if self._thinner and shades is not None:
                plan.shades, plan.groups = None, self._thinner.groups(plan.tiles, shades)
        return found[: len(evidence)]

    def _images(self, plans: list[_Plan], rows: list[Tensor], chosen: Masks) -> list[Encoded]:
        model, columns, images = self._tower.model, self.adapter.compared_columns, []
        for plan, part, mask in zip(plans, rows, chosen, strict=True):
            work = work_by_row(plan.tiles, plan.groups, len(part)) if plan.groups else None
            image = Encoded(part, self.adapter.layout(model, plan.item, part), columns, work=work)
            if mask is not None and not mask.all():
                places = mask.nonzero()[:, 0]
                image.rows, image.chosen = take(part, places), mask
                image.layout = None if image.layout is None else take(image.layout, places)
            images.append(image)
        peaks = [torch.stack(image.rows.aminmax()) for image in images]
        found = fetch([*peaks, *(image.layout for image in images)])
        for image, peak, layout in zip(images, found, found[len(images) :], strict=False):
            image.is_finite, image.layout = peak is not None and bool(peak.isfinite().all()), layout
        return images

    def _rows(self, plans: list[_Plan], wanted: Masks) -> list[Tensor]:
        """Each item's [M, N] rows, of which only the wanted ones mean anything."""
        if self._tile_encoder is not None:
            return self._by_tiles(self._tile_encoder, plans, wanted)
        if self._store is None:
            return self._embed([plan.on_device for plan in plans], wanted)
        rows = []
        for item, mask in zip((plan.item for plan in plans), wanted, strict=True):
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
            rows = self._embed([plan.on_device for plan in plans])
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
            return (
                take(value, torch.tensor(run) - tiles.start) if isinstance(value, Tensor) else value
            )

        if run:
            output = forward(*map(fewer, args), **{k: fewer(value) for k, value in kwargs.items()})
            features.update(zip(run, output, strict=True))
        if not features:
            raise TofuError("the encoder's first call has no tile to run")
        blank = torch.zeros_like(next(iter(features.values())))
        return torch.stack([blank if (s := sources[t]) is None else features[s] for t in tiles])

    with replacing(encoder, "forward", only_sources):
        yield
    if tiles.stop != len(sources):
        raise TofuError(f"the encoder got {tiles.stop} tiles where {len(sources)} were expected")
