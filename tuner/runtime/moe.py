"""Implements `tuner.moe`, which runs a fused MoE layer with tuned kernels.

`moe` calls `_moe`, either directly or through the registered torch op. `_moe` reshapes the inputs
and hands them to `plans.run`, which caches a launch for each combination of shapes. Only the first
call of each combination runs `_describe`, which checks the tensors and makes the table's key. Under
expert parallelism, the local experts are those whose weights are on this GPU.
"""

import math
import os

import torch
from torch import Tensor

from tuner.errors import TuneError
from tuner.ops import routing, schemes
from tuner.ops.layouts import SCALE_BYTES, is_shuffled
from tuner.ops.moe import Moe
from tuner.runtime import plans

MAX_SEEN_MAPS = 1024  # a model has one expert map for each layer

_seen_maps: set[int] = set()
"""The addresses of the expert maps that have passed `_refuse_mask`."""


def moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    *,
    expert_map: Tensor | None = None,
    activation: str = "silu",
    preshuffled: bool = False,
    deterministic: bool = False,
    results: str | os.PathLike[str] | None = None,
) -> Tensor:
    """Runs a fused MoE layer with the kernels that the tuning tables choose for its shape.

    It can be compiled and captured in a graph, and has no gradient. See docs/reference/ops.md.

    Args:
        x: Activations, [..., model_dim], in bf16 or fp16. They are quantised to the weights' type.
        w1: [experts, 2 * inter_dim, model_dim]: each expert's gate, and then its up projection.
        w2: [experts, model_dim, inter_dim]: each expert's down projection.
        topk_weights: [..., topk]: what each chosen expert's result is multiplied by.
        topk_ids: [..., topk]: the chosen experts.
        w1_scale: fp32 scales of 8-bit weights, for each row or each block of 128 x 128. For fp4,
            what `tuner.shuffle_scales` returns.
        w2_scale: The same for `w2`.
        expert_map: For each expert of all GPUs, its index in `w1` and `w2`, or -1 if it is on
            another GPU.
        activation: `silu` or `gelu`.
        preshuffled: Whether `w1` and `w2` came from `tuner.shuffle_weight`.
        deterministic: Use only kernels whose result is the same bit for bit on every call.
        results: The tables' folder, instead of the folder given to `tuner.configure`.

    Returns:
        A new tensor with the shape and type of `x`.

    Raises:
        TuneError: If the arguments do not fit each other or the GPU.
        NoKernelError: If no kernel can run the shape.
    """
    folder = None if results is None else str(results)
    try:
        if topk_ids.is_floating_point():
            raise TuneError(f"topk_ids is {topk_ids.dtype}; give the weights first, then the ids")
        tensors = (x, w1, w2, topk_weights.float(), topk_ids.int(), w1_scale, w2_scale, expert_map)
        call = _moe_op if plans.needs_op(*tensors) else _moe
        out: Tensor = call(*tensors, activation, preshuffled, deterministic, folder)
    except plans.ARGUMENT_ERRORS:
        # If an argument of the wrong type caused the error, this raises a clearer one.
        plans.require_argument_types(moe, locals())
        raise
    return out


def _moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    expert_map: Tensor | None,
    activation: str,
    preshuffled: bool,
    deterministic: bool,
    results: str | None,
) -> Tensor:
    if not preshuffled and (is_shuffled(w1) or is_shuffled(w2)):
        plans.refuse_shuffled("w1" if is_shuffled(w1) else "w2")
    shape = x.shape
    if len(shape) != 2 or not x.numel():
        _require_operands(x, w1, topk_weights, topk_ids)
        if not x.numel():
            return x.new_empty(shape)
        x, topk_weights, topk_ids = (t.flatten(0, -2) for t in (x, topk_weights, topk_ids))
    # A malformed `w1` skips this step, and `_describe` reports it.
    if expert_map is not None and w1.dim() == 3 and w1.numel():
        if expert_map.data_ptr() not in _seen_maps and expert_map.numel() > len(w1):
            _refuse_mask(expert_map)
        if expert_map.dtype == torch.int64:
            expert_map = expert_map.int()
        expert_map = _padded_expert_map(expert_map, w1.shape[0])
    tensors = (x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map)
    out: Tensor = plans.run(_describe, tensors, (activation, preshuffled), deterministic, results)
    if len(shape) != 2:
        out = out.view(shape)
    # `out` may be a view, and autograd forbids adding in place to a view that an op returns.
    return out.detach()


