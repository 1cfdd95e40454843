"""Compiles candidates, either while a shape is tuned or ahead of time to fill the kernel cache.

A recipe says what to compile, and a build is the compiled file. One candidate may need several,
as a MoE layer does. The search queues its compiles with `order_builds`, and takes each candidate
from `as_built` once it is compiled. `tune cache` compiles ahead, either the most promising kernels
of some shapes (`leading_recipes`, `build`) or the kernels that tables name (`builds_for_tables`,
`gather`).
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

BuildsNeeded = Mapping[BuildKey, tuple[Recipe, Row]]
"""Maps each build that the tables need to its recipe, and to one row that uses it."""


class BuildQueue(Protocol):
    """Accepts compiles. It is the `Builder`, or in a runner process a connection to it."""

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
    """Yields each of `orders` as soon as all its compiles have ended, along with the result.

    The result is a `Trial`, which is the candidate ready to run, or else the first `Failure`.
    Orders that are unfinished at `deadline`, a time on the monotonic clock, are not yielded.
    """
    waiting = list(orders)
    while waiting and time.monotonic() < deadline:
        unfinished = {future for order in waiting for future in order.builds if not future.done()}
        ready = next((order for order in waiting if unfinished.isdisjoint(order.builds)), None)
        if ready is None:
            timeout_s = min(1, deadline - time.monotonic())
            wait(unfinished, timeout_s, return_when=FIRST_COMPLETED)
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
    """Returns what a table's row records about a candidate's builds, by column.

    That is the toolchain, an id of the builds, and resources such as registers and LDS. Of several
    builds, the resources are those of the build with the most spills, and then the most registers.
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
    """Returns the recipes of the `top` best-ranked candidates, for each shape and kernel family."""
    tasks, _refusals = plan.validate(request, device, progress, plan.Action.COMPILE)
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
        progress.start(0)  # there are no shapes to count, only compiles
        while wait(futures, timeout=PROGRESS_INTERVAL_S).not_done:
            progress.compiled(*builder.counts())
        return [future.result() for future in futures]


def builds_for_tables(results: Path) -> BuildsNeeded:
    """Returns the builds that functions such as `tuner.gemm` load to run the rows in `results`.

    Those functions read only the dispatch tables and the predictions, so other tables are skipped.
    """
    tables = Tables(results)
    known_gpu_tables = []
    for table in tables.ids:
        gfx, _cu_num = table.device
        if gfx in ARCHITECTURES:
            known_gpu_tables.append(table)
    if not known_gpu_tables:
        raise TuneError(f"{results} holds no table; name a folder that `tune` wrote to")
    needs = {}
    for table in known_gpu_tables:
        if table.name not in (DISPATCH, PREDICTED):
            continue
        device = describe(*table.device)
        for row in tables.rows(table):
            if not row["toolchain"]:  # tune compiled nothing for the row, as for a library's kernel
                continue
            if registry.why_invalid(row.problem, device, row.candidate):  # the kernel is not valid
                continue
            family = registry.family_of(row.problem, device, row.candidate)
            for recipe in family.recipes(row.problem, device, row.candidate):
                needs[recipe.digest, row["toolchain"]] = recipe, row
    return needs


def gather(
    needs: BuildsNeeded, executor: Executor, progress: Progress
) -> tuple[list[Entry], list[Row]]:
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
