"""`tuner.moe`."""

import os

import torch
from torch import Tensor

from tuner.errors import TuneError
from tuner.ops import routing
from tuner.ops.layouts import SCALE_BYTES
from tuner.ops.moe import Moe
from tuner.runtime import plans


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
    """A fused MoE layer, by the kernels that the tables name. See docs/moe.md."""
    if topk_ids.is_floating_point():
        raise TuneError(f"topk_ids is {topk_ids.dtype}; give the weights first, then integer ids")
    if expert_map is not None and expert_map.dtype == torch.int64:
        expert_map = expert_map.int()
    tensors = (x, w1, w2, topk_weights.float(), topk_ids.int(), w1_scale, w2_scale, expert_map)
    call = _traced if plans.needs_op(*tensors) else _moe
    folder = None if results is None else str(results)
    out: Tensor = call(*tensors, activation, preshuffled, deterministic, folder)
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
    if not x.numel():
        return x.new_empty(x.shape)
    shape = x.shape
    if x.dim() > 2:
        x, topk_weights, topk_ids = (t.flatten(0, -2) for t in (x, topk_weights, topk_ids))
    if expert_map is not None and w1.numel():
        expert_map = _as_even_shares(expert_map, w1.shape[0])
    tensors = (x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map)
    out: Tensor = plans.run(_describe, tensors, (activation, preshuffled), deterministic, results)
    return out.view(shape).detach()  # autograd lets nobody add in place to an op's view


def _as_even_shares(expert_map: Tensor, local: int) -> Tensor:
    """An uneven share, such as 42 of 128 experts, is an even one of a layer with more."""
    experts = expert_map.numel()
    gpus = -(-experts // local)
    if gpus < 2 or -(-experts // gpus) == local:
        return expert_map
    return torch.nn.functional.pad(expert_map.flatten(), (0, gpus * local - experts), value=-1)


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
    if (x.dim(), w1.dim(), topk_ids.dim()) != (2, 3, 2) or not w1.numel():
        raise TuneError(
            f"x is {list(x.shape)}, w1 {list(w1.shape)} and topk_ids {list(topk_ids.shape)}; "
            "give [..., model_dim], [experts, 2 * inter_dim, model_dim] and [..., topk]"
        )
    (local, rows, _), topk = w1.shape, topk_ids.shape[1]
    experts = local if expert_map is None else expert_map.numel()
    if expert_map is not None and experts <= local:
        raise TuneError(
            f"expert_map has {experts} entries, and w1 has {local} experts; "
            "list the experts of all GPUs, or leave it out if this one holds them all"
        )
    dtype = plans.dtype_name(w1.dtype, gfx, "w1")
    is_rowwise = w1_scale is not None and w1_scale.shape[1:] in ((), (rows,), (rows, 1), (1, rows))
    cells = {
        **{"tokens": len(x), "model_dim": x.shape[1], "inter_dim": rows // 2},
        **{"experts": experts, "topk": topk, "ep": routing.gpus(experts, topk, local)},
        **{"dtype": dtype, "out_dtype": x.dtype, "activation": activation},
        "scale": "" if w1_scale is None or dtype == "fp4" else "rowwise" if is_rowwise else "block",
        "preshuffle": preshuffled,
    }
    p = Moe.from_cells({name: str(value) for name, value in cells.items()}, "tuner.moe")
    (w1_shape, w1_scales), (w2_shape, w2_scales) = p.weight_shapes(1), p.weight_shapes(2)
    is_scaled = p.scale != "none" and dtype != "fp4"
    if dtype == "fp4":
        _require_mx_scales("w1_scale", w1_scale, w1_scales)
        _require_mx_scales("w2_scale", w2_scale, w2_scales)
        w1_scale = w2_scale = None
    plans.require(
        {"w1": w1, "w2": w2, "topk_weights": topk_weights, "topk_ids": topk_ids}
        | {"w1_scale": w1_scale, "w2_scale": w2_scale, "expert_map": expert_map},
        gfx,
        w1=(w1_shape, dtype),
        w2=(w2_shape, dtype),
        topk_weights=((p.tokens, p.topk), "fp32"),
        topk_ids=((p.tokens, p.topk), "int32"),
        w1_scale=(w1_scales, "fp32") if is_scaled else None,
        w2_scale=(w2_scales, "fp32") if is_scaled else None,
        expert_map=((experts,), "int32") if p.ep > 1 else None,
    )
    return p


def _require_mx_scales(name: str, scales: Tensor | None, shape: tuple[int, ...]) -> None:
    experts, rows, columns = shape
    flat = (experts * rows, columns)
    if scales is None or scales.dtype not in SCALE_BYTES or scales.shape not in (shape, flat):
        found = "missing" if scales is None else f"{list(scales.shape)} of {scales.dtype}"
        raise TuneError(
            f"{name} is {found}; it must be {list(flat)} of e8m0, from tuner.shuffle_scales"
        )


_traced = torch.library.custom_op("tuner::moe", _moe, mutates_args=())
_traced.register_fake(lambda x, *rest: x.new_empty(x.shape))
