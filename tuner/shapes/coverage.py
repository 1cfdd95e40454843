"""Which tier serves each of a workload's shapes, and what to tune so that rows serve them all."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from tuner.aiter.lookup import AiterTables, AiterTier
from tuner.devices import Device
from tuner.grouping import grouped
from tuner.shapes.costs import Cost, cost_of, is_counted
from tuner.shapes.obstacles import Obstacle, obstacle_to
from tuner.shapes.shape import MAX_SEQUENCES, Shape, buckets_of, distinct, in_bucket, series_title
from tuner.tables.lookup import Tables, Tier, reach
from tuner.tables.row import Row
from tuner.tables.store import Kind
from tuner.tabletools.catalogue import Catalogue
from tuner.tabletools.explain import abridged, hints

_COVERING = {
    *(tier for tier in Tier if tier.is_measured),
    *(AiterTier.OURS, AiterTier.SHIPPED, AiterTier.SHADOWED),
}


@dataclass(frozen=True, slots=True)
class Finding:
    """What lookup does with one shape."""

    shape: Shape
    tier: Tier | AiterTier
    row: Row | None = None
    remark: str = ""

    @property
    def is_covered(self) -> bool:
        return self.tier in _COVERING

    def cost(self, tables: Tables) -> Cost | None:
        """None for a type that the device lacks."""
        if self.shape.problem.dtype not in tables.device.architecture.flops_per_clock:
            return None
        return cost_of(self.shape, self.row if self.is_covered else None, tables)


@dataclass(frozen=True)
class SeriesCoverage:
    """The shapes that differ only along their axis."""

    findings: list[Finding]
    obstacle: Obstacle | None
    """Why no tuning can give this lookup a row."""
    missing: list[Shape]
    """The buckets to tune."""
    other_devices: list[str]
    near: list[str]

    def lines(self, device: Device) -> Iterator[str]:
        first = self.findings[0].shape
        axis = first.problem.axis
        yield series_title(first.problem) + f" ({first.layer})" * bool(first.layer)
        for tier, findings in grouped(self.findings, lambda finding: finding.tier).items():
            yield f"  {tier}: {axis}={abridged([f.shape.problem.size for f in findings])}"
            if remark := next((f.remark for f in findings if f.remark), ""):
                yield f"    {remark}"
        if self.obstacle:
            yield f"  {self.obstacle}"
        if self.missing:
            yield f"  missing: {axis}={abridged([s.problem.size for s in self.missing])}"
        yield from (f"  {hint}" for hint in hints(device, self.other_devices, self.near))


@dataclass(frozen=True)
class Coverage:
    tables: Tables
    series: list[SeriesCoverage]

    @property
    def missing(self) -> list[Shape]:
        return distinct(shape for series in self.series for shape in series.missing)

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each shape. `us` is the time of all its calls."""
        records = [
            (f.tier, f.is_covered, f.is_covered or not s.obstacle, self._is_decode(f), self._us(f))
            for s in self.series
            for f in s.findings
        ]
        return pd.DataFrame(records, columns=["tier", "covered", "coverable", "is_decode", "us"])

    def totals(self) -> dict[str, Any]:
        """Counts are of the shapes that a row could serve. Times are of all shapes."""
        frame = self.frame
        times = frame.assign(served=frame.us.where(frame.covered, 0))[["us", "served"]]
        phases = times.groupby(frame.is_decode).sum()
        shares = (phases.served / phases.us).dropna().to_dict()
        return {
            "covered": int(frame.covered.sum()),
            "total": int(frame.coverable.sum()),
            "tiers": frame.tier.value_counts().to_dict(),
            "time_share": times.served.sum() / times.us.sum() if times.us.any() else None,
            "decode_time_share": shares.get(True),
            "prefill_time_share": shares.get(False),
        }

    def lines(self) -> Iterator[str]:
        yield f"On {self.tables.device.folder}:"
        for series in self.series:
            yield from series.lines(self.tables.device)
        totals = self.totals()
        covered, total = totals["covered"], totals["total"]
        tiers = ", ".join(f"{count:,} {tier}" for tier, count in totals["tiers"].items())
        share = f" ({_percent(covered / total)})" if total else ""
        yield f"Tuned rows serve {covered:,} of {total:,} shapes{share}: {tiers}."
        if totals["time_share"] is not None:
            decode, prefill = totals["decode_time_share"], totals["prefill_time_share"]
            parts = ""
            if decode is not None and prefill is not None:
                parts = f": {_percent(decode)} up to {MAX_SEQUENCES:,} tokens"
                parts += f", {_percent(prefill)} above"
            yield f"They serve {_percent(totals['time_share'])} of the estimated time{parts}."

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
        device = self.tables.device.folder
        return {"device": device, **self.totals(), "shapes": shapes, "missing": missing}

    @staticmethod
    def _is_decode(finding: Finding) -> bool:
        return finding.shape.problem.size <= MAX_SEQUENCES

    def _us(self, finding: Finding) -> float:
        shape = finding.shape
        # Each size of an MoE layer has to draw its own routing, and a log can hold thousands.
        bucket = replace(shape, problem=shape.problem.as_tuned(self.tables.device))
        cost = replace(finding, shape=bucket).cost(self.tables)
        return cost.tuned_us * shape.calls if cost and is_counted(shape) else 0


