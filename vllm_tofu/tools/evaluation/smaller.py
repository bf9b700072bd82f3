"""The baseline to beat: sending smaller images, which saves the encoder's time too."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from PIL import Image

from vllm_tofu.measure.attachments import attachments
from vllm_tofu.measure.client import Client, data_url
from vllm_tofu.measure.jsonl import Json
from vllm_tofu.measure.queries import Query
from vllm_tofu.tools.evaluation.variants import Smaller

SIZE_TOLERANCE = 0.02


def shrunk(body: Json, size: int, via: str | None) -> Json:
    """Uses up `body`."""
    if via:
        *outer, last = via.split(".")
        table = body
        for key in ("mm_processor_kwargs", *outer):
            table = table.setdefault(key, {})
        table[last] = size
        return body
    for attachment in attachments(body):
        if max((picture := attachment.picture()).size) > size:
            picture.thumbnail((size, size), Image.Resampling.LANCZOS)
            attachment.replace_url(data_url(picture))
    return body


async def matching_size(client: Client, query: Query, how: Smaller, target: int) -> int:
    """The size whose prompt is nearest to `target` tokens. `/tokenize` runs no encoder."""

    async def count(size: int) -> int:
        chat = await asyncio.to_thread(lambda: shrunk(query.chat(), size, how.via))
        return await client.count_tokens(chat)

    def longest_edge() -> int:
        return max(max(each.picture().size) for each in attachments(query.body()))

    high = how.high if how.via else min(how.high, await asyncio.to_thread(longest_edge))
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
