"""Describes `DeviceMoeGemmBlockScale`, CK's MoE stage for fp8 with block scales.

One scale covers 1 x 128 values of a token or 128 x 128 weights.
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

# Sums can be scaled only in the 256 VGPRs. The 256 AGPRs serve only matrix instructions.
VECTOR_REGISTERS = 256
# In AITER's releases of 2026, this many threads along N store a tile in stages 1 and 2.
NEWER_STORE_COLUMNS = (16, 64)


class BlockMoeStage(CkMoeStage):
    title = "CK block-scale MoE stage"
    space_file = "ck/moe_block.json"
    template = "moe_block.hip.j2"
    examples = tuple(example(stage, "fp8", scale="block") for stage in (1, 2))
    aiters_fixed_stage = 2
    schemes = (FP8_BLOCK,)

    def operation(self, problem: MoeStage) -> tuple[str, int]:
        return "MulABScaleExpertWeightA8W8blkscale", 4

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        return Epilogue(k.m_repeat, k.a_k0, 2)

    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        yield "no such pipeline", (k.pipeline == 1) | (k.pipeline == 3)
        yield (
            "the tile cuts across scale blocks",
            (k.block_k >= BLOCK) & is_power_of_two(k.block_n),
        )
        is_v1 = k.pipeline == 1
        one_scale = (k.block_k == BLOCK) & (k.block_n <= BLOCK)
        yield "pipeline v3 takes one scale block at a time", is_v1 | one_scale
        yield "pipeline v3 needs four repeats along M", is_v1 | (k.m_repeat >= 4)
        yield "the loads cannot be scheduled", is_v1 | (sum(loads(k, problem)) >= k.m_repeat - 2)

    def suits_aiter(self, k: Any, problem: MoeStage) -> Any:
        """Returns which kernels AITER can run, even with the store cluster of newer releases."""
        columns = NEWER_STORE_COLUMNS[problem.stage - 1]
        fits = divides(2 * columns, k.block_n) & divides(k.threads // columns, k.block_m)
        return super().suits_aiter(k, problem) & fits

    def as_built(self, k: Grid, problem: MoeStage) -> Grid:
        aiter = like_aiter.installed()
        if not aiter or len(found := like_aiter.block_moe_store_columns(aiter)) != 2:
            return k
        columns = found[problem.stage - 1]
        theirs = k.assign(c_columns=columns, c_rows=k.threads // columns)
        return theirs if np.all((k.suffix == "") & xdl.covers_shuffle(theirs)) else k

    def tiling(self, k: Grid, problem: MoeStage, device: Device) -> cost.Tiling:
        tiling = super().tiling(k, problem, device)
        moved = np.maximum(0, tiling.registers / VECTOR_REGISTERS - 1) / 4
        over = np.maximum(tiling.features["over_registers"], moved)
        return replace(tiling, features={**tiling.features, "over_registers": over})


_STAGES = BlockMoeStage()
FAMILIES = [CkMoe(_STAGES), _STAGES]
