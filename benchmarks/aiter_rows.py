"""How many of AITER's shipped winners a run can reach: python -m benchmarks.aiter_rows

TUNE_TEST_AITER names the checkout. Nothing is timed: the winners are AMD's measurements.
"""

import functools
import itertools
import os
import random
from collections import Counter
from pathlib import Path

import numpy as np

from tuner import settings
from tuner.aiter import formats
from tuner.aiter.export.fitting import Fitting, UnfitError
from tuner.aiter.install import Install, why_not_exportable
from tuner.aiter.inventory import inventory_of
from tuner.aiter.own_kernels import BACKEND, kind_of
from tuner.aiter.ranking import Ranker
from tuner.aiter.rows import STAGE_JOINER
from tuner.devices import describe
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.family import Role
from tuner.kernels.space import Space
from tuner.search.plan import is_exportable
from tuner.tables.row import Row

TARGETS = ("gfx942", "gfx950")
TOPS = (16, 32)
SAMPLED = 60
"""Rows of each table and architecture, for the places."""

ranker = functools.cache(Ranker)


def why_unreachable(fitting, row, winner):
    """None if the winner is a candidate for its shape, and an export would take it."""
    problem, device = row.problem, describe(*row.device_key)
    if cause := why_not_exportable(problem, device, fitting.install):
        return cause
    if kind_of(winner.kernel) == "hipblaslt":
        return None  # the library lists its solutions on the GPU
    try:
        fitting.cells(Row.of(device, problem, winner))
    except UnfitError as error:
        return str(error).partition(";")[0]
    if winner.backend == BACKEND:
        is_paired = STAGE_JOINER not in winner.kernel or pair_of(winner) in pairs(fitting, row)
        return None if is_paired else "its two stages are never paired"
    family = registry.family_of(problem, device, winner)
    if winner.split_k not in family.default_axes.get("split_k", (1,)):
        return "its split is outside our space"
    one = problem.resized(1)
    return None if is_generated(family, one, device, winner.kernel) else "it is outside our space"


def pair_of(winner):
    return tuple(map(kind_of, winner.kernel.partition(":")[2].split(STAGE_JOINER)))


def pairs(fitting, row):
    return inventory_of(fitting.install, row.gfx).layers(row.problem).pairs


@functools.cache
def is_generated(family, problem, device, kernel):
    grid, _ = family.kernels(problem, device, Space())
    wanted = family.names(problem).parse(kernel)
    return np.all([grid.columns[name] == value for name, value in wanted.items()], axis=0).any()


def places(install, format, row, winner):
    """In the order of `--for aiter`, where families take turns, and in its own family's."""
    problem, device = row.problem, describe(*row.device_key)
    lists = []
    for family in registry.families_for(problem, device):
        if family.role is Role.EXPORT_ONLY:
            voted = ranker(inventory_of(install, row.gfx), device)
            scored, _ = voted.rank(problem, format, as_new_layer=True)
            lists.append([candidate for _, candidate in scored[: max(TOPS)]])
        elif family.role is Role.TUNED and format is not formats.MOE:
            entries = family.rank(problem, device, Space(exportable=True), max(TOPS)).entries
            found = (entry.candidate for entry in entries)
            lists.append([c for c in found if is_exportable(family, problem, device, c)])
    merged = list(filter(None, itertools.chain(*itertools.zip_longest(*lists))))
    own = next((found for found in lists if winner in found), [])
    return [order.index(winner) + 1 if winner in order else np.inf for order in (merged, own)]


def main():
    if not (named := os.environ.get("TUNE_TEST_AITER")):
        print("AITER's rows: skipped, since TUNE_TEST_AITER names no checkout")
        return
    install, causes, totals = Install.at(Path(named)), Counter(), {}
    settings.apply(settings.Settings(aiter=install.root))
    print(f"{'':38}  rows  reached  first {TOPS} of all  and of its family")
    for format in formats.FORMATS:
        fitting, winners = Fitting(install, format), inventory_of(install, TARGETS[0]).winners
        by_gfx = grouped(winners(format), lambda found: found[0].gfx)
        for gfx, rows in ((gfx, by_gfx[gfx]) for gfx in TARGETS if gfx in by_gfx):
            missed = Counter(why_unreachable(fitting, *found) for found in rows)
            reached = missed.pop(None, 0) / len(rows)
            causes.update({f"{format.name}: {cause}": n for cause, n in missed.items()})
            ranked = [found for found in rows if kind_of(found[1].kernel) != "hipblaslt"]
            sample = random.Random(0).sample(ranked, min(SAMPLED, len(ranked)))
            found = np.array([places(install, format, *each) for each in sample])
            shares = [reached, *((found[:, n] <= top).mean() for n in (0, 1) for top in TOPS)]
            totals[format.name, gfx] = len(rows), shares
            report(f"{format.name} {gfx}", [totals[format.name, gfx]])
    for title in ("all", *TARGETS, formats.MOE.name):
        report(title, [total for key, total in totals.items() if title in ("all", *key)])
    print(*(f"{count:6,} {cause}" for cause, count in causes.most_common(20)), sep="\n")


def report(title, totals):
    """Each table counts by its rows."""
    counts, shares = zip(*totals, strict=True)
    cells = (f"{share:8.1%}" for share in np.average(shares, axis=0, weights=counts))
    print(f"{title:36} {sum(counts):7,}", *cells, flush=True)


if __name__ == "__main__":
    main()
