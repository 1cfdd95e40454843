"""Implements `tune check`, which finds faults in tables without a GPU.

It checks each file's lines, AITER's own rules, and then each series: the rows of one GPU model that
differ only in one size, such as M. A family is the set of kernels that one backend has for one kind
of problem, such as CK's block-scale GEMM. The family's rules say which shapes a kernel can run.
An imported row is one that AITER's tuner wrote, and not `tune`.
"""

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
from tuner.tables.reading import gc_paused
from tuner.tables.row import TAG, Identity, Row, RowStatus
from tuner.tabletools.sources import SHAPE_LIST, Sources, TableSource, read_sources

# A row gets a warning if it is this much slower than a row of a larger size.
SLOW_MARGIN = 0.2
# `err1` and `err2` are the numerical errors of the two MoE stages. AITER allows a stage more error
# than a GEMM, and a stage that is over the GEMM's limit gets a warning.
DOUBTFUL_ERRORS = dict.fromkeys(("err1", "err2"), trust.ERROR_LIMITS["errRatio"])


Pending = dict[Candidate, list[Row]]
"""The rows of each kernel that are still to be checked, with the smallest size first."""


@dataclass(frozen=True)
class Check:
    """Holds the tables that a check read, and its findings."""

    sources: Sources
    findings: list[Finding]
    """The findings, in the order of their files and lines."""
    unchecked: int
    """The count of rows whose kernels `tune` has no rules for, such as imported assembly."""

    @property
    def counts(self) -> Counter[Fault]:
        return Counter(finding.fault for finding in self.findings)

    @property
    def errors(self) -> int:
        return sum(count for fault, count in self.counts.items() if fault.is_error)


@gc_paused()
def check(inputs: Iterable[Path], install: Install | None = None) -> Check:
    """Checks the inputs as one set of tables. Kernel ids are compared with `install`'s lists."""
    sources = read_sources(inputs, on_fault=lambda _: None)  # each fault becomes a finding
    findings = [finding for table in sources.tables for finding in _file_findings(table)]
    findings += _aiter_findings(sources, install)
    validator = Validator()
    # Each consumer, such as dispatch or AITER, has a table named after it, and so do predictions.
    for table_name in (*CONSUMERS, PREDICTED):
        findings += _refuted(sources, table_name)
        keyed_rows = _sorted_by_identity(sources.rows(table_name))
        findings += _duplicates(keyed_rows)
        for series in _split_into_series(keyed_rows):
            findings += _invalid_kernels(series, validator)
            findings += _unreachable(series, table_name)
            findings += _accuracy_findings(series)
            if table_name != PREDICTED:
                findings += _time_findings(series)
    findings.sort(key=lambda finding: (finding.file, finding.line))
    return Check(sources, findings, validator.unchecked)


