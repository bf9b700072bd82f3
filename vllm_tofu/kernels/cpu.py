"""The CPU kernel: a matrix product screens each block of tokens, and a compiled scan decides."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from vllm_tofu.kernels.cpu_rows import (
    Array,
    as_array,
    as_tensor,
    average_groups,
    measure_norms,
    pair_cosines,
    update_nearest,
    write_units,
)
from vllm_tofu.kernels.cpu_scan import Means, scan_block
from vllm_tofu.kernels.steps import Steps

BFLOAT16, FLOAT32 = np.dtype(np.uint16), np.dtype(np.float32)
# Tokens per product. Products are padded to multiples of it: oneDNN generates code for each shape.
BLOCK = 64
# Means per product. oneDNN keeps each shape's scratch memory, so there must be few shapes.
MEANS = 2048
# Exact cosines per estimate above which a float32 screen costs less than the checks that it saves.
CROWDED = 0.02


class Batch:
    """Sequences that are scanned one after another."""

    def __init__(self, sequences: Sequence[Tensor], slacks: Sequence[Tensor | None]) -> None:
        self._tokens = [as_array(tokens.cpu()) for tokens in sequences]
        self._norms = [measure_norms(tokens) for tokens in self._tokens]
        self._slacks = [
            None if slack is None else as_array(slack.cpu().double()) for slack in slacks
        ]
        self.finite = all(np.isfinite(norms).all() for norms in self._norms)

    def scan(self, taus: dict[int, float]) -> Steps[dict[int, Tensor]]:
        """The assignments of the sequences that `taus` names by their place in the batch."""
        assignments = {}
        for place, tau in taus.items():
            tokens, slack = self._tokens[place], self._slacks[place]
            thresholds = np.full(len(tokens), tau) if slack is None else 1 - (1 - tau) * slack
            assignment = yield from _scan(tokens, self._norms[place], thresholds)
            assignments[place] = torch.from_numpy(assignment)
        return assignments

    def nearest_cosines(self, place: int, rows: list[int]) -> Tensor:
        """Each sampled row's cosine with the earlier row that the screen finds closest."""
        tokens, norms, sample = self._tokens[place], self._norms[place], np.array(rows)
        queries = np.zeros((_padded(len(sample)), tokens.shape[1]), screen_dtype())
        write_units(tokens[sample], norms[sample], queries)
        units = np.zeros((min(_padded(len(tokens)), 256), tokens.shape[1]), screen_dtype())
        estimates, nearest = np.full(len(sample), -np.inf), np.full(len(sample), -1)
        for start in range(0, len(tokens), len(units)):
            block = slice(start, start + len(units))
            write_units(tokens[block], norms[block], units)
            update_nearest(_multiply(units, queries), sample, start, estimates, nearest)
        return torch.from_numpy(pair_cosines(tokens, norms, sample, nearest))


def average(tokens: Tensor, order: Tensor, sizes: Tensor, mass: Tensor) -> Tensor:
    """The weighted means of the runs of rows that `order` and `sizes` describe."""
    rows = as_array(tokens.cpu())
    means = np.empty((len(sizes), rows.shape[1]), rows.dtype)
    average_groups(rows, order.cpu().numpy(), sizes.cpu().numpy(), as_array(mass.cpu()), means)
    return as_tensor(means).to(tokens.device, tokens.dtype)


@cache
def screen_dtype() -> np.dtype:
    """bfloat16 where the CPU multiplies it natively; emulated, it is slower than float32."""
    native = _has_onednn() and torch.cpu._is_avx512_bf16_supported()
    # The second check also sees a limit set through ONEDNN_MAX_CPU_ISA.
    return BFLOAT16 if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else FLOAT32


def screen_error(dtype: np.dtype, width: int) -> float:
    """The most by which a product of two rounded unit vectors can miss their cosine."""
    accumulation = (width + 8) * 2.0**-23
    # torch.set_float32_matmul_precision lets oneDNN round float32 operands as well.
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    if dtype == FLOAT32 and precision in ("none", "ieee"):
        return accumulation
    # Each operand is rounded, and so is the result.
    return (1 + 2.0**-8) ** 3 - 1 + accumulation


def _scan(tokens: Array, norms: Array, thresholds: Array) -> Steps[Array]:
    length, width = tokens.shape
    # Sized for the worst case: pages that no mean reaches are never touched.
    rows = np.empty((length, width), np.promote_types(tokens.dtype, FLOAT32))
    means = Means(rows, np.empty(length), np.empty(length))
    units = np.empty((length + 2 * BLOCK, width), screen_dtype())
    assignment = np.empty(length, np.int64)
    kept, error = 0, screen_error(units.dtype, width)
    for start in range(0, length, BLOCK):
        block = slice(start, start + BLOCK)
        # With the block placed after the means, one product compares it with them and itself.
        end = _padded(kept + BLOCK)
        units[kept + len(norms[block]) : end] = 0
        write_units(tokens[block], norms[block], units[kept:])
        products = _multiply(units[:end], units[kept : kept + BLOCK])
        inputs = tokens[block], norms[block], thresholds[block]
        kept, checks = scan_block(*inputs, products, error, means, units, kept, assignment[block])
        if units.dtype == BFLOAT16 and checks > 2 * BLOCK + CROWDED * products.size:
            units, error = np.empty(units.shape, FLOAT32), screen_error(FLOAT32, width)
            write_units(rows[:kept], means.norms, units)
        yield
    return assignment


def _multiply(left: Array, right: Array) -> Array:
    """left · rightᵀ, on torch's threads. oneDNN repacks `right`, so it should be the smaller."""
    if len(left) > MEANS:
        starts = range(0, len(left), MEANS)
        return np.concatenate([_multiply(left[at : at + MEANS], right) for at in starts])
    many, few = as_tensor(left), as_tensor(right)
    if _has_onednn():
        # torch.mm gives float32 to MKL, which runs at under half this speed on AMD processors.
        return as_array(torch.ops.mkldnn._linear_pointwise(many, few, None, "none", [], ""))
    with torch.autocast("cpu", enabled=False):
        return as_array(many @ few.T)


def _padded(count: int) -> int:
    return -(-count // BLOCK) * BLOCK


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
