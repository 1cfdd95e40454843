"""Names the files of a results folder, and locks them for writers.

A consumer is a program that reads tables, such as AITER or dispatch (`tuner.gemm`).

results/gfx942_cu304/gemm.csv             dispatch's table
results/gfx942_cu304/gemm.NAME.csv        another consumer's table, or the untimed predictions
results/gfx942_cu304/history/gemm.csv     a table's history: its replaced and wrong kernels
results/.tune/                            the locks and the journal of runs, which git ignores
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tuner.devices import folder_name
from tuner.files import unwritable, write_atomically
from tuner.ops import OPS
from tuner.tables.row import DeviceKey

DISPATCH = "dispatch"
PREDICTED = "predicted"
HISTORY_FOLDER = "history"
STATE_FOLDER = ".tune"

_DEVICE_FOLDER = re.compile(r"(?P<gfx>\w+)_cu(?P<cu_num>\d+)")
_FILE_NAME = re.compile(r"(?P<op>\w+)(?:\.(?P<name>[a-z][a-z0-9-]*))?\.csv")


class TableId(NamedTuple):
    """Names one table of a results folder."""

    device: DeviceKey
    op: str
    name: str = DISPATCH
    """The name of a consumer, or `PREDICTED`."""

    def path(self, results: Path) -> Path:
        file_name = f"{self.op}.csv" if self.name == DISPATCH else f"{self.op}.{self.name}.csv"
        return results / folder_name(*self.device) / file_name

    def history_path(self, results: Path) -> Path:
        path = self.path(results)
        return path.parent / HISTORY_FOLDER / path.name


def device_of(folder: Path) -> DeviceKey | None:
    """Returns the device that a folder such as `gfx942_cu304` is named for."""
    match = _DEVICE_FOLDER.fullmatch(folder.name)
    return (match["gfx"], int(match["cu_num"])) if match else None


def table_at(path: Path) -> TableId | None:
    """Returns the table that a table file or a history file belongs to, or else None."""
    folder = path.parent.parent if path.parent.name == HISTORY_FOLDER else path.parent
    device, match = device_of(folder), _FILE_NAME.fullmatch(path.name)
    if not (device and match and match["op"] in OPS):
        return None
    return TableId(device, match["op"], match["name"] or DISPATCH)


def devices_in(results: Path) -> list[DeviceKey]:
    folders = (folder for folder in results.glob("*_cu*") if folder.is_dir())
    return sorted(filter(None, map(device_of, folders)))


def tables_in(results: Path) -> list[TableId]:
    """Returns the tables that have a file or a history in the folder."""
    files = [*results.glob("*_cu*/*.csv"), *results.glob(f"*_cu*/{HISTORY_FOLDER}/*.csv")]
    return sorted(set(filter(None, map(table_at, files))))


def state_dir(results: Path) -> Path:
    """Returns the folder of the locks and the journal, and makes it if it is missing."""
    folder = results / STATE_FOLDER
    if not (folder / ".gitignore").exists():
        write_atomically(folder / ".gitignore", "*\n")
    return folder


@contextlib.contextmanager
def locked(results: Path, table: TableId) -> Iterator[None]:
    """Holds the lock on a table and its history.

    To avoid a deadlock, a caller that needs several tables must lock them in sorted order.
    """
    import filelock

    path = table.path(results)
    try:
        with filelock.FileLock(state_dir(results) / f"{path.parent.name}.{path.name}.lock"):
            yield
    except OSError as error:
        raise unwritable(results, error) from None


def remove_temporary_files(results: Path) -> None:
    """Removes the temporary files that killed writers left behind.

    A live writer holds the table's lock for as long as its temporary file exists. So a file that is
    still there once this function has the lock belongs to no writer.
    """
    # `write_atomically` writes `gemm.csv` by way of `.gemm.csv.<32 hex digits>.tmp`.
    hex_digits = "[0-9a-f]" * 32
    for leftover in list(results.glob(f"*_cu*/**/.*.csv.{hex_digits}.tmp")):
        file_name, _, _ = leftover.name.removeprefix(".").rsplit(".", 2)
        if table := table_at(leftover.with_name(file_name)):
            with locked(results, table):
                leftover.unlink(missing_ok=True)
