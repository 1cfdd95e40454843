"""Turns the arguments of a GEMM or MoE call into a problem: the call's sizes, types and layout.

A profiler's trace and a file of `tune record` both give an op's name, and the dimensions and type
of each argument. `OPS` says at which positions each op of torch, AITER, vLLM and SGLang takes its
activations `x`, its weights `w`, and so on. `traces.py` and `recordings.py` call `problem_of`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops import scaling
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.shapes.blas import with_row_stride

PLACE = "a call"
"""`from_cells` starts its errors with this text, which `problem_of` removes."""

# The profiler writes the C++ names of types, and the recorder writes torch's Python names.
_TYPES = {
    **dtypes.SPELLINGS,
    "c10::BFloat16": "bf16",
    "c10::Half": "fp16",
    "float": "fp32",
    "c10::Float8_e4m3fn": "fp8",
    "c10::Float8_e4m3fnuz": "fp8",
    "signed char": "int8",
    "c10::Float4_e2m1fn_x2": "fp4",
    # Packed fp4 is often passed as plain bytes.
    "unsigned char": "fp4",
    "torch.uint8": "fp4",
}
# The profiler writes an argument that names a type as its number in torch's `ScalarType`.
_SCALAR_TYPES = {"5": "fp16", "6": "fp32", "15": "bf16", **dtypes.SPELLINGS}
_INDEX_TYPES = ("int", "long int", "bool", "torch.int32", "torch.int64", "torch.bool")
# The positions of two arguments of AITER's `fused_moe`.
_AITER_ACTIVATION_POSITION = 6
_AITER_WEIGHT_FIRST_POSITION = 8  # whether the routing weights are applied in the first GEMM
# The values of AITER's enum of activations.
_AITER_ACTIVATIONS = {"0": "silu", "1": "gelu", "2": "swiglu", "3": "situv2", "4": "gelu_tanh"}


class Argument(NamedTuple):
    """One argument of a call. Only a tensor has `dims`, `type` and `strides`."""

    dims: Sequence[Any] = ()
    type: str = ""
    strides: Sequence[Any] = ()
    value: str = ""
    """The text of an argument that is a number, a flag or a type."""

    @property
    def dtype(self) -> str:
        return _TYPES.get(self.type, self.type)


class Arguments(dict[int | None, Argument]):
    """A call's arguments by position. An argument that the call lacks reads as `Argument()`."""

    def __missing__(self, _: int | None) -> Argument:
        return Argument()


@dataclass(frozen=True, kw_only=True)
class GemmOp:
    """The positions of a GEMM op's arguments. None means that the op has no such argument."""

    x: int = 0
    w: int = 1
    w_scale: int | None = None
    bias: int | None = None
    out: int | None = None
    """The position of the result's tensor, or of an argument that names its type."""
    k_by_n: bool = False
    """Whether the op takes the weights as K x N, which is the transposed view in `x @ w.T`."""
    preshuffle: bool = False
    """Whether the op's weights are always preshuffled."""
    preshuffle_position: int | None = None
    """The position of a boolean argument that says whether the weights are preshuffled."""

    def problem(self, arguments: Arguments) -> Problem:
        x, w, out = arguments[self.x], arguments[self.w], arguments[self.out]
        *batch, n, k = w.dims
        if self.k_by_n:
            n, k = k, n
            # A linear layer's weights are contiguous along K.
            if w.strides and w.strides[-2] != 1 and k > 1:
                raise TuneError("its weights are not laid out as a linear layer's")
        if x.dtype != w.dtype:
            raise TuneError(f"no kernel multiplies {x.dtype} by {w.dtype}")
        if w.dtype == "fp32":
            raise TuneError("no kernel multiplies fp32")
        batch_count = math.prod(batch)
        # A problem is parsed from cells, which are the texts of a table's columns.
        cells = {
            "B": batch_count,
            "M": math.prod(x.dims[:-1]) // batch_count,
            "N": n,
            "K": k * dtypes.values_per_element(w.dtype),
            "dtype": w.dtype,
            "out_dtype": out.dtype if out.dims else _SCALAR_TYPES.get(out.value, ""),
            "scale": _scale_kind(w.dtype, arguments[self.w_scale], batch_count, n, k),
            "preshuffle": self.preshuffle or arguments[self.preshuffle_position].value == "True",
            "bias": _is_bias(arguments[self.bias]),
        }
        gemm = Gemm.from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)
        if not w.strides:
            return gemm
        stride_along_n = w.strides[-1] if self.k_by_n else w.strides[-2]
        return with_row_stride(gemm, stride_along_n)


