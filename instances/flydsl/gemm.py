"""Computes out = x @ w.T for int8 and fp8, with rowwise scales and preshuffled weights.

Preshuffling stores each fragment of 16 rows x 64 bytes so that each lane of a wave loads 16
contiguous bytes of it. The weights therefore go straight to registers, while x goes through two
buffers in LDS. The weights are the matrix instruction's first operand, so each lane ends up with
four adjacent columns of one row of the result, and stores them at once.

This code runs while FlyDSL traces the kernel, so every loop but the one in `product` is unrolled.

`c` holds the compile-time constants: N, K, the types, the tile (`block_m`, `block_n`, `block_k`),
the waves along M and N, `split_k`, and `depth`, which is how many K steps the loads run ahead.
"""

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import rocdl

WAVE = 64
VECTOR_BYTES = 16
FRAGMENT_K = 64
NOWHERE = -(2**31)  # as an unsigned offset, past the end of any buffer
TYPES = {"bf16": fx.BFloat16, "fp16": fx.Float16, "fp32": fx.Float32}


class Buffer:
    """Memory whose end the hardware checks: past it, loads give zero and stores are dropped."""

    def __init__(self, pointer, size_bytes):
        self.resource = rocdl.get_buffer_rsrc(rocdl.make_buffer_ptr(pointer, size_bytes))

    def load(self, dtype, count, offset, uniform_offset=0):
        """Loads `count` values. `uniform_offset` is the same for all lanes, and is not checked."""
        vector = fx.Vector.make_type(count, dtype)
        return fx.Vector(rocdl.raw_ptr_buffer_load(vector, self.resource, offset, uniform_offset))

    def load_float(self, offset):
        return fx.Float32(rocdl.raw_ptr_buffer_load(fx.Float32.ir_type, self.resource, offset, 0))

    def store(self, values, offset):
        rocdl.raw_ptr_buffer_store(values, self.resource, offset.ir_value(), fx.Int32(0).ir_value())


