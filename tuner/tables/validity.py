"""Whether the kernels of many rows can run their shapes, at the speed of a table's reader."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tuner.aiter import formats
from tuner.aiter.rows import format_of_kernel
from tuner.backends import registry
from tuner.backends.candidate import Candidate
from tuner.backends.family import Family
from tuner.backends.generated import GeneratedFamily
from tuner.backends.grid import apply_rules
from tuner.devices import ARCHITECTURES, Device, describe
from tuner.ops.problem import Problem
from tuner.tables.row import Row


class Validator:
    def __init__(self) -> None:
        self.unchecked = 0
        """Rows whose kernels are not ours to judge, such as AITER's assembly."""
        self._owners: dict[object, Family[Any] | None] = {}
        self._fitting: set[object] = set()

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
        by_family: dict[Family[Any], dict[Candidate, list[Row]]] = defaultdict(dict)
        for rows in by_kernel.values():
            candidate = rows[0].candidate
            if (key := (device.key, kind, candidate)) not in self._owners:
                self._owners[key] = _owner(first.problem, device, candidate)
            if family := self._owners[key]:
                if rows[0].is_imported and "split_k" not in family.axis_names():
                    candidate = candidate._replace(split_k=1)  # AITER's newer CK can split it
                by_family[family].setdefault(candidate, []).extend(rows)
            elif cause := _why_unowned(rows[0], device):
                yield from ((row, cause) for row in rows)
            else:
                self.unchecked += len(rows)
        for family, kernels in by_family.items():
            for candidate in self._suspects(family, series[-1].problem, device, [*kernels]):
                yield from _judge(family, device, candidate, kernels[candidate])

    def _suspects(
        self, family: Family[Any], largest: Problem, device: Device, candidates: list[Candidate]
    ) -> list[Candidate]:
        """A kernel that can run a size can run any smaller one, which is how lookup uses it."""
        if not isinstance(family, GeneratedFamily):
            return candidates
        grid = family.grid_of(largest, candidates)
        alive, _ = apply_rules(family.shape_rules(grid, largest, device), (len(candidates),))
        suspects, kind = [], largest.kind
        for candidate, passes in zip(candidates, alive.tolist(), strict=True):
            key = device.gfx, kind, candidate
            if passes and (
                key in self._fitting or not family.objection(largest, device, candidate)
            ):
                self._fitting.add(key)
            else:
                suspects.append(candidate)
        return suspects


def _owner(problem: Problem, device: Device, candidate: Candidate) -> Family[Any] | None:
    if not _is_buildable(candidate.backend):
        return None
    return registry.find_family(problem, device, candidate)


@functools.cache
def _is_buildable(backend: str) -> bool:
    return backend in registry.backend_names()


def _judge(
    family: Family[Any], device: Device, candidate: Candidate, rows: list[Row]
) -> Iterator[tuple[Row, str]]:
    rows = sorted(rows, key=lambda row: row.problem.size)
    for place in reversed(range(len(rows))):
        cause = family.objection(rows[place].problem, device, candidate)
        if not cause:
            return
        if place == len(rows) - 1 and cause == family.objection(rows[0].problem, device, candidate):
            yield from ((row, cause) for row in rows)
            return
        yield rows[place], cause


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
    if _is_buildable(row["backend"]) and not row.is_imported:
        return f"'{kernel[:200]}' is not a {row['backend']} kernel for this shape on {device.gfx}"
    return None