@dataclass(frozen=True)
class MoeOp:
    """A MoE op whose first arguments are `x`, `w1`, `w2`, the routing weights and the experts' ids.

    The later arguments differ between ops, so most are recognised by their dimensions and types.
    """

    is_aiters: bool
    """Whether the op has the arguments of AITER's `fused_moe`, whose weights are preshuffled."""
    preshuffle_position: int | None = None
    """The position of a boolean argument that says whether the weights are preshuffled."""

    def problem(self, arguments: Arguments) -> Problem:
        x, w1, w2, ids = arguments[0], arguments[1], arguments[2], arguments[4]
        later_arguments = list(arguments.values())[5:]
        # w1 has `inter_dim` rows, or twice as many if it also holds a gate projection.
        local_experts, w1_rows, packed_model_dim = w1.dims
        _, model_dim, packed_inter_dim = w2.dims
        # 4-bit weights are packed along their last dimension. Comparing w1's packed `model_dim`
        # with w2's unpacked one shows how many values an element holds.
        values_per_element = model_dim // packed_model_dim
        inter_dim = packed_inter_dim * values_per_element

        # The tensors with an entry for each expert are w1's scale, w2's scale, and then any biases.
        per_expert = _per_expert_tensors(later_arguments, local_experts)
        w_scale = per_expert[0] if per_expert else Argument()
        # w2's bias is [experts, model_dim], but a rowwise scale of w2 can be too. So that shape
        # counts as a bias only if there are more tensors than the two scales.
        has_bias_shape = any(list(t.dims) == [local_experts, model_dim] for t in per_expert)
        has_bias = self.is_aiters and len(per_expert) > 2 and has_bias_shape

        # Packed weights are int4 if their scales are ordinary floats. MXFP4's scales are e8m0.
        is_int4 = values_per_element > 1 and w_scale.dtype in ("bf16", "fp16", "fp32")
        weight_dtype = "int4" if is_int4 else w1.dtype
        scale = _scale_kind(weight_dtype, w_scale, local_experts, w1_rows, model_dim)
        activation = self._activation(arguments)
        dtype = _quantised_dtype(x.dtype, w1.dtype, scale, activation, is_int4=is_int4)

        ep = _expert_parallel_size(later_arguments, local_experts)
        weight_first = self.is_aiters and arguments[_AITER_WEIGHT_FIRST_POSITION].value == "True"
        cells = {
            "tokens": ids.dims[0],
            "model_dim": model_dim,
            "inter_dim": inter_dim,
            "experts": local_experts * ep,
            "topk": ids.dims[1],
            "dtype": dtype,
            "weight_dtype": weight_dtype,
            "out_dtype": "fp16" if x.dtype == "fp16" else "bf16",
            "scale": scale,
            "preshuffle": self._preshuffle_cell(arguments),
            "activation": activation,
            "gated": w1_rows != inter_dim,
            "weight_first": weight_first,
            "bias": has_bias,
            "ep": ep,
            # With expert parallelism, AITER assumes that each token's last id is a dummy expert
            # (the "masked slot"). The servers append no such id.
            "no_masked_slot": self.is_aiters and ep > 1,
        }
        return Moe.from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)

    def _activation(self, arguments: Arguments) -> str:
        """Returns the activation. Only AITER's op records it, so silu is assumed for the others."""
        if not self.is_aiters:
            return "silu"
        value = arguments[_AITER_ACTIVATION_POSITION].value
        return _AITER_ACTIVATIONS.get(value, value)

    def _preshuffle_cell(self, arguments: Arguments) -> str:
        """Returns "1" or "0", or "" for the device's default if the call does not say."""
        if self.is_aiters or arguments[self.preshuffle_position].value == "True":
            return "1"
        op_has_flag = self.preshuffle_position is not None
        return "0" if op_has_flag else ""


