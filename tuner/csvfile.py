"""Reads and writes CSV files: tuned tables, shape lists and the output of commands.

The reader also accepts files that a person or a spreadsheet edited, with another separator, notes
above the header, comments, or columns spelled in another case. A `Document` keeps the raw lines,
so that a writer can replace a few of them. A `Sheet` has every line split into cells.
"""

import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.errors import TuneError
from tuner.files import read_text
from tuner.values import counted

SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 50
MAX_COLUMNS = 1000
# A spreadsheet runs a cell as a formula if it starts with = or @, or with a + or - that is not a
# number's sign. To prevent that, `=x` is written as `'=x`, and read back as `=x`. The pattern skips
# leading apostrophes, so that a real `'=x` is written as `''=x` and survives too.
_FORMULA = re.compile(r"'*(?:[=@]|[+-](?![\d.]+(?:e[+-]?\d+)?$))")
# A joined line that contains one of these may have a cell that needs quotes or an apostrophe.
_SPECIAL = ('"', "\n", "\r", "=", "@", "'", ",+", ",-")
_CONFLICT = "<<<<<<< "
# Commas between thousands, such as 1,234 or 1,234,567.5.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
# A comma as the decimal mark, such as 12,5 or 1.234,5 or 12,5%.
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([.\s]\d{3})+),\d+([eE][+-]?\d+| ?%)?")


class OtherFileError(TuneError):
    """The file is text, but it is not the kind of table that was asked for."""


class NoHeaderError(OtherFileError):
    """No line names the wanted columns."""


@dataclass(frozen=True)
class Sheet:
    """Holds a CSV file's header and cells, as text."""

    path: Path
    header: list[str]
    """A column without a name is the empty string."""
    lines: list[tuple[int, list[str]]]
    """Each entry is a line number and its trimmed cells, which may be fewer than the columns."""
    separator: str

    @property
    def columns(self) -> list[str]:
        return [name for name in self.header if name]

    @functools.cached_property
    def records(self) -> list[tuple[int, dict[str, str]]]:
        """Returns each line's number and its cells by column. A short line lacks some keys."""
        header = self.header
        records = [(line, dict(zip(header, cells, strict=False))) for line, cells in self.lines]
        if "" in header:
            for _, record in records:
                record.pop("", None)
        return records

    def respelled(self, known: Iterable[str]) -> "Sheet":
        """Returns the sheet with its columns spelled as in `known`: `Model Dim` as `model_dim`."""
        spelling = {fold(name): name for name in known}
        header = [spelling.get(fold(name), name) for name in self.header]
        _require_valid_header(header, str(self.path))
        return replace(self, header=header)


