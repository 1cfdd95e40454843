"""Turns an export into a git patch for AITER's repository, for `tune export --patch`.

Each row goes into one of the CSV files that AITER ships, in that file's columns. It replaces the
row with the same key, or else goes where AITER's tuner would sort it. All other lines stay as they
are, byte for byte, so that a reviewer sees only what changed.

The input is one `Plan` for each AITER table, whose `records` are our rows in AITER's columns.
"""

import bisect
import difflib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter import formats
from tuner.aiter.deploy import tables
from tuner.aiter.deploy.tables import Record, key_of
from tuner.aiter.export import summary
from tuner.aiter.export.plan import Plan
from tuner.aiter.export.summary import ProposedRow
from tuner.aiter.install import Install
from tuner.errors import TuneError
from tuner.export.deploy import without_export
from tuner.files import unwritable, write_atomically

PATCH, SUMMARY = "aiter.patch", "summary.md"
# `write` recognises the files of an earlier export by how they start.
_FIRST_WORDS = {PATCH: "diff --git ", SUMMARY: summary.TITLE}
# In a file without a `gfx` column, AITER infers `gfx` from `cu_num`, but only for these devices.
_INFERRED_DEVICES = {("gfx942", "80"), ("gfx942", "304"), ("gfx950", "256")}
_SortKey = tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class Proposal:
    """The content of a pull request to AITER."""

    rows: list[ProposedRow]
    left_out: int
    """How many rows were left out because they name a hipBLASLt kernel by its number. Those
    numbers differ between releases."""
    patch: str
    summary: str


def propose(plans: Sequence[Plan], install: Install) -> Proposal:
    """Returns the patch and the summary for the rows that the plans export. It writes nothing.

    Raises:
        TuneError: If an `AITER_CONFIG_*` variable replaces one of the tables that AITER ships.
    """
    rows: list[ProposedRow] = []
    diffs: list[str] = []
    new_kernels: dict[str, int] = {}
    for plan in plans:
        if not plan.records:
            continue
        variable = plan.format.variable
        if without_export(os.environ).get(variable):
            raise TuneError(
                f"{variable} names your own table, so the rows were not timed against those that "
                "AITER ships, which a patch must beat; unset the variable, and tune again"
            )
        files = [_TableFile(path, plan) for path in install.table_files(plan.format)]
        exported = (decision.row for decision in plan.decisions if decision.is_exported)
        for row, record in zip(exported, plan.records, strict=True):
            if not record.get(tables.HIPBLASLT):
                file, replaced = _add_to_best_file(record, files, plan)
                rows.append(ProposedRow(row, record, file.name, replaced))
        diffs += [_diff(file.name, file.old_text, file.new_text()) for file in files]
        list_file = plan.translator.lists_file  # our rows may extend AITER's lists of CK kernels
        if list_file:
            diffs.append(_diff(list_file.name, list_file.text, list_file.with_additions()))
            added_count = sum(len(kernel_list.added) for kernel_list in list_file.lists.values())
            if added_count:
                new_kernels[list_file.name] = added_count
    left_out = sum(len(plan.records) for plan in plans) - len(rows)
    return Proposal(rows, left_out, "".join(diffs), summary.render(rows, new_kernels, install))


