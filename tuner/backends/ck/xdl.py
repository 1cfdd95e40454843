"""Provides the parameters, rules and cost that the GEMM and MoE kernels of classic CK share.

Classic CK is the `ck/` headers, as opposed to CK Tile, and XDL is its name for AMD's matrix
instructions (MFMA). A kernel multiplies activations (A) by weights (B). Throughout, `k` holds the
following parameters, for one kernel or as numpy columns for many (a `Grid`):

- `threads`, `block_m`, `block_n`, `block_k`: a block of `threads` threads computes a tile of
  `block_m` x `block_n`, in steps of `block_k` along K.
- `m_waves`, `n_waves`: the block's waves are laid out over the tile as `m_waves` x `n_waves`. A
  GEMM's `k` has these two only while it is generated. After that, `waves(k)` computes them.
- `xdl`, `m_repeat`, `n_repeat`: each wave *repeats* an `xdl` x `xdl` matrix instruction over
  `m_repeat` x `n_repeat` places in the tile.
- `a_k0`, `a_rows`, `a_k1`: a *cluster* of `a_k0` x `a_rows` threads copies A's tile, and each
  thread loads vectors of `a_k1` = `block_k` / `a_k0` elements. The `b_` parameters copy B's tile.
- `m_shuffle`, `n_shuffle`: the result passes through LDS in *shuffles* of this many repeats.
- `c_rows`, `c_columns`, `c_vector`: a cluster of `c_rows` x `c_columns` threads stores each
  shuffle, in vectors of `c_vector` elements.
- `pipeline`, `scheduler`: the version of CK's main loop (1 to 5), and how that loop is scheduled.

`k.cross(axis=values)` repeats each kernel with each of the values, and `k[mask]` filters kernels.
A rule is a pair: the reason for rejection, and a mask of the kernels that pass. Helpers such as
`multiple_of` return such a mask together with a sentence that explains a failure.
"""

from typing import Any, NamedTuple

import numpy as np

from tuner import dtypes
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.grid import Grid, Rule, Rules, ceil_div, divides, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.requirements import Requirement, at_least, at_most, multiple_of, one_of, requires
from tuner.kernels.space import Axes

WAVE = 64
MAX_VECTOR_BYTES = 16
MAX_REGISTERS = 512
MAX_BUFFER_BYTES = 2**31  # buffer loads take a signed 32-bit offset

# These are the pieces of AITER's kernel names, which each family joins with `name_format`.
TILE = "{threads}x{block_m}x{block_n}x{block_k}"
XDL_AND_REPEATS = "{xdl}x{xdl}_{m_repeat}x{n_repeat}"
VECTORS = "{a_k1}x{b_k1}"
XDL = "{xdl}x{xdl}"
CLUSTERS = "{a_k0}x{a_rows}x1_{b_k0}x{b_rows}x1_1x{c_rows}x1x{c_columns}"
SCHEDULE = "{m_shuffle}x{n_shuffle}_{scheduler}_v{pipeline}"

SCHEDULERS = ("intrawave", "interwave")


class Usage(NamedTuple):
    """The resources of a CU that a kernel's pipeline takes, by our estimate."""

    lds_bytes: Any
    registers: Any
    loads_in_flight: Any
    """How many K steps ahead a block loads."""
    minimum_occupancy: Any
    """The launch bound that CK gives the kernel: how many waves must fit on each SIMD."""


def name_format(*parts: str) -> NameFormat:
    return NameFormat("_".join(parts), scheduler=SCHEDULERS)


