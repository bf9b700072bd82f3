"""The sequential part of the CPU kernel: one block of tokens against the running means.

A low-precision product has estimated every cosine to within a known error. The estimates only rule
means out. Each merge is decided by a float64 cosine with the running mean itself, so the
assignment does not depend on the product's precision or on the size of the blocks.
"""

from typing import NamedTuple

import numpy as np

from vllm_tofu.kernels.cpu_rows import Array, compiled, cosine, read, write_unit

# Covers the float32 roundings of one update to the table of estimates.
UPDATE_ERROR = 2.0**-21


class Means(NamedTuple):
    """The running means, with room for as many as there are tokens."""

    rows: Array
    norms: Array
    weights: Array


@compiled
def scan_block(
    tokens: Array,
    norms: Array,
    thresholds: Array,
    products: Array,
    error: float,
    means: Means,
    units: Array,
    kept: int,
    assignment: Array,
) -> tuple[int, int]:
    """Assign a block's tokens; return the new count of means and the exact cosines it took.

    `products[:, i]` estimates token i's cosine with the `kept` means and then with the block's
    tokens. `units` holds the means at length one, and is brought up to date for the next block.
    """
    size, before = len(tokens), kept
    # An odd number of cache lines per row keeps a column's entries from evicting each other.
    table = np.empty((size, ((before + size) // 16 + 1 | 1) * 16), np.float32)
    for j in range(before):
        product = products[j]
        for i in range(size):
            table[i, j] = read(product, i)
    errors = np.full(before + size, error, np.float32)
    changed = np.zeros(before + size, np.bool_)
    checks = 0
    for i in range(size):
        token, norm, peers = tokens[i], norms[i], products[before + i]
        j, checked = _closest(token, norm, thresholds[i], table[i, :kept], errors, means)
        checks += checked
        if j < 0:
            j, kept = kept, kept + 1
            _start(means, j, token, norm)
            for later in range(i + 1, size):
                table[later, j] = read(peers, later)
        else:
            old, new = _join(means, j, token, norm)
            for later in range(i + 1, size):
                table[later, j] = old * table[later, j] + new * read(peers, later)
            errors[j] = old * (errors[j] + UPDATE_ERROR) + new * (error + UPDATE_ERROR)
            if not errors[j] < 2:  # The members cancelled out: the estimates say nothing.
                table[:, j], errors[j] = 0, 2
        assignment[i], changed[j] = j, True
    for j in range(kept):
        if changed[j]:
            write_unit(means.rows[j], means.norms[j], units[j])
    return kept, checks


@compiled
def _closest(
    token: Array, norm: float, threshold: float, estimates: Array, errors: Array, means: Means
) -> tuple[int, int]:
    """The mean that a token joins (-1 for none), and how many exact cosines that took."""
    if len(estimates) == 0 or threshold >= 1:
        return -1, 0
    # With the index in the low bits, an integer maximum is an argmax that vectorises.
    top = np.int64(0)
    for j in range(len(estimates)):
        ceiling = np.float32(estimates[j] + errors[j] + np.float32(4))
        top = max(top, np.int64(ceiling.view(np.int32)) << 32 | j)
    first = int(top & 0xFFFFFFFF)
    if estimates[first] + errors[first] + 2 * UPDATE_ERROR <= threshold:
        return -1, 0

    best, checks = first, 1
    exact = cosine(token, norm, means.rows[first], means.norms[first])
    floor = np.float32(max(exact, threshold) - UPDATE_ERROR)
    contenders = 0
    for j in range(len(estimates)):
        contenders += (estimates[j] + errors[j] >= floor) & (j != first)
    for j in range(len(estimates) if contenders else 0):
        if estimates[j] + errors[j] >= floor and j != first:
            rival = cosine(token, norm, means.rows[j], means.norms[j])
            checks += 1
            if rival > exact or (rival == exact and j < best):
                best, exact = j, rival
    return (best if exact > threshold else -1), checks


@compiled
def _start(means: Means, j: int, token: Array, norm: float) -> None:
    mean = means.rows[j]
    for column in range(len(mean)):
        mean[column] = read(token, column)
    means.norms[j], means.weights[j] = norm, 1


@compiled
def _join(means: Means, j: int, token: Array, norm: float) -> tuple[float, float]:
    """Merge a token into mean j; return the new direction's parts of the old and of the token's."""
    mean = means.rows[j]
    means.weights[j] += 1
    share = 1 / means.weights[j]
    square = 0.0
    for column in range(len(mean)):
        mean[column] = (1 - share) * mean[column] + share * read(token, column)
        square += np.float64(mean[column]) * np.float64(mean[column])
    old_norm, means.norms[j] = means.norms[j], np.sqrt(square)
    return (1 - share) * old_norm / means.norms[j], share * norm / means.norms[j]
