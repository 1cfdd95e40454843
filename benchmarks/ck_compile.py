"""What a model's CK table costs to compile: python -m benchmarks.ck_compile [PART] [--base DIR]

`samples` really compiles a few kernels, here and in DIR, which is a checkout of commit 4501a1b. It
takes about 15 CPU minutes, and rewrites `data/compile-costs.csv`. `models`, the default, compiles
nothing. It fits costs to that file, and simulates whole runs with them.
"""

import argparse
import csv
import heapq
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from scipy import optimize

from benchmarks.ranking import DATA
from tuner.backends.ck.gemm_rowwise import FAMILIES
from tuner.devices import CARDS
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import read_space
from tuner.ops.gemm import Gemm

HERE = Path(__file__).parent
COSTS_FILE = HERE / "data/compile-costs.csv"
COLUMNS = ("sample", "tree", "way", "kind", "kernels", "elements", "repeated", "cpu_s", "code")
SAMPLES = ("small", "medium", "large", "four small", "two variants", "block scale", "moe stage 1")
WAYS = {"ours": ("real",), "4501a1b": ("real", "draft")}
AITER_SAMPLES = 6
# AITER's tuner launches each kernel 5 times to warm up, and 101 times to time it.
AITER_LAUNCHES = 106
GPUS, CORES = 8, (16, 128)
(ROWWISE,), DEVICE = FAMILIES, CARDS["mi300x"]

LLAMA = ("llama-70b", "--dtype", "fp8", "--tp", "8")
SECOND_MODEL = ("llama-405b", "--dtype", "fp8", "--tp", "8")
DEEPSEEK = ("deepseek-v3", "--tp", "8")


