"""Computes and prints the result of `tune coverage`: which of a model's shapes have a tuned row.

Each shape is looked up as its consumer would look it up. The answer has a *tier*: `exact` for a row
of the same size, `padded` for the row of a larger size, `default` for no row, and so on. The
answers are grouped by series, which is one layer at all its sizes. For the shapes without a row,
the result lists the *buckets* to tune: the rounded sizes whose rows would cover them.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from tuner.devices import Device
from tuner.grouping import grouped
from tuner.shapes.costs import cost_of, is_counted
from tuner.shapes.lookups import Lookup, Obstacle, ShapeAnswer
from tuner.shapes.routed_lookups import lookup_for
from tuner.shapes.shape import MAX_SEQUENCES, Shape, distinct, in_bucket, series_title
from tuner.tables.reading import gc_paused
from tuner.tabletools.explain import abridged, hints, near_series
from tuner.values import counted

MAX_REMARKS = 3


@dataclass(frozen=True)
class SeriesCoverage:
    """The coverage of one layer's sizes.

    If a server sends some sizes of the layer to another op (another route), those sizes have a
    `SeriesCoverage` of their own.
    """

    answers: list[ShapeAnswer]
    """The lookup's answer for each size."""
    obstacle: Obstacle | None = None
    """Why tuning cannot help this series, for example because its kernel reads no table."""
    missing: Sequence[Shape] = ()
    """The buckets to tune."""
    other_devices: Sequence[str] = ()
    """The other devices that have rows for the series, if this device has none."""
    near: Sequence[str] = ()
    """Series that do have rows and differ only slightly, which hints at a wrong flag."""

    def lines(self, device: Device) -> Iterator[str]:
        """Yields the printed report: a title, the sizes in each tier, and what is missing."""
        first = self.answers[0].shape
        axis = first.problem.axis
        title = series_title(first.problem)
        yield f"{title} ({first.layer})" if first.layer else title
        if first.route and first.route.consumer:
            yield f"  route: {first.route.server_op}"
        for tier, answers in grouped(self.answers, lambda answer: answer.tier).items():
            sizes = [answer.shape.problem.size for answer in answers]
            yield f"  {tier}: {axis}={abridged(sizes)}"
            remarks = dict.fromkeys(answer.remark for answer in answers if answer.remark)
            yield from (f"    {remark}" for remark in list(remarks)[:MAX_REMARKS])
        if self.obstacle:
            yield f"  {self.obstacle}"
        if self.missing:
            sizes = [shape.problem.size for shape in self.missing]
            yield f"  missing: {axis}={abridged(sizes)}"
        yield from (f"  {hint}" for hint in hints(device, self.other_devices, self.near))


@dataclass(frozen=True)
class Coverage:
    """Holds the result of `tune coverage` for one card, with an entry for each series."""

    lookup: Lookup
    series: list[SeriesCoverage]

    @property
    def missing(self) -> list[Shape]:
        """The buckets to tune, for all series."""
        return distinct(shape for series in self.series for shape in series.missing)

    @property
    def is_routed(self) -> bool:
        """Whether the shapes say which op vLLM or SGLang calls for them."""
        return any(series.answers[0].shape.route for series in self.series)

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """A frame with a line for each shape.

        A shape is `covered` if a tuned row runs it, and `coverable` if it is covered or tuning
        could cover it. `us` is the estimated time of all the shape's calls.
        """
        records = []
        for series in self.series:
            for answer in series.answers:
                is_coverable = answer.is_covered or not series.obstacle
                is_decode = answer.shape.tokens <= MAX_SEQUENCES  # a larger batch is a prefill
                time_us = self._time_us(answer)
                records.append((answer.tier, answer.is_covered, is_coverable, is_decode, time_us))
        return pd.DataFrame(records, columns=["tier", "covered", "coverable", "is_decode", "us"])

    def totals(self) -> dict[str, Any]:
        """Returns the counts of shapes, and the shares of their time that tuned rows serve.

        `total` counts only the coverable shapes, but a share is of the time of all shapes. It is
        None if that time is unknown. `reachable_time_share` is the share after everything is tuned.
        """
        frame = self.frame

        def time_share(shapes: pd.DataFrame, column: str) -> float | None:
            """Returns the share of the time that goes to the shapes whose `column` is true."""
            total_us = shapes.us.sum()
            return shapes.us[shapes[column]].sum() / total_us if total_us else None

        return {
            "covered": int(frame.covered.sum()),
            "total": int(frame.coverable.sum()),
            "tiers": frame.tier.value_counts().to_dict(),
            "time_share": time_share(frame, "covered"),
            "reachable_time_share": time_share(frame, "coverable"),
            "decode_time_share": time_share(frame[frame.is_decode], "covered"),
            "prefill_time_share": time_share(frame[~frame.is_decode], "covered"),
        }

    def lines(self) -> Iterator[str]:
        """Yields the printed report: each series, and then the totals."""
        yield f"On {self.lookup.device.folder}:"
        for series in self.series:
            yield from series.lines(self.lookup.device)
        totals = self.totals()
        covered, total = totals["covered"], totals["total"]
        if total:
            counts = self.frame.tier[self.frame.coverable].value_counts().items()
            tiers = ", ".join(f"{count:,} {tier}" for tier, count in counts)
            share = _percent(covered / total)
            yield f"Tuned rows serve {covered:,} of {counted(total, 'shape')} ({share}): {tiers}."
        uncoverable = len(self.frame) - total
        if uncoverable:
            yield f"Shapes that no row can serve, for the causes above: {uncoverable:,}."
        if total and totals["time_share"] is not None:
            decode, prefill = totals["decode_time_share"], totals["prefill_time_share"]
            parts = ""
            if decode is not None and prefill is not None:
                parts = f": {_percent(decode)} up to {MAX_SEQUENCES:,} tokens"
                parts += f", {_percent(prefill)} above"
            yield f"They serve {_percent(totals['time_share'])} of the estimated time{parts}."
        if uncoverable and totals["time_share"] is not None and self.is_routed:
            share = _percent(totals["reachable_time_share"])
            yield f"The calls that a row could serve take {share} of the estimated time."

    def document(self) -> dict[str, Any]:
        """Returns the report for `--json`."""
        shapes = [
            {
                **answer.shape.document(),
                "tier": answer.tier,
                "row_size": answer.row.problem.size if answer.row else None,
                "place": answer.row.place if answer.row else None,
                "remark": answer.remark,
                "obstacle": str(series.obstacle or ""),
                "other_devices": series.other_devices,
                "near": series.near,
            }
            for series in self.series
            for answer in series.answers
        ]
        missing = [shape.document() for shape in self.missing]
        device = self.lookup.device.folder
        return {"device": device, **self.totals(), "shapes": shapes, "missing": missing}

    def _time_us(self, answer: ShapeAnswer) -> float:
        """Estimates the time of all calls of a shape.

        The result is 0 if there is no estimate. It is also 0 for a shape that runs in place of
        another, such as a layer that has a bias only on the first GPU, so that only one counts.
        """
        shape = answer.shape
        # Estimating a MoE size is slow, because its routing is simulated, and a log can hold
        # thousands of sizes. So the estimate is for the rounded size, which many shapes share.
        rounded = replace(shape, problem=shape.problem.lookup_shape(self.lookup.device))
        cost = cost_of(replace(answer, shape=rounded), lookup_for(self.lookup, shape.route))
        return cost.tuned_us * shape.calls if cost and is_counted(shape) else 0