class Document:
    """Holds a CSV file's lines as they were written. The data begin at `lines[start]`.

    A line is split into cells only on request, so that a few rows of a large table can be read or
    replaced without touching the others, or the comments between them.

    Args:
        path: The file, for messages.
        text: Its content.
        known: The expected column names. A column that differs only in case or punctuation
            takes the spelling given here.
        is_header: Tests a line's cells. The first line that passes is the header.
        wanted: Describes the header, for the error when there is none.

    Raises:
        NoHeaderError: No line passes `is_header`.
        TuneError: The file has a merge conflict or two columns of one name.
    """

    def __init__(
        self,
        path: Path,
        text: str,
        known: Iterable[str],
        is_header: Callable[[Collection[str]], bool],
        wanted: str,
    ) -> None:
        self.path = path
        self.lines = text.split("\n")
        """The file's lines. If a quoted cell spans lines 3 to 5, the whole row is stored as line 5
        and lines 3 and 4 are left empty, so that later rows keep their line numbers."""
        self.absorbed: set[int] = set()
        """The indexes of the lines that were left empty because their row spans several lines."""
        self._unclosed: set[int] = set()
        """The indexes of the lines that open a quote which is never closed."""
        spelling = {fold(name): name for name in known}
        _require_no_conflict(path, text)
        try:
            self.start, self.header, self.separator = self._find_header(spelling, is_header, wanted)
            if '"' in text:
                self._join_quoted_lines()
        except csv.Error as error:
            raise TuneError(f"{path} is not a CSV file ({error}); check its quotes") from None
        self._first_column_is_unknown = fold(self.header[0]) not in spelling

    def split(self, line: str) -> list[str]:
        """Splits a line into cells, and removes their quotes."""
        if '"' not in line:
            return line.split(self.separator)
        return next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))

    def cells(self, index: int) -> list[str]:
        """Returns a line's trimmed cells, or `[]` for a blank, a comment or a repeated header."""
        line, header = self.lines[index], self.header
        if index in self._unclosed:
            raise TuneError(
                "it opens a quote that is never closed",
                code="open quote",
                place=f"{self.path}:{index + 1}",
                remedy="close it",
            )
        cells = list(map(str.strip, self.split(line)))
        if not any(cells) or (cells[0].startswith(("#", "```")) and self._is_comment(cells)):
            return []
        # Files joined with `cat` repeat the header. The first cell rules out most lines cheaply.
        starts_like_header = cells[0][:1].isalpha() and cells[0].lower() == header[0].lower()
        if starts_like_header and list(map(fold, cells)) == list(map(fold, header)):
            return []
        if any(cells[len(header) :]):
            raise TuneError(
                f"it has {len(cells)} cells under {counted(len(header), 'column')}",
                code="too many cells",
                place=f"{self.path}:{index + 1}",
                remedy=f"quote any value that holds '{self.separator}'",
            )
        return list(map(_unescape, cells)) if "'" in line else cells

    def sheet(self, on_fault: Callable[[TuneError], None] | None = None) -> Sheet:
        """Splits every line below the header into cells.

        A line that cannot be split is skipped, and its error is passed to `on_fault`. If
        `on_fault` is None, the error is raised.
        """
        lines = []
        for index in range(self.start, len(self.lines)):
            try:
                if cells := self.cells(index):
                    lines.append((index + 1, cells))
            except TuneError as error:
                if on_fault is None:
                    raise
                on_fault(error)
        return Sheet(self.path, self.header, lines, self.separator)

    def _find_header(
        self, spelling: Mapping[str, str], is_header: Callable[[Collection[str]], bool], wanted: str
    ) -> tuple[int, list[str], str]:
        """Returns the index of the line below the header, the columns and the separator."""
        for number, line in enumerate(self.lines[:MAX_LINES_ABOVE_HEADER], 1):
            for separator in SEPARATORS:
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                columns = [spelling.get(fold(name), _unescape(name.strip())) for name in names]
                if is_header(columns):
                    _require_valid_header(columns, f"{self.path}:{number}")
                    # The header's line number counts from 1, so it is the next line's index.
                    return number, columns, separator
        raise NoHeaderError(
            f"{self.path}: found no header; the file needs a line that names {wanted}"
        )

    def _join_quoted_lines(self) -> None:
        """Joins the lines of each row in which a quoted cell holds a line break."""
        lines = self.lines
        end = 0  # the index of the line after the last row that was read
        for first in range(self.start, len(lines)):
            if first < end or '"' not in lines[first]:
                continue
            # `csv.reader` reads one row, and `line_num` then says how many lines that took. An
            # extra line follows the file, and the reader reaches it only if a quote stays open.
            remaining = (lines[index] + "\n" for index in range(first, len(lines)))
            reader = csv.reader(
                itertools.chain(remaining, ["\n"]), delimiter=self.separator, skipinitialspace=True
            )
            next(reader)
            end = first + reader.line_num
            if end > len(lines):
                self._unclosed.add(first)
                end = first + 1
                continue
            last = end - 1
            lines[last] = "\n".join(lines[first:end])
            for index in range(first, last):
                lines[index] = ""
                self.absorbed.add(index)

    def _is_comment(self, cells: list[str]) -> bool:
        """Returns whether a line that starts with `#` or a code fence is a comment.

        Two such lines are data: one that starts with a spreadsheet error such as `#N/A`, and a
        whole row with a value such as `#412` in a column that the user added.
        """
        if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cells[0]):  # also `#DIV/0!`, `#NAME?` and the like
            return False
        is_whole_row = len(cells) >= len(self.header) and any(cells[1:])
        looks_like_value = cells[0][1:2].isalnum()  # "#412", but not "# a note"
        is_data = self._first_column_is_unknown and is_whole_row and looks_like_value
        return not is_data


