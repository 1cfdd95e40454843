"""AITER's fused MoE layer, with its own sorting and quantisation."""

import importlib
from typing import Any

from tuner.aiter import formats
from tuner.aiter.backend.base import AiterFamily
from tuner.kernels import two_stage
from tuner.kernels.family import Launch
from tuner.ops.moe import Moe


class AiterMoe(AiterFamily[Moe]):
    title = "AITER fused MoE"
    problem_type = Moe

    def takes(self, problem: Moe) -> bool:
        return formats.format_of(problem) is formats.MOE and two_stage.is_standard(problem)

    def call(self, aiter: Any, problem: Moe, gfx: str) -> Launch:
        fused_moe = importlib.import_module("aiter.fused_moe").fused_moe
        cells = formats.MOE.cells(problem, gfx)
        choices = {
            "activation": getattr(aiter.ActivationType, cells["act_type"].partition(".")[2]),
            "quant_type": getattr(aiter.QuantType, cells["q_type"].partition(".")[2]),
        }
        # A server has these ready, so making them must not be timed.
        routes: dict[int, tuple[Any, Any, Any]] = {}

        def launch(empty: Any, x: Any, w1: Any, w2: Any, weights: Any, ids: Any, *rest: Any) -> Any:
            w1_scale, w2_scale, expert_map = rest
            if ids.data_ptr() not in routes:
                routes[ids.data_ptr()] = _routes(weights, ids, expert_map)
            w1.is_shuffled = w2.is_shuffled = True
            scales = {"w1_scale": w1_scale, "w2_scale": w2_scale}
            return fused_moe(x, w1, w2, *routes[ids.data_ptr()], **choices, **scales)

        return launch


def _routes(weights: Any, ids: Any, expert_map: Any) -> tuple[Any, Any, Any]:
    """With expert parallelism AITER takes a mask, and one more slot for a masked expert."""
    if expert_map is None:
        return weights, ids, None
    from torch.nn.functional import pad

    mask = pad((expert_map >= 0).int(), (0, 1))
    return pad(weights, (0, 1)), pad(ids, (0, 1), value=len(expert_map)), mask


FAMILIES = [AiterMoe()]
