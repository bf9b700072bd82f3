"""The Triton programs. `gpu.py` explains how they fit together and owns the buffers.

Sequences lie one after another in every buffer, each padded with zero rows to a multiple of TILE.
`spans[s]` holds the first row and the length of the scan's sequence s. Lengths and positions are
never specialised on, so a new length compiles nothing.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(64)
# Of a product in float32. A whole tile would spill registers.
DEPTH = tl.constexpr(32)
# The interpreter keeps bfloat16 as integers, and would multiply those.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rescale_rows(
    rows: tl.tensor, scales: tl.tensor, squares: tl.tensor, width: int, ROWS: tl.constexpr
) -> None:
    """Scale each row in place by a power of two: that is exact, and its square cannot overflow."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cells = rows + row[:, None] * width + tl.arange(0, TILE)[None, :]
    peaks = tl.zeros((ROWS, TILE), tl.float32)
    for column in range(0, width, TILE):
        peaks = tl.maximum(peaks, tl.abs(tl.load(cells + column).to(tl.float32)))
    exponent = tl.max(peaks, 1).to(tl.int32, bitcast=True) >> 23
    scale = ((254 - tl.minimum(tl.maximum(exponent, 1), 253)) << 23).to(tl.float32, bitcast=True)
    tl.debug_barrier()
    sums = tl.zeros((ROWS, TILE), tl.float32)
    for column in range(0, width, TILE):
        values = tl.load(cells + column).to(tl.float32) * scale[:, None]
        tl.store(cells + column, values.to(rows.dtype.element_ty))
        sums += values * values
    tl.store(scales + row, scale)
    tl.store(squares + row, tl.sum(sums, 1))


