"""The peer: our own Triton GEMM under `triton.autotune`."""

import torch
import triton

from tuner.backends.triton.gemm import FAMILIES, REDUCE_BLOCK
from tuner.backends.triton.recipe import kernel_module

FAMILY = FAMILIES[0]


def autotuned_gemm(problem, device, candidates):
    """Returns a GEMM of x and w under `triton.autotune`, which also tunes the split count."""
    configs = []
    for candidate in candidates:
        recipe = FAMILY.recipes(problem, device, candidate)[0]
        config = triton.Config(dict(recipe.constants), recipe.warps, recipe.stages)
        config.kwargs["SPLITS"] = candidate.split_k
        configs.append(config)
    gemm = kernel_module("gemm").gemm
    add_slices = kernel_module("tiles").add_slices

    class Launcher:
        """Stands where the kernel would, so that a config's split-K reduction is timed too."""

        arg_names, fn = gemm.arg_names, gemm

        def run(self, x, w, *rest, grid, warmup, SPLITS, **constants):
            (M, _), N = x.shape, len(w)
            out = torch.empty((M, N), dtype=x.dtype, device=x.device)
            sums = out.new_empty((SPLITS, M, N), dtype=torch.float32) if SPLITS > 1 else out
            tiles = triton.cdiv(M, constants["BLOCK_M"]) * triton.cdiv(N, constants["BLOCK_N"])
            gemm.run(x, w, x, x, x, x, sums, M, grid=(tiles, SPLITS, 1), warmup=False, **constants)
            if SPLITS > 1:
                blocks = (triton.cdiv(M * N, REDUCE_BLOCK),)
                add_slices[blocks](sums, out, M * N, SPLITS, REDUCE_BLOCK, 16, False)
            return out

    tuned = triton.autotune(configs, key=["M"])(Launcher())
    return lambda x, w: tuned[None](x, w, None, None, None, None, None, len(x))