def write(proposal: Proposal, folder: Path) -> list[Path]:
    """Writes `PATCH` and `SUMMARY` into `folder`, and returns their paths.

    If the proposal has no rows, it removes those files of an earlier export instead.

    Raises:
        TuneError: If it would overwrite a file that no export wrote.
    """
    for name, first_words in _FIRST_WORDS.items():
        path = folder / name
        if path.is_file() and not path.read_bytes().startswith(first_words.encode()):
            raise TuneError(f"{path} is not from an export; move it, or give -o another folder")
    if not proposal.rows:
        try:
            for name in _FIRST_WORDS:
                (folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(folder, error) from None
        return []
    write_atomically(folder / PATCH, proposal.patch.encode(errors="surrogateescape"))
    write_atomically(folder / SUMMARY, proposal.summary)
    return [folder / PATCH, folder / SUMMARY]


class _TableFile:
    """Holds one of the CSV files of an AITER table, and the patch's edits to it."""

    def __init__(self, path: Path, plan: Plan) -> None:
        """Reads the file. If `path` is missing, it starts a new file with all of the columns."""
        self.name = path.relative_to(plan.install.root).as_posix()
        self._plan = plan
        if path.is_file():
            self.old_text = path.read_bytes().decode(errors="surrogateescape")
            self._lines = _lines(self.old_text)
            self._columns = tables.header_of(path)
            self.records = tables.read_records([path], plan.key_columns)
        else:
            self.old_text, self.records = "", {}
            self._columns = [name for name in plan.format.columns if name in plan.columns]
            self._columns += [name for name in plan.columns if name not in self._columns]
            self._lines = [tables.render([], self._columns)]
        self.layers = {key_of(record, plan.series_columns) for record in self.records.values()}
        """The layers that have rows in this file. A layer's key is a row's key without its size."""
        # This has the sort key and the line number of each row, in the order of AITER's tuner.
        self._sorted_lines = sorted(
            (self._sort_key(record), _line_of(record)) for record in self.records.values()
        )
        # The edits refer to line numbers in the old text, which start at 1.
        self._removed: set[int] = set()
        self._added_after: dict[int, list[Record]] = defaultdict(list)

    def can_hold(self, record: Record) -> bool:
        """Returns whether this file has every column that the row needs.

        AITER reads a missing column as 0, so the row needs no column where its cell is 0 or empty.
        """
        missing = {
            name
            for name in self._plan.columns
            if name not in self._columns and record.get(name, "") not in ("", "0")
        }
        if (record.get("gfx"), record["cu_num"]) in _INFERRED_DEVICES:
            missing.discard("gfx")
        return not missing

    def remove(self, record: Record) -> None:
        self._removed.add(_line_of(record))

    def add(self, record: Record) -> None:
        """Inserts the row in sorted order. The caller removes an old row with the same key."""
        is_new_layer = key_of(record, self._plan.series_columns) not in self.layers
        if self._plan.format is formats.MOE and is_new_layer:
            after_line = len(self._lines)  # AITER's MoE tuner appends new layers
        else:
            sort_key = self._sort_key(record)
            rows_before = bisect.bisect(self._sorted_lines, sort_key, key=lambda entry: entry[0])
            if rows_before:
                _, after_line = self._sorted_lines[rows_before - 1]
            else:
                after_line = 1  # the header
        self._added_after[after_line].append(record)

    def new_text(self) -> str:
        if not (self._removed or self._added_after):
            return self.old_text
        ending = "\r\n" if self._lines[0].endswith("\r\n") else "\n"
        lines = []
        for number, line in enumerate(self._lines, 1):
            if number not in self._removed:
                lines.append(line if line.endswith("\n") else line + ending)
            if added := self._added_after.get(number):
                rendered = tables.render(sorted(added, key=self._sort_key), self._columns)
                _header, *rows = rendered.splitlines()
                lines += [row + ending for row in rows]
        return "".join(lines)

    def _sort_key(self, record: Record) -> _SortKey:
        """Orders GEMMs as AITER's tuner does, with N before M, and keeps a MoE layer together."""
        columns = list(self._plan.key_columns)
        if self._plan.format is formats.MOE:
            columns.remove("token")
            columns.append("token")
        else:
            m, n = columns.index("M"), columns.index("N")
            columns[m], columns[n] = "N", "M"
        cells = key_of(record, columns)
        # Numbers sort by value, so that 64 comes before 128, and other cells sort as text.
        return tuple((int(cell), "") if cell.isdecimal() else (0, cell) for cell in cells)


def _add_to_best_file(
    record: Record, files: list[_TableFile], plan: Plan
) -> tuple[_TableFile, Record | None]:
    """Adds a row to one of a table's files. Returns that file, and the row that it replaces.

    AITER spreads a table over a main file, which is `files[0]`, and files for single models. The
    first choice is a file that has the row's key, the second a file that has the row's layer, and
    the third the main file. If none of those has the columns that the row needs, a new file is
    appended to `files`.

    The old row with the same key is removed even if the new row goes into another file, because
    AITER raises an error for a key that two files have.
    """
    key, layer = key_of(record, plan.key_columns), key_of(record, plan.series_columns)
    with_key = [file for file in files if key in file.records]
    with_layer = [file for file in files if layer in file.layers]
    main_file = files[:1]
    for file in with_key:
        file.remove(file.records[key])
    replaced = with_key[0].records[key] if with_key else None

    usable = [file for file in with_key + with_layer + main_file if file.can_hold(record)]
    best = usable[0] if usable else _file_for_architecture(record["gfx"], files, plan)
    best.add(record)
    return best, replaced


def _file_for_architecture(gfx: str, files: list[_TableFile], plan: Plan) -> _TableFile:
    """Returns the file `<table>_<gfx>.csv`, after appending it to `files` if it is new."""
    name = f"aiter/configs/model_configs/{plan.format.stem}_{gfx}.csv"
    for file in files:
        if file.name == name:
            return file
    new_file = _TableFile(plan.install.root / name, plan)
    files.append(new_file)
    return new_file


def _line_of(record: Record) -> int:
    """Returns a row's line number, from its `place` cell, which reads `file:line`."""
    return int(record["place"].rpartition(":")[2])


def _lines(text: str) -> list[str]:
    """Splits at line feeds only, as git does."""
    *complete_lines, rest = text.split("\n")
    lines = [f"{line}\n" for line in complete_lines]
    if rest:  # the text does not end in a line feed
        lines.append(rest)
    return lines


def _diff(name: str, old: str, new: str) -> str:
    """Returns the change to one file as `git diff` would print it. An empty `old` is a new file."""
    return "".join(_diff_lines(name, old, new)) if old != new else ""


def _diff_lines(name: str, old: str, new: str) -> Iterator[str]:
    yield f"diff --git a/{name} b/{name}\n"
    if not old:
        yield "new file mode 100644\n"
    before = f"a/{name}" if old else "/dev/null"
    for line in difflib.unified_diff(_lines(old), _lines(new), before, f"b/{name}"):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
