"""Defines the kernel families for `DeviceMoeGemm`, CK's MoE for bf16, fp16, rowwise int8 and fp8.

A stage is one of the layer's two GEMMs: stage 1 is gate and up, and stage 2 is down. The base class
`CkMoeStage` generates, ranks and launches a stage's kernels, and this file adds what is particular
to `DeviceMoeGemm`. The family `CkMoe` joins two stages into a layer.

`k` holds many kernels' tuning parameters as numpy columns. A wave computes its part of the tile in
16 x 16 pieces called *repeats*, of which `k.m_repeat` lie along M.
"""

import numpy as np

from tuner.backends.ck import releases
from tuner.backends.ck.moe_layer import CkMoe
from tuner.backends.ck.moe_stage import CkMoeStage, Epilogue, example, loads, mfmas_per_repeat
from tuner.devices import Device
from tuner.kernels.grid import Grid, Rules
from tuner.ops.moe import MoeStage
from tuner.ops.schemes import ROWWISE, UNSCALED


class RowwiseMoeStage(CkMoeStage):
    """The kernels for one stage of a layer that has no scales, or one scale for each row."""

    title = "CK rowwise MoE stage"
    space_file = "ck/moe.json"
    template = "moe.hip.j2"
    examples = (
        example(stage=1, dtype="int8"),
        example(stage=2, dtype="fp8"),
        example(stage=2, dtype="bf16"),
    )
    long_offsets = releases.LONG_OFFSETS  # the fix in CK that weights past 2**31 elements need
    schemes = (*UNSCALED, *ROWWISE)

    def operation(self, problem: MoeStage) -> tuple[str, int]:
        """Returns two parts of AITER's kernel name: the output functor and the `Quant` number."""
        weighted = "ExpertWeight" if problem.stage == 2 else ""  # stage 2 applies routing weights
        if not problem.scheme.is_scaled:
            return f"TypeCast{weighted}", 0  # no scales
        return f"MulABScale{weighted}", 2  # one scale for each row

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        """Returns how AITER's template stores the result, with its special case for 16 rows.

        The tile passes through LDS `m_shuffle` repeats at a time. Then `c_columns` threads along N
        each store `c_vector` values. The usual `m_shuffle` is 2, but a tile of 16 rows has only one
        repeat along M.
        """
        usual = super().aiters_epilogue(k, problem)
        if problem.stage == 1:
            for_16_rows = Epilogue(m_shuffle=1, c_columns=k.threads // 16, c_vector=4)
        else:
            for_16_rows = usual._replace(m_shuffle=1)
        return for_16_rows.where(k.block_m == 16, otherwise=usual)

    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields each reason to reject a kernel, with a mask of the kernels that pass.

        `k.pipeline` is the version of CK's main loop.
        """
        yield "no such pipeline", (k.pipeline >= 1) & (k.pipeline <= 3)
        yield "pipeline v2 cannot run stage 1", (k.pipeline != 2) | (problem.stage == 2)
        yield "pipeline v3 needs four repeats along M", (k.pipeline != 3) | (k.m_repeat >= 4)
        if problem.stage == 1:
            # Pipeline v3 spreads a thread's loads for one K step over all but two of the repeats.
            # Each such repeat needs at least one load, and at most one for each of its MFMAs.
            a_loads, b_loads = loads(k, problem)
            mean_loads = (a_loads + b_loads) / (k.m_repeat - 2)
            most_loads = np.ceil(mean_loads)
            can_spread = (mean_loads >= 1) & (most_loads <= mfmas_per_repeat(k, problem, device))
            yield "the loads cannot be scheduled", (k.pipeline != 3) | can_spread


_STAGES = RowwiseMoeStage()
FAMILIES = [CkMoe(_STAGES), _STAGES]
