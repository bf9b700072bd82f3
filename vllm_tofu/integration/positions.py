"""Gives the model the positions that the front end has decided on.

An item whose survivors keep their positions carries enough to rebuild its unfused placeholder.
The model's own code lays out the unfused prompt, and the survivors' columns are picked from that.

vLLM's runners ask a model for its positions only if its config declares M-RoPE. So a model with
ordinary positions borrows it: the outer config declares it, which the language model never reads,
and the model takes the first of three equal rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from vllm.multimodal.inputs import (
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)

from vllm_tofu.frontend.positions import Positions
from vllm_tofu.integration.carrier import field
from vllm_tofu.integration.versions import slots_follow_positions

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

TOKENS, IS_EMBED, SURVIVES, GAP = "tofu_tokens", "tofu_is_embed", "tofu_survives", "tofu_gap"
LARGEST_GRID_FIELD = 256
BORROWED_SECTIONS = [0, 0, 0]


def positions_of(vllm_config: "VllmConfig") -> Positions:
    model, drafter = vllm_config.model_config, vllm_config.speculative_config
    return Positions(
        gaps="optional" if is_borrowed(model) else "always" if model.uses_mrope else "never",
        count=position_count(model),
        max_length=model.max_model_len,
        drafts=drafter.num_speculative_tokens if drafter else 0,
        slots_follow_positions=slots_follow_positions(vllm_config),
    )


def position_count(model_config: "ModelConfig") -> int:
    """The rows of the rotary table that vLLM builds, which `max_model_len` can exceed."""
    config = model_config.hf_text_config
    trained = getattr(config, "max_position_embeddings", model_config.max_model_len)
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings", trained)
    match rope.get("rope_type"):
        case "longrope":
            # Up to this length vLLM uses the short table, and the long one lies right behind it.
            return original if model_config.max_model_len <= original else trained
        case "yarn":
            return int(original * rope["factor"])
        case "linear":
            return int(trained * rope["factor"])
    return trained


def borrow_mrope(vllm_config: "VllmConfig") -> None:
    model = vllm_config.model_config
    has_outer_config = model.hf_config is not model.hf_text_config
    if has_outer_config and not (model.uses_mrope or slots_follow_positions(vllm_config)):
        model.hf_config.mrope_section = BORROWED_SECTIONS


def is_borrowed(model_config: "ModelConfig") -> bool:
    return getattr(model_config.hf_config, "mrope_section", None) == BORROWED_SECTIONS


def lend_mrope(model_class: type[nn.Module]) -> None:
    """A runner checks the class before it loads the model."""

    def consecutive(
        _: nn.Module, input_tokens: list[int], mm_features: object
    ) -> tuple[Tensor, int]:
        return torch.arange(len(input_tokens)).expand(3, -1), 0

    for name, value in ("supports_mrope", True), ("get_mrope_input_positions", consecutive):
        setattr(model_class, name, value)


def forward(
    original: Callable[..., object], count: int, *, positions: Tensor, **inputs: object
) -> object:
    # In place, since CUDA graphs know the buffer by its address. Their padding, and the dummy
    # batches at start, can hold any position.
    return original(positions=positions[0].clamp_(max=count - 1), **inputs)


def position_fields(
    item: MultiModalKwargsItem, tokens: Tensor, is_embed: Tensor, survives: Tensor, gap: int
) -> dict[str, MultiModalFieldElem]:
    """The unfused placeholder and the item's grid, in fields that prefix-cache hits keep."""
    data = {key: elem.data for key, elem in item.items() if _may_describe_grid(elem)}
    data |= {TOKENS: tokens, IS_EMBED: is_embed, SURVIVES: survives, GAP: torch.tensor(gap)}
    return {key: field(value, keep_on_cpu=True) for key, value in data.items()}


def _may_describe_grid(elem: MultiModalFieldElem) -> bool:
    """Not every model marks the fields that its positions are made from."""
    is_small = isinstance(elem.data, Tensor) and elem.data.numel() <= LARGEST_GRID_FIELD
    return elem.field.keep_on_cpu or is_small


def gaps(items: Iterable[MultiModalKwargsItem | None]) -> int:
    """How many more positions than tokens the fused items take. M-RoPE can take fewer."""
    return sum(int(item[GAP].data) for item in items if item is not None and GAP in item)


def _keeps_positions(feature: MultiModalFeatureSpec) -> bool:
    return feature.data is not None and SURVIVES in feature.data


def get_mrope_input_positions(
    original: Callable[..., tuple[Tensor, int]],
    input_tokens: list[int],
    mm_features: list[MultiModalFeatureSpec],
    **kwargs: object,
) -> tuple[Tensor, int]:
    if not any(_keeps_positions(feature) for feature in mm_features):
        return original(input_tokens, mm_features, **kwargs)

    tokens: list[int] = []
    features, masks, done = [], [], 0
    for feature in sorted(mm_features, key=lambda feature: feature.mm_position.offset):
        place = feature.mm_position
        tokens.extend(input_tokens[done : place.offset])
        # Gemma 3's neighbouring placeholders share the token that holds their newlines.
        shared, done = max(done - place.offset, 0), max(done, place.offset)
        start = len(tokens) - shared
        if _keeps_positions(feature):
            data = feature.data.get_data()
            masks.append((start, data[SURVIVES]))
            is_embed = None if place.is_embed is None else data[IS_EMBED]
            unfused = PlaceholderRange(start, len(data[TOKENS]), is_embed)
            tokens += data[TOKENS][shared:].tolist()
            done = place.offset + place.length
        else:
            unfused = replace(place, offset=start)
        features.append(replace(feature, mm_position=unfused))
    tokens.extend(input_tokens[done:])

    survives = torch.ones(len(tokens), dtype=torch.bool)
    for offset, mask in masks:
        survives[offset : offset + len(mask)] = mask
    positions, delta = original(tokens, features, **kwargs)
    # Generated tokens sit at their index plus delta, and their indices have moved down.
    return positions[:, survives], delta + len(tokens) - len(input_tokens)
