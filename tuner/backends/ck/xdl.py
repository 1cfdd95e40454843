"""The parameters, rules and cost that classic CK's XDL kernels share.

A block of `threads` computes `block_m` x `block_n` in steps of `block_k`. Each wave repeats a
matrix instruction of `xdl` x `xdl`, `m_repeat` by `n_repeat` times. A and B are copied by
clusters of `a_k0` x `a_rows` and `b_k0` x `b_rows` threads, a vector of K1 = block_k / k0 each.
The result leaves through LDS, `m_shuffle` x `n_shuffle` repeats at a time, by a cluster of
`c_rows` x `c_columns` threads with `c_vector` elements each.
"""

from typing import Any

import numpy as np

from tuner import dtypes
from tuner.backends import cost
from tuner.backends.grid import Grid, Rules, ceil_div, divides, is_power_of_two
from tuner.backends.naming import NameFormat
from tuner.backends.space import Axes
from tuner.devices import Device

WAVE = 64
MAX_VECTOR_BYTES = 16
MAX_REGISTERS = 512
MAX_BUFFER_BYTES = 2**31  # buffer loads take a signed 32-bit offset

# The fields of AITER's kernel names.
TILE = "{threads}x{block_m}x{block_n}x{block_k}"
WAVES = "{xdl}x{xdl}_{m_repeat}x{n_repeat}"
CLUSTERS = "{a_k0}x{a_rows}x1_{b_k0}x{b_rows}x1_1x{c_rows}x1x{c_columns}"
SCHEDULE = "{m_shuffle}x{n_shuffle}_{scheduler}_v{pipeline}"


def name_format(*parts: str) -> NameFormat:
    return NameFormat("_".join(parts), scheduler=("intrawave", "interwave"))


