"""Tunes vLLM's Triton MoE, and times the result and `tuner.moe` against vLLM's own configs.

It needs an NVIDIA GPU and vLLM. The layers were not used to develop the search or our kernels.
benchmarks/moe.md has the method. A whole run is long, so you can name the layers to measure:

    python -m benchmarks.triton_moe Qwen3 GLM
"""

import contextlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tuner
from benchmarks import common, real_vllm
from tuner.backends.triton.moe import STAGES
from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import Failure
from tuner.executors.local import LocalExecutor
from tuner.gpu.device import Gpu
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.bench import Setup
from tuner.ops import moe_workload
from tuner.ops.moe import Moe
from tuner.tables.store import Tables
from tuner.triton_moe.backend import moe as servers_moe
from tuner.triton_moe.configs import kernel_name
from tuner.triton_moe.servers import VLLM
from tuner.triton_moe.sizes import LAST_SERVED, TUNED_SIZES

COLUMNS = ("model_dim", "inter_dim", "experts", "topk", "dtype", "scale")
LAYERS = {
    name: Moe(tokens=1, preshuffle=False, **dict(zip(COLUMNS, sizes, strict=True)))
    for name, sizes in {
        "Mixtral-8x22B, TP8": (6144, 2048, 8, 2, "bf16", "none"),
        "Qwen3-30B-A3B, TP2": (2048, 384, 128, 8, "bf16", "none"),
        "GLM-4.5-Air, TP2": (4096, 704, 128, 8, "fp8", "rowwise"),
        "MiniMax-M2, TP4": (3072, 384, 256, 8, "fp8", "block"),
    }.items()
}
TUNED = [size for size in TUNED_SIZES if size <= 8192]
BETWEEN = [size for size in LAST_SERVED if size < 8192 and size not in TUNED]
SAMPLED = (16, 256, 4096)
CHECKED = (16, 4096)
DISPATCHED = (1, 4, 16, 64, 256, 1024, 4096, 8192)

# The grid of vLLM's benchmarks/kernels/benchmark_moe.py on NVIDIA, and the sizes that it tunes.
GRID_AXES = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
GRID = [dict(zip(GRID_AXES, row, strict=True)) for row in itertools.product(*GRID_AXES.values())]
GRID_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
# That script replays a graph of 10 calls 25 times, for each config and size.
CALLS_PER_GRID_POINT = 250
SAMPLE = random.Random(0).sample(GRID, 64)


VLLM_STAGES = servers_moe.LAYERS[VLLM].stages


