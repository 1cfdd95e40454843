"""Reads and writes shape lists, which are CSV files with the shape columns of the tables."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tuner import csvfile, values
from tuner.aiter import formats
from tuner.aiter.formats import Format
from tuner.aiter.rows import format_of_kernel
from tuner.errors import TuneError
from tuner.files import write_atomically
from tuner.ops import OPS
from tuner.ops.gemm import Gemm
from tuner.ops.problem import Problem, cell
from tuner.shapes.shape import MAX_SHAPES, Shape, distinct

Cells = dict[str, str]

# A list in our columns may also use these spellings, which are a flag's or AITER's.
_ALIASES = {
    "batch": "B",
    "q_dtype_w": "dtype",
    "bpreshuffle": "preshuffle",
    "token": "tokens",
    "expert": "experts",
}


@dataclass(frozen=True, slots=True)
class ListEntry:
    """One line of a list, in our columns. Flags may still have to complete it."""

    kind: type[Problem]
    cells: Cells
    place: str
    defaults: Cells = field(default_factory=dict)
    """The values of the columns that neither the line nor a flag gives."""


def from_flags(
    kind: type[Problem], flags: Mapping[str, str], path: Path | None = None
) -> list[Problem]:
    """Returns one op's shapes, from flags and an optional list. A size flag may list values."""
    for column in kind.columns():
        for text in _choices(kind, flags).get(column.name, ()):
            values.read(column.parse, text, column.flag)
    entries = read_entries(path, kind) if path else [ListEntry(kind, {}, "the command line")]
    entries = [entry for entry in entries if entry.kind is kind]
    if not entries:
        raise TuneError(f"{path} lists no {kind.op} shape; `tune run` takes a list of any op")
    return [shape.problem for shape in complete(entries, flags)]


def complete(entries: Iterable[ListEntry], flags: Mapping[str, str]) -> list[Shape]:
    """Returns the entries' shapes. Flags fill in what a line lacks, and may not contradict it."""
    shapes: list[Shape] = []
    choices = {kind: _choices(kind, flags) for kind in OPS.values()}
    for entry in entries:
        kind, cells, place = entry.kind, entry.cells, entry.place
        _require_agreement(entry, choices[kind])
        lacking = {name: texts for name, texts in choices[kind].items() if not cells.get(name)}
        if len(shapes) + math.prod(map(len, lacking.values())) > MAX_SHAPES:
            raise TuneError(f"{place}: more than {MAX_SHAPES:,} shapes; tune them in several runs")
        calls = values.read(values.size, cells.get("calls") or "1", f"{place}: calls")
        profiled = cells.get("profiled_us") or "0"
        profiled_us = values.read(values.non_negative, profiled, f"{place}: profiled_us") or None
        for texts in itertools.product(*lacking.values()):
            filled = dict(zip(lacking, texts, strict=True))
            problem = kind.from_cells(entry.defaults | cells | filled, place)
            shapes.append(Shape(problem, calls, cells.get("layer", ""), profiled_us))
    return distinct(shapes)


def read_entries(path: Path, expected: type[Problem] | None = None) -> list[ListEntry]:
    """Reads a list or a table, ours or AITER's. `expected` is the op if no column tells it."""
    if purpose := formats.other_table(path):
        raise TuneError(f"{path} is AITER's list for {purpose}, which tune does not tune; omit it")
    kinds = [expected] if expected else list(OPS.values())
    wanted = " or ".join(", ".join(_dimensions(kind)) for kind in kinds)
    sheet = csvfile.read_sheet(path, _known_columns(), is_header, wanted)
    if not sheet.lines:
        raise TuneError(f"{path} lists no shape; add a line under its header")
    if format := _aiter_format(sheet):
        theirs = sheet.respelled(format.shape_columns).records
        return [
            _aiter_entry(format, cells, ours, f"{path}:{line}")
            for (line, cells), (_, ours) in zip(theirs, sheet.records, strict=True)
        ]
    return list(_entries(sheet, _kinds_in(sheet.columns, expected)))


def require_dimensions(entry: ListEntry) -> None:
    """Raises `TuneError` if the line lacks a size, for commands that have no flag to give it."""
    for name in _dimensions(entry.kind):
        if not entry.cells.get(name):
            other = ", or give --tokens" if name == entry.kind.axis else ""
            raise TuneError(f"{entry.place}: {name} is missing; add it to the list{other}")


def is_header(columns: Collection[str]) -> bool:
    return len({*map(csvfile.fold, columns)} & _folded_shape_columns()) >= 2


def render(shapes: Sequence[Shape]) -> str:
    """Returns the shapes as the CSV text of a shape list."""
    kinds = [*dict.fromkeys(type(shape.problem) for shape in shapes)] or [Gemm]
    columns = dict.fromkeys(column.name for kind in kinds for column in kind.columns())
    profiled = ["profiled_us"] if any(shape.profiled_us for shape in shapes) else []
    records = ({name: cell(value) for name, value in s.document().items()} for s in shapes)
    return csvfile.render(["op", *columns, *profiled, "calls", "layer"], records)


