"""Whether the kernels of many rows can run their shapes, at the speed of a table's reader."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tuner.aiter import formats
from tuner.aiter.rows import format_of_kernel
from tuner.devices import ARCHITECTURES, Device, describe
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, Rules
from tuner.ops.problem import Problem
from tuner.tables.row import Row

Pending = dict[Candidate, list[Row]]
"""Each kernel's rows, smallest first."""


class Validator:
    """A kernel that can run a size can run any smaller one, which is how lookup uses it."""

    def __init__(self) -> None:
        self.unchecked = 0
        """Rows whose kernels are not ours to judge, such as AITER's assembly."""
        self._owners: dict[object, Family[Any] | None] = {}
        self._parameters: dict[object, dict[str, Any]] = {}
        self._sound: set[object] = set()

    def objections(self, series: Sequence[Row]) -> Iterator[tuple[Row, str]]:
        """The rows have one device, differ only along the axis, and come smallest first."""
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
        """Judges every kernel at the largest size, then those that fail at the next."""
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
    """None if the kernel may well be valid, and is only not one that we build."""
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