def _per_expert_tensors(arguments: Sequence[Argument], local_experts: int) -> list[Argument]:
    """Returns the tensors whose first dimension is the experts, apart from maps and masks."""
    return [
        argument
        for argument in arguments
        if list(argument.dims[:1]) == [local_experts] and argument.type not in _INDEX_TYPES
    ]


def _quantised_dtype(
    x_dtype: str, w_dtype: str, scale: str, activation: str, *, is_int4: bool
) -> str:
    """Returns the type that `x` has in a MoE op's GEMMs.

    The op quantises `x` itself, so the call does not show this type. It is inferred from the
    schemes that are in use.
    """
    if is_int4:
        # Rowwise scales mean W4A8, and scales for groups of values mean W4A16.
        return "fp8" if scale == "rowwise" else x_dtype
    if w_dtype == "fp4" and activation != "silu":
        # With MXFP4 weights, the activation function tells the models apart. Those with silu
        # quantise `x` to fp4 too. The others, such as gpt-oss with its swiglu, leave `x` as it is.
        return x_dtype
    return w_dtype


def _expert_parallel_size(arguments: Sequence[Argument], local_experts: int) -> int:
    """Returns how many GPUs share the experts.

    Under expert parallelism, the call has a map or a mask that covers the experts of all GPUs.
    """
    map_lengths = [a.dims[0] for a in arguments if len(a.dims) == 1 and a.type in _INDEX_TYPES]
    all_experts = max(map_lengths, default=0)
    return max(1, round(all_experts / local_experts))


def _is_bias(added: Argument) -> bool:
    """Returns whether `added` is one row. `addmm` can also add a matrix, such as a residual."""
    if len(added.dims) < 2:
        return bool(added.dims)
    is_broadcast = bool(added.strides) and added.strides[-2] == 0
    return bool(added.dims[-2] == 1 or is_broadcast)


def _scale_kind(dtype: str, w_scale: Argument, matrix_count: int, n: int, k: int) -> str:
    """Infers the problem's `scale`, such as "rowwise", from the dimensions of `w_scale`.

    `w_scale` covers `matrix_count` weight matrices of n x k: one for each expert or batch entry.
    """
    if dtype not in dtypes.BYTES or not dtypes.is_quantised(dtype) or dtype == "fp4":
        return ""  # the type's default applies
    # The count of scales cannot tell blocks from rows: at K = 16,384, a matrix has exactly as many
    # blocks of 128 x 128 as it has rows. So a grid of blocks is recognised by its two sides.
    sides = sorted(w_scale.dims[-2:])
    for kind, block in (("block", scaling.BLOCK), ("block64", scaling.FINE_BLOCK)):
        grid = sorted([math.ceil(n / block), math.ceil(k / block)])
        if sides == grid and min(grid) > 1:
            return kind
    scales_per_matrix = math.prod(w_scale.dims) / matrix_count
    if scales_per_matrix == n * k / scaling.MX_BLOCK:
        return "block32"
    if scales_per_matrix == n:
        return "rowwise"
    # An expert's gate and up projections are one matrix, but may have a tensor scale each.
    max_tensor_scales = 2 if matrix_count > 1 else 1
    return "tensor" if scales_per_matrix <= max_tensor_scales else "block"


_ADDMM = GemmOp(bias=0, x=1, w=2, k_by_n=True)
_SCALED = GemmOp(w_scale=3, bias=4, out=5)
_BLOCK_SCALED = GemmOp(w_scale=3, out=4)
_PRESHUFFLED = GemmOp(w_scale=3, bias=4, out=5, preshuffle=True)
_BLOCK_PRESHUFFLED = GemmOp(w_scale=3, out=4, preshuffle=True)

