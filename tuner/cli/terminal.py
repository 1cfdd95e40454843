"""Prints paragraphs and tables that fit the terminal, or 80 columns in a pipe.

To fold text is to wrap it onto several lines. A single word, such as a kernel's name or a path, is
never broken, even if it is wider than the terminal, so that it can be copied.
"""

import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from tuner.tabletools.sections import Section

GAP = "  "
# A word this long is a kernel's name, which needs no heading in front of it.
MIN_KERNEL_NAME_LENGTH = 20


def output_width() -> int:
    """Returns `COLUMNS` if it is set, else the terminal's width, else 80."""
    return shutil.get_terminal_size().columns


def folded(text: str, indent: int = 0) -> str:
    """Returns the text folded between words, with each line's continuation indented."""
    lines = []
    for line in text.split("\n"):
        words = line.lstrip()
        margin = " " * (indent + len(line) - len(words))
        wrapper = textwrap.TextWrapper(
            width=output_width(),
            initial_indent=margin,
            subsequent_indent=margin + GAP,
            break_long_words=False,
            break_on_hyphens=False,
        )
        lines.append(wrapper.fill(words))
    return "\n".join(lines)


def say(text: str, *, indent: int = 0, err: bool = False) -> None:
    """Prints a paragraph, folded to the terminal's width.

    On a redirected standard error the paragraph stays on one line, so that `grep` can find it.
    """
    is_log = err and not sys.stderr.isatty()
    click.echo(text if is_log else folded(text, indent), err=err)


@dataclass(frozen=True)
class _TableColumn:
    heading: str
    cells: list[str]
    is_numeric: bool

    def width(self, folds_heading: bool) -> int:
        """Returns the column's width. A folded heading needs only the width of its longest word."""
        heading = self.heading.split() if folds_heading else [self.heading]
        return max(map(len, [*heading, *self.cells]))

    def labelled(self, row: int) -> str:
        """Returns `heading: cell`, or only a kernel's name, for printing outside the table."""
        cell = self.cells[row]
        is_name = len(cell) >= MIN_KERNEL_NAME_LENGTH and " " not in cell
        return cell if is_name else f"{self.heading}: {cell}"


def print_table(
    title: str,
    columns: Sequence[str],
    rows: Iterable[Sequence[str]],
    numeric: Collection[str] = (),
    *,
    keeps_shared: bool = False,
) -> None:
    """Prints a table under its title, without the columns that are empty.

    A table that is too wide for the terminal is narrowed in steps, until it fits:

    1. A column with the same cell in every row is printed once, above the table. `keeps_shared`
       skips this step.
    2. The headings are folded onto several lines.
    3. The widest columns are taken out, and their cells are printed under each row.

    The columns whose headings are in `numeric` are aligned to the right.
    """
    click.secho(folded(title), bold=True)
    lines = [[" ".join(cell.split()) for cell in row] for row in rows]
    table = []
    for heading, *cells in zip(columns, *lines, strict=True):  # one column at a time
        if any(cells):
            table.append(_TableColumn(heading, cells, heading in numeric))
    if not table:
        return
    if len(lines) > 1 and not keeps_shared and not _fits(table, folds_headings=False):
        table = _say_shared_cells(table)
    below_rows: list[_TableColumn] = []
    while len(table) > 1 and not _fits(table, folds_headings=True):
        # The first column says which row this is, so it stays.
        # Columns of text move before columns of numbers, and the widest moves first.
        movable = table[1:]
        text_columns = [column for column in movable if not column.is_numeric]
        widest = max(text_columns or movable, key=lambda column: column.width(folds_heading=True))
        table.remove(widest)
        below_rows.append(widest)

    folds_headings = not _fits(table, folds_headings=False)
    widths = [column.width(folds_headings) for column in table]
    for line in _heading_lines(table, widths):
        click.secho(_aligned(line, table, widths), bold=True)
    click.echo("-" * _total_width(widths))
    for row in range(len(lines)):
        click.echo(_aligned([column.cells[row] for column in table], table, widths))
        for column in below_rows:
            if column.cells[row]:
                click.secho(folded(column.labelled(row), len(GAP)), dim=True)


def print_section(section: "Section", limit: int | None = None) -> None:
    """Prints a `Section` as a table, with at most `limit` rows."""
    grid = section.grid(limit)
    print_table(f"{section.title}: {section.sentence}", grid.headings, grid.rows, grid.numeric)


def _fits(table: Sequence[_TableColumn], *, folds_headings: bool) -> bool:
    widths = [column.width(folds_headings) for column in table]
    return _total_width(widths) <= output_width()


def _total_width(widths: Sequence[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)


def _say_shared_cells(table: list[_TableColumn]) -> list[_TableColumn]:
    """Prints the cells that are the same in every row, and returns the other columns."""
    shared = [column for column in table[1:] if len(set(column.cells)) == 1]
    if shared:
        say(f"In every row: {'; '.join(column.labelled(0) for column in shared)}")
    return [column for column in table if column not in shared]


def _heading_lines(table: Sequence[_TableColumn], widths: Sequence[int]) -> list[tuple[str, ...]]:
    """Returns the lines of the headings. A one-line heading goes on the last line."""
    headings = [
        textwrap.wrap(column.heading, width, break_on_hyphens=False)
        for column, width in zip(table, widths, strict=True)
    ]
    height = max(map(len, headings))
    padded = [[""] * (height - len(heading)) + heading for heading in headings]
    return list(zip(*padded, strict=True))


def _aligned(cells: Sequence[str], table: Sequence[_TableColumn], widths: Sequence[int]) -> str:
    return GAP.join(
        cell.rjust(width) if column.is_numeric else cell.ljust(width)
        for cell, column, width in zip(cells, table, widths, strict=True)
    ).rstrip()