def tune_and_export(layer, folder):
    """Returns the seconds from empty caches to an export in `folder`."""
    caches = {"TUNE_CACHE": str(folder / "cache"), "TRITON_CACHE_DIR": str(folder / "triton")}
    start = time.perf_counter()
    problems = [layer.resized(size) for size in TUNED]
    common.tune(problems, folder / "results", "--for", "vllm-moe", environment=caches)
    export = [sys.executable, "-m", "tuner", "export", "--to", "vllm-moe"]
    subprocess.run(
        [*export, "--results", folder / "results", "-o", folder / "export"],
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - start


def contenders(layer, device, folder):
    """Returns the configs of vLLM's heuristic, of its shipped file, and of our export."""
    file = folder / "export/vllm-moe" / VLLM.file_name(layer, device, 1)
    exported = json.loads(file.read_text())
    return {
        "default": VLLM.default_config(layer, device),
        "shipped": VLLM.existing_configs(layer, device)[0],
        "tuned": exported[min(exported, key=lambda key: abs(int(key) - layer.tokens))],
    }


class Kernels:
    """Compiles on all cores, and loads the two GEMMs of vLLM or of `tuner.moe`."""

    def __init__(self, gpu, executor):
        self.gpu, self.device, self.compile_s = gpu, gpu.device, {}
        compilers = [self._timed(compiler) for compiler in executor.compilers]
        self.builder = Builder(KernelCache(), compilers, executor.memory_bytes)

    def _timed(self, compiler):
        def compile_batch(batch):
            start = time.perf_counter()
            outcome = compiler(batch)
            self.compile_s[batch[0].digest] = time.perf_counter() - start
            return outcome

        return compile_batch

    def vllm_parts(self, layer, config):
        kernel = Candidate(servers_moe.BACKEND, kernel_name(VLLM, layer, self.device, [config]))
        return [(layer.stage_problem(stage, config["BLOCK_SIZE_M"]), kernel) for stage in (1, 2)]

    def order(self, layer, config, priority=0):
        """Returns the future builds of vLLM's two GEMMs, and then that of the pairs' numbering."""
        parts = self.vllm_parts(layer, config)
        first, second = (VLLM_STAGES.recipes(stage, self.device, kernel) for stage, kernel in parts)
        return self.builder.submit([first[0], second[0], first[1]], priority)

    def compiles(self, layer, config):
        return not any(isinstance(build.result(), Failure) for build in self.order(layer, config))

    def seconds_to_compile(self, layer, config):
        parts = self.vllm_parts(layer, config)
        recipes = (VLLM_STAGES.gemm_recipe(stage, self.device, kernel) for stage, kernel in parts)
        return sum(self.compile_s.get(recipe.digest, 0) for recipe in recipes)

    def vllm_gemms(self, layer, config, topk_weights, topk_ids):
        """Returns the two launches, and the sorted pairs that both take."""
        *builds, numbering = (future.result() for future in self.order(layer, config))
        parts = self.vllm_parts(layer, config)
        routed = moe_workload.sort_pairs(parts[0][0], topk_ids, topk_weights)
        number = servers_moe.load_numbering(parts[0][0], self.gpu, numbering)
        launches = [
            VLLM_STAGES.load_gemm(stage, self.gpu, kernel, build)
            for (stage, kernel), build in zip(parts, builds, strict=True)
        ]
        return launches, number(topk_ids.new_empty, *routed)

    def our_gemms(self, layer, topk_weights, topk_ids):
        """Returns the same for the row of `tuner.moe`. Our first GEMM includes the activation."""
        (row,) = Tables(common.RESULTS).series(layer, self.device).at(layer.tokens)
        assert row["backend"] == "triton", f"torch won {layer}, so tuner.moe has no GEMMs to time"
        parts = registry.family_of(layer, self.device, row.candidate).parts(layer, row.candidate)
        launches = []
        for stage, kernel in parts:
            (build,) = self.builder.submit(STAGES.recipes(stage, self.device, kernel)[:1])
            launches.append(STAGES.load_product(stage, self.gpu, kernel, build.result()))
        return launches, moe_workload.sort_pairs(parts[0][0], topk_ids, topk_weights)


def time_size(layer, kernels, configs, sample):
    """Returns the microseconds of each contender at one size."""
    setup = Setup(layer, kernels.gpu)
    x, w1, _, *routes = setup.inputs[:5]
    inter = torch.randn((layer.tokens * layer.topk, layer.inter_dim), device=x.device)
    activations = [moe_workload.quantise(layer, values, w1.dtype) for values in (x, inter)]

    def both(launches, routed):
        def launch(empty, x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, _):
            launches[0](empty, *activations[0], w1, w1_scale, *routed)
            return launches[1](empty, *activations[1], w2, w2_scale, *routed)

        return launch

    def in_vllm(config):
        return both(*kernels.vllm_gemms(layer, config, *routes))

    launches, of_sample = {name: in_vllm(config) for name, config in configs.items()}, {}
    if sample:
        drawn = [in_vllm(config) for config in sample]
        screened = sorted((setup.timer(launch)(), at) for at, launch in enumerate(drawn))
        of_sample["sample mean"] = statistics.mean(time_us for time_us, _ in screened)
        launches |= {f"sample {at}": drawn[at] for _, at in screened[:3]}
    if layer.tokens in DISPATCHED:
        launches["our GEMMs"] = both(*kernels.our_gemms(layer, *routes))
        launches["our layer"] = lambda empty, *inputs: tuner.moe(*inputs[:7])
    times = dict(zip(launches, common.head_to_head(setup, list(launches.values())), strict=True))
    if leaders := [times.pop(name) for name in list(times) if name.startswith("sample")]:
        of_sample["sample best"] = min(leaders)
    return times | of_sample


def grid_seconds(compile_s, running_share, times):
    """Scales the sample up to the grid. It leaves out the script's other kernels and its host."""
    nearest = (min(SAMPLED, key=lambda s: max(s / size, size / s)) for size in GRID_SIZES)
    running_s = sum(times[size]["sample mean"] for size in nearest) * CALLS_PER_GRID_POINT / 1e6
    return len(GRID) * (compile_s + running_share * running_s)


def measure_layer(name, kernels, folder, tuning_s):
    layer, times = LAYERS[name], {}
    for size, config in itertools.product(SAMPLED, SAMPLE):
        kernels.order(layer.resized(size), config)
    sample = [config for config in SAMPLE if kernels.compiles(layer.resized(256), config)]
    print(f"\n{name} on {kernels.device.card}, in microseconds")
    for size in sorted(TUNED + BETWEEN):
        shape, drawn = layer.resized(size), sample if size in SAMPLED else []
        times[size] = time_size(shape, kernels, contenders(shape, kernels.device, folder), drawn)
        print(f"{size:5}", ", ".join(f"{key} {us:.1f}" for key, us in times[size].items()))
    compile_s = statistics.median(kernels.seconds_to_compile(layer.resized(256), c) for c in SAMPLE)
    grid_s = grid_seconds(compile_s, len(sample) / len(SAMPLE), times)
    print(
        f"Tuned in {tuning_s:.1f} s. vLLM's grid: {grid_s / 60:.0f} min, {grid_s / tuning_s:.0f}x"
    )
    return times


def summarise(every_layer):
    def line(label, sizes, peer, ours):
        ratios = [t[size][peer] / t[size][ours] for t in every_layer for size in t if size in sizes]
        spread = f"{min(ratios):.3f}x to {max(ratios):.2f}x"
        print(f"{label}: {common.geomean(ratios, '{:.3f}x')}, from {spread}")

    for peer in ("default", "shipped"):
        line(f"Tuned sizes against {peer}", TUNED, peer, "tuned")
        line(f"Sizes between against {peer}", BETWEEN, peer, "tuned")
    line("Against the sample's best", SAMPLED, "sample best", "tuned")
    for peer, ours in itertools.product(("shipped", "tuned"), ("our GEMMs", "our layer")):
        line(f"{ours} against vLLM's {peer} GEMMs", DISPATCHED, peer, ours)


def main():
    prefixes = tuple(sys.argv[1:]) or ("",)
    layers = {name: layer for name, layer in LAYERS.items() if name.startswith(prefixes)}
    if not layers:
        sys.exit(f"error: no such layer; name the start of one of these: {'; '.join(LAYERS)}")
    folders = {name: Path(tempfile.mkdtemp(dir=common.RESULTS)) for name in layers}
    tuning_s = {name: tune_and_export(layers[name], folders[name]) for name in layers}
    shapes = [layer.resized(size) for layer in layers.values() for size in DISPATCHED]
    common.tune(shapes, common.RESULTS, "--backend", "triton")
    gpu = Gpu(0)
    gpu.activate()
    tuner.configure(common.RESULTS)
    with contextlib.closing(LocalExecutor()) as executor:
        kernels = Kernels(gpu, executor)
        summarise([measure_layer(n, kernels, folders[n], tuning_s[n]) for n in layers])
    for name, layer in layers.items():
        check_in_vllm(layer, gpu, folders[name])


def check_in_vllm(layer, gpu, folder):
    """vLLM's loader must pick the configs that were timed, and its launcher must be right."""
    for size in TUNED + BETWEEN:
        shape = layer.resized(size)
        timed = contenders(shape, gpu.device, folder)
        assert real_vllm.loaded_config(shape, None) == timed["shipped"], shape
        assert real_vllm.loaded_config(shape, folder / "export") == timed["tuned"], shape
        if size in CHECKED:
            verdict = real_vllm.check(shape, gpu, timed["tuned"])
            assert verdict.passed, verdict
    print(f"vLLM loads our file for {layer.experts} x {layer.inter_dim}, and its results are right")


if __name__ == "__main__":
    main()
