"""Shape lists: CSV files with the tables' shape columns, for one op or several."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner import csvfile, values
from tuner.errors import TuneError
from tuner.ops import OPS
from tuner.ops.problem import Problem
from tuner.shapes.shape import MAX_SHAPES, Shape, distinct

Cells = dict[str, str]


@dataclass(frozen=True, slots=True)
class Entry:
    """One line of a list, in our columns. Flags may still have to complete it."""

    kind: type[Problem]
    cells: Cells
    place: str


def from_flags(
    kind: type[Problem], flags: Mapping[str, str], path: Path | None = None
) -> list[Problem]:
    """One op's shapes. A size flag may list values."""
    for column in kind.columns():
        for text in _choices(kind, flags).get(column.name, ()):
            values.read(column.parse, text, column.flag)
    entries = read_entries(path, kind) if path else [Entry(kind, {}, "the command line")]
    entries = [entry for entry in entries if entry.kind is kind]
    if not entries:
        raise TuneError(f"{path} lists no {kind.op} shape; `tune run` takes a list of any op")
    return [shape.problem for shape in complete(entries, flags)]


def complete(entries: Iterable[Entry], flags: Mapping[str, str]) -> list[Shape]:
    """Flags fill in what a line lacks, and may not contradict it."""
    shapes: list[Shape] = []
    choices = {kind: _choices(kind, flags) for kind in OPS.values()}
    for entry in entries:
        kind, cells, place = entry.kind, entry.cells, entry.place
        _require_agreement(entry, choices[kind])
        lacking = {name: texts for name, texts in choices[kind].items() if not cells.get(name)}
        if len(shapes) + math.prod(map(len, lacking.values())) > MAX_SHAPES:
            raise TuneError(f"{place}: more than {MAX_SHAPES:,} shapes; tune them in several runs")
        calls = values.read(values.size, cells.get("calls") or "1", f"{place}: calls")
        for texts in itertools.product(*lacking.values()):
            problem = kind.from_cells(cells | dict(zip(lacking, texts, strict=True)), place)
            shapes.append(Shape(problem, calls, cells.get("layer", "")))
    return distinct(shapes)


def read_entries(path: Path, expected: type[Problem] | None = None) -> list[Entry]:
    """`expected` is the op of a list whose columns do not tell."""
    names = {column.name for kind in OPS.values() for column in kind.columns()}
    kinds = [expected] if expected else list(OPS.values())
    wanted = " or ".join(", ".join(_dimensions(kind)) for kind in kinds)
    known = sorted({*names, "op", "calls", "layer", "batch"})
    sheet = csvfile.read_sheet(path, known, lambda found: len({*found} & names) >= 2, wanted)
    if not sheet.records:
        raise TuneError(f"{path} lists no shape; add a line under its header")
    return list(_entries(sheet, _kinds_in(sheet.columns, expected)))


def render(shapes: Sequence[Shape]) -> str:
    kinds = dict.fromkeys(type(shape.problem) for shape in shapes)
    columns = dict.fromkeys(column.name for kind in kinds for column in kind.columns())
    records = (
        {"op": s.problem.op, **s.problem.cells(), "calls": str(s.calls), "layer": s.layer}
        for s in shapes
    )
    return csvfile.render(["op", *columns, "calls", "layer"], records)


def _entries(sheet: csvfile.Sheet, kinds: Sequence[type[Problem]]) -> Iterator[Entry]:
    for line, cells in sheet.records:
        place = f"{sheet.path}:{line}"
        if cells.get("op"):
            kind = OPS[values.read(values.one_of(*OPS), cells["op"], f"{place}: op")]
        elif len(kinds) == 1:
            kind = kinds[0]
        elif len(filled := [k for k in kinds if any(map(cells.get, _dimensions(k)))]) == 1:
            kind = filled[0]
        else:
            raise TuneError(
                f"{place}: the columns fit no single op; add a column 'op' that says "
                f"{' or '.join(OPS)}"
            )
        if "batch" in cells and "B" in kind.key_columns() and not cells.get("B"):
            cells["B"] = cells["batch"]  # as its flag is spelled
        yield Entry(kind, cells, place)


def _kinds_in(columns: Collection[str], expected: type[Problem] | None) -> list[type[Problem]]:
    """The ops that a header can describe: M, N and K are a GEMM, though M and N are a norm."""
    shared = {kind: {*_dimensions(kind)} & {*columns} for kind in OPS.values()}
    if expected and not any(shared[expected] < others for others in shared.values()):
        shared = {
            k: found for k, found in shared.items() if k is expected or found - shared[expected]
        }
    kinds = [k for k, found in shared.items() if not any(found < o for o in shared.values())]
    whole = [k for k in kinds if k is expected or shared[k] >= {*_dimensions(k)} - {k.axis}]
    return whole or kinds


def _dimensions(kind: type[Problem]) -> list[str]:
    return [c.name for c in kind.columns() if c.required and c.parse is values.size]


def _choices(kind: type[Problem], flags: Mapping[str, str]) -> dict[str, list[str]]:
    return {
        c.name: flags[c.name].split(",") if c.parse is values.size else [flags[c.name]]
        for c in kind.columns()
        if c.name in flags
    }


def _require_agreement(entry: Entry, choices: Mapping[str, list[str]]) -> None:
    for column in entry.kind.columns() if choices else ():
        text, given = entry.cells.get(column.name), choices.get(column.name)
        if not (text and given):
            continue
        allowed = [values.read(column.parse, choice, column.flag) for choice in given]
        if column.read(text, entry.place) not in allowed:
            raise TuneError(
                f"{entry.place}: {column.name} is '{text}', and {column.flag} says "
                f"'{','.join(given)}'; drop the flag, or mend the list"
            )
