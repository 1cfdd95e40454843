"""Calls AITER's fused MoE layer, which does its own sorting and quantisation."""

import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tuner.aiter import formats
from tuner.aiter.backend import worker
from tuner.aiter.backend.base import OwnKernels, Patches, Rival, ThroughAiter, patched, remembered
from tuner.aiter.install import installed
from tuner.aiter.own_kernels import interleaves_gate, parse_moe
from tuner.devices import Device
from tuner.kernels.family import Launch
from tuner.ops.moe import SLOT_SHIFT, Moe

# AITER switches the activations' type when the token count reaches a bound. These two bounds make
# it switch at every size, or at none.
_ALWAYS, _NEVER = 0, 1 << SLOT_SHIFT


class _Moe(ThroughAiter[Moe]):
    problem_type = Moe

    def call(self, problem: Moe, gfx: str) -> Launch:
        from tuner.ops.moe_workload import SITU_GATE_LIMIT, SITU_UP_LIMIT

        p, install = problem, installed()
        aiter, module = map(importlib.import_module, ("aiter", formats.MOE.op.module))
        worker.link_moe_modules(p)
        cells = formats.MOE.cells(p, gfx)
        options = {
            "activation": getattr(aiter.ActivationType, cells["act_type"].partition(".")[2]),
            "quant_type": getattr(aiter.QuantType, cells["q_type"].partition(".")[2]),
            "doweight_stage1": p.weight_first,
        }
        if p.model_pad or p.inter_pad:
            options |= {"hidden_pad": p.model_pad, "intermediate_pad": p.inter_pad}
        if interleaves_gate(p):
            options["gate_mode"] = module.GateMode.INTERLEAVE.value
        if p.activation == "situv2":
            options |= {"beta": SITU_GATE_LIMIT, "linear_beta": SITU_UP_LIMIT}
        # On MXFP4 weights, a server's settings and the token count choose the activations' type.
        settings = {
            "AITER_BF16_FP8_MOE_BOUND": str(_ALWAYS if p.dtype == "fp8" else _NEVER),
            "AITER_SITUV2_A8W4": str(int(p.dtype == "fp8")),
            "AITER_SITUV2_A4W4": str(int(p.scheme.has_mxfp4_activations)),
        }
        # Only some releases have this bound, so it is patched only where it exists.
        bounds = [
            (module, name, _ALWAYS)
            for name in ["_SWIGLU_MXFP4_BF16_BOUND"]
            if hasattr(module, name)
        ]
        has_masked_slot = bool(install and install.can.drops_masked_slot and not p.no_masked_slot)

        def launch(empty: Any, x: Any, w1: Any, w2: Any, weights: Any, ids: Any, *rest: Any) -> Any:
            w1_scale, w2_scale, expert_map, *biases = rest
            w1, w1_scale = remembered(w1, lambda: _as_served(p, 1, w1, w1_scale))
            w2, w2_scale = remembered(w2, lambda: _as_served(p, 2, w2, w2_scale))
            routes = (weights, ids)
            if expert_map is not None:
                routes = remembered(ids, lambda: _masked(weights, ids, expert_map, has_masked_slot))
            tensors = {"w1_scale": w1_scale, "w2_scale": w2_scale}
            tensors |= zip(("bias1", "bias2"), biases, strict=False)
            with mock.patch.dict(os.environ, settings), patched(bounds):
                return module.fused_moe(x, w1, w2, *routes, **options, **tensors)

        return launch


class RivalMoe(_Moe, Rival[Moe]):
    """Runs `fused_moe` with the kernels that AITER chooses by itself."""

    title = "AITER fused MoE"


class OwnMoe(_Moe, OwnKernels[Moe]):
    """Runs `fused_moe` with the AITER kernels that a candidate names."""

    title = "AITER's MoE kernels"

    def owns(self, problem: Moe, kernel: str) -> bool:
        return parse_moe(kernel) is not None

    def override_lookup(
        self, module: Any, problem: Moe, device: Device, row: dict[str, Any]
    ) -> Patches:
        (lookup,) = formats.MOE.op.lookups
        uncached = functools.lru_cache(getattr(module, lookup).__wrapped__)
        table = _OneRow(row, formats.MOE.cells(problem, device.gfx))
        return [(module, "cfg_2stages", table), (module, lookup, uncached)]


class _OneRow:
    """Stands in for AITER's loaded MoE table, and answers with the same row at every size.

    Where AITER expects a pair of tables, this object unpacks into itself twice.
    """

    def __init__(self, row: dict[str, Any], cells: dict[str, str]) -> None:
        self._row = row
        self._cells = cells

    def __iter__(self) -> Iterator["_OneRow"]:
        return iter((self, self))

    def get(self, key: tuple[Any, ...], _: object = None) -> dict[str, Any]:
        """Returns the row. It raises if `key` differs from the key that we would export."""
        for (name, ours), asked in zip(self._cells.items(), key[-len(self._cells) :], strict=True):
            text = str(int(asked) if isinstance(asked, bool) else asked)
            if name not in ("token", "act_type") and text != ours:
                raise LookupError(f"it asks for {name}={text}, and the row has {ours}")
        return self._row


def _as_served(p: Moe, stage: int, w: Any, scales: Any) -> tuple[Any, Any]:
    """Returns the weights and scales as a server gives them to AITER, using AITER's shuffles."""
    from tuner.ops.layouts import unshuffle_weight

    shuffle = importlib.import_module("aiter.ops.shuffle")
    if p.weight_dtype == "int4" and p.is_microscaled:
        packed = shuffle.pack_int8_to_packed_int4(w).view(*w.shape[:2], -1)
        w = packed.view(importlib.import_module("aiter").dtypes.i4x2)
        scales = shuffle.shuffle_scale_for_int4(scales.mT.contiguous().bfloat16()).view(-1)
    elif p.weight_dtype == "int4":
        words = importlib.import_module("aiter.int4_utils")
        shuffled = shuffle.shuffle_weight(unshuffle_weight(w), (16, 16), use_int4=True)
        w = words.rearrange_4bit_elements(words.convert_int8_to_uint32_int4(shuffled))
    elif p.has_shuffled_scales:
        scales = scales.flatten(0, 1)
    elif p.scheme.has_mxfp4_activations:
        scales = importlib.import_module("aiter.utility.fp4_utils").e8m0_shuffle(
            scales.flatten(0, 1)
        )
    elif interleaves_gate(p) and stage == 1:
        w = shuffle.shuffle_weight_a16w4(unshuffle_weight(w), 16, True)
        scales = shuffle.shuffle_scale_a16w4(scales.flatten(0, 1), len(w), True)
    elif p.is_microscaled:
        scales = shuffle.shuffle_scale_a16w4(scales.flatten(0, 1), len(w), False)
    elif p.scale == "tensor":
        scales = scales.view(-1, 1)
    # `remembered` stores the result on `w`, so return a separate tensor object.
    w = w.detach()
    w.is_shuffled = True
    return w, scales


def _masked(weights: Any, ids: Any, expert_map: Any, has_masked_slot: bool) -> tuple[Any, ...]:
    """Returns the routing weights, ids and expert mask that AITER takes for expert parallelism."""
    from torch.nn.functional import pad

    more = (0, int(has_masked_slot))
    return (
        pad(weights, more),
        pad(ids, more, value=len(expert_map)),
        pad((expert_map >= 0).int(), more),
    )


FAMILIES = [RivalMoe(), OwnMoe()]
