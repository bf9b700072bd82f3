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
# A sequence's longest row is given this norm, which leaves float32 room for sums and small rows.
LARGEST_NORM = tl.constexpr(2.0**100)
# What a token does, if it is not known to join a certain mean.
STAYS_ALONE, UNDECIDED = tl.constexpr(-1), tl.constexpr(-2)
FAR = tl.constexpr(float("inf"))
# The interpreter keeps bfloat16 as integers, and would multiply those.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rescale_rows(
    rows: tl.tensor, inverse_norms: tl.tensor, true_norms: tl.tensor, width: int, ROWS: tl.constexpr
) -> None:
    """Scale each row in place by a power of two: that is exact, and its square cannot overflow.

    `inverse_norms` are the scaled rows', and `true_norms` those from before, in float64.
    """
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
    norm = tl.sqrt_rn(tl.sum(sums, 1))
    tl.store(inverse_norms + row, tl.div_rn(1.0, tl.where(norm > 0, norm, FAR)))
    tl.store(true_norms + row, norm.to(tl.float64) / scale.to(tl.float64))


@triton.jit
def relate_norms(
    true_norms: tl.tensor, spans: tl.tensor, norms: tl.tensor, ROWS: tl.constexpr
) -> None:
    """One sequence's norms in float32, where the largest is LARGEST_NORM."""
    first, length = _span(spans, tl.program_id(0))
    lane, largest = tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float64)
    for row in range(0, length, ROWS):
        found = tl.load(true_norms + first + row + lane, mask=row + lane < length, other=0.0)
        largest = tl.maximum(largest, found)
    factor = LARGEST_NORM * _ratio(1.0, tl.max(largest, 0))
    for row in range(0, length, ROWS):
        place, present = first + row + lane, row + lane < _padded(length)
        tl.store(norms + place, tl.load(true_norms + place, mask=present) * factor, mask=present)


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
            values = tl.load(rows + member[:, None] * width + column[None, :])
            added += _product(parts, values, PRECISION)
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
    leaders: tl.tensor,
    width: int,
    start: int,
    PANEL: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """table[j, r] = the cosine of mean j with the panel's token r.

    For each tile of means and each token, `leaders` gets the closest mean, its distance and the
    second closest's.
    """
    first, length = _span(spans, tl.program_id(2))
    kept = tl.load(kept_counts + tl.program_id(2))
    lowest, later = tl.program_id(0) * TILE, tl.program_id(1) * TOKENS
    if (start + later < length) & (lowest < kept):
        depth = tl.arange(0, COLUMNS)
        mean, token = lowest + tl.arange(0, TILE), later + tl.arange(0, TOKENS)
        sum_cells = sums + (first + mean)[:, None] * width + depth[None, :]
        token_cells = rows + (first + start + token)[None, :] * width + depth[:, None]
        dots = tl.zeros((TILE, TOKENS), tl.float32)
        for column in range(0, width, COLUMNS):
            dots += _product(tl.load(sum_cells + column), tl.load(token_cells + column), PRECISION)
        sum_norm = tl.load(sum_norms + first + mean, mask=mean < kept, other=0.0)
        dots *= tl.load(inverse_norms + first + start + token)[None, :]
        cosines = _ratio(dots, sum_norm[:, None])
        tl.store(table + (first + mean)[:, None] * PANEL + token[None, :], cosines)

        distances = tl.where((mean < kept)[:, None], _distance(cosines), FAR)
        least, place = tl.min(distances, 0, return_indices=True)
        second = tl.min(tl.where(mean[:, None] == lowest + place[None, :], FAR, distances), 0)
        cells = _leaders_of(leaders, first + lowest, PANEL) + token
        tl.store(cells, (lowest + place).to(tl.float32))
        tl.store(cells + PANEL, least)
        tl.store(cells + 2 * PANEL, second)