def generate(axes: Axes, dtype: str) -> Grid:
    """Crosses the axes step by step, and derives the repeats and clusters from them."""
    k = Grid.product(**{n: axes[n] for n in ("threads", "block_m", "block_n", "xdl", "m_waves")})
    k = k.assign(n_waves=k.threads // WAVE // k.m_waves)
    k = k[divides(k.xdl * k.m_waves, k.block_m) & divides(k.xdl * k.n_waves, k.block_n)]
    k = k.assign(m_repeat=k.block_m // k.xdl // k.m_waves, n_repeat=k.block_n // k.xdl // k.n_waves)

    k = k.cross(**{name: axes[name] for name in ("m_shuffle", "n_shuffle", "c_columns")})
    k = k.assign(c_rows=k.threads // k.c_columns)
    rows, columns = k.m_shuffle * k.m_waves * k.xdl, k.n_shuffle * k.n_waves * k.xdl
    k = k.assign(c_vector=np.minimum(8, columns // k.c_columns))
    one_way = k.m_shuffle * k.n_shuffle <= 2
    k = k[one_way & divides(k.c_rows, rows) & (k.c_vector >= 2)]
    k = k[divides(k.m_shuffle, k.m_repeat) & divides(k.n_shuffle, k.n_repeat)]

    k = k.cross(block_k=axes["block_k"])
    for side, tile_rows in (("a", "block_m"), ("b", "block_n")):
        k = _with_cluster(k.cross(k1_bytes=axes["k1_bytes"]), side, tile_rows, dtype)
    # Beside a short A tile, B may copy with A's cluster too, which leaves the other waves free.
    k = k.cross(same_cluster=(0, 1))
    k = k[(k.same_cluster == 0) | ((k.a_k0 == k.b_k0) & (k.a_rows < k.b_rows))]
    k = k.assign(b_rows=np.where(k.same_cluster, k.a_rows, k.b_rows))

    k = k.cross(scheduler=axes["scheduler"], pipeline=axes["pipeline"])
    return k[(k.scheduler == "intrawave") | (k.pipeline <= 2)]


def _with_cluster(k: Grid, side: str, tile_rows: str, dtype: str) -> Grid:
    k0 = (k.block_k * dtypes.BYTES[dtype] // k.k1_bytes).astype(int)
    rows = np.minimum(k.threads // np.maximum(k0, 1), k.columns[tile_rows])
    # A narrower vector pays only where the widest would leave threads idle.
    widest_is_idle = k0 * k.k1_bytes // MAX_VECTOR_BYTES * k.columns[tile_rows] < k.threads
    keep = divides(rows, k.columns[tile_rows]) & (k0 >= 4)
    keep &= (k.k1_bytes == MAX_VECTOR_BYTES) | widest_is_idle
    return k.assign(**{f"{side}_k0": k0, f"{side}_rows": rows})[keep]


def waves(k: Any) -> tuple[Any, Any]:
    return k.block_m // (k.xdl * k.m_repeat), k.block_n // (k.xdl * k.n_repeat)


def layout_rules(k: Grid, dtype: str) -> Rules:
    """What CK's static assertions demand of the waves and clusters."""
    m_waves, n_waves = waves(k)
    yield "the block is not 64, 128 or 256 threads", np.isin(k.threads, (64, 128, 256))
    yield "the XDL size is not 16 or 32", np.isin(k.xdl, (16, 32))
    yield (
        "the waves do not cover the tile",
        divides(k.xdl * k.m_repeat, k.block_m)
        & divides(k.xdl * k.n_repeat, k.block_n)
        & (m_waves * n_waves * WAVE == k.threads),
    )
    k_bytes = k.block_k * dtypes.BYTES[dtype]
    yield (
        "block_k is not a power of two of 64 bytes or more",
        (is_power_of_two(k.block_k) & (k_bytes >= 64)),
    )
    for k0, rows, tile_rows in ((k.a_k0, k.a_rows, k.block_m), (k.b_k0, k.b_rows, k.block_n)):
        yield (
            "a transfer cluster does not cover the tile",
            divides(rows, tile_rows) & (k0 * rows <= k.threads) & np.isin(k_bytes / k0, (4, 8, 16)),
        )
    yield (
        "the output cluster does not cover the shuffle",
        divides(k.m_shuffle, k.m_repeat)
        & divides(k.n_shuffle, k.n_repeat)
        & divides(k.c_rows, k.m_shuffle * m_waves * k.xdl)
        & divides(k.c_columns * k.c_vector, k.n_shuffle * n_waves * k.xdl)
        & (k.c_rows * k.c_columns <= k.threads)
        & np.isin(k.c_vector, (1, 2, 4, 8)),
    )


def pipeline_rules(k: Grid) -> Rules:
    yield "no such pipeline", (k.pipeline >= 1) & (k.pipeline <= 5)
    yield "only pipelines v1 and v2 are interwave", (k.scheduler == "intrawave") | (k.pipeline <= 2)
    all_threads_copy = (k.a_k0 * k.a_rows == k.threads) & (k.b_k0 * k.b_rows == k.threads)
    yield "pipelines v3 to v5 need every thread to copy", (k.pipeline <= 2) | all_threads_copy


def resource_rules(lds: Any, registers: Any, device: Device) -> Rules:
    yield "LDS is over the device's limit", lds <= device.architecture.lds_bytes
    # The estimate is rough and a few spills are only a penalty, so the bar is generous.
    yield "registers are far over the limit", registers <= 1.1 * MAX_REGISTERS


def tile_bytes(k: Any, dtype: str) -> Any:
    return ((k.block_m + k.block_n) * k.block_k * dtypes.BYTES[dtype]) // 1


def shuffle_bytes(k: Any) -> Any:
    m_waves, n_waves = waves(k)
    return 4 * k.m_shuffle * m_waves * k.n_shuffle * n_waves * k.xdl**2


def lds_bytes(k: Any, dtype: str, device: Device) -> Any:
    padded_rows = 2 if device.gfx == "gfx950" else 0  # CK pads against bank conflicts there
    tiles = tile_bytes(k, dtype) + padded_rows * k.block_k * dtypes.BYTES[dtype]
    return np.maximum(tiles, shuffle_bytes(k)) * np.where(k.pipeline == 4, 2, 1)


def prefetch_stages(k: Any, dtype: str) -> Any:
    """Pipeline v2 keeps 32 KB in flight on a CU; the others have a fixed depth."""
    in_flight = ceil_div(32768 * k.threads // 256, tile_bytes(k, dtype))
    fixed = np.take([1, 1, 0, 2, 3, 3], k.pipeline, mode="clip")
    return np.where(k.pipeline == 2, np.clip(in_flight, 2, 8), fixed).astype(int)


def tiles_in_registers(k: Any, dtype: str) -> Any:
    return np.where(k.pipeline == 2, prefetch_stages(k, dtype), np.where(k.pipeline == 5, 2, 1))


def registers(k: Any, dtype: str) -> Any:
    """Sums, tiles on their way to LDS, and operands on their way from it."""
    sums = k.block_m * k.block_n / k.threads
    loading = tiles_in_registers(k, dtype) * tile_bytes(k, dtype) / k.threads / 4
    operands = (k.m_repeat + k.n_repeat) * k.xdl * k.block_k * dtypes.BYTES[dtype] / WAVE / 4
    return 24 + sums + loading + operands * np.take([1, 1, 1, 1, 2, 0.5], k.pipeline, mode="clip")


def variant_loops(k: Any, dtype: str, loops: int) -> int:
    """The smallest loop count that needs the same main loop and tail as `loops`."""
    stages = int(prefetch_stages(k, dtype))
    period = {2: stages, 4: 2, 5: 2}.get(k.pipeline, 1)
    return loops if loops <= stages else stages + 1 + (loops - stages - 1) % period


def minimum_occupancy(k: Any) -> Any:
    """The launch bound that CK's invoker gives the kernel."""
    small_v3 = (k.pipeline == 3) & (k.block_m * k.block_n // k.threads <= 128)
    return np.where((k.scheduler == "interwave") | small_v3, 2, 1)


def batch_order(k: Any) -> tuple[object, ...]:
    """Kernels with the same K step and copies instantiate the same templates."""
    return k.block_k, k.threads, k.xdl, k.block_n, k.block_m, k.m_repeat, k.pipeline


def tiling(
    k: Grid, dtype: str, device: Device, *, tiles: Any, rows: Any, K: int, memory_bytes: float
) -> cost.Tiling:
    """For `tiles` output tiles, in which `rows` rows are not padding."""
    used = registers(k, dtype)
    wave_m, wave_n = k.m_repeat * k.xdl, k.n_repeat * k.xdl
    k_bytes = k.block_k * dtypes.BYTES[dtype]
    return cost.Tiling(
        dtype=dtype,
        blocks=tiles * k.split_k,
        loops=ceil_div(K, k.block_k * k.split_k),
        loop_flops=2 * k.block_m * k.block_n * k.block_k,
        loop_bytes=(rows + k.block_n) * k_bytes,
        loads_in_flight=tiles_in_registers(k, dtype) + (k.pipeline >= 3) / 2,
        wave_reuse=wave_m * wave_n / (wave_m + wave_n),
        store_bytes=2 * rows * k.block_n,
        threads=k.threads,
        lds_bytes=lds_bytes(k, dtype, device),
        registers=used,
        memory_bytes=memory_bytes,
        split_k=k.split_k,
        traits={
            "narrow_loads": np.log2(MAX_VECTOR_BYTES * np.maximum(k.a_k0, k.b_k0) / k_bytes),
            "narrow_stores": np.log2(8 / k.c_vector) + np.log2(16 / k.c_columns) / 4,
            "over_registers": np.maximum(0, used * minimum_occupancy(k) / MAX_REGISTERS - 1),
            "interwave": k.scheduler == "interwave",
            **{f"v{version}": k.pipeline == version for version in (1, 2, 4, 5)},
        },
    )
