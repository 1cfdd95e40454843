"""Host time of `tuner.gemm` against the same kernel under `triton.autotune`."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import triton

import tuner
from benchmarks import common
from benchmarks.autotuned import FAMILY
from tuner.backends.triton.recipe import kernel_module
from tuner.gpu.device import Gpu
from tuner.ops.gemm import Gemm
from tuner.tables.store import Tables

# So small that the GPU keeps up, and the host's time is all that is measured.
PROBLEM = Gemm(M=16, N=256, K=256, dtype="bf16")
CALLS = 500


def autotuned(recipe):
    constants = dict(recipe.constants)
    # With one config, Triton would skip its look-up.
    configs = [triton.Config(constants, recipe.warps, recipe.stages) for _ in range(2)]
    kernel = triton.autotune(configs, key=["M"])(kernel_module("gemm").gemm)

    def call(x, w):
        (M, _), N = x.shape, len(w)
        out = torch.empty((M, N), dtype=x.dtype, device=x.device)
        grid = lambda c: (triton.cdiv(M, c["BLOCK_M"]) * triton.cdiv(N, c["BLOCK_N"]),)  # noqa: E731
        kernel[grid](x, w, x, x, x, x, out, M)
        return out

    return call


def host_us(function, *arguments):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        function(*arguments)
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    device = Gpu(0).device
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "space.json").write_text('{"split_k": 1, "block_m": 16, "block_n": 64}')
        common.tune([PROBLEM], folder, "--backend=triton", f"--space={folder}/space.json")
        tuner.configure(folder)
        (recipe,) = FAMILY.recipes(
            PROBLEM,
            device,
            Tables(Path(folder)).series(PROBLEM, device).at(PROBLEM.size)[0].candidate,
        )
        x, w = (torch.randn(n, PROBLEM.K, device="cuda").bfloat16() for n in (PROBLEM.M, PROBLEM.N))
        functions = (tuner.gemm, autotuned(recipe), torch.nn.functional.linear)
        assert torch.equal(functions[0](x, w), functions[1](x, w))
    rounds = [[host_us(function, x, w) for function in functions] for _ in range(common.ROUNDS)]
    ours, peer, linear = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(
        f"{device.card}: ours {ours:.1f} us, autotune {peer:.1f} us, torch's linear {linear:.1f} us"
    )
    print(f"{common.geomean([theirs / own for own, theirs, _ in rounds])} less host time")


if __name__ == "__main__":
    main()
