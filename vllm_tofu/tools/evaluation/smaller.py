"""The baseline to beat: sending smaller images, which saves the encoder's time too."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from vllm_tofu.measure.client import Client, Part, open_image, user_message
from vllm_tofu.tools.evaluation.variants import Smaller

SIZE_TOLERANCE = 0.02


def shrink(parts: Sequence[Part], size: int, via: str | None) -> tuple[list[Part], dict[str, Any]]:
    """The prompt at this size, and the request's extra fields."""
    if via is None:
        return [_resized(part, size) if isinstance(part, Path) else part for part in parts], {}
    value: Any = size
    for key in reversed(via.split(".")):
        value = {key: value}
    return list(parts), {"mm_processor_kwargs": value}


def _longest_edge(path: Path) -> int:
    with open_image(path) as image:
        return max(image.size)


def _resized(path: Path, edge: int) -> Part:
    if _longest_edge(path) <= edge:
        return path
    with open_image(path) as image:
        # The copy has no EXIF data, so it must be turned as the server would turn the file.
        copy = ImageOps.exif_transpose(image).convert(
            "RGBA" if image.has_transparency_data else "RGB"
        )
    copy.thumbnail((edge, edge), Image.Resampling.LANCZOS)
    return copy


async def matching_size(client: Client, parts: Sequence[Part], how: Smaller, target: int) -> int:
    """The size whose prompt is nearest to `target` tokens. `/tokenize` runs no encoder."""

    async def count(size: int) -> int:
        shrunk, extra = await asyncio.to_thread(shrink, parts, size, how.via)
        return await client.count_tokens([await asyncio.to_thread(user_message, shrunk)], **extra)

    high = how.high
    if how.via is None:
        high = min(high, max(_longest_edge(part) for part in parts if isinstance(part, Path)))
    return await nearest(count, min(how.low, high), high, target)


async def nearest(count: Callable[[int], Awaitable[int]], low: int, high: int, target: int) -> int:
    """Counts rise in steps. Finds the step nearest to `target`, and the largest size on it."""
    counts = {size: await count(size) for size in {low, high}}

    async def find_last_size_within(limit: int) -> None:
        fits = max((size for size in counts if counts[size] <= limit), default=high)
        over = min((size for size in counts if size > fits), default=high)
        while over - fits > max(1, SIZE_TOLERANCE * fits):
            middle = max(fits + 1, math.isqrt(fits * over))
            counts[middle] = await count(middle)
            fits, over = (middle, over) if counts[middle] <= limit else (fits, middle)

    def best() -> int:
        return min(counts, key=lambda size: (abs(counts[size] - target), -size))

    await find_last_size_within(target)
    await find_last_size_within(counts[best()])
    return best()
