"""Defines `Consumer`, the interface of a program that reads our tables and launches kernels.

Each consumer has a table of its own, because each can run different kernels. A *race* is the tuning
of one shape. Its *baseline* is the kernel that the consumer runs without our row. A *family* is the
set of kernels that one backend has for one kind of problem, such as CK's block-scale GEMMs.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tuner.consumers.export import ConsumerExport, Offers
from tuner.devices import Device, folder_names
from tuner.errors import Reason
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Role
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.tables.answer import SLOWER_THAN_DEFAULT, Answer, Tier, why_refuted
from tuner.tables.layout import TableId
from tuner.tables.row import Row
from tuner.tables.store import Tables
from tuner.values import next_power_of_two

NO_TABLE = "no table"
"""This `Reason.code` means that the consumer looks up no row for the shape."""
FOREIGN_KERNEL = "foreign kernel"
"""This `Reason.code` means that the consumer has no way to run the kernel."""
INVALID_KERNEL = "invalid kernel"
"""This `Reason.code` means that the kernel cannot run the shape."""


@dataclass(frozen=True)
class Consumer(ABC):
    """A program that reads a table of ours, such as dispatch or torch's TunableOp.

    Search, merge, diff, check, coverage and nightly know consumers only through this class. An
    instance is sent to the process of each GPU, so it must be small and picklable.
    """

    name: ClassVar[str]
    """The word after `--for`, which is also in the names of the consumer's tables."""
    title: ClassVar[str]
    """What messages call the consumer."""
    backends: ClassVar[tuple[str, ...]]
    """The backends whose kernels the consumer can run."""

    # Methods for tuning

    def is_tuned_by_default(self, backends: Collection[str] | None) -> bool:
        """Returns whether a run without `--for` tunes this table, given the run's `--backend`."""
        return False

    def why_no_table(self, problem: Problem, device: Device) -> Reason | None:
        """Returns why a row would have no effect on this shape, or None if it would have one."""
        return None

    def lookup_shape(self, problem: Problem, device: Device) -> Problem:
        """Returns the shape that the consumer looks up when it is called with `problem`."""
        return problem.lookup_shape(device)

    def narrowed(self, space: Space) -> Space:
        """Returns the search space without the tile configurations that the consumer cannot run."""
        return space

    def why_refuses(
        self, family: Family[Any], problem: Problem, device: Device, candidate: Candidate
    ) -> Reason | None:
        """Returns why the consumer cannot use a kernel that is otherwise valid for the shape.

        A race calls this for many candidates, so it should be quick. For a MoE layer, `problem` may
        be just one of the layer's two GEMMs.
        """
        return None

    def extra_scope(self, problem: Problem) -> set[str]:
        """Returns words for a row's `scope` column, if a flag lets the consumer use more kernels.

        That column records how wide the row's search was. `tune nightly` searches a shape again if
        its row lacks one of these words.
        """
        return set()

    @abstractmethod
    def defaults(
        self, problem: Problem, device: Device, *, deterministic: bool = False
    ) -> Iterator[Candidate]:
        """Yields the kernels that the consumer runs without our row, in its order of preference.

        The first kernel that works is the baseline. A race times the baseline even if flags such as
        `--kernel` leave it out of the search.
        """

    def baseline_version(self, problem: Problem, device: Device) -> str:
        """Returns a text that changes whenever the baseline of this shape may have changed."""
        return ""

    def release(self) -> str:
        """Returns the version of the consumer's own kernels.

        A kernel that gives a wrong result is barred only as long as this version stays the same.
        """
        return ""

    # Methods for `tune lookup`, `coverage` and `estimate`

    @abstractmethod
    def lookup(self, tables: Tables, problem: Problem, device: Device) -> Iterator[Answer]:
        """Yields the rows that the consumer considers for a call, in its own order."""

    def describe_lookup(self, problem: Problem, device: Device) -> str:
        """Returns a line for `tune lookup` on where the consumer looks, if that is not obvious."""
        return ""

    def sizes_to_tune(
        self, tables: Tables, problem: Problem, device: Device, sizes: Collection[int]
    ) -> Mapping[int, int | None]:
        """Maps each size to the size whose row would serve it, or to None if no row can."""
        return {size: next_power_of_two(size) for size in sizes}

    def other_devices(self, tables: Tables, problem: Problem, device: Device) -> list[str]:
        """Returns the folder names of the other devices with rows for this shape, at any size."""
        tuned = self.lookup_shape(problem, device)
        keys_with_rows = []
        for key in tables.devices:
            table = TableId(key, problem.op, self.name)
            if key != device.key and tables.has_series(table, tuned):
                keys_with_rows.append(key)
        return folder_names(keys_with_rows)

    # Methods for `tune export`

    @abstractmethod
    def export(self, offers: Offers) -> ConsumerExport:
        """Returns the files and variables that give the consumer our rows. It writes nothing."""

    # Methods that all consumers share

    def choices(self, tables: Tables, problem: Problem, device: Device) -> Iterator[Answer]:
        """Yields every kernel that a call considers, in order. The first without a `reason` runs.

        The rows come first, and then the default kernels. Last come the rows of other sizes that
        were passed over as probably slower than the default, in case no default can run the shape.
        """
        last_resorts = []
        for answer in self.lookup(tables, problem, device):
            yield answer
            if answer.reason and answer.reason.code == SLOWER_THAN_DEFAULT:
                last_resorts.append(replace(answer, reason=None))
        tuned = self.lookup_shape(problem, device)
        series = tables.series(tuned, device, self.name)
        for candidate in self.defaults(problem.with_device_defaults(device), device):
            # A default is skipped too if the tables record that it gave a wrong result.
            why_wrong = why_refuted(series, Row.of(device, tuned, candidate), tuned.size)
            yield Answer(Tier.DEFAULT, candidate, reason=why_wrong)
        yield from last_resorts

    def table(self, problem: Problem, device: Device) -> TableId:
        return TableId(device.key, problem.op, self.name)

    def families(self, problem: Problem, device: Device) -> Sequence[Family[Any]]:
        """Returns the families whose kernels may become the consumer's row for this shape."""
        families = registry.families_for(problem, device, self.backends)
        # A `RIVAL` is only timed for comparison. It names no kernel that a row could record.
        return [family for family in families if family.role is not Role.RIVAL]

    def why_cannot_run(
        self, problem: Problem, device: Device, candidate: Candidate
    ) -> Reason | None:
        """Returns why a kernel cannot be the consumer's row for this shape, if it cannot."""
        family = None
        if candidate.backend in self.backends:
            family = registry.find_family(problem, device, candidate)
        if family is None or family.role is Role.RIVAL:
            return Reason(FOREIGN_KERNEL, f"{self.title} has no such kernel for {device.gfx}")
        if cause := family.why_invalid(problem, device, candidate):
            return Reason(INVALID_KERNEL, cause)
        return self.why_refuses(family, problem, device, candidate)