def generate(axes: Axes, dtype: str, narrow_step_bytes: int = 0) -> Grid:
    """Returns a kernel for each useful combination of the values in `axes`.

    `axes` maps each free parameter to its values to try. The repeats and the clusters are then
    derived from the tile, the waves and the load width.

    Load vectors under 16 bytes are generated only where 16-byte vectors would leave threads idle,
    or where the K step is at most `narrow_step_bytes` long.
    """
    k = output_tiles(axes, max_shuffled_repeats=4)
    # Shuffles of 2 x 2 repeats pay only where there are many repeats to shuffle.
    k = k[(k.m_shuffle * k.n_shuffle <= 2) | (k.m_repeat * k.n_repeat >= 12)]
    # A large tile on few waves is slow to run and to compile.
    sums_per_thread = k.block_m * k.block_n / k.threads
    k = k[(k.threads == 4 * WAVE) | (sums_per_thread <= 64)]
    k = k[np.isin(k.m_repeat, axes["m_repeat"]) & np.isin(k.n_repeat, axes["n_repeat"])]
    k = k.cross(block_k=axes["block_k"])
    for side in "ab":
        # `k1_bytes` is the size of a thread's load vector. B's `cross` overwrites A's column,
        # which `with_cluster` has by then turned into A's parameters.
        k = with_cluster(k.cross(k1_bytes=axes["k1_bytes"]), side, dtype)
        step_bytes = k.block_k * dtypes.BYTES[dtype]
        full_loads_per_step = step_bytes // MAX_VECTOR_BYTES * _tile_rows(k, side)
        narrow_loads_may_help = (full_loads_per_step < k.threads) | (
            step_bytes <= narrow_step_bytes
        )
        k = k[(k.k1_bytes == MAX_VECTOR_BYTES) | narrow_loads_may_help]
    k = _with_equal_cluster_twins(k)
    k = k.cross(scheduler=axes["scheduler"], pipeline=axes["pipeline"])
    return k[(k.scheduler == "intrawave") | (k.pipeline <= 2)]  # only v1 and v2 can be interwave


def _with_equal_cluster_twins(k: Grid) -> Grid:
    """Adds a twin of each kernel in which fewer threads copy A than B, as if A has few rows.

    In the twin, B's cluster is as small as A's, so that the other waves do no copying.
    """
    k = k.cross(same_cluster=(0, 1))  # 0 is the kernel itself, and 1 is its twin
    a_cluster_is_smaller = (k.a_k0 == k.b_k0) & (k.a_rows < k.b_rows)
    k = k[(k.same_cluster == 0) | a_cluster_is_smaller]
    return k.assign(b_rows=np.where(k.same_cluster, k.a_rows, k.b_rows))