def run_in(tree, cache, *arguments):
    """Runs Python with the `tuner` of a checkout, and returns what it prints."""
    variables = {"PYTHONPATH": str(tree), "TUNE_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=tree, env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def aiters_list():
    """Returns the rowwise kernels that AITER's tuner builds, whatever the shapes."""
    problem = Gemm(M=256, N=8192, K=8192, dtype="fp8")
    names = read_space(DATA / "aiter-kernel-lists.csv").kernels
    return {
        name: ROWWISE.recipes(problem, DEVICE, Candidate("ck", name))[0]
        for name in names
        if ROWWISE.owns(problem, name)
    }


def measure_samples(trees):
    """Builds each sample in all ways at once, so that the machine's load slows them alike."""
    listed = list(aiters_list())
    spread = [
        listed[(2 * n + 1) * len(listed) // (2 * AITER_SAMPLES)] for n in range(AITER_SAMPLES)
    ]
    rounds = [[(s, tree, way) for tree in WAYS for way in WAYS[tree]] for s in SAMPLES]
    rounds += [[(name, "4501a1b", "aiter")] for name in spread]
    rows = []
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor() as threads:

        def measure(sample, tree, way):
            cost = run_in(trees[tree], cache, HERE / "compiling/one_build.py", sample, way)
            return {"sample": sample, "tree": tree, "way": way} | json.loads(cost)

        measure("small", "ours", "real")  # precompiles the headers, which a cache does only once
        for jobs in rounds:
            rows += threads.map(measure, *zip(*jobs, strict=True))
    with COSTS_FILE.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def stored_samples(**wanted):
    with COSTS_FILE.open(newline="") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def fit_costs(tree, way):
    """Returns, for each kind of kernel, the seconds for each of the sizes in `tiles.sizes_of`."""

    def relative_sizes(rows):
        sizes = [
            (1, int(row["kernels"]), int(row["elements"]), int(row["repeated"])) for row in rows
        ]
        return np.array(sizes) / [[float(row["cpu_s"])] for row in rows]

    gemms = relative_sizes(stored_samples(tree=tree, way=way, kind="gemm"))
    gemm = optimize.nnls(gemms, np.ones(len(gemms)))[0]
    stages = stored_samples(tree=tree, way=way, kind="moe")
    moe = gemm / np.mean(relative_sizes(stages) @ gemm) if stages else gemm
    # The kernels that sort and quantise are assumed to take 3 s.
    return {"gemm": gemm.tolist(), "moe": moe.tolist(), "glue": [3, 0, 0, 0]}


def print_samples():
    print("CPU seconds of real builds, from", COSTS_FILE.name)
    for ours in stored_samples(tree="ours", way="real"):
        (base,) = stored_samples(tree="4501a1b", way="real", sample=ours["sample"])
        ratio = float(base["cpu_s"]) / float(ours["cpu_s"])
        code = "the same" if ours["code"] == base["code"] else "DIFFERENT"
        print(f"  {ours['sample']}: {ours['cpu_s']}, 4501a1b {base['cpu_s']}: {ratio:.2f}x,", code)


def shapes_of(model, folder, only_fp8):
    """Writes a model's shape list, and returns its path."""
    command = ("-m", "tuner", "shapes", *model, "--target", "mi300x")
    header, *lines = run_in(HERE.parent, folder, *command).splitlines()
    kept = [line for line in lines if ",fp8," in line or not only_fp8]
    path = Path(folder, f"{model[0]}.csv")
    path.write_text("\n".join([header, *kept]))
    return path


def simulate(name, tree, cache, cores, shapes):
    """Prints what one simulated run compiled, how long it took, and what it found."""
    costs = json.dumps({way: fit_costs(name, way) for way in WAYS[name]})
    run = json.loads(run_in(tree, cache, HERE / "compiling/simulated_run.py", costs, cores, shapes))
    are_drafts = [build["is_draft"] for batch in run["batches"] for build in batch["builds"]]
    cpu_s = sum(batch["cost_s"] for batch in run["batches"])
    used = {b for own in run["timed"].values() for each in own.values() for b in each["builds"]}
    wasted = (b for b in run["batches"] if used.isdisjoint(each["digest"] for each in b["builds"]))
    unused_s = sum(batch["cost_s"] for batch in wasted)
    timed = [list(candidates.values()) for candidates in run["timed"].values()]
    # A MoE layer's stages are timed as shapes of their own, but only the layer has a winner.
    finished = [list(own.values()) for shape, own in run["timed"].items() if "'stage'" not in shape]
    winners_us = np.array([min(each["us"] for each in own if each["real"]) for own in finished])
    loss = np.mean(winners_us / [min(each["us"] for each in own) for own in finished]) - 1
    print(
        f"  {name}, {cores} cores: {run['wall_s']:,.0f} s in all, {cpu_s:,.0f} CPU s",
        f"({unused_s:,.0f} for builds that were not timed);",
        f"{are_drafts.count(False)} real builds, {sum(are_drafts)} drafts;",
        f"{sum(map(len, timed)):,} timed, winners {statistics.geometric_mean(winners_us):.2f} us,",
        f"lost to drafts {loss:.2%}",
        flush=True,
    )


def print_aiters_way(shapes):
    """Prints the cost of AITER's way: building its whole list, and then timing all of it.

    The estimate assumes the best order, which is the longest compile first.
    """
    file_s, kernel_s, element_s, _ = fit_costs("4501a1b", "aiter")["gemm"]
    listed = aiters_list()
    costs_s = [file_s + kernel_s + element_s * recipe.elements for recipe in listed.values()]
    candidates, sweep_us = [Candidate("ck", name) for name in listed], 0
    for row in csv.DictReader(shapes.read_text().splitlines()):
        problem = Gemm(**{size: int(row[size]) for size in "MNK"}, dtype="fp8")
        entries = ROWWISE.describe(problem, DEVICE, candidates)
        sweep_us += AITER_LAUNCHES * sum(entry.estimate_us for entry in entries)
    for cores in CORES:
        ends_s = [0] * cores
        for cost_s in sorted(costs_s, reverse=True):
            heapq.heapreplace(ends_s, ends_s[0] + cost_s)
        wall_s = max(ends_s) + sweep_us / 1e6 / GPUS
        print(f"  AITER's way, {cores} cores: {sum(costs_s):,.0f} CPU s, {wall_s:,.0f} s in all")


def simulate_models(trees):
    print(f"A simulation of {GPUS} GPUs, from the sampled costs. No GPU and no compiler ran.")
    with tempfile.TemporaryDirectory() as folder:
        for model, only_fp8 in ((LLAMA, True), (SECOND_MODEL, True), (DEEPSEEK, False)):
            shapes = shapes_of(model, folder, only_fp8)
            print(" ".join(model) + (", after Llama" if model is SECOND_MODEL else ""))
            if only_fp8 and DATA.is_dir():
                print_aiters_way(shapes)
            for name, tree in trees.items():
                for cores in CORES:
                    cache = Path(folder, f"{name}-{cores}-{'dense' if only_fp8 else 'moe'}")
                    simulate(name, tree, cache, cores, shapes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("samples", "models"), default="models")
    parser.add_argument("--base", type=Path, metavar="DIR", help="a checkout of commit 4501a1b")
    arguments = parser.parse_args()
    trees = {"ours": HERE.parent}
    if arguments.base:
        trees["4501a1b"] = arguments.base.absolute()
    if arguments.part == "samples":
        if not arguments.base:
            parser.error("samples needs --base")
        measure_samples(trees)
    print_samples()
    if arguments.part == "models":
        simulate_models(trees)


if __name__ == "__main__":
    main()
