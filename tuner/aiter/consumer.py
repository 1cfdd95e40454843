"""Makes AITER a consumer. Its public ops read the tables that an export gives it."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.aiter import formats, guarantees
from tuner.aiter.install import Install, chosen, why_not_exportable
from tuner.consumers.base import FOREIGN_KERNEL, NO_TABLE, Consumer
from tuner.consumers.export import ConsumerExport, Exported, Offers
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
    """Without an AITER, only CK is searched and no row has a baseline."""

    def joins_by_default(self, backends: Collection[str] | None) -> bool:
        if backends is None:
            return self.install is not None
        return self.name in backends

    def why_no_table(self, problem: Problem, device: Device) -> Reason | None:
        cause = why_not_exportable(problem, device, self.install)
        return Reason(NO_TABLE, cause) if cause else None

    def why_no_kernel(self, problem: Problem, device: Device) -> str | None:
        """Returns why neither CK nor AITER has a kernel for the shape, if that is known.

        A kernel counts even if this machine lacks its compiler, as the tuning machine may have it.
        """
        from tuner.aiter.inventory import inventory_of
        from tuner.aiter.ranking import Ranker

        ck, space = registry.families_for(problem, device, ["ck"]), self.narrowed(Space())
        if any(family.rank(problem, device, space, 1).entries for family in ck):
            return None
        if not (self.install and (format := formats.format_of(problem))):
            return None
        ranker = Ranker(inventory_of(self.install, device.gfx), device)
        kernels, rejected = ranker.rank(problem, format)
        why = f" ({next(reversed(rejected))})" if rejected else ""
        return None if kernels else f"none of AITER's kernels takes it{why}"

    def as_tuned(self, problem: Problem, device: Device) -> Problem:
        """Returns the problem to tune.

        If AITER never looks up the problem's size, it is replaced by the first size that AITER
        tries.
        """
        problem = problem.as_tuned(device)
        if not (self.install and (format := formats.format_of(problem))):
            return problem
        tried = self.install.sizes_tried(format, problem.size, getattr(problem, "N", 0))
        return problem if problem.size in tried else problem.resized(tried[0])

    def narrowed(self, space: Space) -> Space:
        return replace(space, consumer_rule=_CkRule())

    def why_refuses(
        self, family: Family[Any], problem: Problem, device: Device, candidate: Candidate
    ) -> Reason | None:
        if family.backend == self.name:
            return guarantees.why_unsafe(problem, candidate, self.install)
        if self.install and (cause := self.install.why_ignores_ck(problem, candidate.split_k)):
            return Reason("ignored", cause)
        if not can_build(family, problem, candidate):
            return Reason(FOREIGN_KERNEL, "AITER's templates cannot build this kernel")
        return None

    def extra_scope(self, problem: Problem) -> set[str]:
        """Returns a word such as `aiter:bf16-only` if that flag admits more of AITER's kernels."""
        guarantee = guarantees.guarantee_for(problem, self.install)
        if guarantee and guarantees.is_given(guarantee):
            return {f"{self.name}:{guarantee.code}"}
        return set()

    def defaults(
        self, problem: Problem, device: Device, *, deterministic: bool = False
    ) -> Iterator[Candidate]:
        """Yields the public op, which runs whatever AITER's present tables choose."""
        for family in registry.families_for(problem, device, [self.name]):
            if family.role is Role.RIVAL:
                yield from (e.candidate for e in family.rank(problem, device, Space(), 1).entries)

    def baseline_version(self, problem: Problem, device: Device) -> str:
        return self.install.baseline_version(problem, device) if self.install else ""

    def release(self) -> str:
        return self.install.version if self.install else ""

    def lookup(self, tables: Tables, problem: Problem, device: Device) -> Iterator[Answer]:
        return self._tables(tables, device).answers(problem)

    def describe_lookup(self, problem: Problem, device: Device) -> str:
        if not (format := formats.format_of(problem)):
            return ""
        tried = self._require_install().sizes_tried(format, problem.size, getattr(problem, "N", 0))
        return f"AITER tries {problem.axis}={', '.join(map(str, tried))} in {format.file_name}"

    def sizes_to_tune(
        self, tables: Tables, problem: Problem, device: Device, sizes: Collection[int]
    ) -> Mapping[int, int | None]:
        return self._tables(tables, device).buckets(problem, sizes)

    def other_devices(self, tables: Tables, problem: Problem, device: Device) -> list[str]:
        shipped = self._tables(tables, device).shipped_elsewhere(problem)
        return sorted({*shipped, *super().other_devices(tables, problem, device)})

    def export(self, offers: Offers) -> ConsumerExport:
        from tuner.aiter.export import folder

        export = folder.prepare(offers, self._require_install(), Path("export"))
        rows = [
            Exported(d.row, None if d.is_exported else Reason(d.outcome.name, d.summary), d.other)
            for d in export.decisions
        ]
        return ConsumerExport(export.part(), rows)

    def _require_install(self) -> Install:
        if self.install is None:
            remedy = "name a checkout or install with --aiter"
            raise TuneError("AITER is not installed here", code="no AITER", remedy=remedy)
        return self.install

    def _tables(self, tables: Tables, device: Device) -> "AiterTables":
        return _tables_of(self._require_install(), tables, device)


def can_build(family: Family[Any], problem: Problem, candidate: Candidate) -> bool:
    """Returns whether AITER's templates can build one of our CK kernels, with all its stages."""
    if isinstance(family, TwoStageMoe):
        stages = family.parts(problem, candidate)  # type: ignore[arg-type]
        return all(can_build(family.stages, *stage) for stage in stages)
    if not isinstance(family, GeneratedFamily):
        return False
    return bool(_CkRule()(family, family.parameters(problem, candidate), problem))


@dataclass(frozen=True)
class _CkRule:
    """Keeps the kernels that AITER can build. It is a class so that its `repr` never changes."""

    def __call__(self, family: Any, k: Any, problem: Problem) -> Any:
        return hasattr(family, "suits_aiter") and family.suits_aiter(k, problem)


@functools.lru_cache(maxsize=8)
def _tables_of(install: Install, tables: Tables, device: Device) -> "AiterTables":
    from tuner.aiter.lookup import AiterTables

    return AiterTables(install, tables, device)
