"""Inputs and references of the MoE layer and of its two stages.

The layer takes x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map. A stage takes
a, a_scale, w, w_scale and then the fields of `Sorted`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner import dtypes
from tuner.ops.gemm_workload import dequantise, random_mxfp4
from tuner.ops.layouts import (
    FP4_MAGNITUDES,
    shuffle_scales,
    shuffle_weight,
    unpack_fp4,
    unshuffle_scales,
    unshuffle_weight,
)
from tuner.ops.moe import SLOT_SHIFT, Moe, MoeStage
from tuner.ops.scaling import BLOCK, MX_BLOCK
from tuner.ops.workload import Inputs, Random, Workload, unit

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
}
# Right kernels round the values between the stages differently, and the layer's check must allow
# for that. It is there to catch lost tokens and experts; each stage is checked tightly alone.
LAYER_ERROR = {"bf16": 0.01, "fp16": 0.002, "int8": 0.04, "fp8": 0.06, "fp4": 0.2}


class Sorted(NamedTuple):
    """The (token, slot) pairs by expert, each expert padded to `block_m`, as AITER sorts them."""

    ids: Tensor
    """slot << 24 | token; padding has slot topk and token `tokens`."""
    weights: Tensor
    experts: Tensor
    """For each block."""
    lengths: Tensor
    """[0] is the padded length in use, and [1] the tokens."""
    is_routed: Tensor
    """[tokens, topk]: 1 where the pair's expert is on this GPU."""


class MoeWorkload(Workload):
    streamed = (1, 2)

    def __init__(self, problem: Moe) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        p = self.problem
        drawn = _activations(p, random, (p.tokens, p.model_dim))
        # On the quantiser's own grid, so that the reference and a kernel start from the same x.
        x = restore(*drawn).to(dtypes.to_torch(p.out_dtype, random.gfx))
        (w1, w1_scale), (w2, w2_scale) = (_weights(p, random, stage) for stage in (1, 2))
        topk_weights, topk_ids, expert_map = _routes(p, random)
        return x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map

    def reference(self, *inputs: Any) -> tuple[Tensor, ...]:
        p = self.problem
        x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map = inputs
        places = local_ids(topk_ids, expert_map)
        inter = _project(p, 1, restore(*quantise(p, x, w1.dtype)), w1, w1_scale, places)
        inter = restore(*quantise(p, inter.to(x.dtype), w1.dtype))
        down = _project(p, 2, inter, w2, w2_scale, places)
        return ((down * topk_weights[..., None]).sum(1),)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.out_dtype,)

    def inner_error(self) -> float:
        return LAYER_ERROR[self.problem.dtype]


class MoeStageWorkload(Workload):
    streamed = (2,)

    def __init__(self, problem: MoeStage) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        p = self.problem
        rows = (p.tokens,) if p.stage == 1 else (p.tokens, p.topk)
        self._weights, topk_ids, expert_map = _routes(p, random)
        self._places = local_ids(topk_ids, expert_map)
        routed = sort_pairs(p, self._places, self._weights)
        return *_activations(p, random, (*rows, p.K)), *_weights(p, random, p.stage), *routed

    def reference(self, *inputs: Any) -> tuple[Tensor, ...]:
        a, a_scale, w, w_scale, *_ = inputs
        p = self.problem
        result = _project(p, p.stage, restore(a, a_scale), w, w_scale, self._places)
        return (result if p.stage == 1 else (result * self._weights[..., None]).sum(1),)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.out_dtype,)

    def inner_error(self) -> float:
        return 1.5e-3 if dtypes.is_quantised(self.problem.dtype) else 3e-4

    def defined(self, result: Tensor, inputs: Inputs) -> Tensor:
        return result.where(self._places[..., None] >= 0, 0) if self.problem.stage == 1 else result


