"""Defines `Section`, a titled table that can be printed as text, Markdown, CSV or JSON."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tuner import csvfile

if TYPE_CHECKING:
    import pandas as pd

Value = str | int | float | None
Record = dict[str, Value]

# How a number is shown, by the end of its column's name.
_NUMBER_FORMATS = {
    "change": "{:+.1%}",
    "saving": "{:.1%}",
    "_share": "{:.0%}",
    "speedup": "{:.2f}x",
    "_ms": "{:,.3f}",
    "": "{:.2f}",
}
_NUMBER = re.compile(r"([-+]?[\d.,]+[%x]?)?")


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
    """Holds a titled table, with a summary as values and as a sentence."""

    title: str
    summary: Record
    sentence: str
    records: list[Record]
    """The table's rows, with the most important first."""
    words: Mapping[str, str] = field(default_factory=dict)
    """Replacements for words in the headings, such as a card's name for `old`."""

    def grid(self, limit: int | None = None) -> TextGrid:
        shown = self.records[:limit]
        columns = [name for name in (shown[0] if shown else ()) if _is_filled(name, shown)]
        headings = [self._heading(name) for name in columns]
        rows = [[self._cell(name, record[name]) for name in columns] for record in shown]
        by_heading = zip(headings, zip(*rows, strict=True), strict=True)
        numeric = {heading for heading, cells in by_heading if all(map(_NUMBER.fullmatch, cells))}
        return TextGrid(columns, headings, rows, numeric)

    def markdown(self, limit: int | None = None) -> str:
        lines = [f"### {_escaped(self.title)}", "", _escaped(self.sentence), ""]
        _, headings, rows, numeric = self.grid(limit)
        if rows:
            rule = ["--:" if heading in numeric else "---" for heading in headings]
            header, *body = ([*map(_escaped, row)] for row in (headings, *rows))
            lines += ["| " + " | ".join(row) + " |" for row in (header, rule, *body)] + [""]
        if more := len(self.records) - len(rows):
            lines += [f"{more:,} more rows.", ""]
        return "\n".join(lines)

    def document(self) -> dict[str, object]:
        return {"title": self.title, **self.summary, "rows": self.records}

    def _heading(self, column: str) -> str:
        return " ".join(self.words.get(word, word) for word in column.split("_")).strip()

    def _cell(self, column: str, value: Value) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, float):
            form = next(form for end, form in _NUMBER_FORMATS.items() if column.endswith(end))
            return form.format(value)
        # A cell such as "only old" is reworded as the headings are, to give "only MI300X".
        side = str(value).removeprefix("only ")
        return f"only {self.words[side]}" if side != value and side in self.words else _plain(value)


def records(frame: "pd.DataFrame") -> list[Record]:
    """Returns a frame's rows as dictionaries of Python values, with None for missing values."""
    columns = (frame[name].astype(object).where(frame[name].notna(), None) for name in frame)
    names = list(map(str, frame))
    return [dict(zip(names, row, strict=True)) for row in zip(*map(list, columns), strict=True)]


def markdown(sections: Iterable[Section], limit: int | None) -> str:
    return "\n".join(section.markdown(limit) for section in sections)


def csv(sections: Sequence[Section]) -> str:
    """Returns all sections as one CSV table, whose first column holds each section's title."""
    rows = [{"device": s.title} | record for s in sections for record in s.records]
    columns = list(dict.fromkeys(name for record in rows for name in record)) or ["device"]
    return csvfile.render_lines(columns, ([_plain(r.get(name)) for name in columns] for r in rows))


def _is_filled(column: str, shown: Sequence[Record]) -> bool:
    return any(record[column] not in (None, "") for record in shown)


def _plain(value: Value) -> str:
    return "" if value is None else str(value)


def _escaped(text: str) -> str:
    """Escapes Markdown. Underscores inside words are safe, so kernel names stay readable."""
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))
