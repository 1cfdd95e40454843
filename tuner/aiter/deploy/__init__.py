"""Makes a server's AITER use our exported rows. An export's `apply.sh` and `build.sh` call this.

This package is copied into the export and runs in the server's Python, so it imports only the
standard library. `build` compiles the AITER modules (`.so` files) that our rows need. `apply` never
compiles. It merges our rows into AITER's current tables, and puts those tables and modules into an
overlay: a private folder that AITER's environment variables then point to.

A table is left out if AITER's source code for that table has changed since the export, or if a
module for the table is not built. AITER then runs that table's op as before.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from tuner.aiter.deploy.additions import Addition, MergedTable
from tuner.aiter.deploy.gpu import GpuModel, detect_gpu
from tuner.aiter.deploy.overlay import AiterSetup, Overlay, home_folder
from tuner.aiter.deploy.sources import find_root
from tuner.export.deploy import DeployError, HookContext


def apply(context: HookContext) -> dict[str, str]:
    """Returns the variables under which AITER runs our rows on this machine's GPU."""
    gpu = detect_gpu(context.environment)
    exported = [GpuModel(*model) for model in context.settings["gpus"]]
    if gpu not in exported:
        models = " and ".join(map(str, exported))
        raise DeployError(f"its rows are for {models}, and this GPU is {gpu}; tune on this GPU")
    aiter = _find_aiter(context, gpu)
    build_folders = _build_folders(context)
    tables: dict[str, tuple[str, str]] = {}
    modules: dict[str, Path] = {}
    for addition, merged in _merged_tables(context, aiter):
        built_files = {build.spec.name: build.find(build_folders) for build in merged.builds}
        if unbuilt := [name for name, file in built_files.items() if not file]:
            context.note(
                f"left out {addition.stem}.csv: {unbuilt[0]} is not built for this AITER; "
                f"run {context.built.with_name('build.sh')}, and source apply.sh again"
            )
            continue
        tables[addition.variable] = (f"{addition.stem}.csv", merged.text)
        modules |= {name: file for name, file in built_files.items() if file}
    if not tables:
        return {}
    variables = Overlay(aiter, tables, modules).create(build_folders)
    if modules and context.environment.get("AITER_REBUILD", "0") != "0":
        context.note("set AITER_REBUILD=0, because AITER's own build would lack our kernels")
        variables["AITER_REBUILD"] = "0"
    return variables


def build(context: HookContext) -> None:
    """Compiles the modules that our rows need and that are not built yet, for each GPU model."""
    existing_folder = context.built if context.built.exists() else context.built.parent
    destination = context.built if os.access(existing_folder, os.W_OK) else home_folder()
    for model in context.settings["gpus"]:
        aiter = _find_aiter(context, GpuModel(*model))
        for _, merged in _merged_tables(context, aiter):
            for module in merged.builds:
                if not module.find(_build_folders(context)):
                    module.require_compiler()
                    context.note(f"building {module.spec.name} for {aiter.gpu}; this takes minutes")
                    module.build(destination)


def _build_folders(context: HookContext) -> list[Path]:
    """Returns where modules and overlays go: into the export, or home if that is read-only."""
    return [context.built, home_folder()]


def _find_aiter(context: HookContext, gpu: GpuModel) -> AiterSetup:
    return AiterSetup(find_root(Path(context.settings["aiter"])), gpu, context.environment)


def _merged_tables(
    context: HookContext, aiter: AiterSetup
) -> Iterator[tuple[Addition, MergedTable]]:
    """Yields each exported table that has rows for this GPU, merged with AITER's current rows.

    A table that cannot be used with this AITER is skipped, with a note to the user.
    """
    for addition in map(Addition.from_json, context.settings["tables"]):
        try:
            merged = addition.merge(context.folder, aiter, context.note)
        except (DeployError, OSError) as error:
            context.note(f"left out {addition.stem}.csv: {error}")
            continue
        if merged:
            yield addition, merged
