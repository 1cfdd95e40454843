"""bf16 GEMM against Inductor's max-autotune: the time to tune, and the speed of the result.

Both start from empty caches. Ours is the whole command. Inductor's time is that of its first calls
alone, without the start of its process.
"""

import os
import tempfile
import time

from benchmarks import common

SIZES = (1, 16, 64, 256, 2048, 8192)
GROUPS = {"M = 1": (1,), "M = 16 and 64": (16, 64), "M = 256 to 8,192": (256, 2048, 8192)}


def main():
    problems = common.gemms("bf16", SIZES, common.NEW_WEIGHTS)
    empty = tempfile.mkdtemp(prefix="inductor-", dir=common.RESULTS)
    for name in ("TUNE_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[name] = f"{empty}/{name}"
    our_seconds, outcomes = common.tune(problems, f"{empty}/results")

    import torch

    import tuner
    from tuner.gpu.device import Gpu
    from tuner.measure.bench import Setup

    gpu = Gpu(0)
    gpu.activate()
    tuner.configure(f"{empty}/results")
    torch._dynamo.config.recompile_limit = len(problems) + 1
    # Both run in our graphs, which leaves Inductor's own nothing to add.
    peer = torch.compile(lambda x, w: x @ w.T, mode="max-autotune-no-cudagraphs", dynamic=False)
    peer_seconds, speeds = 0, {}
    for problem, outcome in zip(problems, outcomes, strict=True):
        setup = Setup(problem, gpu)
        start = time.perf_counter()
        peer(*setup.inputs[:2])
        gpu.synchronize()
        peer_seconds += time.perf_counter() - start
        launches = [lambda _, *t: tuner.gemm(*t[:2]), lambda _, *t: peer(*t[:2])]
        ours_us, peer_us = common.head_to_head(setup, launches)
        speeds[problem] = peer_us / ours_us
        winner = outcome["row"]["kernelName"]
        print(f"  {problem}: {ours_us:.2f} us by {winner}, Inductor {peer_us:.2f} us", flush=True)
    print(
        f"{gpu.device.card}: tuned in {our_seconds:.1f} s, Inductor in {peer_seconds:.0f} s: "
        f"{peer_seconds / our_seconds:.1f}x sooner"
    )
    for label, sizes in GROUPS.items():
        ratios = [speed for problem, speed in speeds.items() if problem.M in sizes]
        print(f"{label}: {common.geomean(ratios)} Inductor's speed, worst {min(ratios):.3f}x")


if __name__ == "__main__":
    main()
