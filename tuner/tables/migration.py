"""Reads the tables and journals of earlier releases, and lists the columns of imported rows.

A table's line is converted each time it is read, and stays on disk as it is until its shape is
saved. A journal is converted in place when it is first written to.
"""

import sqlite3
import zlib
from collections.abc import Mapping

from tuner.kernels.candidate import Candidate

IMPORTED_COLUMNS = (
    *("kernelId", "errRatio", "us1", "err1", "us2", "err2", "block_m", "run_1stage", "xbf16"),
    *("flat", "kernelName2", "aiter_splitK", "aiter_fp8"),
)
"""The columns in which AITER's own tables describe an imported kernel."""
RETIRED_COLUMNS = ("aiter_us", "aiter_version", "dispatch_baseline_us", "_replaces")
"""Columns that only converted rows have. They leave a table with the last such row."""

_AITER_TABLE = "aiter"
_AITER_BASELINE = "aiter public_op"


def upgrade_cells(cells: dict[str, str], table: str) -> None:
    """Converts the cells of a row of release 0.1.0 or 0.2.0 in place. Newer rows stay the same."""
    if cells.get("_tag") == "dispatch":
        # This tag set our row apart from an imported row of the same shape. `card` now does that.
        cells["_tag"] = ""
    if table != _AITER_TABLE or cells.get("scope") or cells.get("baseline") == _AITER_BASELINE:
        return
    # AITER's table used to hold dispatch's baseline, and its own baseline in `aiter_us`.
    if cells.get("baseline_us"):
        cells["dispatch_baseline_us"] = cells.pop("baseline_us")
        cells.pop("baseline", None)
    if aiter_us := cells.pop("aiter_us", ""):
        cells["baseline"], cells["baseline_us"] = _AITER_BASELINE, aiter_us
        cells["baseline_version"] = cells.pop("aiter_version", "")


def looks_imported(op: str, cells: Mapping[str, str]) -> bool:
    """Returns whether a row of release 0.1.0, which has no `_origin`, came from AITER's tables."""
    aiters_mark = "block_m" if op == "moe" else "kernelId"
    has_our_mark = cells.get("driver") or cells.get("predicted_us")
    return bool(cells.get(aiters_mark)) and not has_our_mark


def has_replaced(cells: Mapping[str, str], candidate: Candidate) -> bool:
    """Returns whether a row of release 0.2.0 lists the candidate among those that it replaced."""
    hashes = cells.get("_replaces")
    return hashes is not None and f"k{zlib.crc32(str(candidate).encode()):08x}" in hashes.split()


def upgrade_journal(database: sqlite3.Connection) -> None:
    """Converts a journal of format 1, in which one entry of `shapes` stood for both tables.

    Release 0.2.0 kept the second table's row in `exports`. That row becomes an entry of its own.
    """
    database.execute("ALTER TABLE shapes ADD COLUMN consumer TEXT NOT NULL DEFAULT 'dispatch'")
    database.execute("ALTER TABLE shapes ADD COLUMN race INTEGER")
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'exports'").fetchone():
        return
    database.execute(
        "UPDATE shapes SET consumer = 'aiter' "
        "WHERE id IN (SELECT shape FROM exports WHERE kind = '.aiter.csv')"
    )
    database.execute(
        "INSERT INTO shapes SELECT NULL, run, ended, gfx, cu_num, card, driver, op, problem, "
        "'kept', valid, exportable, NULL, NULL, '{}', 'aiter', id "
        "FROM shapes JOIN exports ON shape = id "
        "WHERE exportable IS NOT NULL AND consumer = 'dispatch'"
    )
