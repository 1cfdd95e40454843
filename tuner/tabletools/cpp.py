"""Exports a device's tuned kernels as C++, for programs that do not use Python.

The export has a source file for each CK kernel, build files, and the header `tune_lookup.hpp`. The
header must choose the same kernel as dispatch (the lookup behind `tuner.gemm`) does. So this module
runs that lookup in advance for each series (one layer at every M), and writes the answers as
ranges: M = 1 to 16 runs kernel A, and 17 to 64 runs kernel B. `tune export` calls `prepare` to work
out the ranges, and then `write`.
"""

import bisect
import functools
import itertools
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from tuner import values
from tuner.backends.ck.recipe import CkRecipe, symbol
from tuner.consumers.base import INVALID_KERNEL
from tuner.consumers.dispatch import Dispatch
from tuner.consumers.export import ExportOutcome
from tuner.devices import Device
from tuner.errors import Reason, TuneError
from tuner.files import require_exported_folder, require_writable, unwritable, write_atomically
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.ops import schemes
from tuner.ops.gemm import Gemm
from tuner.ops.problem import Column, Problem
from tuner.paths import INSTANCES
from tuner.tables import lookup
from tuner.tables.answer import REFUTED, Tier, first_usable
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.tables.lookup import compared_size
from tuner.tables.reading import gc_paused
from tuner.tables.row import Row, series_of
from tuner.tables.series import Series
from tuner.tables.store import Tables
from tuner.tables.trust import row_error

MODULE = "module_tune_kernels"
# The header has room for this many launches in one op. MoE needs a sort, a quantiser and two GEMMs.
MAX_LAUNCHES = 4
# These flags are left out of AITER's module, because its build sets them itself.
_SET_BY_AITER = ("-x", "hip", "-std=", "-O3", "--offload-arch")
# If M = 70 has no row, lookup rounds it up to 80, and compares the kernels of nearby rows at that
# size. So 65 to 80 are compared alike, and the answer can change at 81. This set has every result
# of the rounding, since each result is a power of two times a number from 1 to 8.
_COMPARED_SIZES = {compared_size(n * 2**power) for power in range(28) for n in range(1, 9)}
_CPP_TYPES = {bool: "bool", float: "double", str: "std::string_view"}

_KernelIndices = dict[str, int]
"""Maps the C++ initialiser of each distinct kernel to its index in the header's `kKernels`."""


class Served(NamedTuple):
    """A kernel that lookup chooses, with the C++ symbols of its launches."""

    tier: Tier
    """How lookup found the kernel, such as in an exact row or borrowed from another size."""
    candidate: Candidate
    symbols: tuple[str, ...]


class SizeRange(NamedTuple):
    """Sizes of one series for which lookup makes the same choices."""

    series: Problem
    """Any problem of the series."""
    first: int
    last: int
    usual: Served | None
    """The choice for an ordinary call, or None if no row applies."""
    deterministic: Served | None
    """The choice for a call that needs the same bits every time."""


@dataclass(frozen=True)
class CppExport:
    """Everything that the C++ export of one device consists of."""

    device: Device
    rows: list[ExportOutcome]
    """Each table row, with the reason if it is left out of the export."""
    recipes: list[CkRecipe]
    """What to compile. Each recipe becomes one source file."""
    ranges: list[SizeRange]
    """The answers of lookup, sorted by op, series and size."""


class _KernelFacts(NamedTuple):
    """Holds the facts about a candidate that are the same for every size of a series."""

    sizes: range
    """The sizes that the kernel can run."""
    recipes: Sequence[CkRecipe] = ()
    symbols: tuple[str, ...] = ()
    is_deterministic: bool = False


