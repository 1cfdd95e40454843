"""Chooses which row of a series serves a size in dispatch, and says why. It opens no file.

A size's bucket reaches up to the next power of two, and a row in the bucket serves the size.
Otherwise the nearest row on either side competes with the default. Each row's measured time is
scaled to the size by its family's cost model, and the default's time is interpolated from the
rows' baselines.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tuner.devices import Device
from tuner.errors import Reason
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Role
from tuner.kernels.library import ROOFLINE_SHARE, library_estimate_us
from tuner.ops.problem import Problem
from tuner.tables.answer import SLOWER_THAN_DEFAULT, Answer, Tier, why_refuted
from tuner.tables.row import Row
from tuner.tables.series import Series
from tuner.tables.trust import row_error
from tuner.values import next_power_of_two

# Lookup reads at most this many rows on each side, so a long run of unusable rows costs no more.
MAX_ROWS = 8
# Kernels are compared at this size for any larger one, since by then they scale alike.
MAX_COMPARED_SIZE = 2**15
# If the model says that a kernel's time grows r times as much as a library's, with r over 1, its
# scaled time is also multiplied by `r ** MISFIT_CAUTION`. Without this, replays of H100 timings
# chose a decode tile where torch was 12% faster.
MISFIT_CAUTION = 0.5
# A borrowed kernel must be expected to beat a measured default by this factor, since both times are
# scaled from other sizes. In replays of H100 timings, it costs 0.3% at untuned sizes.
MIN_BORROWED_GAIN = 1.1
# A row without a baseline is taken to gain this much over the default. On the H100, a search gains
# about this much over a ranking's leader.
ASSUMED_GAIN = 1.15


def answers(
    measured: Series,
    predicted: Series,
    size: int,
    device: Device,
    why_unusable: Callable[[Row], Reason | None],
) -> Iterator[Answer]:
    """Yields the rows that lookup considers for a size, in its order, up to the default.

    Args:
        why_unusable: Says why the caller cannot run a row's kernel at this size.
    """

    def judge(row: Row, tier: Tier) -> Answer:
        reason = why_unusable(row) or why_refuted(measured, row, size)
        if tier is not Tier.PREDICTED:
            reason = reason or row_error(row)
        return Answer(tier, row.candidate, row, reason)

    around_measured, around_predicted = _around(measured.rows, size), _around(predicted.rows, size)
    for row in around_measured[1]:
        yield judge(row, Tier.EXACT if row.problem.size == size else Tier.PADDED)
    for row in around_predicted[1]:
        yield judge(row, Tier.PREDICTED)
    for tier, (below, bucket, above) in (
        (Tier.BORROWED, around_measured),
        (Tier.PREDICTED, around_predicted),
    ):
        # `neighbours` is the nearest usable row on each side of the bucket. `believed` gives the
        # rows from whose baselines the default's time is estimated, even if they cannot run here.
        usable = ((row for row in side if not judge(row, tier).reason) for side in (below, above))
        if neighbours := _firsts(usable):
            believed = (
                (row for row in side if tier is Tier.PREDICTED or not row_error(row))
                for side in (below, bucket + above)
            )
            yield from _borrowed(tier, neighbours, _firsts(believed), size, device)
            return


def compared_size(size: int) -> int:
    """Rounds a size up to 1, 2, 4, 8 or 16, and from there to four steps for each doubling.

    Borrowed kernels are compared only at these steps. Between two steps, the choice therefore
    changes only where there is a row.
    """
    bucket = next_power_of_two(size)
    step = max(bucket // 8, min(bucket, 16))
    return -(-size // step) * step


def _around(rows: Sequence[Row], size: int) -> tuple[list[Row], list[Row], list[Row]]:
    """Returns the rows below the size's bucket, in it, and above it, each nearest first."""
    top = next_power_of_two(size)
    start = bisect.bisect_left(rows, size, key=_size)
    end = bisect.bisect_right(rows, top, start, key=_size)
    # The power of two is what gets tuned, so its rows are always among those in the bucket.
    top_start = bisect.bisect_left(rows, top, start, end, key=_size)
    bucket = [*rows[start : min(start + MAX_ROWS, top_start)], *rows[top_start:end]]
    below = sorted(rows[max(0, start - MAX_ROWS) : start], key=_size, reverse=True)
    return below, bucket, list(rows[end : end + MAX_ROWS])


