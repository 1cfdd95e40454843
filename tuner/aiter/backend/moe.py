"""Defines the two MoE families that call AITER's `fused_moe`, as a server does.

`fused_moe` runs the whole layer, including the sort and the quantisation. `RivalMoe` lets AITER
choose the kernels, which gives the baseline time. `OwnMoe` forces the kernels of a candidate, by
replacing AITER's loaded table with a fake table of one row.
"""

import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tuner.aiter import formats
from tuner.aiter.backend import worker
from tuner.aiter.backend.base import OwnKernels, Patches, Rival, ThroughAiter, cached_on, patched
from tuner.aiter.install import installed
from tuner.aiter.own_kernels import interleaves_gate, parse_moe
from tuner.devices import Device
from tuner.kernels.family import Launch
from tuner.ops.moe import SLOT_SHIFT, Moe

# On MXFP4 weights, AITER keeps the activations in bf16 below a token count that it calls a bound,
# and quantises them from that count on. These two bounds force one choice at every token count.
_ALWAYS_QUANTISE = 0
_NEVER_QUANTISE = 1 << SLOT_SHIFT  # 2**24, which is more tokens than the MoE sort can number


class _Moe(ThroughAiter[Moe]):
    """The base of both families, which passes our tensors to `fused_moe`."""

    problem_type = Moe

    def call(self, problem: Moe, gfx: str) -> Launch:
        """Returns a function that runs the layer through `fused_moe`."""
        p, install = problem, installed()
        module = importlib.import_module(formats.MOE.op.module)
        worker.link_moe_modules(p)  # lets AITER use its prebuilt CK modules, and not compile them
        options = _fused_moe_options(p, gfx, module)
        variables = _activation_type_variables(p)
        # Some releases quantise swiglu's activations to fp4 only from a bound that they read once,
        # at import. That bound is therefore patched in the module.
        bounds: Patches = []
        if hasattr(module, "_SWIGLU_MXFP4_BF16_BOUND"):
            bounds.append((module, "_SWIGLU_MXFP4_BF16_BOUND", _ALWAYS_QUANTISE))
        # With expert parallelism, some releases assume that the server appends a dummy expert (the
        # masked slot) to each token's ids. `p.no_masked_slot` says that this server appends none.
        expects_masked_slot = bool(install and install.capabilities.expects_masked_slot)
        has_masked_slot = expects_masked_slot and not p.no_masked_slot

        def launch(empty: Any, x: Any, w1: Any, w2: Any, weights: Any, ids: Any, *rest: Any) -> Any:
            w1_scale, w2_scale, expert_map, *biases = rest
            # `cached_on` converts each tensor only at the first launch, so that this is not timed.
            w1, w1_scale = cached_on(w1, lambda: _in_aiters_layout(p, 1, w1, w1_scale))
            w2, w2_scale = cached_on(w2, lambda: _in_aiters_layout(p, 2, w2, w2_scale))
            routing = (weights, ids)
            if expert_map is not None:
                routing = cached_on(
                    ids, lambda: _expert_parallel_routing(weights, ids, expert_map, has_masked_slot)
                )
            tensors = {"w1_scale": w1_scale, "w2_scale": w2_scale}
            tensors |= zip(("bias1", "bias2"), biases, strict=False)
            with mock.patch.dict(os.environ, variables), patched(bounds):
                return module.fused_moe(x, w1, w2, *routing, **options, **tensors)

        return launch


class RivalMoe(_Moe, Rival[Moe]):
    """Runs `fused_moe` with the kernels that AITER chooses by itself."""

    title = "AITER fused MoE"


class OwnMoe(_Moe, OwnKernels[Moe]):
    """Runs `fused_moe` with the AITER kernels that a candidate names."""

    title = "AITER's MoE kernels"

    def owns(self, problem: Moe, kernel: str) -> bool:
        """Returns whether `kernel` names AITER's MoE kernels, as in `m32:FIRST+SECOND`."""
        return parse_moe(kernel) is not None

    def override_lookup(
        self, module: Any, problem: Moe, device: Device, row: dict[str, Any]
    ) -> Patches:
        """Returns the patches to AITER's `module` that make its lookup find `row`."""
        (lookup_name,) = formats.MOE.op.lookups
        # AITER caches its lookup, and would answer with the previous candidate's row. So each
        # candidate gets the same function with an empty cache.
        fresh_lookup = functools.lru_cache(getattr(module, lookup_name).__wrapped__)
        table = _OneRowTable(row, formats.MOE.cells(problem, device.gfx))
        return [(module, "cfg_2stages", table), (module, lookup_name, fresh_lookup)]


class _OneRowTable:
    """Replaces `cfg_2stages`, AITER's loaded MoE table, and returns one row at every token count.

    Some releases keep a pair of tables in `cfg_2stages`, so this object unpacks into itself twice.
    """

    def __init__(self, row: dict[str, Any], key_cells: dict[str, str]) -> None:
        self._row = row
        self._key_cells = key_cells

    def __iter__(self) -> Iterator["_OneRowTable"]:
        return iter((self, self))

    def get(self, key: tuple[Any, ...], _: object = None) -> dict[str, Any]:
        """Returns the row, after checking AITER's `key` against the key that we would export.

        If the keys differed, a server would never find the exported row, so this raises instead.
        """
        shape_key = key[-len(self._key_cells) :]  # newer releases put the GPU before the shape
        for (name, exported), value in zip(self._key_cells.items(), shape_key, strict=True):
            asked = str(int(value) if isinstance(value, bool) else value)
            # The one row serves every token count, and some releases ignore the activation.
            if name not in ("token", "act_type") and asked != exported:
                raise LookupError(f"the lookup asks for {name}={asked}, and the row has {exported}")
        return self._row