class _SeriesLookup:
    """Runs dispatch's lookup over one series, and caches the sizes that each kernel can run."""

    def __init__(self, measured: Series, predicted: Series, device: Device) -> None:
        self._measured, self._predicted, self._device = measured, predicted, device
        self._rows = [*measured.rows, *predicted.rows]
        self._facts_by_candidate: dict[Candidate, _KernelFacts] = {}

    def exported_rows(self) -> Iterator[tuple[ExportOutcome, Sequence[CkRecipe]]]:
        """Yields each row with the recipes of its C++ sources.

        A row that dispatch would not use has a reason why it is left out, and no recipes.
        """
        for row in self._rows:
            facts = self._facts_of(row)
            error = row_error(row) if row["us"] else None  # a prediction has no time to check
            reason = None
            if not facts.sizes:
                reason = Dispatch().why_cannot_run(row.problem, self._device, row.candidate)
            elif error:
                reason = Reason(error.code, error.code)
            elif self._measured.refutation(row, row.problem.size):
                reason = Reason(REFUTED, "its kernel gave a wrong result")
            remark = "with CK sources" if facts.recipes else "named only: no CK kernel runs it all"
            recipes = () if reason else facts.recipes
            yield ExportOutcome(row, reason, remark), recipes

    def ranges(self) -> Iterator[SizeRange]:
        """Yields each range of sizes for which lookup chooses the same kernels."""
        example = self._rows[0].problem
        first = 1
        # Lookup runs once at each possible end, and neighbours with the same answer are joined.
        ends_by_answer = itertools.groupby(
            self._possible_range_ends(), key=lambda size: self._choices(example.resized(size))
        )
        for (usual, deterministic), range_ends in ends_by_answer:
            last = max(range_ends)
            if usual or deterministic:
                yield SizeRange(example, first, last, usual, deterministic)
            first = last + 1

    def _possible_range_ends(self) -> list[int]:
        """Returns the sizes after which lookup's answer can change, so no other need be tried."""
        kernel_ranges = {self._facts_of(row).sizes for row in self._rows}
        ends = set(_COMPARED_SIZES)
        # The answer can also change where a kernel starts or stops being valid.
        for sizes in kernel_ranges:
            ends.update((sizes.start - 1, sizes.stop - 1))
        # It can change on both sides of a row, and of a refutation (a record of a wrong result).
        for row in (*self._rows, *self._measured.refutations):
            ends.update((row.problem.size - 1, row.problem.size))
        largest_runnable = max(sizes.stop for sizes in kernel_ranges) - 1
        return sorted(end for end in ends if 1 <= end <= largest_runnable)

    def _choices(self, problem: Problem) -> tuple[Served | None, Served | None]:
        """Returns lookup's choices for an ordinary call and for a deterministic call."""
        return self._choice(problem, deterministic=False), self._choice(problem, deterministic=True)

    def _choice(self, problem: Problem, *, deterministic: bool) -> Served | None:
        """Returns the kernel that dispatch takes from the tables for a call, or None."""
        why_unusable = functools.partial(self._why_unusable, problem, deterministic)
        size = problem.lookup_shape(self._device).size
        answers = lookup.answers(self._measured, self._predicted, size, self._device, why_unusable)
        answer, _ = first_usable(answers)
        if answer and answer.row:
            return Served(answer.tier, answer.candidate, self._facts_of(answer.row).symbols)
        return None

    def _why_unusable(self, problem: Problem, deterministic: bool, row: Row) -> Reason | None:
        facts = self._facts_of(row)
        if problem.size not in facts.sizes or (deterministic and not facts.is_deterministic):
            return Reason(INVALID_KERNEL, "it cannot serve this call")
        return None

    def _facts_of(self, row: Row) -> _KernelFacts:
        candidate = row.candidate
        if candidate not in self._facts_by_candidate:
            self._facts_by_candidate[candidate] = _examine_kernel(row, self._device)
        return self._facts_by_candidate[candidate]


