"""Makes AITER's part of an export: our rows, and a description of what they need from AITER."""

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
_NAMING = ("libtype", "act_type", "kernelName", "kernelName1", "kernelName2")


@dataclass(frozen=True)
class Export:
    """Holds the decision on each of our rows for one AITER, with a `Plan` for each table."""

    install: Install
    folder: Path
    plans: list[Plan]
    without_table: list[Decision]
    """Rows of ops, types and GPUs that AITER has no table for."""

    @property
    def decisions(self) -> list[Decision]:
        return [decision for plan in self.plans for decision in plan.decisions] + self.without_table

    def part(self) -> Part:
        """Returns what this adds to an export folder."""
        plans = [plan for plan in self.plans if plan.records]
        if not plans:
            return Part(PART)
        files = {
            f"{ROWS}/{plan.format.file_name}": tables.render(plan.records, plan.columns)
            for plan in plans
        }
        rows = (decision.row for decision in self.decisions if decision.is_exported)
        described = {
            "aiter": str(self.install.root),
            "gpus": sorted({row.device_key for row in rows}),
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
    own = (install.package, install.csrc, install.root / "aiter_meta")
    if any(folder.is_relative_to(path.resolve()) for path in own):
        raise TuneError(f"{folder} is inside AITER; give -o a folder of your own")
    by_format: dict[Format | None, list[Sequence[Row]]] = defaultdict(list)
    known: dict[object, Format | None] = {}
    for rows in offers.shapes:
        # `identity[:4]` leaves out the size, so the table is found once for all sizes of a shape.
        if (series := rows[0].identity[:4]) not in known or rows[0].is_imported:
            known[series] = table_of(rows[0])
        by_format[known[series]].append(rows)
    plans = [
        Plan(install, format, permissions) for format in formats.FORMATS if format in by_format
    ]
    for plan in plans:
        plan.add(by_format[plan.format], offers.refutations)
    cause = "AITER has no table for this op, type or GPU"
    return Export(
        install, folder, plans, [Decision(r[0], RowOutcome.HELD, cause) for r in by_format[None]]
    )


def _addition(plan: Plan) -> Addition:
    """Returns what the rows of one table need from the AITER that will serve them."""
    format, install, kernel_list = plan.format, plan.install, plan.fitting.file
    raced_against = tables.series_hashes(plan.present.values(), plan.key, plan.series)
    needs: dict[str, SeriesNeeds] = {}
    modules: dict[str, ModuleSpec] = {}
    layers = grouped(plan.records, lambda record: tables.series_name(record, plan.series))
    architectures = {decision.row.gfx for decision in plan.decisions if decision.is_exported}
    for name, records in layers.items():
        kernels = defaultdict(set)
        # The rows of a layer share a few kernels, and finding a kernel's module takes a while.
        for record in {tables.key_of(r, _NAMING): r for r in records}.values():
            for module, kernel in _compiled_kernels(install, format, record):
                modules[module.name] = module
                kernels[module.name].add(kernel)
        needs[name] = SeriesNeeds(
            raced_against.get(name, ""),
            max(record.get(tables.HIPBLASLT, "") for record in records),
            {module: sorted(names) for module, names in kernels.items()},
        )
    lists = {}
    if kernel_list and (text := kernel_list.with_additions()) != kernel_list.text:
        lists[kernel_list.name] = text
    return Addition(
        stem=format.stem,
        variable=format.variable,
        key=plan.key,
        series=plan.series,
        sources={gfx: install.source_hashes(format, gfx) for gfx in sorted(architectures)},
        needs=needs,
        modules=modules,
        lists=lists,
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
        spec = ModuleSpec(name, name, [], record["libtype"], install.picks_by_name(format))
        yield spec, record["kernelName"]
