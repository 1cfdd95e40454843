"""Reads and writes shape lists: CSV files with a shape on each line, such as `M,N,K,dtype`.

A list uses either the shape columns of tune's tables, or the columns of one of AITER's files. A
line may leave columns out, which flags such as `--dtype` then supply. So reading takes two steps:
`read_entries` returns each line's op and cells, and `complete` adds the flags and parses the cells.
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

# Maps other names that a list may use, which come from a flag or from AITER, to tune's columns.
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
    """The class of the line's op, such as `Gemm`."""
    cells: Cells
    place: str
    """The file and the line's number, for error messages."""
    defaults: Cells = field(default_factory=dict)
    """The values of the columns that neither the line nor a flag gives."""


def from_flags(
    op_class: type[Problem], flags: Mapping[str, str], path: Path | None = None
) -> list[Problem]:
    """Returns one op's shapes, from flags and an optional list. `--M 1,16` gives two shapes."""
    # Parse the flags first, so that the error for a bad value names the flag and not a line.
    for column in op_class.columns():
        for text in _flag_values(op_class, flags).get(column.name, ()):
            values.read(column.parse, text, column.flag)
    if path:
        entries = [entry for entry in read_entries(path, op_class) if entry.kind is op_class]
    else:  # the flags give every column of one empty line
        entries = [ListEntry(op_class, cells={}, place="the command line")]
    if not entries:
        raise TuneError(f"{path} lists no {op_class.op} shape; `tune run` takes a list of any op")
    return [shape.problem for shape in complete(entries, flags)]


def complete(entries: Iterable[ListEntry], flags: Mapping[str, str]) -> list[Shape]:
    """Returns the entries' shapes. A flag fills in an empty cell, and must match a filled cell."""
    shapes: list[Shape] = []
    flag_values = {op_class: _flag_values(op_class, flags) for op_class in OPS.values()}
    for entry in entries:
        op_class, cells, place = entry.kind, entry.cells, entry.place
        given = flag_values[op_class]
        _require_agreement(entry, given)
        # The line gives a shape for each combination of the values that the flags supply.
        supplied = {name: texts for name, texts in given.items() if not cells.get(name)}
        combinations = math.prod(len(texts) for texts in supplied.values())
        if len(shapes) + combinations > MAX_SHAPES:
            raise TuneError(f"{place}: more than {MAX_SHAPES:,} shapes; tune them in several runs")
        calls = values.read(values.size, cells.get("calls") or "1", f"{place}: calls")
        profiled = cells.get("profiled_us") or "0"
        profiled_us = values.read(values.non_negative, profiled, f"{place}: profiled_us") or None
        for texts in itertools.product(*supplied.values()):
            filled = dict(zip(supplied, texts, strict=True))
            problem = op_class.from_cells(entry.defaults | cells | filled, place)
            shapes.append(Shape(problem, calls, cells.get("layer", ""), profiled_us))
    return distinct(shapes)


def read_entries(path: Path, expected: type[Problem] | None = None) -> list[ListEntry]:
    """Reads a shape list, or a table of tune or AITER.

    `expected` is the op to assume if the file's columns do not identify one.
    """
    if purpose := formats.other_table(path):
        raise TuneError(f"{path} is AITER's list for {purpose}, which tune does not tune; omit it")
    op_classes = [expected] if expected else list(OPS.values())
    # An error suggests these columns if the file has no header.
    suggested = " or ".join(", ".join(_required_sizes(op_class)) for op_class in op_classes)
    sheet = csvfile.read_sheet(path, _known_columns(), is_header, suggested)
    if not sheet.lines:
        raise TuneError(f"{path} lists no shape; add a line under its header")
    if format := _aiter_format(sheet):
        # Each line is read twice: with its header spelled as AITER does, and as tune does.
        aiter_records = sheet.respelled(format.shape_columns).records
        entries = []
        for (line, aiter_cells), (_, tune_cells) in zip(aiter_records, sheet.records, strict=True):
            entries.append(_aiter_entry(format, aiter_cells, tune_cells, f"{path}:{line}"))
        return entries
    return list(_tune_entries(sheet, _ops_of_header(sheet.columns, expected)))


def require_dimensions(entry: ListEntry) -> None:
    """Raises `TuneError` if the line lacks a size, for commands that have no flag to give it."""
    for name in _required_sizes(entry.kind):
        if not entry.cells.get(name):
            alternative = ", or give --tokens" if name == entry.kind.axis else ""
            raise TuneError(f"{entry.place}: {name} is missing; add it to the list{alternative}")


def is_header(columns: Collection[str]) -> bool:
    """Returns whether a line names at least two shape columns, in any case or spacing."""
    names = {csvfile.fold(name) for name in columns}
    return len(names & _folded_shape_columns()) >= 2


def render(shapes: Sequence[Shape]) -> str:
    """Returns the shapes as the CSV text of a shape list."""
    op_classes = list(dict.fromkeys(type(shape.problem) for shape in shapes)) or [Gemm]
    columns = dict.fromkeys(column.name for op_class in op_classes for column in op_class.columns())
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

    `sources` are those files. If `path` is one of them, it is overwritten only if it is a list that
    `render` wrote. With `may_be_a_source=False`, no source is ever overwritten.
    """
    if path.resolve() in map(Path.resolve, sources) and path.is_file():
        with path.open("rb") as file:
            header = file.readline().strip()
        is_rendered_list = header.startswith(b"op,") and header.endswith(b",calls,layer")
        if not (may_be_a_source and is_rendered_list):
            raise TuneError(
                f"{path} is one of the inputs, and would be overwritten; choose another -o"
            )
    write_atomically(path, render(shapes))


@functools.cache
def _folded_shape_columns() -> set[str]:
    """Returns every op's column names in lower case, without spaces or underscores."""
    return {csvfile.fold(name) for name in _shape_columns()}


