"""Two additions to vLLM's multimodal processor."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import TYPE_CHECKING

import torch
from vllm.multimodal.cache import MultiModalProcessorOnlyCache
from vllm.multimodal.inputs import MultiModalKwargsItems
from vllm.multimodal.parse import MultiModalDataItems

from vllm_tofu.integration.carrier import field
from vllm_tofu.integration.front_end import FRONT_END
from vllm_tofu.models.base import Resized
from vllm_tofu.models.item import MOSAIC_COLUMNS, RESOLUTION, Item
from vllm_tofu.profiles.resolution import code_of

if TYPE_CHECKING:
    from vllm.multimodal.processing.processor import BaseMultiModalProcessor as Processor


def note_cuts(
    original: Callable[..., object],
    processor: "Processor",
    mm_items: MultiModalDataItems,
    hf_processor_mm_kwargs: Mapping[str, object],
    out_mm_kwargs: MultiModalKwargsItems,
) -> object:
    """Notes on each item how it was cut, at the last place where that is known."""
    updates = original(processor, mm_items, hf_processor_mm_kwargs, out_mm_kwargs)
    front_end, images = FRONT_END.get(processor), mm_items.get("image")
    if front_end is None or not out_mm_kwargs:
        return updates
    code = torch.tensor(code_of(front_end.resolution(hf_processor_mm_kwargs)))
    for modality, items in out_mm_kwargs.items():
        for index, data in enumerate(items):
            if (pixels := Item(modality, data, 0).pixels) is None:
                continue
            # All of a family's items get the same fields, since vLLM batches only such.
            data[RESOLUTION] = field(code, keep_on_cpu=True)
            if modality == "image":
                size, cutter = images.get_image_size(index), processor.info.get_hf_processor()
                options = processor.info.ctx.get_merged_mm_kwargs(hf_processor_mm_kwargs)
                image = Resized(size.height, size.width, pixels, cutter, options)
                if (columns := front_end.adapter.mosaic_columns(image)) is not None:
                    data[MOSAIC_COLUMNS] = field(torch.tensor(columns), keep_on_cpu=True)
    return updates


def merge_mm_kwargs(
    original: Callable[..., object], processor: "Processor", cache: object, **parts: dict[str, list]
) -> object:
    """Keeps a request's hits in the processor's cache from being evicted by its own misses.

    vLLM answers 500 when that happens, which takes only a request larger than the cache.
    """
    if not isinstance(cache, MultiModalProcessorOnlyCache):
        return original(processor, cache, **parts)
    hits = {
        name: cache.get_and_update_item(None, name)
        for modality, names in parts["mm_hashes"].items()
        for name, is_cached in zip(names, parts["mm_is_cached"][modality], strict=True)
        if is_cached
    }
    view = copy(cache)
    view.get_and_update_item = lambda item, name: (
        hits.get(name) or cache.get_and_update_item(item, name)
    )
    return original(processor, view, **parts)
