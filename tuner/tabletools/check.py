"""Finds what is wrong with tables, without a GPU."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tuner.aiter import checks as aiter_checks
from tuner.aiter import formats
from tuner.aiter.formats import Format
from tuner.aiter.install import Install
from tuner.aiter.rows import format_of_kernel
from tuner.all_consumers import CONSUMERS
from tuner.devices import ARCHITECTURES, Device, describe, folder_name
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, Rule, Rules
from tuner.ops.gemm import Gemm
from tuner.ops.problem import Problem
from tuner.tables import dates, layout, policy, trust
from tuner.tables.findings import Fault, Finding
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.tables.reading import bulk
from tuner.tables.row import TAG, Row, RowStatus
from tuner.tabletools.sources import SHAPE_LIST, Sources, TableSource, read_sources

SLOW_MARGIN = 0.2
# A MoE stage may have a larger error than this, but it gets a warning, because AITER would refuse
# the same error in a GEMM.
DOUBTFUL_ERRORS = dict.fromkeys(("err1", "err2"), trust.ERROR_LIMITS["errRatio"])


Pending = dict[Candidate, list[Row]]
"""The rows of each kernel that are still to be judged, with the smallest size first."""


@dataclass(frozen=True)
class Check:
    """Holds the tables that a check read, and its findings."""

    sources: Sources
    findings: list[Finding]
    """The findings, in the order of their files and lines."""
    unchecked: int
    """The count of rows whose kernels we cannot judge, such as imported assembly."""

    @property
    def counts(self) -> Counter[Fault]:
        return Counter(finding.fault for finding in self.findings)

    @property
    def errors(self) -> int:
        return sum(count for fault, count in self.counts.items() if fault.is_error)


@bulk()
def check(inputs: Iterable[Path], install: Install | None = None) -> Check:
    """Checks the inputs as one set of tables. Kernel ids are compared with `install`'s lists."""
    sources = read_sources(inputs, on_fault=lambda _: None)  # each fault becomes a finding
    findings = [finding for table in sources.tables for finding in _in_file(table)]
    findings += _in_aiter(sources, install)
    validator = Validator()
    for name in (*CONSUMERS, PREDICTED):
        findings += _refuted(sources, name)
        for series in _series(sources.rows(name), findings):
            causes = [*validator.objections(series), *_oversized(series)]
            findings += dict.fromkeys(itertools.starmap(_invalid, causes))
            findings += _unreachable(series, name)
            findings += _errors(series)
            if name != PREDICTED:
                findings += _times(series)
    findings.sort(key=lambda finding: (finding.file, finding.line))
    return Check(sources, findings, validator.unchecked)