class Validator:
    """Finds the rows whose kernels cannot run their shapes.

    A kernel that can run one size can run every smaller size, and lookup relies on that. So a
    kernel's rows are checked from the largest size down, and only until a row is valid.
    """

    def __init__(self) -> None:
        self.unchecked = 0
        """The count of rows whose kernels belong to no family, and so have no rules to check."""
        # Many series use the same kernels, so facts that do not depend on the sizes are cached. In
        # the keys, `Problem.kind` is the op with its types and layouts, but without its sizes.
        self._family_cache: dict[object, Family[Any] | None] = {}
        self._parameters_cache: dict[object, dict[str, Any]] = {}
        self._passed_kernel_rules: set[object] = set()

    def invalid_rows(self, series: Sequence[Row]) -> Iterator[tuple[Row, str]]:
        """Yields the invalid rows of one series with their causes. `series` is sorted by size."""
        first = series[0]
        if first.gfx not in ARCHITECTURES:
            self.unchecked += len(series)
            return
        device = describe(first.gfx, first.cu_num)
        by_kernel = defaultdict(list)
        for row in series:
            cells = row.cells
            by_kernel[cells.get("backend"), cells.get("kernelName"), cells["split_k"]].append(row)
        by_family: dict[Family[Any], Pending] = defaultdict(dict)
        kind = first.problem.kind
        for rows in by_kernel.values():
            candidate = rows[0].candidate
            key = device.gfx, kind, candidate.backend, candidate.kernel
            if key not in self._family_cache:
                self._family_cache[key] = registry.find_family(first.problem, device, candidate)
            if family := self._family_cache[key]:
                by_family[family][candidate] = rows
            elif cause := _why_invalid_without_family(rows[0], device):
                yield from ((row, cause) for row in rows)
            else:
                self.unchecked += len(rows)
        for family, pending in by_family.items():
            # A generated family's rules are numpy expressions, which check many kernels at once.
            if isinstance(family, GeneratedFamily):
                yield from self._check_together(family, device, pending)
            else:
                yield from _check_one_by_one(family, device, pending)

    def _check_together(
        self, family: GeneratedFamily[Any], device: Device, pending: Pending
    ) -> Iterator[tuple[Row, str]]:
        """Yields the invalid rows. Each round checks all pending kernels at one size.

        Say that kernel A has a row at M = 64, and kernel B has one at M = 16. The first round
        checks both at 64. A kernel that passes is done, since it can run all smaller sizes too. If
        A fails, its row is invalid. If B fails, that proves nothing yet, and B is checked at 16.
        """
        while pending:
            largest_problems = [rows[-1].problem for rows in pending.values()]
            problem = max(largest_problems, key=operator.attrgetter("size"))
            still_pending = {}
            for candidate, cause in self._failure_causes(family, problem, device, pending).items():
                rows = pending[candidate]
                has_row_of_this_size = rows[-1].problem.size == problem.size
                if has_row_of_this_size:
                    yield rows.pop(), cause
                if rows:
                    still_pending[candidate] = rows
            pending = still_pending

    def _failure_causes(
        self, family: GeneratedFamily[Any], problem: Problem, device: Device, pending: Pending
    ) -> dict[Candidate, str]:
        """Returns the first broken rule of each pending kernel that cannot run `problem`.

        A family has kernel rules, which do not depend on the problem's sizes, and size rules.
        """
        grid, candidates = self._grid_of(family, problem, pending), list(pending)
        kernel_causes = self._kernel_rule_causes(family, problem, device, grid, candidates)
        causes = _first_causes(family.shape_and_split_rules(grid, problem, device), candidates)
        causes.update(kernel_causes)  # if both kinds of rule are broken, report the kernel rule
        return causes

    def _grid_of(self, family: GeneratedFamily[Any], problem: Problem, pending: Pending) -> Grid:
        """Returns the pending kernels' parameters as numpy columns, which is what rules take."""
        kind = problem.kind
        kernels = []
        for candidate, rows in pending.items():
            key = kind, candidate.kernel
            if key not in self._parameters_cache:
                self._parameters_cache[key] = vars(family.parameters(problem, candidate))
            # AITER's tuner may have used a newer CK, which can split K in more families than ours.
            # An imported row of a family that we cannot split is checked as if it were unsplit.
            ignores_split = rows[0].is_imported and "split_k" not in family.axis_names()
            split_k = 1 if ignores_split else candidate.split_k
            kernels.append(self._parameters_cache[key] | {"split_k": split_k})
        return Grid.of(kernels)

    def _kernel_rule_causes(
        self,
        family: GeneratedFamily[Any],
        problem: Problem,
        device: Device,
        grid: Grid,
        candidates: list[Candidate],
    ) -> dict[Candidate, str]:
        """Applies the kernel rules, unless every candidate has passed them before."""
        kind = problem.kind
        keys = [(device.gfx, kind, candidate.kernel) for candidate in candidates]
        if self._passed_kernel_rules.issuperset(keys):
            return {}
        causes = _first_causes(family.kernel_rules(grid, problem, device), candidates)
        for key, candidate in zip(keys, candidates, strict=True):
            if candidate not in causes:
                self._passed_kernel_rules.add(key)
        return causes


def _file_findings(table: TableSource) -> Iterator[Finding]:
    """Finds unreadable lines and dates, short lines, and rows in another device's folder."""
    for fault in table.faults:
        yield Finding(fault.place, Fault.UNREADABLE, str(fault.reason))
    for row in table.rows:
        if "date" not in row.cells:
            continue
        try:
            dates.require_readable(row)
        except TuneError as error:
            yield Finding(row.place, Fault.UNREADABLE, str(error.reason))
    for line in table.short_lines:
        message = "the line has fewer cells than the header, so some may be in the wrong column"
        yield Finding(f"{table.path}:{line}", Fault.SHORT_LINE, message)
    # Only `tune`'s own tables lie in a folder for each device. `table.format` is set for AITER's.
    table_id = layout.table_at(table.path) if table.format is None else None
    if table_id:
        for row in table.rows:
            if row.device_key != table_id.device:
                right_folder = folder_name(*row.device_key)
                message = f"lookup reads this device's rows in {right_folder}; move the line there"
                yield Finding(row.place, Fault.UNREACHABLE, message)


