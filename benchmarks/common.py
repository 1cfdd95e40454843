"""What the GPU benchmarks share. Their GEMM shapes were not used to fit or develop the search."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scipy import stats

from tuner import csvfile
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

# Llama-8B's qkv and down projections at TP1, and Qwen3-32B's gate-up and down at TP8.
WEIGHTS = ((6144, 4096), (4096, 14336), (6400, 5120), (5120, 3200))
# Qwen2.5-7B's qkv and down projections, Mistral-Nemo's output, and Gemma-3-27B's gate-up at TP4.
NEW_WEIGHTS = ((4608, 3584), (3584, 18944), (5120, 4096), (10752, 5376))
ROUNDS = 15
# Set it to keep the tables between benchmarks, and between runs.
RESULTS = Path(os.environ.get("TUNE_BENCH_RESULTS") or tempfile.mkdtemp(prefix="tune-bench-"))


def gemms(dtype, sizes, weights=WEIGHTS):
    return [Gemm(M=M, N=N, K=K, dtype=dtype) for N, K in weights for M in sizes]


def moes(tokens):
    columns = ("model_dim", "inter_dim", "experts", "topk", "dtype", "scale")
    deepseek, mixtral = (7168, 256, 256, 8, "fp8", "block"), (4096, 1792, 8, 2, "bf16", "none")
    qwen3 = (2048, 768, 128, 8, "fp8", "rowwise")
    layers = [dict(zip(columns, layer, strict=True)) for layer in (deepseek, mixtral, qwen3)]
    return [Moe(tokens=count, **layer) for layer in layers for count in tokens]


def tune(problems, results, *flags, environment=None):
    """Runs the command as a user does. Returns its wall time and its JSON."""
    records = [{"op": problem.op, **problem.cells()} for problem in problems]
    columns = list(dict.fromkeys(name for record in records for name in record))
    with tempfile.TemporaryDirectory() as folder:
        shapes = Path(folder, "shapes.csv")
        shapes.write_text(csvfile.render(columns, records))
        command = [sys.executable, "-m", "tuner", "run", shapes, "--results", results, "--json"]
        start = time.perf_counter()
        done = subprocess.run(
            [*command, *flags], env=os.environ | (environment or {}), capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr[-2000:])
        return time.perf_counter() - start, json.loads(done.stdout)


def ensure_tuned(problems, device):
    from tuner.tables.store import Tables

    tables = Tables(RESULTS)
    tuned = (problem.lookup_shape(device) for problem in problems)
    if missing := [p for p in tuned if not tables.series(p, device).at(p.size)]:
        tune(missing, RESULTS)


def head_to_head(setup, launches):
    """Returns each launch's median microseconds over interleaved rounds, with cold weights."""
    timers, samples = [setup.timer(launch) for launch in launches], [[] for _ in launches]
    for done in range(ROUNDS):
        for timer, own in list(zip(timers, samples, strict=True))[:: 1 if done % 2 else -1]:
            own.append(timer())
    return [statistics.median(own) for own in samples]


def geomean(values, form="{:.2f}x"):
    """Formats the geometric mean of the values, with its 95% confidence interval."""
    logs = [math.log(value) for value in values]
    mean = statistics.mean(logs)
    reach = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    middle, low, high = (form.format(math.exp(mean + side * reach)) for side in (0, -1, 1))
    return f"{middle} ({low} to {high}, n={len(logs)})"


def load(problem, gpu, candidate):
    """Returns the launch of a candidate that a run has already compiled."""
    from tuner.build.cache import KernelCache
    from tuner.kernels import registry

    family = registry.family_of(problem, gpu.device, candidate)
    recipes = family.recipes(problem, gpu.device, candidate)
    builds = [KernelCache().get(recipe.digest, recipe.toolchain()) for recipe in recipes]
    return family.load(problem, gpu, candidate, builds)
