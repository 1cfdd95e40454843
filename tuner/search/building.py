"""Compiles candidates for a race, or ahead of time for a later run or for dispatch."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tuner.build.builder import Builder
from tuner.build.cache import Entry, KernelCache
from tuner.build.recipe import Build, BuildKey, Failure, Recipe, build_id
from tuner.devices import ARCHITECTURES, Device, describe
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Trial
from tuner.ops.problem import Problem
from tuner.search import plan
from tuner.search.request import PROGRESS_INTERVAL_S, Progress, Request
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.tables.row import Row
from tuner.tables.store import Tables

Needs = Mapping[BuildKey, tuple[Recipe, Row]]
"""Maps each build that the tables need to its recipe, and to one row that uses it."""


class BuildQueue(Protocol):
    """A `Builder`, or a runner's connection to the driver's builder."""

    def submit(
        self, recipes: Iterable[Recipe], priority: float = 0
    ) -> list[Future[Build | Failure]]: ...


@dataclass(frozen=True)
class PendingBuild:
    """Holds a candidate whose compiles are queued, with a future for each of its builds."""

    problem: Problem
    candidate: Candidate
    builds: Sequence[Future[Build | Failure]]


def order_builds(
    builder: BuildQueue,
    device: Device,
    wanted: Iterable[tuple[Problem, Candidate]],
    priority: float,
) -> list[PendingBuild]:
    """Submits the candidates' recipes together, so that they can share a compile."""
    listed = []
    for problem, candidate in wanted:
        family = registry.family_of(problem, device, candidate)
        listed.append((problem, candidate, family.recipes(problem, device, candidate)))
    futures = iter(builder.submit((r for _, _, recipes in listed for r in recipes), priority))
    return [
        PendingBuild(problem, candidate, [next(futures) for _ in recipes])
        for problem, candidate, recipes in listed
    ]


def as_built(
    orders: Sequence[PendingBuild], deadline: float
) -> Iterator[tuple[PendingBuild, Trial | Failure]]:
    """Yields each candidate as soon as it is built, until `deadline` on the monotonic clock."""
    waiting = list(orders)
    while waiting and time.monotonic() < deadline:
        unfinished = {future for order in waiting for future in order.builds if not future.done()}
        ready = next((order for order in waiting if unfinished.isdisjoint(order.builds)), None)
        if ready is None:
            wait(unfinished, min(1, deadline - time.monotonic()), FIRST_COMPLETED)
            continue
        waiting.remove(ready)
        results = [future.result() for future in ready.builds]
        failure = next((result for result in results if isinstance(result, Failure)), None)
        builds = tuple(result for result in results if isinstance(result, Build))
        yield ready, failure or Trial(ready.problem, ready.candidate, builds)


def build_cells(builds: Sequence[Build]) -> dict[str, str]:
    """Returns the cells in which a row records its toolchain, build and resources."""
    if not builds:
        return {}
    cells = {"toolchain": builds[0].toolchain, "build": build_id(builds)}
    heaviest = max((build.resources for build in builds), key=lambda r: (r.spills, r.registers))
    if heaviest.registers:
        cells |= {name: str(value) for name, value in vars(heaviest).items()}
    return cells


def leading_recipes(request: Request, device: Device, top: int, progress: Progress) -> list[Recipe]:
    """Returns the recipes of each shape's `top` candidates in every family that would race."""
    tasks, _ = plan.validate(request, device, progress, plan.Action.COMPILE)
    return [
        recipe
        for task in tasks
        for _, problem, families, space in plan.searches_of(task, device, request)
        for family in families
        for entry in family.rank(problem, device, space, top).entries
        for recipe in family.recipes(problem, device, entry.candidate)
    ]


def build(
    recipes: Iterable[Recipe], executor: Executor, progress: Progress
) -> list[Build | Failure]:
    """Compiles the recipes, and returns one result for each distinct recipe."""
    builder = Builder(KernelCache(), executor.compilers, executor.memory_bytes)
    with contextlib.closing(builder):
        require_writable(builder.cache.root)
        futures = set(builder.submit({recipe.digest: recipe for recipe in recipes}.values()))
        progress.start(0)
        while wait(futures, PROGRESS_INTERVAL_S).not_done:
            progress.compiled(*builder.counts())
        return [future.result() for future in futures]


def needs_of_tables(results: Path) -> Needs:
    """Returns the builds that dispatch loads for the measured and predicted rows."""
    tables = Tables(results)
    known = [table for table in tables.ids if table.device[0] in ARCHITECTURES]
    if not known:
        raise TuneError(f"{results} holds no table; name a folder that `tune` wrote to")
    needs = {}
    for table in (table for table in known if table.name in (DISPATCH, PREDICTED)):
        device = describe(*table.device)
        for row in tables.rows(table):
            if row["toolchain"] and not registry.objection(row.problem, device, row.candidate):
                family = registry.family_of(row.problem, device, row.candidate)
                for recipe in family.recipes(row.problem, device, row.candidate):
                    needs[recipe.digest, row["toolchain"]] = recipe, row
    return needs


def gather(needs: Needs, executor: Executor, progress: Progress) -> tuple[list[Entry], list[Row]]:
    """Compiles the needed builds that the cache lacks.

    It returns the cache entries, and the rows that still have no build.
    """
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