def _aiter_findings(sources: Sources, install: Install | None) -> Iterator[Finding]:
    """Finds the faults that matter only to AITER, in the files that have AITER's formats."""
    by_format: dict[Format, list[Row]] = defaultdict(list)
    for table in sources.tables:
        if table.format:
            by_format[table.format] += table.rows
            yield from aiter_checks.untidy(table.path)
            if table.separator != ",":
                message = f"AITER cannot split lines at {table.separator!r}; save it with commas"
                yield Finding(f"{table.path}:1", Fault.UNREADABLE, message)
    for path, reason in sources.skipped.items():
        if reason == SHAPE_LIST:
            yield from aiter_checks.untidy(path)
    yield from aiter_checks.check(by_format, install)


def _sorted_by_identity(rows: list[Row]) -> list[tuple[Identity, Row]]:
    """Pairs each row with its identity (its GPU and shape), and sorts so that duplicates meet."""
    return sorted(((row.identity, row) for row in rows), key=operator.itemgetter(0))


def _duplicates(keyed_rows: list[tuple[Identity, Row]]) -> Iterator[Finding]:
    for (earlier_identity, earlier), (identity, row) in itertools.pairwise(keyed_rows):
        if identity == earlier_identity:
            verb = "repeats" if policy.is_same(row, earlier) else "contradicts"
            yield Finding(row.place, Fault.DUPLICATE, f"it {verb} {earlier.place}")


def _split_into_series(keyed_rows: list[tuple[Identity, Row]]) -> Iterable[list[Row]]:
    """Returns the rows of each series and GPU model, smallest size first."""
    series_key = operator.attrgetter("gfx", "cu_num", "op", "series", "card")
    by_series = defaultdict(list)
    for identity, row in keyed_rows:
        by_series[series_key(identity)].append(row)
    return by_series.values()


def _refuted(sources: Sources, table_name: str) -> Iterator[Finding]:
    """Finds the rows that lookup skips, because their kernels are known to give wrong results."""
    # The wrong results are in the history files, which `sources.rows` leaves out.
    wrong_results: list[Row] = []
    for table in sources.tables:
        if table.name == table_name:
            wrong_results += [row for row in table.rows if row.status is RowStatus.WRONG]
    if not wrong_results:
        return
    by_identity = grouped(wrong_results, lambda wrong: wrong.identity)
    for row in sources.rows(table_name):
        if wrong := policy.refutation_of(row, by_identity.get(row.identity, ())):
            message = f"its kernel gave a wrong result, as {wrong.place} records"
            yield Finding(row.place, Fault.REFUTED, message)


def _invalid_kernels(series: Sequence[Row], validator: Validator) -> list[Finding]:
    """Finds the rows whose kernels cannot run their shapes."""
    invalid_rows = [*validator.invalid_rows(series), *_oversized(series)]
    findings = [_invalid_kernel_finding(row, cause) for row, cause in invalid_rows]
    return list(dict.fromkeys(findings))  # both checks may find the same fault in a row


def _oversized(series: Sequence[Row]) -> Iterator[tuple[Row, str]]:
    """Finds imported CK rows with a matrix of 2 GiB or more.

    `tune` launches such a GEMM in smaller pieces, so its own rows are safe. AITER does not.
    """
    for row in reversed(series):
        if not isinstance(row.problem, Gemm) or row.problem.largest_matrix_bytes < 2**31:
            return
        if row.is_imported and row["backend"] == "ck":
            yield row, Rule.TENSOR_OVER_2_GIB


def _invalid_kernel_finding(row: Row, cause: Rule | str) -> Finding:
    """Returns the finding for a broken rule. For imported rows, two rules give only a warning."""
    if row.is_imported and cause is Rule.TENSOR_OVER_2_GIB:
        # AITER's tuner has checked the kernel at the row's M, but the row serves other M too.
        message = f"{cause}, where CK can give wrong results unless M is a multiple of the tile"
        return Finding(row.place, Fault.LARGE_TENSOR, message)
    if row.is_imported and row.problem.op == "moe" and cause is Rule.OUTPUT_CLUSTER:
        # A MoE kernel's name omits its output cluster, which is the layout of the threads that
        # write the result. Newer AITERs have clusters that `tune` does not build, so the row may be
        # valid in AITER.
        return Finding(row.place, Fault.NOT_DISPATCHED, f"dispatch skips this row: {cause}")
    return Finding(row.place, Fault.INVALID_KERNEL, cause)


