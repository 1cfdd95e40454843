"""Finds what is wrong with tables, without a GPU."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter import checks as aiter_checks
from tuner.aiter.formats import Format
from tuner.aiter.install import Install
from tuner.devices import ARCHITECTURES, describe, folder_name
from tuner.errors import TuneError
from tuner.kernels.grid import Rule
from tuner.ops.gemm import Gemm
from tuner.tables import policy, store
from tuner.tables.findings import Fault, Finding
from tuner.tables.reading import bulk
from tuner.tables.row import TAG, Row
from tuner.tables.store import Kind
from tuner.tabletools.sources import SHAPE_LIST, Sources, Table, read_sources
from tuner.tabletools.validity import Validator

SLOW_MARGIN = 0.2
# A MoE stage may err by more, but AITER would refuse this much in a GEMM.
DOUBTFUL_ERRORS = dict.fromkeys(("err1", "err2"), policy.ERROR_LIMITS["errRatio"])


@dataclass(frozen=True)
class Check:
    sources: Sources
    findings: list[Finding]
    """By file and line."""
    unchecked: int
    """Rows whose kernels we cannot judge, such as AITER's assembly."""

    @property
    def counts(self) -> Counter[Fault]:
        return Counter(finding.fault for finding in self.findings)

    @property
    def errors(self) -> int:
        return sum(count for fault, count in self.counts.items() if fault.is_error)


@bulk()
def check(inputs: Iterable[Path], install: Install | None = None) -> Check:
    """The inputs count as one set of tables. `install` gives the kernel lists to hold them to."""
    sources = read_sources(inputs, tolerant=True)
    findings = [finding for table in sources.tables for finding in _in_file(table)]
    findings += _in_aiter(sources, install)
    validator = Validator()
    for kind in Kind:
        for series in _series(sources.rows(kind), findings):
            causes = [*validator.objections(series), *_oversized(series)]
            findings += dict.fromkeys(itertools.starmap(_invalid, causes))
            findings += _unreachable(series)
            findings += _errors(series)
            if kind is not Kind.PREDICTED:
                findings += _times(series)
    findings.sort(key=lambda finding: (finding.file, finding.line))
    return Check(sources, findings, validator.unchecked)


def _in_file(table: Table) -> Iterator[Finding]:
    for place, message in table.faults:
        yield Finding(place, Fault.UNREADABLE, message)
    for row in (row for row in table.rows if "date" in row.cells):
        try:
            policy.measured_at(row)
        except TuneError as error:
            yield Finding(row.place, Fault.UNREADABLE, str(error).removeprefix(f"{row.place}: "))
    for line in table.short_lines:
        message = "it has fewer cells than the header, so some may stand under the wrong column"
        yield Finding(f"{table.path}:{line}", Fault.SHORT_LINE, message)
    if table.format is None and store.is_table_path(table.path):
        for row in table.rows:
            if (home := folder_name(*row.device_key)) != table.path.parent.name:
                message = f"lookup reads this device's rows in {home}; move the line there"
                yield Finding(row.place, Fault.UNREACHABLE, message)


def _in_aiter(sources: Sources, install: Install | None) -> Iterator[Finding]:
    by_format: dict[Format, list[Row]] = defaultdict(list)
    for table in sources.tables:
        if table.format:
            by_format[table.format] += table.rows
            yield from aiter_checks.untidy(table.path)
            if table.separator != ",":
                message = f"AITER cannot split lines at {table.separator!r}; save it with commas"
                yield Finding(f"{table.path}:1", Fault.UNREADABLE, message)
    for path in (path for path, reason in sources.skipped.items() if reason == SHAPE_LIST):
        yield from aiter_checks.untidy(path)
    yield from aiter_checks.check(by_format, install)


def _series(rows: list[Row], findings: list[Finding]) -> Iterator[list[Row]]:
    """Each device's rows that differ only along the axis, smallest first. Notes duplicates."""
    keyed = sorted(((row.identity, row) for row in rows), key=operator.itemgetter(0))
    for (first, earlier), (second, row) in itertools.pairwise(keyed):
        if first == second:
            verdict = "repeats" if policy.is_same(row, earlier) else "contradicts"
            findings.append(Finding(row.place, Fault.DUPLICATE, f"it {verdict} {earlier.place}"))
    for _, members in itertools.groupby(keyed, key=lambda item: item[0][:4]):
        yield [row for _, row in members]


def _oversized(series: Sequence[Row]) -> Iterator[tuple[Row, str]]:
    """Our launch cuts a tall matrix into slabs, and AITER's does not."""
    for row in reversed(series):
        if not isinstance(row.problem, Gemm) or row.problem.largest_matrix_bytes < 2**31:
            return
        if row.is_imported and row["backend"] == "ck":
            yield row, Rule.TENSOR_OVER_2_GIB


def _invalid(row: Row, cause: str) -> Finding:
    if row.is_imported and cause is Rule.TENSOR_OVER_2_GIB:  # AITER has run it, at this one size
        message = f"{cause}, where CK can give wrong results unless M is a multiple of the tile"
        return Finding(row.place, Fault.LARGE_TENSOR, message)
    if row.is_imported and row.problem.op == "moe" and cause is Rule.OUTPUT_CLUSTER:
        # A MoE name does not spell its output cluster, and newer AITERs have more than we build.
        return Finding(row.place, Fault.AITER_ONLY, f"dispatch passes over it: {cause}")
    return Finding(row.place, Fault.INVALID_KERNEL, cause)


def _unreachable(series: Sequence[Row]) -> Iterator[Finding]:
    first = series[0]
    if first.gfx not in ARCHITECTURES:
        return
    device = describe(first.gfx, first.cu_num)
    if not first.problem.has_buckets(device):
        return
    for row in series:
        if (bucket := row.problem.as_tuned(device).size) != row.problem.size:
            message = f"lookup asks for {row.problem.axis}={bucket}, never {row.problem.size}"
            yield Finding(row.place, Fault.UNREACHABLE, message)


def _errors(series: Sequence[Row]) -> Iterator[Finding]:
    for row in series:
        if found := policy.error_flaw(row):
            yield Finding(row.place, Fault.LARGE_ERROR, found.message)
        elif "err1" in row.cells and (found := policy.error_flaw(row, DOUBTFUL_ERRORS)):
            yield Finding(row.place, Fault.DOUBTFUL_ERROR, found.message)


def _times(series: Sequence[Row]) -> Iterator[Finding]:
    best, best_us = series[-1], math.inf
    for row in reversed(series):
        if found := policy.time_flaw(row):
            yield Finding(row.place, Fault(found.kind), found.message)
            continue
        time_us = row.time_us or 0
        if time_us > best_us * (1 + SLOW_MARGIN) and best.problem.size > row.problem.size:
            larger = f"{best.problem.axis}={best.problem.size}"
            message = f"{time_us:g} us, and {larger} takes {best_us:g} us at {best.place}"
            yield Finding(row.place, Fault.SLOW, message)
        elif time_us < best_us and not row[TAG]:
            best, best_us = row, time_us
