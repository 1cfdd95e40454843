"""Reads and writes AITER's tuned CSV tables, for `tune export` and for `apply.sh` on the server.

A row is kept as a `Record`, a dict of its cells' text. Values are not converted, so the rows that
we do not replace are written back intact. A `key` argument lists the columns that identify a row.
A series is the rows of one layer on one GPU, which differ only in M or the token count.
"""

import csv
import io
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tuner.aiter.deploy.gpu import GpuModel
from tuner.export.deploy import DeployError, digest

# Old tables have no gfx column, so it is inferred from the CU count of a whole or partitioned card.
GFX_BY_CU_NUM = {
    **dict.fromkeys((304, 228, 152, 80, 76, 40, 38, 20), "gfx942"),
    **dict.fromkeys((256, 128, 32), "gfx950"),
}
KERNEL_CHOICE_COLUMNS = (
    "libtype",
    "solidx",
    "splitK",
    "ksplit",
    "block_m",
    "kernelName",
    "kernelName1",
    "kernelName2",
    "nt",
)
"""The columns that decide which kernel a row runs, and how."""

HIPBLASLT = "hipblaslt"
"""In our records, this cell holds the hipBLASLt version for which the solution index is valid."""
_TEXT_COLUMNS = ("_tag", "kernelName", "kernelName1", "kernelName2")

Record = dict[str, str]
"""The cells of one line. The cell `place` holds its file and line number."""
Key = tuple[str, ...]


def shipped_files(root: Path, stem: str) -> list[Path]:
    """Returns the files that AITER ships for the table `<stem>.csv`, with the main file first.

    AITER loads them all, unless the table's `AITER_CONFIG_*` variable names other files.
    """
    configs = root / "aiter/configs"
    models = sorted((configs / "model_configs").glob(f"*{stem}*.csv"))
    files = [configs / f"{stem}.csv", *(path for path in models if "untuned" not in path.name)]
    return [path for path in files if path.is_file()]


def _users_files(variable: str, environment: Mapping[str, str]) -> list[Path]:
    """Returns the files that the user named in `variable`. Like AITER, it skips missing files."""
    named = map(Path, environment.get(variable, "").split(os.pathsep))
    return [path for path in named if path.is_file()]


def loaded_files(
    root: Path, stem: str, variable: str, environment: Mapping[str, str]
) -> list[Path]:
    """Returns the files that AITER loads. The user's own files replace the shipped ones."""
    if environment.get(variable):
        return _users_files(variable, environment)
    return shipped_files(root, stem)


def header_of(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return [name.strip() for name in next(csv.reader(file), []) if name.strip()]


def key_of(record: Mapping[str, str], columns: Sequence[str]) -> Key:
    """Returns the record's cells in `columns`, in lower case. A missing cell is ""."""
    return tuple([record.get(name, "").lower() for name in columns])


def series_name(record: Mapping[str, str], columns: Sequence[str]) -> str:
    """Returns a name that the rows of one layer on one GPU share."""
    return ",".join(key_of(record, columns))


def is_for(record: Record, gpu: GpuModel) -> bool:
    return record["cu_num"] == str(gpu.cu_num) and record["gfx"] in (gpu.gfx, "unknown")


def read_records(paths: Iterable[Path], key: Sequence[str]) -> dict[Key, Record]:
    """Returns the rows by key, in file order. Like AITER, it keeps the faster of two duplicates.

    Raises:
        DeployError: If a line is not a row of such a table.
    """
    records: dict[Key, Record] = {}
    for path in paths:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = csv.reader(file)
            try:
                header = [name.strip() for name in next(lines, [])]
                for cells in lines:
                    if not any(cells):  # a blank line
                        continue
                    record = dict(zip(header, map(str.strip, cells), strict=False))
                    record["place"] = f"{path}:{lines.line_num}"
                    _add_missing_cells(record)
                    row_key = key_of(record, key)
                    if row_key not in records or _time_us(record) < _time_us(records[row_key]):
                        records[row_key] = record
            except csv.Error as error:
                raise DeployError(f"{path}:{lines.line_num}: {error}; repair the file") from None
    return records


def series_hashes(
    records: Iterable[Record], key: Sequence[str], series: Sequence[str]
) -> dict[str, str]:
    """Maps each `series_name` to a hash of its rows' keys and of the kernels that they run.

    `series` lists the columns that identify a series. An export stores these hashes, so that
    `apply.sh` can tell whether the rows that ours were timed against have changed.
    """
    members = defaultdict(list)
    for record in records:
        members[series_name(record, series)].append(key_of(record, (*key, *KERNEL_CHOICE_COLUMNS)))
    return {name: digest(sorted(rows)) for name, rows in members.items()}


def render(records: Iterable[Record], columns: Sequence[str]) -> str:
    """Returns a table's CSV text.

    A missing number is written as 0. AITER would read an empty cell as NaN, which is truthy.
    """
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    missing = {name: "" if name in _TEXT_COLUMNS else "0" for name in columns}
    for record in records:
        writer.writerow([record.get(name, missing[name]) for name in columns])
    return text.getvalue()


def _add_missing_cells(record: Record) -> None:
    """Checks `cu_num`, and fills in the columns that some files lack, such as `gfx`."""
    if not record.get("cu_num", "").isdecimal():
        raise DeployError(
            f"{record['place']}: cu_num is '{record.get('cu_num', '')}'; give a count of CUs"
        )
    if record.get("gfx", "") in ("", "0"):
        record["gfx"] = GFX_BY_CU_NUM.get(int(record["cu_num"]), "unknown")
    if "token" in record:  # a row of the MoE table
        record["libtype"] = ""
        for switch in ("run_1stage", "xbf16", "flat", "nt"):  # a missing switch is off
            record[switch] = record.get(switch) or "0"
    elif not record.get("libtype"):
        # An assembly kernel has a mangled C++ name, which starts with `_ZN`.
        record["libtype"] = "asm" if record.get("kernelName", "").startswith("_ZN") else "ck"


def _time_us(record: Record) -> float:
    """Returns the row's time, or infinity if the row has no valid time."""
    try:
        time_us = float(record.get("us", ""))
    except ValueError:
        return math.inf
    return time_us if time_us > 0 else math.inf