def _require_operands(x: Tensor, w1: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> None:
    """Raises `TuneError` if a tensor has the wrong number of dimensions, or `w1` is empty."""
    has_right_ranks = min(x.dim(), topk_weights.dim(), topk_ids.dim()) >= 2 and w1.dim() == 3
    is_valid = has_right_ranks and w1.numel() > 0
    # `model_dim` is compared here only for a call without tokens. Any other call reaches
    # `_describe`, which gives a more exact error.
    if is_valid and not x.numel():
        values_per_element = 2 if w1.dtype == torch.float4_e2m1fn_x2 else 1
        is_valid = x.shape[-1] == values_per_element * w1.shape[-1]
    if not is_valid:
        raise TuneError(
            f"x is {list(x.shape)}, w1 {list(w1.shape)}, topk_weights {list(topk_weights.shape)} "
            f"and topk_ids {list(topk_ids.shape)}; give [..., model_dim], "
            "[experts, 2 * inter_dim, model_dim] and [..., topk] for the last two"
        )


def _refuse_mask(expert_map: Tensor) -> None:
    """Raises if `expert_map` is really AITER's 0/1 `expert_mask`.

    Reading a tensor waits for the GPU, so each map is checked only once.
    """
    if len(_seen_maps) >= MAX_SEEN_MAPS or not plans.can_read(expert_map):
        return
    if set(expert_map.flatten().tolist()) <= {0, 1}:
        raise TuneError(
            "expert_map holds only 0 and 1, as AITER's expert_mask does; give each expert's place "
            "in w1, or -1: torch.where(mask > 0, mask.cumsum(0) - 1, -1)"
        )
    _seen_maps.add(expert_map.data_ptr())


def _padded_expert_map(expert_map: Tensor, local_experts: int) -> Tensor:
    """Pads `expert_map` with -1 if `local_experts` is not what an even split would give this GPU.

    A table's key has the counts of experts and of GPUs, and assumes an even split. With 42 local
    experts of 128, there must be 4 GPUs, but an even split would give each 32. So the map is padded
    to 4 x 42 = 168 experts.
    """
    experts = expert_map.numel()
    gpus = math.ceil(experts / local_experts)
    if gpus < 2 or math.ceil(experts / gpus) == local_experts:
        return expert_map
    padding = gpus * local_experts - experts
    return torch.nn.functional.pad(expert_map.flatten(), (0, padding), value=-1)


def _describe(
    gfx: str,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    expert_map: Tensor | None,
    activation: str,
    preshuffled: bool,
) -> Moe:
    """Checks the call's tensors against each other, and returns its problem."""
    _require_operands(x, w1, topk_weights, topk_ids)
    local_experts, w1_rows, _ = w1.shape
    topk = topk_ids.shape[-1]
    experts = local_experts if expert_map is None else expert_map.numel()
    if expert_map is not None and experts <= local_experts:
        raise TuneError(
            f"expert_map has {experts} entries, and w1 has {local_experts} experts; "
            "list the experts of all GPUs, or leave expert_map out if this GPU has every expert"
        )
    dtype = plans.dtype_name(w1.dtype, gfx, "w1")
    is_mxfp4 = dtype == schemes.MXFP4.dtype
    if w1_scale is None or is_mxfp4:
        scale = ""  # the default for `dtype`
    elif w1_scale.shape[1:] in ((), (w1_rows,), (w1_rows, 1), (1, w1_rows)):
        # Each expert has one scale for each row of its weights, or a single scale.
        scale = "rowwise"
    else:
        scale = "block"
    cells = {
        "tokens": len(x),
        "model_dim": x.shape[1],
        "inter_dim": w1_rows // 2,
        "experts": experts,
        "topk": topk,
        "ep": routing.gpus(experts, topk, local_experts),
        "dtype": dtype,
        "out_dtype": x.dtype,
        "activation": activation,
        "scale": scale,
        "preshuffle": preshuffled,
    }
    problem = Moe.from_cells({name: str(value) for name, value in cells.items()}, "tuner.moe")
    w1_shape, w1_scale_shape = problem.weight_shapes(1)
    w2_shape, w2_scale_shape = problem.weight_shapes(2)
    is_scaled = problem.scheme.is_scaled and not is_mxfp4
    if is_mxfp4:
        _require_mx_scales("w1_scale", w1_scale, w1_scale_shape)
        _require_mx_scales("w2_scale", w2_scale, w2_scale_shape)
        w1_scale = w2_scale = None  # they are checked, so `plans.require` must not see them
    plans.require(
        {
            "w1": w1,
            "w2": w2,
            "topk_weights": topk_weights,
            "topk_ids": topk_ids,
            "w1_scale": w1_scale,
            "w2_scale": w2_scale,
            "expert_map": expert_map,
        },
        gfx,
        w1=(w1_shape, dtype),
        w2=(w2_shape, dtype),
        topk_weights=((problem.tokens, problem.topk), "fp32"),
        topk_ids=((problem.tokens, problem.topk), "int32"),
        w1_scale=(w1_scale_shape, "fp32") if is_scaled else None,
        w2_scale=(w2_scale_shape, "fp32") if is_scaled else None,
        expert_map=((experts,), "int32") if problem.ep > 1 else None,
    )
    return problem


def _require_mx_scales(name: str, scales: Tensor | None, shape: tuple[int, ...]) -> None:
    """Raises `TuneError` unless MXFP4 scales have `shape`, or that shape with experts stacked."""
    experts, rows, columns = shape
    flat = (experts * rows, columns)
    if scales is None or scales.dtype not in SCALE_BYTES or scales.shape not in (shape, flat):
        actual = "missing" if scales is None else f"{list(scales.shape)} of {scales.dtype}"
        raise TuneError(
            f"{name} is {actual}; it must be {list(flat)} of e8m0, from tuner.shuffle_scales"
        )


_moe_op = torch.library.custom_op("tuner::moe", _moe, mutates_args=())
_moe_op.register_fake(lambda x, *rest: x.new_empty(x.shape))
