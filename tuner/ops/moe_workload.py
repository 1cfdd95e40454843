"""Makes the random inputs and the expected results with which MoE kernels are checked and timed.

A layer is two GEMMs, its stages. Stage 1 multiplies by `w1`, the gate and up projections, and stage
2 by `w2`, the down projection. `MoeWorkload` is for a whole layer, and `MoeStageWorkload` for one
stage alone.

Each token chooses `topk` experts. A pair is a token with one of those experts, and the pair's slot
is the index of that choice, from 0 to `topk - 1`. With expert parallelism a GPU has only some of
the experts, so `pair_experts`, a [tokens, topk] tensor, has -1 for each expert on another GPU.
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
from tuner.ops.workload import Inputs, Random, Workload, full_range_spread

# A "spread" is a standard deviation. This one is for the int4 weights, which lie from -7 to 7.
INT4_SPREAD = 3
# The constants of the activations `swiglu` and `situv2`.
SWIGLU_SLOPE, SWIGLU_LIMIT = 1.702, 7.0
SITU_GATE_LIMIT, SITU_UP_LIMIT = 4.0, 25.0


def _swiglu_gate(gate: Tensor) -> Tensor:
    clamped = gate.clamp(max=SWIGLU_LIMIT)
    return clamped * (SWIGLU_SLOPE * clamped).sigmoid()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "swiglu": _swiglu_gate,
    "situv2": lambda gate: SITU_GATE_LIMIT * (gate / SITU_GATE_LIMIT).tanh() * gate.sigmoid(),
}
"""The function that each activation applies to the gate projection."""
_UP_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": lambda up: up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1,
    "situv2": lambda up: SITU_UP_LIMIT * (up / SITU_UP_LIMIT).tanh(),
}
"""The function that some activations apply to the up projection."""
# The relative error allowed for a whole layer is wide, because correct kernels round the values
# between the stages differently. It still catches lost tokens and experts. Each stage is also
# checked alone, with a tight tolerance.
LAYER_ERROR = {"bf16": 0.01, "fp16": 0.002, "int8": 0.04, "fp8": 0.06, "fp4": 0.2}


class Sorted(NamedTuple):
    """Holds the (token, slot) pairs sorted by expert and padded to `block_m`, as AITER does."""

    ids: Tensor
    """Each pair as `slot << 24 | token`. Padding is out of range: `topk << 24 | tokens`."""
    weights: Tensor
    """The routing weight of each entry of `ids`."""
    experts: Tensor
    """The expert of each block of `block_m` rows."""
    lengths: Tensor
    """Two numbers: how many entries of `ids` are in use, with padding, and the number of tokens."""
    is_routed: Tensor
    """A [tokens, topk] tensor that is 1 where the pair's expert is on this GPU."""


