"""Applies AITER's part of an export, in the server's Python and with only the standard library.

`build` compiles the modules that our rows need. `apply` never compiles: it merges our rows into the
tables that AITER has now, and makes an overlay with those tables and modules. A table that does not
fit the AITER at hand, or whose module is not built, is left out, and AITER serves it as before.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from tuner.aiter.deploy.additions import Addition, MergedTable
from tuner.aiter.deploy.gpu import GpuModel, gpu_at_hand
from tuner.aiter.deploy.overlay import AiterSetup, Overlay, home_folder
from tuner.aiter.deploy.sources import find_root
from tuner.export.deploy import DeployError, HookContext


def apply(context: HookContext) -> dict[str, str]:
    """Returns the variables under which AITER runs our rows on this machine's GPU."""
    gpu = gpu_at_hand(context.environment)
    exported = [GpuModel(*model) for model in context.settings["gpus"]]
    if gpu not in exported:
        models = " and ".join(map(str, exported))
        raise DeployError(f"its rows are for {models}, and this GPU is {gpu}; tune on this GPU")
    aiter, places = _aiter(context, gpu), [context.built, home_folder()]
    tables: dict[str, tuple[str, str]] = {}
    modules: dict[str, Path] = {}
    for addition, merged in _merged_tables(context, aiter):
        found = {build.spec.name: build.find(places) for build in merged.builds}
        if unbuilt := [name for name, file in found.items() if not file]:
            context.note(
                f"left out {addition.stem}.csv: {unbuilt[0]} is not built for this AITER; "
                f"run {context.built.with_name('build.sh')}, and source apply.sh again"
            )
            continue
        tables[addition.variable] = (f"{addition.stem}.csv", merged.text)
        modules |= {name: file for name, file in found.items() if file}
    if not tables:
        return {}
    variables = Overlay(aiter, tables, modules).create(places)
    if modules and context.environment.get("AITER_REBUILD", "0") != "0":
        context.note("set AITER_REBUILD=0, because AITER's own build would lack our kernels")
        variables["AITER_REBUILD"] = "0"
    return variables


def build(context: HookContext) -> None:
    """Compiles the modules that our rows need and that are not built yet, for each GPU model."""
    places = [context.built, home_folder()]
    is_writable = os.access(context.built if context.built.exists() else places[0].parent, os.W_OK)
    for model in context.settings["gpus"]:
        aiter = _aiter(context, GpuModel(*model))
        for _, merged in _merged_tables(context, aiter):
            for module in merged.builds:
                if not module.find(places):
                    module.require_compiler()
                    context.note(f"building {module.spec.name} for {aiter.gpu}; this takes minutes")
                    module.build(context.built if is_writable else home_folder())


def _aiter(context: HookContext, gpu: GpuModel) -> AiterSetup:
    return AiterSetup(find_root(Path(context.settings["aiter"])), gpu, context.environment)


def _merged_tables(
    context: HookContext, aiter: AiterSetup
) -> Iterator[tuple[Addition, MergedTable]]:
    """Yields the tables that have rows for this GPU and fit this AITER, and notes misfits."""
    for addition in map(Addition.from_json, context.settings["tables"]):
        try:
            merged = addition.merge(context.folder, aiter, context.note)
        except (DeployError, OSError) as error:
            context.note(f"left out {addition.stem}.csv: {error}")
            continue
        if merged:
            yield addition, merged
