"""Defines `Section`, a titled table that can be printed as text, Markdown, CSV or JSON.

`tune diff`, the HTML report and the summaries of runs all present their results as sections. A
`Record` here is one line of a section, as a mapping from column names to plain values.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tuner import csvfile

if TYPE_CHECKING:
    import pandas as pd

Value = str | int | float | None
Record = dict[str, Value]

# How a float is shown, by the end of its column's name.
_NUMBER_FORMATS = {
    "change": "{:+.1%}",
    "saving": "{:.1%}",
    "_share": "{:.0%}",
    "speedup": "{:.2f}x",
    "_ms": "{:,.3f}",
}
_DEFAULT_NUMBER_FORMAT = "{:.2f}"
# Matches a cell such as `1,024`, `+3.0%` or `1.25x`, and an empty cell.
_NUMBER_OR_EMPTY = re.compile(r"([-+]?[\d.,]+[%x]?)?")
# Matches Markdown's punctuation, and an underscore unless it is between two letters or digits.
# `[^\W_]` means a letter or a digit.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


class TextGrid(NamedTuple):
    """Holds a section's headings and cells, formatted for people to read."""

    columns: list[str]
    """The records' keys for the columns that are not empty."""
    headings: list[str]
    rows: list[list[str]]
    numeric: set[str]
    """The headings of the columns that hold numbers."""


@dataclass(frozen=True)
class Section:
    """Holds a titled table and its summary."""

    title: str
    summary: Record
    """The summary as named values, for JSON."""
    sentence: str
    """The summary in words, for people."""
    records: list[Record]
    """The table's rows, with the most important first."""
    words: Mapping[str, str] = field(default_factory=dict)
    """Replacements for words in the headings, such as `MI300X` for `old`."""

    def grid(self, limit: int | None = None) -> TextGrid:
        """Formats the first `limit` records, and leaves out the columns that are empty in them."""
        shown = self.records[:limit]
        all_columns = list(shown[0]) if shown else []
        columns = [name for name in all_columns if _is_filled(name, shown)]
        headings = [self._heading(name) for name in columns]
        rows = [[self._cell(name, record[name]) for name in columns] for record in shown]
        numeric = set()
        for position, heading in enumerate(headings):
            if all(_NUMBER_OR_EMPTY.fullmatch(row[position]) for row in rows):
                numeric.add(heading)
        return TextGrid(columns, headings, rows, numeric)

    def markdown(self, limit: int | None = None) -> str:
        lines = [f"### {_escaped(self.title)}", "", _escaped(self.sentence), ""]
        grid = self.grid(limit)
        if grid.rows:
            alignments = ["--:" if heading in grid.numeric else "---" for heading in grid.headings]
            lines.append(_markdown_line(map(_escaped, grid.headings)))
            lines.append(_markdown_line(alignments))
            lines += [_markdown_line(map(_escaped, row)) for row in grid.rows]
            lines.append("")
        if omitted := len(self.records) - len(grid.rows):
            lines += [f"{omitted:,} more {'row' if omitted == 1 else 'rows'}.", ""]
        return "\n".join(lines)

    def document(self) -> dict[str, object]:
        """Returns the section as a value for JSON."""
        return {"title": self.title, **self.summary, "rows": self.records}

    def _heading(self, column: str) -> str:
        return " ".join(self.words.get(word, word) for word in column.split("_")).strip()

    def _cell(self, column: str, value: Value) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, float):
            return _number_format(column).format(value)
        text = _plain(value)
        if text.startswith("only "):
            # A cell such as "only old" is reworded as the headings are, to give "only MI300X".
            side = text.removeprefix("only ")
            return f"only {self.words.get(side, side)}"
        return text


def records(frame: "pd.DataFrame") -> list[Record]:
    """Returns a frame's rows as dictionaries of Python values, with None for missing values."""
    names, columns = [], []
    for name in frame:
        names.append(str(name))
        values = frame[name].astype(object)  # a column of floats would turn None back into NaN
        columns.append(list(values.where(frame[name].notna(), None)))
    rows = zip(*columns, strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def markdown(sections: Iterable[Section], limit: int | None) -> str:
    return "\n".join(section.markdown(limit) for section in sections)


def csv(sections: Sequence[Section]) -> str:
    """Returns all sections as one CSV table. The first column, `device`, has a section's title."""
    rows: list[Record] = []
    for section in sections:
        rows += [{"device": section.title, **record} for record in section.records]
    # A dictionary keeps each column once, in the order of first appearance.
    columns = list(dict.fromkeys(itertools.chain(["device"], *rows)))
    lines = [[_plain(row.get(name)) for name in columns] for row in rows]
    return csvfile.render_lines(columns, lines)


def _number_format(column: str) -> str:
    for ending, number_format in _NUMBER_FORMATS.items():
        if column.endswith(ending):
            return number_format
    return _DEFAULT_NUMBER_FORMAT


def _markdown_line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _is_filled(column: str, shown: Sequence[Record]) -> bool:
    return any(record[column] not in (None, "") for record in shown)


def _plain(value: Value) -> str:
    return "" if value is None else str(value)


def _escaped(text: str) -> str:
    """Escapes Markdown. Underscores inside words are safe, so kernel names stay readable."""
    one_line = " ".join(text.split())
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", one_line)  # puts a backslash before each match
