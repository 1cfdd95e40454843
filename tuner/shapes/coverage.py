"""Finds the tier that serves each of a workload's shapes, and the rows that are still missing."""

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

MAX_REMARKS = 3


@dataclass(frozen=True)
class SeriesCoverage:
    """Says what serves each size of one series, on one route."""

    findings: list[ShapeAnswer]
    obstacle: Obstacle | None = None
    """Why no tuning can give this lookup a row."""
    missing: Sequence[Shape] = ()
    """The buckets to tune."""
    other_devices: Sequence[str] = ()
    near: Sequence[str] = ()

    def lines(self, device: Device) -> Iterator[str]:
        first = self.findings[0].shape
        axis = first.problem.axis
        title = series_title(first.problem)
        yield f"{title} ({first.layer})" if first.layer else title
        if first.route and first.route.consumer:
            yield f"  route: {first.route.today}"
        for tier, findings in grouped(self.findings, lambda finding: finding.tier).items():
            yield f"  {tier}: {axis}={abridged([f.shape.problem.size for f in findings])}"
            remarks = dict.fromkeys(f.remark for f in findings if f.remark)
            yield from (f"    {remark}" for remark in list(remarks)[:MAX_REMARKS])
        if self.obstacle:
            yield f"  {self.obstacle}"
        if self.missing:
            yield f"  missing: {axis}={abridged([s.problem.size for s in self.missing])}"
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
        """A frame with a row for each shape. `us` is the time of all its calls."""
        records = [
            (f.tier, f.is_covered, f.is_covered or not s.obstacle, self._is_decode(f), self._us(f))
            for s in self.series
            for f in s.findings
        ]
        return pd.DataFrame(records, columns=["tier", "covered", "coverable", "is_decode", "us"])

    def totals(self) -> dict[str, Any]:
        """Returns the totals. `total` omits shapes that no row can serve, but time shares don't."""
        frame = self.frame
        times = frame.assign(served=frame.us.where(frame.covered, 0))[["us", "served"]]
        reachable_us = frame.us[frame.coverable].sum()
        phases = times.groupby(frame.is_decode).sum()
        shares = (phases.served / phases.us).dropna().to_dict()
        return {
            "covered": int(frame.covered.sum()),
            "total": int(frame.coverable.sum()),
            "tiers": frame.tier.value_counts().to_dict(),
            "time_share": times.served.sum() / times.us.sum() if times.us.any() else None,
            "reachable_time_share": reachable_us / times.us.sum() if times.us.any() else None,
            "decode_time_share": shares.get(True),
            "prefill_time_share": shares.get(False),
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
            yield f"Tuned rows serve {covered:,} of {total:,} shapes ({share}): {tiers}."
        if stopped := len(self.frame) - total:
            yield f"Shapes that no row can serve, for the causes above: {stopped:,}."
        if total and totals["time_share"] is not None:
            decode, prefill = totals["decode_time_share"], totals["prefill_time_share"]
            parts = ""
            if decode is not None and prefill is not None:
                parts = f": {_percent(decode)} up to {MAX_SEQUENCES:,} tokens"
                parts += f", {_percent(prefill)} above"
            yield f"They serve {_percent(totals['time_share'])} of the estimated time{parts}."
        if stopped and totals["time_share"] is not None and self.is_routed:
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

    @staticmethod
    def _is_decode(finding: ShapeAnswer) -> bool:
        return finding.shape.tokens <= MAX_SEQUENCES

    def _us(self, finding: ShapeAnswer) -> float:
        shape = finding.shape
        # Each size of an MoE layer has to draw its own routing, and a log can hold thousands.
        bucket = replace(shape, problem=shape.problem.as_tuned(self.lookup.device))
        cost = cost_of(replace(finding, shape=bucket), lookup_for(self.lookup, shape.route))
        return cost.tuned_us * shape.calls if cost and is_counted(shape) else 0


@bulk()
def coverage(shapes: Iterable[Shape], lookup: Lookup) -> Coverage:
    """Looks up each shape, and returns what serves it or is missing. It builds nothing."""
    as_run = distinct(replace(s, problem=s.problem.as_run(lookup.device)) for s in shapes)
    by_series = grouped(as_run, lambda s: (s.problem.op, s.problem.series, s.route))
    covered = [_cover(same, lookup_for(lookup, same[0].route)) for same in by_series.values()]
    return Coverage(lookup, covered)


def _cover(shapes: list[Shape], lookup: Lookup) -> SeriesCoverage:
    """Looks up each size of one series, and finds the buckets that still have to be tuned."""
    shapes = sorted(shapes, key=lambda shape: shape.problem.size)
    problem = shapes[0].problem
    findings = [lookup.find(shape) for shape in shapes]
    missed = {f.shape.problem.size: f.shape for f in findings if not (f.is_covered or f.is_settled)}
    if not missed:
        return SeriesCoverage(findings)
    if (obstacle := lookup.obstacle(problem)) and lookup.stops_at(obstacle):
        return SeriesCoverage(findings, obstacle)
    buckets = lookup.buckets(problem, missed)
    by_bucket = {bucket or size: missed[size] for size, bucket in buckets.items()}
    missing = [shape.resized(bucket) for bucket, shape in sorted(by_bucket.items())]
    if not shapes[0].route:
        missing = [replace(shape, problem=in_bucket(shape.problem)) for shape in missing]
    if lookup.series(problem).rows:
        return SeriesCoverage(findings, None, missing)
    elsewhere = lookup.other_devices(problem)
    near = near_series(lookup.consumer, lookup.tables, problem, lookup.device)
    return SeriesCoverage(findings, None, missing, elsewhere, near)


def _percent(share: float) -> str:
    """Formats a share. It is rounded down, so that 100% means all."""
    return f"{int(round(100 * share, 9))}%"
