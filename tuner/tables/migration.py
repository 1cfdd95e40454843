"""Converts the tables and journals that releases 0.1.0 and 0.2.0 of `tune` wrote.

A table's line is converted in memory each time it is read, and changes on disk only when its shape
is next saved. A journal (the SQLite file from which a run resumes) is converted in place before the
first write. The module also lists the columns that only old or imported rows have.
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
"""The columns that are used only by rows from old releases. An unused one is dropped."""

_AITER_TABLE = "aiter"
_AITER_BASELINE = "aiter public_op"  # AITER's own op, run without our rows


def upgrade_cells(cells: dict[str, str], table: str) -> None:
    """Converts the cells of a row of release 0.1.0 or 0.2.0 in place. Newer rows stay the same.

    `table` is the name of the row's table, such as `dispatch` or `aiter`.
    """
    if cells.get("_tag") == "dispatch":
        # Old releases set this tag to tell a tuned row from an imported row of the same shape. It
        # must be cleared, because lookups skip tagged rows. `card` still tells the two apart.
        cells["_tag"] = ""
    if table != _AITER_TABLE:
        return
    # Old releases had no `scope` column, and never named `_AITER_BASELINE` as the baseline.
    is_current = cells.get("scope") or cells.get("baseline") == _AITER_BASELINE
    if is_current:
        return
    # A baseline is the kernel that runs without the row. These columns hold the baselines' times:
    #
    #                           old row        current row
    #     dispatch's baseline   baseline_us    dispatch_baseline_us
    #     AITER's baseline      aiter_us       baseline_us
    if cells.get("baseline_us"):
        cells["dispatch_baseline_us"] = cells.pop("baseline_us")
        cells.pop("baseline", None)
    if aiter_us := cells.pop("aiter_us", ""):
        cells["baseline"], cells["baseline_us"] = _AITER_BASELINE, aiter_us
        cells["baseline_version"] = cells.pop("aiter_version", "")


def looks_imported(op: str, cells: Mapping[str, str]) -> bool:
    """Guesses whether a row came from AITER's tables, as release 0.1.0 had no `_origin` column.

    The row is taken to be imported if it fills a column of AITER's, and none that `tune` fills.
    """
    aiter_column = "block_m" if op == "moe" else "kernelId"
    is_from_tune = cells.get("driver") or cells.get("predicted_us")
    return bool(cells.get(aiter_column)) and not is_from_tune


def has_replaced(cells: Mapping[str, str], candidate: Candidate) -> bool:
    """Returns whether a row of release 0.2.0 says that its kernel replaced `candidate`.

    That release listed a checksum of each replaced kernel in `_replaces`, as in `k1a2b3c4d`.
    """
    checksums = cells.get("_replaces")
    if checksums is None:
        return False
    checksum = zlib.crc32(str(candidate).encode())
    return f"k{checksum:08x}" in checksums.split()


def upgrade_journal(database: sqlite3.Connection) -> None:
    """Converts a journal of format 1, so that it has one entry for each shape and consumer.

    The entries are in the SQL table `shapes`. In format 1, a shape had one entry for dispatch and
    AITER together, and release 0.2.0 put the result for AITER in a second SQL table, `exports`.
    """
    database.execute("ALTER TABLE shapes ADD COLUMN consumer TEXT NOT NULL DEFAULT 'dispatch'")
    database.execute("ALTER TABLE shapes ADD COLUMN race INTEGER")
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'exports'").fetchone():
        return
    # An entry whose winner was saved in an `.aiter.csv` file belongs to the consumer `aiter`.
    database.execute(
        "UPDATE shapes SET consumer = 'aiter' "
        "WHERE id IN (SELECT shape FROM exports WHERE kind = '.aiter.csv')"
    )
    # Any other entry belongs to dispatch, but `exports.exportable` may name a second winner for
    # AITER. That winner gets an entry of its own. Its `race` points to the original entry, under
    # which the trials of both are stored.
    unchanged = "run, ended, gfx, cu_num, card, driver, op, problem, valid"
    database.execute(
        f"INSERT INTO shapes ({unchanged}, change, row, rejected, consumer, race) "
        f"SELECT {unchanged}, 'kept', exportable, '{{}}', 'aiter', id "
        "FROM shapes JOIN exports ON shape = id "
        "WHERE exportable IS NOT NULL AND consumer = 'dispatch'"
    )
