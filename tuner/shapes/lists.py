"""Shapes from flags and from shape lists."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path

from tuner import csvfile, values
from tuner.errors import TuneError
from tuner.ops.problem import Problem

MAX_SHAPES = 100_000


def from_flags(
    kind: type[Problem], flags: Mapping[str, str], path: Path | None = None
) -> list[Problem]:
    """A size flag may list values. Flags fill in what a list lacks, and may not contradict it."""
    sizes = {column.name for column in kind.columns() if column.parse is values.size}
    choices = {name: text.split(",") if name in sizes else [text] for name, text in flags.items()}
    for column in kind.columns():
        for text in choices.get(column.name, ()):
            values.read(column.parse, text, column.flag)
    records = _records(kind, path) if path else [("the command line", {})]
    problems: dict[Problem, None] = {}
    for place, cells in records:
        _require_agreement(kind, cells, choices, place)
        lacking = {name: texts for name, texts in choices.items() if not cells.get(name)}
        if len(problems) + math.prod(map(len, lacking.values())) > MAX_SHAPES:
            raise TuneError(f"{place}: more than {MAX_SHAPES:,} shapes; tune them in several runs")
        for texts in itertools.product(*lacking.values()):
            problems[kind.from_cells(cells | dict(zip(lacking, texts, strict=True)), place)] = None
    return list(problems)


def _records(kind: type[Problem], path: Path) -> list[tuple[str, dict[str, str]]]:
    names = [column.name for column in kind.columns()]
    wanted = ", ".join(column.name for column in kind.columns() if column.required)
    sheet = csvfile.read_sheet(path, names, lambda found: len({*found} & {*names}) >= 2, wanted)
    if not sheet.records:
        raise TuneError(f"{path} lists no shape; add a line under its header")
    return [(f"{path}:{line}", cells) for line, cells in sheet.records]


def _require_agreement(
    kind: type[Problem], cells: Mapping[str, str], choices: Mapping[str, list[str]], place: str
) -> None:
    for column in kind.columns():
        text, given = cells.get(column.name), choices.get(column.name)
        if text and given and column.read(text, place) not in map(column.parse, given):
            raise TuneError(
                f"{place}: {column.name} is '{text}', and {column.flag} says "
                f"'{','.join(given)}'; drop the flag, or mend the list"
            )