def describe(shapes: Sequence[Shape]) -> str:
    """Returns a summary such as `150 shapes (120 gemm fp8 block, 30 gemm bf16)`."""
    families = Counter(_family(shape.problem) for shape in shapes)
    counts = ", ".join(f"{count:,} {family}" for family, count in families.items())
    total = "1 shape" if len(shapes) == 1 else f"{len(shapes):,} shapes"
    return f"{total} ({counts})" if counts else total


def save(
    path: Path, shapes: Sequence[Shape], sources: Iterable[Path], *, may_be_a_source: bool = True
) -> None:
    """Writes a list. It overwrites one of `sources` only if that is a list that `render` wrote."""
    if path.resolve() in map(Path.resolve, sources) and path.is_file():
        with path.open("rb") as file:
            header = file.readline().strip()
        if not (may_be_a_source and header.startswith(b"op,") and header.endswith(b",calls,layer")):
            raise TuneError(f"{path} is a source, and would be overwritten; choose another -o")
    write_atomically(path, render(shapes))


@functools.cache
def _folded_shape_columns() -> set[str]:
    return {csvfile.fold(column.name) for kind in OPS.values() for column in kind.columns()}


def _known_columns() -> list[str]:
    ours = (column.name for kind in OPS.values() for column in kind.columns())
    return [*formats.COLUMNS, *_ALIASES, *ours, "op", "profiled_us", "calls", "layer"]


def _aiter_format(sheet: csvfile.Sheet) -> Format | None:
    if {"op", "scale", "preshuffle", "tokens"} & {*sheet.columns}:
        return None
    by_kernel = (format_of_kernel(cells.get("kernelName", "")) for _, cells in sheet.records)
    by_name = formats.format_for(sheet.path, sheet.columns)
    return by_name or (next(filter(None, by_kernel), None) if "kernelId" in sheet.columns else None)


def _aiter_entry(format: Format, cells: Cells, ours: Cells, place: str) -> ListEntry:
    """Reads a line in AITER's columns. Our columns or flags may add what AITER's omit."""
    problem = format.problem(cells, place)
    said = problem.cells()
    unsaid = ["routing"] if format is formats.MOE else ["out_dtype", "bias"]
    if {"dtype", "q_dtype_w"} & {*format.shape_columns} and not cells.get("q_dtype_w"):
        unsaid.append("dtype")
    defaults = {name: said.pop(name) for name in unsaid}
    defaults.pop("out_dtype", None)  # it follows dtype
    given = {name: ours[name] for name in (*unsaid, "calls", "layer") if ours.get(name)}
    return ListEntry(type(problem), said | given, place, defaults)


def _entries(sheet: csvfile.Sheet, kinds: Sequence[type[Problem]]) -> Iterator[ListEntry]:
    aliases = [alias for alias in _ALIASES if alias in sheet.columns]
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
        for alias in aliases:
            if alias not in kind.key_columns() and not cells.get(_ALIASES[alias]):
                cells[_ALIASES[alias]] = cells.get(alias, "")
        yield ListEntry(kind, cells, place)


def _kinds_in(columns: Collection[str], expected: type[Problem] | None) -> list[type[Problem]]:
    """Returns the ops that a header can describe.

    For example, a header with M, N and K means a GEMM. M and N alone could be a GEMM or a norm.
    """
    named = {*columns, *(_ALIASES.get(name, name) for name in columns)}
    found = {kind: {column.name for column in kind.columns()} & named for kind in OPS.values()}
    told = [
        kind
        for kind, names in found.items()
        if {*_dimensions(kind)} - {kind.axis} <= names
        and not any(names <= found[other] for other in OPS.values() if other is not kind)
    ]
    return told or ([expected] if expected else [k for k in found if {*_dimensions(k)} & named])


def _family(problem: Problem) -> str:
    """Returns the op, its type and its layout, such as `gemm fp8 block preshuffled`."""
    cells = problem.cells()
    layout = "preshuffled" if cells.get("preshuffle") == "1" else ""
    words = (problem.op, problem.dtype, cells.get("scale"), layout)
    return " ".join(word for word in words if word and word != "none")


@functools.cache
def _dimensions(kind: type[Problem]) -> list[str]:
    return [c.name for c in kind.columns() if c.required and c.parse is values.size]


def _choices(kind: type[Problem], flags: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns the values that the flags give for each column. A size flag may list several."""
    return {
        c.name: values.read(values.items, flags[c.name], c.flag)
        if c.parse is values.size
        else [flags[c.name]]
        for c in kind.columns()
        if c.name in flags
    }


def _require_agreement(entry: ListEntry, choices: Mapping[str, list[str]]) -> None:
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