class MoeWorkload(Workload):
    """Makes the inputs and the reference for a whole MoE layer."""

    cold_inputs = (1, 2)  # the inputs at these indices, `w1` and `w2`, are timed with a cold cache

    def __init__(self, problem: Moe) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        """Returns x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale and expert_map.

        The two biases follow, if the layer has any.
        """
        p = self.problem
        self._quantised_dtype = dtypes.to_torch(p.dtype, random.gfx)
        quantised_x, x_scale = _random_activations(p, random, (p.tokens, p.model_dim))
        # x holds values that quantise exactly, so the reference and a kernel start from the same x.
        x = restore(quantised_x, x_scale).to(dtypes.to_torch(p.out_dtype, random.gfx))
        if p.scheme.has_mxfp4_activations:
            # A kernel quantises x again, and libraries round a block's scale in different ways.
            # They agree if the block's largest value is 4 times a power of two. So clamp each block
            # to 4 times its scale, although fp4 reaches 6.
            limit = 4 * x_scale.to(x.dtype).repeat_interleave(MX_BLOCK, -1)
            x = x.clamp(-limit, limit)
        w1, w1_scale = _random_weights(p, random, stage=1)
        w2, w2_scale = _random_weights(p, random, stage=2)
        topk_weights, topk_ids, expert_map = _random_routing(p, random)
        biases = []
        if p.bias:
            for stage, w in ((1, w1), (2, w2)):
                experts, rows, _columns = w.shape
                bias = random.normal(experts, rows)
                _zero_padded_rows(p, stage, bias)
                biases.append(bias)
        return x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map, *biases

    def reference(self, *inputs: Any) -> tuple[Tensor, ...]:
        """Returns the layer's expected result: each token's weighted sum over its experts."""
        p = self.problem
        x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, expert_map, *biases = inputs
        bias1, bias2 = biases or (None, None)
        pair_experts = local_ids(topk_ids, expert_map)
        routing_weights = topk_weights[..., None]

        def rounded(values: Tensor) -> Tensor:
            """Rounds the input of a GEMM as a kernel does, by quantising and dequantising it."""
            quantised, scales = quantise(p, values.to(x.dtype), self._quantised_dtype)
            return restore(quantised, scales)

        gate_up = _project(p, 1, rounded(x), w1, w1_scale, pair_experts)
        if p.weight_first:  # the routing weights apply in stage 1, instead of in stage 2
            gate_up = routing_weights * gate_up
        activated = activate(p, gate_up + _bias_of_pairs(bias1, pair_experts))
        down = _project(p, 2, rounded(activated), w2, w2_scale, pair_experts)
        down = down + _bias_of_pairs(bias2, pair_experts)
        if not p.weight_first:
            down = down * routing_weights
        return (down.sum(1),)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.out_dtype,)

    def inner_error(self) -> float:
        """Returns the relative error that a correct kernel may have before its last rounding."""
        return LAYER_ERROR[self.problem.dtype]

    def mask_undefined(self, result: Tensor, inputs: Inputs) -> Tensor:
        """Returns `result` with zeros in the padding columns, which a kernel need not write."""
        width = self.problem.model_dim
        columns = torch.arange(width, device=result.device)
        return result.where(columns < width - self.problem.model_pad, 0)


class MoeStageWorkload(Workload):
    """Makes the inputs and the reference for one GEMM stage, whose tokens are already sorted."""

    cold_inputs = (2,)  # the input at this index, `w`, is timed with a cold cache

    def __init__(self, problem: MoeStage) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        """Returns `a`, `a_scale`, `w`, `w_scale` and then the tensors of `Sorted`."""
        p = self.problem
        rows = (p.tokens,) if p.stage == 1 else (p.tokens, p.topk)
        self._topk_weights, topk_ids, expert_map = _random_routing(p, random)
        self._pair_experts = local_ids(topk_ids, expert_map)
        sorted_pairs = sort_pairs(p, self._pair_experts, self._topk_weights)
        a, a_scale = _random_activations(p, random, (*rows, p.K))
        w, w_scale = _random_weights(p, random, p.stage)
        return a, a_scale, w, w_scale, *sorted_pairs

    def reference(self, *inputs: Any) -> tuple[Tensor, ...]:
        """Returns each pair's activation for stage 1, or each token's weighted sum for stage 2."""
        a, a_scale, w, w_scale, *_ = inputs
        p = self.problem
        result = _project(p, p.stage, restore(a, a_scale), w, w_scale, self._pair_experts)
        if p.stage == 1:
            return (activate(p, result),)
        return ((result * self._topk_weights[..., None]).sum(1),)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.out_dtype,)

    def inner_error(self) -> float:
        """Returns the relative error that a correct kernel may have before its last rounding."""
        return 1.5e-3 if dtypes.is_quantised(self.problem.dtype) else 3e-4

    def mask_undefined(self, result: Tensor, inputs: Inputs) -> Tensor:
        """Returns `result` with zeros for pairs on other GPUs, which stage 1 need not write."""
        if self.problem.stage != 1:
            return result
        return result.where(self._pair_experts[..., None] >= 0, 0)


def activate(problem: Moe, projected: Tensor) -> Tensor:
    """Applies the activation to stage 1's product, in which the gate's columns come first."""
    if not problem.gated:
        return ACTIVATIONS[problem.activation](projected)
    gate, up = projected.chunk(2, -1)
    if problem.activation in _UP_ACTIVATIONS:
        up = _UP_ACTIVATIONS[problem.activation](up)
    return ACTIVATIONS[problem.activation](gate) * up


