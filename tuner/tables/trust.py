"""Decides whether a row's time is plausible and its numerical error is acceptable.

Rows may be imported or edited, so a row can state a time of -1, or a time below the roofline (the
least time that the GPU's peak arithmetic and bandwidth allow). Lookup skips such a row, a merge
prefers any other row, and `tune check` reports it.
"""

import functools

from tuner.devices import ARCHITECTURES, describe
from tuner.errors import Reason
from tuner.ops.moe import Moe
from tuner.tables.findings import Fault
from tuner.tables.row import Row

# The first three columns are AITER's, with the limits of AITER's tuner: 5% of a GEMM's elements may
# be off, and 10% of each MoE stage's. `error` is the relative error that `tune` measures, which
# its checker keeps under 0.25 even for MXFP4.
ERROR_LIMITS = {"errRatio": 0.05, "err1": 0.1, "err2": 0.1, "error": 0.25}
# A time may be as low as this share of the roofline's time, since a card can boost its clock.
ROOFLINE_MARGIN = 0.85
# An imported MoE row is assumed to have had its experts spread over at most this many GPUs.
MAX_EXPERT_GPUS = 64


def row_error(row: Row) -> Reason | None:
    """Returns why a measured row is implausible or inaccurate. The reason's code is a `Fault`."""
    return time_error(row) or accuracy_error(row)


def time_error(row: Row) -> Reason | None:
    """Returns why a row's time cannot be a measurement, or None if it can."""
    time_us = row.time_us
    if time_us is None:
        return Reason(Fault.BAD_TIME, f"us is '{row['us'][:80]}', which is not a measured time")
    min_us = min_time_us(row)
    if time_us < ROOFLINE_MARGIN * min_us:
        message = f"{time_us:g} us is under the {min_us:.1f} us that the roofline allows"
        return Reason(Fault.IMPOSSIBLE_TIME, message)
    return None


def accuracy_error(row: Row, limits: dict[str, float] = ERROR_LIMITS) -> Reason | None:
    """Returns the reason if one of a row's error columns is over its limit."""
    cells = row.cells
    for column, limit in limits.items():
        if column in cells and not _parse_fraction(cells[column]) <= limit:  # `not <=` catches NaN
            message = f"{column} is {cells[column][:80]}, over the limit of {limit:.0%}"
            return Reason(Fault.LARGE_ERROR, message)
    return None


def trusted_us(row: Row) -> float | None:
    """Returns the row's time, or None if `row_error` rejects the row."""
    return None if row_error(row) else row.time_us


def min_time_us(row: Row) -> float:
    """Returns the shortest plausible time for a row's shape, or 0 for an unknown GPU.

    This is the roofline with a warm cache, because other tuners time their kernels that way.
    """
    problem = row.problem
    rates = _peak_rates(row.gfx, row.cu_num, row.cells.get("card", ""), problem.dtype)
    if rates is None:
        return 0
    flops_per_us, bytes_per_us, cache_bytes = rates
    if type(problem) is Moe:
        if problem.ep > 1:
            return 0  # with expert parallelism, every token may go to another GPU
        # Only arithmetic bounds a MoE layer, since routing may leave any expert's weights unread.
        flops = 2.0 * problem.tokens * problem.topk * problem.expert_elements
        if row.is_imported:
            # AITER's tables have no column for expert parallelism, so this GPU may have done only
            # a share of the work.
            flops /= MAX_EXPERT_GPUS
        return flops / flops_per_us
    uncached_bytes = problem.traffic_bytes - cache_bytes
    return max(problem.flops / flops_per_us, uncached_bytes / bytes_per_us)


@functools.cache
def _peak_rates(gfx: str, cu_num: int, card: str, dtype: str) -> tuple[float, float, int] | None:
    """Returns peak FLOPs per us, bytes per us and cache bytes. None means unknown GPU or type."""
    if gfx not in ARCHITECTURES or dtype not in ARCHITECTURES[gfx].flops_per_clock:
        return None
    device = describe(gfx, cu_num, card)
    return device.flops_per_us(dtype), device.bytes_per_us, device.last_cache_bytes


@functools.lru_cache(maxsize=4096)
def _parse_fraction(text: str) -> float:
    """Parses `0.023` or `2.3%`. A cell without a number gives 0, so its row is not rejected."""
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return 0
