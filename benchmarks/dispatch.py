"""Device time of the dispatched calls against torch's own, in graphs, with cold weights."""

import tuner
from benchmarks import common
from tuner.gpu.device import Gpu
from tuner.kernels.candidate import Candidate
from tuner.measure.bench import Setup
from tuner.ops.attention import Attention
from tuner.ops.norm import Norm

DECODE = (1, 16, 64)
GROUPS = {
    "int8 GEMM, M up to 64": common.gemms("int8", DECODE),
    "fp8 GEMM, M up to 64": common.gemms("fp8", DECODE),
    "bf16 GEMM, M up to 64": common.gemms("bf16", DECODE),
    "bf16 GEMM, larger M": common.gemms("bf16", (256, 1024, 4096)),
    "RMSNorm with residual, small": [
        Norm(M=M, N=N, dtype="bf16", residual=True) for M in (1, 16, 512) for N in (4096, 8192)
    ],
    "RMSNorm with residual, large": [
        Norm(M=M, N=N, dtype="bf16", residual=True) for M in (8192, 16384) for N in (4096, 8192)
    ],
    "LayerNorm": [Norm(M=M, N=4096, dtype="bf16", norm="layer") for M in (1, 512, 8192)],
    "attention": [
        Attention(batch=2, heads=16, seq=seq, head_dim=size, dtype="bf16", causal=causal)
        for size, causal in ((128, True), (64, False))
        for seq in (128, 2048)
    ],
}


def dispatched(problem):
    def launch(empty, *inputs):
        if problem.op == "gemm":
            return tuner.gemm(*inputs[:5])
        if problem.op == "attention":
            return tuner.attention(*inputs[:3], causal=problem.causal)
        x, weight, bias, residual = inputs
        if problem.norm == "rms":
            return tuner.rms_norm(x, weight, residual=residual)
        return tuner.layer_norm(x, weight, bias, residual=residual)

    return launch


def main():
    gpu = Gpu(0)
    common.ensure_tuned([problem for group in GROUPS.values() for problem in group], gpu.device)
    tuner.configure(common.RESULTS)
    gpu.activate()
    print(gpu.device.card)
    for label, problems in GROUPS.items():
        ratios, shares = [], []
        for problem in (problem.with_device_defaults(gpu.device) for problem in problems):
            peer = common.load(problem, gpu, Candidate("vendor", "torch"))
            ours_us, peer_us = common.head_to_head(Setup(problem, gpu), [dispatched(problem), peer])
            ratios.append(peer_us / ours_us)
            shares.append(problem.roofline_us(gpu.device) / ours_us)
        print(
            f"{label}: {common.geomean(ratios)} torch's speed, worst {min(ratios):.2f}x; "
            f"{min(shares):.0%} to {max(shares):.0%} of the datasheet roofline"
        )
        print("  each:", *(f"{ratio:.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
