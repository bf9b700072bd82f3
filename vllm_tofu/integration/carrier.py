"""How a request carries fused rows to the model: in place of an item's pixels."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
)

from vllm_tofu.models.item import MOSAIC_COLUMNS, RESOLUTION
from vllm_tofu.rows import Reduced

ROWS, VOUCHER = "tofu_rows", "tofu_voucher"


def field(data: Tensor, *, keep_on_cpu: bool = False) -> MultiModalFieldElem:
    return MultiModalFieldElem(data=data, field=MultiModalBatchedField(keep_on_cpu=keep_on_cpu))


def carry(image: Reduced, extra: dict[str, MultiModalFieldElem]) -> MultiModalKwargsItem:
    voucher = {} if image.voucher is None else {VOUCHER: field(image.voucher)}
    return MultiModalKwargsItem({ROWS: field(image.rows), **voucher, **extra})


def redeem(features: Iterable[MultiModalFeatureSpec], rows_of: Callable[[int], Tensor]) -> None:
    for item in (feature.data for feature in features):
        if item is not None and VOUCHER in item:
            item[ROWS] = field(rows_of(int(item.pop(VOUCHER).data)))


def rows_in(features: Iterable[MultiModalFeatureSpec]) -> int:
    """How many fused rows a request carries."""
    return sum(len(f.data[ROWS].data) for f in features if f.data is not None and ROWS in f.data)


def embed_multimodal(
    original: Callable[..., Sequence[Tensor]], **kwargs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Fused rows skip the encoder. vLLM never batches them with pixels, whose keys differ."""
    for note in MOSAIC_COLUMNS, RESOLUTION:
        kwargs.pop(note, None)
    return list(kwargs[ROWS]) if ROWS in kwargs else original(**kwargs)
