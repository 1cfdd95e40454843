"""Joins CK's two MoE stages into a layer, with our own HIP kernels to sort and quantise tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tuner import dtypes
from tuner.backends.ck.library import entry_point
from tuner.backends.ck.moe_stage import CkMoeStage
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels import two_stage
from tuner.kernels.family import Launch
from tuner.kernels.grid import ceil_div
from tuner.ops.moe import MoeStage
from tuner.values import next_power_of_two

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

# One block sorts up to this many (token, expert) pairs in a single launch. More pairs are cut into
# chunks, which are counted first.
PAIRS_PER_CHUNK = 4096
MAX_CHUNKS = 64
QUANTISE_THREADS = 256
QUANTISE_VECTOR = 8


class CkMoe(two_stage.TwoStageMoe):
    backend = "ck"
    title = "CK MoE"
    stages: CkMoeStage

    def glue_recipes(self, first: MoeStage, device: Device) -> list[Recipe]:
        """Returns the recipes of the sort and the quantiser.

        Their sizes are arguments of the launch, so layers of all sizes share these builds.
        """
        kernels: list[dict[str, str]] = [{}]
        if first.scheme.is_scaled:
            kernels.append({"source": first.out_dtype, "target": first.dtype})
        # Use the stages' toolchain, because a row records one toolchain for all of its builds.
        family = type(self.stages)
        return [
            replace(CkRecipe.render(family, "moe_glue.hip.j2", device.gfx, types), gigabytes=1)
            for types in kernels
        ]

    def load_glue(self, first: MoeStage, gpu: "Gpu", builds: Sequence[Build]) -> two_stage.Glue:
        shapes = (
            [(first.tokens, first.model_dim), first.out_shape] if first.scheme.is_scaled else []
        )
        quantisers = [_quantiser(first, shape, gpu, builds[1]) for shape in shapes]
        return two_stage.Glue(_sorter(first, gpu, builds[0]), quantisers)


def _sorter(first: MoeStage, gpu: "Gpu", build: Build) -> Launch:
    import torch

    p = first
    chunks = min(MAX_CHUNKS, ceil_div(p.tokens * p.topk, PAIRS_PER_CHUNK))
    sizes = (p.tokens, p.topk, p.experts, p.local_experts, p.block_m, chunks)
    call = entry_point(build, gpu.stream, *sizes)

    def sort(empty: Any, *routes: Any) -> tuple[Any, ...]:
        routed = two_stage.empty_sorted(empty, p)
        counts = empty((chunks, p.local_experts), dtype=torch.int32) if chunks > 1 else None
        call(*routes, *routed, counts)
        return routed

    return sort


def _quantiser(first: MoeStage, shape: tuple[int, ...], gpu: "Gpu", build: Build) -> Launch:
    import torch

    *rows, length = shape
    width = first.scheme.block_k or length
    lanes = min(QUANTISE_THREADS, next_power_of_two(width // QUANTISE_VECTOR))
    call = entry_point(build, gpu.stream, math.prod(shape) // width, width, lanes)
    stored = (*rows, length // dtypes.values_per_element(first.dtype))
    scales = (*rows, length // width)
    dtype = dtypes.to_torch(first.dtype, gpu.device.gfx)
    scale_dtype = torch.float8_e8m0fnu if first.is_microscaled else torch.float32

    def quantise(empty: Any, values: Any) -> tuple[Any, Any]:
        results = empty(stored, dtype=dtype), empty(scales, dtype=scale_dtype)
        call(values, *results)
        return results

    return quantise
