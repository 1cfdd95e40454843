"""Estimates a call's time today and with our tables, and groups calls into forward passes."""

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
from tuner.shapes.shape import EXPANDED, FIRST_GPU, MAX_SEQUENCES, Shape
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
    """Nothing was timed: it is what a tuned kernel typically takes."""


class KernelOwner(StrEnum):
    """The party whose kernel runs a shape."""

    OURS = "ours"
    AITER = "AITER"
    DEFAULT = "default"


@dataclass(frozen=True)
class Cost:
    """Holds a call's time today and tuned. The two differ only if both come from timings."""

    today_us: float
    today: KernelOwner
    tuned_us: float
    tuned: KernelOwner
    basis: Basis


class _Efficiency(NamedTuple):
    fixed_us: float
    compute: float
    """The share of the datasheet's matrix rate that is reached."""
    memory: float
    """The share of the datasheet's bandwidth that is reached."""


# By vendor, for MoE layers and for other ops. Fitted to AITER's tables and to our H100 tables;
# `scripts/bench estimate` gives the error.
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
    return fixed_us + compute_us / compute + problem.traffic_bytes / device.bytes_per_us / memory


def cost_of(finding: ShapeAnswer, lookup: Lookup) -> Cost | None:
    """Returns the times of a shape, or None for a type that the device lacks.

    A row that an export holds back still records how long its baseline took.
    """
    shape, serving = finding.shape, finding.row if finding.is_covered else None
    if shape.problem.dtype not in lookup.device.architecture.flops_per_clock:
        return None
    if serving and not serving.is_imported:
        return _of_own_row(shape, serving, lookup.device)
    problem, device = shape.problem, lookup.device
    nearest = _nearest(lookup.series(problem), problem.size)
    raced = nearest and _rival(nearest)
    kernel = KernelOwner.AITER if serving else raced[1] if raced else KernelOwner.DEFAULT
    is_race_exact = nearest and raced and raced[1] is kernel and _is_exact(nearest, problem, device)
    if shape.profiled_us and not is_race_exact:
        time_us, basis = shape.profiled_us, Basis.MEASURED
    elif serving and not is_race_exact and (shipped_us := trusted_us(serving)):
        time_us, basis = shipped_us * _scale(serving, problem, device), Basis.BORROWED
    elif nearest and raced and raced[1] is kernel:
        time_us = raced[0] * _scale(nearest, problem, device)
        basis = Basis.MEASURED if is_race_exact else Basis.BORROWED
    else:
        time_us, basis = typical_us(problem, device), Basis.PREDICTED
    return Cost(time_us, kernel, time_us, kernel, basis)


def _of_own_row(shape: Shape, row: Row, device: Device) -> Cost:
    scale = _scale(row, shape.problem, device)
    basis = Basis.MEASURED if _is_exact(row, shape.problem, device) else Basis.BORROWED
    tuned_us = (row.time_us or 0) * scale
    if raced := _rival(row):
        return Cost(raced[0] * scale, raced[1], tuned_us, KernelOwner.OURS, basis)
    return Cost(
        shape.profiled_us or tuned_us, KernelOwner.DEFAULT, tuned_us, KernelOwner.OURS, basis
    )


def _rival(row: Row) -> tuple[float, KernelOwner] | None:
    """Returns the time and the owner of the kernel that runs without our tables at a row's size."""
    if not (time_us := trusted_us(row)):
        return None
    if row.is_imported:
        return time_us, KernelOwner.AITER
    kernel = KernelOwner.AITER if row["baseline"].startswith("aiter ") else KernelOwner.DEFAULT
    return (row.baseline_us, kernel) if row.baseline_us else None


def _nearest(series: Series, size: int) -> Row | None:
    place = bisect.bisect_left(series.rows, size, key=lambda row: row.problem.size)
    sizes = [row.problem.size for row in series.rows[max(0, place - 1) : place + 1]]
    nearest = min(sizes, key=lambda other: abs(math.log(other / size)), default=None)
    return series.at(nearest)[0] if nearest else None


def _is_of_sibling(row: Row, device: Device) -> bool:
    return row.card not in ("", card_model(device.card))


def _is_exact(row: Row, problem: Problem, device: Device) -> bool:
    return row.problem.size == problem.size and not (row.is_imported or _is_of_sibling(row, device))


def _scale(row: Row, problem: Problem, device: Device) -> float:
    """Returns how much longer the problem takes here than the row took where it was timed."""
    timed_on = describe(*row.device_key, row["card"]) if _is_of_sibling(row, device) else device
    return typical_us(problem, device) / typical_us(problem.resized(row.problem.size), timed_on)


def is_counted(shape: Shape) -> bool:
    """Returns whether a shape's time counts towards its forward pass.

    Two kinds of shape are alternatives to others, and would be counted twice. One is the first
    GPU's variant of a layer. The other is `kv_b` at up to `MAX_SEQUENCES` tokens, where a batch is
    taken to be decoding.
    """
    is_short_prefill = shape.layer == EXPANDED and shape.tokens <= MAX_SEQUENCES
    return not (is_short_prefill or shape.layer.endswith(FIRST_GPU))


def passes(shapes: Sequence[Shape], *, is_bucketed: bool) -> dict[int, list[Shape]]:
    """Returns the shapes that run at each token count, the smallest count first.

    Args:
        shapes: The shapes of one workload.
        is_bucketed: Whether a shape also stands for the smaller sizes in its bucket. In a shape
            list, for example, the MoE layer at 64 tokens belongs in the pass with the GEMMs at 48.
    """
    by_size = grouped(sorted(shapes, key=_tokens), _tokens)
    if is_bucketed:
        by_series = grouped(sorted(shapes, key=_size), lambda s: (s.problem.op, s.problem.series))
        by_size = {
            tokens: [shape for series in by_series.values() for shape in _at(series, tokens)]
            for tokens in by_size
        }
    counted = {tokens: list(filter(is_counted, same)) for tokens, same in by_size.items()}
    return {tokens: same for tokens, same in counted.items() if same}


def _at(series: list[Shape], tokens: int) -> list[Shape]:
    place = bisect.bisect_left(series, tokens, key=_size)
    return [
        shape if _size(shape) == tokens else shape.resized(tokens)
        for shape in series[place : place + 1]
        if _size(shape) <= next_power_of_two(tokens)
    ]


def _tokens(shape: Shape) -> int:
    return shape.tokens


def _size(shape: Shape) -> int:
    return shape.problem.size
