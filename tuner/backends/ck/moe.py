"""Describes `DeviceMoeGemm`, CK's MoE stage for bf16, fp16, and rowwise int8 and fp8."""

import numpy as np

from tuner.backends.ck import releases
from tuner.backends.ck.moe_layer import CkMoe
from tuner.backends.ck.moe_stage import CkMoeStage, Epilogue, example, loads, mfmas_per_repeat
from tuner.devices import Device
from tuner.kernels.grid import Grid, Rules, ceil_div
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
        weighted = "ExpertWeight" if problem.stage == 2 else ""
        if not problem.scheme.is_scaled:
            return f"TypeCast{weighted}", 0
        return f"MulABScale{weighted}", 2

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        """Returns AITER's epilogue, with a special case for tiles of 16 rows.

        Such a tile has only one repeat along M, so it shuffles one repeat at a time.
        """
        usual, is_low = super().aiters_epilogue(k, problem), k.block_m == 16
        low = Epilogue(1, k.threads // 16, 4) if problem.stage == 1 else usual._replace(m_shuffle=1)
        return Epilogue(*(np.where(is_low, *pair) for pair in zip(low, usual, strict=True)))

    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        yield "no such pipeline", (k.pipeline >= 1) & (k.pipeline <= 3)
        yield "pipeline v2 has no gate", (k.pipeline != 2) | (problem.stage == 2)
        a_loads, b_loads = loads(k, problem)
        yield "pipeline v3 needs four repeats along M", (k.pipeline != 3) | (k.m_repeat >= 4)
        if problem.stage == 1:
            # Pipeline v3 spreads a K step's loads over the instructions of all but two repeats.
            spread = (a_loads + b_loads) / (k.m_repeat - 2)
            fits = (spread >= 1) & (ceil_div(spread, 1) <= mfmas_per_repeat(k, problem, device))
            yield "the loads cannot be scheduled", (k.pipeline != 3) | fits


_STAGES = RowwiseMoeStage()
FAMILIES = [CkMoe(_STAGES), _STAGES]
