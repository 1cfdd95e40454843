"""Estimates the time of one call, today and with our tuned tables, for `estimate` and `coverage`.

"Today" is the kernel that runs without our tables: the kernel in a row that AITER ships, or else
the library's default. A row that we tuned has both times, since it records today's as its baseline.
A row that was imported from AITER's tables has only today's time.

`cost_of` gives the times of one call, and `passes` says which calls make up each forward pass.
"""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.devices import Device, describe
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.shapes.lookups import Lookup, ShapeAnswer
from tuner.shapes.shape import FIRST_GPU, MAX_SEQUENCES, MLA_PREFILL_LAYER, Shape
from tuner.tables.row import Row, card_model
from tuner.tables.series import Series
from tuner.tables.trust import trusted_us
from tuner.values import StrEnum, next_power_of_two


class Basis(StrEnum):
    """Says where an estimated time comes from."""

    MEASURED = "measured"
    """This very shape was timed on this model of GPU, by us or in the user's trace."""
    BORROWED = "borrowed"
    """Scaled from the time of another size or card, or taken from AITER's table."""
    PREDICTED = "predicted"
    """Nothing was timed, so the time comes from `typical_us`."""


class KernelOwner(StrEnum):
    """The party whose kernel runs a shape."""

    OURS = "ours"
    AITER = "AITER"
    DEFAULT = "default"


@dataclass(frozen=True)
class Cost:
    """Holds a call's time today and with our tables, and whose kernel runs in each case.

    The two times differ only if both come from timings, so no gain is ever just a prediction.
    """

    today_us: float
    today: KernelOwner
    tuned_us: float
    tuned: KernelOwner
    basis: Basis


class _TimedKernel(NamedTuple):
    time_us: float
    owner: KernelOwner


class _Efficiency(NamedTuple):
    fixed_us: float
    """The time that every call takes, whatever its size."""
    compute: float
    """The share of the datasheet's matrix rate that is reached."""
    memory: float
    """The share of the datasheet's bandwidth that is reached."""


# The key is the GPU's vendor, and whether the op is MoE. The numbers are fitted to AITER's tables
# and to our H100 tables, and `scripts/bench estimate` gives the error of the fit.
_TYPICAL = {
    ("amd", False): _Efficiency(5.8, 0.45, 0.74),
    ("amd", True): _Efficiency(23, 0.39, 0.64),
    ("nvidia", False): _Efficiency(2.7, 0.72, 0.96),
    ("nvidia", True): _Efficiency(13, 0.77, 0.94),
}


@functools.lru_cache(maxsize=4096)
def typical_us(problem: Problem, device: Device) -> float:
    """Returns what a tuned kernel typically takes. The device must have the problem's type."""
    fixed_us, compute, memory = _TYPICAL[device.architecture.vendor, problem.op == "moe"]
    compute_us = problem.flops / device.flops_per_us(problem.dtype)
    memory_us = problem.traffic_bytes / device.bytes_per_us
    return fixed_us + compute_us / compute + memory_us / memory


def cost_of(answer: ShapeAnswer, lookup: Lookup) -> Cost | None:
    """Returns the times of a shape that was looked up, or None for a type that the device lacks."""
    shape, device = answer.shape, lookup.device
    if shape.problem.dtype not in device.architecture.flops_per_clock:
        return None
    # The row counts only if it was timed at this size, or at the size to which the call is padded.
    row = answer.row if answer.is_covered else None
    if row and not row.is_imported:
        return _cost_with_our_row(shape, row, device)
    return _cost_if_todays_kernel_stays(shape, row, lookup)


def _cost_with_our_row(shape: Shape, row: Row, device: Device) -> Cost:
    """Returns the cost of a shape that runs our row's kernel, from the row's two timings."""
    ratio = _time_ratio(row, shape.problem, device)
    basis = Basis.MEASURED if _is_exact(row, shape.problem, device) else Basis.BORROWED
    tuned_us = (row.time_us or 0) * ratio
    if today := _todays_kernel(row):
        return Cost(today.time_us * ratio, today.owner, tuned_us, KernelOwner.OURS, basis)
    # The row has no baseline. Take today's time from the user's trace, or else assume no gain.
    today_us = shape.profiled_us or tuned_us
    return Cost(today_us, KernelOwner.DEFAULT, tuned_us, KernelOwner.OURS, basis)


def _cost_if_todays_kernel_stays(shape: Shape, aiter_row: Row | None, lookup: Lookup) -> Cost:
    """Returns the cost of a shape that keeps today's kernel, so both of its times are equal.

    The time comes from the first of these sources that has one:

    1. The baseline of a row that we tuned at this very shape, even if an export leaves the row out.
    2. The user's trace.
    3. `aiter_row`, the AITER row that the shape uses.
    4. The baseline of the layer's nearest-sized row, scaled to this shape.
    5. `typical_us`.
    """
    problem, device = shape.problem, lookup.device
    neighbour = _nearest_row(lookup.series(problem), problem.size)
    neighbours_kernel = _todays_kernel(neighbour) if neighbour else None
    # Without a row of AITER's, assume that the shape runs the same party's kernel as its neighbour.
    if aiter_row:
        owner = KernelOwner.AITER
    elif neighbours_kernel:
        owner = neighbours_kernel.owner
    else:
        owner = KernelOwner.DEFAULT

    def cost(time_us: float, basis: Basis) -> Cost:
        return Cost(time_us, owner, time_us, owner, basis)

    scaled_us = None
    # The neighbour helps only if both shapes run the default, or both run a kernel of AITER's.
    if neighbour and neighbours_kernel and neighbours_kernel.owner is owner:
        scaled_us = neighbours_kernel.time_us * _time_ratio(neighbour, problem, device)
        if _is_exact(neighbour, problem, device):  # the row is for this very shape
            return cost(scaled_us, Basis.MEASURED)
    if shape.profiled_us:
        return cost(shape.profiled_us, Basis.MEASURED)
    aiter_us = trusted_us(aiter_row) if aiter_row else None
    if aiter_row and aiter_us:
        return cost(aiter_us * _time_ratio(aiter_row, problem, device), Basis.BORROWED)
    if scaled_us is not None:
        return cost(scaled_us, Basis.BORROWED)
    return cost(typical_us(problem, device), Basis.PREDICTED)


