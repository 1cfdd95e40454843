"""Implements the `Consumer` interface for torch's TunableOp.

TunableOp reads a results file that names a *solution* (a numbered kernel of hipBLASLt or rocBLAS)
for each GEMM shape. The numbers change between releases, so the file starts with the versions of
torch and ROCm, and torch ignores a file with other versions. A row keeps those versions in its
`libraries` column.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tuner.backends.vendor import solutions
from tuner.consumers.base import NO_TABLE, Consumer
from tuner.consumers.export import ConsumerExport, ExportOutcome, Offers
from tuner.devices import Device
from tuner.errors import Reason
from tuner.export.folder import Part
from tuner.kernels.candidate import Candidate
from tuner.kernels.library import LibraryFamily
from tuner.ops.gemm import Gemm
from tuner.ops.problem import Problem
from tuner.tables.answer import Answer, Tier, why_refuted
from tuner.tables.row import Row, RowStatus
from tuner.tables.store import Tables
from tuner.tables.trust import row_error

FILE_STEM = "tunableop_results"
# GPU 3 reads `tunableop_results3.csv`, so the export has a copy for each of this many GPUs.
GPUS = 8
# This line marks the file as ours. torch skips the line, because it has no commas.
MARK = "# Written by `tune export`"
_TUNE_AGAIN = "tune it again"


@dataclass(frozen=True)
class TunableOp(Consumer):
    """The consumer behind `torch.nn.functional.linear` and `torch._scaled_mm`."""

    name = "tunableop"
    title = "TunableOp"
    backends = ("vendor",)

    def why_no_table(self, problem: Problem, device: Device) -> Reason | None:
        is_tunable = isinstance(problem, Gemm) and solutions.is_tunable(problem)
        if is_tunable and self.families(problem, device):
            return None
        text = "TunableOp takes only 16-bit GEMMs, and fp8 ones with plain weights and no blocks"
        return Reason(NO_TABLE, text)

    def defaults(
        self, problem: Problem, device: Device, *, deterministic: bool = False
    ) -> Iterator[Candidate]:
        """Yields the kernel that runs without our row, which is the library's own choice."""
        candidate = Candidate(LibraryFamily.backend, LibraryFamily.kernel)
        if not self.why_cannot_run(problem, device, candidate):
            yield candidate

    def lookup(self, tables: Tables, problem: Problem, device: Device) -> Iterator[Answer]:
        """Yields only rows of this very size, because TunableOp never rounds a size."""
        series = tables.series(problem, device, self.name)
        for row in series.at(problem.size):
            reason = self._why_held_back(row, device) or why_refuted(series, row, problem.size)
            yield Answer(Tier.EXACT, row.candidate, row, reason)

    def sizes_to_tune(
        self, tables: Tables, problem: Problem, device: Device, sizes: Collection[int]
    ) -> Mapping[int, int | None]:
        """Maps each size to the size whose row would serve it, which is the same size."""
        return {size: size for size in sizes}

    def export(self, offers: Offers) -> ConsumerExport:
        """Returns a results file for the library versions of the newest row.

        A file is valid for only one set of versions, so rows with other versions are held back.
        """
        device = offers.only_device()
        # `offers.shapes` has a list of rows for each shape, with the preferred row first.
        preferred_rows = [shape_rows[0] for shape_rows in offers.shapes]
        rows = [ExportOutcome(row, self._why_held_back(row, device)) for row in preferred_rows]
        usable = [exported.row for exported in rows if not exported.held_back]
        if not usable:
            return ConsumerExport(Part(self.name), rows)
        libraries = max(usable, key=lambda row: row["date"])["libraries"]
        cause = "the newest row has other versions of torch or ROCm"
        outdated = Reason("versions", cause, _TUNE_AGAIN)
        for index, exported in enumerate(rows):
            if not exported.held_back and exported.row["libraries"] != libraries:
                rows[index] = ExportOutcome(exported.row, outdated)
        entries = (_entry(exported.row) for exported in rows if not exported.held_back)
        text = f"{MARK}\n{solutions.results_file(libraries, entries)}"
        variables = {
            "PYTORCH_TUNABLEOP_ENABLED": "1",
            "PYTORCH_TUNABLEOP_TUNING": "0",
            # `apply.sh` replaces `{export}` with the path of the export folder.
            "PYTORCH_TUNABLEOP_FILENAME": f"{{export}}/{FILE_STEM}.csv",
        }
        files = {f"{FILE_STEM}{gpu}.csv": text for gpu in range(GPUS)}
        return ConsumerExport(Part(self.name, files, variables), rows)

    def _why_held_back(self, row: Row, device: Device) -> Reason | None:
        """Returns why the row cannot go into a results file, or None if it can."""
        if reason := self.why_no_table(row.problem, device):
            return reason
        if row["backend"] not in self.backends:
            return Reason("foreign kernel", "torch cannot run it", "tune with --for tunableop")
        if reason := self.why_cannot_run(row.problem, device, row.candidate):
            return reason
        if error := row_error(row):
            return Reason(error.code, error.code, _TUNE_AGAIN)
        if row.status is RowStatus.SLOW:
            return Reason("slow", "verification found it slower than the default", _TUNE_AGAIN)
        if not solutions.validators(row["libraries"]):
            text = "the row does not say which versions of torch and ROCm it is valid for"
            return Reason("versions", text, _TUNE_AGAIN)
        solution = solutions.Solution.parse(row["kernelName"])
        if solution and solution.libraries_hash != solutions.libraries_hash(row["libraries"]):
            text = "its solution was found with other versions than `libraries` names"
            return Reason("versions", text, _TUNE_AGAIN)
        return None


def _entry(row: Row) -> tuple[Any, ...]:
    """Returns the cells of the row's line in a results file."""
    assert isinstance(row.problem, Gemm)
    solution = solutions.Solution.parse(row["kernelName"])
    name = solution.name if solution else solutions.DEFAULT
    time_ms = (row.time_us or 0) / 1e3
    return *solutions.signature(row.problem, row.gfx), name, f"{time_ms:.6g}"
