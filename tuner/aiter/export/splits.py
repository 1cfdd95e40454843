"""AITER's rowwise op looks up its split in Python and its kernel in C++, in different orders.

Between the tuned sizes, one row's split can thus meet another's kernel, or the default one. The
call raises if that kernel's share of K is too short for its pipeline.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tuner.aiter import formats
from tuner.aiter.export.shipped import Layout, Line, Slot
from tuner.aiter.lookup import sizes_in_python, tried_sizes
from tuner.devices import describe
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm
from tuner.tables.row import Row

# Of K. Among the default kernels of AITER 0.1.7, the deepest prefetch is three steps of 128.
TOO_SHORT_FOR_A_DEFAULT = 384
# The widest of Python's fine buckets, and a size in each of C++'s buckets above 8192.
WIDEST_BUCKET = 128
LARGEST_SIZES = (8193, 16385, 20481)

Series = dict[int, Line]


def clashes(layout: Layout, lines: Mapping[Slot, Line], exported: Iterable[Row]) -> dict[str, str]:
    """By its place, each of our rows that would make a call raise, and how."""
    if layout.format is not formats.ROWWISE:
        return {}
    ours = {row.place: row for row in exported if not row.is_imported}
    in_python: dict[Slot, Series] = defaultdict(dict)
    in_cpp: dict[Slot, Series] = defaultdict(dict)
    for slot, line in lines.items():
        if slot.size.isdecimal():
            in_python[slot._replace(size="")][int(slot.size)] = line
            in_cpp[_cpp_key(layout, line)][int(slot.size)] = line
    found: dict[str, str] = {}
    for series in in_python.values():
        kernels = in_cpp[_cpp_key(layout, next(iter(series.values())))]
        for size, splitter, kernel in _mismatches(series, kernels):
            row = ours.get(splitter.place) or (kernel and ours.get(kernel.place))
            if row and row.place not in found and _raises(row, _splits(splitter), kernel):
                found[row.place] = (
                    f"at M={size} AITER would pair one row's split with a kernel that cannot run "
                    "it; tune that M too, or without split-K"
                )
    return found


def _mismatches(series: Series, kernels: Series) -> Iterator[tuple[int, Line, Line | None]]:
    """The first size at which a line's split meets each other kernel, with both lines."""
    for tuned, line in series.items():
        if _splits(line) == 1:
            continue
        n = int(line.record["N"])
        met: list[Line | None] = [line]
        for size in (*range(max(1, tuned - WIDEST_BUCKET), tuned + 1), *LARGEST_SIZES):
            if _first(series, sizes_in_python(size, n)) is line:
                kernel = _first(kernels, tried_sizes(formats.ROWWISE, size, n, is_current=True))
                if kernel not in met:
                    met.append(kernel)
                    yield size, line, kernel


def _raises(row: Row, splits: int, kernel: Line | None) -> bool:
    assert isinstance(row.problem, Gemm)
    if kernel is None:
        return row.problem.K / splits <= TOO_SHORT_FOR_A_DEFAULT
    candidate = Candidate("ck", kernel.record["kernelName"], splits)
    return bool(registry.objection(row.problem, describe(*row.device_key), candidate))


def _cpp_key(layout: Layout, line: Line) -> Slot:
    return layout.slot(line.record, layout.unmatched_column)._replace(size="")


def _first(series: Series, sizes: Iterable[int]) -> Line | None:
    return next((series[size] for size in sizes if size in series), None)


def _splits(line: Line) -> int:
    text = line.record.get("splitK", "")
    return formats.ROWWISE.split.read(int(text)) if text.isdecimal() and len(text) < 3 else 1