def _borrowed(
    tier: Tier, neighbours: list[Row], nearest: list[Row], size: int, device: Device
) -> Iterator[Answer]:
    """Yields the neighbouring rows, fastest first, and marks any that the default may beat.

    The default's time is estimated from the baselines of the rows in `nearest`.
    """
    size = min(compared_size(size), max(MAX_COMPARED_SIZE, *map(_size, neighbours)))
    default_us = _default_us(nearest, size, device)
    margin = MIN_BORROWED_GAIN if any(row.baseline_us for row in nearest) else 1
    timed = []
    for row in neighbours:
        if registry.family_of(row.problem, device, row.candidate).role is not Role.DEFAULT:
            timed.append((_scaled_us(row, size, device), row))
    for time_us, row in sorted(timed, key=lambda pair: pair[0]):
        answer = Answer(tier, row.candidate, row)
        if time_us * margin >= default_us:
            text = f"at this size it may take {time_us / default_us:.2f}x the default's time"
            answer = replace(answer, reason=Reason(SLOWER_THAN_DEFAULT, text))
        yield answer


def _scaled_us(row: Row, size: int, device: Device) -> float:
    """Returns the time that a row's kernel is expected to take at another size."""
    problem, usual = row.problem, functools.partial(library_estimate_us, device=device)
    estimate = functools.partial(_estimate_us, problem, device, row.candidate)
    growth = estimate(size) / estimate(problem.size)
    misfit = growth / (usual(problem.resized(size)) / usual(problem))
    caution: float = max(1, misfit) ** MISFIT_CAUTION
    return _time_us(row, device) * min(growth * caution, 1 if size < problem.size else math.inf)


def _default_us(rows: list[Row], size: int, device: Device) -> float:
    """Estimates the default's time at `size`, from the baselines of one or two nearby rows."""
    low, high = rows[0].problem, rows[-1].problem
    usual_us = library_estimate_us(low.resized(size), device)
    factors = [_baseline_us(row, device) / library_estimate_us(row.problem, device) for row in rows]
    if low.size < high.size:
        share = min(1, math.log(size / low.size) / math.log(high.size / low.size))
        return float(usual_us * factors[0] ** (1 - share) * factors[1] ** share)
    # Where arithmetic is little of the time, a slow default is taken to have a fixed overhead.
    own_us, factor = library_estimate_us(low, device), factors[0]
    arithmetic = low.flops / device.flops_per_us(low.dtype) / ROOFLINE_SHARE / own_us
    return float(factor * own_us + (usual_us - own_us) * min(factor, factor**arithmetic))


def _baseline_us(row: Row, device: Device) -> float:
    if row.baseline_us:
        return row.baseline_us
    return _time_us(row, device) * (1 if row["backend"] == "vendor" else ASSUMED_GAIN)


def _time_us(row: Row, device: Device) -> float:
    """Returns the row's measured time, or else its predicted time."""
    predicted_us = row.number("predicted_us") or 0
    known_us = row.time_us or (predicted_us if 0 < predicted_us < math.inf else None)
    return known_us or library_estimate_us(row.problem, device)


@functools.lru_cache(maxsize=4096)
def _estimate_us(problem: Problem, device: Device, candidate: Candidate, size: int) -> float:
    family = registry.family_of(problem, device, candidate)
    return family.expected_us(problem.resized(size), device, candidate)


def _firsts(sides: Iterable[Iterator[Row]]) -> list[Row]:
    return [row for side in sides if (row := next(side, None))]


def _size(row: Row) -> int:
    return row.problem.size
