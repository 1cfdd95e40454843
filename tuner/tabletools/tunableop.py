"""The winners of torch's own libraries, as a TunableOp results file that plain torch loads."""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tuner.backends.vendor import solutions
from tuner.devices import Device
from tuner.files import require_own, require_writable, write_atomically
from tuner.kernels import registry
from tuner.ops.gemm import Gemm
from tuner.tables.policy import row_error
from tuner.tables.row import Row
from tuner.tabletools.offers import Offers

FILE_NAME = "tunableop_results.csv"
# torch puts the GPU's number into the name before it opens the file, so each GPU needs a copy.
GPUS = 8
# torch passes over a line without commas.
MARK = "# Written by `tune export`"


@dataclass(frozen=True)
class TunableOpExport:
    device: Device
    libraries: str
    """The versions that the file holds for."""
    rows: list[Row]
    held_back: dict[str, list[Row]]
    """By cause."""

    @property
    def places(self) -> dict[str, list[str]]:
        """The places of the rows, under what became of them."""
        groups = {f"held back: {cause}": rows for cause, rows in self.held_back.items()}
        groups["exported"] = self.rows
        return {title: [row.place for row in rows] for title, rows in groups.items() if rows}

    def text(self) -> str:
        return f"{MARK}\n{solutions.results_file(self.libraries, map(_entry, self.rows))}"


def prepare(offers: Offers) -> TunableOpExport:
    """Chooses the rows. A file holds for one set of versions, which is that of the newest row.

    Raises:
        TuneError: If the tables are for several devices.
    """
    device = offers.only_device()
    usable, held_back = [], defaultdict(list)
    for rows in offers.by_shape():
        ordered = sorted(rows, key=lambda row: (row["backend"] == "vendor", row["date"]))
        if cause := _why_held_back(ordered[-1], device):
            held_back[cause].append(ordered[-1])
        else:
            usable.append(ordered[-1])
    libraries = max(usable, key=lambda row: row["date"])["libraries"] if usable else ""
    outdated = "the newest row has other versions of torch or ROCm; tune it again"
    held_back[outdated] = [row for row in usable if row["libraries"] != libraries]
    current = [row for row in usable if row["libraries"] == libraries]
    return TunableOpExport(device, libraries, current, dict(held_back))


def write(export: TunableOpExport, folder: Path) -> list[Path]:
    """Writes a copy for each GPU, or nothing if no row can go out.

    Raises:
        TuneError: If that would overwrite a results file that is not from an export.
    """
    if not export.rows:
        return []
    require_writable(folder)
    files = [(folder / FILE_NAME).with_stem(f"{Path(FILE_NAME).stem}{gpu}") for gpu in range(GPUS)]
    for file in files:
        require_own([file], file, MARK)
    text = export.text()
    for file in files:
        write_atomically(file, text, durable=False)
    return files


def instructions(export: TunableOpExport, folder: Path) -> str:
    versions = ", ".join(map(" ".join, solutions.validators(export.libraries).items()))
    return (
        f"Wrote a file for each of {GPUS} GPUs. torch takes them only with {versions}.\n"
        "To use them, set\n    PYTORCH_TUNABLEOP_ENABLED=1 PYTORCH_TUNABLEOP_TUNING=0 "
        f"PYTORCH_TUNABLEOP_FILENAME={shlex.quote(str(folder.absolute() / FILE_NAME))}"
    )


def _why_held_back(row: Row, device: Device) -> str | None:
    problem = row.problem
    if not (
        isinstance(problem, Gemm)
        and solutions.is_tunable(problem)
        and registry.families_for(problem, device, ["vendor"])
    ):
        return "TunableOp takes only 16-bit GEMMs, and fp8 ones with plain weights and no blocks"
    if row["backend"] != "vendor":
        return "torch cannot run the winner; tune with --backend vendor, into another --results"
    if cause := registry.objection(problem, device, row.candidate):
        return cause
    if found := row_error(row):
        return f"{found.kind}; tune it again"
    if not solutions.validators(row["libraries"]):
        return "the row does not say which versions of torch and ROCm it holds for; tune it again"
    solution = solutions.Solution.parse(row["kernelName"])
    if solution and solution.libraries_hash != solutions.libraries_hash(row["libraries"]):
        return "its solution was found with other versions than `libraries` names; tune it again"
    return None


def _entry(row: Row) -> tuple[str, ...]:
    assert isinstance(row.problem, Gemm)
    solution = solutions.Solution.parse(row["kernelName"])
    name = solution.name if solution else solutions.DEFAULT
    return *solutions.signature(row.problem, row.gfx), name, f"{(row.time_us or 0) / 1e3:.6g}"
