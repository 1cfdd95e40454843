"""Counts the shipped winners of AITER's that a run can reach: python -m benchmarks.aiter_rows

TUNE_TEST_AITER names the checkout. Nothing is timed: the winners are AMD's measurements.
"""

import functools
import itertools
import os
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.tables.access import FOR_AITER
from tuner import settings
from tuner.aiter import formats, limits
from tuner.aiter.consumer import Aiter
from tuner.aiter.export.translator import RowTranslator, UnfitError
from tuner.aiter.install import Install, why_not_exportable
from tuner.aiter.inventory import inventory_of
from tuner.aiter.own_kernels import BACKEND, KernelColumns, kernels_of
from tuner.aiter.ranking import Ranker
from tuner.devices import describe
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.family import Role
from tuner.kernels.space import Space
from tuner.tables.row import Row
from tuner.tabletools.sources import read_sources

TARGETS = ("gfx942", "gfx950")
TOPS = (16, 32)
SAMPLED = 60
"""How many rows of each group are ranked, to find the place of their winners."""
FITTED = Path(__file__).parents[2] / "shared/data/aiter-tables"
"""The tables that the CK models were fitted to."""


class Group(NamedTuple):
    """The rows of one table and architecture that CK GEMMs won, or AITER's own kernels."""

    rows: int
    reached: int
    places: np.ndarray


ranker = functools.cache(Ranker)


def why_unreachable(translator, row, winner):
    """Returns None if the winner is a candidate for its shape, and an export would take it."""
    problem, device = row.problem, describe(*row.device_key)
    if cause := why_not_exportable(problem, device, translator.install):
        return cause
    if is_hipblaslt(winner):
        return None  # the library lists its solutions on the GPU
    try:
        translator.cells(Row.of(device, problem, winner))
    except UnfitError as error:
        return str(error).partition(";")[0]
    if winner.backend == BACKEND:
        return why_not_ranked(translator.install, problem, device, winner)
    family = registry.family_of(problem, device, winner)
    if winner.split_k not in family.default_axes.get("split_k", (1,)):
        return "its split is outside our space"
    one = problem.resized(1)
    return None if is_generated(family, one, device, winner.kernel) else "it is outside our space"


def why_not_ranked(install, problem, device, winner):
    """Returns why the ranking leaves out a valid kernel of AITER's own, if it does."""
    kernels = kernels_of(winner)
    if problem.op == "gemm":
        rules = limits.gemm_search_rules(KernelColumns(kernels), winner.split_k, problem, device)
        return next((cause for cause, holds in rules if not np.all(holds)), None)
    partners = inventory_of(install, device.gfx).moe_kernels(problem).partners
    is_paired = len(kernels) == 1 or kernels[1].generator in partners[kernels[0].generator]
    return None if is_paired else "its two stages are never paired"


def is_hipblaslt(winner):
    return any(kernel.generator == "hipblaslt" for kernel in kernels_of(winner))


@functools.cache
def is_generated(family, problem, device, kernel):
    grid, _ = family.kernels(problem, device, Space())
    return bool(len(grid.find(family.names(problem).parse(kernel))))


def place(install, format, row, winner):
    """Returns the winner's place in the order of `--for aiter`, where families take turns."""
    problem, device = row.problem, describe(*row.device_key)
    lists = []
    for family in registry.families_for(problem, device):
        if family.role is Role.TUNED and family.backend == "aiter":
            voted = ranker(inventory_of(install, row.gfx), device)
            scored, _ = voted.rank(problem, format, as_new_layer=True)
            lists.append([candidate for _, candidate in scored[: max(TOPS)]])
        elif family.role is Role.TUNED and format is not formats.MOE:
            entries = family.rank(problem, device, FOR_AITER, max(TOPS)).entries
            found = (entry.candidate for entry in entries)
            lists.append([c for c in found if not Aiter().why_refuses(family, problem, device, c)])
    merged = list(filter(None, itertools.chain(*itertools.zip_longest(*lists))))
    return merged.index(winner) + 1 if winner in merged else np.inf


def can_be_hidden(row, winner, fitted):
    """Returns whether the row can be hidden from the ranking that is being judged.

    A fitted model cannot forget a layer, so CK's winners count only for layers that it never saw.
    """
    if winner.backend == BACKEND:
        return not is_hipblaslt(winner)
    return (row.problem.N, row.problem.K) not in fitted


def main():
    if not ((named := os.environ.get("TUNE_TEST_AITER")) and FITTED.is_dir()):
        print(f"AITER's rows: skipped, since it needs TUNE_TEST_AITER and {FITTED}")
        return
    install, causes, groups = Install.at(Path(named)), Counter(), {}
    settings.apply(settings.Settings(aiter=install.root, bf16_only=True, one_activation=True))
    problems = (row.problem for row in read_sources([FITTED]).rows())
    fitted = {(problem.N, problem.K) for problem in problems if problem.op == "gemm"}
    print(f"{'':42} rows  reached  sampled  among the first {TOPS}")
    reached_by_default = 0
    for format in formats.FORMATS:
        translator, winners = (
            RowTranslator(install, format),
            inventory_of(install, TARGETS[0]).winners,
        )
        shipped = (found for found in winners(format) if found[0].gfx in TARGETS)
        for key, rows in sorted(grouped(shipped, group_of).items()):
            missed = Counter(why_unreachable(translator, *found) for found in rows)
            reached = missed.pop(None, 0)
            own_winners = rows if "own" in key else []
            with settings.changed(bf16_only=False, one_activation=False):
                lost = sum(bool(why_unreachable(translator, *found)) for found in own_winners)
            reached_by_default += len(rows) - lost if own_winners else reached
            causes.update({f"{format.name}: {cause}": n for cause, n in missed.items()})
            hidden = [found for found in rows if can_be_hidden(*found, fitted)]
            sample = random.Random(0).sample(hidden, min(SAMPLED, len(hidden)))
            places = np.array([place(install, format, *found) for found in sample])
            groups[(format.name, *key)] = group = Group(len(rows), reached, places)
            report(" ".join([format.name, *key]), [group])
    for title in ("all", *TARGETS, "CK GEMM", "own", formats.MOE.name):
        report(title, [group for key, group in groups.items() if title in ("all", *key)])
    print(f"Reached without --bf16-only and --one-activation: {reached_by_default:,} rows")
    print(*(f"{count:6,} {cause}" for cause, count in causes.most_common(20)), sep="\n")


def group_of(found):
    row, winner = found
    return row.gfx, "own" if winner.backend == BACKEND else "CK GEMM"


def report(title, groups):
    """Prints one line, in which each group's sample is weighted by the group's count of rows."""
    rows, sampled = sum(g.rows for g in groups), [g for g in groups if len(g.places)]
    shares = (
        np.average([(g.places <= top).mean() for g in sampled], weights=[g.rows for g in sampled])
        for top in (TOPS if sampled else ())
    )
    print(
        f"{title:42} {rows:6,} {sum(g.reached for g in groups) / rows:7.1%}",
        f"{sum(len(g.places) for g in groups):7,}",
        *(f"{share:7.1%}" for share in shares),
        flush=True,
    )


if __name__ == "__main__":
    main()