class Validator:
    """Finds the rows whose kernels cannot run their shapes.

    A kernel that can run one size can run every smaller size, and lookup relies on that. So a
    kernel's rows are judged from the largest size down, until one of them is valid.
    """

    def __init__(self) -> None:
        self.unchecked = 0
        """The count of rows whose kernels no family of ours can judge."""
        self._owners: dict[object, Family[Any] | None] = {}
        self._parameters: dict[object, dict[str, Any]] = {}
        self._sound: set[object] = set()

    def objections(self, series: Sequence[Row]) -> Iterator[tuple[Row, str]]:
        """Yields the invalid rows of one series with their causes. `series` is sorted by size."""
        first = series[0]
        if first.gfx not in ARCHITECTURES:
            self.unchecked += len(series)
            return
        device, kind = describe(first.gfx, first.cu_num), first.problem.kind
        by_kernel = defaultdict(list)
        for row in series:
            cells = row.cells
            by_kernel[cells.get("backend"), cells.get("kernelName"), cells["split_k"]].append(row)
        by_family: dict[Family[Any], Pending] = defaultdict(dict)
        for rows in by_kernel.values():
            candidate = rows[0].candidate
            if (key := (device.gfx, kind, *candidate[:2])) not in self._owners:
                self._owners[key] = registry.find_family(first.problem, device, candidate)
            if family := self._owners[key]:
                by_family[family][candidate] = rows
            elif cause := _why_unowned(rows[0], device):
                yield from ((row, cause) for row in rows)
            else:
                self.unchecked += len(rows)
        for family, pending in by_family.items():
            if isinstance(family, GeneratedFamily):
                yield from self._together(family, device, pending)
            else:
                yield from _one_by_one(family, device, pending)

    def _together(
        self, family: GeneratedFamily[Any], device: Device, pending: Pending
    ) -> Iterator[tuple[Row, str]]:
        """Checks all kernels at the largest size, and those that fail at each smaller size."""
        while pending:
            problem = max((rows[-1].problem for rows in pending.values()), key=lambda p: p.size)
            causes = self._causes(family, problem, device, pending)
            for candidate, cause in causes.items():
                if pending[candidate][-1].problem.size == problem.size:
                    yield pending[candidate].pop(), cause
            pending = {candidate: pending[candidate] for candidate in causes if pending[candidate]}

    def _causes(
        self, family: GeneratedFamily[Any], problem: Problem, device: Device, pending: Pending
    ) -> dict[Candidate, str]:
        kind, kernels = problem.kind, []
        for candidate, rows in pending.items():
            if (kind, candidate.kernel) not in self._parameters:
                self._parameters[kind, candidate.kernel] = vars(
                    family.parameters(problem, candidate)
                )
            # AITER's newer CK splits K in families where ours does not.
            is_theirs = rows[0].is_imported and "split_k" not in family.axis_names()
            split_k = 1 if is_theirs else candidate.split_k
            kernels.append(self._parameters[kind, candidate.kernel] | {"split_k": split_k})
        grid, candidates = Grid.of(kernels), list(pending)
        keys = [(device.gfx, kind, candidate.kernel) for candidate in candidates]
        causes = {}
        if not self._sound.issuperset(keys):
            causes = _first_causes(family.kernel_rules(grid, problem, device), candidates)
            self._sound.update(k for k, c in zip(keys, candidates, strict=True) if c not in causes)
        return _first_causes(family.size_rules(grid, problem, device), candidates) | causes


def _in_file(table: TableSource) -> Iterator[Finding]:
    for fault in table.faults:
        yield Finding(fault.place, Fault.UNREADABLE, str(fault.reason))
    for row in (row for row in table.rows if "date" in row.cells):
        try:
            dates.require_readable(row)
        except TuneError as error:
            yield Finding(row.place, Fault.UNREADABLE, str(error.reason))
    for line in table.short_lines:
        message = "it has fewer cells than the header, so some may stand under the wrong column"
        yield Finding(f"{table.path}:{line}", Fault.SHORT_LINE, message)
    if table.format is None and (held_in := layout.table_at(table.path)):
        for row in table.rows:
            if row.device_key != held_in.device:
                home = folder_name(*row.device_key)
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
    """Yields each card's series, smallest size first, and adds any duplicates to `findings`."""
    keyed = sorted(((row.identity, row) for row in rows), key=operator.itemgetter(0))
    for (first, earlier), (second, row) in itertools.pairwise(keyed):
        if first == second:
            verdict = "repeats" if policy.is_same(row, earlier) else "contradicts"
            findings.append(Finding(row.place, Fault.DUPLICATE, f"it {verdict} {earlier.place}"))
    for _, members in itertools.groupby(keyed, key=lambda item: item[0][:4]):
        yield from grouped((row for _, row in members), lambda row: row.card).values()


def _refuted(sources: Sources, name: str) -> Iterator[Finding]:
    """Finds the rows that lookup passes over, because the history proves their kernels wrong."""
    records = (row for table in sources.tables if table.name == name for row in table.rows)
    wrong = grouped((r for r in records if r.status is RowStatus.WRONG), lambda r: r.identity)
    for row in sources.rows(name) if wrong else ():
        if record := policy.refutation_of(row, wrong.get(row.identity, ())):
            yield Finding(row.place, Fault.REFUTED, f"it gave a wrong result at {record.place}")


