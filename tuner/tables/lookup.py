"""Chooses the table row that dispatch runs for a size, such as M = 40. It opens no file.

The rows come from one series: the shapes that differ only in that size. The bucket of M = 40 is
the sizes from 40 up to the next power of two, 64, and a row in the bucket is used as it is.

If the bucket has no usable row, lookup borrows the kernel of the nearest row below or above. That
kernel must be expected to beat the default, which is the kernel that runs without a row. Neither
was timed at M = 40, so both are estimated:

- `_scaled_us` scales the row's time to M = 40, with the kernel's cost model.
- `_default_us` starts from the baselines of nearby rows, which are the default's measured times.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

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
from tuner.values import next_power_of_two, round_up

# Lookup reads at most this many rows on each side, so a long run of unusable rows costs no more.
MAX_ROWS = 8
# For any larger size, kernels are compared at this size, since their times grow alike beyond it.
MAX_COMPARED_SIZE = 2**15
# The exponent of the penalty in `_scaled_us` for a borrowed kernel that suits the new size badly.
# Without the penalty, replays of H100 timings chose a small decode tile where torch was 12% faster.
MISFIT_CAUTION = 0.5
# A borrowed kernel must be expected to beat a measured default by this factor, since both times are
# scaled from other sizes. The margin keeps slower kernels out. In replays of H100 timings, it
# cost 0.3% of the mean speed at untuned sizes.
MIN_BORROWED_GAIN = 1.1
# A row without a baseline is assumed to be this much faster than the default. The figure is a
# search's usual gain on the H100 over the best-ranked kernel, which stands in for the default.
ASSUMED_GAIN = 1.15


class _NearbyRows(NamedTuple):
    """The rows below a size, in its bucket, and above its bucket. Each list is nearest first."""

    below: list[Row]
    bucket: list[Row]
    above: list[Row]


def answers(
    measured: Series,
    predicted: Series,
    size: int,
    device: Device,
    why_unusable: Callable[[Row], Reason | None],
) -> Iterator[Answer]:
    """Yields the rows to try for a size, best first. The caller tries the default after them.

    The order is: measured rows in the bucket, predicted rows in the bucket, and borrowed rows. A
    predicted row is borrowed only if no measured neighbour is usable. An answer that the caller
    should skip has a `reason`, such as a wrong result on record or an implausible time.

    Args:
        measured: The series' rows that were timed on a GPU.
        predicted: The series' rows that only the cost model chose.
        why_unusable: Says why the caller cannot run a row's kernel at this size.
    """

    def answer_for(row: Row, tier: Tier) -> Answer:
        reason = why_unusable(row) or why_refuted(measured, row, size)
        if tier is not Tier.PREDICTED:
            reason = reason or row_error(row)
        return Answer(tier, row.candidate, row, reason)

    def is_usable(tier: Tier, row: Row) -> bool:
        return not answer_for(row, tier).reason

    near_measured = _nearby_rows(measured.rows, size)
    near_predicted = _nearby_rows(predicted.rows, size)
    for row in near_measured.bucket:
        yield answer_for(row, Tier.EXACT if row.problem.size == size else Tier.PADDED)
    for row in near_predicted.bucket:
        yield answer_for(row, Tier.PREDICTED)
    for tier, nearby in ((Tier.BORROWED, near_measured), (Tier.PREDICTED, near_predicted)):
        # Borrow from at most two rows: the nearest usable one below, and the nearest above.
        neighbours = _first_of_each([nearby.below, nearby.above], partial(is_usable, tier))
        if neighbours:
            # The default's time is estimated from the nearest trusted row on each side. Those rows
            # may differ from `neighbours`, because their own kernels need not run here.
            sides = [nearby.below, nearby.bucket + nearby.above]
            baseline_rows = _first_of_each(sides, partial(_is_trusted, tier))
            yield from _borrowed(tier, neighbours, baseline_rows, size, device)
            return


def compared_size(size: int) -> int:
    """Rounds a size up to 1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192 and so on.

    From 64 on, there are four steps for each doubling. Borrowed kernels are compared only at these
    steps, so between two steps the choice changes only at a size that has a row. That lets the C++
    export list the few ranges of sizes that share a choice.
    """
    power_of_two = next_power_of_two(size)
    step = power_of_two if power_of_two <= 16 else max(16, power_of_two // 8)
    return round_up(size, step)


def _nearby_rows(rows: Sequence[Row], size: int) -> _NearbyRows:
    """Returns the rows around `size`, from `rows` that are sorted by size."""
    power_of_two = next_power_of_two(size)
    # `rows[start:end]` is the whole bucket, and `rows[power_start:end]` is at its power of two.
    start = bisect.bisect_left(rows, size, key=_size)
    end = bisect.bisect_right(rows, power_of_two, start, key=_size)
    power_start = bisect.bisect_left(rows, power_of_two, start, end, key=_size)
    # The bucket keeps at most `MAX_ROWS` rows below its power of two. It keeps every row at that
    # power of two, because powers of two are the sizes that get tuned.
    bucket = [*rows[start : min(start + MAX_ROWS, power_start)], *rows[power_start:end]]
    below = sorted(rows[max(0, start - MAX_ROWS) : start], key=_size, reverse=True)
    above = list(rows[end : end + MAX_ROWS])
    return _NearbyRows(below, bucket, above)


def _borrowed(
    tier: Tier, neighbours: list[Row], baseline_rows: list[Row], size: int, device: Device
) -> Iterator[Answer]:
    """Yields an answer for each of the `neighbours`, with the fastest first.

    If the default may be faster than a neighbour, the answer gets a `reason`, so that the caller
    skips it. The default's time is estimated from `baseline_rows`. A neighbour whose kernel is the
    default is left out, since the caller tries the default anyway.
    """
    size_limit = max(MAX_COMPARED_SIZE, *map(_size, neighbours))
    rounded_size = min(compared_size(size), size_limit)
    default_us = _default_us(baseline_rows, rounded_size, device)
    is_default_measured = any(row.baseline_us for row in baseline_rows)
    margin = MIN_BORROWED_GAIN if is_default_measured else 1
    estimates = []
    for row in neighbours:
        if registry.family_of(row.problem, device, row.candidate).role is not Role.DEFAULT:
            estimates.append((_scaled_us(row, rounded_size, device), row))
    for time_us, row in sorted(estimates, key=lambda pair: pair[0]):
        answer = Answer(tier, row.candidate, row)
        if time_us * margin >= default_us:
            text = f"at this size it may take {time_us / default_us:.2f}x the default's time"
            answer = replace(answer, reason=Reason(SLOWER_THAN_DEFAULT, text))
        yield answer


def _scaled_us(row: Row, size: int, device: Device) -> float:
    """Returns the time that a row's kernel is expected to take at another size.

    Suppose that the cost model's time for the kernel grows 8-fold from the row's size to `size`,
    while a rough estimate for a library's kernel only doubles. The row's time is then multiplied by
    8. The kernel also suits `size` badly, by a misfit of 8 / 2 = 4, so the time is multiplied again
    by the penalty `4 ** MISFIT_CAUTION`.
    """
    problem = row.problem
    kernel_us = partial(_estimate_us, problem, device, row.candidate)
    library_us = partial(library_estimate_us, device=device)
    kernel_growth = kernel_us(size) / kernel_us(problem.size)
    library_growth = library_us(problem.resized(size)) / library_us(problem)
    misfit = kernel_growth / library_growth
    scale: float = kernel_growth * max(1, misfit) ** MISFIT_CAUTION
    if size < problem.size:
        scale = min(scale, 1)  # a smaller size never takes longer than the row's size
    return _time_us(row, device) * scale


def _default_us(rows: list[Row], size: int, device: Device) -> float:
    """Estimates the default's time at `size`, from the baselines of one or two nearby rows.

    `library_estimate_us` gives a rough time for any size. Each baseline corrects that estimate: a
    baseline of 30 us, where the estimate is 20 us, is a slowdown of 1.5.
    """
    low, high = rows[0].problem, rows[-1].problem
    estimate_us = library_estimate_us(low.resized(size), device)
    slowdowns = [
        _baseline_us(row, device) / library_estimate_us(row.problem, device) for row in rows
    ]
    if low.size < high.size:
        # Interpolate between the two slowdowns, with sizes and slowdowns on logarithmic scales.
        high_weight = min(1, math.log(size / low.size) / math.log(high.size / low.size))
        return float(estimate_us * slowdowns[0] ** (1 - high_weight) * slowdowns[1] ** high_weight)
    return _extrapolated_us(low, slowdowns[0], estimate_us, device)


def _extrapolated_us(timed: Problem, slowdown: float, estimate_us: float, device: Device) -> float:
    """Estimates the default's time at a new size, from its `slowdown` at one `timed` shape.

    Say that the default took 40 us where the rough estimate was 10 us, so `slowdown` is 4. At the
    new size the rough estimate, `estimate_us`, is 20 us more. The result is 40 us + 20 us x factor.

    The factor is 4 if the timed shape is all arithmetic, 2 if half of it is, and 1 if none is. A
    default that is slow with little arithmetic probably has a fixed overhead, which does not grow.
    """
    timed_estimate_us = library_estimate_us(timed, device)
    measured_us = slowdown * timed_estimate_us
    # The rough time assumes that a library reaches `ROOFLINE_SHARE` of the peak rate.
    arithmetic_us = timed.flops / device.flops_per_us(timed.dtype) / ROOFLINE_SHARE
    arithmetic_share = arithmetic_us / timed_estimate_us
    # A default that was faster than its estimate keeps its whole advantage.
    slowdown_of_change = min(slowdown, slowdown**arithmetic_share)
    return float(measured_us + (estimate_us - timed_estimate_us) * slowdown_of_change)


def _baseline_us(row: Row, device: Device) -> float:
    """Returns the default's time at the row's size, or a guess if the row has no baseline."""
    if row.baseline_us:
        return row.baseline_us
    # Assume no gain for a vendor library's kernel, since the default is such a kernel too.
    gain = 1 if row["backend"] == "vendor" else ASSUMED_GAIN
    return _time_us(row, device) * gain


def _time_us(row: Row, device: Device) -> float:
    """Returns the row's measured time, or else its predicted time, or else a rough estimate."""
    if measured_us := row.time_us:
        return measured_us
    predicted_us = row.number("predicted_us") or 0
    if 0 < predicted_us < math.inf:
        return predicted_us
    return library_estimate_us(row.problem, device)


@lru_cache(maxsize=4096)
def _estimate_us(problem: Problem, device: Device, candidate: Candidate, size: int) -> float:
    """Returns the cost model's time for `candidate` on `problem` resized to `size`."""
    family = registry.family_of(problem, device, candidate)
    return family.expected_us(problem.resized(size), device, candidate)


def _is_trusted(tier: Tier, row: Row) -> bool:
    """Returns whether a row's figures are plausible. A prediction has no measurement to check."""
    return tier is Tier.PREDICTED or not row_error(row)


def _first_of_each(sides: Iterable[list[Row]], accepts: Callable[[Row], bool]) -> list[Row]:
    """Returns the first accepted row of each side. A side without such a row is left out."""
    firsts = []
    for side in sides:
        for row in side:
            if accepts(row):
                firsts.append(row)
                break
    return firsts


def _size(row: Row) -> int:
    return row.problem.size