def fold(name: str) -> str:
    """Normalises a column's name for comparison, so that `Model Dim` matches `model_dim`.

    The result is in lower case, without spaces, hyphens or underscores. Only a leading underscore
    stays, so that a user's `tag` is not AITER's `_tag`.
    """
    return re.sub(r"[\s-]|(?<=.)_", "", name.strip()).lower()


def read_sheet(
    path: Path, known: Iterable[str], is_header: Callable[[Collection[str]], bool], wanted: str
) -> Sheet:
    """Reads every line of a file. The arguments and errors are those of `Document`."""
    return Document(path, read_text(path), known, is_header, wanted).sheet()


def render(columns: Sequence[str], records: Iterable[Mapping[str, str]]) -> str:
    """Returns CSV text with a header, and one line for each mapping of columns to cells."""
    return render_lines(columns, ([record.get(name, "") for name in columns] for record in records))


def render_lines(columns: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Returns CSV text with a header, and one line for each sequence of cells."""
    return "".join(render_line(cells) + "\n" for cells in itertools.chain([columns], lines))


def render_line(cells: Sequence[str], separator: str = ",") -> str:
    """Joins cells into a line, with quotes where needed, and escapes spreadsheet formulas."""
    line = separator.join(cells)
    # Nearly every line needs neither quotes nor escapes, and then a plain join is five times faster
    # than `csv.writer`. Counting the commas shows whether any cell contains one.
    if (
        separator == ","
        and line
        and line.count(",") == len(cells) - 1
        and not _may_need_quoting(line)
    ):
        return line
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerow(map(_escape, cells))
    return text.getvalue().removesuffix("\r\n")


def with_decimal_point(cell: str, separator: str, subject: str) -> str:
    """Rewrites numbers such as `12,5`, `1.234,5` and `1,234.5` so that `float` reads them.

    `1,234` could mean 1234 or 1.234. It is read as 1.234 if the file's `separator` is a semicolon.
    Otherwise it raises `TuneError`, and `subject` names the cell in the message.
    """
    if _THOUSANDS.fullmatch(cell):
        if "." in cell or cell.count(",") > 1:
            return cell.replace(",", "")
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        if separator != ";":
            raise TuneError(f"{subject} is '{cell}', which reads two ways; use a decimal point")
    if _DECIMAL_COMMA.fullmatch(cell):
        return re.sub(r"[.\s]", "", cell).replace(",", ".")
    return cell


def _require_no_conflict(path: Path, text: str) -> None:
    if text.startswith(_CONFLICT) or f"\n{_CONFLICT}" in text:
        start = f"\n{text}".index(f"\n{_CONFLICT}")  # only a marker at the start of a line counts
        line = text.count("\n", 0, start) + 1
        raise TuneError(
            f"{path}:{line} is a conflict marker of git's; delete the lines with <<<<<<<, ======= "
            "and >>>>>>>, and keep the rows of both sides"
        )


def _require_valid_header(columns: list[str], place: str) -> None:
    """Raises `TuneError` if a header repeats a name, or has too many columns."""
    if len(columns) > MAX_COLUMNS:
        raise TuneError(f"{place} has {len(columns)} columns; the limit is {MAX_COLUMNS}")
    for name in filter(None, columns):
        if columns.count(name) > 1:
            raise TuneError(f"{place} names the column '{name}' twice; remove or rename one")


def _may_need_quoting(line: str) -> bool:
    """Returns whether some cell of the joined line may need quotes or an escape."""
    return line[0] in "=@+-'" or any(map(line.__contains__, _SPECIAL))


def _escape(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would run as a formula."""
    return "'" + cell if cell and _FORMULA.match(cell) else cell


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