@triton.jit
def token_cosines(
    rows: tl.tensor,
    inverse_norms: tl.tensor,
    spans: tl.tensor,
    gram: tl.tensor,
    width: int,
    PANEL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """gram[m, r] = the cosine of token m with token r of its own panel, from m on."""
    first, length = _span(spans, tl.program_id(2))
    earlier, later = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    start = earlier // PANEL * PANEL
    if (start + later < length) & (earlier <= start + later):
        lane = tl.arange(0, TILE)
        left, right = first + earlier + lane, first + start + later + lane
        left_cells = rows + left[:, None] * width + lane[None, :]
        right_cells = rows + right[None, :] * width + lane[:, None]
        dots = tl.zeros((TILE, TILE), tl.float32)
        for column in range(0, width, TILE):
            a, b = tl.load(left_cells + column), tl.load(right_cells + column)
            if INTERPRETED:
                a, b = a.to(tl.float32), b.to(tl.float32)
            dots = tl.dot(a, b, dots, input_precision=PRECISION)
        dots *= tl.load(inverse_norms + left)[:, None] * tl.load(inverse_norms + right)[None, :]
        tl.store(gram + left[:, None] * PANEL + later + lane[None, :], dots)


@triton.jit(do_not_specialize=["start"])
def add_to_sums(
    rows: tl.tensor,
    lengthenings: tl.tensor,
    assignment: tl.tensor,
    spans: tl.tensor,
    sums: tl.tensor,
    width: int,
    start: int,
    PANEL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Adds the tokens of the panel before `start` to their means' sums.

    A product with a one-hot matrix adds up a mean's new members, and the first of them writes the
    result. Unlike atomics, that is repeatable.
    """
    first, length = _span(spans, tl.program_id(2))
    if start < length:
        panel, column = first + start - PANEL, tl.program_id(0) * TILE + tl.arange(0, TILE)
        token = panel + tl.program_id(1) * TILE + tl.arange(0, TILE)
        mean = tl.load(assignment + token)
        added, earlier = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE,), tl.int32)
        for offset in range(0, PANEL, DEPTH):
            member = panel + offset + tl.arange(0, DEPTH)
            belongs = mean[:, None] == tl.load(assignment + member)[None, :]
            earlier += tl.sum((belongs & (member[None, :] < token[:, None])).to(tl.int32), 1)
            parts = tl.where(belongs, tl.load(lengthenings + member)[None, :], 0.0)
            values = tl.load(rows + member[:, None] * width + column[None, :]).to(tl.float32)
            added = tl.dot(parts, values, added, input_precision=PRECISION)
        cells = sums + (first + mean)[:, None] * width + column[None, :]
        writes = (earlier == 0)[:, None]
        tl.store(cells, tl.load(cells, mask=writes, other=0.0) + added, mask=writes)


@triton.jit(do_not_specialize=["start"])
def mean_cosines(
    rows: tl.tensor,
    inverse_norms: tl.tensor,
    sums: tl.tensor,
    sum_norms: tl.tensor,
    kept_counts: tl.tensor,
    spans: tl.tensor,
    table: tl.tensor,
    width: int,
    start: int,
    PANEL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """table[r, j] = the cosine of the panel's token r with mean j."""
    first, length = _span(spans, tl.program_id(2))
    kept = tl.load(kept_counts + tl.program_id(2))
    lowest, later = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    if (start + later < length) & (lowest < kept):
        lane, depth = tl.arange(0, TILE), tl.arange(0, DEPTH)
        mean, token = lowest + lane, later + lane
        token_cells = rows + (first + start + token)[:, None] * width + depth[None, :]
        sum_cells = sums + (first + mean)[None, :] * width + depth[:, None]
        dots = tl.zeros((TILE, TILE), tl.float32)
        for column in range(0, width, DEPTH):
            values = tl.load(token_cells + column).to(tl.float32)
            dots = tl.dot(values, tl.load(sum_cells + column), dots, input_precision=PRECISION)
        sum_norm = tl.load(sum_norms + first + mean, mask=mean < kept, other=0.0)
        dots *= tl.load(inverse_norms + first + start + token)[:, None]
        cells = table + first * PANEL + token[:, None] * _padded(length) + mean[None, :]
        tl.store(cells, _ratio(dots, sum_norm[None, :]))


@triton.jit(do_not_specialize=["start"])
def scan_panel(
    gram: tl.tensor,
    table: tl.tensor,
    norms: tl.tensor,
    slacks: tl.tensor,
    gaps: tl.tensor,
    spans: tl.tensor,
    sum_norms: tl.tensor,
    kept_counts: tl.tensor,
    assignment: tl.tensor,
    start: int,
    PANEL: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Algorithm 1 for one panel of one sequence. `gaps` holds each sequence's 1 − τ."""
    sequence = tl.program_id(0)
    first, length = _span(spans, sequence)
    gap, kept = tl.load(gaps + sequence), tl.load(kept_counts + sequence)
    size, stride = tl.minimum(length - start, PANEL), _padded(length)
    panel = tl.arange(0, PANEL)
    table += first * PANEL
    for i in range(size):
        token = first + start + i
        later = (panel > i) & (panel < size)
        # Loaded first, so that their latency hides behind the search.
        peers = tl.load(gram + token * PANEL + panel, mask=later, other=0.0)
        norm, slack = tl.load(norms + token), tl.load(slacks + token)

        distances, means = _closest_per_lane(table + i * stride, kept, CHUNK)
        closest = tl.min(distances, 0)
        distance = closest.to(tl.float32, bitcast=True)
        if distance < gap * slack:
            j = tl.min(tl.where(distances == closest, means, kept), 0)
            old_cosines = tl.load(table + panel * stride + j, mask=later, other=0.0)
            old, new, norm = _join(tl.load(sum_norms + first + j), norm, 1 - distance)
            peers = old * old_cosines + new * peers
            # Every warp must have read the old values before any overwrites them.
            tl.debug_barrier()
        else:
            j = kept
            kept += 1
        tl.store(table + panel * stride + j, peers, mask=later)
        tl.store(sum_norms + first + j, norm)
        tl.store(assignment + token, j)
        tl.debug_barrier()
    tl.store(kept_counts + sequence, kept)


# Rows and masses may be slices, and a slice at another alignment must not compile again.
@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["rows", "mass"])
def average_groups(
    rows: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    sizes: tl.tensor,
    mass: tl.tensor,
    means: tl.tensor,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The weighted mean of one run of `order`; a run with no mass gets its plain mean."""
    group = tl.program_id(0).to(tl.int64)
    end, size = tl.load(ends + group), tl.load(sizes + group)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    lane, inside = tl.arange(0, ROWS), column < width
    masses = tl.zeros((ROWS,), tl.float32)
    for place in range(end - size, end, ROWS):
        present = place + lane < end
        member = tl.load(order + place + lane, mask=present, other=0)
        masses += tl.load(mass + member, mask=present, other=0.0)
    group_mass = tl.sum(masses, 0)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for place in range(end - size, end, ROWS):
        present = place + lane < end
        member = tl.load(order + place + lane, mask=present, other=0)
        shares = _ratio(tl.load(mass + member, mask=present, other=0.0), group_mass)
        shares = tl.where(group_mass > 0, shares, 1.0 / size.to(tl.float32))
        cells = rows + member[:, None] * width + column[None, :]
        values = tl.load(cells, mask=present[:, None] & inside[None, :], other=0.0)
        sums += shares[:, None] * values.to(tl.float32)
    # A sum would turn a lone row's -0.0 into 0.0.
    lone = tl.load(rows + tl.load(order + end - 1) * width + column, mask=inside).to(tl.float32)
    tl.store(means + group * width + column, tl.where(size == 1, lone, tl.sum(sums, 0)), inside)


@triton.jit
def _closest_per_lane(
    cosines: tl.tensor, kept: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's least 1 − cosine, and the first mean that has it.

    The distances are returned as bits: they order alike, and a warp reduces integers in one step.
    """
    lane = tl.arange(0, CHUNK)
    least, means = tl.full((CHUNK,), float("inf"), tl.float32), lane
    for lowest in range(0, kept, CHUNK):
        seen = tl.load(cosines + lowest + lane, mask=lowest + lane < kept, other=-float("inf"))
        distance = 1 - tl.minimum(seen, 1.0)
        means = tl.where(distance < least, lowest + lane, means)
        least = tl.minimum(least, distance)
    return least.to(tl.int32, bitcast=True), means


@triton.jit
def _join(
    sum_norm: tl.tensor, norm: tl.tensor, cosine: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a token to a sum: the new direction's parts of the old and of the token's, and its norm.

    Working relative to the longer of the two avoids overflow, and drift over a long chain.
    """
    longer = tl.maximum(sum_norm, norm)
    shorter = _ratio(tl.minimum(sum_norm, norm), longer)
    growth = tl.sqrt_rn(tl.maximum(1 + shorter * (shorter + 2 * cosine), 0.0))
    old, new = tl.where(sum_norm < norm, shorter, 1.0), tl.where(sum_norm < norm, 1.0, shorter)
    return _ratio(old, growth), _ratio(new, growth), longer * growth


@triton.jit
def _span(spans: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(spans + 2 * sequence), tl.load(spans + 2 * sequence + 1).to(tl.int32)


@triton.jit
def _padded(length: tl.tensor) -> tl.tensor:
    return (length + TILE - 1) // TILE * TILE


@triton.jit
def _ratio(part: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """part / whole, or 0 where whole is 0."""
    return part / tl.where(whole > 0, whole, float("inf"))
