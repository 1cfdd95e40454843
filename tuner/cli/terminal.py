"""Tables on standard output."""

import sys
from collections.abc import Collection, Iterable, Sequence

# A log has no width, and a kernel's name must stay on one line to be copied.
LOG_WIDTH = 1000


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str] = ()
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in columns:
        is_number = name in numeric
        table.add_column(
            Text(name), justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
        )
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, a cell is never read as markup
    console = Console(width=None if sys.stdout.isatty() else LOG_WIDTH)
    console.print(Text(title, style="bold"), table)
