"""Defines the kernel families for `DeviceMoeGemm`, CK's MoE for bf16, fp16, rowwise int8 and fp8.

A stage is one of the layer's two GEMMs: stage 1 is gate and up, and stage 2 is down. `CkMoe` joins
two stages into a layer. `k` holds the kernels' tuning parameters as numpy columns, which `xdl.py`
explains. For example, a wave computes `m_repeat` 16-row "repeats" along M. A rule is a pair: the
reason for rejection, and a mask of the kernels that pass.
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
    title = "CK rowwise MoE stage"
    space_file = "ck/moe.json"
    template = "moe.hip.j2"
    examples = (example(1, "int8"), example(2, "fp8"), example(2, "bf16"))
    long_offsets = releases.LONG_OFFSETS
    schemes = (*UNSCALED, *ROWWISE)

    def operation(self, problem: MoeStage) -> tuple[str, int]:
        """Returns two parts of AITER's kernel name: the output functor and the `Quant` number."""
        weighted = "ExpertWeight" if problem.stage == 2 else ""
        if not problem.scheme.is_scaled:
            return f"TypeCast{weighted}", 0  # no scales
        return f"MulABScale{weighted}", 2  # one scale for each row

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        """Returns how AITER's template stores the result, with its special case for 16 rows.

        A tile of 16 rows has only one repeat along M, so it is stored one repeat at a time.
        """
        usual = super().aiters_epilogue(k, problem)
        if problem.stage == 1:
            for_16_rows = Epilogue(m_shuffle=1, c_columns=k.threads // 16, c_vector=4)
        else:
            for_16_rows = usual._replace(m_shuffle=1)
        return for_16_rows.where(k.block_m == 16, otherwise=usual)

    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        yield "no such pipeline", (k.pipeline >= 1) & (k.pipeline <= 3)
        yield "pipeline v2 has no gate", (k.pipeline != 2) | (problem.stage == 2)
        a_loads, b_loads = loads(k, problem)
        yield "pipeline v3 needs four repeats along M", (k.pipeline != 3) | (k.m_repeat >= 4)
        if problem.stage == 1:
            # Pipeline v3 spreads a K step's loads over all but two of the repeats. Each of those
            # repeats needs at least one load, and no more loads than it has matrix instructions.
            mean_loads = (a_loads + b_loads) / (k.m_repeat - 2)
            most_loads = np.ceil(mean_loads)
            can_spread = (mean_loads >= 1) & (most_loads <= mfmas_per_repeat(k, problem, device))
            yield "the loads cannot be scheduled", (k.pipeline != 3) | can_spread


_STAGES = RowwiseMoeStage()
FAMILIES = [CkMoe(_STAGES), _STAGES]
