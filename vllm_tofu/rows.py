"""An image's rows as they pass through the pipeline: `Encoded`, then `Reduced`.

Shapes: stock vLLM has M rows of N columns for the image. E of them were encoded, V of those are
visual, and K stay. Rows are on the worker's device, and all else is on the host.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vllm_tofu.devices import send, take

DROPPED, SKIPPED = -1, -2
"""In place of a group: a row that is layout or was dropped, and one that was not encoded."""


@dataclass
class Encoded:
    """What the projector gave for one image or clip."""

    rows: Tensor
    """[E, N]."""
    layout: Tensor | None = None
    """[E] bool: the newline and separator rows, which are never merged."""
    compared_columns: int | None = None
    """How many leading columns decide similarity. All are averaged."""
    chosen: Tensor | None = None
    """[M] bool: the places that the rows came from. `None` is all."""
    is_finite: bool = True
    hints: object = None
    """What a method asked of the encoder, beyond the rows."""
    unskipped: "Encoded | None" = None
    """All M rows, for a baseline, which takes only its count from these."""
    work: Tensor | None = None
    """[M]: the share of each row's patches that the encoder ran, if it was thinned."""

    @property
    def tokens(self) -> int:
        """M."""
        return len(self.rows if self.chosen is None else self.chosen)

    @cached_property
    def visual_index(self) -> Tensor:
        """[V] indices into `rows`."""
        index = torch.arange(len(self.rows))
        return index if self.layout is None else index[~self.layout]

    @property
    def visual(self) -> Tensor:
        """[V, N]."""
        return self.rows if self.layout is None else take(self.rows, self.visual_index)

    @property
    def visual_count(self) -> int:
        return len(self.visual_index)

    @property
    def layout_count(self) -> int:
        return len(self.rows) - self.visual_count

    def reduced(self, places: Tensor, rows: Tensor, groups: Tensor, tau: float | None) -> "Reduced":
        """Put `rows` at the ascending `places` among the visual rows, and the layout between.

        `groups` is [V].
        """
        if self.layout is not None:
            visual_places = self.visual_index[places]
            places = self.layout.index_fill(0, visual_places, True).nonzero().squeeze(1)
            among = send(torch.searchsorted(places, visual_places), rows.device)
            rows = take(self.rows, places).index_copy_(0, among, rows)
            groups = _spread(groups, self.visual_index, len(self.rows), DROPPED)
        if self.chosen is not None:
            origins = self.chosen.nonzero().squeeze(1)
            places, groups = origins[places], _spread(groups, origins, self.tokens, SKIPPED)
        return Reduced(rows, places, groups, tau, self.work)


@dataclass
class Reduced:
    """What stays of one image."""

    rows: Tensor
    """[K, N]."""
    kept: Tensor
    """[K], ascending: the place among stock's rows that each takes."""
    groups: Tensor
    """[M]: each of stock's rows' group in the series, or `DROPPED` or `SKIPPED`."""
    tau: float | None
    work: Tensor | None = None
    """As in `Encoded`."""
    voucher: Tensor | None = None
    held_bytes: int = 0
    """In a front end, `rows` may have no columns. The core then holds them under this voucher."""

    @property
    def tokens_encoded(self) -> int:
        return int((self.groups != SKIPPED).sum())

    @property
    def encoder_work(self) -> float:
        """The share of stock's patches that passed through the encoder's layers."""
        encoded = (self.groups != SKIPPED).float()
        return float((encoded if self.work is None else encoded * self.work).mean())

    @property
    def nbytes(self) -> int:
        parts = self.rows, self.kept, self.groups, self.work
        return self.held_bytes + sum(part.nbytes for part in parts if part is not None)


def _spread(values: Tensor, places: Tensor, length: int, filler: int) -> Tensor:
    return values.new_full((length,), filler).index_copy_(0, places, values)
