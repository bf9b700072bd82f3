"""The Triton kernel: every sequence of a batch in each launch, with no wait for the host.

Tokens are taken a panel at a time, in three launches. The last panel is added to the running sums
of its means. Tensor cores give the new panel's cosines with those sums. One program per sequence
then walks the panel and touches scalars only: the cosines within a panel, which are the same at
every τ, tell it how each join moves a mean. So the work for M tokens and K means grows as M × K.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import triton
from torch import Tensor

from vllm_tofu.devices import fetch, send, wait_for
from vllm_tofu.kernels import gpu_kernels
from vllm_tofu.kernels.steps import Steps

TILE = gpu_kernels.TILE.value
# Plain TF32 keeps ten bits of a float32. Three passes recover the rest; ROCm has no such mode.
PRECISION = "ieee" if torch.version.hip else "tf32x3"
# A pause makes the host wait for the device, so a scan has none before this many tokens.
UNINTERRUPTED = 8192
# Rows that are widened to float32 at a time.
WIDENED = 4096


@dataclass(frozen=True)
class Tuning:
    """The scan's shape; `python -m benchmarks.kernel.gpu` times the alternatives."""

    panel: int = 256
    """Tokens per launch: a power of two, at least TILE."""
    chunk: int = 512
    """Means that a token compares at once, when it must search them all."""
    warps: int = 1
    """That walk a panel."""
    tokens: int = 64
    columns: int = 64
    """Of one product of tokens and means. Both are at most TILE."""
    stages: int = 3
    """Such products whose operands are loaded ahead."""


TUNING = Tuning()


class Batch:
    """Sequences of one dtype and width that are scanned together."""

    def __init__(self, sequences: Sequence[Tensor], slacks: Sequence[Tensor | None]) -> None:
        self._lengths = [len(tokens) for tokens in sequences]
        *self._firsts, total = accumulate(map(_padded, self._lengths), initial=0)
        self._spans = [slice(f, f + n) for f, n in zip(self._firsts, self._lengths, strict=True)]
        width = sequences[0].shape[1]
        self._rows = sequences[0].new_zeros((total, _padded(width)))
        self._slacks = self._empty(total).fill_(1)
        for span, tokens, slack in zip(self._spans, sequences, slacks, strict=True):
            self._rows[span, :width] = tokens
            if slack is not None:
                self._slacks[span] = slack.detach()

        self._true_norms = self._rows.new_empty(total, dtype=torch.float64)
        self._inverse_norms, self._norms = self._empty(total), self._empty(total)
        self._gram, panel = self._empty(total * TUNING.panel), TUNING.panel
        spans = self._spans_of(range(len(sequences)))
        tiles = (_padded(max(self._lengths)) // TILE, panel // TILE, len(sequences))
        with torch.cuda.device_of(self._rows):
            gpu_kernels.rescale_rows[(total // 8,)](
                self._rows, self._inverse_norms, self._true_norms, _padded(width), ROWS=8
            )
            gpu_kernels.relate_norms[(len(sequences),)](self._true_norms, spans, self._norms, 1024)
            gpu_kernels.token_cosines[tiles](
                self._rows, self._inverse_norms, spans, self._gram, _padded(width), panel, PRECISION
            )

    @property
    def finite(self) -> bool:
        return math.isfinite(self._true_norms.sum())

    def scan(self, taus: dict[int, float]) -> Steps[dict[int, Tensor]]:
        """The assignments of the sequences that `taus` names by their place in the batch."""
        device, (total, width), panel = self._rows.device, self._rows.shape, TUNING.panel
        lengths = [self._lengths[place] for place in taus]
        spans = self._spans_of(taus)
        gaps = send(torch.tensor([1 - tau for tau in taus.values()], dtype=torch.float32), device)
        table, sum_norms = self._empty(total * panel), self._empty(total)
        leaders = self._empty(total // TILE * 3 * panel)
        sums = self._rows.new_zeros((total, width), dtype=torch.float32)
        lengthenings = self._norms * self._inverse_norms
        assignment = torch.zeros(total, dtype=torch.int32, device=device)
        kept = assignment.new_zeros(len(taus))
        products = {"PANEL": panel, "PRECISION": PRECISION}
        for start in range(0, max(lengths), panel):
            if start >= UNINTERRUPTED:
                wait_for(device)  # The caller goes by the clock.
                yield
            with torch.cuda.device_of(self._rows):
                tiles = (panel // TILE, len(taus))
                if start:
                    gpu_kernels.add_to_sums[(width // TILE, *tiles)](
                        self._rows, lengthenings, assignment, spans, sums, width, start, **products
                    )
                    gpu_kernels.mean_cosines[(start // TILE, panel // TUNING.tokens, len(taus))](
                        *(self._rows, self._inverse_norms, sums, sum_norms, kept, spans, table),
                        *(leaders, width, start),
                        TOKENS=TUNING.tokens,
                        COLUMNS=TUNING.columns,
                        num_stages=TUNING.stages,
                        **products,
                    )
                gpu_kernels.scan_panel[(len(taus),)](
                    *(self._gram, table, leaders, self._norms, self._slacks, gaps, spans),
                    *(sum_norms, kept, assignment, start),
                    PANEL=panel,
                    CHUNK=TUNING.chunk,
                    num_warps=TUNING.warps,
                )
        (found,) = fetch([assignment])
        return {place: found[self._spans[place]].long() for place in taus}

    def nearest_cosines(self, place: int, sample: list[int]) -> Tensor:
        """Each sampled row's largest cosine with an earlier row."""
        span, rows = self._spans[place], send(torch.tensor(sample), self._rows.device)
        tokens, inverse_norms = self._rows[span], self._inverse_norms[span]
        queries = tokens[rows] * inverse_norms[rows, None]
        dots = torch.cat([queries @ part.float().T for part in tokens.split(WIDENED)], dim=1)
        later = torch.arange(len(tokens), device=tokens.device) >= rows[:, None]
        return dots.mul_(inverse_norms).masked_fill_(later, -1).amax(1)

    def _spans_of(self, places: Iterable[int]) -> Tensor:
        spans = [(self._firsts[place], self._lengths[place]) for place in places]
        return send(torch.tensor(spans), self._rows.device)

    def _empty(self, size: int) -> Tensor:
        return self._rows.new_empty(size, dtype=torch.float32)


def average(tokens: Tensor, order: Tensor, sizes: Tensor, mass: Tensor) -> Tensor:
    """The weighted means of the runs of rows that `order` and `sizes` describe."""
    tokens, width, columns = tokens.contiguous(), tokens.shape[1], 512
    ends, means = sizes.cumsum(0), tokens.new_empty((len(sizes), width))
    for start in range(0, len(sizes), WIDENED):
        groups = slice(start, start + WIDENED)
        exact = torch.empty_like(means[groups], dtype=torch.float32)
        with torch.cuda.device_of(tokens):
            gpu_kernels.average_groups[(len(exact), triton.cdiv(width, columns))](
                tokens, order, ends[groups], sizes[groups], mass, exact, width, 8, columns
            )
        means[groups] = exact
    return means


def _padded(count: int) -> int:
    return triton.cdiv(count, TILE) * TILE
