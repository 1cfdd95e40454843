"""Exports a device's winners as C++: sources, dispatch's choice for each size, and build files."""

import bisect
import functools
import itertools
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from tuner import values
from tuner.backends.ck.recipe import CkRecipe, symbol
from tuner.consumers.base import INVALID_KERNEL
from tuner.consumers.dispatch import Dispatch
from tuner.consumers.export import Exported
from tuner.devices import Device
from tuner.errors import Reason, TuneError
from tuner.files import require_own, require_writable, unwritable, write_atomically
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
from tuner.tables.reading import bulk
from tuner.tables.row import Row, series_of
from tuner.tables.series import Series
from tuner.tables.store import Tables
from tuner.tables.trust import row_error

MODULE = "module_tune_kernels"
MAX_LAUNCHES = 4  # MoE has two stages, a sort and a quantiser
# These flags are left out of AITER's module, because its build sets them itself.
_SET_BY_AITER = ("-x", "hip", "-std=", "-O3", "--offload-arch")
# Lookup compares borrowed kernels at these sizes, so its answer can change after each of them.
_STEPS = {compared_size(n << shift) for shift in range(28) for n in range(1, 9)}


class Served(NamedTuple):
    """A kernel that lookup chooses, with the C++ symbols of its launches."""

    tier: Tier
    candidate: Candidate
    symbols: tuple[str, ...]


class SizeRange(NamedTuple):
    """Sizes of one series for which lookup makes the same choices."""

    series: Problem
    first: int
    last: int
    usual: Served | None
    deterministic: Served | None


@dataclass(frozen=True)
class CppExport:
    """Everything that the C++ export of one device consists of."""

    device: Device
    rows: list[Exported]
    recipes: list[CkRecipe]
    ranges: list[SizeRange]
    """The answers of lookup, sorted by op, series and size."""


class _KernelFacts(NamedTuple):
    """Holds the facts about a candidate that are the same for every size of a series."""

    sizes: range
    """The sizes that it can run."""
    recipes: Sequence[CkRecipe] = ()
    symbols: tuple[str, ...] = ()
    is_deterministic: bool = False


class _SeriesLookup:
    """Runs dispatch's lookup over one series, and caches the sizes that each kernel can run."""

    def __init__(self, measured: Series, predicted: Series, device: Device) -> None:
        self._measured, self._predicted, self._device = measured, predicted, device
        self._rows = [*measured.rows, *predicted.rows]
        self._kernels: dict[Candidate, _KernelFacts] = {}

    def entries(self) -> Iterator[tuple[Exported, Sequence[CkRecipe]]]:
        """Yields what becomes of each row, with the recipes of its C++ sources."""
        for row in self._rows:
            facts = self._kernel(row)
            reason = None
            if not facts.sizes:
                reason = Dispatch().why_cannot_run(row.problem, self._device, row.candidate)
            elif row["us"] and (error := row_error(row)):
                reason = Reason(error.code, error.code)
            elif self._measured.refutation(row, row.problem.size):
                reason = Reason(REFUTED, "its kernel gave a wrong result")
            remark = "with CK sources" if facts.recipes else "named only: no CK kernel runs it all"
            yield Exported(row, reason, remark), () if reason else facts.recipes

    def ranges(self) -> Iterator[SizeRange]:
        """Yields the ranges of sizes that the same kernels serve.

        Lookup is asked only at the sizes where its answer can change.
        """
        rows = self._rows
        series, limits = rows[0].problem, {self._kernel(row).sizes for row in rows}
        top = max(sizes.stop for sizes in limits)
        ends = {end - 1 for sizes in limits for end in (sizes.start, sizes.stop)} | _STEPS
        ends.update(
            row.problem.size - less
            for row in (*rows, *self._measured.refutations)
            for less in (0, 1)
        )
        first = 1
        lasts = sorted(end for end in ends if 0 < end < top)
        for served, same in itertools.groupby(lasts, lambda n: self._served(series.resized(n))):
            *_, last = same
            if any(served):
                yield SizeRange(series, first, last, *served)
            first = last + 1

    def _served(self, problem: Problem) -> tuple[Served | None, Served | None]:
        served: list[Served | None] = []
        for deterministic in (False, True):
            why_unusable = functools.partial(self._why_unusable, problem, deterministic)
            size = problem.as_tuned(self._device).size
            found, _ = first_usable(
                lookup.answers(self._measured, self._predicted, size, self._device, why_unusable)
            )
            if found and found.row:
                served.append(Served(found.tier, found.candidate, self._kernel(found.row).symbols))
            else:
                served.append(None)
        return served[0], served[1]

    def _why_unusable(self, problem: Problem, deterministic: bool, row: Row) -> Reason | None:
        facts = self._kernel(row)
        if problem.size not in facts.sizes or (deterministic and not facts.is_deterministic):
            return Reason(INVALID_KERNEL, "it cannot serve this call")
        return None

    def _kernel(self, row: Row) -> _KernelFacts:
        if (candidate := row.candidate) not in self._kernels:
            self._kernels[candidate] = _examine_kernel(row, self._device)
        return self._kernels[candidate]


@bulk()
def prepare(tables: Tables, device: Device, *, predicted: bool = False) -> CppExport:
    """Chooses dispatch's rows, and works out which of them serves each size.

    Raises:
        TuneError: If the device is not AMD's.
    """
    if not device.is_amd:
        raise TuneError(f"CK is not built for {device.gfx}; export the tables of an AMD GPU")
    names = (DISPATCH, PREDICTED) if predicted else (DISPATCH,)
    every = (series for name in names for series in tables.all_series(device, name))
    examples = {_series_key(series.rows[0].problem): series.rows[0].problem for series in every}
    rows = []
    recipes: dict[str, CkRecipe] = {}
    ranges: list[SizeRange] = []
    for _, example in sorted(examples.items()):
        guesses = tables.series(example, device, PREDICTED) if predicted else Series()
        in_series = _SeriesLookup(tables.series(example, device), guesses, device)
        for exported, own_recipes in in_series.entries():
            rows.append(exported)
            recipes |= {recipe.digest: recipe for recipe in own_recipes}
        ranges += in_series.ranges()
    return CppExport(device, rows, [recipes[digest] for digest in sorted(recipes)], ranges)


