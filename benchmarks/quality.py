"""The guided winner against the exhaustive one, timed again head to head."""

import statistics
import tempfile

from benchmarks import common
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm

SHAPES = [
    *common.gemms("bf16", (1, 32, 128), [(5120, 3200)]),
    *common.gemms("int8", (16, 96, 512, 2048), [(6144, 4096)]),
    *(Gemm(M=M, N=3072, K=1536, dtype="fp8", scale="block") for M in (8, 128, 1024)),
    *common.moes((16, 512)),
]


def main():
    found = {}
    for mode in ("guided", "exhaustive"):
        folder = tempfile.mkdtemp(prefix=f"{mode}-", dir=common.RESULTS)
        # Without the vendor's kernel, which would hide a poor search wherever it wins.
        _, found[mode] = common.tune(SHAPES, folder, "--mode", mode, "--backend=triton")

    from tuner.gpu.device import Gpu
    from tuner.measure.bench import Setup

    gpu = Gpu(0)
    gpu.activate()
    scores = {"gemm": [], "moe": []}
    for problem, *outcomes in zip(SHAPES, found["guided"], found["exhaustive"], strict=True):
        problem = problem.lookup_shape(gpu.device)
        winners = [
            Candidate("triton", o["row"]["kernelName"], int(o["row"]["split_k"])) for o in outcomes
        ]
        launches = [common.load(problem, gpu, winner) for winner in dict.fromkeys(winners)]
        times = common.head_to_head(Setup(problem, gpu), launches)
        scores[problem.op].append((times[-1] / times[0], outcomes[0]["timed"]))
        print(f"  {times[-1] / times[0]:6.1%} {problem}: {' against '.join(map(str, winners))}")
    for op, own in scores.items():
        shares, timed = zip(*own, strict=True)
        print(
            f"{gpu.device.card}, {op}: {common.geomean(shares, '{:.1%}')} of the exhaustive best, "
            f"worst {min(shares):.1%}, {statistics.mean(timed):.1f} timed a shape"
        )


if __name__ == "__main__":
    main()
