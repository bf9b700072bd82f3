"""vLLM's rendered prompt as the pipeline's `Prompt`: finds its images, and rewrites it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from vllm_tofu.frontend.prompt import Replacement, Slot
from vllm_tofu.integration import carrier
from vllm_tofu.integration.positions import gaps, position_fields
from vllm_tofu.models.item import Item

PromptDict = dict[str, Any]
"""One of vLLM's typed dictionaries: an `EngineInput`, or a prompt on its way to being one."""


@dataclass
class RenderedPrompt:
    data: PromptDict
    modalities: tuple[str, ...]

    @property
    def length(self) -> int:
        return len(self.data["prompt_token_ids"])

    @property
    def salt(self) -> str | None:
        return self.data.get("cache_salt")

    @cached_property
    def places(self) -> list[tuple[str, int, PlaceholderRange]]:
        """Each slot's modality, its index within that, and its place among the tokens."""
        found = [
            (modality, index, place)
            for modality, places in self.data.get("mm_placeholders", {}).items()
            for index, place in enumerate(places)
            if modality in self.modalities
            and place.get_num_embeds()
            and carrier.ROWS not in self.data["mm_kwargs"][modality][index]
        ]
        return sorted(found, key=lambda entry: entry[2].offset)

    @cached_property
    def slots(self) -> list[Slot]:
        slots = []
        for modality, index, place in self.places:
            tokens = torch.tensor(self.data["prompt_token_ids"][_span(place)])[_is_embed(place)]
            words = tokens != tokens.mode().values
            data = self.data["mm_kwargs"][modality][index]
            item = Item(modality, data, len(tokens), words if words.any() else None)
            slots.append(Slot(item, self.data["mm_hashes"][modality][index]))
        return slots

    @property
    def positions_taken(self) -> int:
        items = (item for items in self.data["mm_kwargs"].values() for item in items)
        return self.length + gaps(items)

    def row_offsets(self) -> list[Tensor]:
        """For each slot, [M]: where its rows stand among the tokens."""
        return [place.offset + _is_embed(place).nonzero()[:, 0] for _, _, place in self.places]

    def rewritten(self, replacements: list[Replacement]) -> Self:
        tokens = torch.tensor(self.data["prompt_token_ids"])
        survives = torch.ones(len(tokens), dtype=torch.bool)
        items = {modality: list(values) for modality, values in self.data["mm_kwargs"].items()}
        hashes = {modality: list(values) for modality, values in self.data["mm_hashes"].items()}
        changes = zip(self.places, self.row_offsets(), replacements, strict=True)
        for (modality, index, place), offsets, new in changes:
            survives[offsets] = False
            survives[offsets[new.reduced.kept]] = True
            span, extra = _span(place), {}
            if new.gap is not None:
                unfused = tokens[span].clone(), _is_embed(place), survives[span].clone()
                extra = position_fields(items[modality][index], *unfused, new.gap)
            items[modality][index] = carrier.carry(new.reduced, extra)
            hashes[modality][index] = new.hash

        before = torch.cat([torch.zeros(1, dtype=torch.long), survives.cumsum(0)]).numpy()

        def moved(place: PlaceholderRange) -> PlaceholderRange:
            span = _span(place)
            is_embed = None if place.is_embed is None else place.is_embed[survives[span]]
            start, stop = int(before[span.start]), int(before[span.stop])
            return PlaceholderRange(start, stop - start, is_embed)

        data = self.data | {
            "prompt_token_ids": tokens[survives].tolist(),
            "mm_kwargs": MultiModalKwargsItems(items),
            "mm_hashes": hashes,
            "mm_placeholders": {
                modality: [moved(place) for place in places]
                for modality, places in self.data["mm_placeholders"].items()
            },
        }
        return replace(self, data=data)


def _is_embed(place: PlaceholderRange) -> Tensor:
    return torch.ones(place.length, dtype=torch.bool) if place.is_embed is None else place.is_embed


def _span(place: PlaceholderRange) -> slice:
    return slice(place.offset, place.offset + place.length)