def output_tiles(axes: Axes, max_shuffled_repeats: int = 2) -> Grid:
    """Returns every tile, with each way to lay out its waves and to store its result.

    A shuffle has at most `max_shuffled_repeats` repeats.
    """
    tile_axes = ("threads", "block_m", "block_n", "xdl", "m_waves")
    k = Grid.product(**{name: axes[name] for name in tile_axes})
    k = k.assign(n_waves=k.threads // WAVE // k.m_waves)
    k = k[divides(k.xdl * k.m_waves, k.block_m) & divides(k.xdl * k.n_waves, k.block_n)]
    k = k.assign(m_repeat=k.block_m // k.xdl // k.m_waves, n_repeat=k.block_n // k.xdl // k.n_waves)

    k = k.cross(**{name: axes[name] for name in ("m_shuffle", "n_shuffle", "c_columns")})
    k = k.assign(c_rows=k.threads // k.c_columns)
    shuffle_rows = k.m_shuffle * k.m_waves * k.xdl
    shuffle_columns = k.n_shuffle * k.n_waves * k.xdl
    k = k.assign(c_vector=np.minimum(8, shuffle_columns // k.c_columns))
    is_small_enough = k.m_shuffle * k.n_shuffle <= max_shuffled_repeats
    k = k[is_small_enough & divides(k.c_rows, shuffle_rows) & (k.c_vector > 1)]
    return k[divides(k.m_shuffle, k.m_repeat) & divides(k.n_shuffle, k.n_repeat)]


def with_cluster(k: Grid, side: str, dtype: str) -> Grid:
    """Adds the largest cluster that copies A (`side` "a") or B ("b") in loads of `k.k1_bytes`.

    With a K step of 128 bytes and loads of 16, for example, `k0` = 8 threads share each row, so 256
    threads copy 32 rows at a time. Kernels whose cluster does not divide the tile are dropped, and
    so are kernels with under four threads to a row.
    """
    k0 = (k.block_k * dtypes.BYTES[dtype] // k.k1_bytes).astype(int)
    rows = np.minimum(k.threads // np.maximum(k0, 1), _tile_rows(k, side))
    k = k.assign(**{f"{side}_k0": k0, f"{side}_rows": rows})
    return k[divides(rows, _tile_rows(k, side)) & (k0 >= 4)]


def generate_one_byte(k: Grid, axes: Axes) -> Grid:
    """Completes the tiles from `output_tiles` with K steps, clusters and pipelines.

    This is the counterpart of `generate` for the block-scale and preshuffled kernels. Their
    elements have one byte, and they always load B in 16-byte vectors.
    """
    k = with_cluster(k.cross(block_k=axes["block_k"], k1_bytes=[MAX_VECTOR_BYTES]), "b", "int8")
    k = with_cluster(k.cross(k1_bytes=axes["k1_bytes"]), "a", "int8")
    # A narrower vector pays only where the widest cannot keep every thread busy.
    widest_uses_all_threads = k.block_m * k.block_k % (MAX_VECTOR_BYTES * k.threads) == 0
    k = k[(k.k1_bytes == MAX_VECTOR_BYTES) | ~widest_uses_all_threads]
    k = k.assign(a_k1=k.k1_bytes, b_k1=MAX_VECTOR_BYTES, scheduler="intrawave")
    return k.cross(pipeline=axes["pipeline"])


def _tile_rows(k: Grid, side: str) -> Any:
    return k.block_m if side == "a" else k.block_n


def waves(k: Any) -> tuple[Any, Any]:
    """Returns how many of a block's waves lie along M, and how many along N."""
    return k.block_m // (k.xdl * k.m_repeat), k.block_n // (k.xdl * k.n_repeat)


def tile_sizes(k: Any) -> tuple[Any, ...]:
    """Returns MPerBlock, NPerBlock, KPerBlock, MXdlPerWave and NXdlPerWave."""
    return k.block_m, k.block_n, k.block_k, k.m_repeat, k.n_repeat


def template_parameters(k: Any) -> dict[str, Any]:
    """Returns one kernel's parameters under the names that CK's device classes give them."""
    return {
        "BlockSize": k.threads,
        "MPerBlock": k.block_m,
        "NPerBlock": k.block_n,
        "KPerBlock": k.block_k,
        "AK1": k.block_k // max(k.a_k0, 1),
        "BK1": k.block_k // max(k.b_k0, 1),
        "MPerXDL": k.xdl,
        "NPerXDL": k.xdl,
        "MXdlPerWave": k.m_repeat,
        "NXdlPerWave": k.n_repeat,
        "ABlockTransferThreadClusterLengths_AK0_M_AK1": f"S<{k.a_k0}, {k.a_rows}, 1>",
        "BBlockTransferThreadClusterLengths_BK0_N_BK1": f"S<{k.b_k0}, {k.b_rows}, 1>",
        "CShuffleMXdlPerWavePerShuffle": k.m_shuffle,
        "CShuffleNXdlPerWavePerShuffle": k.n_shuffle,
        "CShuffleBlockTransferClusterLengths": f"S<1, {k.c_rows}, 1, {k.c_columns}>",
        "CShuffleBlockTransferScalarPerVector": k.c_vector,
        "BlkGemmPipeSched": k.scheduler.capitalize(),
        "BlkGemmPipelineVer": f"v{k.pipeline}",
    }


def wave_rules(k: Grid) -> Rules:
    """Yields the rules by which a block's waves and their repeats exactly cover the tile."""
    yield "the block is not 64, 128 or 256 threads", one_of("BlockSize", k.threads, (64, 128, 256))
    yield "the XDL size is not 16 or 32", one_of("MPerXDL", k.xdl, (16, 32))
    cause = "the waves do not cover the tile"
    yield cause, multiple_of("MPerBlock", k.block_m, "MPerXDL x MXdlPerWave", k.xdl * k.m_repeat)
    yield cause, multiple_of("NPerBlock", k.block_n, "NPerXDL x NXdlPerWave", k.xdl * k.n_repeat)
    m_waves, n_waves = waves(k)
    needed = m_waves * n_waves * WAVE
    sentence = "the tile needs {} x {} waves, which is {} threads, and BlockSize is {}"
    yield cause, requires(needed == k.threads, sentence, m_waves, n_waves, needed, k.threads)


def layout_rules(k: Grid, dtype: str) -> Rules:
    """Yields what CK's static assertions demand of the waves and clusters."""
    yield from wave_rules(k)
    k_bytes = k.block_k * dtypes.BYTES[dtype]
    cause = "KPerBlock is not a power of two of 64 bytes or more"
    yield cause, requires(is_power_of_two(k.block_k), "KPerBlock is {}", k.block_k)
    yield cause, at_least("KPerBlock in bytes", k_bytes, 64)
    cause = "a transfer cluster does not cover the tile"
    for side, tile_name, tile_rows, k0, rows in (
        ("A", "MPerBlock", k.block_m, k.a_k0, k.a_rows),
        ("B", "NPerBlock", k.block_n, k.b_k0, k.b_rows),
    ):
        yield cause, multiple_of(tile_name, tile_rows, f"the rows of {side}'s cluster", rows)
        yield cause, at_most(f"the count of threads in {side}'s cluster", k0 * rows, k.threads)
        yield cause, one_of(f"{side}K1 in bytes", k_bytes / k0, (4, 8, 16))
    yield Rule.OUTPUT_CLUSTER, output_cluster_requirement(k, covers_shuffle(k))


def output_cluster_requirement(k: Grid, holds: Any) -> Requirement:
    """Pairs a rule's mask with an explanation, for `tune show`, of how the result is stored."""
    m_waves, n_waves = waves(k)
    repeats = (k.m_shuffle, k.n_shuffle, k.m_repeat, k.n_repeat)
    shuffle_size = (k.m_shuffle * m_waves * k.xdl, k.n_shuffle * n_waves * k.xdl)
    cluster = (k.c_rows, k.c_columns, k.threads, k.c_vector)
    sentence = (
        "a shuffle takes {} x {} of the {} x {} repeats, which is {} x {} values, and "
        "{} x {} of the block's {} threads store {} values each"
    )
    return requires(holds, sentence, *repeats, *shuffle_size, *cluster)


def one_byte_rules(k: Grid) -> Rules:
    """Yields the rules for the kernels that `generate_one_byte` generates."""
    yield "these pipelines are all intrawave", k.scheduler == "intrawave"
    yield (
        "a cluster and its vector do not make up KPerBlock",
        (k.a_k0 * k.a_k1 == k.block_k) & (k.b_k0 * k.b_k1 == k.block_k),
    )
    yield "neither side loads 16 bytes at a time", np.maximum(k.a_k1, k.b_k1) == MAX_VECTOR_BYTES


def covers_shuffle(k: Any) -> Any:
    """Returns whether the output cluster can store one shuffle's values in whole passes."""
    m_waves, n_waves = waves(k)
    return (
        divides(k.m_shuffle, k.m_repeat)
        & divides(k.n_shuffle, k.n_repeat)
        & divides(k.c_rows, k.m_shuffle * m_waves * k.xdl)
        & divides(k.c_columns * k.c_vector, k.n_shuffle * n_waves * k.xdl)
        & (k.c_rows * k.c_columns <= k.threads)
        & np.isin(k.c_vector, (1, 2, 4, 8))
    )


def all_threads_copy(k: Any) -> Any:
    """Returns whether A's cluster and B's cluster each use all of the block's threads."""
    return (k.a_k0 * k.a_rows == k.threads) & (k.b_k0 * k.b_rows == k.threads)


def require_all_threads_copy(k: Grid, is_exempt: Any = False) -> Requirement:
    """Returns `all_threads_copy` with an explanation. Kernels that are `is_exempt` always pass."""
    sentence = "A's cluster has {} threads and B's has {}, and BlockSize is {}"
    sizes = k.a_k0 * k.a_rows, k.b_k0 * k.b_rows, k.threads
    return requires(is_exempt | all_threads_copy(k), sentence, *sizes)


def pipeline_rules(k: Grid) -> Rules:
    """Yields the rules for which schedulers and clusters each version of the pipeline accepts."""
    yield "no such pipeline", one_of("the pipeline's version", k.pipeline, (1, 2, 3, 4, 5))
    yield "only pipelines v1 and v2 are interwave", (k.scheduler == "intrawave") | (k.pipeline <= 2)
    yield (
        "pipelines v3 to v5 need every thread to copy",
        require_all_threads_copy(k, k.pipeline <= 2),
    )


def resource_rules(lds: Any, registers: Any, device: Device) -> Rules:
    """Yields the rules that a kernel's LDS bytes and a thread's registers must fit the device."""
    limit = device.architecture.lds_bytes
    yield "LDS is over the device's limit", at_most("LDS in bytes", lds, limit)
    # The estimate is rough, and a few spills only slow a kernel, so 10% over the limit is allowed.
    fits = at_most("the estimate of a thread's registers", registers, 1.1 * MAX_REGISTERS)
    yield "registers are far over the limit", fits


def buffer_rule(largest_bytes: Any) -> tuple[str, Requirement]:
    """Returns the rule that no tensor is too large for CK's 32-bit offsets."""
    fits = at_most("the largest tensor's size in bytes", largest_bytes, MAX_BUFFER_BYTES - 1)
    return Rule.TENSOR_OVER_2_GIB, fits


def tile_bytes(k: Any, dtype: str) -> Any:
    """Returns the bytes of A and B that a block loads in one K step, rounded down."""
    return ((k.block_m + k.block_n) * k.block_k * dtypes.BYTES[dtype]) // 1


def shuffle_bytes(k: Any) -> Any:
    """Returns the LDS that one shuffle of fp32 accumulators takes."""
    m_waves, n_waves = waves(k)
    return 4 * k.m_shuffle * m_waves * k.n_shuffle * n_waves * k.xdl**2


def lds_bytes(k: Any, dtype: str, device: Device) -> Any:
    """Returns a block's LDS, which holds the tiles of A and B, and later the result's shuffles."""
    padded_rows = 2 if device.gfx == "gfx950" else 0  # CK pads against bank conflicts there
    tiles = tile_bytes(k, dtype) + padded_rows * k.block_k * dtypes.BYTES[dtype]
    buffers = np.where(k.pipeline == 4, 2, 1)  # pipeline v4 double-buffers
    return np.maximum(tiles, shuffle_bytes(k)) * buffers


def prefetch_stages(k: Any, dtype: str) -> Any:
    """Returns how many K steps the pipeline loads before its main loop."""
    # Pipeline v2 prefetches enough steps to keep 32 KB in flight for each 256 threads, so 16 KB for
    # a block of 128.
    steps_in_flight = ceil_div(32768 * k.threads // 256, tile_bytes(k, dtype))
    v2_stages = np.clip(steps_in_flight, 2, 8)
    # v1 prefetches 1 step, v3 prefetches 2, and v4 and v5 prefetch 3. The list is indexed by the
    # version, so its entries 0 and 2 are placeholders.
    other_stages = np.take([1, 1, 0, 2, 3, 3], k.pipeline, mode="clip")
    return np.where(k.pipeline == 2, v2_stages, other_stages).astype(int)


def tiles_in_registers(k: Any, dtype: str) -> Any:
    """Returns how many K steps of A and B wait in registers on their way to LDS."""
    in_other_pipelines = np.where(k.pipeline == 5, 2, 1)
    return np.where(k.pipeline == 2, prefetch_stages(k, dtype), in_other_pipelines)


def registers(k: Any, dtype: str) -> Any:
    """Estimates a thread's registers: accumulators, tiles going to LDS, and operands from LDS."""
    accumulators = k.block_m * k.block_n / k.threads
    # The divisions by 4 turn bytes into registers.
    loading = tiles_in_registers(k, dtype) * tile_bytes(k, dtype) / k.threads / 4
    operands = (k.m_repeat + k.n_repeat) * k.xdl * k.block_k * dtypes.BYTES[dtype] / WAVE / 4
    # The list is indexed by the pipeline's version: v4 holds twice the operands, and v5 half.
    operand_copies = np.take([1, 1, 1, 1, 2, 0.5], k.pipeline, mode="clip")
    fixed_overhead = 24
    return fixed_overhead + accumulators + loading + operands * operand_copies


def variant_loops(k: Any, dtype: str, loops: int) -> int:
    """Returns the fewest K steps for which this kernel compiles to the same code as for `loops`.

    Shapes for which the result is equal can share one build. `fewest_loops` has an example.
    """
    stages = int(prefetch_stages(k, dtype))
    period_by_pipeline = {2: stages, 4: 2, 5: 2}  # the K steps in one pass of the main loop
    return fewest_loops(loops, stages, period=period_by_pipeline.get(k.pipeline, 1))


def fewest_loops(loops: int, stages: int, period: int) -> int:
    """Returns the smallest count of K steps for which CK compiles the same code as for `loops`.

    A pipeline prefetches `stages` steps, and its main loop then runs `period` steps at a time. Only
    the remainder changes the code. With `stages` = 2 and `period` = 2, the counts 3, 5, 7 and so on
    all give 3, and 4, 6, 8 give 4, so those shapes share two builds.
    """
    if loops <= stages:
        return loops  # there is no main loop
    shortest_with_main_loop = stages + 1
    return shortest_with_main_loop + (loops - shortest_with_main_loop) % period


def minimum_occupancy(k: Any) -> Any:
    """Returns the launch bound that CK gives the kernel: how many waves must fit on each SIMD."""
    small_v3 = (k.pipeline == 3) & (k.block_m * k.block_n // k.threads <= 128)
    return np.where((k.scheduler == "interwave") | small_v3, 2, 1)


def usage(k: Any, dtype: str, device: Device) -> Usage:
    """Estimates each kernel's LDS, registers and depth of prefetching."""
    # The cost model credits pipelines v3 to v5 with loading half a K step further ahead.
    in_flight = tiles_in_registers(k, dtype) + np.where(k.pipeline >= 3, 0.5, 0)
    return Usage(lds_bytes(k, dtype, device), registers(k, dtype), in_flight, minimum_occupancy(k))


def batch_order(k: Any) -> tuple[object, ...]:
    """Returns a sort key under which kernels that share C++ templates are compiled together."""
    return k.block_k, k.threads, k.xdl, k.block_n, k.block_m, k.m_repeat, k.pipeline


def tiling(
    k: Grid,
    dtype: str,
    device: Device,
    *,
    tiles: Any,
    rows: Any,
    K: int,
    memory_bytes: float,
    used: Usage,
) -> cost.Tiling:
    """Returns each kernel's work and resources, from which the cost model estimates a time.

    The GEMM's output has `tiles` tiles. `rows` is how many of a tile's rows are not padding.
    """
    wave_m, wave_n = k.m_repeat * k.xdl, k.n_repeat * k.xdl
    k_bytes = k.block_k * dtypes.BYTES[dtype]
    return cost.Tiling(
        dtype=dtype,
        blocks=tiles * k.split_k,
        loops=ceil_div(K, k.block_k * k.split_k),
        loop_flops=2 * k.block_m * k.block_n * k.block_k,
        loop_bytes=(rows + k.block_n) * k_bytes,
        loads_in_flight=used.loads_in_flight,
        wave_reuse=wave_m * wave_n / (wave_m + wave_n),
        store_bytes=2 * rows * k.block_n,
        threads=k.threads,
        lds_bytes=used.lds_bytes,
        registers=used.registers,
        memory_bytes=memory_bytes,
        split_k=k.split_k,
        # The cost model has a fitted weight for each feature.
        features={
            # This is 0 if the narrower of A's and B's vectors has 16 bytes, 1 for 8, and 2 for 4.
            "narrow_loads": np.log2(MAX_VECTOR_BYTES * np.maximum(k.a_k0, k.b_k0) / k_bytes),
            # This is 0 if 16 threads store each row, in vectors of 8 elements. Halving the vector
            # adds 1, and halving the threads adds a quarter.
            "narrow_stores": np.log2(8 / k.c_vector) + np.log2(16 / k.c_columns) / 4,
            # The share by which the registers exceed what the launch bound allows.
            "over_registers": np.maximum(
                0, used.registers * used.minimum_occupancy / MAX_REGISTERS - 1
            ),
            "interwave": k.scheduler == "interwave",
            **{f"v{version}": k.pipeline == version for version in (1, 2, 4, 5)},
        },
    )
