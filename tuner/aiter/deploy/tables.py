"""Reads and writes AITER's tables as text, so that the rows which we do not replace stay intact."""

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
DECIDING = (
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
"""The columns that say what a row runs."""

HIPBLASLT = "hipblaslt"
"""In our records, this cell holds the hipBLASLt version for which the solution index is valid."""
_TEXT_COLUMNS = ("_tag", "kernelName", "kernelName1", "kernelName2")

Record = dict[str, str]
"""The cells of one line. The cell `place` holds its file and line number."""
Key = tuple[str, ...]


def shipped_files(root: Path, stem: str) -> list[Path]:
    """Returns the files that AITER loads while the table's variable is unset, main file first."""
    configs = root / "aiter/configs"
    models = sorted((configs / "model_configs").glob(f"*{stem}*.csv"))
    files = [configs / f"{stem}.csv", *(path for path in models if "untuned" not in path.name)]
    return [path for path in files if path.is_file()]


def own_files(variable: str, environment: Mapping[str, str]) -> list[Path]:
    """Returns the files that the user's variable names. AITER too skips one that is missing."""
    named = map(Path, environment.get(variable, "").split(os.pathsep))
    return [path for path in named if path.is_file()]


def loaded_files(
    root: Path, stem: str, variable: str, environment: Mapping[str, str]
) -> list[Path]:
    """Returns the files that AITER loads. The user's own files replace the shipped ones."""
    if environment.get(variable):
        return own_files(variable, environment)
    return shipped_files(root, stem)


def header_of(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return [name.strip() for name in next(csv.reader(file), []) if name.strip()]


def key_of(record: Mapping[str, str], columns: Sequence[str]) -> Key:
    return tuple([record.get(name, "").lower() for name in columns])


def series_name(record: Mapping[str, str], columns: Sequence[str]) -> str:
    """Returns a name that the rows of one layer on one GPU share."""
    return ",".join(key_of(record, columns))


def is_for(record: Record, gpu: GpuModel) -> bool:
    return record["cu_num"] == str(gpu.cu_num) and record["gfx"] in (gpu.gfx, "unknown")


def read_records(paths: Iterable[Path], key: Sequence[str]) -> dict[Key, Record]:
    """Returns the rows in file order. If two share a key, the faster stays, as in AITER.

    Raises:
        DeployError: If a line is not a row of such a table.
    """
    records: dict[Key, Record] = {}
    for path in paths:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = csv.reader(file)
            try:
                header = [name.strip() for name in next(lines, [])]
                for cells in filter(any, lines):
                    record = dict(zip(header, map(str.strip, cells), strict=False))
                    record["place"] = f"{path}:{lines.line_num}"
                    _complete(record)
                    found = key_of(record, key)
                    if found not in records or _time_us(record) < _time_us(records[found]):
                        records[found] = record
            except csv.Error as error:
                raise DeployError(f"{path}:{lines.line_num}: {error}; repair the file") from None
    return records


def series_hashes(
    records: Iterable[Record], key: Sequence[str], series: Sequence[str]
) -> dict[str, str]:
    """Maps each `series_name` to a hash of its rows' keys and of the kernels that they run."""
    members = defaultdict(list)
    for record in records:
        members[series_name(record, series)].append(key_of(record, (*key, *DECIDING)))
    return {name: digest(sorted(rows)) for name, rows in members.items()}


def render(records: Iterable[Record], columns: Sequence[str]) -> str:
    """Returns a table's CSV text.

    A missing number is written as 0, because AITER reads an empty cell as true.
    """
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    missing = {name: "" if name in _TEXT_COLUMNS else "0" for name in columns}
    writer.writerows([record.get(name, missing[name]) for name in columns] for record in records)
    return text.getvalue()


def _complete(record: Record) -> None:
    """Adds the cells that only some of a table's files have."""
    if not record.get("cu_num", "").isdecimal():
        raise DeployError(
            f"{record['place']}: cu_num is '{record.get('cu_num', '')}'; give a count of CUs"
        )
    if record.get("gfx", "") in ("", "0"):
        record["gfx"] = GFX_BY_CU_NUM.get(int(record["cu_num"]), "unknown")
    if "token" in record:
        record["libtype"] = ""
        record |= {name: record.get(name) or "0" for name in ("run_1stage", "xbf16", "flat", "nt")}
    elif not record.get("libtype"):
        record["libtype"] = "asm" if record.get("kernelName", "").startswith("_ZN") else "ck"


def _time_us(record: Record) -> float:
    try:
        time_us = float(record.get("us", ""))
    except ValueError:
        return math.inf
    return time_us if time_us > 0 else math.inf