def _unreachable(series: Sequence[Row], table_name: str) -> Iterator[Finding]:
    """Finds the rows of sizes that no lookup asks for.

    For example, dispatch rounds a MoE call of 24 tokens up to 32, so it never reads a row of 24.
    """
    first = series[0]
    if first.gfx not in ARCHITECTURES:
        return
    device = describe(first.gfx, first.cu_num)
    if not first.problem.has_buckets(device):
        return
    consumer = CONSUMERS[DISPATCH if table_name == PREDICTED else table_name]()
    for row in series:
        problem = row.problem
        # Skip a row that the op's usual rounding leaves alone, such as one of 32 tokens.
        if problem.lookup_shape(device) == problem:
            continue
        # A consumer may round in its own way: the servers' Triton MoE does look up 24 tokens.
        rounded_size = consumer.lookup_shape(problem, device).size
        if rounded_size != problem.size:
            message = f"lookup asks for {problem.axis}={rounded_size}, never {problem.size}"
            yield Finding(row.place, Fault.UNREACHABLE, message)


def _accuracy_findings(series: Sequence[Row]) -> Iterator[Finding]:
    for row in series:
        if reason := trust.accuracy_error(row):
            yield Finding(row.place, Fault.LARGE_ERROR, reason.text)
        elif "err1" in row.cells:
            reason = trust.accuracy_error(row, DOUBTFUL_ERRORS)
            if reason:
                yield Finding(row.place, Fault.DOUBTFUL_ERROR, reason.text)


def _time_findings(series: Sequence[Row]) -> Iterator[Finding]:
    """Finds impossible times, and rows that are much slower than a row of a larger size."""
    # Going down the sizes, `best` is the fastest row so far. Lookups ignore a row with a `_tag`
    # cell, such as one of AITER's fallback rows, so a tagged row never becomes `best`.
    best, best_us = series[-1], math.inf
    for row in reversed(series):
        if reason := trust.time_error(row):
            yield Finding(row.place, Fault(reason.code), reason.text)
            continue
        time_us = row.time_us or 0
        if time_us > best_us * (1 + SLOW_MARGIN) and best.problem.size > row.problem.size:
            larger = f"{best.problem.axis}={best.problem.size}"
            message = f"it takes {time_us:g} us, but {larger} takes {best_us:g} us at {best.place}"
            yield Finding(row.place, Fault.SLOW, message)
        elif time_us < best_us and not row[TAG]:
            best, best_us = row, time_us


def _first_causes(rules: Rules, candidates: list[Candidate]) -> dict[Candidate, str]:
    """Returns the first rule that each candidate breaks. Valid candidates are left out."""
    causes: dict[Candidate, str] = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        # `is_met` has one boolean for each candidate, or a single boolean for all of them.
        for cause, is_met in rules:
            if not np.all(is_met):
                is_broken = ~np.broadcast_to(is_met, len(candidates))
                for index in np.flatnonzero(is_broken):
                    causes.setdefault(candidates[index], cause)
    return causes


def _check_one_by_one(
    family: Family[Any], device: Device, pending: Pending
) -> Iterator[tuple[Row, str]]:
    """Yields each kernel's invalid rows, from its largest size down to its first valid row."""
    for candidate, rows in pending.items():
        for row in reversed(rows):
            cause = family.why_invalid(row.problem, device, candidate)
            if not cause:
                break
            yield row, cause


def _why_invalid_without_family(row: Row, device: Device) -> str | None:
    """Returns why a kernel that is in no family is invalid, or None if it may be valid."""
    problem, kernel = row.problem, row["kernelName"]
    if problem.dtype not in device.architecture.flops_per_clock:
        return f"{device.gfx} has no {problem.dtype} matrix instructions"
    if not kernel and not row["kernelId"]:
        return "kernelName is empty"
    # The name of an AITER kernel tells which of AITER's tables the kernel belongs in.
    kernel_format = format_of_kernel(kernel)
    # AITER's batched tables may have a batch of one, which is read as a problem without a batch.
    may_be_batch_of_one = (
        kernel_format in (formats.BATCHED, formats.BF16_BATCHED) and row.is_imported
    )
    if (
        kernel_format
        and kernel_format is not formats.format_of(problem)
        and not may_be_batch_of_one
    ):
        return f"the kernel belongs to {kernel_format.name}, but the row is for {problem}"
    if row["backend"] in registry.BACKENDS and not row.is_imported:
        return f"'{kernel[:200]}' is not a {row['backend']} kernel for this shape on {device.gfx}"
    return None