def _shape_columns() -> list[str]:
    """Returns the names of every op's columns."""
    names: list[str] = []
    for op_class in OPS.values():
        names += [column.name for column in op_class.columns()]
    return names


def _known_columns() -> list[str]:
    """Returns the names that a header is respelled to, so that `Model Dim` is `model_dim`."""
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
    """Converts a line of an AITER file, given with its columns under AITER's names and tune's.

    `format.problem` gives every field a value, even one that the line does not state, such as a
    GEMM's bias. Such a value goes into the entry's `defaults` and not its `cells`, so that `--bias`
    overrides the value instead of conflicting with it.
    """
    problem = format.problem(aiter_cells, place)
    cells = problem.cells()
    unstated = ["routing"] if format is formats.MOE else ["out_dtype", "bias"]
    # A table with no column for a type holds only one type, so the table states our `dtype`. In any
    # other table, only a filled `q_dtype_w` (the weights' type) states it.
    has_dtype_column = "dtype" in format.shape_columns or "q_dtype_w" in format.shape_columns
    if has_dtype_column and not aiter_cells.get("q_dtype_w"):
        unstated.append("dtype")
    defaults = {name: cells.pop(name) for name in unstated}
    defaults.pop("out_dtype", None)  # its default depends on `dtype`, which a flag may change
    # The file may also have a column under tune's name, such as `bias`, which does state the field.
    for name in (*unstated, "calls", "layer"):
        if tune_cells.get(name):
            cells[name] = tune_cells[name]
    return ListEntry(type(problem), cells, place, defaults)


def _tune_entries(sheet: csvfile.Sheet, op_classes: Sequence[type[Problem]]) -> Iterator[ListEntry]:
    """Yields the lines of a list in tune's columns, whose header allows the ops `op_classes`."""
    aliases = [alias for alias in _ALIASES if alias in sheet.columns]
    for line, cells in sheet.records:
        place = f"{sheet.path}:{line}"
        op_class = _op_of_line(cells, op_classes, place)
        for alias in aliases:
            # `batch` is an alias of a GEMM's `B`, but is a real column of attention.
            if alias not in op_class.key_columns() and not cells.get(_ALIASES[alias]):
                cells[_ALIASES[alias]] = cells.get(alias, "")
        yield ListEntry(op_class, cells, place)


def _op_of_line(cells: Cells, op_classes: Sequence[type[Problem]], place: str) -> type[Problem]:
    """Returns the op that a line names, or else the only op for which the line gives sizes."""
    if cells.get("op"):
        return OPS[values.read(values.one_of(*OPS), cells["op"], f"{place}: op")]
    if len(op_classes) == 1:
        return op_classes[0]
    filled_in = []
    for op_class in op_classes:
        if any(cells.get(name) for name in _required_sizes(op_class)):
            filled_in.append(op_class)
    if len(filled_in) != 1:
        raise TuneError(
            f"{place}: the columns fit no single op; add a column 'op' that says {' or '.join(OPS)}"
        )
    return filled_in[0]


def _ops_of_header(columns: Collection[str], expected: type[Problem] | None) -> list[type[Problem]]:
    """Returns the ops that a header can describe.

    For example, a header with M, N and K identifies a GEMM, while M and N alone could be a GEMM or
    a norm. If no op is identified, the result is `expected`, or else every op that has one of the
    header's sizes.
    """
    header = set(columns) | {_ALIASES.get(name, name) for name in columns}
    matched_columns = {}
    for op_class in OPS.values():
        matched_columns[op_class] = header & {column.name for column in op_class.columns()}
    identified = []
    for op_class, matched in matched_columns.items():
        # The axis, such as M, may be absent, because `--tokens` can supply it.
        has_sizes = set(_required_sizes(op_class)) - {op_class.axis} <= matched
        # The header does not identify this op if another op also has all of the matched columns.
        other_ops = [other for other in OPS.values() if other is not op_class]
        is_ambiguous = any(matched <= matched_columns[other] for other in other_ops)
        if has_sizes and not is_ambiguous:
            identified.append(op_class)
    if identified:
        return identified
    if expected:
        return [expected]
    return [op for op in OPS.values() if not header.isdisjoint(_required_sizes(op))]


def _op_and_types(problem: Problem) -> str:
    """Returns the op, its type and its layout, such as `gemm fp8 block preshuffled`."""
    cells = problem.cells()
    layout = "preshuffled" if cells.get("preshuffle") == "1" else ""
    words = (problem.op, problem.dtype, cells.get("scale"), layout)
    return " ".join(word for word in words if word and word != "none")


@functools.cache
def _required_sizes(op_class: type[Problem]) -> list[str]:
    """Returns the size columns that have no default, such as a GEMM's M, N and K."""
    required = [column for column in op_class.columns() if column.required]
    return [column.name for column in required if column.parse is values.size]


def _flag_values(op_class: type[Problem], flags: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns the values that the flags give for each column. A size flag may list several."""
    texts_by_column = {}
    for column in op_class.columns():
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