@gc_paused()  # pauses the garbage collector, which would slow the reading of many rows
def prepare(tables: Tables, device: Device, *, predicted: bool = False) -> CppExport:
    """Collects the kernels of dispatch's rows, and works out which kernel runs at each size.

    With `predicted`, rows that were predicted and never timed are included.

    Raises:
        TuneError: If the device is not AMD's.
    """
    if not device.is_amd:
        raise TuneError(f"CK is not built for {device.gfx}; export the tables of an AMD GPU")
    table_names = (DISPATCH, PREDICTED) if predicted else (DISPATCH,)
    examples = {}  # one problem of each series
    for name in table_names:
        for series in tables.all_series(device, name):
            problem = series.rows[0].problem
            examples[problem.op, series_of(problem)] = problem
    rows = []
    recipes: dict[str, CkRecipe] = {}
    ranges: list[SizeRange] = []
    for _, example in sorted(examples.items()):
        predictions = tables.series(example, device, PREDICTED) if predicted else Series()
        series_lookup = _SeriesLookup(tables.series(example, device), predictions, device)
        for exported, row_recipes in series_lookup.exported_rows():
            rows.append(exported)
            recipes |= {recipe.digest: recipe for recipe in row_recipes}
        ranges += series_lookup.ranges()
    return CppExport(device, rows, [recipes[digest] for digest in sorted(recipes)], ranges)


def write(export: CppExport, folder: Path) -> list[Path]:
    """Writes the sources, the lookup header and the build files, and returns their paths."""
    require_writable(folder)
    folder = folder.resolve()
    sources = {f"instances/{symbol(recipe.digest)}.cu": recipe for recipe in export.recipes}
    flags = {name: shlex.join(recipe.flags) for name, recipe in sources.items()}
    # The Makefile marks the folder as an export's. It is written first, so that an interrupted
    # export can be run again.
    texts = {"Makefile": _render("Makefile.j2", flags=flags)}
    texts |= {name: CkRecipe.source([recipe]) for name, recipe in sources.items()}
    texts["tune_lookup.hpp"] = _render("lookup.hpp.j2", **_header_arguments(export))
    texts["optCompilerConfig.json"] = (
        json.dumps({MODULE: _aiter_module(folder, sources)}, indent=4) + "\n"
    )
    # Refuse to overwrite the user's files, unless the Makefile shows that an export wrote them.
    files = [folder / name for name in texts]
    require_exported_folder(files, folder / "Makefile", "# Written by `tune export`")
    for name, text in texts.items():
        write_atomically(folder / name, text, durable=False)
    try:  # Remove the sources that only an earlier export had.
        current = {folder / name for name in sources}
        for stale in set(folder.glob("instances/tune_*.cu")) - current:
            stale.unlink()
    except OSError as error:
        raise unwritable(folder, error) from None
    return files


def _examine_kernel(row: Row, device: Device) -> _KernelFacts:
    """Finds the sizes that a row's kernel can run, and its C++ sources if it has any."""
    problem, candidate = row.problem, row.candidate

    def can_run(size: int) -> bool:
        try:
            return not Dispatch().why_cannot_run(problem.resized(size), device, candidate)
        except TuneError:  # the size is over the op's own limit
            return False

    if can_run(1):
        valid_size = 1
    elif can_run(problem.size):
        valid_size = problem.size
    else:
        return _KernelFacts(sizes=range(0))
    # A kernel's valid sizes form one range around `valid_size`, so bisection finds both ends:
    # `start` is the first size that can run, and `stop` is the first larger size that cannot.
    all_sizes = range(values.MAX_SIZE + 1)
    start = bisect.bisect_left(all_sizes, True, lo=1, hi=valid_size, key=can_run)
    stop = bisect.bisect_left(all_sizes, True, lo=valid_size, key=lambda size: not can_run(size))

    family = registry.family_of(problem, device, candidate)
    recipes = family.recipes(problem, device, candidate)
    ck_recipes = [recipe for recipe in recipes if isinstance(recipe, CkRecipe)]
    # The MXFP4 kernel leaves its bias to torch, so its C++ source alone would not do the whole op.
    needs_torch = isinstance(problem, Gemm) and problem.scheme == schemes.MXFP4 and problem.bias
    if needs_torch or len(ck_recipes) > MAX_LAUNCHES:
        ck_recipes = []
    symbols = tuple(symbol(recipe.digest) for recipe in ck_recipes)
    is_deterministic = family.is_deterministic(problem, candidate)
    return _KernelFacts(range(start, stop), ck_recipes, symbols, is_deterministic)


