"""Clears up after a writer that was killed between writing a table's draft and renaming it."""

from pathlib import Path

from tuner.ops import OPS
from tuner.tables.store import Kind, devices_in, locked, table_path


def remove_drafts(results: Path) -> None:
    """A living writer holds the table's lock, so a draft that is there under the lock is dead."""
    for table in ((d, op, kind) for d in devices_in(results) for op in OPS for kind in Kind):
        path = table_path(results, *table)
        if drafts := list(path.parent.glob(f".{path.name}.{'[0-9a-f]' * 32}.tmp")):
            with locked(results, *table):
                for draft in drafts:
                    draft.unlink(missing_ok=True)
