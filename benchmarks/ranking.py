"""Where AMD's measured winners come in our ranking of AITER's list: python -m benchmarks.ranking

Each (N, K) pair is ranked by a model that was fitted without it, beside nearest neighbours.
"""

import functools
import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tuner.backends.ck.gemm_rowwise import RowwiseGemm
from tuner.devices import CARDS
from tuner.fit import refit
from tuner.fit.contests import Contest, contests_of
from tuner.fit.heats import heats_of
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.space import Space, read_space
from tuner.ops.gemm import Gemm
from tuner.tabletools.sources import read_sources

DATA = Path(__file__).parents[2] / "shared/data"
FOLDS = 5
SHUFFLES = 3
TOPS = (1, 3, 8)
RESAMPLES = 2000
OTHER_DEVICE = 100  # squared doublings of size


class Result(NamedTuple):
    contest: Contest
    ours: float
    """The winner's place, or infinity."""
    neighbours: float
    time_error: float
    """The log of the winner's estimate over its measured time."""


def pair(contest):
    return contest.problem.N, contest.problem.K


def place(kernel, kernels):
    order = list(dict.fromkeys(kernels))
    return order.index(kernel) + 1 if kernel in order else np.inf


class Neighbours:
    """The peer: the winners of the shapes that are nearest in log M, N and K, own device first."""

    def __init__(self, contests):
        self._sizes = np.log2([(c.problem.M, *pair(c)) for c in contests])
        self._cu_nums = np.array([c.device.cu_num for c in contests])
        self._winners = np.array([c.winner.kernel for c in contests], dtype=object)

    def kernels(self, contest, valid):
        distance = ((self._sizes - np.log2((contest.problem.M, *pair(contest)))) ** 2).sum(axis=1)
        distance += OTHER_DEVICE * (self._cu_nums != contest.device.cu_num)
        return [
            name for name in dict.fromkeys(self._winners[np.argsort(distance)]) if name in valid
        ]


def judge(contest, model, peer, space):
    family, problem, winner = contest.family.with_model(model), contest.problem, contest.winner
    listed, _ = family.kernels(problem, contest.device, space)
    entries = family.rank(problem, contest.device, space, len(listed)).entries
    kernels = [entry.candidate.kernel for entry in entries]
    (described,) = family.describe(problem, contest.device, [winner])
    return Result(
        contest,
        place(winner.kernel, kernels),
        place(winner.kernel, peer.kernels(contest, set(kernels))),
        np.log(described.estimate_us / contest.times_us[winner]),
    )


def held_out(by_file, heats, space, is_left_out):
    for file, contests in by_file.items():
        if left_out := list(filter(is_left_out, contests)):
            kept = [heat for heat in heats[file] if not is_left_out(heat.contest)]
            model, peer = refit.fit(kept), Neighbours([heat.contest for heat in kept])
            yield from (judge(contest, model, peer, space) for contest in left_out)


def folds(contests):
    """Each tells whether it holds a contest. One shuffle alone moves a figure by a point or two."""
    pairs = sorted(set(map(pair, contests)))
    for seed in range(SHUFFLES):
        random.Random(seed).shuffle(pairs)
        for fold in range(FOLDS):
            yield functools.partial(has_pair, set(pairs[fold::FOLDS]))


def has_pair(pairs, contest):
    return pair(contest) in pairs


def is_rowwise_on_gfx942(contest):
    return contest.device.gfx == "gfx942" and isinstance(contest.family, RowwiseGemm)


def share(results, ranker, top):
    """With a 95% interval from resampling whole pairs, since one pair's rows go together."""
    by_pair = grouped(results, lambda result: pair(result.contest)).values()
    hits = np.array([sum(getattr(r, ranker) <= top for r in rows) for rows in by_pair])
    sizes = np.array([len(rows) for rows in by_pair])
    draws = np.random.default_rng(0).integers(len(sizes), size=(RESAMPLES, len(sizes)))
    low, high = np.percentile(hits[draws].sum(axis=1) / sizes[draws].sum(axis=1), [2.5, 97.5])
    return f"{100 * hits.sum() / sizes.sum():.1f} ({100 * low:.0f}-{100 * high:.0f})"


def report(title, results):
    pairs = {pair(result.contest) for result in results}
    error = np.expm1(np.median([abs(result.time_error) for result in results]))
    rows = len({id(result.contest) for result in results})
    print(f"{title}: {rows:,} rows, {len(pairs)} pairs, median error in time {error:.0%}")
    for ranker in ("ours", "neighbours"):
        cells = (f"top {top}: {share(results, ranker, top):15}" for top in TOPS)
        print(f"    {ranker:11}", *cells, flush=True)


def ranking_ms(space):
    """CPU time to rank one more shape of the largest space."""
    shapes = [
        Gemm(M=2**power, N=1280, K=8192, dtype="int8", scale="rowwise") for power in range(15)
    ]
    device = CARDS["mi300x"]
    (family,) = registry.families_for(shapes[0], device, ["ck"])
    family.rank(shapes[0], device, space, 8)
    start = time.process_time()
    for shape in shapes:
        family.rank(shape, device, space, 8)
    return 1e3 * (time.process_time() - start) / len(shapes)


def main():
    if not (DATA / "aiter-tables").is_dir():
        print(f"Ranking: skipped, since {DATA / 'aiter-tables'} is absent")
        return
    space = read_space(DATA / "aiter-kernel-lists.csv")
    rows = read_sources([DATA / "aiter-tables"]).rows()
    print(f"Percent of AMD's winners in the top places, over {SHUFFLES} x {FOLDS} folds of pairs")
    contests = contests_of(rows)
    by_file = grouped(contests, lambda contest: contest.family.model_file)
    by_file = {file: refit.sampled(own) for file, own in by_file.items()}
    heats = {file: heats_of(own, space.kernels) for file, own in by_file.items()}
    without = functools.partial(held_out, by_file, heats, space)
    results = [result for fold in folds(contests) for result in without(fold)]
    for title, found in grouped(results, lambda r: r.contest.family.title).items():
        report(title, found)
        by_device = grouped(found, lambda r: r.contest.device.folder)
        for device, part in sorted(by_device.items()) if len(by_device) > 1 else ():
            report(f"  on {device}", part)
    unseen = list(without(is_rowwise_on_gfx942))
    report("Rowwise and batched on gfx942, with none of those rows in the fit", unseen)
    print(f"Ranking one rowwise shape: {ranking_ms(Space()):.1f} ms; AITER's list alone: ", end="")
    print(f"{ranking_ms(space):.1f} ms")


if __name__ == "__main__":
    main()
