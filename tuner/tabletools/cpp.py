"""One device's winners as C++: their sources, a lookup with dispatch's tiers, and build files."""

import bisect
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from tuner import values
from tuner.backends.ck.recipe import CkRecipe, symbol
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.files import require_own, require_writable, unwritable, write_atomically
from tuner.kernels import registry
from tuner.ops.gemm import Gemm
from tuner.ops.problem import Column, Problem
from tuner.paths import INSTANCES
from tuner.tables import policy
from tuner.tables.reading import bulk
from tuner.tables.row import TAG, Row
from tuner.tables.store import Kind
from tuner.tabletools.offers import Offers

MODULE = "module_tune_kernels"
MAX_LAUNCHES = 4  # MoE has two stages, a sort and a quantiser
# AITER's build sets the language, the standard and the GPU itself.
_SET_BY_AITER = ("-x", "hip", "-std=", "-O3", "--offload-arch")


@dataclass(frozen=True)
class Entry:
    row: Row
    is_predicted: bool
    largest_size: int = 0
    """The most that the kernel can run along the axis."""
    fills_device: bool = False
    is_deterministic: bool = False
    recipes: Sequence[CkRecipe] = ()
    """Empty for a kernel that is not C++, such as Triton's or the vendor's."""
    objection: str = ""
    """Why it serves nothing. It stays, since the rows below it are still not the largest."""


@dataclass(frozen=True)
class CppExport:
    device: Device
    entries: list[Entry]

    @property
    def recipes(self) -> list[CkRecipe]:
        found = {recipe.digest: recipe for entry in self.entries for recipe in entry.recipes}
        return [found[digest] for digest in sorted(found)]


@bulk()
def prepare(offers: Offers) -> CppExport:
    device = offers.only_device()
    if not device.is_amd:
        raise TuneError(f"CK is not built for {device.gfx}; export the tables of an AMD GPU")
    entries = []
    limits: dict[object, int] = {}
    for kind in (Kind.MEASURED, Kind.PREDICTED):
        rows = policy.best_rows(row for row in offers.rows[kind] if not row[TAG])
        for identity, row in sorted(rows.items()):
            if (key := (identity[:4], row.candidate)) not in limits:
                limits[key] = _largest_size(row, device)
            entries.append(_entry(row, device, kind is Kind.PREDICTED, limits[key]))
    return CppExport(device, entries)


def write(export: CppExport, folder: Path) -> list[Path]:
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


def _largest_size(row: Row, device: Device) -> int:
    def is_refused(size: int) -> bool:
        return bool(registry.objection(row.problem.resized(size), device, row.candidate))

    if is_refused(1):
        return 0
    return bisect.bisect_left(range(values.MAX_SIZE + 1), True, lo=1, key=is_refused) - 1


def _entry(row: Row, device: Device, is_predicted: bool, largest_size: int) -> Entry:
    problem, candidate = row.problem, row.candidate
    if not largest_size:
        return Entry(
            row, is_predicted, objection=str(registry.objection(problem, device, candidate))
        )
    if not is_predicted and (found := policy.flaw(row)):
        return Entry(row, is_predicted, objection=found.kind)
    family = registry.family_of(problem, device, candidate)
    recipes = family.recipes(problem, device, candidate)
    own = [recipe for recipe in recipes if isinstance(recipe, CkRecipe)]
    # The MXFP4 kernel leaves its bias to torch.
    is_whole = not (isinstance(problem, Gemm) and problem.dtype == "fp4" and problem.bias)
    return Entry(
        row=row,
        is_predicted=is_predicted,
        largest_size=largest_size,
        fills_device=family.fills_device(problem, device, candidate),
        is_deterministic=family.is_deterministic(problem, candidate),
        recipes=own if is_whole and len(own) <= MAX_LAUNCHES else [],
    )


def _header_arguments(export: CppExport) -> dict[str, Any]:
    by_kind: dict[type[Problem], list[Entry]] = defaultdict(list)
    for entry in export.entries:
        by_kind[type(entry.row.problem)].append(entry)
    ops = []
    for kind, entries in by_kind.items():
        example = entries[0].row.problem
        columns = [column for column in kind.columns() if column.in_key]
        ops.append(
            {
                "name": kind.op,
                "struct": f"{kind.__name__}Shape",
                "axis": kind.axis,
                "fields": [_field(column, example) for column in columns],
                "series": [column.name for column in columns if column.name != kind.axis],
                "rounds_up": example.has_buckets(export.device),
                "rows": [_row(entry, columns) for entry in _in_lookup_order(entries)],
            }
        )
    symbols = [symbol(recipe.digest) for recipe in export.recipes]
    return {"device": export.device, "ops": ops, "symbols": symbols, "max_launches": MAX_LAUNCHES}


def _in_lookup_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda e: (e.row.identity[3], e.is_predicted, e.row.problem.size))


def _field(column: Column, example: Problem) -> dict[str, str]:
    """A default that depends on other columns is left for the caller to give."""
    value = getattr(example, column.name)
    kind = {bool: "bool", int: "int64_t", float: "double"}.get(type(value), "std::string_view")
    has_default = not column.required and column.default not in ("", None)
    default = _literal(column.default) if has_default else ""
    return {"type": kind, "name": column.name, "default": default}


def _row(entry: Entry, columns: list[Column]) -> dict[str, str]:
    row = entry.row
    launches = ", ".join(f"{symbol(recipe.digest)}_launch" for recipe in entry.recipes)
    facts = (entry.largest_size, entry.is_predicted, entry.fills_device, entry.is_deterministic)
    return {
        "shape": ", ".join(_literal(getattr(row.problem, column.name)) for column in columns),
        "kernel": ", ".join([*map(_literal, row.candidate), f"{{{launches}}}"]),
        "facts": ", ".join(map(_literal, facts)),
    }


def _literal(value: object) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    plain = re.sub(rb"[^\w+]", lambda match: b"\\%03o" % match[0][0], value.encode())
    return f'"{plain.decode()}"'


def _module(folder: Path, sources: dict[str, CkRecipe]) -> dict[str, object]:
    """AITER evaluates every string of this file as Python."""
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
