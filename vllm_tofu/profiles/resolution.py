"""The processor's settings that decide how many tokens an image becomes."""

import json
import zlib
from collections.abc import Mapping

from pydantic import JsonValue

Resolution = dict[str, JsonValue]

KEYS = (
    *("size", "max_image_size", "do_image_splitting", "do_resize", "min_pixels", "max_pixels"),
    *("min_dynamic_patch", "max_dynamic_patch", "dynamic_image_size", "use_thumbnail"),
    *("min_patches", "max_patches", "crop_to_patches", "num_crops", "image_grid_pinpoints"),
)


def resolution_of(processor: object, options: Mapping[str, object]) -> Resolution:
    """`options` are `mm_processor_kwargs`. Spelling out a default changes nothing."""
    defaults, scoped = (
        getattr(processor, "image_processor", processor),
        options.get("images_kwargs"),
    )
    given = {**options, **(scoped if isinstance(scoped, Mapping) else {})}
    values = {key: given.get(key, getattr(defaults, key, None)) for key in KEYS}
    # Transformers' sizes are no dictionaries, but convert to one.
    text = json.dumps(
        {key: value for key, value in values.items() if value is not None}, default=dict
    )
    return json.loads(text)


def code_of(resolution: Resolution) -> int:
    """Small enough to travel with an image."""
    return zlib.crc32(json.dumps(resolution, sort_keys=True).encode())
