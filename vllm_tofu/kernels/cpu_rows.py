"""Compiled loops over single rows, in float64 whatever the rows are stored in.

numba has no bfloat16, so such rows travel as their uint16 bit patterns. No loop here or in the
scan starts a thread: the only parallel work is torch's matrix product, on the pool that vLLM sized.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba
import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch import Tensor

Array = np.ndarray


_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


def compiled(function: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
    """Compile with numba, letting sums be reordered so that they vectorise."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # A read-only container has nowhere to keep the cache.
        return numba.njit(**options)(function)


def as_array(rows: Tensor) -> Array:
    """The rows as the loops take them, sharing memory where the dtype and layout allow."""
    rows = (rows.float() if rows.dtype == torch.float16 else rows).contiguous()
    return (rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows).numpy(force=True)


def as_tensor(rows: Array) -> Tensor:
    """A view of what the loops wrote."""
    tensor = torch.from_numpy(rows)
    return tensor.view(torch.bfloat16) if rows.dtype == np.uint16 else tensor


def read(row: Array, column: int) -> float:
    """One element's value. Exists only in compiled code."""
    raise NotImplementedError


def write(row: Array, column: int, value: float) -> None:
    """Round a value to the nearest that the row can hold. Exists only in compiled code."""
    raise NotImplementedError


@overload(read, strict=False)
def _read(row: types.Array, column: types.Integer) -> Callable[[Array, int], object]:
    if row.dtype == types.uint16:
        return lambda row, column: np.uint32(np.uint32(row[column]) << 16).view(np.float32)
    return lambda row, column: row[column]


@overload(write, strict=False)
def _write(row: types.Array, column: types.Integer, value: types.Float) -> Callable[..., None]:
    def as_bfloat16(row: Array, column: int, value: float) -> None:
        bits = np.float32(value).view(np.uint32)
        row[column] = np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16

    def as_is(row: Array, column: int, value: float) -> None:
        row[column] = value

    return as_bfloat16 if row.dtype == types.uint16 else as_is


@compiled
def dot(left: Array, right: Array) -> float:
    total = 0.0
    for column in range(len(left)):
        total += np.float64(read(left, column)) * np.float64(read(right, column))
    return total


@compiled
def cosine(left: Array, left_norm: float, right: Array, right_norm: float) -> float:
    """At most 1, and 0 if either row is zero."""
    scale = left_norm * right_norm
    return min(dot(left, right) / scale, 1.0) if scale > 0 else 0.0


@compiled
def measure_norms(rows: Array) -> Array:
    """Each row's length: NaN or infinite if one of its elements is."""
    norms = np.empty(len(rows))
    for index in range(len(rows)):
        norms[index] = np.sqrt(dot(rows[index], rows[index]))
    return norms


@compiled
def write_unit(row: Array, norm: float, unit: Array) -> None:
    """Scale a row to length one; a zero row stays zero."""
    scale = 1 / norm if norm > 0 else 0.0
    for column in range(len(row)):
        write(unit, column, read(row, column) * scale)


@compiled
def write_units(rows: Array, norms: Array, units: Array) -> None:
    for index in range(len(rows)):
        write_unit(rows[index], norms[index], units[index])


@compiled
def update_nearest(products: Array, rows: Array, start: int, best: Array, nearest: Array) -> None:
    """Track each row's closest earlier row, given its products with the rows from `start` on."""
    for j in range(len(products)):
        product = products[j]
        for i in range(len(rows)):
            if start + j < rows[i] and read(product, i) > best[i]:
                best[i], nearest[i] = read(product, i), start + j


@compiled
def pair_cosines(rows: Array, norms: Array, left: Array, right: Array) -> Array:
    """The cosine of each pair of rows; -1 where `right` is -1, which stands for no row."""
    cosines = np.full(len(left), -1.0)
    for pair, (i, j) in enumerate(zip(left, right)):  # noqa: B905 (numba has no strict)
        if j >= 0:
            cosines[pair] = cosine(rows[i], norms[i], rows[j], norms[j])
    return cosines


@compiled
def average_groups(rows: Array, order: Array, sizes: Array, mass: Array, means: Array) -> None:
    """Write the weighted mean of each run of `order`; a run with no mass gets its plain mean."""
    total = np.empty(rows.shape[1])
    start = 0
    for group in range(len(sizes)):
        members = order[start : start + sizes[group]]
        start += len(members)
        mean = means[group]
        if len(members) == 1:
            row = rows[members[0]]
            for column in range(len(row)):
                mean[column] = row[column]
            continue
        group_mass = 0.0
        for member in members:
            group_mass += mass[member]
        total[:] = 0
        for member in members:
            row = rows[member]
            share = mass[member] / group_mass if group_mass > 0 else 1 / len(members)
            for column in range(len(row)):
                total[column] += share * read(row, column)
        for column in range(len(mean)):
            write(mean, column, total[column])
