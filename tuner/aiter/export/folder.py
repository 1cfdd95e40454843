"""Writes an export: the rows, a manifest of what they need, and the scripts that apply them."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner import csvfile, dtypes
from tuner.aiter import deploy, formats
from tuner.aiter.deploy import modules, tables
from tuner.aiter.deploy.folders import MANIFEST, ROWS, digest, in_aiter
from tuner.aiter.export.plan import NONE, Decision, Outcome, Permissions, Plan, table_of
from tuner.aiter.formats import Format
from tuner.aiter.install import Install
from tuner.errors import TuneError
from tuner.files import require_own, require_writable, unwritable, write_atomically
from tuner.ops.moe import Moe
from tuner.tables.reading import bulk
from tuner.tables.row import Row

APPLY, UNDO, BUILD = "apply.sh", "undo.sh", "build.sh"
_HEAD = "# Source this in the shell that starts the server. It only sets variables."
_FOLDER = '"$(dirname "${BASH_SOURCE[0]:-$0}")"'
_RUN = f'"${{PYTHON:-python3}}" -B -c {shlex.quote(deploy.START)} {_FOLDER}'
_SOURCED = f"""{_HEAD}
if [ "${{BASH_SOURCE[0]:-}}" = "$0" ]; then
    echo "error: a script of its own cannot set your variables; use: source $0" >&2
    exit 2
fi
tune_settings=$({_RUN} ACTION) || return
eval "$tune_settings"
unset tune_settings
"""
_SCRIPTS = {
    UNDO: _SOURCED.replace("ACTION", "undo"),  # first, since it marks the folder as an export's
    APPLY: _SOURCED.replace("ACTION", "apply"),
    BUILD: f"# Run with `bash`, to spare the server's first call a compile.\nexec {_RUN} build\n",
}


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

    def instructions(self) -> str:
        apply, undo, build = (shlex.quote(str(self.folder / name)) for name in (APPLY, UNDO, BUILD))
        rows = sum(len(plan.records) for plan in self.plans)
        return (
            f"Wrote {rows:,} row{'s' * (rows != 1)} to {self.folder}.\n"
            f"To compile now what they change:     bash {build}\n"
            f"In the shell that starts the server: source {apply}\n"
            f"The way back:                        source {undo}"
        )

    def texts(self) -> dict[Path, str]:
        """Each file's content. The manifest comes last, since it names the others."""
        plans = [plan for plan in self.plans if plan.records]
        texts = {self.folder / name: text for name, text in _SCRIPTS.items()}
        for source in sorted(Path(deploy.__file__).parent.glob("*.py")):
            texts[self.folder / "deploy" / source.name] = source.read_text()
        for plan in plans:
            columns = list(dict.fromkeys([*plan.columns, "libtype", tables.HIPBLASLT]))
            texts[rows_path(self.folder, plan.format)] = csvfile.render(columns, plan.records)
        return texts | {self.folder / MANIFEST: json.dumps(self._manifest(plans), indent=1) + "\n"}

    def _manifest(self, plans: list[Plan]) -> dict[str, Any]:
        root = self.install.root
        rows = [d.row for plan in plans for d in plan.decisions if d.is_exported]
        sources = sorted({source for plan in plans for source in plan.fitting.sources})
        files = ((plan.format, plan.fitting.file) for plan in plans)
        return {
            "aiter": str(root),
            "devices": sorted({row.device_key for row in rows}),
            "needs": {file: digest(in_aiter(root, file).read_bytes()) for file in sources},
            "changed_lists": {
                format.modules.get("ck", modules.MOE): (file.name, text)
                for format, file in files
                if file and (text := file.with_additions()) != file.text
            },
            "moe_types": sorted(
                {
                    _moe_types(row.problem, row.gfx)
                    for row in rows
                    if isinstance(row.problem, Moe) and formats.MOE.ck_prefix in row["kernelName"]
                }
            ),
            "tables": [_described(plan)._asdict() for plan in plans],
        }


@bulk()
def prepare(
    offers: Iterable[Sequence[Row]],
    install: Install,
    folder: Path,
    permissions: Permissions = NONE,
) -> Export:
    """Reads and decides, and writes nothing. Each offer has the rows of one shape."""
    folder = folder.resolve()
    own = (install.package, install.csrc, install.root / "aiter_meta")
    if any(folder.is_relative_to(path.resolve()) for path in own):
        raise TuneError(f"{folder} is inside AITER; give -o a folder of your own")
    by_format: dict[Format | None, list[Sequence[Row]]] = defaultdict(list)
    known: dict[object, Format | None] = {}
    for rows in offers:
        if (series := rows[0].identity[:4]) not in known or rows[0].is_imported:
            known[series] = table_of(rows[0])
        by_format[known[series]].append(rows)
    plans = [
        open_plan(install, format, folder, permissions)
        for format in formats.FORMATS
        if format in by_format
    ]
    for plan in plans:
        plan.add(by_format[plan.format])
    cause = "AITER has no table for this op, type or GPU"
    return Export(
        install, folder, plans, [Decision(r[0], Outcome.HELD, cause) for r in by_format[None]]
    )


def open_plan(
    install: Install,
    format: Format,
    folder: Path | None = None,
    permissions: Permissions = NONE,
) -> Plan:
    """Over the rows that AITER loads in this environment, but for those of an applied export."""
    own = tables.own_files(format.variable, deploy.without_export(os.environ))
    return Plan(install, format, own, folder and rows_path(folder, format), permissions)


def write(export: Export) -> list[Path]:
    """An earlier export is brought up to date even if no row is left in it."""
    if not any(plan.records for plan in export.plans) and not (export.folder / MANIFEST).exists():
        return []
    require_writable(export.folder)
    texts = export.texts()
    require_own(texts, export.folder / UNDO, _HEAD)
    for path, text in texts.items():
        write_atomically(path, text)
    try:
        for path in {rows_path(export.folder, format) for format in formats.FORMATS} - texts.keys():
            path.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(export.folder, error) from None
    return list(texts)


def rows_path(folder: Path, format: Format) -> Path:
    return folder / ROWS / format.file_name


def _described(plan: Plan) -> tables.Table:
    format, install, file = plan.format, plan.install, plan.fitting.file
    changed = {",".join(tables.key_of(record, plan.series)) for record in plan.records}
    seen = tables.series_digests(plan.present.values(), plan.key, plan.series)
    is_fussy = file and format.modules and not install.can.keys_by_gfx
    return tables.Table(
        stem=format.stem,
        variable=format.variable,
        columns=plan.columns,
        key=plan.key,
        series=plan.series,
        seen={series: found for series, found in seen.items() if series in changed},
        modules={
            lib: name
            for lib, name in format.modules.items()
            if f'"{name}"' in install.source("jit/optCompilerConfig.json")
        },
        picks_by_name=install.picks_by_name(format),
        # An early generator looks up an assembly row's id too, and fails on one just past the list.
        fatal_id=str(len(file.gemm_list.kernels)) if file and is_fussy else "",
    )


def _moe_types(problem: Moe, gfx: str) -> tuple[object, ...]:
    """What names the module that has a layer's CK kernels."""
    cells = formats.MOE.cells(problem, gfx)
    types = tuple(
        dtypes.torch_name(t, gfx) for t in (problem.dtype, problem.weight_dtype, problem.out_dtype)
    )
    members = (cells[name].partition(".")[2] for name in ("act_type", "q_type"))
    return types, *members, 1 if problem.weight_first else 2
