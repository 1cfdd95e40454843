"""Which tier serves each of a workload's shapes, and what to tune so that rows serve them all."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tuner.aiter.lookup import AiterTables, AiterTier
from tuner.devices import Device
from tuner.shapes.shape import Shape, buckets_of, distinct, in_bucket
from tuner.tables.lookup import Tier, reach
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
    shape: Shape
    tier: Tier | AiterTier
    row: Row | None = None
    remark: str = ""

    @property
    def is_missing(self) -> bool:
        return self.tier not in _COVERING and self.tier is not AiterTier.NO_TABLE


@dataclass(frozen=True)
class SeriesCoverage:
    """The shapes that differ only along their axis."""

    findings: list[Finding]
    missing: list[Shape]
    """The buckets to tune."""
    other_devices: list[str]
    near: list[str]

    @property
    def title(self) -> str:
        problem = self.findings[0].shape.problem
        return str(problem).replace(f" {problem.axis}={problem.size}", "", 1)


@dataclass(frozen=True)
class Coverage:
    device: Device
    series: list[SeriesCoverage]

    @property
    def tiers(self) -> Counter[str]:
        return Counter(finding.tier for series in self.series for finding in series.findings)

    @property
    def covered(self) -> int:
        return sum(count for tier, count in self.tiers.items() if tier in _COVERING)

    @property
    def total(self) -> int:
        """Of the shapes that a row could serve."""
        tiers = self.tiers
        return tiers.total() - tiers[AiterTier.NO_TABLE]

    @property
    def missing(self) -> list[Shape]:
        return distinct(shape for series in self.series for shape in series.missing)

    def summary(self) -> str:
        covered, total = self.covered, self.total
        tiers = ", ".join(f"{count:,} {tier}" for tier, count in self.tiers.most_common())
        # Rounded down, so that 100% means all.
        share = f" ({100 * covered // total}%)" if total else ""
        return f"Tuned rows serve {covered:,} of {total:,} shapes{share}: {tiers}."

    def lines(self) -> Iterator[str]:
        for series in self.series:
            first = series.findings[0].shape
            axis = first.problem.axis
            yield f"{series.title} ({first.layer})" if first.layer else series.title
            by_tier = defaultdict(list)
            for finding in series.findings:
                by_tier[finding.tier].append(finding)
            for tier, findings in by_tier.items():
                yield f"  {tier}: {axis}={abridged([f.shape.problem.size for f in findings])}"
                if remark := next((f.remark for f in findings if f.remark), ""):
                    yield f"    {remark}"
            if series.missing:
                yield f"  missing: {axis}={abridged([s.problem.size for s in series.missing])}"
            yield from (f"  {h}" for h in hints(self.device, series.other_devices, series.near))

    def document(self) -> dict[str, Any]:
        return {
            "device": self.device.folder,
            "covered": self.covered,
            "total": self.total,
            "tiers": self.tiers,
            "shapes": [
                {
                    **finding.shape.document(),
                    "tier": finding.tier,
                    "row_size": finding.row.problem.size if finding.row else None,
                    "place": finding.row.place if finding.row else None,
                    "remark": finding.remark,
                    "other_devices": series.other_devices,
                    "near": series.near,
                }
                for series in self.series
                for finding in series.findings
            ],
            "missing": [shape.document() for shape in self.missing],
        }


def coverage(
    shapes: Iterable[Shape], tables: Catalogue, aiter: AiterTables | None = None
) -> Coverage:
    """By dispatch's lookup, or by AITER's. Nothing is built."""
    groups: dict[tuple[str, tuple[str, ...]], list[Shape]] = defaultdict(list)
    for shape in distinct(Shape(s.problem.as_run(tables.device), s.calls, s.layer) for s in shapes):
        groups[shape.problem.op, shape.problem.series].append(shape)
    return Coverage(tables.device, [_cover(group, tables, aiter) for group in groups.values()])


def _cover(shapes: list[Shape], tables: Catalogue, aiter: AiterTables | None) -> SeriesCoverage:
    shapes = sorted(shapes, key=lambda shape: shape.problem.size)
    problem = shapes[0].problem
    findings = [_in_aiter(s, aiter) if aiter else _in_dispatch(s, tables) for s in shapes]
    missed = {f.shape.problem.size: f.shape for f in findings if f.is_missing}
    buckets = aiter.buckets(problem, missed) if aiter else buckets_of(missed)
    by_bucket = {bucket or size: missed[size] for size, bucket in buckets.items()}
    missing = [
        replace(s, problem=in_bucket(problem.resized(b))) for b, s in sorted(by_bucket.items())
    ]
    if not missing or tables.series(problem.as_tuned(tables.device)):
        return SeriesCoverage(findings, missing, [], [])
    return SeriesCoverage(
        findings, missing, (aiter or tables).elsewhere(problem), tables.near(problem)
    )


def _in_dispatch(shape: Shape, tables: Catalogue) -> Finding:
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
