"""Writes complete tables for an AITER, a patch for its lists, and the steps that apply them."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner import csvfile
from tuner.aiter import formats
from tuner.aiter.export.plan import Decision, Outcome, Plan, plan
from tuner.aiter.export.shipped import read_lines
from tuner.aiter.formats import Format
from tuner.aiter.install import Install
from tuner.aiter.kernel_lists import MARK
from tuner.aiter.rows import format_of_kernel
from tuner.errors import TuneError
from tuner.files import require_own, require_writable, unwritable, write_atomically
from tuner.tables.reading import bulk
from tuner.tables.row import Row

PATCH, APPLY, UNDO = "kernels.patch", "apply.sh", "undo.sh"
_SCRIPT_HEAD = "# Run with `source`, in the shell that starts the server."
_OTHER_JIT_FOLDERS = '~/.aiter/jit ${AITER_JIT_DIR:+"$AITER_JIT_DIR"}'


@dataclass(frozen=True)
class Export:
    install: Install
    folder: Path
    plans: list[Plan]
    without_table: list[Decision]
    """Rows of ops, types and GPUs that AITER has no table for."""

    @property
    def decisions(self) -> list[Decision]:
        return [decision for plan in self.plans for decision in plan.decisions] + self.without_table

    @property
    def changing(self) -> list[Plan]:
        """An earlier export's table is brought up to date even if no row of ours is left in it."""
        return [
            plan
            for plan in self.plans
            if any(decision.is_exported for decision in plan.decisions)
            or self.path_of(plan).exists()
        ]

    @property
    def patch(self) -> str:
        files = (plan.kernels.file for plan in self.plans)
        return "".join(file.patch(self.install.root) for file in files if file)

    @property
    def variables(self) -> dict[str, str]:
        return {plan.layout.format.variable: str(self.path_of(plan)) for plan in self.changing}

    def path_of(self, plan: Plan) -> Path:
        return self.folder / plan.layout.format.file_name

    def steps(self) -> list[str]:
        """Shell commands, which may be run again."""
        lines = []
        if self.patch:
            patch = f"patch -p1 -d {_quoted(self.install.root)} -i {_quoted(self.folder / PATCH)}"
            lines += [f"{patch} -R -f -s --dry-run >/dev/null ||", f"  {patch} -N || return"]
        lines += [f"export {name}={_quoted(path)}" for name, path in self.variables.items()]
        if paths := self._prebuilt():
            lines += ["# AITER rebuilds nothing while it has this library of every module."]
            lines += [_move(*paths)]
        return lines + self._removals()

    def way_back(self) -> list[str]:
        files = [plan.kernels.file for plan in self.changing if plan.kernels.file]
        marked = [f.path for f in files if MARK in f.text or f.patch(self.install.root)]
        lines = [f"sed -i '/{MARK}$/d' {_quoted(path)}" for path in marked]
        if paths := self._prebuilt():
            lines += [_move(*reversed(paths))]
        return [*lines, f"unset {' '.join(self.variables)}", *self._removals()]

    def _prebuilt(self) -> list[Path]:
        """Where a build with PREBUILD_KERNELS put its library, and where that waits meanwhile."""
        paths = [self.install.package / "jit" / name for name in ("aiter_.so", "aiter_.so.stock")]
        return paths if self._removals() and any(map(Path.exists, paths)) else []

    def _removals(self) -> list[str]:
        """AITER builds a missing module at its first call; AITER_REBUILD=1 skips MoE's."""
        built = (plan.layout.format for plan in self.changing if plan.layout.format.ck_prefix)
        if not (modules := [f.module + "*" * (f is formats.MOE) for f in built]):
            return []
        folders = f"{_quoted(self.install.package / 'jit')} {_OTHER_JIT_FOLDERS}"
        removals = [f'  rm -rf "$jit"/{module}.so "$jit"/build/{module}' for module in modules]
        return [f"for jit in {folders}; do", *removals, "done"]


@bulk()
def prepare(offers: Iterable[list[Row]], install: Install, folder: Path) -> Export:
    """Reads and decides, and writes nothing."""
    folder = folder.resolve()
    own = (install.package, install.csrc, install.root / "aiter_meta")
    if any(folder.is_relative_to(path.resolve()) for path in own):
        raise TuneError(f"{folder} is inside AITER; give -o a folder of your own")
    if odd := re.search(r"[^\w@+=,./-]", str(folder)):
        raise TuneError(
            f"AITER hands a table's path to the shell unquoted, and {folder} holds {odd[0]!r}; "
            "give -o another folder"
        )
    by_format: dict[Format | None, list[list[Row]]] = defaultdict(list)
    for rows in offers:
        by_format[_format(rows[0])].append(rows)
    plans = [
        plan(install, format, by_format[format], folder / format.file_name)
        for format in formats.FORMATS
        if format in by_format
    ]
    note = "AITER has no table for this op, type or GPU"
    return Export(
        install, folder, plans, [Decision(r[0], Outcome.HELD, note) for r in by_format[None]]
    )


def write(export: Export) -> list[Path]:
    require_writable(export.folder)
    for changing in export.changing:
        _require_nothing_lost(changing, export.path_of(changing))
    texts = {}
    if export.changing:
        # The way back comes first, since it marks the folder as an export's.
        texts[export.folder / UNDO] = "\n".join([_SCRIPT_HEAD, *export.way_back(), ""])
        texts |= {export.path_of(plan): render(plan) for plan in export.changing}
        if export.patch:
            texts[export.folder / PATCH] = export.patch
        texts[export.folder / APPLY] = "\n".join([_SCRIPT_HEAD, *export.steps(), ""])
    require_own(texts, export.folder / UNDO, _SCRIPT_HEAD)
    for path, text in texts.items():
        write_atomically(path, text)
    if export.changing and not export.patch:
        try:
            (export.folder / PATCH).unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(export.folder, error) from None
    return list(texts)


def render(plan: Plan) -> str:
    records = [plan.kernels.with_safe_id(line.record) for line in plan.lines.values()]
    return csvfile.render(plan.layout.columns, records)


def _require_nothing_lost(plan: Plan, table: Path) -> None:
    """`apply.sh` sets the family's variable, and AITER then loads no other file."""
    variable = plan.layout.format.variable
    named = map(Path, os.environ.get(variable, "").split(os.pathsep))
    in_use = [path for path in named if path.is_file() and path.resolve() != table]
    for slot, line in read_lines(in_use, plan.layout).items():
        if slot not in plan.lines:
            raise TuneError(
                f"{variable} has AITER use {line.place}, and the export has no row for that "
                f"shape; add the file to your results with `tune merge`, or unset {variable}"
            )


def _format(row: Row) -> Format | None:
    if not row.gfx.startswith("gfx"):
        return None
    named = format_of_kernel(row["kernelName"]) if row.is_imported else None
    is_lone_batch = named in (formats.BATCHED, formats.BF16_BATCHED)
    return named if is_lone_batch else formats.format_of(row.problem)


def _move(source: Path, target: Path) -> str:
    return f"[ ! -e {_quoted(source)} ] || mv {_quoted(source)} {_quoted(target)} || return"


def _quoted(path: Path | str) -> str:
    return shlex.quote(str(path))
