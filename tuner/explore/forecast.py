"""Forecasts how long an exhaustive run will take, from a sample of its kernels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tuner.build.cache import KernelCache
from tuner.devices import Device
from tuner.explore.spaces import Families, FamilySpace, family_spaces
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.problem import Problem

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
            f"An exhaustive run times {self.candidates:,} candidates, and compiles about "
            f"{self.builds:,} builds, {cores} at a time. It is likely to take "
            f"{_rough_duration(self.seconds(cores, gpus))}."
        )


def forecast(families: Mapping[Problem, Families], device: Device, space: Space) -> Forecast:
    """Estimates the work of an exhaustive run, by scaling up from a few of its shapes.

    Shapes that differ only in size are assumed to share their builds.
    """
    problems = list(families)
    sample = problems[:: math.ceil(len(problems) / SAMPLED_SHAPES)]
    candidates = builds = compile_cpu_s = gpu_s = 0.0
    for problem in sample:
        for offered in family_spaces(families[problem], problem, device, space):
            if count := offered.pairs.count_valid:
                new_builds, each_s, mean_us = _sample_kernels(offered, device)
                candidates += count
                builds += new_builds
                compile_cpu_s += new_builds * each_s
                gpu_s += count * (TRIAL_S + LAUNCHES_IN_A_TRIAL * mean_us / 1e6)
    for_shapes = len(problems) / len(sample)
    for_series = len({(problem.op, problem.series) for problem in problems}) / len(sample)
    return Forecast(
        candidates=round(candidates * for_shapes),
        builds=round(builds * for_series),
        compile_cpu_s=compile_cpu_s * for_series,
        gpu_s=gpu_s * for_shapes,
    )


def _sample_kernels(offered: FamilySpace, device: Device) -> tuple[float, float, float]:
    """Returns how many builds are lacking, a build's CPU seconds, and a launch's microseconds."""
    family, problem, pairs = offered
    usable = np.flatnonzero(pairs.is_valid.any(axis=1))
    sample = np.random.default_rng(0).permutation(usable)[:SAMPLED_KERNELS]
    k = pairs._replace(kernels=pairs.kernels[sample], is_valid=pairs.is_valid[sample]).as_grid()
    cache, lacking = KernelCache(), {}
    for kernel in k.records():
        name = family.names(problem).format(kernel)
        candidate = Candidate(family.backend, name, kernel["split_k"])
        recipe = family.recipes(problem, device, candidate)[0]
        if not cache.entry_path(recipe.digest, recipe.toolchain()).exists():
            lacking[recipe.digest] = recipe.compile_s
    mean_us = float(np.mean(family.estimate_us(k, problem, device)))
    each_s = sum(lacking.values()) / max(1, len(lacking))
    return len(lacking) * len(usable) / len(sample), each_s, mean_us


def _rough_duration(seconds: float) -> str:
    for unit, unit_s in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_s:
            return f"about {seconds / unit_s:,.0f} {unit}"
    return f"about {max(5, 5 * round(seconds / 5))} seconds"
