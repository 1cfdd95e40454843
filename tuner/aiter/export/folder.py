"""Makes AITER's part of an export folder, for `tune export`.

`prepare` sorts our rows by the AITER table that they belong in, and a `Plan` for each table decides
which rows to export. `Export.part` then renders one CSV file for each table, and a manifest of what
the rows depend on: AITER's sources, its own rows, and the modules (compiled `.so` files) that must
contain our kernels. On the server, `build.sh` and `apply.sh` compare the manifest with the
installed AITER.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter import deploy, formats, probe
from tuner.aiter.deploy import tables
from tuner.aiter.deploy.additions import ROWS, Addition, SeriesNeeds
from tuner.aiter.deploy.modules import ModuleSpec
from tuner.aiter.deploy.tables import Record
from tuner.aiter.export.plan import (
    NO_PERMISSIONS,
    Decision,
    Permissions,
    Plan,
    RowOutcome,
    table_of,
)
from tuner.aiter.formats import Format
from tuner.aiter.install import Install
from tuner.consumers.export import Offers
from tuner.errors import TuneError
from tuner.export.folder import Part
from tuner.grouping import grouped
from tuner.ops.moe import Moe
from tuner.tables.reading import gc_paused
from tuner.tables.row import Row

PART = "aiter"
# Rows that agree in these columns need the same compiled kernels.
_KERNEL_NAME_COLUMNS = ("libtype", "act_type", "kernelName", "kernelName1", "kernelName2")


@dataclass(frozen=True)
class Export:
    """Says, for each of our rows, whether it is exported to one AITER install or held back."""

    install: Install
    folder: Path
    plans: list[Plan]
    """A plan for each of AITER's tables. Its `records` are the exported rows in AITER's columns."""
    unplanned: list[Decision]
    """The rows that were held back before any `Plan`, as when AITER has no table for their op."""

    @property
    def decisions(self) -> list[Decision]:
        planned = [decision for plan in self.plans for decision in plan.decisions]
        return planned + self.unplanned

    @property
    def exported_rows(self) -> list[Row]:
        return [decision.row for decision in self.decisions if decision.is_exported]

    def part(self) -> Part:
        """Returns the files and settings that AITER's rows add to an export folder."""
        plans = [plan for plan in self.plans if plan.records]
        if not plans:
            return Part(PART)
        files = {
            f"{ROWS}/{plan.format.file_name}": tables.render(plan.records, plan.columns)
            for plan in plans
        }
        manifest = {
            "aiter": str(self.install.root),
            "gpus": sorted({row.device_key for row in self.exported_rows}),
            "tables": [dataclasses.asdict(_manifest_entry(plan)) for plan in plans],
        }
        return Part(PART, files, hook=deploy, settings=manifest)


@gc_paused()
def prepare(
    offers: Offers,
    install: Install,
    folder: Path,
    permissions: Permissions = NO_PERMISSIONS,
) -> Export:
    """Decides which rows go into each of AITER's tables. It writes nothing.

    Args:
        offers: The rows that could be exported, and the kernels that are known to be wrong.
        permissions: Which rows may be exported although they were not timed against AITER.
    """
    folder = folder.resolve()
    aiter_folders = (install.package, install.csrc, install.root / "aiter_meta")
    if any(folder.is_relative_to(path.resolve()) for path in aiter_folders):
        raise TuneError(f"{folder} is inside AITER; give -o a folder of your own")
    by_format = _group_by_table(offers.shapes)
    plans = [
        Plan(install, format, permissions) for format in formats.FORMATS if format in by_format
    ]
    for plan in plans:
        plan.add(by_format[plan.format], offers.refutations)
    cause = "AITER has no table for this op, type or GPU"
    without_table = by_format.get(None, [])
    held_back = [Decision(rows[0], RowOutcome.HELD, cause) for rows in without_table]
    return Export(install, folder, plans, unplanned=held_back)


