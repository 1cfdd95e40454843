"""Defines the kernel families for `DeviceMoeGemmBlockScale`, CK's MoE for block-scaled fp8.

One scale covers 1 x 128 values of a token or 128 x 128 weights. A stage is one of the layer's two
GEMMs. The base class `CkMoeStage` generates, ranks and launches a stage's kernels, and this file
adds what is particular to block scales. The family `CkMoe` joins two stages into a layer.

`k` holds many kernels' tuning parameters as numpy columns. A wave computes its part of the tile in
16 x 16 pieces called *repeats*, of which `k.m_repeat` lie along M.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tuner.backends.ck import like_aiter, xdl
from tuner.backends.ck.moe_layer import CkMoe
from tuner.backends.ck.moe_stage import CkMoeStage, Epilogue, example, loads
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.grid import Grid, Rules, divides, is_power_of_two
from tuner.ops.moe import MoeStage
from tuner.ops.scaling import BLOCK
from tuner.ops.schemes import FP8_BLOCK

# These kernels multiply their accumulators by the scales, with vector instructions. Vector
# instructions cannot compute in the AGPRs, so the accumulators have to be in the 256 VGPRs.
VECTOR_REGISTERS = 256
# AITER's releases of 2026 store a tile with this many threads along N, in stage 1 and in stage 2.
NEWER_AITER_STORE_COLUMNS = (16, 64)


class BlockMoeStage(CkMoeStage):
    """The kernels for one stage of a block-scaled layer.

    A kernel's *epilogue* stores its tile, with `c_rows` x `c_columns` threads that each write
    `c_vector` values at a time. Older and newer releases of AITER arrange these threads differently
    under the same kernel name.
    """

    title = "CK block-scale MoE stage"
    space_file = "ck/moe_block.json"
    template = "moe_block.hip.j2"
    examples = tuple(example(stage, "fp8", scale="block") for stage in (1, 2))
    stage_with_256_threads = 2  # AITER always builds this stage with 256 threads
    schemes = (FP8_BLOCK,)

    def operation(self, problem: MoeStage) -> tuple[str, int]:
        """Returns two parts of AITER's kernel name: the output functor and the `Quant` number."""
        return "MulABScaleExpertWeightA8W8blkscale", 4

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        """Returns how AITER's older releases store a tile. `as_built` handles the newer ones."""
        # All repeats pass through LDS at once. As many threads lie along N here as lie along K when
        # A is loaded (`a_k0`).
        return Epilogue(m_shuffle=k.m_repeat, c_columns=k.a_k0, c_vector=2)

    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields each reason to reject a kernel, with a mask of the kernels that pass.

        `k.pipeline` is the version of CK's main loop.
        """
        yield "no such pipeline", (k.pipeline == 1) | (k.pipeline == 3)
        aligns_with_scales = (k.block_k >= BLOCK) & is_power_of_two(k.block_n)
        yield "the tile cuts across scale blocks", aligns_with_scales
        is_v1 = k.pipeline == 1
        has_one_scale_block = (k.block_k == BLOCK) & (k.block_n <= BLOCK)
        yield "pipeline v3 takes one scale block at a time", is_v1 | has_one_scale_block
        yield "pipeline v3 needs four repeats along M", is_v1 | (k.m_repeat >= 4)
        # In each K step of pipeline v3, a thread must make at least `m_repeat` - 2 loads in all.
        a_loads, b_loads = loads(k, problem)
        yield "the loads cannot be scheduled", is_v1 | (a_loads + b_loads >= k.m_repeat - 2)

    def suits_aiter(self, k: Any, problem: MoeStage) -> Any:
        """Returns which kernels both the older and the newer releases of AITER can run."""
        # In a newer release, `store_rows` x `store_columns` threads store the tile, each with 2
        # values along N. The tile must be a whole number of such passes.
        store_columns = NEWER_AITER_STORE_COLUMNS[problem.stage - 1]
        store_rows = k.threads // store_columns
        can_store = divides(2 * store_columns, k.block_n) & divides(store_rows, k.block_m)
        return super().suits_aiter(k, problem) & can_store

    def as_built(self, k: Grid, problem: MoeStage) -> Grid:
        """Returns the kernel to compile, which stores its tile as the installed AITER would.

        `k` holds a single kernel. It is returned unchanged if it has an epilogue of our own, or if
        AITER's arrangement of the storing threads does not fit the tile.
        """
        aiter = like_aiter.installed()
        columns_by_stage = like_aiter.block_moe_store_threads(aiter) if aiter else ()
        if len(columns_by_stage) != 2:
            return k  # no AITER, or an older release that stores as `aiters_epilogue` says
        columns = columns_by_stage[problem.stage - 1]
        as_in_aiter = k.assign(c_columns=columns, c_rows=k.threads // columns)
        has_aiters_epilogue = k.suffix == ""  # our own epilogues add a suffix to the kernel's name
        fits_tile = xdl.covers_shuffle(as_in_aiter)
        return as_in_aiter if np.all(has_aiters_epilogue & fits_tile) else k

    def tiling(self, k: Grid, problem: MoeStage, device: Device) -> cost.Tiling:
        """Returns each kernel's work for the cost model, with a penalty for exceeding the VGPRs."""
        tiling = super().tiling(k, problem, device)
        # The cost model's `over_registers` is the share by which a kernel exceeds all its registers
        # and spills to memory. A kernel that exceeds only the VGPRs moves values to the AGPRs and
        # back, which is cheaper, so its excess counts a quarter as much.
        vgpr_excess = np.maximum(0, tiling.registers / VECTOR_REGISTERS - 1)
        penalty = np.maximum(tiling.features["over_registers"], vgpr_excess / 4)
        return replace(tiling, features={**tiling.features, "over_registers": penalty})


_STAGES = BlockMoeStage()
FAMILIES = [CkMoe(_STAGES), _STAGES]