def quantise(problem: Moe, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Returns activations in `dtype`, and their scales, which are None for a 16-bit layer.

    Each row or block is scaled so that its largest value is the type's maximum.
    """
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
        scales = scales.log2().ceil().exp2()  # MX scales are powers of two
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
    """Returns the unshuffled and dequantised weights of one expert or of all experts."""
    w = unshuffle_weight(w) if problem.preshuffle else w
    if scales is None:
        return restore(w, None, dtype)
    if problem.has_shuffled_scales:
        scales = unshuffle_scales(scales.flatten(0, -2))
    elif problem.scheme.weight_block or problem.scheme.scaling is Scaling.TENSOR:
        # Several rows of `w` share these scales, so repeat the scales to give each row its own.
        scales = scales.repeat_interleave(w.shape[-2] // scales.shape[-2], -2)
    return restore(w, scales.reshape(*w.shape[:-1], -1), dtype)


def sort_pairs(problem: MoeStage, pair_experts: Tensor, topk_weights: Tensor) -> Sorted:
    """Sorts the (token, slot) pairs by expert, and pads each expert's pairs to `block_m`."""
    p = problem
    # A pair's number is `token * topk + slot`.
    expert_of_pair = pair_experts.flatten().long()
    pairs = torch.nonzero(expert_of_pair >= 0).flatten()
    pairs = pairs[expert_of_pair[pairs].argsort(stable=True)]
    sorted_experts = expert_of_pair[pairs]

    # A pair's row is its sorted position, plus the padding of all the experts before its expert.
    pairs_per_expert = torch.bincount(sorted_experts, minlength=p.local_experts)
    blocks_per_expert = -(-pairs_per_expert // p.block_m)  # rounded up
    padding = blocks_per_expert * p.block_m - pairs_per_expert
    padding_before = padding.cumsum(0) - padding
    rows = torch.arange(len(pairs), device=pair_experts.device) + padding_before[sorted_experts]

    padding_id = (p.topk << SLOT_SHIFT) | p.tokens
    ids = pair_experts.new_full((p.max_blocks * p.block_m,), padding_id)
    tokens, slots = pairs // p.topk, pairs % p.topk
    ids[rows] = ((slots << SLOT_SHIFT) | tokens).int()
    weights = topk_weights.new_zeros(ids.shape)
    weights[rows] = topk_weights.flatten()[pairs]
    # Block counts of [2, 0, 1] give the experts [0, 0, 2].
    block_experts = torch.repeat_interleave(blocks_per_expert).int()
    used_blocks = len(block_experts)
    experts = torch.cat([block_experts, block_experts.new_zeros(p.max_blocks - used_blocks)])
    lengths = pair_experts.new_tensor([used_blocks * p.block_m, p.tokens])
    return Sorted(ids, weights, experts, lengths, is_routed=(pair_experts >= 0).int())


def _project(
    problem: Moe, stage: int, a: Tensor, w: Tensor, scales: Tensor | None, pair_experts: Tensor
) -> Tensor:
    """Returns each pair's row of `a` times its expert's weights, as [tokens, topk, N].

    The row is zero for an expert on another GPU.
    """
    result = a.new_zeros((*pair_experts.shape, w.shape[1]), dtype=torch.float32)
    on_host = pair_experts.cpu()
    for expert in on_host[on_host >= 0].unique().tolist():
        # These are the token and the slot of each pair that chose this expert.
        tokens, slots = torch.nonzero(on_host == expert).to(a.device).T
        expert_scales = None if scales is None else scales[expert]
        weights = expert_weights(problem, w[expert], expert_scales, a.dtype)
        # Stage 1 has an input row for each token, and stage 2 has an input row for each pair.
        rows = a[tokens] if stage == 1 else a[tokens, slots]
        result[tokens, slots] = (rows @ weights.T).float()
    return result


def _bias_of_pairs(bias: Tensor | None, pair_experts: Tensor) -> Tensor | int:
    """Returns the bias of each pair's expert, or zeros for an expert on another GPU."""
    if bias is None:
        return 0
    is_local = (pair_experts >= 0)[..., None]
    return bias[pair_experts.clamp_min(0)].where(is_local, 0)


def _quantise_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises as AITER does: each block's scale brings its largest value between 3.5 and 7."""
    blocks = values.float().unflatten(-1, (-1, MX_BLOCK))
    largest_bits = blocks.abs().amax(-1).view(torch.int32)
    # The exponent is the bits above fp32's 23 bits of mantissa. Adding 2**21 adds 0.25 to the
    # mantissa, which carries into the exponent from 1.75 up: 1.75 * 2**e gives e + 1, and
    # 1.74 * 2**e gives e. The scale is 2 ** (exponent - 2), which brings the largest value near 4.
    rounded_exponents = (largest_bits + 2**21) >> 23
    scales = (rounded_exponents - 2).clamp_min(1).byte().view(torch.float8_e8m0fnu)
    scaled = (blocks / scales.float()[..., None]).flatten(-2)

    # Round each magnitude to the nearest fp4 code. A tie goes to the even code.
    magnitudes = scaled.new_tensor(FP4_MAGNITUDES)
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    ties_down = torch.bucketize(scaled.abs(), midpoints, right=False)
    ties_up = torch.bucketize(scaled.abs(), midpoints, right=True)
    codes = torch.where(ties_up % 2 == 0, ties_up, ties_down)
    codes = torch.where(scaled.signbit(), codes + 8, codes)  # 8 is the sign bit
    packed = codes[..., ::2] + 16 * codes[..., 1::2]  # two codes in each byte, low half first
    return packed.byte().view(torch.float4_e2m1fn_x2), scales


def _random_activations(problem: Moe, random: Random, shape: tuple[int, ...]) -> tuple[Tensor, Any]:
    """Returns quantised activations and their scales. Each row has a different magnitude."""
    uneven = random.operand(shape, "fp32") * random.scales((*shape[:-1], 1), typical=1)
    return quantise(problem, uneven, dtypes.to_torch(problem.dtype, random.gfx))


def _random_weights(problem: Moe, random: Random, stage: int) -> tuple[Tensor, Tensor | None]:
    """Returns a stage's weights and scales, in the layout that the kernels take."""
    p = problem
    shape, scale_shape = p.weight_shapes(stage)
    scales: Tensor | None
    spread = shape[-1] ** -0.5  # 1 / sqrt(K) keeps the results near 1
    if p.scheme.has_mxfp4_weights:
        unpacked_k = 2 * shape[-1]  # each byte holds two fp4 values
        w, scales = random_mxfp4(random, scale_shape, unpacked_k**-0.5)
        if p.has_shuffled_scales:
            scales = shuffle_scales(scales.flatten(0, 1)).view(scale_shape)
    elif p.weight_dtype == "int4":  # left unpacked, as each library packs int4 in its own way
        # `operand` widens the spread to fill int8's range, so divide by the same factor.
        w = random.operand(shape, "int8", INT4_SPREAD / full_range_spread("int8")).clamp_(-7, 7)
        # The scales are rounded to values that bf16 holds exactly.
        scales = random.scales(scale_shape, spread / INT4_SPREAD).bfloat16().float()
    elif not p.scheme.is_scaled:
        w, scales = random.operand(shape, p.weight_dtype, spread), None
    else:
        w = random.operand(shape, p.weight_dtype)
        scales = random.scales(scale_shape, spread / full_range_spread(p.weight_dtype))
        if p.is_microscaled:
            scales = scales.to(torch.float8_e8m0fnu)
    # A server pads the weights with zeros along both N and K.
    w_bytes = w.view(torch.uint8)
    _zero_padded_rows(p, stage, w_bytes)
    k, k_pad = (p.model_dim, p.model_pad) if stage == 1 else (p.inter_dim, p.inter_pad)
    unpadded_row_bytes = w_bytes.shape[-1] * (k - k_pad) // k
    w_bytes[..., unpadded_row_bytes:] = 0
    if p.preshuffle:
        w = shuffle_weight(w)
    return w, scales


def _zero_padded_rows(problem: Moe, stage: int, tensor: Tensor) -> None:
    """Clears the rows that a server adds to a stage's weights or biases, [experts, N, ...]."""
    p = problem
    rows, pad = (p.inter_dim, p.inter_pad) if stage == 1 else (p.model_dim, p.model_pad)
    by_projection = tensor.unflatten(1, (-1, rows))  # gate and up are each padded at their end
    by_projection[:, :, rows - pad :] = 0


def _random_routing(problem: Moe, random: Random) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns `topk_weights`, `topk_ids` and `expert_map`.

    `expert_map` has each expert's index on this GPU, or -1. It is None without expert parallelism.
    """
    p = problem
    ids = torch.tensor(p.choices(p.tokens), device=random.where)
    weights = random.scales(ids.shape, typical=1 / p.topk)
    expert_map = ids.new_tensor(p.local_indices) if p.ep > 1 else None
    return weights, ids, expert_map
