"""Makes the inputs and the references for a MoE layer and for its two stages.

The layer takes x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map, and then
its two biases if it has any. A stage takes a, a_scale, w, w_scale and then the fields of `Sorted`.
"""

import functools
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
from tuner.ops.scaling import MX_BLOCK
from tuner.ops.schemes import Scaling
from tuner.ops.workload import Inputs, Random, Workload, unit

INT4_SPREAD = 3
SWIGLU_SLOPE, SWIGLU_LIMIT = 1.702, 7.0
SITU_GATE_LIMIT, SITU_UP_LIMIT = 4.0, 25.0
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "swiglu": lambda gate: (low := gate.clamp(max=SWIGLU_LIMIT)) * (SWIGLU_SLOPE * low).sigmoid(),
    "situv2": lambda gate: SITU_GATE_LIMIT * (gate / SITU_GATE_LIMIT).tanh() * gate.sigmoid(),
}
"""The function that each activation applies to the gate projection."""
_ON_UP: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": lambda up: up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1,
    "situv2": lambda up: SITU_UP_LIMIT * (up / SITU_UP_LIMIT).tanh(),
}
"""The function that some activations apply to the up projection."""
# Correct kernels round the values between the stages differently, and the layer's check must allow
# for that. That check catches lost tokens and experts; each stage is checked tightly alone.
LAYER_ERROR = {"bf16": 0.01, "fp16": 0.002, "int8": 0.04, "fp8": 0.06, "fp4": 0.2}


class Sorted(NamedTuple):
    """Holds the (token, slot) pairs sorted by expert and padded to `block_m`, as AITER does."""

    ids: Tensor
    """Each pair as `slot << 24 | token`. Padding has the slot `topk` and the token `tokens`."""
    weights: Tensor
    experts: Tensor
    """The expert of each block."""
    lengths: Tensor
    """The padded length that is in use, and then the number of tokens."""
    is_routed: Tensor
    """A [tokens, topk] tensor that is 1 where the pair's expert is on this GPU."""


class MoeWorkload(Workload):
    """Makes the inputs and the reference for a whole MoE layer."""

    streamed = (1, 2)

    def __init__(self, problem: Moe) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        p = self.problem
        self._product_dtype = dtypes.to_torch(p.dtype, random.gfx)
        drawn = _activations(p, random, (p.tokens, p.model_dim))
        # x holds values that quantise exactly, so the reference and a kernel start from the same x.
        x = restore(*drawn).to(dtypes.to_torch(p.out_dtype, random.gfx))
        if p.scheme.has_mxfp4_activations:
            # Libraries round a block's scale in different ways, but agree when its top value is 4.
            top = 4 * drawn[1].to(x.dtype).repeat_interleave(MX_BLOCK, -1)
            x = x.clamp(-top, top)
        (w1, w1_scale), (w2, w2_scale) = (_weights(p, random, stage) for stage in (1, 2))
        topk_weights, topk_ids, expert_map = _routes(p, random)
        biases = [random.normal(*w.shape[:2]) for w in (w1, w2) if p.bias]
        for stage, bias in enumerate(biases, 1):
            _zero_padded_rows(p, stage, bias)
        return x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map, *biases

    def reference(self, *inputs: Any) -> tuple[Tensor, ...]:
        p = self.problem
        x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map, *biases = inputs
        bias1, bias2 = biases or (None, None)
        places, shares = local_ids(topk_ids, expert_map), topk_weights[..., None]
        early, late = (shares, 1) if p.weight_first else (1, shares)

        def as_multiplied(values: Tensor) -> Tensor:
            return restore(*quantise(p, values.to(x.dtype), self._product_dtype))

        inter = early * _project(p, 1, as_multiplied(x), w1, w1_scale, places)
        inter = activate(p, inter + _bias_of_pairs(bias1, places))
        down = _project(p, 2, as_multiplied(inter), w2, w2_scale, places)
        return (((down + _bias_of_pairs(bias2, places)) * late).sum(1),)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.out_dtype,)

    def inner_error(self) -> float:
        return LAYER_ERROR[self.problem.dtype]

    def defined(self, result: Tensor, inputs: Inputs) -> Tensor:
        width = self.problem.model_dim
        columns = torch.arange(width, device=result.device)
        return result.where(columns < width - self.problem.model_pad, 0)


class MoeStageWorkload(Workload):
    """Makes the inputs and the reference for one GEMM stage, whose tokens are already sorted."""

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
        return (
            activate(p, result) if p.stage == 1 else (result * self._weights[..., None]).sum(1),
        )

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.out_dtype,)

    def inner_error(self) -> float:
        return 1.5e-3 if dtypes.is_quantised(self.problem.dtype) else 3e-4

    def defined(self, result: Tensor, inputs: Inputs) -> Tensor:
        return result.where(self._places[..., None] >= 0, 0) if self.problem.stage == 1 else result


def activate(problem: Moe, projected: Tensor) -> Tensor:
    """Applies the activation to the first product, in which the gate's columns come first."""
    if not problem.gated:
        return ACTIVATIONS[problem.activation](projected)
    gate, up = projected.chunk(2, -1)
    return ACTIVATIONS[problem.activation](gate) * _ON_UP.get(problem.activation, torch.clone)(up)