def coverage(
    shapes: Iterable[Shape], tables: Catalogue, aiter: AiterTables | None = None
) -> Coverage:
    """Looks each shape up as dispatch does or, with `aiter`, as AITER does. Nothing is built."""
    as_run = distinct(replace(s, problem=s.problem.as_run(tables.device)) for s in shapes)
    by_series = grouped(as_run, lambda shape: (shape.problem.op, shape.problem.series))
    return Coverage(tables, [_cover(same, tables, aiter) for same in by_series.values()])


def find(shape: Shape, tables: Tables, aiter: AiterTables | None) -> Finding:
    return _in_aiter(shape, aiter) if aiter else _in_dispatch(shape, tables)


def _cover(shapes: list[Shape], tables: Catalogue, aiter: AiterTables | None) -> SeriesCoverage:
    shapes = sorted(shapes, key=lambda shape: shape.problem.size)
    problem = shapes[0].problem
    findings = [find(shape, tables, aiter) for shape in shapes]
    missed = {f.shape.problem.size: f.shape for f in findings if not f.is_covered}
    if not missed:
        return SeriesCoverage(findings, None, [], [], [])
    obstacle = obstacle_to(problem, tables.device, aiter.install if aiter else None)
    if obstacle and (aiter or obstacle.stops_tuning):
        return SeriesCoverage(findings, obstacle, [], [], [])
    if aiter and findings[0].tier is AiterTier.NO_TABLE:
        return SeriesCoverage(findings, Obstacle("AITER has no table", False), [], [], [])
    buckets = aiter.buckets(problem, missed) if aiter else buckets_of(missed)
    by_bucket = {bucket or size: missed[size] for size, bucket in buckets.items()}
    missing = [
        replace(s, problem=in_bucket(problem.resized(b))) for b, s in sorted(by_bucket.items())
    ]
    if tables.series(problem.as_tuned(tables.device)):
        return SeriesCoverage(findings, None, missing, [], [])
    elsewhere = (aiter or tables).elsewhere(problem)
    return SeriesCoverage(findings, None, missing, elsewhere, tables.near(problem))


def _in_dispatch(shape: Shape, tables: Tables) -> Finding:
    tuned = shape.problem.as_tuned(tables.device)
    kinds = (Kind.MEASURED, Kind.PREDICTED)
    rows = sum(1 for kind in kinds for _ in reach(tables.series(tuned, kind), tuned.size))
    remark = ""
    # The choices after the rows rank a whole space to name a default, which coverage never shows.
    for choice in itertools.islice(tables.choices(shape.problem), rows):
        if not choice.objection:
            return Finding(shape, choice.tier, choice.row, remark)
        remark = remark or f"passed over {choice.row and choice.row.place}: {choice.objection}"
    return Finding(shape, Tier.HEURISTIC, remark=remark)


def _in_aiter(shape: Shape, aiter: AiterTables) -> Finding:
    answer = aiter.look_up(shape.problem)
    row, hidden = answer.row, answer.shadowed
    remark = f"{row.place} comes before {hidden.place}" if row and hidden else ""
    return Finding(shape, answer.tier, row, remark)


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(round(100 * share, 9))}%"