@gc_paused()  # pauses the garbage collector while the tables are read
def coverage(shapes: Iterable[Shape], lookup: Lookup) -> Coverage:
    """Looks up each shape, and returns what serves it or is missing. It builds nothing."""
    device = lookup.device
    # `with_device_defaults` fills in the defaults that depend on the device, which can make two
    # shapes equal.
    shapes = distinct(
        replace(shape, problem=shape.problem.with_device_defaults(device)) for shape in shapes
    )
    by_series = grouped(shapes, lambda shape: (shape.problem.op, shape.problem.series, shape.route))
    results = []
    for (_, _, route), members in by_series.items():
        results.append(_cover(members, lookup_for(lookup, route)))
    return Coverage(lookup, results)


def _cover(shapes: list[Shape], lookup: Lookup) -> SeriesCoverage:
    """Looks up each size of one series, and finds the buckets that still have to be tuned."""
    shapes = sorted(shapes, key=lambda shape: shape.problem.size)
    problem = shapes[0].problem
    answers = [lookup.find(shape) for shape in shapes]
    # A settled shape is not missed: it was tuned, and tuning it again would give no usable row.
    missed = {
        answer.shape.problem.size: answer.shape
        for answer in answers
        if not answer.is_covered and not answer.is_settled
    }
    if not missed:
        return SeriesCoverage(answers)
    obstacle = lookup.obstacle(problem)
    # An obstacle may concern only another consumer, as when dispatch can use a row that cannot be
    # exported to AITER. The shapes are then still worth tuning.
    if obstacle and lookup.is_blocked_by(obstacle):
        return SeriesCoverage(answers, obstacle)
    missing = _buckets_to_tune(shapes[0], missed, lookup)
    if lookup.series(problem).rows:
        return SeriesCoverage(answers, missing=missing)
    # The series has no row at any size, so look for signs of a wrong --target or a wrong flag.
    elsewhere = lookup.other_devices(problem)
    near = near_series(lookup.consumer, lookup.tables, problem, lookup.device)
    return SeriesCoverage(answers, missing=missing, other_devices=elsewhere, near=near)


def _buckets_to_tune(example: Shape, missed: dict[int, Shape], lookup: Lookup) -> list[Shape]:
    """Returns the shapes whose rows would serve the `missed` sizes of the series of `example`."""
    # This maps each missed size to the size to tune, such as 100 to 128. A size that is larger than
    # every bucket maps to None, and is tuned unrounded.
    bucket_by_size = lookup.buckets(example.problem, missed)
    by_bucket = {bucket or size: missed[size] for size, bucket in bucket_by_size.items()}
    buckets = [shape.resized(bucket) for bucket, shape in sorted(by_bucket.items())]
    if example.route:
        return buckets
    # The shapes are not a server's calls, so round them as `tune`'s own runtime does. That also
    # rounds sizes other than the series' axis, such as attention's batch.
    return [replace(shape, problem=in_bucket(shape.problem)) for shape in buckets]


def _percent(share: float) -> str:
    """Formats a share. It is rounded down, so that 100% means all."""
    return f"{int(round(100 * share, 9))}%"