def quantise(problem: Moe, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Quantises each row or block, scaled so that its largest value is the type's maximum."""
    if not dtypes.is_quantised(problem.dtype):
        return values.to(dtype), None
    if problem.scheme.has_mxfp4_activations:
        return _quantise_mxfp4(values)
    width = problem.scheme.block_k or values.shape[-1]
    blocks = values.float().reshape(*values.shape[:-1], -1, width)
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = blocks.abs().amax(-1).clamp_min(1e-20) / largest
    if problem.scheme.scaling is Scaling.TENSOR:
        scales = scales.max().expand_as(scales)
    elif problem.is_microscaled:
        scales = scales.log2().ceil().exp2()
    scaled = (blocks / scales[..., None]).flatten(-2).clamp(-largest, largest)
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scales


def restore(values: Tensor, scales: Tensor | None, dtype: torch.dtype = torch.float64) -> Tensor:
    """Returns the real values of a quantised tensor. It undoes `quantise`."""
    is_packed = values.dtype == torch.float4_e2m1fn_x2
    return dequantise(unpack_fp4(values) if is_packed else values, scales, dtype)


def local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Returns each chosen expert's index on this GPU, or -1 if it is on another GPU."""
    return topk_ids if expert_map is None else expert_map[topk_ids]


def expert_weights(problem: Moe, w: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns the unshuffled and dequantised weights of one expert or of all."""
    w = unshuffle_weight(w) if problem.preshuffle else w
    if scales is None:
        return restore(w, None, dtype)
    if problem.has_shuffled_scales:
        scales = unshuffle_scales(scales.flatten(0, -2))
    elif problem.scheme.scaling in (Scaling.BLOCK, Scaling.TENSOR):
        scales = scales.repeat_interleave(w.shape[-2] // scales.shape[-2], -2)
    return restore(w, scales.reshape(*w.shape[:-1], -1), dtype)


def sort_pairs(problem: MoeStage, places: Tensor, topk_weights: Tensor) -> Sorted:
    """Sorts the (token, slot) pairs by expert, and pads each expert's pairs to `block_m`."""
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
    """Returns each pair's product with its expert, or zeros if that is on another GPU."""
    result = a.new_zeros((*places.shape, w.shape[1]), dtype=torch.float32)
    on_host = places.cpu()
    for expert in on_host[on_host >= 0].unique().tolist():
        tokens, slots = torch.nonzero(on_host == expert).to(a.device).T
        weights = expert_weights(
            problem, w[expert], None if scales is None else scales[expert], a.dtype
        )
        product = (a[tokens] if stage == 1 else a[tokens, slots]) @ weights.T
        result[tokens, slots] = product.float()
    return result


def _bias_of_pairs(bias: Tensor | None, places: Tensor) -> Tensor | int:
    return 0 if bias is None else bias[places.clamp_min(0)] * (places >= 0)[..., None]


def _quantise_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises as AITER does: each block's scale brings its largest value between 3.5 and 7."""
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
    scales: Tensor | None
    spread = shape[-1] ** -0.5
    if p.scheme.has_mxfp4_weights:
        w, scales = random_mxfp4(random, scale_shape, (2 * shape[-1]) ** -0.5)
        if p.has_shuffled_scales:
            scales = shuffle_scales(scales.flatten(0, 1)).view(scale_shape)
    elif p.weight_dtype == "int4":  # left unpacked, as each library packs int4 in its own way
        w = random.operand(shape, "int8", INT4_SPREAD / unit("int8")).clamp_(-7, 7)
        scales = random.scales(scale_shape, spread / INT4_SPREAD).bfloat16().float()
    elif not p.scheme.is_scaled:
        w, scales = random.operand(shape, p.weight_dtype, spread), None
    else:
        w = random.operand(shape, p.weight_dtype)
        scales = random.scales(scale_shape, spread / unit(p.weight_dtype))
        if p.is_microscaled:
            scales = scales.to(torch.float8_e8m0fnu)
    raw = w.view(torch.uint8)
    _zero_padded_rows(p, stage, raw)
    k, k_pad = (p.model_dim, p.model_pad) if stage == 1 else (p.inter_dim, p.inter_pad)
    raw[..., raw.shape[-1] * (k - k_pad) // k :] = 0
    return shuffle_weight(w) if p.preshuffle else w, scales


def _zero_padded_rows(problem: Moe, stage: int, tensor: Tensor) -> None:
    """Clears the rows that a server adds to a stage's weights or biases, [experts, N, ...]."""
    p = problem
    rows, pad = (p.inter_dim, p.inter_pad) if stage == 1 else (p.model_dim, p.model_pad)
    tensor.unflatten(1, (-1, rows))[:, :, rows - pad :] = 0


def _routes(problem: Moe, random: Random) -> tuple[Tensor, Tensor, Tensor | None]:
    p = problem
    ids = torch.tensor(p.choices(p.tokens), device=random.where)
    weights = random.scales(ids.shape, 1 / p.topk)
    return weights, ids, ids.new_tensor(p.local_places) if p.ep > 1 else None