def _oversized(series: Sequence[Row]) -> Iterator[tuple[Row, str]]:
    """Finds imported CK rows with a matrix of 2 GiB or more.

    Our launch cuts such a matrix into slabs, but AITER's does not.
    """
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
        # A MoE kernel's name omits its output cluster, and newer AITERs have clusters that we do
        # not build. The row may therefore be valid in AITER.
        return Finding(row.place, Fault.NOT_DISPATCHED, f"dispatch passes over it: {cause}")
    return Finding(row.place, Fault.INVALID_KERNEL, cause)


def _unreachable(series: Sequence[Row], name: str) -> Iterator[Finding]:
    first = series[0]
    if first.gfx not in ARCHITECTURES:
        return
    device = describe(first.gfx, first.cu_num)
    if not first.problem.has_buckets(device):
        return
    consumer = CONSUMERS[DISPATCH if name == PREDICTED else name]()
    for row in (row for row in series if row.problem.as_tuned(device) != row.problem):
        if (bucket := consumer.as_tuned(row.problem, device).size) != row.problem.size:
            message = f"lookup asks for {row.problem.axis}={bucket}, never {row.problem.size}"
            yield Finding(row.place, Fault.UNREACHABLE, message)


def _errors(series: Sequence[Row]) -> Iterator[Finding]:
    for row in series:
        if found := trust.accuracy_error(row):
            yield Finding(row.place, Fault.LARGE_ERROR, found.text)
        elif "err1" in row.cells and (found := trust.accuracy_error(row, DOUBTFUL_ERRORS)):
            yield Finding(row.place, Fault.DOUBTFUL_ERROR, found.text)


def _times(series: Sequence[Row]) -> Iterator[Finding]:
    """Finds impossible times, and rows that are much slower than a row of a larger size."""
    best, best_us = series[-1], math.inf
    for row in reversed(series):
        if found := trust.time_error(row):
            yield Finding(row.place, Fault(found.code), found.text)
            continue
        time_us = row.time_us or 0
        if time_us > best_us * (1 + SLOW_MARGIN) and best.problem.size > row.problem.size:
            larger = f"{best.problem.axis}={best.problem.size}"
            message = f"{time_us:g} us, and {larger} takes {best_us:g} us at {best.place}"
            yield Finding(row.place, Fault.SLOW, message)
        elif time_us < best_us and not row[TAG]:
            best, best_us = row, time_us


def _first_causes(rules: Rules, candidates: list[Candidate]) -> dict[Candidate, str]:
    causes: dict[Candidate, str] = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        for cause, holds in rules:
            if not np.all(holds):
                for place in np.flatnonzero(~np.broadcast_to(holds, len(candidates))):
                    causes.setdefault(candidates[place], cause)
    return causes


def _one_by_one(family: Family[Any], device: Device, pending: Pending) -> Iterator[tuple[Row, str]]:
    for candidate, rows in pending.items():
        for row in reversed(rows):
            if not (cause := family.objection(row.problem, device, candidate)):
                break
            yield row, cause


def _why_unowned(row: Row, device: Device) -> str | None:
    """Returns why a kernel that no family owns is invalid, or None if it may well be valid."""
    problem, kernel = row.problem, row["kernelName"]
    if problem.dtype not in device.architecture.flops_per_clock:
        return f"{device.gfx} has no {problem.dtype} matrix instructions"
    if not kernel and not row["kernelId"]:
        return "kernelName is empty"
    named = format_of_kernel(kernel)
    # A batch of one is in the batched table, and is the same problem as no batch.
    is_lone_batch = named in (formats.BATCHED, formats.BF16_BATCHED) and row.is_imported
    if named and named is not formats.format_of(problem) and not is_lone_batch:
        return f"it is a kernel of {named.name}, and the row is for {problem}"
    if row["backend"] in registry.BACKENDS and not row.is_imported:
        return f"'{kernel[:200]}' is not a {row['backend']} kernel for this shape on {device.gfx}"
    return None