def _group_by_table(shapes: Sequence[Sequence[Row]]) -> dict[Format | None, list[Sequence[Row]]]:
    """Groups the shapes' rows by the `Format` of their AITER table, or None if there is none."""
    by_format: dict[Format | None, list[Sequence[Row]]] = defaultdict(list)
    # Finding a shape's table is slow, so it is done once for all sizes of a layer. The table of a
    # row that was imported from AITER also depends on the name of the row's kernel.
    format_by_layer: dict[object, Format | None] = {}
    for rows in shapes:
        identity = rows[0].identity
        imported_kernel = rows[0]["kernelName"] if rows[0].is_imported else None
        layer = identity.gfx, identity.cu_num, identity.op, identity.series, imported_kernel
        if layer not in format_by_layer:
            format_by_layer[layer] = table_of(rows[0])
        by_format[format_by_layer[layer]].append(rows)
    return by_format


def _manifest_entry(plan: Plan) -> Addition:
    """Returns what the exported rows of one table need from the AITER on the server.

    The needs are listed for each series (one layer's rows at all sizes), so that `apply.sh` can
    leave out one layer and still apply the others.
    """
    format, install = plan.format, plan.install
    key_columns, series_columns = plan.key_columns, plan.series_columns
    # Our rows were timed against the rows that AITER has here. With a hash of those rows for each
    # series, `apply.sh` checks that the server's AITER has the same rows.
    aiters_rows = plan.aiter_records.values()
    baseline_hashes = tables.series_hashes(aiters_rows, key_columns, series_columns)
    needs: dict[str, SeriesNeeds] = {}
    modules: dict[str, ModuleSpec] = {}
    by_series = grouped(plan.records, lambda record: tables.series_name(record, series_columns))
    for series_name, records in by_series.items():
        kernels_by_module = defaultdict(set)
        # Keep one row for each distinct kernel, because finding a kernel's module is slow.
        distinct = {tables.key_of(record, _KERNEL_NAME_COLUMNS): record for record in records}
        for record in distinct.values():
            for module, kernel in _compiled_kernels(install, format, record):
                modules[module.name] = module
                kernels_by_module[module.name].add(kernel)
        # Only a row with a hipBLASLt kernel has a version. `max` prefers any version to "".
        hipblaslt_version = max(record.get(tables.HIPBLASLT, "") for record in records)
        needs[series_name] = SeriesNeeds(
            raced_against=baseline_hashes.get(series_name, ""),
            hipblaslt=hipblaslt_version,
            kernels={module: sorted(names) for module, names in kernels_by_module.items()},
        )
    architectures = {decision.row.gfx for decision in plan.decisions if decision.is_exported}
    return Addition(
        stem=format.stem,
        variable=format.variable,
        key=key_columns,
        series=series_columns,
        sources={gfx: install.source_hashes(format, gfx) for gfx in sorted(architectures)},
        needs=needs,
        modules=modules,
        lists=_changed_kernel_lists(plan),
    )


def _changed_kernel_lists(plan: Plan) -> dict[str, str]:
    """Returns the new text of AITER's list of CK kernels, by path, if our rows add to that list.

    AITER builds only the CK kernels that a file in its source lists. So if one of our rows names
    another kernel, the export carries a copy of the file with that kernel added.
    """
    kernel_list = plan.translator.lists_file
    if not kernel_list:
        return {}
    new_text = kernel_list.with_additions()
    return {kernel_list.name: new_text} if new_text != kernel_list.text else {}


def _compiled_kernels(
    install: Install, format: Format, record: Record
) -> Iterator[tuple[ModuleSpec, str]]:
    """Yields the module and the name of each kernel of a row that AITER compiles into a module.

    Other kernels, such as the prebuilt assembly kernels, need no module and yield nothing.
    """
    if format is formats.MOE:
        layer = format.problem(record, "an exported row")
        assert isinstance(layer, Moe)
        for kernel in (record["kernelName1"], record["kernelName2"]):
            if kernel.startswith(format.ck_prefix):
                splits_k = "Splitk" in kernel  # such kernels are in a module of their own
                yield probe.moe_module(install.root, layer, splits=splits_k), kernel
    elif module_name := format.modules.get(record["libtype"]):
        # A GEMM table has at most one module for each `libtype`, such as `ck` or `cktile`.
        spec = ModuleSpec(
            module_name,
            entry=module_name,
            commands=[],  # AITER's own build configuration says how to generate the sources
            libtype=record["libtype"],
            picks_by_name=install.picks_by_name(format),  # whether by `kernelName` or by an id
        )
        yield spec, record["kernelName"]
