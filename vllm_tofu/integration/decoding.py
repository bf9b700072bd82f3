"""Puts off decoding a picture that has been decoded before: the caches may need only its bytes."""

import hashlib
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

from cachetools import LRUCache
from PIL import Image
from vllm.multimodal.media.base import MediaWithBytes

if TYPE_CHECKING:
    from vllm.multimodal.media.image import ImageMediaIO

REMEMBERED_PICTURES = 100_000
_decoded: LRUCache[bytes, tuple[tuple[int, int], object]] = LRUCache(REMEMBERED_PICTURES)
"""The size and the `io_config` that a file came out with, under some settings."""
_lock = Lock()


class Undecoded(Image.Image):
    """Pillow calls `load` before it reads pixels."""

    _decode: Callable[[], MediaWithBytes] | None = None

    @classmethod
    def of(cls, size: tuple[int, int], decode: Callable[[], MediaWithBytes]) -> "Undecoded":
        image = cls()
        image._mode, image._size, image._decode = "RGB", size, decode
        return image

    def load(self) -> "Image.core.PixelAccess | None":
        if self._decode:
            decoded = self._decode().media
            self.im, self.info, self._decode = decoded.im, decoded.info, None
        return super().load()


def load_bytes(
    original: Callable[..., MediaWithBytes], reader: "ImageMediaIO", data: bytes
) -> MediaWithBytes:
    """vLLM's limits on decoding apply when the pixels are needed after all."""
    settings = {name: value for name, value in vars(reader).items() if name != "decoded_budget"}
    key = hashlib.sha256(data).digest() + hashlib.sha256(repr(settings).encode()).digest()
    with _lock:
        known = _decoded.get(key)
    if known:
        size, io_config = known
        return MediaWithBytes(Undecoded.of(size, partial(original, reader, data)), data, io_config)
    found = original(reader, data)
    image = found.media
    if isinstance(image, Image.Image) and image.mode == "RGB" and not image.has_transparency_data:
        with _lock:
            _decoded[key] = image.size, found.io_config
    return found
