"""Compiles candidates, either while a shape is tuned or ahead of time to fill the kernel cache.

A recipe says what to compile, and a build is the compiled file. One candidate may need several,
as a MoE layer does. An order (`PendingBuild`) is a candidate whose compiles are queued. The search
uses `order_builds` and `as_built`. `tune cache` uses `leading_recipes`, `needs_of_tables` and
`gather`.
"""

import contextlib
import itertools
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
    """Queues the candidates' compiles in one call, so that the builder can batch their recipes."""
    orders = []
    all_recipes: list[Recipe] = []
    for problem, candidate in wanted:
        family = registry.family_of(problem, device, candidate)
        recipes = family.recipes(problem, device, candidate)
        orders.append((problem, candidate, len(recipes)))
        all_recipes += recipes
    # The futures come in the order of `all_recipes`, so each candidate takes the next few.
    futures = iter(builder.submit(all_recipes, priority))
    return [
        PendingBuild(problem, candidate, list(itertools.islice(futures, recipe_count)))
        for problem, candidate, recipe_count in orders
    ]


def as_built(
    orders: Sequence[PendingBuild], deadline: float
) -> Iterator[tuple[PendingBuild, Trial | Failure]]:
    """Yields each order as its compiles end, with a runnable `Trial` or with its first `Failure`.

    Orders that are unfinished at `deadline`, a time on the monotonic clock, are not yielded.
    """
    waiting = list(orders)
    while waiting and time.monotonic() < deadline:
        unfinished = {future for order in waiting for future in order.builds if not future.done()}
        ready = next((order for order in waiting if unfinished.isdisjoint(order.builds)), None)
        if ready is None:
            wait(unfinished, min(1, deadline - time.monotonic()), FIRST_COMPLETED)
            continue
        waiting.remove(ready)
        results = [future.result() for future in ready.builds]
        failures = [result for result in results if isinstance(result, Failure)]
        builds = tuple(result for result in results if isinstance(result, Build))
        if failures:
            yield ready, failures[0]
        else:
            yield ready, Trial(ready.problem, ready.candidate, builds)


def build_cells(builds: Sequence[Build]) -> dict[str, str]:
    """Returns the cells in which a row records its toolchain, build and resources.

    The resources are those of the build with the most spills, and then the most registers.
    """
    if not builds:
        return {}
    cells = {"toolchain": builds[0].toolchain, "build": build_id(builds)}
    resources = [build.resources for build in builds]
    heaviest = max(resources, key=lambda used: (used.spills, used.registers))
    if heaviest.registers:  # zero means that the build's resources are unknown
        cells |= {name: str(value) for name, value in vars(heaviest).items()}
    return cells


def leading_recipes(request: Request, device: Device, top: int, progress: Progress) -> list[Recipe]:
    """Returns the recipes of each shape's `top` candidates by estimate, in each searched family."""
    tasks, _ = plan.validate(request, device, progress, plan.Action.COMPILE)
    recipes: list[Recipe] = []
    for task in tasks:
        for search in plan.searches_of(task, device, request):
            for family in search.families:
                for entry in family.rank(search.problem, device, search.space, top).entries:
                    recipes += family.recipes(search.problem, device, entry.candidate)
    return recipes


def build(
    recipes: Iterable[Recipe], executor: Executor, progress: Progress
) -> list[Build | Failure]:
    """Compiles the recipes, and returns one result for each distinct recipe."""
    builder = Builder(KernelCache(), executor.compilers, executor.memory_bytes)
    with contextlib.closing(builder):
        require_writable(builder.cache.root)
        distinct = {recipe.digest: recipe for recipe in recipes}
        futures = set(builder.submit(distinct.values()))
        progress.start(0)
        while wait(futures, PROGRESS_INTERVAL_S).not_done:
            progress.compiled(*builder.counts())
        return [future.result() for future in futures]


def needs_of_tables(results: Path) -> Needs:
    """Returns the builds that tune's runtime dispatch loads for measured and predicted rows."""
    tables = Tables(results)
    known = [table for table in tables.ids if table.device[0] in ARCHITECTURES]
    if not known:
        raise TuneError(f"{results} holds no table; name a folder that `tune` wrote to")
    needs = {}
    for table in known:
        if table.name not in (DISPATCH, PREDICTED):
            continue
        device = describe(*table.device)
        for row in tables.rows(table):
            if not row["toolchain"]:  # tune compiled nothing for the row, as for a library's kernel
                continue
            if registry.objection(row.problem, device, row.candidate):  # the kernel is not valid
                continue
            family = registry.family_of(row.problem, device, row.candidate)
            for recipe in family.recipes(row.problem, device, row.candidate):
                needs[recipe.digest, row["toolchain"]] = recipe, row
    return needs


def gather(needs: Needs, executor: Executor, progress: Progress) -> tuple[list[Entry], list[Row]]:
    """Compiles the needed builds that the cache lacks, if this machine has their toolchain.

    Returns:
        The cache entries of the needed builds, and the rows that still have no build.
    """
    cache = KernelCache()
    buildable = []
    for (digest, toolchain), (recipe, _) in needs.items():
        if not cache.get(digest, toolchain) and recipe.toolchain() == toolchain:
            buildable.append(recipe)
    if buildable:
        build(buildable, executor, progress)
    entries, rows_without_build = [], []
    for (digest, toolchain), (_, row) in needs.items():
        entry = cache.read_entry(cache.entry_path(digest, toolchain))
        if entry and isinstance(entry.content, Build):
            entries.append(entry)
        else:
            rows_without_build.append(row)
    return entries, rows_without_build
