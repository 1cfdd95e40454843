"""Defines the kernel families for CK's MXFP4 MoE on gfx950.

A stage is one of the layer's two GEMMs, and `CkMoe` joins two stages into a layer. CK's class
`DeviceMoeGemmMXBPreShuffle` takes preshuffled weights, and `DeviceMoeGemmMXBNS` plain weights. Both
take shuffled scales, with one byte for each scale and four scales packed in a word.

`k` holds the kernels' tuning parameters as numpy columns, which `xdl.py` explains. Here `block_k`
counts bytes, and a byte holds two fp4 elements. A wave computes `m_repeat` x `n_repeat` tiles of
16 x 16, its "repeats". A rule is a pair: the reason for rejection, and a mask of passing kernels.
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

_MX_QUANT_NUMBER = 3  # AITER's names of MXFP4 kernels contain `Quant3`


class MxMoeStage(CkMoeStage):
    """The family of CK's MXFP4 MoE stages for preshuffled weights."""

    title = "CK MXFP4 MoE stage"
    space_file = "ck/moe_mx.json"
    template = "moe_mx.hip.j2"
    examples = tuple(example(stage, MXFP4.dtype) for stage in (1, 2))
    long_offsets = releases.LONG_MX_OFFSETS  # the fix in CK that weights of 2 GiB or more need
    schemes = (MXFP4,)

    def operation(self, problem: MoeStage) -> tuple[str, int]:
        """Returns two parts of AITER's kernel name: the output functor and the `Quant` number."""
        weighted = "ExpertWeight" if problem.stage == 2 else ""
        shuffled = "Shuffled" if problem.preshuffle else ""
        return f"MulABScale{weighted}{shuffled}", _MX_QUANT_NUMBER

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        """Returns how AITER's template spreads the stores of a tile over the block's threads.

        `c_columns` threads lie along N. A stage 2 block of one wave has one for every two columns.
        """
        usual = super().aiters_epilogue(k, problem)
        is_one_wave = (problem.stage == 2) & (k.threads == xdl.WAVE)
        return usual._replace(c_columns=np.where(is_one_wave, k.block_n // 2, usual.c_columns))

    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields what CK's MXFP4 main loops demand. Stage 1 has only v3, and stage 2 also v1."""
        yield "no such pipeline", (k.pipeline == 3) | ((k.pipeline == 1) & (problem.stage == 2))
        # One word has 2 x 2 scales. It covers two (`PACK`) repeats along M or N, and 128 bytes
        # (`PACK_BYTES`) along K. `m_shuffle` is how many repeats along M are stored together.
        has_whole_words = (k.m_shuffle % PACK == 0) & (k.n_repeat % PACK == 0)
        yield (
            "the tile does not cover whole words of packed scales",
            has_whole_words & (k.block_k == PACK_BYTES),
        )
        yield from self.load_rules(k, problem, device)

    def load_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields the rules on the count of loads that a thread issues in one K step."""
        # A thread first loads the weights and the scales (the early loads), and then the tokens.
        token_loads, weight_loads = loads(k, problem)
        weight_matrices = matrices(problem)  # 2 in stage 1 (gate and up), and 1 in stage 2
        scale_loads = (k.m_repeat + weight_matrices * k.n_repeat) // PACK
        early_loads = weight_loads + scale_loads
        yield (
            "too many loads are pending",
            at_most("the count of pending loads", early_loads, MAX_PENDING_LOADS),
        )
        # In a tall tile, pipeline v3 interleaves the loads with the matrix instructions. The last
        # two repeats along M load the tokens, and the other repeats share the early loads. Each
        # repeat needs at least one load, and no more loads than it has instructions.
        is_tall = k.block_m >= 64 if problem.stage == 1 else k.m_repeat > 2
        interleaves = (k.pipeline == 3) & is_tall
        early_repeats = np.maximum(k.m_repeat - 2, 1)
        min_per_repeat = np.minimum(early_loads // early_repeats, token_loads // 2)
        max_per_repeat = np.maximum(ceil_div(early_loads, early_repeats), token_loads // 2)
        mfmas = mfmas_per_repeat(k, problem, device)
        can_interleave = (k.m_repeat > 2) & (min_per_repeat >= 1) & (max_per_repeat <= mfmas)
        yield "the loads cannot be scheduled", ~interleaves | can_interleave

    def usage(self, k: Grid, problem: MoeStage) -> xdl.Usage:
        """Estimates each kernel's LDS and registers, and gives the launch bound that CK sets."""
        # For a v3 kernel with a small tile, CK's `__launch_bounds__` asks for two waves on a SIMD.
        is_small = (k.pipeline == 3) & (k.block_m * k.block_n * k.block_k <= 128**3)
        return super().usage(k, problem)._replace(minimum_occupancy=np.where(is_small, 2, 1))

    def scratch_bytes(self, problem: MoeStage) -> int:
        """Returns the size of the workspace in which a launch sorts the tokens' scales."""
        return problem.max_blocks * problem.block_m * problem.K // MX_BLOCK


class PlainMxMoeStage(MxMoeStage):
    """The stage for weights that are not preshuffled, which pass through LDS as tokens do."""

    title = "CK MXFP4 MoE stage for plain weights"
    template = "moe_mx_plain.hip.j2"
    examples = tuple(example(stage, MXFP4.dtype, preshuffle=False) for stage in (1, 2))
    long_offsets = releases.LONG_PLAIN_MX_OFFSETS
    preshuffle = False

    def load_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Requires a tile's weights to be whole multiples of the `b_rows` copied at a time."""
        yield "not every thread copies weights", divides(k.b_rows, k.block_n)

    def usage(self, k: Grid, problem: MoeStage) -> xdl.Usage:
        """Adds the weights to the LDS estimate. The result later reuses the tiles' LDS."""
        tiles_bytes = matrices(problem) * (k.block_m + k.block_n) * k.block_k
        lds_bytes = np.maximum(tiles_bytes, xdl.shuffle_bytes(k))
        return super().usage(k, problem)._replace(lds_bytes=lds_bytes)


_STAGES = [MxMoeStage(), PlainMxMoeStage()]
_LAYERS = [CkMoe(stages) for stages in _STAGES]
FAMILIES = [*_LAYERS, *_STAGES]
