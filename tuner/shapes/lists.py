"""Reads and writes shape lists: CSV files with a shape on each line, such as `M,N,K,dtype`.

A list uses either the shape columns of tune's tables, or the columns of one of AITER's files. A
line may leave columns out, which flags such as `--dtype` then supply. So `read_entries` returns the
lines as text, and `complete` turns them into shapes. A `kind` is an op's class, such as `Gemm`.
"""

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
"""The text of each column of a line, by the column's name."""

# A list in tune's columns may also use the names on the left, which come from a flag or from AITER.
_ALIASES = {
    "batch": "B",
    "q_dtype_w": "dtype",
    "bpreshuffle": "preshuffle",
    "token": "tokens",
    "expert": "experts",
}


@dataclass(frozen=True, slots=True)
class ListEntry:
    """One line of a list, in tune's columns. The line may lack values that flags will supply."""

    kind: type[Problem]
    cells: Cells
    place: str
    """The file and the line's number, for error messages."""
    defaults: Cells = field(default_factory=dict)
    """The values of the columns that neither the line nor a flag gives."""


def from_flags(
    kind: type[Problem], flags: Mapping[str, str], path: Path | None = None
) -> list[Problem]:
    """Returns one op's shapes, from flags and an optional list. `--M 1,16` gives two shapes."""
    # Parse the flags first, so that the error for a bad value names the flag and not a line.
    for column in kind.columns():
        for text in _flag_values(kind, flags).get(column.name, ()):
            values.read(column.parse, text, column.flag)
    entries = read_entries(path, kind) if path else [ListEntry(kind, {}, "the command line")]
    entries = [entry for entry in entries if entry.kind is kind]
    if not entries:
        raise TuneError(f"{path} lists no {kind.op} shape; `tune run` takes a list of any op")
    return [shape.problem for shape in complete(entries, flags)]


def complete(entries: Iterable[ListEntry], flags: Mapping[str, str]) -> list[Shape]:
    """Returns the entries' shapes. A flag fills in an empty cell, and must match a filled cell."""
    shapes: list[Shape] = []
    flag_values = {kind: _flag_values(kind, flags) for kind in OPS.values()}
    for entry in entries:
        kind, cells, place = entry.kind, entry.cells, entry.place
        _require_agreement(entry, flag_values[kind])
        # The line gives a shape for each combination of the values that the flags supply.
        supplied = {name: texts for name, texts in flag_values[kind].items() if not cells.get(name)}
        combinations = math.prod(len(texts) for texts in supplied.values())
        if len(shapes) + combinations > MAX_SHAPES:
            raise TuneError(f"{place}: more than {MAX_SHAPES:,} shapes; tune them in several runs")
        calls = values.read(values.size, cells.get("calls") or "1", f"{place}: calls")
        profiled = cells.get("profiled_us") or "0"
        profiled_us = values.read(values.non_negative, profiled, f"{place}: profiled_us") or None
        for texts in itertools.product(*supplied.values()):
            filled = dict(zip(supplied, texts, strict=True))
            problem = kind.from_cells(entry.defaults | cells | filled, place)
            shapes.append(Shape(problem, calls, cells.get("layer", ""), profiled_us))
    return distinct(shapes)


def read_entries(path: Path, expected: type[Problem] | None = None) -> list[ListEntry]:
    """Reads a shape list, or a table of tune or AITER.

    `expected` is the op to assume if the file's columns do not identify one.
    """
    if purpose := formats.other_table(path):
        raise TuneError(f"{path} is AITER's list for {purpose}, which tune does not tune; omit it")
    kinds = [expected] if expected else list(OPS.values())
    # The columns that an error suggests if the file has no header.
    wanted = " or ".join(", ".join(_required_sizes(kind)) for kind in kinds)
    sheet = csvfile.read_sheet(path, _known_columns(), is_header, wanted)
    if not sheet.lines:
        raise TuneError(f"{path} lists no shape; add a line under its header")
    if format := _aiter_format(sheet):
        aiter_records = sheet.respelled(format.shape_columns).records
        entries = []
        for (line, aiter_cells), (_, tune_cells) in zip(aiter_records, sheet.records, strict=True):
            entries.append(_aiter_entry(format, aiter_cells, tune_cells, f"{path}:{line}"))
        return entries
    return list(_entries(sheet, _kinds_in(sheet.columns, expected)))


