"""How often the default search times a measured winner: python -m benchmarks.ranking

Each weight shape is searched with a model that was fitted without it, so its winners count as
proven only if they also won elsewhere. No kernel runs: each takes the time that is estimated.
"""

import dataclasses
import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tuner.devices import CARDS
from tuner.fit import refit
from tuner.fit.data import MeasuredShape, measured_shapes, ranking_groups, read_choices
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.space import Space, read_space
from tuner.ops.gemm import Gemm
from tuner.ops.moe import MoeStage
from tuner.search import strategy
from tuner.search.settings import DEFAULTS
from tuner.tabletools.sources import read_sources

DATA = Path(__file__).parents[2] / "shared/data"
FOLDS = 5
MAX_JUDGED_OF_A_WEIGHT = 12
RESAMPLES = 2000


class Result(NamedTuple):
    shape: MeasuredShape
    hits: dict[str, bool]
    time_error: float
    """The log of the winner's estimate over its measured time."""


def weight(shape):
    """Returns a key for a shape's weights, which both stages of a MoE layer share."""
    p = shape.problem
    return (p.model_dim, p.inter_dim) if isinstance(p, MoeStage) else (p.N, p.K)


def searched(family, problem, device):
    """Returns the candidates that a guided search times for this shape alone."""
    pool = family.rank(problem, device, Space(), DEFAULTS.pool).entries
    estimates = {entry.candidate: entry.estimate_us for entry in pool}
    most = DEFAULTS.timed_in_a_stage if isinstance(problem, MoeStage) else DEFAULTS.max_timed
    search = strategy.Guided(problem, device, {family: pool}, {}, DEFAULTS, most)
    tried = {}
    while batch := search.propose(tried):
        tried |= {candidate: estimates[candidate] for candidate in batch}
    return list(tried)


def judge(shape, model):
    problem, device, winner = shape.problem, shape.device, shape.winner
    family = shape.family.with_model(model)
    tried = searched(family, problem, device)
    unaided = searched(family.with_model(dataclasses.replace(model, proven=())), problem, device)

    def tile(candidate):
        return [getattr(family.parameters(problem, candidate), name) for name in family.tile_fields]

    hits = {
        "kernel": winner.kernel in (candidate.kernel for candidate in tried),
        "and split": winner in tried,
        "tile": tile(winner) in map(tile, tried),
        "kernel, if none were proven": winner.kernel in (candidate.kernel for candidate in unaided),
    }
    (described,) = family.describe(problem, device, [winner])
    return Result(shape, hits, np.log(described.estimate_us / shape.times_us[winner]))


def folds(shapes, listed):
    """Yields models that were fitted without some weights, each with shapes of such a weight."""
    shapes = refit.sampled(shapes)
    groups, rng = ranking_groups(shapes, listed), random.Random(0)
    weights = sorted(set(map(weight, shapes)))
    rng.shuffle(weights)
    for fold in range(min(FOLDS, len(weights))):
        left_out = set(weights[fold::FOLDS])
        model = refit.fit([group for group in groups if weight(group.shape) not in left_out])
        own = (shape for shape in shapes if weight(shape) in left_out)
        for alike in grouped(own, lambda shape: (title(shape), weight(shape))).values():
            most = MAX_JUDGED_OF_A_WEIGHT if alike[0].is_timed else len(alike)
            yield model, rng.sample(alike, min(most, len(alike)))


def title(shape):
    return f"{shape.family.title}, {'AMD' if shape.is_timed else 'Meta'}"


def share(results, name):
    """Formats the percentage of hits, with a 95% interval.

    The interval resamples whole weights, because the rows of one weight are not independent.
    """
    by_weight = grouped(results, lambda result: weight(result.shape)).values()
    hits = np.array([sum(result.hits[name] for result in rows) for rows in by_weight])
    sizes = np.array([len(rows) for rows in by_weight])
    draws = np.random.default_rng(0).integers(len(sizes), size=(RESAMPLES, len(sizes)))
    low, high = np.percentile(hits[draws].sum(axis=1) / sizes[draws].sum(axis=1), [2.5, 97.5])
    return f"{100 * hits.sum() / sizes.sum():.1f} ({100 * low:.0f}-{100 * high:.0f})"


def report(results):
    for name, found in grouped(results, lambda result: title(result.shape)).items():
        weights = {weight(result.shape) for result in found}
        error = np.expm1(np.median([abs(result.time_error) for result in found]))
        timing = f", median error in time {error:.0%}" if found[0].shape.is_timed else ""
        print(f"{name}: {len(found):,} rows, {len(weights)} weights{timing}")
        print("   ", "; ".join(f"{hit}: {share(found, hit)}" for hit in found[0].hits), flush=True)


def ranking_ms():
    """Measures the CPU time to rank one more shape of the largest space."""
    shapes = [Gemm(M=2**power, N=1280, K=8192, dtype="int8") for power in range(15)]
    device = CARDS["mi300x"]
    (family,) = registry.families_for(shapes[0], device, ["ck"])
    family.rank(shapes[0], device, Space(), 8)
    start = time.process_time()
    for shape in shapes:
        family.rank(shape, device, Space(), 8)
    return 1e3 * (time.process_time() - start) / len(shapes)


def shapes_by_model():
    shapes = measured_shapes(read_sources([DATA / "aiter-tables"]).rows())
    shapes += read_choices(DATA / "meta-rowwise-choices.csv", CARDS["mi300x"])
    return grouped(shapes, lambda shape: shape.family.model_file)


def main():
    if not (DATA / "aiter-tables").is_dir():
        print(f"Ranking: skipped, since {DATA / 'aiter-tables'} is absent")
        return
    listed = read_space(DATA / "aiter-kernel-lists.csv").kernels
    print(f"Percent of winners that the default search times, over {FOLDS} folds of weight shapes")
    for shapes in shapes_by_model().values():
        report([judge(shape, model) for model, own in folds(shapes, listed) for shape in own])
    print(f"Ranking one rowwise shape: {ranking_ms():.1f} ms")


if __name__ == "__main__":
    main()
