"""The fused images that were used last, up to a size in bytes."""

from cachetools import LRUCache

from vllm_tofu.rows import Reduced

# The Python objects around an image's tensors, so that tiny images cannot outgrow the bound.
_OVERHEAD_PER_IMAGE = 2048


def _size(images: list[Reduced]) -> int:
    return sum(image.nbytes + _OVERHEAD_PER_IMAGE for image in images)


class FusedCache:
    def __init__(self, capacity: int) -> None:
        self._series: LRUCache[str, list[Reduced]] = LRUCache(capacity, getsizeof=_size)
        self.epoch = 0

    @property
    def nbytes(self) -> float:
        return self._series.currsize

    def get(self, key: str) -> list[Reduced] | None:
        return self._series.get(key)

    def put(self, key: str, images: list[Reduced], epoch: int) -> None:
        self.advance(epoch)
        if epoch == self.epoch and _size(images) <= self._series.maxsize:
            self._series[key] = images

    def advance(self, epoch: int) -> None:
        """Forget everything if the engine has reset its caches since it was stored."""
        if epoch > self.epoch:
            self.epoch = epoch
            self._series.clear()
