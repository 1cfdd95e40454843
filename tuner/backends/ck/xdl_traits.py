"""What the fitted correction knows of an XDL GEMM, beyond its tiling."""

from typing import Any

import numpy as np

from tuner import dtypes
from tuner.backends.ck import xdl
from tuner.kernels.grid import Grid, ceil_div, is_power_of_two
from tuner.ops.gemm import Gemm


def traits(k: Grid, problem: Gemm, stored: tuple[str, int]) -> dict[str, Any]:
    """`stored` is a type as wide as what `block_k` counts, and how many of them make up K."""
    dtype, length = stored
    return _kernel_traits(k, dtypes.BYTES[dtype]) | _fit_traits(k, problem, length)


def _kernel_traits(k: Grid, element_bytes: float) -> dict[str, Any]:
    step_bytes, area = k.block_k * element_bytes, k.block_m * k.block_n
    return {
        "height": np.log2(k.block_m / 64) / 1.5,
        "width": np.log2(k.block_n / 128),
        "step": np.log2(step_bytes / 256),
        "oblong": np.abs(np.log2(k.block_m / k.block_n)),
        "lowest": k.block_m == 16,
        "largest": area >= 192 * 256,
        "long_step": step_bytes >= 512,
        "short_step": step_bytes <= 64,
        "odd_height": ~is_power_of_two(k.block_m),
        "odd_width": ~is_power_of_two(k.block_n),
        "sums": np.log2(area / k.threads / 32) / 1.5,
        "xdl_32": k.xdl == 32,
        "m_waves": np.log2(xdl.waves(k)[0]),
        "m_repeat": np.log2(k.m_repeat) - 1,
        "n_repeat": np.log2(k.n_repeat) - 1,
        "m_shuffle": np.log2(k.m_shuffle),
        "n_shuffle": np.log2(k.n_shuffle),
        "c_columns": np.log2(k.c_columns / 8),
        "idle_copiers": ~xdl.all_threads_copy(k),
        "v3": k.pipeline == 3,
    }


def _fit_traits(k: Grid, problem: Gemm, length: int) -> dict[str, Any]:
    M, N = problem.M, problem.N
    m_tiles = ceil_div(M, k.block_m)
    return {
        "rows": np.clip(np.log2(M), 3, 15) / 3 - 3,
        "few_rows": M <= 16,
        "fp8": problem.dtype == "fp8",
        "two_bytes": dtypes.BYTES[problem.dtype] == 2,
        "m_tiles": np.minimum(np.log2(m_tiles), 4) / 2,
        "m_padding": np.log2(m_tiles * k.block_m / max(M, 16)),
        "n_padding": np.log2(ceil_div(N, k.block_n) * k.block_n / N),
        "ragged_m": M % k.block_m != 0,
        "ragged_n": N % k.block_n != 0,
        "ragged_k": length % (k.block_k * k.split_k) != 0,
    }
