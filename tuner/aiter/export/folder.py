"""Makes AITER's part of an export folder.

The part has one CSV file of our rows for each of AITER's tables. It also lists what those rows
depend on, such as hashes of AITER's sources and the modules that must contain their kernels. On the
server, `build.sh` and `apply.sh` compare that list with the installed AITER (see `aiter/deploy`).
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
from tuner.aiter.export.plan import NONE, Decision, Permissions, Plan, RowOutcome, table_of
from tuner.aiter.formats import Format
from tuner.aiter.install import Install
from tuner.consumers.export import Offers
from tuner.errors import TuneError
from tuner.export.folder import Part
from tuner.grouping import grouped
from tuner.ops.moe import Moe
from tuner.tables.reading import bulk
from tuner.tables.row import Row

PART = "aiter"
# Rows that agree in these columns need the same compiled kernels.
_KERNEL_NAME_COLUMNS = ("libtype", "act_type", "kernelName", "kernelName1", "kernelName2")


@dataclass(frozen=True)
class Export:
    """Holds the decision on each of our rows for one AITER, with a `Plan` for each table."""

    install: Install
    folder: Path
    plans: list[Plan]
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
        described = {
            "aiter": str(self.install.root),
            "gpus": sorted({row.device_key for row in self.exported_rows}),
            "tables": [dataclasses.asdict(_addition(plan)) for plan in plans],
        }
        return Part(PART, files, hook=deploy, settings=described)


@bulk()
def prepare(
    offers: Offers,
    install: Install,
    folder: Path,
    permissions: Permissions = NONE,
) -> Export:
    """Decides which rows go into each of AITER's tables. It writes nothing."""
    folder = folder.resolve()
    aiter_folders = (install.package, install.csrc, install.root / "aiter_meta")
    if any(folder.is_relative_to(path.resolve()) for path in aiter_folders):
        raise TuneError(f"{folder} is inside AITER; give -o a folder of your own")
    by_format: dict[Format | None, list[Sequence[Row]]] = defaultdict(list)
    # Finding a shape's table (its `Format`) is slow, so it is done once for all sizes of a layer.
    # A row imported from AITER is the exception, as its table also depends on its kernel's name.
    format_by_layer: dict[object, Format | None] = {}
    for rows in offers.shapes:
        identity = rows[0].identity
        layer = identity.gfx, identity.cu_num, identity.op, identity.series
        if layer not in format_by_layer or rows[0].is_imported:
            format_by_layer[layer] = table_of(rows[0])
        by_format[format_by_layer[layer]].append(rows)
    plans = [
        Plan(install, format, permissions) for format in formats.FORMATS if format in by_format
    ]
    for plan in plans:
        plan.add(by_format[plan.format], offers.refutations)
    cause = "AITER has no table for this op, type or GPU"
    without_table = [Decision(rows[0], RowOutcome.HELD, cause) for rows in by_format[None]]
    return Export(install, folder, plans, without_table)


def _addition(plan: Plan) -> Addition:
    """Returns what the rows of one table need from the AITER that is installed on the server.

    The needs are listed for each series, which is one layer's rows at all sizes.
    """
    format, install, kernel_list = plan.format, plan.install, plan.fitting.file
    # Our rows were timed against the rows that AITER has here. With these hashes, `apply.sh` checks
    # that the server's AITER has the same rows.
    baseline_hashes = tables.series_hashes(plan.present.values(), plan.key, plan.series)
    needs: dict[str, SeriesNeeds] = {}
    modules: dict[str, ModuleSpec] = {}
    layers = grouped(plan.records, lambda record: tables.series_name(record, plan.series))
    architectures = {decision.row.gfx for decision in plan.decisions if decision.is_exported}
    for name, records in layers.items():
        kernels = defaultdict(set)
        # Keep one row for each distinct kernel, because finding a kernel's module is slow.
        distinct = {tables.key_of(record, _KERNEL_NAME_COLUMNS): record for record in records}
        for record in distinct.values():
            for module, kernel in _compiled_kernels(install, format, record):
                modules[module.name] = module
                kernels[module.name].add(kernel)
        # Only a row with a hipBLASLt kernel has a version. `max` prefers any version to "".
        hipblaslt_version = max(record.get(tables.HIPBLASLT, "") for record in records)
        needs[name] = SeriesNeeds(
            baseline_hashes.get(name, ""),
            hipblaslt_version,
            {module: sorted(names) for module, names in kernels.items()},
        )
    # AITER builds only the CK kernels that its source lists, so ship any list that we added to.
    changed_lists = {}
    if kernel_list:
        text = kernel_list.with_additions()
        if text != kernel_list.text:
            changed_lists[kernel_list.name] = text
    return Addition(
        stem=format.stem,
        variable=format.variable,
        key=plan.key,
        series=plan.series,
        sources={gfx: install.source_hashes(format, gfx) for gfx in sorted(architectures)},
        needs=needs,
        modules=modules,
        lists=changed_lists,
    )


def _compiled_kernels(
    install: Install, format: Format, record: Record
) -> Iterator[tuple[ModuleSpec, str]]:
    """Yields each kernel of a row that AITER compiles into a module, with that module."""
    if format is formats.MOE:
        layer = format.problem(record, "an exported row")
        assert isinstance(layer, Moe)
        for kernel in (record["kernelName1"], record["kernelName2"]):
            if kernel.startswith(format.ck_prefix):
                yield probe.moe_module(install.root, layer, splits="Splitk" in kernel), kernel
    elif name := format.modules.get(record["libtype"]):
        spec = ModuleSpec(
            name,
            entry=name,
            commands=[],
            libtype=record["libtype"],
            picks_by_name=install.picks_by_name(format),
        )
        yield spec, record["kernelName"]
