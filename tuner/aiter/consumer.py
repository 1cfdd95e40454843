"""Implements the `Consumer` interface for AITER, which is AMD's kernel library for inference.

AITER's public ops, such as `gemm_a8w8_blockscale`, look each call up in a CSV table. This class
tells the search which kernels may go into those tables, and what they have to beat. It also answers
`tune lookup` for AITER, and starts `tune export`. `formats.format_of` gives the table that AITER
consults for a problem, or None if AITER has no such table.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.aiter import formats, guarantees
from tuner.aiter.install import Install, chosen, why_not_exportable
from tuner.consumers.base import FOREIGN_KERNEL, NO_TABLE, Consumer
from tuner.consumers.export import ConsumerExport, ExportOutcome, Offers
from tuner.devices import Device
from tuner.errors import Reason, TuneError
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Role
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.space import Space
from tuner.kernels.two_stage import TwoStageMoe
from tuner.ops.problem import Problem
from tuner.tables.answer import Answer
from tuner.tables.store import Tables

if TYPE_CHECKING:
    from tuner.aiter.lookup import AiterTables


@dataclass(frozen=True)
class Aiter(Consumer):
    """The consumer that runs AITER's own kernels, and those CK kernels that AITER can build."""

    name = "aiter"
    title = "AITER"
    backends = ("aiter", "ck")

    install: Install | None = field(default_factory=chosen)
    """The AITER to tune for, which by default is the one in `--aiter`, or else the installed one.

    If there is no AITER, only CK is searched and no row has a baseline.
    """

    def is_tuned_by_default(self, backends: Collection[str] | None) -> bool:
        """Returns whether a run without `--for` tunes AITER's tables. `backends` is `--backend`."""
        if backends is None:
            return self.install is not None
        return self.name in backends

    def why_no_table(self, problem: Problem, device: Device) -> Reason | None:
        """Returns why a row in AITER's tables would have no effect on the shape, or None."""
        cause = why_not_exportable(problem, device, self.install)
        return Reason(NO_TABLE, cause) if cause else None

    def why_no_kernel(self, problem: Problem, device: Device) -> str | None:
        """Returns why neither CK nor AITER has a kernel for the shape, if that is known.

        A kernel counts even if this machine lacks its compiler, as the tuning machine may have it.
        """
        from tuner.aiter.inventory import inventory_of
        from tuner.aiter.ranking import Ranker

        ck_families = registry.families_for(problem, device, ["ck"])
        buildable = self.narrowed(Space())
        if any(family.rank(problem, device, buildable, limit=1).entries for family in ck_families):
            return None
        format = formats.format_of(problem)
        if not self.install or not format:
            return None  # AITER's own kernels cannot be listed, so the answer is not known
        ranker = Ranker(inventory_of(self.install, device.gfx), device)
        valid_kernels, rejected = ranker.rank(problem, format)
        if valid_kernels:
            return None
        # `rejected` has the causes in the order of the rules. The last cause is the most telling,
        # because the kernels that it rejected had passed all earlier rules.
        last_rule = f" ({next(reversed(rejected))})" if rejected else ""
        return f"none of AITER's kernels supports the shape{last_rule}"

    def lookup_shape(self, problem: Problem, device: Device) -> Problem:
        """Returns the problem at the size under which it is tuned and looked up.

        AITER looks a MoE call of 100 tokens up under 128, and would never read a row for 100. So if
        AITER does not try the problem's own size, the problem gets the first size that AITER tries.
        """
        problem = problem.lookup_shape(device)
        format = formats.format_of(problem)
        if not self.install or not format:
            return problem
        tried = self.install.sizes_tried(format, problem.size, getattr(problem, "N", 0))
        return problem if problem.size in tried else problem.resized(tried[0])

    def narrowed(self, space: Space) -> Space:
        """Returns the search space without the CK kernels that AITER cannot build."""
        return replace(space, consumer_rule=_CkRule())

    def why_refuses(
        self, family: Family[Any], problem: Problem, device: Device, candidate: Candidate
    ) -> Reason | None:
        """Returns why AITER cannot use a kernel that is otherwise valid for the shape, or None."""
        if family.backend == self.name:
            # Some of AITER's own kernels are safe only with a flag such as `--bf16-only`.
            return guarantees.why_unsafe(problem, candidate, self.install)
        # The kernel is CK's. AITER may read its row and yet run something else, such as no split-K.
        cause = self.install.why_ignores_ck(problem, candidate.split_k) if self.install else None
        if cause:
            return Reason("ignored", cause)
        if not can_build(family, problem, candidate):
            return Reason(FOREIGN_KERNEL, "AITER's templates cannot build this kernel")
        return None

    def extra_scope(self, problem: Problem) -> set[str]:
        """Returns words for a row's `scope` column, which records how wide the search was.

        With `--bf16-only`, for example, the user guarantees that the server has no fp16 layer. The
        search may then try more of AITER's kernels, and the row's scope gains `aiter:bf16-only`.
        """
        guarantee = guarantees.guarantee_for(problem, self.install)
        if guarantee and guarantees.is_given(guarantee):
            return {f"{self.name}:{guarantee.code}"}
        return set()

    def defaults(
        self, problem: Problem, device: Device, *, deterministic: bool = False
    ) -> Iterator[Candidate]:
        """Yields the baseline: a call of AITER's public op, with the tables that AITER has."""
        for family in registry.families_for(problem, device, [self.name]):
            # The family that calls the public op is a `RIVAL`: it is timed, but is never the row.
            if family.role is Role.RIVAL:
                ranking = family.rank(problem, device, Space(), limit=1)
                yield from (entry.candidate for entry in ranking.entries)

    def baseline_version(self, problem: Problem, device: Device) -> str:
        """Returns a hash that changes when AITER may run another kernel for the shape."""
        return self.install.baseline_version(problem, device) if self.install else ""

    def release(self) -> str:
        """Returns AITER's version, or an empty string if there is no AITER."""
        return self.install.version if self.install else ""

    def lookup(self, tables: Tables, problem: Problem, device: Device) -> Iterator[Answer]:
        """Yields our rows that AITER would miss after an export, then the row that it would use."""
        return self._after_export(tables, device).answers(problem)

    def describe_lookup(self, problem: Problem, device: Device) -> str:
        """Returns a line for `tune lookup` with the sizes that AITER tries, and in which table."""
        format = formats.format_of(problem)
        if format is None:
            return ""
        tried = self._require_install().sizes_tried(format, problem.size, getattr(problem, "N", 0))
        return f"AITER tries {problem.axis}={', '.join(map(str, tried))} in {format.file_name}"

    def sizes_to_tune(
        self, tables: Tables, problem: Problem, device: Device, sizes: Collection[int]
    ) -> Mapping[int, int | None]:
        """Maps each size to the size whose row would serve it in AITER, or to None if none can."""
        return self._after_export(tables, device).buckets(problem, sizes)

    def other_devices(self, tables: Tables, problem: Problem, device: Device) -> list[str]:
        """Returns the other GPUs for which we or AITER have a row of this shape, at any size."""
        shipped = self._after_export(tables, device).shipped_elsewhere(problem)
        return sorted({*shipped, *super().other_devices(tables, problem, device)})

    def export(self, offers: Offers) -> ConsumerExport:
        """Returns the files and variables that give AITER our rows, and each row's outcome.

        `offers` holds the rows that could be exported. Nothing is written here.
        """
        from tuner.aiter.export import folder

        export = folder.prepare(offers, self._require_install(), Path("export"))
        rows = []
        for decision in export.decisions:
            why_not = Reason(decision.outcome.name, decision.summary)
            held_back = None if decision.is_exported else why_not
            rows.append(ExportOutcome(decision.row, held_back, remark=decision.other))
        return ConsumerExport(export.part(), rows)

    def _require_install(self) -> Install:
        if self.install is None:
            remedy = "name a checkout or install with --aiter"
            raise TuneError("AITER is not installed here", code="no AITER", remedy=remedy)
        return self.install

    def _after_export(self, tables: Tables, device: Device) -> "AiterTables":
        """Returns the tables that AITER would load after an export of our `tables`."""
        return _cached_aiter_tables(self._require_install(), tables, device)


def can_build(family: Family[Any], problem: Problem, candidate: Candidate) -> bool:
    """Returns whether AITER's templates can build a CK kernel, or both kernels of a MoE layer."""
    if isinstance(family, TwoStageMoe):
        stages = family.parts(problem, candidate)  # type: ignore[arg-type]
        return all(can_build(family.stages, stage, kernel) for stage, kernel in stages)
    if not isinstance(family, GeneratedFamily):
        return False  # only a generated family has a template
    suits_aiter = _CkRule()
    return bool(suits_aiter(family, family.parameters(problem, candidate), problem))


@dataclass(frozen=True)
class _CkRule:
    """A filter for a `Space`, which keeps only the CK kernels that AITER can build.

    This is a class because a space is hashed by its `repr`, and a function's `repr` would contain
    a memory address.
    """

    def __call__(self, family: Any, parameters: Any, problem: Problem) -> Any:
        # A family that AITER has no template for has no `suits_aiter`.
        return hasattr(family, "suits_aiter") and family.suits_aiter(parameters, problem)


@functools.lru_cache(maxsize=8)
def _cached_aiter_tables(install: Install, tables: Tables, device: Device) -> "AiterTables":
    from tuner.aiter.lookup import AiterTables

    return AiterTables(install, tables, device)