class ThreadTile:
    """Computes one thread's share of a tile.

    The methods pass a `state` from one K step to the next. It has the sums, the loads of x that are
    in flight, and the loads of w that are in flight.
    """

    def __init__(self, c, x, w, M):
        self.c = c
        self.steps = c.K // (c.block_k * c.split_k)
        self.m_repeat = c.block_m // 16 // c.m_waves
        self.n_repeat = c.block_n // 16 // c.n_waves
        self.k_repeat = c.block_k // FRAGMENT_K
        self.sum_type = fx.Int32 if c.dtype == "int8" else fx.Float32
        self.x, self.w = Buffer(x, M * c.K), Buffer(w, c.N * c.K)
        self.lds = fx.SharedAllocator().allocate(2 * c.block_m * c.block_k, 16).peek().ptr

        self.thread = fx.Int32(fx.thread_idx.x)
        self.lane, wave = self.thread & (WAVE - 1), self.thread >> 6
        self.m0 = fx.Int32(fx.block_idx.y) * c.block_m
        self.k0 = fx.Int32(fx.block_idx.z) * (self.steps * c.block_k)
        self.wave_m = wave // c.n_waves * (16 * self.m_repeat)
        self.n0 = fx.Int32(fx.block_idx.x) * c.block_n + wave % c.n_waves * (16 * self.n_repeat)

    def x_pieces(self):
        """Yields the row and the vector of each piece of x that this thread copies to LDS."""
        c = self.c
        per_row = c.block_k // VECTOR_BYTES
        pieces = c.block_m * per_row
        for first in range(0, pieces, WAVE * c.m_waves * c.n_waves):
            piece = (self.thread + first) % pieces  # spare threads repeat a copy
            yield piece // per_row, piece % per_row

    def lds_address(self, step, row, vector):
        """Returns where a vector of x lies in the LDS buffer of this step.

        The vectors are swizzled within their row, so that a column spreads over all banks.
        """
        c = self.c
        per_row = c.block_k // VECTOR_BYTES
        place = vector ^ (row // max(1, 8 // per_row) % min(per_row, 16))
        return self.lds + (((step & 1) * c.block_m + row) * c.block_k + place * VECTOR_BYTES)

    def fetch_x(self, step):
        """Starts to load this thread's pieces of x for one step."""
        k = self.k0 + step * self.c.block_k
        return [
            self.x.load(fx.Int32, 4, (self.m0 + row) * self.c.K + vector * VECTOR_BYTES, k)
            for row, vector in self.x_pieces()
        ]

    def fetch_w(self, step):
        """Starts to load the wave's fragments of w for one step. A fragment has 16 rows."""
        k = self.k0 + step * self.c.block_k
        first = self.n0 * self.c.K + self.lane * VECTOR_BYTES
        return [
            self.w.load(fx.Int32, 4, first + 16 * (n * self.c.K + i * FRAGMENT_K), 16 * k)
            for i in range(self.k_repeat)
            for n in range(self.n_repeat)
        ]

    def stash_x(self, step, values):
        """Writes the pieces that `fetch_x` loaded into LDS."""
        for (row, vector), value in zip(self.x_pieces(), values, strict=True):
            self.lds_address(step, row, vector).store(value.bitcast(fx.Uint8))

    def multiply(self, step, sums, w):
        """Adds one step's products to the sums. Each 16-byte vector feeds two instructions."""
        int8 = self.c.dtype == "int8"
        mfma = rocdl.mfma_i32_16x16x32_i8 if int8 else rocdl.mfma_f32_16x16x32_fp8_fp8
        sums = list(sums)
        for i in range(self.k_repeat):
            for m in range(self.m_repeat):
                row, vector = self.wave_m + 16 * m + (self.lane & 15), 4 * i + (self.lane >> 4)
                x = self.lds_address(step, row, vector).load(fx.Vector[fx.Uint8, VECTOR_BYTES])
                for half in range(2):
                    for n in range(self.n_repeat):
                        at = m * self.n_repeat + n
                        a, b = (v.bitcast(fx.Int64)[half] for v in (w[i * self.n_repeat + n], x))
                        sums[at] = fx.Vector(mfma(sums[at].type, [a, b, sums[at]]))
        return sums

    def start(self):
        """Issues the first loads, and returns the state before step 0.

        Before any step s, that step's x is in LDS. The loads of x from step s + 1 on are in flight,
        and so are the loads of w from step s on.
        """
        first = self.fetch_x(0)
        xs, ws = [], []
        for step in range(min(self.c.depth, self.steps)):
            ws.append(self.fetch_w(step))
            if step + 1 < self.steps:
                xs.append(self.fetch_x(step + 1))
        self.stash_x(0, first)
        fx.barrier()
        zero = fx.Vector.filled(4, 0, self.sum_type)
        return [zero] * (self.m_repeat * self.n_repeat), xs, ws

    def advance(self, step, state, steps_after):
        """Runs one K step, which `steps_after` more steps follow, and returns the new state.

        x has to pass through LDS, so it is fetched one step further ahead than w.
        """
        sums, xs, ws = state
        depth = self.c.depth
        if steps_after:
            self.stash_x(step + 1, xs[0])
        xs = xs[1:] + ([self.fetch_x(step + 1 + depth)] if steps_after > depth else [])
        sums = self.multiply(step, sums, ws[0])
        ws = ws[1:] + ([self.fetch_w(step + depth)] if steps_after >= depth else [])
        if steps_after:
            fx.barrier()
        # Without this barrier, the compiler moves each load down to its use, to save registers.
        rocdl.sched_barrier(0)
        return sums, xs, ws

    @property
    def looped_steps(self):
        """How many K steps run in the real loop. The last steps fetch less, and are unrolled."""
        return max(0, self.steps - self.c.depth - 1) // self.c.depth * self.c.depth

    def turn(self, first, state):
        """Runs one iteration of the real loop, which is `depth` steps from the step `first` on.

        After that many steps, each load is back in the registers that it started in.
        """
        enough_to_fetch = self.c.depth + 1
        for step in range(self.c.depth if self.looped_steps else 0):
            state = self.advance(first + step, state, steps_after=enough_to_fetch)
        return state

    def finish(self, state):
        """Runs the steps after the loop, and returns the sums."""
        for step in range(self.looped_steps, self.steps):
            state = self.advance(step, state, self.steps - 1 - step)
        return state[0]

    def write(self, sums, x_scale, w_scale, bias, out, M):
        """Scales the sums and stores them.

        With split-K, each split writes an fp32 matrix of its own, and `add_splits` adds the bias.
        """
        c = self.c
        x_scale, w_scale = Buffer(x_scale, 4 * M), Buffer(w_scale, 4 * c.N)
        out_type = TYPES[c.out_dtype if c.split_k == 1 else "fp32"]
        size = out_type.width // 8
        out = Buffer(out + fx.Int64(fx.block_idx.z) * fx.Int64(M * c.N * size), M * c.N * size)
        rows = [self.m0 + self.wave_m + 16 * m + (self.lane & 15) for m in range(self.m_repeat)]
        columns = [self.n0 + 16 * n + 4 * (self.lane >> 4) for n in range(self.n_repeat)]
        x_scales = [x_scale.load_float(4 * row) for row in rows]
        w_scales = [w_scale.load(fx.Float32, 4, 4 * column) for column in columns]
        biased = c.bias and c.split_k == 1
        biases = [load_bias(c, bias, column) for column in columns if biased]
        for m, row in enumerate(rows):
            for n, column in enumerate(columns):
                values = sums[m * self.n_repeat + n].to(fx.Float32) * w_scales[n] * x_scales[m]
                offset = (row * c.N + column) * size
                if c.N % c.block_n:
                    offset = (column < c.N).select(offset, fx.Int32(NOWHERE))
                out.store((values + biases[n] if biased else values).to(out_type), offset)


def load_bias(c, bias, column):
    dtype = TYPES[c.out_dtype]
    size = dtype.width // 8
    return Buffer(bias, size * c.N).load(dtype, 4, size * column).to(fx.Float32)


def sum_of_splits(c, partial, bias, out, M):
    """Adds the splits' results in a fixed order, so that every run gives the same bits."""
    first = 4 * (fx.Int32(fx.block_idx.x) * c.sum_threads + fx.Int32(fx.thread_idx.x))
    parts = [
        Buffer(partial + fx.Int64(M * c.N) * (4 * split), 4 * M * c.N).load(
            fx.Float32, 4, 4 * first
        )
        for split in range(c.split_k)
    ]
    total = sum(parts[1:], parts[0])
    if c.bias:
        total += load_bias(c, bias, first % c.N)
    dtype = TYPES[c.out_dtype]
    size = dtype.width // 8
    Buffer(out, M * c.N * size).store(total.to(dtype), first * size)


def flatten(state):
    sums, xs, ws = state
    return [*sums, *(value for load in (*xs, *ws) for value in load)]


def unflatten(values, like):
    values = map(fx.Vector, values)
    sums, xs, ws = like
    return (
        [next(values) for _ in sums],
        *([[next(values) for _ in load] for load in loads] for loads in (xs, ws)),
    )


def launcher(c):
    """Returns a launch function with sample arguments, from which FlyDSL traces the kernels.

    `tune` launches the compiled kernels itself, so the function never runs and its grids are
    dummies.
    """

    @flyc.kernel(name="product")
    def product(x, w, x_scale, w_scale, bias, out, M):
        tile = ThreadTile(c, x, w, M)
        state = tile.start()
        # FlyDSL turns this into a real loop. `init` and `yield` carry the state through it.
        for step, values in range(0, tile.looped_steps, c.depth, init=flatten(state)):
            last = yield flatten(tile.turn(fx.Int32(step), unflatten(values, state)))
        tile.write(tile.finish(unflatten(last, state)), x_scale, w_scale, bias, out, M)

    @flyc.kernel(name="add_splits")
    def add_splits(partial, bias, out, M):
        sum_of_splits(c, partial, bias, out, M)

    @flyc.jit
    def launch(memory: fx.Pointer, M: fx.Int32):
        threads = WAVE * c.m_waves * c.n_waves
        product(*[memory] * 6, M).launch(grid=(1, 1, 1), block=(threads, 1, 1))
        if fx.const_expr(c.split_k > 1):
            add_splits(*[memory] * 3, M).launch(grid=(1, 1, 1), block=(c.sum_threads, 1, 1))

    return launch, (flyc.from_c_void_p(fx.Uint8, None, assumed_align=VECTOR_BYTES), 1)
