"""Wall time to a tuned table from empty caches, against `triton.autotune` on the same space.

The peer would take hours, so it runs a random sample of two shapes' candidates. Its costs for
each compile and each timing are then scaled to the whole space, sharing compiles between shapes.
"""

import os
import random
import statistics
import tempfile
import time

from benchmarks import common
from tuner.kernels.space import Space

SHAPES = common.gemms("bf16", (1, 16, 64, 256, 1024, 4096))
SAMPLED = (SHAPES[1], SHAPES[16])
BATCHES, BATCH = 3, 12


def peer_costs(device, family):
    """Seconds for each compile and each timing, from each batch of the sample."""
    import torch

    from benchmarks.autotuned import autotuned_gemm

    costs = []
    for problem in SAMPLED:
        space = [entry.candidate for entry in family.rank(problem, device, Space(), None).entries]
        distinct = {
            family.recipes(problem, device, c)[0].digest: c
            for c in random.Random(0).sample(space, 200)
        }
        sample = list(distinct.values())
        x, w = (torch.randn(n, problem.K, device="cuda").bfloat16() for n in (problem.M, problem.N))
        autotuned_gemm(problem, device, sample[-2:])(x, w)  # start-up is not held against the peer
        for start in range(0, BATCHES * BATCH, BATCH):
            seconds = []
            for _ in ("cold", "compiled"):
                began = time.perf_counter()
                autotuned_gemm(problem, device, sample[start : start + BATCH])(x, w)
                seconds.append((time.perf_counter() - began) / BATCH)
            costs.append((seconds[0] - seconds[1], seconds[1]))
    return costs


def our_seconds(shapes):
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TUNE_CACHE": f"{empty}/kernels", "TRITON_CACHE_DIR": f"{empty}/triton"}
        return common.tune(shapes, f"{empty}/results", environment=caches)[0]


def main():
    jobs = {"one shape": [[shape] for shape in SAMPLED], "24 shapes": [SHAPES, SHAPES]}
    ours = {label: [our_seconds(shapes) for shapes in runs] for label, runs in jobs.items()}

    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="tune-bench-")
    from benchmarks.autotuned import FAMILY
    from tuner.gpu.device import Gpu

    device = Gpu(0).device
    costs = peer_costs(device, FAMILY)
    compile_s, timing_s = (statistics.mean(column) for column in zip(*costs, strict=True))
    print(f"{device.card}: the peer takes {compile_s:.3f} s a compile, {timing_s:.3f} s a timing")
    for label, runs in jobs.items():
        ratios = []
        for shapes, seconds in zip(runs, ours[label], strict=True):
            space = [
                (p, e.candidate)
                for p in shapes
                for e in FAMILY.rank(p, device, Space(), None).entries
            ]
            kernels = len({(p.series, c.kernel, c.split_k > 1) for p, c in space})
            ratios += [(kernels * each[0] + len(space) * each[1]) / seconds for each in costs]
            print(
                f"  {label}: ours {seconds:.1f} s; peer, scaled to {len(space):,} candidates of "
                f"{kernels:,} kernels, {kernels * compile_s + len(space) * timing_s:,.0f} s"
            )
        print(f"{label}: {common.geomean(ratios, '{:.0f}x')} less time")


if __name__ == "__main__":
    main()
