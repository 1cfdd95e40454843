"""Defines the family for a whole MoE layer on CK: sort, quantise, stage 1, quantise, stage 2.

The stages are CK's two GEMMs (`moe_stage.py`). This file builds and launches the glue around them:
two HIP kernels of ours. The sort groups the (token, expert) pairs by expert. The quantiser
converts a stage's input to int8, fp8 or fp4 with scales, and is skipped for 16-bit layers.
"""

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
# chunks, and an extra launch counts each expert's pairs in each chunk before the sort.
PAIRS_PER_CHUNK = 4096
MAX_CHUNKS = 64
QUANTISE_THREADS = 256  # the threads of a block
QUANTISE_VECTOR = 8  # the values that a thread loads at a time


class CkMoe(two_stage.TwoStageMoe):
    backend = "ck"
    title = "CK MoE"
    stages: CkMoeStage

    def glue_recipes(self, first_stage: MoeStage, device: Device) -> list[Recipe]:
        """Returns the recipes of the sort and the quantiser.

        Both kernels take their sizes at the launch, so layers of all sizes share these builds.
        """
        # Without arguments the template gives the sort, and with two types the quantiser.
        template_arguments: list[dict[str, str]] = [{}]
        if first_stage.scheme.is_scaled:
            types = {"source": first_stage.out_dtype, "target": first_stage.dtype}
            template_arguments.append(types)
        # The glue must use the same toolchain as the stages, because a table's row records only one
        # toolchain. A recipe's family chooses its toolchain, so the glue gets the stages' family.
        family = type(self.stages)
        recipes = [
            CkRecipe.render(family, "moe_glue.hip.j2", device.gfx, arguments)
            for arguments in template_arguments
        ]
        # The glue includes no CK headers, so its compiles need little memory.
        return [replace(recipe, gigabytes=1) for recipe in recipes]

    def load_glue(
        self, first_stage: MoeStage, gpu: "Gpu", builds: Sequence[Build]
    ) -> two_stage.Glue:
        if not first_stage.scheme.is_scaled:
            return two_stage.Glue(_sorter(first_stage, gpu, builds[0]), quantisers=[])
        sort_build, quantiser_build = builds[:2]
        # The input of stage 1 is the tokens, and the input of stage 2 is the output of stage 1.
        input_shapes = [(first_stage.tokens, first_stage.model_dim), first_stage.out_shape]
        quantisers = [
            _quantiser(first_stage, shape, gpu, quantiser_build) for shape in input_shapes
        ]
        return two_stage.Glue(_sorter(first_stage, gpu, sort_build), quantisers)


def _sorter(first_stage: MoeStage, gpu: "Gpu", build: Build) -> Launch:
    """Returns the launch that sorts the router's (token, expert) pairs by expert."""
    import torch

    p = first_stage
    chunks = min(MAX_CHUNKS, ceil_div(p.tokens * p.topk, PAIRS_PER_CHUNK))
    sizes = (p.tokens, p.topk, p.experts, p.local_experts, p.block_m, chunks)
    call = entry_point(build, gpu.stream, *sizes)

    def sort(empty: Any, topk_ids: Any, topk_weights: Any, expert_map: Any) -> tuple[Any, ...]:
        sorted_pairs = two_stage.empty_sorted(empty, p)
        counts = empty((chunks, p.local_experts), dtype=torch.int32) if chunks > 1 else None
        call(topk_ids, topk_weights, expert_map, *sorted_pairs, counts)
        return sorted_pairs

    return sort


def _quantiser(first_stage: MoeStage, shape: tuple[int, ...], gpu: "Gpu", build: Build) -> Launch:
    """Returns the launch that quantises a tensor of `shape`, and gives the values and scales."""
    import torch

    leading_shape, row_length = shape[:-1], shape[-1]
    # A group is the values that share a scale: a block of a row, or else the whole row.
    group_size = first_stage.scheme.block_k or row_length
    groups = math.prod(shape) // group_size
    threads_per_group = min(QUANTISE_THREADS, next_power_of_two(group_size // QUANTISE_VECTOR))
    call = entry_point(build, gpu.stream, groups, group_size, threads_per_group)
    quantised_shape = (*leading_shape, row_length // dtypes.values_per_element(first_stage.dtype))
    scales_shape = (*leading_shape, row_length // group_size)
    dtype = dtypes.to_torch(first_stage.dtype, gpu.device.gfx)
    scale_dtype = torch.float8_e8m0fnu if first_stage.is_microscaled else torch.float32

    def quantise(empty: Any, values: Any) -> tuple[Any, Any]:
        quantised = empty(quantised_shape, dtype=dtype)
        scales = empty(scales_shape, dtype=scale_dtype)
        call(values, quantised, scales)
        return quantised, scales

    return quantise