def write(export: CppExport, folder: Path) -> list[Path]:
    """Writes the sources, the lookup header and the build files, and returns their paths."""
    require_writable(folder)
    folder = folder.resolve()
    sources = {f"instances/{symbol(recipe.digest)}.cu": recipe for recipe in export.recipes}
    flags = {name: shlex.join(recipe.flags) for name, recipe in sources.items()}
    # The Makefile comes first, since it marks the folder as an export's.
    texts = {"Makefile": _render("Makefile.j2", flags=flags)}
    texts |= {name: CkRecipe.source([recipe]) for name, recipe in sources.items()}
    texts["tune_lookup.hpp"] = _render("lookup.hpp.j2", **_header_arguments(export))
    texts["optCompilerConfig.json"] = (
        json.dumps({MODULE: _module(folder, sources)}, indent=4) + "\n"
    )
    require_own(
        (folder / name for name in texts), folder / "Makefile", "# Written by `tune export`"
    )
    for name, text in texts.items():
        write_atomically(folder / name, text, durable=False)
    try:
        for stale in set(folder.glob("instances/tune_*.cu")) - {folder / name for name in sources}:
            stale.unlink()
    except OSError as error:
        raise unwritable(folder, error) from None
    return [folder / name for name in texts]


def _series_key(problem: Problem) -> tuple[str, tuple[Any, ...]]:
    return problem.op, series_of(problem)


def _examine_kernel(row: Row, device: Device) -> _KernelFacts:
    problem, candidate = row.problem, row.candidate

    def runs(size: int) -> bool:
        try:
            return not Dispatch().why_cannot_run(problem.resized(size), device, candidate)
        except TuneError:  # over the op's own limit
            return False

    if (known := next(filter(runs, (1, problem.size)), None)) is None:
        return _KernelFacts(range(0))
    # A kernel's valid sizes form one range around `known`, so bisection finds both ends.
    every = range(values.MAX_SIZE + 1)
    start = bisect.bisect_left(every, True, 1, known, key=runs)
    stop = bisect.bisect_left(every, True, known, key=lambda size: not runs(size))
    family = registry.family_of(problem, device, candidate)
    recipes = family.recipes(problem, device, candidate)
    own = [recipe for recipe in recipes if isinstance(recipe, CkRecipe)]
    # The MXFP4 kernel leaves its bias to torch.
    is_whole = not (isinstance(problem, Gemm) and problem.scheme == schemes.MXFP4 and problem.bias)
    own = own if is_whole and len(own) <= MAX_LAUNCHES else []
    symbols = tuple(symbol(recipe.digest) for recipe in own)
    is_deterministic = family.is_deterministic(problem, candidate)
    return _KernelFacts(range(start, stop), own, symbols, is_deterministic)


def _header_arguments(export: CppExport) -> dict[str, Any]:
    kernels: dict[str, int] = {}

    def choice(served: Served | None) -> str:
        if not served:
            return ""
        launches = ", ".join(f"{name}_launch" for name in served.symbols)
        kernel = ", ".join([*map(_literal, served.candidate), f"{{{launches}}}"])
        place = kernels.setdefault(kernel, len(kernels))
        return f"Tier::k{served.tier.title()}, kKernels + {place}"

    ops = []
    for kind, ranges in grouped(export.ranges, lambda sizes: type(sizes.series)).items():
        columns, lines = [column for column in kind.columns() if column.in_key], []
        for series, first, last, usual, deterministic in ranges:
            cells = series.fields() | {kind.axis: first}
            shape = ", ".join(_literal(cells[column.name]) for column in columns)
            lines.append(f"{{{shape}}}, {last}, {{{choice(usual)}}}, {{{choice(deterministic)}}}")
        ops.append(
            {
                "name": kind.op,
                "struct": f"{kind.__name__}Shape",
                "axis": kind.axis,
                "fields": [_field(column, ranges[0].series) for column in columns],
                "series": [column.name for column in columns if column.name != kind.axis],
                "ranges": lines,
            }
        )
    return {
        "device": export.device,
        "ops": ops,
        "kernels": kernels,
        "symbols": [symbol(recipe.digest) for recipe in export.recipes],
        "max_launches": MAX_LAUNCHES,
    }


def _field(column: Column, example: Problem) -> dict[str, str]:
    """Describes a column as a C++ field. It has no default if that depends on other columns."""
    value = getattr(example, column.name)
    kind = {bool: "bool", float: "double", str: "std::string_view"}.get(type(value), "int64_t")
    has_default = not column.required and column.default not in ("", None)
    default = _literal(column.default) if has_default else ""
    return {"type": kind, "name": column.name, "default": default}


def _literal(value: object) -> str:
    if not isinstance(value, str):
        return "0" if value is None else str(value).lower()
    plain = re.sub(rb"[^\w+]", lambda match: b"\\%03o" % match[0][0], value.encode())
    return f'"{plain.decode()}"'


def _module(folder: Path, sources: dict[str, CkRecipe]) -> dict[str, object]:
    """Describes the sources as a module for AITER, which evaluates every string as Python."""
    line = " ".join(flag for recipe in sources.values() for flag in recipe.flags)
    flags = dict.fromkeys(re.findall(r"(?:-mllvm )?\S+", line))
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
