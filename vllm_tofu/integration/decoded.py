"""Puts off decoding a picture that has been decoded before: the caches may need only its bytes."""

import hashlib
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache
from PIL import Image
from vllm.multimodal.media.base import MediaWithBytes

from vllm_tofu.integration.state import ATTRIBUTE

if TYPE_CHECKING:
    from vllm.config import MultiModalConfig
    from vllm.multimodal.media.image import ImageMediaIO

LEAST_PICTURE_BYTES = 2**16
"""What the smallest picture counts for, so that their number is bounded too."""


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


class _Known(NamedTuple):
    size: tuple[int, int]
    io_config: object

    def nbytes(self) -> int:
        return max(3 * self.size[0] * self.size[1], LEAST_PICTURE_BYTES)


class DecodedFiles:
    """About as many as vLLM's processor cache holds: late decoding shares a single thread."""

    def __init__(self, config: "MultiModalConfig") -> None:
        room = int(config.mm_processor_cache_gb * 2**30)
        self._known: LRUCache[tuple[bytes, ...], _Known] = LRUCache(room, _Known.nbytes)
        self._lock = Lock()

    def load(
        self,
        salt: str | None,
        decode: Callable[..., MediaWithBytes],
        reader: "ImageMediaIO",
        data: bytes,
    ) -> MediaWithBytes:
        """vLLM's limits on decoding apply when the pixels are needed after all."""
        settings = {k: v for k, v in vars(reader).items() if k not in ("decoded_budget", ATTRIBUTE)}
        key = tuple(hashlib.sha256(b).digest() for b in (data, repr((salt, settings)).encode()))
        with self._lock:
            known = self._known.get(key)
        if known:
            image = Undecoded.of(known.size, partial(decode, reader, data))
            return MediaWithBytes(image, data, known.io_config)
        found = decode(reader, data)
        image = found.media
        if isinstance(image, Image.Image) and image.mode == "RGB":
            known = _Known(image.size, found.io_config)
            if not image.has_transparency_data and known.nbytes() <= self._known.maxsize:
                with self._lock:
                    self._known[key] = known
        return found