OPS: dict[str, GemmOp | MoeOp] = {
    "aten::linear": GemmOp(bias=2),
    "aten::mm": GemmOp(out=2, k_by_n=True),
    "aten::bmm": GemmOp(out=2, k_by_n=True),
    "aten::addmm": _ADDMM,
    "aten::_addmm_activation": _ADDMM,
    "aten::_scaled_mm": GemmOp(w_scale=3, bias=4, out=6, k_by_n=True),
    "aten::_scaled_mm_v2": GemmOp(w_scale=5, bias=8, out=9, k_by_n=True),
    "tuner::gemm": GemmOp(w_scale=3, bias=4, out=6, preshuffle_position=7),
    "tuner::moe": MoeOp(is_aiters=False, preshuffle_position=9),
    "aiter::gemm_a16w16": GemmOp(bias=2, out=3, w_scale=5),
    "aiter::gemm_a8w8": _SCALED,
    "aiter::gemm_a8w8_ck": GemmOp(w_scale=3, out=4, bias=5),
    "aiter::gemm_a8w8_bpreshuffle": _PRESHUFFLED,
    "aiter::gemm_a8w8_blockscale": GemmOp(w_scale=3, out=4, preshuffle_position=5),
    "aiter::gemm_a8w8_blockscale_bpreshuffle": _BLOCK_PRESHUFFLED,
    "aiter::gemm_a4w4": _PRESHUFFLED,
    "aiter::batched_gemm_a8w8": GemmOp(w_scale=3, out=4, bias=5),
    "aiter::batched_gemm_bf16": GemmOp(out=2, bias=3),
    "aiter::hipb_mm": GemmOp(bias=3, out=4, w_scale=6, preshuffle_position=8, k_by_n=True),
    "aiter::fused_moe_": MoeOp(is_aiters=True),
    "vllm::rocm_unquantized_gemm": GemmOp(bias=2),
    "vllm::rocm_aiter_w8a8_gemm": _SCALED,
    "vllm::rocm_aiter_gemm_a8w8_blockscale": _BLOCK_SCALED,
    "vllm::rocm_aiter_gemm_a8w8_blockscale_bpreshuffle": _BLOCK_PRESHUFFLED,
    "vllm::rocm_aiter_triton_gemm_a8w8_blockscale": _BLOCK_SCALED,
    "vllm::rocm_aiter_fused_moe": MoeOp(is_aiters=True),
    "vllm::fused_experts": MoeOp(is_aiters=False),
    "_rocm_C::wvSplitK": GemmOp(w=0, x=1, bias=2),
    "_rocm_C::wvSplitKrc": GemmOp(bias=2),
    "_rocm_C::wvSplitKQ": GemmOp(w=0, x=1, bias=2, out=3, w_scale=4),
    "_rocm_C::LLMM1": GemmOp(w=0, x=1),
    "_C::cutlass_scaled_mm": GemmOp(out=0, x=1, w=2, w_scale=4, bias=5, k_by_n=True),
    "sgl_kernel::fp8_scaled_mm": GemmOp(w_scale=3, out=4, bias=5, k_by_n=True),
    "sglang::inplace_fused_experts": MoeOp(is_aiters=False),
    "sglang::outplace_fused_experts": MoeOp(is_aiters=False),
}


def problem_of(op: GemmOp | MoeOp, arguments: Arguments) -> Problem | None:
    """Returns the problem of one call, or None for a call on a rank that has no tokens.

    Raises:
        TuneError: If no kernel of ours computes the call, or its arguments are not as expected.
    """
    # Every op takes its activations as its first or second argument.
    if 0 in arguments[0].dims or 0 in arguments[1].dims:
        return None
    try:
        return op.problem(arguments)
    except TuneError as error:
        raise TuneError(str(error).removeprefix(f"{PLACE}: ")) from None
    except (ValueError, IndexError, TypeError, ZeroDivisionError):
        raise TuneError("its arguments are unknown") from None
