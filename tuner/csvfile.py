"""CSV files as people and spreadsheets save them. Every CSV goes in and out through here."""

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

SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 50
MAX_COLUMNS = 1000
# Spreadsheets run a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*(?:[=@]|[+-](?![\d.]+(?:e[+-]?\d+)?$))")
_SPECIAL = ('"', "\n", "\r", "=", "@", "'", ",+", ",-")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([.\s]\d{3})+),\d+([eE][+-]?\d+| ?%)?")


class OtherFileError(TuneError):
    """The file is text, and not the kind of table that was asked for."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    """A column without a name is the empty string."""
    lines: list[tuple[int, list[str]]]
    """Line number and trimmed cells. A line may be shorter than the header."""
    separator: str

    @property
    def columns(self) -> list[str]:
        return [name for name in self.header if name]

    @functools.cached_property
    def records(self) -> list[tuple[int, dict[str, str]]]:
        """Line number and cells by column. A short line's missing cells are absent."""
        header = self.header
        records = [(line, dict(zip(header, cells, strict=False))) for line, cells in self.lines]
        if "" in header:
            for _, record in records:
                record.pop("", None)
        return records

    def respelled(self, known: Iterable[str]) -> "Sheet":
        """Columns that fold to one of `known` take that spelling."""
        spelling = {fold(name): name for name in known}
        header = [spelling.get(fold(name), name) for name in self.header]
        _require_distinct(header, str(self.path))
        return replace(self, header=header)

    def with_decimal_points(self, columns: Collection[str]) -> "Sheet":
        """Rewrites `12,5`, `1.234,5` and `1,234.5` in the columns that hold fractions."""
        places = [index for index, name in enumerate(self.header) if name in columns]
        lines = self.lines.copy()
        for position, (line, cells) in enumerate(lines):
            if "," in "".join(cells):
                cells = cells.copy()
                for index in places:
                    if index < len(cells):
                        subject = f"{self.path}:{line}: {self.header[index]}"
                        cells[index] = _with_decimal_point(cells[index], self.separator, subject)
                lines[position] = line, cells
        return replace(self, lines=lines)


def fold(name: str) -> str:
    """A column's name without letter case and punctuation: `Model Dim` is `model_dim`.

    A leading underscore stays, so that a user's `tag` is not AITER's `_tag`.
    """
    return re.sub(r"[\s-]|(?<=.)_", "", name.strip()).lower()


def read_sheet(
    path: Path, known: Iterable[str], is_header: Callable[[Collection[str]], bool], wanted: str
) -> Sheet:
    """Reads the table under the first line that `is_header` accepts.

    Columns that fold to one of `known` take that spelling. `wanted` describes the header for
    the error when there is none.
    """
    spelling = {fold(name): name for name in known}
    lines = read_text(path).split("\n")
    try:
        for (index, line), separator in itertools.product(
            enumerate(lines[:MAX_LINES_ABOVE_HEADER]), SEPARATORS
        ):
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            columns = [spelling.get(fold(name), _unescape(name.strip())) for name in names]
            if is_header(columns):
                _require_distinct(columns, f"{path}:{index + 1}")
                body = _body(path, lines, index + 1, columns, separator)
                return Sheet(path, columns, body, separator)
    except csv.Error as error:
        raise TuneError(f"{path} is not a CSV file ({error}); check its quotes") from None
    raise OtherFileError(f"{path}: found no header; the file needs a line that names {wanted}")


def render(columns: Sequence[str], records: Iterable[Mapping[str, str]]) -> str:
    return render_lines(columns, ([record.get(name, "") for name in columns] for record in records))


def render_lines(columns: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in itertools.chain([columns], lines):
        line = ",".join(cells)
        # Nearly every line needs neither quotes nor escapes, and joining is five times faster.
        if line and line.count(",") == len(cells) - 1 and not _needs_care(line):
            text.write(line + "\n")
        else:
            writer.writerow(map(_escape, cells))
    return text.getvalue()


def _body(
    path: Path, lines: list[str], start: int, columns: list[str], separator: str
) -> list[tuple[int, list[str]]]:
    # Only a quote that is never closed carries a cell into this last, empty line.
    body = (line + "\n" for line in itertools.chain(itertools.islice(lines, start, None), [""]))
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True)
    folded_header = [fold(name) for name in columns]
    records = []
    for raw in reader:
        cells = list(map(str.strip, raw))
        line = start + reader.line_num
        if line > len(lines) and any(cells):
            opening = line + 1 - raw[-1].count("\n")
            raise TuneError(f"{path}:{opening} opens a quote that is never closed; close it")
        if not any(cells) or (cells[0].startswith(("#", "```")) and _is_comment(cells[0])):
            continue
        if cells[0][:1].isalpha() and cells[0].lower() == columns[0].lower():  # noqa: SIM102
            if list(map(fold, cells)) == folded_header:  # files joined with `cat`
                continue
        if any(cells[len(columns) :]):
            raise TuneError(
                f"{path}:{line} has {len(cells)} cells under {len(columns)} columns; "
                f"quote any value that holds '{separator}'"
            )
        if "'" in lines[line - 1]:
            cells = list(map(_unescape, cells))
        records.append((line, cells))
    return records


def _with_decimal_point(cell: str, separator: str, subject: str) -> str:
    if _THOUSANDS.fullmatch(cell):
        if "." in cell or cell.count(",") > 1:
            return cell.replace(",", "")
        if separator != ";":  # which a spreadsheet uses where the comma is its decimal mark
            raise TuneError(f"{subject} is '{cell}', which reads two ways; use a decimal point")
    return re.sub(r"[.\s]", "", cell).replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def _is_comment(first_cell: str) -> bool:
    """A spreadsheet's error value, such as #N/A or #DIV/0!, is data that went wrong."""
    return not re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", first_cell)


def _require_distinct(columns: list[str], place: str) -> None:
    if len(columns) > MAX_COLUMNS:
        raise TuneError(f"{place} has {len(columns)} columns; the limit is {MAX_COLUMNS}")
    for name in filter(None, columns):
        if columns.count(name) > 1:
            raise TuneError(f"{place} names the column '{name}' twice; remove or rename one")


def _needs_care(line: str) -> bool:
    return line[0] in "=@+-'" or any(map(line.__contains__, _SPECIAL))


def _escape(cell: str) -> str:
    return "'" + cell if cell and _FORMULA.match(cell) else cell


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
