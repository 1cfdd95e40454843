"""Describes CK's MoE stages for MXFP4 on gfx950.

`DeviceMoeGemmMXBPreShuffle` takes preshuffled weights, and `DeviceMoeGemmMXBNS` plain ones.
`block_k` counts bytes, and a byte holds two fp4 elements. Both classes take shuffled scales. The
tokens' scales must be in sorted order, so a stage gathers them first.
"""

import numpy as np

from tuner.backends.ck import releases, xdl
from tuner.backends.ck.gemm_mx import MAX_PENDING_LOADS, PACK, PACK_BYTES
from tuner.backends.ck.moe_layer import CkMoe
from tuner.backends.ck.moe_stage import (
    CkMoeStage,
    Epilogue,
    example,
    loads,
    matrices,
    mfmas_per_repeat,
)
from tuner.devices import Device
from tuner.kernels.grid import Grid, Rules, ceil_div, divides
from tuner.kernels.requirements import at_most
from tuner.ops.moe import MoeStage
from tuner.ops.scaling import MX_BLOCK
from tuner.ops.schemes import MXFP4


class MxMoeStage(CkMoeStage):
    """The family of CK's MXFP4 MoE stages for preshuffled weights."""

    title = "CK MXFP4 MoE stage"
    space_file = "ck/moe_mx.json"
    template = "moe_mx.hip.j2"
    examples = tuple(example(stage, MXFP4.dtype) for stage in (1, 2))
    long_offsets = releases.LONG_MX_OFFSETS
    schemes = (MXFP4,)

    def operation(self, problem: MoeStage) -> tuple[str, int]:
        weighted = "ExpertWeight" if problem.stage == 2 else ""
        return f"MulABScale{weighted}{'Shuffled' if problem.preshuffle else ''}", 3

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        usual = super().aiters_epilogue(k, problem)
        is_one_wave = (problem.stage == 2) & (k.threads == xdl.WAVE)
        return usual._replace(c_columns=np.where(is_one_wave, k.block_n // 2, usual.c_columns))

    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        yield "no such pipeline", (k.pipeline == 3) | ((k.pipeline == 1) & (problem.stage == 2))
        in_packs = (k.m_shuffle % PACK == 0) & (k.n_repeat % PACK == 0)
        yield "the tile cuts across words of scales", in_packs & (k.block_k == PACK_BYTES)
        yield from self.load_rules(k, problem, device)

    def load_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        a_loads, b_loads = loads(k, problem)
        early = b_loads + (k.m_repeat + matrices(problem) * k.n_repeat) // PACK
        yield "too many loads are pending", at_most("their count", early, MAX_PENDING_LOADS)
        # Pipeline v3 spreads the loads over the matrix instructions of all repeats but two.
        is_spread = (k.pipeline == 3) & (k.block_m >= 64 if problem.stage == 1 else k.m_repeat > 2)
        stages = np.maximum(k.m_repeat - 2, 1)
        fewest = np.minimum(early // stages, a_loads // 2)
        most = np.maximum(ceil_div(early, stages), a_loads // 2)
        fits = (k.m_repeat > 2) & (fewest >= 1) & (most <= mfmas_per_repeat(k, problem, device))
        yield "the loads cannot be scheduled", ~is_spread | fits

    def usage(self, k: Grid, problem: MoeStage) -> xdl.Usage:
        is_small = (k.pipeline == 3) & (k.block_m * k.block_n * k.block_k <= 128**3)
        return super().usage(k, problem)._replace(minimum_occupancy=np.where(is_small, 2, 1))

    def scratch_bytes(self, problem: MoeStage) -> int:
        return problem.max_blocks * problem.block_m * problem.K // MX_BLOCK


class PlainMxMoeStage(MxMoeStage):
    """The stage for weights that are not preshuffled, which pass through LDS as tokens do."""

    title = "CK MXFP4 MoE stage for plain weights"
    template = "moe_mx_plain.hip.j2"
    examples = tuple(example(stage, MXFP4.dtype, preshuffle=False) for stage in (1, 2))
    long_offsets = releases.LONG_PLAIN_MX_OFFSETS
    preshuffle = False

    def load_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        yield "not every thread copies weights", divides(k.b_rows, k.block_n)

    def usage(self, k: Grid, problem: MoeStage) -> xdl.Usage:
        tiles = matrices(problem) * (k.block_m + k.block_n) * k.block_k
        return super().usage(k, problem)._replace(lds_bytes=np.maximum(tiles, xdl.shuffle_bytes(k)))


_STAGES = [MxMoeStage(), PlainMxMoeStage()]
FAMILIES = [*map(CkMoe, _STAGES), *_STAGES]