def quantise(problem: Moe, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Each row, or each block of a row, is scaled so that its largest value is the type's."""
    if problem.scale == "none":
        return values.to(dtype), None
    if problem.dtype == "fp4":
        return _quantise_mxfp4(values)
    width = BLOCK if problem.scale == "block" else values.shape[-1]
    blocks = values.float().reshape(*values.shape[:-1], -1, width)
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = blocks.abs().amax(-1).clamp_min(1e-20) / largest
    scaled = (blocks / scales[..., None]).flatten(-2).clamp(-largest, largest)
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scales


def restore(values: Tensor, scales: Tensor | None, dtype: torch.dtype = torch.float64) -> Tensor:
    is_packed = values.dtype == torch.float4_e2m1fn_x2
    return dequantise(unpack_fp4(values) if is_packed else values, scales, dtype)


def local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    return topk_ids if expert_map is None else expert_map[topk_ids]


def expert_weights(problem: Moe, w: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Plain, dequantised weights, of one expert or of all."""
    w = unshuffle_weight(w) if problem.preshuffle else w
    if scales is not None and problem.dtype == "fp4":
        scales = unshuffle_scales(scales.flatten(0, -2))
    elif scales is not None and problem.scale == "block":
        scales = scales.repeat_interleave(BLOCK, -2)
    return restore(w, None if scales is None else scales.reshape(*w.shape[:-1], -1), dtype)


def sort_pairs(problem: MoeStage, places: Tensor, topk_weights: Tensor) -> Sorted:
    p, flat = problem, places.flatten().long()
    pairs = torch.nonzero(flat >= 0).flatten()
    pairs = pairs[flat[pairs].argsort(stable=True)]
    counts = torch.bincount(flat[pairs], minlength=p.local_experts)
    blocks = -(-counts // p.block_m)
    padding_before = (blocks * p.block_m - counts).cumsum(0) - (blocks * p.block_m - counts)
    rows = torch.arange(len(pairs), device=flat.device) + padding_before[flat[pairs]]

    ids = places.new_full((p.max_blocks * p.block_m,), p.topk << SLOT_SHIFT | p.tokens)
    ids[rows] = (pairs % p.topk << SLOT_SHIFT | pairs // p.topk).int()
    weights = topk_weights.new_zeros(ids.shape)
    weights[rows] = topk_weights.flatten()[pairs]
    used = torch.repeat_interleave(blocks).int()
    experts = torch.cat([used, used.new_zeros(p.max_blocks - len(used))])
    count = places.new_tensor([len(used) * p.block_m, p.tokens])
    return Sorted(ids, weights, experts, count, (places >= 0).int())


def _project(
    problem: Moe, stage: int, a: Tensor, w: Tensor, scales: Tensor | None, places: Tensor
) -> Tensor:
    """[tokens, topk, width]: each pair through its expert, and zeros where that is elsewhere."""
    width = problem.inter_dim if stage == 1 else problem.model_dim
    result = a.new_zeros((*places.shape, width), dtype=torch.float32)
    on_host = places.cpu()
    for expert in on_host[on_host >= 0].unique().tolist():
        tokens, slots = torch.nonzero(on_host == expert).to(a.device).T
        weights = expert_weights(
            problem, w[expert], None if scales is None else scales[expert], a.dtype
        )
        product = (a[tokens] if stage == 1 else a[tokens, slots]) @ weights.T
        if stage == 1:
            product = ACTIVATIONS[problem.activation](product[:, :width]) * product[:, width:]
        result[tokens, slots] = product.float()
    return result


def _quantise_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """As in AITER, a power of two brings each block's largest value between 3.5 and 7."""
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK))
    exponents = ((blocks.abs().amax(-1).view(torch.int32) + 2**21) >> 23) - 2
    scales = exponents.clamp_min(1).byte().view(torch.float8_e8m0fnu)
    scaled = (blocks / scales.float()[..., None]).flatten(-2)
    grid = scaled.new_tensor(FP4_MAGNITUDES)
    middles = (grid[:-1] + grid[1:]) / 2
    down, up = (torch.bucketize(scaled.abs(), middles, right=right) for right in (False, True))
    codes = up.where(up % 2 == 0, down) + 8 * scaled.signbit()  # a tie goes to the even code
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte().view(torch.float4_e2m1fn_x2), scales


def _activations(problem: Moe, random: Random, shape: tuple[int, ...]) -> tuple[Tensor, Any]:
    uneven = random.operand(shape, "fp32") * random.scales((*shape[:-1], 1), 1)
    return quantise(problem, uneven, dtypes.to_torch(problem.dtype, random.gfx))


def _weights(problem: Moe, random: Random, stage: int) -> tuple[Tensor, Tensor | None]:
    p = problem
    shape, scale_shape = p.weight_shapes(stage)
    if p.dtype == "fp4":
        w, exponents = random_mxfp4(random, scale_shape, (2 * shape[-1]) ** -0.5)
        exponents = shuffle_scales(exponents.flatten(0, 1)).view(scale_shape)
        return shuffle_weight(w) if p.preshuffle else w, exponents
    spread = shape[-1] ** -0.5
    w = random.operand(shape, p.dtype, spread if p.scale == "none" else 1)
    scales = None if p.scale == "none" else random.scales(scale_shape, spread / unit(p.dtype))
    return shuffle_weight(w) if p.preshuffle else w, scales


def _routes(problem: Moe, random: Random) -> tuple[Tensor, Tensor, Tensor | None]:
    p = problem
    ids = torch.tensor(p.choices(p.tokens), device=random.where)
    weights = random.scales(ids.shape, 1 / p.topk)
    return weights, ids, ids.new_tensor(p.local_places) if p.ep > 1 else None
