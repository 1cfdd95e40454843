"""Implements the `Consumer` interface for dispatch.

A consumer is a program that reads the tuned tables. Dispatch is this package's own consumer:
`tuner.gemm`, `tuner.moe` and the other torch functions, which look a call up in the results folder
and launch the kernel that its row names.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tuner.consumers.base import Consumer
from tuner.consumers.export import ConsumerExport, Offers
from tuner.devices import Device
from tuner.errors import Reason
from tuner.export.folder import Part
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.tables import layout, lookup
from tuner.tables.answer import Answer
from tuner.tables.store import Tables


@dataclass(frozen=True)
class Dispatch(Consumer):
    """The consumer that runs a row's kernel from torch."""

    name = layout.DISPATCH
    title = "dispatch"
    backends = registry.OWN_BACKENDS

    deterministic: bool = False
    """Whether lookup takes only kernels that give the same bits at every call."""

    def is_tuned_by_default(self, backends: Collection[str] | None) -> bool:
        """Returns True, because every run without `--for` tunes dispatch's table."""
        return True

    def defaults(
        self, problem: Problem, device: Device, *, deterministic: bool = False
    ) -> Iterator[Candidate]:
        """Yields the kernels that dispatch runs if no row is usable, in its order of preference."""
        families = self.families(problem, device)
        space = Space(deterministic=deterministic or self.deterministic)
        return registry.default_candidates(problem, device, families, space)

    def lookup(self, tables: Tables, problem: Problem, device: Device) -> Iterator[Answer]:
        """Yields the measured and predicted rows that a call considers, in dispatch's order."""
        # Some shapes are tuned at a rounded size. The rows are stored under that rounded shape, but
        # a row's kernel must be valid for the call's exact shape.
        tuned, exact = problem.lookup_shape(device), problem.with_device_defaults(device)
        return lookup.answers(
            tables.series(tuned, device),
            tables.series(tuned, device, layout.PREDICTED),
            tuned.size,
            device,
            lambda row: self.why_unusable(exact, device, row.candidate),
        )

    def export(self, offers: Offers) -> ConsumerExport:
        """Adds nothing to an export, because dispatch reads the results folder itself."""
        return ConsumerExport(Part(self.name))

    def why_unusable(self, problem: Problem, device: Device, candidate: Candidate) -> Reason | None:
        """Returns why a call cannot run this kernel, given the call's `deterministic` flag."""
        if reason := self.why_cannot_run(problem, device, candidate):
            return reason
        family = registry.family_of(problem, device, candidate)
        if self.deterministic and not family.is_deterministic(problem, candidate):
            return Reason("not deterministic", "it is not deterministic")
        return None
