"""Forecasts how long `--mode exhaustive` will take, so that the run can say so before it starts.

A candidate is a kernel with a count of K splits, and such a run measures every valid candidate. A
build is one compile. The shapes that differ only in M form a series, and share their builds. The
forecast examines a few kernels of a few shapes, and scales their cost up.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tuner.build.cache import KernelCache
from tuner.devices import Device
from tuner.explore.spaces import Families, FamilySpace, family_spaces
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.values import counted

SAMPLED_SHAPES = 8
SAMPLED_KERNELS = 12
# One trial (load, check and time) costs `TRIAL_S`, plus `LAUNCHES_IN_A_TRIAL` launches.
TRIAL_S = 0.02
LAUNCHES_IN_A_TRIAL = 30


@dataclass(frozen=True)
class Forecast:
    """Holds the estimated work of an exhaustive run."""

    candidates: int
    builds: int
    """How many builds the cache lacks."""
    compile_cpu_s: float
    gpu_s: float

    def seconds(self, cores: int, gpus: int) -> float:
        """Returns the run's length. Compiling and timing overlap, so the longer one decides."""
        busy_cores = max(1, min(cores, self.builds))
        return max(self.compile_cpu_s / busy_cores, self.gpu_s / gpus)

    def sentence(self, cores: int, gpus: int) -> str:
        return (
            f"An exhaustive run times {counted(self.candidates, 'candidate')}, and compiles about "
            f"{counted(self.builds, 'build')}, {cores} at a time. It is likely to take "
            f"{_rough_duration(self.seconds(cores, gpus))}."
        )


class _FamilyCost(NamedTuple):
    """The cost of one family's kernels on one shape, as estimated from a sample of them."""

    new_builds: float
    """How many of the family's valid kernels the cache lacks."""
    compile_s: float
    """The mean CPU time of one of those builds."""
    launch_us: float
    """The mean estimated time of one launch."""


def forecast(families: Mapping[Problem, Families], device: Device, space: Space) -> Forecast:
    """Estimates the work of an exhaustive run, by scaling up from a few of its shapes.

    `families` gives the kernel families that would search each shape.
    """
    problems = list(families)
    step = math.ceil(len(problems) / SAMPLED_SHAPES)
    sample = problems[::step]
    candidates = builds = compile_cpu_s = gpu_s = 0.0
    for problem in sample:
        for family_space in family_spaces(families[problem], problem, device, space):
            count = family_space.pairs.count_valid
            if not count:
                continue
            cost = _sample_kernels(family_space, device)
            candidates += count
            builds += cost.new_builds
            compile_cpu_s += cost.new_builds * cost.compile_s
            gpu_s += count * (TRIAL_S + LAUNCHES_IN_A_TRIAL * cost.launch_us / 1e6)
    # Timing grows with the number of shapes, and compiling with the number of series.
    shape_scale = len(problems) / len(sample)
    series_scale = len({(problem.op, problem.series) for problem in problems}) / len(sample)
    return Forecast(
        candidates=round(candidates * shape_scale),
        builds=round(builds * series_scale),
        compile_cpu_s=compile_cpu_s * series_scale,
        gpu_s=gpu_s * shape_scale,
    )


def _sample_kernels(family_space: FamilySpace, device: Device) -> _FamilyCost:
    """Estimates a family's cost from a seeded random sample of its valid kernels."""
    family, problem, pairs = family_space
    # `pairs` is the (kernel, split) candidates. Its `is_valid` has a row for each kernel and a
    # column for each split, so `usable` indexes the kernels that are valid with some split.
    usable = np.flatnonzero(pairs.is_valid.any(axis=1))
    sample = np.random.default_rng(0).permutation(usable)[:SAMPLED_KERNELS]
    sampled_pairs = pairs._replace(kernels=pairs.kernels[sample], is_valid=pairs.is_valid[sample])
    grid = sampled_pairs.as_grid()
    cache = KernelCache()
    uncached_compile_s = {}  # keyed by digest, because several splits may share a build
    for kernel in grid.records():
        name = family.names(problem).format(kernel)
        candidate = Candidate(family.backend, name, kernel["split_k"])
        recipe = family.recipes(problem, device, candidate)[0]
        if not cache.entry_path(recipe.digest, recipe.toolchain()).exists():
            uncached_compile_s[recipe.digest] = recipe.compile_s
    uncached = len(uncached_compile_s)
    return _FamilyCost(
        new_builds=uncached * len(usable) / len(sample),
        compile_s=sum(uncached_compile_s.values()) / max(1, uncached),
        launch_us=float(np.mean(family.estimate_us(grid, problem, device))),
    )


def _rough_duration(seconds: float) -> str:
    """Returns text such as `about 3 hours`. Under two minutes, it rounds to five seconds."""
    for unit, unit_s in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_s:
            return f"about {seconds / unit_s:,.0f} {unit}"
    return f"about {max(5, 5 * round(seconds / 5))} seconds"
