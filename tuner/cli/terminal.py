"""Tables on standard output."""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.table import Table

    from tuner.tabletools.sections import Section

# A log has no width, and a kernel's name must stay on one line to be copied.
LOG_WIDTH = 1000
GAP = 3


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str] = ()
) -> None:
    """On a narrow terminal the widest column goes under each row, instead of being folded."""
    from rich.console import Console
    from rich.text import Text

    rows = list(rows)
    console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH)
    console.print(Text(title, style="bold"), soft_wrap=True)
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    if sum(widths) + GAP * (len(widths) - 1) <= console.width:
        console.print(_table(columns, rows, numeric))
        return
    widest = widths.index(max(widths))
    header, *body = ([*line[:widest], *line[widest + 1 :]] for line in (columns, *rows))
    lines = console.render_lines(
        _table(header, body, numeric), console.options.update_width(LOG_WIDTH), pad=False
    )
    for line, row in zip(lines, [None, None, *rows], strict=False):
        console.print(
            Text.assemble(*((part.text, part.style or "") for part in line)), soft_wrap=True
        )
        if row:
            console.print(Text(f"  {row[widest]}", style="dim"), soft_wrap=True)


def print_section(section: "Section", limit: int | None = None) -> None:
    title = f"{section.title}: {section.sentence}"
    if section.records:
        grid = section.grid(limit)
        print_table(title, grid.headings, grid.rows, grid.numeric)
    else:
        click.echo(title)


def _table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str]
) -> "Table":
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in columns:
        table.add_column(Text(name), justify="right" if name in numeric else "left", no_wrap=True)
    for row in rows:
        # As Text, a cell is never read as markup.
        table.add_row(*(Text(" ".join(cell.split())) for cell in row))
    return table
