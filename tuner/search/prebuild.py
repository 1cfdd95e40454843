"""Compiles without a GPU what a later run, or dispatch, will load."""

import contextlib
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from pathlib import Path

from tuner.build.builder import Builder
from tuner.build.cache import Entry, KernelCache
from tuner.build.recipe import Build, Failure, Recipe
from tuner.devices import ARCHITECTURES, Device, describe
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.kernels import registry
from tuner.ops import OPS
from tuner.search import field
from tuner.search.admission import Action, admit
from tuner.search.request import Progress, Request
from tuner.search.run import PROGRESS_INTERVAL_S
from tuner.tables.row import Row
from tuner.tables.store import Kind, devices_in, read_table, table_path

Needs = Mapping[tuple[str, str], tuple[Recipe, Row]]
"""By digest and toolchain: a build's recipe, and a row that needs it."""


def leading_recipes(request: Request, device: Device, top: int, progress: Progress) -> list[Recipe]:
    """Of each shape's `top` candidates in every family that would race."""
    return [
        recipe
        for problem in admit(request.problems, device, request, progress, Action.COMPILE)
        for family in field.racing_families(problem, device, request)
        for entry in family.rank(problem, device, request.space, top).entries
        for recipe in family.recipes(problem, device, entry.candidate)
    ]


def build(
    recipes: Iterable[Recipe], executor: Executor, progress: Progress
) -> list[Build | Failure]:
    """One result for each distinct recipe."""
    builder = Builder(KernelCache(), executor.compilers, executor.memory_bytes)
    with contextlib.closing(builder):
        require_writable(builder.cache.root)
        futures = set(builder.submit({recipe.digest: recipe for recipe in recipes}.values()))
        progress.start(0)
        while wait(futures, PROGRESS_INTERVAL_S).not_done:
            progress.compiled(*builder.counts())
        return [future.result() for future in futures]


def needs_of_tables(results: Path) -> Needs:
    """The builds that dispatch loads for the measured and predicted rows."""
    keys = [key for key in devices_in(results) if key[0] in ARCHITECTURES]
    if not keys:
        raise TuneError(f"{results} holds no table; name a folder that `tune` wrote to")
    tables = [(k, op, kind) for k in keys for op in OPS for kind in (Kind.MEASURED, Kind.PREDICTED)]
    needs = {}
    for key, op, kind in tables:
        device = describe(*key)
        for row in read_table(table_path(results, key, op, kind), op):
            if row["toolchain"] and not registry.objection(row.problem, device, row.candidate):
                family = registry.family_of(row.problem, device, row.candidate)
                for recipe in family.recipes(row.problem, device, row.candidate):
                    needs[recipe.digest, row["toolchain"]] = recipe, row
    return needs


def gather(needs: Needs, executor: Executor, progress: Progress) -> tuple[list[Entry], list[Row]]:
    """Their entries, compiled if absent; and the rows whose build this machine cannot supply."""
    cache = KernelCache()
    absent = [(key[1], recipe) for key, (recipe, _) in needs.items() if not cache.get(*key)]
    if buildable := [recipe for toolchain, recipe in absent if recipe.toolchain() == toolchain]:
        build(buildable, executor, progress)
    entries, lacking = [], []
    for key, (_, row) in needs.items():
        entry = cache.read_entry(cache.entry_path(*key))
        if entry and isinstance(entry.content, Build):
            entries.append(entry)
        else:
            lacking.append(row)
    return entries, lacking
