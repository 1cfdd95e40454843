"""Computes and prints the result of `tune coverage`: which of a model's shapes have a tuned row.

Each shape gets a *tier*, which says how the lookup answers it, such as `exact`, `padded` or
`default`. The shapes are grouped into *series*, which are the sizes of one layer. For the shapes
without a row, the result lists the *buckets*: the rounded sizes whose rows would cover them.
A shape's *route*, if it has one, is the op that vLLM or SGLang calls for it, and that op's table.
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
from tuner.tables.reading import bulk
from tuner.tabletools.explain import abridged, hints, near_series
from tuner.values import counted

MAX_REMARKS = 3


@dataclass(frozen=True)
class SeriesCoverage:
    """The coverage of the sizes of one layer that the server sends to the same kernel."""

    findings: list[ShapeAnswer]
    """The lookup's answer for each size."""
    obstacle: Obstacle | None = None
    """Why tuning cannot help this series, for example because its kernel reads no table."""
    missing: Sequence[Shape] = ()
    """The buckets to tune."""
    other_devices: Sequence[str] = ()
    """The other devices that have rows for the series, if this device has none."""
    near: Sequence[str] = ()
    """Similar series that do have rows, which hint at a wrong flag."""

    def lines(self, device: Device) -> Iterator[str]:
        first = self.findings[0].shape
        axis = first.problem.axis
        title = series_title(first.problem)
        yield f"{title} ({first.layer})" if first.layer else title
        if first.route and first.route.consumer:
            yield f"  route: {first.route.today}"
        for tier, findings in grouped(self.findings, lambda finding: finding.tier).items():
            sizes = [finding.shape.problem.size for finding in findings]
            yield f"  {tier}: {axis}={abridged(sizes)}"
            remarks = dict.fromkeys(finding.remark for finding in findings if finding.remark)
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
        return distinct(shape for series in self.series for shape in series.missing)

    @property
    def is_routed(self) -> bool:
        return any(series.findings[0].shape.route for series in self.series)

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """A frame with a line for each shape.

        A shape is `covered` if a tuned row runs it, and `coverable` if it is covered or tuning
        could cover it. `us` is the estimated time of all the shape's calls.
        """
        records = []
        for series in self.series:
            for finding in series.findings:
                is_coverable = finding.is_covered or not series.obstacle
                is_decode = finding.shape.tokens <= MAX_SEQUENCES
                time_us = self._time_us(finding)
                records.append((finding.tier, finding.is_covered, is_coverable, is_decode, time_us))
        return pd.DataFrame(records, columns=["tier", "covered", "coverable", "is_decode", "us"])

    def totals(self) -> dict[str, Any]:
        """Returns the counts and the shares of time.

        `total` counts only the shapes that a row could serve. The shares are of the time of all
        shapes, and are None if that time is unknown.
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
        shapes = [
            {
                **finding.shape.document(),
                "tier": finding.tier,
                "row_size": finding.row.problem.size if finding.row else None,
                "place": finding.row.place if finding.row else None,
                "remark": finding.remark,
                "obstacle": str(series.obstacle or ""),
                "other_devices": series.other_devices,
                "near": series.near,
            }
            for series in self.series
            for finding in series.findings
        ]
        missing = [shape.document() for shape in self.missing]
        device = self.lookup.device.folder
        return {"device": device, **self.totals(), "shapes": shapes, "missing": missing}

    def _time_us(self, finding: ShapeAnswer) -> float:
        """Estimates the time of all calls of a shape.

        The result is 0 if there is no estimate, or if the shape is an alternative to another shape,
        so that its time would be counted twice.
        """
        shape = finding.shape
        # Estimating a MoE size is slow, because its routing is simulated, and a log can hold
        # thousands of sizes. So the estimate is for the rounded size, which many shapes share.
        bucket = replace(shape, problem=shape.problem.as_tuned(self.lookup.device))
        cost = cost_of(replace(finding, shape=bucket), lookup_for(self.lookup, shape.route))
        return cost.tuned_us * shape.calls if cost and is_counted(shape) else 0


@bulk()
def coverage(shapes: Iterable[Shape], lookup: Lookup) -> Coverage:
    """Looks up each shape, and returns what serves it or is missing. It builds nothing."""
    device = lookup.device
    shapes = distinct(replace(shape, problem=shape.problem.as_run(device)) for shape in shapes)
    by_series = grouped(shapes, lambda shape: (shape.problem.op, shape.problem.series, shape.route))
    results = []
    for (_, _, route), members in by_series.items():
        results.append(_cover(members, lookup_for(lookup, route)))
    return Coverage(lookup, results)


def _cover(shapes: list[Shape], lookup: Lookup) -> SeriesCoverage:
    """Looks up each size of one series, and finds the buckets that still have to be tuned."""
    shapes = sorted(shapes, key=lambda shape: shape.problem.size)
    problem = shapes[0].problem
    findings = [lookup.find(shape) for shape in shapes]
    # A "settled" shape was tuned, but its row is not used, and tuning it again would not change
    # that.
    missed = {
        finding.shape.problem.size: finding.shape
        for finding in findings
        if not finding.is_covered and not finding.is_settled
    }
    if not missed:
        return SeriesCoverage(findings)
    obstacle = lookup.obstacle(problem)
    if obstacle and lookup.stops_at(obstacle):  # some obstacles affect only another consumer
        return SeriesCoverage(findings, obstacle)
    buckets = lookup.buckets(problem, missed)
    # `buckets` maps each missed size to the size to tune, such as 100 to 128. A size that is larger
    # than every bucket maps to None, and is tuned unrounded.
    by_bucket = {bucket or size: missed[size] for size, bucket in buckets.items()}
    missing = [shape.resized(bucket) for bucket, shape in sorted(by_bucket.items())]
    if not shapes[0].route:
        # Without a route, apply the rounding of `tune`'s own runtime (dispatch), which also covers
        # other sizes, such as attention's batch.
        missing = [replace(shape, problem=in_bucket(shape.problem)) for shape in missing]
    if lookup.series(problem).rows:
        return SeriesCoverage(findings, missing=missing)
    # The series has no row at any size, so look for signs of a wrong --target or a wrong flag.
    elsewhere = lookup.other_devices(problem)
    near = near_series(lookup.consumer, lookup.tables, problem, lookup.device)
    return SeriesCoverage(findings, missing=missing, other_devices=elsewhere, near=near)


def _percent(share: float) -> str:
    """Formats a share. It is rounded down, so that 100% means all."""
    return f"{int(round(100 * share, 9))}%"
