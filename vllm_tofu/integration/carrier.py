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

ROWS = "tofu_rows"


def field(data: Tensor, *, keep_on_cpu: bool = False) -> MultiModalFieldElem:
    return MultiModalFieldElem(data=data, field=MultiModalBatchedField(keep_on_cpu=keep_on_cpu))


def carry(rows: Tensor, extra: dict[str, MultiModalFieldElem]) -> MultiModalKwargsItem:
    return MultiModalKwargsItem({ROWS: field(rows), **extra})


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