def require_dimensions(entry: ListEntry) -> None:
    """Raises `TuneError` if the line lacks a size, for commands that have no flag to give it."""
    for name in _required_sizes(entry.kind):
        if not entry.cells.get(name):
            other = ", or give --tokens" if name == entry.kind.axis else ""
            raise TuneError(f"{entry.place}: {name} is missing; add it to the list{other}")


def is_header(columns: Collection[str]) -> bool:
    """Returns whether a line names at least two shape columns, in any case or spacing."""
    names = {csvfile.fold(name) for name in columns}
    return len(names & _folded_shape_columns()) >= 2


def render(shapes: Sequence[Shape]) -> str:
    """Returns the shapes as the CSV text of a shape list."""
    kinds = list(dict.fromkeys(type(shape.problem) for shape in shapes)) or [Gemm]
    columns = dict.fromkeys(column.name for kind in kinds for column in kind.columns())
    profiled = ["profiled_us"] if any(shape.profiled_us for shape in shapes) else []
    records = (_cells_of(shape) for shape in shapes)
    return csvfile.render(["op", *columns, *profiled, "calls", "layer"], records)


def _cells_of(shape: Shape) -> Cells:
    return {name: cell(value) for name, value in shape.document().items()}


def describe(shapes: Sequence[Shape]) -> str:
    """Returns a summary such as `150 shapes (120 gemm fp8 block, 30 gemm bf16)`."""
    count_by_label = Counter(_op_and_types(shape.problem) for shape in shapes)
    counts = ", ".join(f"{count:,} {label}" for label, count in count_by_label.items())
    total = "1 shape" if len(shapes) == 1 else f"{len(shapes):,} shapes"
    return f"{total} ({counts})" if counts else total


def save(
    path: Path, shapes: Sequence[Shape], sources: Iterable[Path], *, may_be_a_source: bool = True
) -> None:
    """Writes a shape list, but protects the files that the shapes were read from.

    If `path` is one of `sources`, it is overwritten only if `may_be_a_source` is set and the file
    is a list that `render` wrote.
    """
    if path.resolve() in map(Path.resolve, sources) and path.is_file():
        with path.open("rb") as file:
            header = file.readline().strip()
        is_rendered_list = header.startswith(b"op,") and header.endswith(b",calls,layer")
        if not (may_be_a_source and is_rendered_list):
            raise TuneError(f"{path} is a source, and would be overwritten; choose another -o")
    write_atomically(path, render(shapes))


@functools.cache
def _folded_shape_columns() -> set[str]:
    return {csvfile.fold(name) for name in _shape_columns()}


def _shape_columns() -> list[str]:
    """Returns the names of every op's columns."""
    names: list[str] = []
    for kind in OPS.values():
        names += [column.name for column in kind.columns()]
    return names


def _known_columns() -> list[str]:
    return [*formats.COLUMNS, *_ALIASES, *_shape_columns(), "op", "profiled_us", "calls", "layer"]


def _aiter_format(sheet: csvfile.Sheet) -> Format | None:
    """Returns which of AITER's tables the sheet is, or None for a list in tune's columns."""
    tune_only_columns = {"op", "scale", "preshuffle", "tokens"}
    if not tune_only_columns.isdisjoint(sheet.columns):
        return None
    if format := formats.format_for(sheet.path, sheet.columns):
        return format
    # A tuned file that was renamed can still be recognised by its kernels' names.
    if "kernelId" in sheet.columns:
        for _, cells in sheet.records:
            if format := format_of_kernel(cells.get("kernelName", "")):
                return format
    return None


def _aiter_entry(format: Format, aiter_cells: Cells, tune_cells: Cells, place: str) -> ListEntry:
    """Reads a line of an AITER file, given with its columns under AITER's names and under tune's.

    AITER's columns leave some fields unstated, such as a GEMM's bias. The parser's values for those
    fields become mere defaults, which a column of tune's or a flag may override.
    """
    problem = format.problem(aiter_cells, place)
    stated = problem.cells()
    unstated = ["routing"] if format is formats.MOE else ["out_dtype", "bias"]
    # Our `dtype` is settled by the line's `q_dtype_w` (the weights' type), or by the table itself
    # if the table has no column for a type. In any other case it is a mere default too.
    has_dtype_column = "dtype" in format.shape_columns or "q_dtype_w" in format.shape_columns
    if has_dtype_column and not aiter_cells.get("q_dtype_w"):
        unstated.append("dtype")
    defaults = {name: stated.pop(name) for name in unstated}
    defaults.pop("out_dtype", None)  # its default depends on `dtype`, which a flag may change
    for name in (*unstated, "calls", "layer"):
        if tune_cells.get(name):
            stated[name] = tune_cells[name]
    return ListEntry(type(problem), stated, place, defaults)