def _todays_kernel(row: Row) -> _TimedKernel | None:
    """Returns what a row records of today's kernel, or None if it has no plausible time for it."""
    time_us = trusted_us(row)
    if not time_us:
        return None
    if row.is_imported:
        return _TimedKernel(time_us, KernelOwner.AITER)
    if not row.baseline_us:
        return None
    owner = KernelOwner.AITER if row["baseline"].startswith("aiter ") else KernelOwner.DEFAULT
    return _TimedKernel(row.baseline_us, owner)


def _nearest_row(series: Series, size: int) -> Row | None:
    """Returns the row whose size is nearest by ratio, so 48 is nearer to 64 than to 32."""
    index = bisect.bisect_left(series.rows, size, key=lambda row: row.problem.size)
    neighbours = series.rows[max(0, index - 1) : index + 1]
    if not neighbours:
        return None
    nearest = min(neighbours, key=lambda row: abs(math.log(row.problem.size / size)))
    return series.at(nearest.problem.size)[0]  # of several rows at one size, the preferred is first


def _is_from_another_card(row: Row, device: Device) -> bool:
    """Returns whether the row was timed on another GPU model that shares the device's tables."""
    return row.card not in ("", card_model(device.card))


def _is_exact(row: Row, problem: Problem, device: Device) -> bool:
    """Returns whether we timed the row ourselves, at this size and on this model of GPU."""
    if row.is_imported or _is_from_another_card(row, device):
        return False
    return row.problem.size == problem.size


def _time_ratio(row: Row, problem: Problem, device: Device) -> float:
    """Returns the factor that scales a row's time to the problem's size and to `device`."""
    timed_on = device
    if _is_from_another_card(row, device):
        timed_on = describe(*row.device_key, row["card"])
    return typical_us(problem, device) / typical_us(problem.resized(row.problem.size), timed_on)


def is_counted(shape: Shape) -> bool:
    """Returns whether a shape's time counts towards its forward pass.

    Two kinds of shape run instead of other shapes, so counting them would count a layer twice:

    - The variant of a layer that only the first GPU runs, such as the variant that adds the bias.
    - Latent attention's `kv_b` (`MLA_PREFILL_LAYER`) in a batch of up to `MAX_SEQUENCES` tokens.
      Such a batch is assumed to be decoding, and only a prefill runs `kv_b`.
    """
    is_first_gpu_variant = shape.layer.endswith(FIRST_GPU)
    is_kv_b_in_decode = shape.layer == MLA_PREFILL_LAYER and shape.tokens <= MAX_SEQUENCES
    return not (is_first_gpu_variant or is_kv_b_in_decode)


def passes(shapes: Sequence[Shape], *, is_bucketed: bool) -> dict[int, list[Shape]]:
    """Returns the shapes that run at each token count, the smallest count first.

    Args:
        shapes: The shapes of one workload.
        is_bucketed: Whether the shapes' sizes were rounded up, as in a shape list. Such a list may
            have GEMMs at 48 tokens, but its MoE layer only at 64, to which 48 was rounded. The
            pass of 48 tokens then gets the MoE layer too.
    """
    by_tokens = grouped(sorted(shapes, key=_tokens), _tokens)
    if is_bucketed:
        by_layer = grouped(sorted(shapes, key=_size), lambda s: (s.problem.op, s.problem.series))
        # Each pass is put together again, from the shape that each layer has for its tokens.
        for tokens in by_tokens:
            matches = [_layer_at(listed, tokens) for listed in by_layer.values()]
            by_tokens[tokens] = [shape for shape in matches if shape]
    counted_by_tokens = {}
    for tokens, pass_shapes in by_tokens.items():
        counted = [shape for shape in pass_shapes if is_counted(shape)]
        if counted:
            counted_by_tokens[tokens] = counted
    return counted_by_tokens


def _layer_at(listed: list[Shape], tokens: int) -> Shape | None:
    """Returns a layer's shape at `tokens`, or None if the layer does not run at that count.

    `listed` has the layer's shapes, sorted by size. The layer is taken to run at 48 tokens if it is
    listed at any size from 48 to 64, since that size may be 48 rounded up.
    """
    index = bisect.bisect_left(listed, tokens, key=_size)
    if index == len(listed) or _size(listed[index]) > next_power_of_two(tokens):
        return None
    shape = listed[index]
    return shape if _size(shape) == tokens else shape.resized(tokens)


def _tokens(shape: Shape) -> int:
    return shape.tokens


def _size(shape: Shape) -> int:
    return shape.problem.size