@triton.jit(do_not_specialize=["start"])
def scan_panel(
    gram: tl.tensor,
    table: tl.tensor,
    leaders: tl.tensor,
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
    """Algorithm 1 for one panel of one sequence. `gaps` holds each sequence's 1 − τ.

    Each token follows one mean, its `leader`, at the distance `lead`, and knows that no other is
    closer than `rival`. It searches all means only if the leader has moved beyond that.
    """
    sequence = tl.program_id(0)
    first, length = _span(spans, sequence)
    if start >= length:
        return
    gap, kept = tl.load(gaps + sequence), tl.load(kept_counts + sequence)
    size, panel = tl.minimum(length - start, PANEL), tl.arange(0, PANEL)
    # Whole tiles, so that four values are moved at once.
    present = panel < tl.multiple_of(_padded(size), TILE)
    limits = gap * tl.load(slacks + first + start + panel, mask=present, other=0.0)
    leader, lead = tl.zeros((PANEL,), tl.int32), tl.full((PANEL,), FAR, tl.float32)
    rival = lead
    for lowest in range(0, kept, TILE):
        cells = _leaders_of(leaders, first + lowest, PANEL) + panel
        mean = tl.load(cells, mask=present, other=0.0).to(tl.int32)
        least = tl.load(cells + PANEL, mask=present, other=FAR)
        rival = tl.minimum(rival, tl.load(cells + 2 * PANEL, mask=present, other=FAR))
        leader, lead, rival = _follow(leader, lead, rival, mean, least)

    table, sum_norms = table + first * PANEL, sum_norms + first
    gram, norms = gram + (first + start) * PANEL + panel, norms + first + start
    next_cosines, next_norm = tl.load(gram), tl.load(norms)
    for i in range(size):
        cosines, norm, ahead = next_cosines, next_norm, tl.minimum(i + 1, size - 1)
        # Loaded a step early, which hides their latency.
        next_cosines, next_norm = tl.load(gram + ahead * PANEL), tl.load(norms + ahead)
        choices = tl.where(lead < rival, leader, UNDECIDED)
        choices = tl.where(tl.minimum(lead, rival) < limits, choices, STAYS_ALONE)
        j = tl.sum(tl.where(panel == i, choices, 0), 0)
        if j == UNDECIDED:
            limit = gap * tl.load(slacks + first + start + i)
            j = _closest_within(table + i, kept, limit, PANEL, CHUNK)
        if j == STAYS_ALONE:
            j = kept
            kept += 1
        else:
            old_cosines = tl.load(table + j * PANEL + panel)
            cosine = tl.minimum(tl.load(table + j * PANEL + i), 1.0)
            old, new, norm = _join(tl.load(sum_norms + j), norm, cosine)
            cosines = old * old_cosines + new * cosines
        # Every thread must have read the old values before any overwrites them.
        tl.debug_barrier()
        tl.store(table + j * PANEL + panel, cosines)
        tl.store(sum_norms + j, norm)
        tl.store(assignment + first + start + i, j)
        leader, lead, rival = _follow(leader, lead, rival, j, _distance(cosines))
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
def _product(exact: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """exact @ values, to the precision of `exact`, which is float32."""
    if values.dtype == tl.bfloat16:
        # Three bfloat16 hold all of a float32, and the values reach the tensor cores as they are.
        high = exact.to(tl.bfloat16)
        middle = (exact - high).to(tl.bfloat16)
        low = (exact - high - middle).to(tl.bfloat16)
        if INTERPRETED:
            high, middle, low = high.to(tl.float32), middle.to(tl.float32), low.to(tl.float32)
            values = values.to(tl.float32)
        product = tl.dot(high, values, tl.dot(middle, values, tl.dot(low, values)))
    else:
        product = tl.dot(exact, values.to(tl.float32), input_precision=PRECISION)
    return product


@triton.jit
def _follow(
    leader: tl.tensor, lead: tl.tensor, rival: tl.tensor, mean: tl.tensor, distance: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's leader, lead and rival, now that `mean` is at `distance` from it."""
    leads = (mean == leader) | (distance < lead)
    rival = tl.where(mean == leader, rival, tl.minimum(rival, tl.maximum(lead, distance)))
    return tl.where(leads, mean, leader), tl.where(leads, distance, lead), rival


@triton.jit
def _closest_within(
    cosines: tl.tensor, kept: tl.tensor, limit: tl.tensor, PANEL: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """The first of the closest means, if it is closer than `limit`."""
    lane = tl.arange(0, CHUNK)
    least, means = tl.full((CHUNK,), FAR, tl.float32), lane
    for lowest in range(0, kept, CHUNK):
        mean = tl.minimum(lowest + lane, kept - 1)  # Masked loads would be made one by one.
        distance = _distance(tl.load(cosines + mean * PANEL))
        means = tl.where(distance < least, mean, means)
        least = tl.minimum(least, distance)
    closest = tl.min(least, 0)
    return tl.where(
        closest < limit, tl.min(tl.where(least == closest, means, kept), 0), STAYS_ALONE
    )


@triton.jit
def _distance(cosine: tl.tensor) -> tl.tensor:
    return 1 - tl.minimum(cosine, 1.0)


@triton.jit
def _leaders_of(leaders: tl.tensor, row: tl.tensor, PANEL: tl.constexpr) -> tl.tensor:
    """The [3, PANEL] values of the tile of means that starts at this row."""
    return leaders + row // TILE * 3 * PANEL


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
