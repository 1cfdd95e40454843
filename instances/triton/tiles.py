"""Parts that our Triton kernels share. Sizes known at tuning time are compile-time constants."""

import triton
import triton.language as tl

NO_SCALE = tl.constexpr(0)
ROWWISE = tl.constexpr(1)
PER_TENSOR = tl.constexpr(2)
PER_BLOCK = tl.constexpr(3)
PER_TILE = tl.constexpr(4)  # see `multiply`
SCALE_BLOCK = tl.constexpr(128)


@triton.jit
def await_inputs(CHAINED: tl.constexpr, MORE_FOLLOWS: tl.constexpr = False):
    """Waits for the kernel before this one, which may still be running if this one is `CHAINED`."""
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        if MORE_FOLLOWS:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def outer(per_row, per_column, FLIP: tl.constexpr):
    """Returns the two vectors, broadcast over a tile that is stored transposed if `FLIP`."""
    if FLIP:
        rows, columns = per_row[None, :], per_column[:, None]
    else:
        rows, columns = per_row[:, None], per_column[None, :]
    return rows, columns


@triton.jit
def weight_rows(w, rows, K: tl.constexpr, SHUFFLED: tl.constexpr):
    """Returns where each row starts. Shuffled weights interleave 16 rows, 16 bytes at a time."""
    VECTOR: tl.constexpr = 128 // w.dtype.element_ty.primitive_bitwidth
    return w + (rows // 16 * (16 * K) + rows % 16 * VECTOR if SHUFFLED else rows * K)


@triton.jit
def step_scales(x_scales, w_scales, row_exists, step, SCALE: tl.constexpr):
    """Loads one step's scales: those of x, of the even rows of w, and of its odd rows."""
    x_scale = tl.load(x_scales + step, mask=row_exists, other=0.0)
    if SCALE == PER_TILE:
        even, odd = tl.load(w_scales[0] + step), tl.load(w_scales[1] + step)
    else:
        even = tl.load(w_scales + step)
        odd = even
    return x_scale, even, odd


@triton.jit
def multiply(
    x_rows,
    w_rows,
    row_exists,
    x_scales,
    w_scales,
    first,
    last,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    FLIP: tl.constexpr,
    FAST_SUM: tl.constexpr = False,
):
    """Returns steps `first` to `last` of x @ w.T in fp32, or of its transpose if `FLIP`.

    The first five arguments hold one value for each row of x or of w. Flipping makes a short x
    the operand whose size the matrix instruction leaves free.

    `PER_TILE` is a faster form of `PER_BLOCK`, for a tile whose even rows of w share one scale and
    whose odd rows share another. `w_scales` is then a pair of scalar pointers.
    """
    BY_STEP: tl.constexpr = SCALE >= PER_BLOCK
    SHAPE: tl.constexpr = (
        (w_rows.shape[0], x_rows.shape[0]) if FLIP else (x_rows.shape[0], w_rows.shape[0])
    )
    SUM: tl.constexpr = tl.int32 if x_rows.dtype.element_ty == tl.int8 else tl.float32
    # Hopper sums fp8 products with few bits, so each step is summed alone and added in fp32.
    RUN: tl.constexpr = BLOCK_K if x_rows.dtype.element_ty.is_fp8() and not FAST_SUM else None
    ks = first * BLOCK_K + tl.arange(0, BLOCK_K)
    xs = x_rows[:, None] + ks[None, :]
    if SHUFFLED:
        VECTOR: tl.constexpr = 128 // w_rows.dtype.element_ty.primitive_bitwidth
        ks = ks // VECTOR * (16 * VECTOR) + ks % VECTOR
    ws = w_rows[:, None] + ks[None, :]
    total = tl.zeros(SHAPE, tl.float32 if BY_STEP else SUM)
    if SCALE != NO_SCALE and not BY_STEP:  # these loads overlap with the loop
        row_scale, column_scale = tl.load(x_scales, mask=row_exists, other=0.0), tl.load(w_scales)
    # Loading the scales one step early gains 11% on an H100 with tall tiles, and loses with short.
    EARLY_SCALES: tl.constexpr = SCALE == PER_TILE and not FLIP
    if EARLY_SCALES:
        coming = step_scales(x_scales, w_scales, row_exists, first, SCALE)
    for step in range(first, last):
        if EARLY_SCALES:
            scales = coming
            next_step = tl.minimum(step + 1, last - 1)
            coming = step_scales(x_scales, w_scales, row_exists, next_step, SCALE)
        if K % BLOCK_K == 0:
            x = tl.load(xs, mask=row_exists[:, None], other=0.0)
            w = tl.load(ws)
        else:
            inside = (tl.arange(0, BLOCK_K) < K - step * BLOCK_K)[None, :]
            x = tl.load(xs, mask=row_exists[:, None] & inside, other=0.0)
            w = tl.load(ws, mask=inside, other=0.0)
        if FLIP:
            left, right = w, x.T
        else:
            left, right = x, w.T
        if BY_STEP:
            if not EARLY_SCALES:
                scales = step_scales(x_scales, w_scales, row_exists, step, SCALE)
            x_scale, even, odd = scales
            w_scale = tl.where(tl.arange(0, w_rows.shape[0]) % 2 == 0, even, odd)
            x_scale, w_scale = outer(x_scale, w_scale, FLIP)
            total += tl.dot(left, right, out_dtype=SUM).to(tl.float32) * (x_scale * w_scale)
        else:
            total = tl.dot(left, right, total, max_num_imprecise_acc=RUN, out_dtype=SUM)
        xs += BLOCK_K
        ws += 16 * BLOCK_K if SHUFFLED else BLOCK_K
    total = total.to(tl.float32)
    if SCALE != NO_SCALE and not BY_STEP:
        row_scale, column_scale = outer(row_scale, column_scale, FLIP)
        total = total * row_scale * column_scale
    return total


@triton.jit
def scale_addresses(
    x_scale, w_scale, rows, columns, matrix, N: tl.constexpr, K: tl.constexpr, SCALE: tl.constexpr
):
    """Returns the address of each row's first scale. `matrix` is the batch's or expert's number."""
    if SCALE == PER_BLOCK:
        STEPS: tl.constexpr = K // SCALE_BLOCK
        w_blocks = matrix * tl.cdiv(N, SCALE_BLOCK) + columns // SCALE_BLOCK
        x_scales, w_scales = x_scale + rows * STEPS, w_scale + w_blocks * STEPS
    elif SCALE == ROWWISE:
        x_scales, w_scales = x_scale + rows, w_scale + matrix * N + columns
    else:
        x_scales, w_scales = x_scale + rows * 0, w_scale + columns * 0
    return x_scales, w_scales


@triton.jit
def add_slices(
    slices,
    out,
    count,
    SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """out[i] is the sum of slices[:, i]. MULTIPLE divides `count`, which allows wide accesses."""
    count = count // MULTIPLE * MULTIPLE
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    total = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(SLICES):
        total += tl.load(slices + index * count + places, mask=places < count)
    tl.store(out + places, total.to(out.dtype.element_ty), mask=places < count)
