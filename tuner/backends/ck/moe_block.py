"""`DeviceMoeGemmBlockScale`: fp8 with 1 x 128 scales for the tokens and 128 x 128 for weights."""

from dataclasses import replace

import numpy as np

from tuner.backends.ck.moe_layer import CkMoe
from tuner.backends.ck.moe_stage import CkMoeStage, Epilogue, example, loads
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.grid import Grid, Rules, is_power_of_two
from tuner.ops.moe import MoeStage
from tuner.ops.scaling import BLOCK

# Only these can be scaled; the other 256 registers serve matrix instructions alone.
VECTOR_REGISTERS = 256


class BlockMoeStage(CkMoeStage):
    title = "CK block-scale MoE stage"
    space_file = "ck/moe_block.json"
    template = "moe_block.hip.j2"
    examples = tuple(example(stage, "fp8", scale="block") for stage in (1, 2))
    aiters_fixed_stage = 2

    def takes(self, problem: MoeStage) -> bool:
        return bool(problem.preshuffle) and (problem.dtype, problem.scale) == ("fp8", "block")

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

    def tiling(self, k: Grid, problem: MoeStage, device: Device) -> cost.Tiling:
        tiling = super().tiling(k, problem, device)
        moved = np.maximum(0, tiling.registers / VECTOR_REGISTERS - 1) / 4
        over = np.maximum(tiling.traits["over_registers"], moved)
        return replace(tiling, traits={**tiling.traits, "over_registers": over})


_STAGES = BlockMoeStage()
FAMILIES = [CkMoe(_STAGES), _STAGES]