def _fused_moe_options(p: Moe, gfx: str, module: Any) -> dict[str, Any]:
    """Returns the keyword arguments that describe the layer to `module.fused_moe`."""
    from tuner.ops.moe_workload import SITU_GATE_LIMIT, SITU_UP_LIMIT

    aiter = importlib.import_module("aiter")
    cells = formats.MOE.cells(p, gfx)  # the problem as AITER's table spells it, by column
    activation = cells["act_type"].removeprefix("ActivationType.")
    quant_type = cells["q_type"].removeprefix("QuantType.")
    options = {
        "activation": getattr(aiter.ActivationType, activation),
        "quant_type": getattr(aiter.QuantType, quant_type),
        "doweight_stage1": p.weight_first,
    }
    if p.model_pad or p.inter_pad:
        options |= {"hidden_pad": p.model_pad, "intermediate_pad": p.inter_pad}
    if interleaves_gate(p):  # the weights interleave the rows of the gate and the up projection
        options["gate_mode"] = module.GateMode.INTERLEAVE.value
    if p.activation == "situv2":  # an activation that limits the gate and the up projection
        options |= {"beta": SITU_GATE_LIMIT, "linear_beta": SITU_UP_LIMIT}
    return options


def _activation_type_variables(p: Moe) -> dict[str, str]:
    """Returns the environment variables that make AITER give the activations the problem's type.

    On MXFP4 weights, AITER would otherwise choose that type itself, partly by the token count.
    """
    is_fp8 = p.dtype == "fp8"
    return {
        "AITER_BF16_FP8_MOE_BOUND": str(_ALWAYS_QUANTISE if is_fp8 else _NEVER_QUANTISE),
        "AITER_SITUV2_A8W4": str(int(is_fp8)),
        "AITER_SITUV2_A4W4": str(int(p.scheme.has_mxfp4_activations)),
    }


def _in_aiters_layout(p: Moe, stage: int, w: Any, scales: Any) -> tuple[Any, Any]:
    """Returns one stage's weights and scales, packed and shuffled as a server does for AITER.

    `w` arrives in the usual preshuffled layout. For the types that AITER shuffles differently,
    `unshuffle_weight` first restores the plain order.
    """
    from tuner.ops.layouts import unshuffle_weight

    shuffle = importlib.import_module("aiter.ops.shuffle")
    if p.weight_dtype == "int4" and p.is_microscaled:  # int4 with a scale for each 32 values
        packed = shuffle.pack_int8_to_packed_int4(w).view(*w.shape[:2], -1)
        w = packed.view(importlib.import_module("aiter").dtypes.i4x2)
        scales = shuffle.shuffle_scale_for_int4(scales.mT.contiguous().bfloat16()).view(-1)
    elif p.weight_dtype == "int4":  # int4 with a scale for each row
        int4_utils = importlib.import_module("aiter.int4_utils")
        shuffled = shuffle.shuffle_weight(unshuffle_weight(w), (16, 16), use_int4=True)
        w = int4_utils.rearrange_4bit_elements(int4_utils.convert_int8_to_uint32_int4(shuffled))
    elif p.has_shuffled_scales:  # MXFP4 on both sides, with scales that are already in order
        scales = scales.flatten(0, 1)
    elif p.scheme.has_mxfp4_activations:  # MXFP4 on both sides, with scales still to shuffle
        fp4_utils = importlib.import_module("aiter.utility.fp4_utils")
        scales = fp4_utils.e8m0_shuffle(scales.flatten(0, 1))
    elif p.is_microscaled:  # other types with a scale for each 32 values
        interleave = interleaves_gate(p) and stage == 1  # only stage 1 has gate and up rows
        if interleave:
            w = shuffle.shuffle_weight_a16w4(unshuffle_weight(w), 16, interleave)
        scales = shuffle.shuffle_scale_a16w4(scales.flatten(0, 1), len(w), interleave)
    elif p.scale == "tensor":
        scales = scales.view(-1, 1)
    # Make a new tensor object over the same memory. `cached_on` stores our result in an attribute
    # of the caller's `w`, so returning that same `w` would form a reference cycle.
    w = w.detach()
    w.is_shuffled = True
    return w, scales


def _expert_parallel_routing(
    weights: Any, ids: Any, expert_map: Any, has_masked_slot: bool
) -> tuple[Any, ...]:
    """Returns the routing weights, ids and expert mask that AITER takes for expert parallelism.

    With `has_masked_slot`, each token gets one more id, with weight 0. That id names an extra
    expert which the mask switches off, because AITER assumes that a server appends such an id.
    """
    from torch.nn.functional import pad

    padding = (0, 1) if has_masked_slot else (0, 0)
    extra_expert = len(expert_map)
    is_local = (expert_map >= 0).int()
    return pad(weights, padding), pad(ids, padding, value=extra_expert), pad(is_local, padding)


FAMILIES = [RivalMoe(), OwnMoe()]