def _header_arguments(export: CppExport) -> dict[str, Any]:
    """Returns the variables of the template `lookup.hpp.j2`."""
    kernels: _KernelIndices = {}
    ranges_by_op = grouped(export.ranges, lambda size_range: type(size_range.series))
    ops = [_op_arguments(op, ranges, kernels) for op, ranges in ranges_by_op.items()]
    return {
        "device": export.device,
        "ops": ops,
        "kernels": kernels,
        "symbols": [symbol(recipe.digest) for recipe in export.recipes],
        "max_launches": MAX_LAUNCHES,
    }


def _op_arguments(
    problem_type: type[Problem], ranges: Sequence[SizeRange], kernels: _KernelIndices
) -> dict[str, Any]:
    """Returns the template's variables for one op: its shape struct, and its array of ranges."""
    columns = [column for column in problem_type.columns() if column.in_key]
    # A range's line has its first shape, its last size, and its two choices of kernel.
    lines = []
    for series, first, last, usual, deterministic in ranges:
        cells = series.fields() | {problem_type.axis: first}
        first_shape = _braced(_literal(cells[column.name]) for column in columns)
        choices = f"{_choice_literal(usual, kernels)}, {_choice_literal(deterministic, kernels)}"
        lines.append(f"{first_shape}, {last}, {choices}")
    return {
        "name": problem_type.op,
        "struct": f"{problem_type.__name__}Shape",
        "axis": problem_type.axis,
        "fields": [_field(column, ranges[0].series) for column in columns],
        "series": [column.name for column in columns if column.name != problem_type.axis],
        "ranges": lines,
    }


def _choice_literal(served: Served | None, kernels: _KernelIndices) -> str:
    """Returns C++ such as `{Tier::kExact, kKernels + 3}`, and adds a new kernel to `kernels`."""
    if not served:
        return "{}"
    launches = _braced(f"{name}_launch" for name in served.symbols)
    backend_name_and_split = [_literal(value) for value in served.candidate]
    kernel = ", ".join([*backend_name_and_split, launches])
    index = kernels.setdefault(kernel, len(kernels))
    return _braced([f"Tier::k{served.tier.title()}", f"kKernels + {index}"])


def _field(column: Column, example: Problem) -> dict[str, str]:
    """Describes a column as a field of a C++ struct.

    The field has no default value if the column is required, or if its default depends on other
    columns, as a MoE's `weight_dtype` does on `dtype`. Such a column declares "" or None.
    """
    cpp_type = _CPP_TYPES.get(type(getattr(example, column.name)), "int64_t")
    has_default = not column.required and column.default not in ("", None)
    default = _literal(column.default) if has_default else ""
    return {"type": cpp_type, "name": column.name, "default": default}


def _braced(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def _literal(value: object) -> str:
    """Returns a value as a C++ literal, such as `true`, `128` or `"fp8"`. None becomes `0`."""
    if value is None:
        return "0"
    if not isinstance(value, str):
        return str(value).lower()
    # Every byte but a letter, a digit, `_` or `+` becomes an octal escape: `"` becomes `\042`.
    escaped = re.sub(rb"[^\w+]", lambda match: b"\\%03o" % ord(match[0]), value.encode())
    return f'"{escaped.decode()}"'


def _aiter_module(folder: Path, sources: dict[str, CkRecipe]) -> dict[str, object]:
    """Describes the sources as a module for AITER's build, in `optCompilerConfig.json`.

    AITER evaluates every string in that file as Python, so paths and flags are quoted by `repr`.
    """
    all_flags = " ".join(flag for recipe in sources.values() for flag in recipe.flags)
    # Each flag is kept once. `-mllvm` and the option after it count as one flag.
    flags = dict.fromkeys(re.findall(r"(?:-mllvm )?\S+", all_flags))
    return {
        "srcs": [repr(str(folder / name)) for name in sources],
        "extra_include": [repr(str(folder))],
        "flags_extra_cc": [],
        "flags_extra_hip": [repr(flag) for flag in flags if not flag.startswith(_SET_BY_AITER)],
        "extra_ldflags": "None",
        "verbose": "False",
        "is_python_module": "False",
        "torch_exclude": "True",
        "blob_gen_cmd": "''",
    }


def _render(template: str, **arguments: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(INSTANCES / "export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(arguments)