def _entries(sheet: csvfile.Sheet, kinds: Sequence[type[Problem]]) -> Iterator[ListEntry]:
    """Yields the lines of a list in tune's columns. `kinds` are the ops that its header allows."""
    aliases = [alias for alias in _ALIASES if alias in sheet.columns]
    for line, cells in sheet.records:
        place = f"{sheet.path}:{line}"
        kind = _kind_of_line(cells, kinds, place)
        for alias in aliases:
            # `batch` is an alias of a GEMM's `B`, but is a real column of attention.
            if alias not in kind.key_columns() and not cells.get(_ALIASES[alias]):
                cells[_ALIASES[alias]] = cells.get(alias, "")
        yield ListEntry(kind, cells, place)


def _kind_of_line(cells: Cells, kinds: Sequence[type[Problem]], place: str) -> type[Problem]:
    """Returns the op that a line names, or else the only one of `kinds` whose sizes it fills in."""
    if cells.get("op"):
        return OPS[values.read(values.one_of(*OPS), cells["op"], f"{place}: op")]
    if len(kinds) == 1:
        return kinds[0]
    filled_in = []
    for kind in kinds:
        if any(cells.get(name) for name in _required_sizes(kind)):
            filled_in.append(kind)
    if len(filled_in) != 1:
        raise TuneError(
            f"{place}: the columns fit no single op; add a column 'op' that says {' or '.join(OPS)}"
        )
    return filled_in[0]


def _kinds_in(columns: Collection[str], expected: type[Problem] | None) -> list[type[Problem]]:
    """Returns the ops that a header can describe.

    For example, a header with M, N and K means a GEMM. M and N alone could be a GEMM or a norm.
    """
    header = set(columns) | {_ALIASES.get(name, name) for name in columns}
    matched_columns = {}
    for kind in OPS.values():
        matched_columns[kind] = header & {column.name for column in kind.columns()}
    identified = []
    for kind, matched in matched_columns.items():
        # The axis, such as M, may be absent, because `--tokens` can supply it.
        has_sizes = set(_required_sizes(kind)) - {kind.axis} <= matched
        # The header does not identify this op if another op also has all of the matched columns.
        other_kinds = [other for other in OPS.values() if other is not kind]
        is_ambiguous = any(matched <= matched_columns[other] for other in other_kinds)
        if has_sizes and not is_ambiguous:
            identified.append(kind)
    if identified:
        return identified
    if expected:
        return [expected]
    return [kind for kind in OPS.values() if not header.isdisjoint(_required_sizes(kind))]


def _op_and_types(problem: Problem) -> str:
    """Returns the op, its type and its layout, such as `gemm fp8 block preshuffled`."""
    cells = problem.cells()
    layout = "preshuffled" if cells.get("preshuffle") == "1" else ""
    words = (problem.op, problem.dtype, cells.get("scale"), layout)
    return " ".join(word for word in words if word and word != "none")


@functools.cache
def _required_sizes(kind: type[Problem]) -> list[str]:
    """Returns the size columns that have no default, such as a GEMM's M, N and K."""
    required = [column for column in kind.columns() if column.required]
    return [column.name for column in required if column.parse is values.size]


def _flag_values(kind: type[Problem], flags: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns the values that the flags give for each column. A size flag may list several."""
    texts_by_column = {}
    for column in kind.columns():
        if column.name not in flags:
            continue
        text = flags[column.name]
        if column.parse is values.size:
            texts_by_column[column.name] = values.read(values.items, text, column.flag)
        else:
            texts_by_column[column.name] = [text]
    return texts_by_column


def _require_agreement(entry: ListEntry, flag_values: Mapping[str, list[str]]) -> None:
    """Raises `TuneError` if a line and a flag give different values for one column."""
    if not flag_values:
        return
    for column in entry.kind.columns():
        text, given = entry.cells.get(column.name), flag_values.get(column.name)
        if not (text and given):
            continue
        allowed = [values.read(column.parse, choice, column.flag) for choice in given]
        if column.read(text, entry.place) not in allowed:
            raise TuneError(
                f"{entry.place}: {column.name} is '{text}', and {column.flag} says "
                f"'{','.join(given)}'; drop the flag, or mend the list"
            )
