"""AITER's tables as text, so that the rows which an export does not replace stay as they are."""

import csv
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .folders import MisfitError, digest

# Old tables have no gfx column. These are the cards of their time, whole and partitioned.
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
)
"""The columns that say what a row runs."""

HIPBLASLT = "hipblaslt"
"""A column of the export's own rows: the version of the library that numbered a solution."""

Record = dict[str, str]
"""A line's cells, and under `place` its file and line."""
Key = tuple[str, ...]


class Table(NamedTuple):
    """What an export's manifest says of one table."""

    stem: str
    variable: str
    columns: list[str]
    key: list[str]
    series: list[str]
    """The part of the key that all rows share which can serve each other's calls."""
    seen: dict[str, str]
    """For each series that the export changes, a hash of the rows that it was raced against."""
    modules: dict[str, str]
    """For each libtype, the module that AITER builds from the table."""
    picks_by_name: bool
    """Whether such a module serves any row whose kernel it has."""
    fatal_id: str
    """An id that AITER's generator would stumble over in an assembly row."""


class Merged(NamedTuple):
    notes: list[str]
    """On the rows that were left out."""
    modules: dict[str, str]
    """For each module that has to be built anew, a hash of its rows."""


def shipped_files(root: Path, stem: str) -> list[Path]:
    configs = root / "aiter/configs"
    models = sorted((configs / "model_configs").glob(f"*{stem}*.csv"))
    files = [configs / f"{stem}.csv", *(path for path in models if "untuned" not in path.name)]
    return [path for path in files if path.is_file()]


def own_files(variable: str, environment: Mapping[str, str]) -> list[Path]:
    """The user's tables. AITER too passes over a file that is not there."""
    named = map(Path, environment.get(variable, "").split(os.pathsep))
    return [path for path in named if path.is_file()]


def key_of(record: Mapping[str, str], columns: Sequence[str]) -> Key:
    return tuple([record.get(name, "").lower() for name in columns])


def read_records(paths: Iterable[Path], key: Sequence[str]) -> dict[Key, Record]:
    """In the files' order. Of two rows for one key the faster stays, as in AITER's own merge."""
    records: dict[Key, Record] = {}
    for path in paths:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = csv.reader(file)
            header = [name.strip() for name in next(lines, [])]
            for cells in filter(any, lines):
                record = dict(zip(header, map(str.strip, cells), strict=False))
                record["place"] = f"{path}:{lines.line_num}"
                held = records.setdefault(found := key_of(_completed(record), key), record)
                if held is not record and _time_us(record) < _time_us(held):
                    records[found] = record
    return records


def series_digests(
    records: Iterable[Record], key: Sequence[str], series: Sequence[str]
) -> dict[str, str]:
    """A hash of what the rows of each series run."""
    members = defaultdict(list)
    for record in records:
        members[",".join(key_of(record, series))].append(key_of(record, (*key, *DECIDING)))
    return {name: digest(sorted(rows)) for name, rows in members.items()}


def merge(
    table: Table,
    shipped: list[Path],
    own: list[Path],
    ours: Path,
    hipblaslt: str,
    to: Path,
) -> Merged:
    """Writes the whole table to `to`: the shipped rows, the user's over them, and ours on top."""
    records = read_records(shipped, table.key) | read_records(own, table.key)
    columns = table.columns
    if "gfx" in table.key:  # earlier releases take no column but their own
        named = (name for record in records.values() for name in record if name != "place")
        columns = list(dict.fromkeys([*columns, *named]))
    seen = series_digests(records.values(), table.key, table.series)
    kernel = ("gfx", "cu_num", "kernelName")
    built = {key_of(record, kernel) for record in records.values() if table.picks_by_name}
    stale = set(table.modules) if own else set()  # nobody knows which table they were built from
    left_out = {}
    for key, record in read_records([ours], table.key).items():
        series = ",".join(key_of(record, table.series))
        if seen.get(series) != table.seen.get(series):
            left_out[series] = "AITER's rows for them, or your own, have changed since the export"
        elif record.get(HIPBLASLT, "") not in ("", hipblaslt):
            left_out[series] = "their solutions are numbered by another hipBLASLt"
        else:
            records[key] = record
            if key_of(record, kernel) not in built:
                stale.add(record["libtype"])
    with to.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for record in records.values():
            is_fatal = record["libtype"] == "asm" and record.get("kernelId") == table.fatal_id
            writer.writerow(record | {"kernelId": "-1"} if is_fatal else record)

    def rows_of(libtype: str) -> list[Key]:
        deciding = (*table.key, *DECIDING)
        return [key_of(r, deciding) for r in records.values() if r["libtype"] == libtype]

    return Merged(
        [
            f"{table.stem}: left out the rows for {s}: {why}; tune again"
            for s, why in left_out.items()
        ],
        {name: digest(rows_of(lib)) for lib, name in table.modules.items() if lib in stale},
    )


def _completed(record: Record) -> Record:
    """Files of one table differ in their columns, and AITER would read an empty cell as true."""
    if not record.get("cu_num", "").isdecimal():
        raise MisfitError(
            f"{record['place']}: cu_num is '{record.get('cu_num', '')}'; give a count of CUs"
        )
    if record.get("gfx", "") in ("", "0"):
        record["gfx"] = GFX_BY_CU_NUM.get(int(record["cu_num"]), "unknown")
    if "token" in record:
        record["libtype"] = ""
        record |= {name: record.get(name) or "0" for name in ("run_1stage", "xbf16", "flat")}
    elif not record.get("libtype"):
        record["libtype"] = "asm" if record.get("kernelName", "").startswith("_ZN") else "ck"
    return record


def _time_us(record: Record) -> float:
    try:
        return time_us if (time_us := float(record.get("us", ""))) > 0 else math.inf
    except ValueError:
        return math.inf
