"""Turns the arguments of an op's call into a problem, for traces and recordings."""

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

# The profiler writes the C++ names of types, and the recorder writes torch's Python names.
_TYPES = {
    **dtypes.SPELLINGS,
    "c10::BFloat16": "bf16",
    "c10::Half": "fp16",
    "float": "fp32",
    "c10::Float8_e4m3fn": "fp8",
    "c10::Float8_e4m3fnuz": "fp8",
    "signed char": "int8",
    **dict.fromkeys(("c10::Float4_e2m1fn_x2", "unsigned char", "torch.uint8"), "fp4"),
}
# The profiler writes an argument that names a type as its number in torch's `ScalarType`.
_SCALAR_TYPES = {"5": "fp16", "6": "fp32", "15": "bf16", **dtypes.SPELLINGS}
_INDEX_TYPES = ("int", "long int", "bool", "torch.int32", "torch.int64", "torch.bool")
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
    """A call's arguments by position. An argument that the call lacks reads as an empty one."""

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
    """The weights are passed transposed, as in `x @ w.T`."""
    preshuffle: bool = False
    preshuffle_flag: int | None = None

    def problem(self, arguments: Arguments) -> Problem:
        x, w, out = arguments[self.x], arguments[self.w], arguments[self.out]
        *batch, n, k = w.dims
        if self.k_by_n:
            n, k = k, n
            if w.strides and w.strides[-2] != 1 and k > 1:
                raise TuneError("its weights are not laid out as a linear layer's")
        if x.dtype != w.dtype:
            raise TuneError(f"no kernel multiplies {x.dtype} by {w.dtype}")
        if w.dtype == "fp32":
            raise TuneError("no kernel multiplies fp32")
        count = math.prod(batch)
        cells = {
            "B": count,
            "M": math.prod(x.dims[:-1]) // count,
            "N": n,
            "K": k * dtypes.values_per_element(w.dtype),
            "dtype": w.dtype,
            "out_dtype": out.dtype if out.dims else _SCALAR_TYPES.get(out.value, ""),
            "scale": _scale(w.dtype, arguments[self.w_scale], count, n, k),
            "preshuffle": self.preshuffle or arguments[self.preshuffle_flag].value == "True",
            "bias": _is_bias(arguments[self.bias]),
        }
        gemm = Gemm.from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)
        return with_row_stride(gemm, w.strides[-1 if self.k_by_n else -2] if w.strides else 0)


@dataclass(frozen=True)
class MoeOp:
    """A MoE op whose first arguments are `x`, `w1`, `w2`, the routing weights and the ids."""

    is_aiters: bool
    preshuffle_flag: int | None = None

    def problem(self, arguments: Arguments) -> Problem:
        x, w1, w2, _, ids = (arguments[place] for place in range(5))
        (experts, rows, columns), (_, model_dim, packed_inter_dim) = w1.dims, w2.dims
        packing = model_dim // columns
        rest = [*arguments.values()][5:]
        tensors = [a for a in rest if list(a.dims[:1]) == [experts] and a.type not in _INDEX_TYPES]
        biases = [a for a in tensors if list(a.dims) == [experts, model_dim]]
        is_biased = self.is_aiters and len(tensors) > 2 and bool(biases)
        w_scale = next(iter(tensors), Argument())
        is_int4 = packing > 1 and w_scale.dtype in ("bf16", "fp16", "fp32")
        weight_dtype = "int4" if is_int4 else w1.dtype
        scale = _scale(weight_dtype, w_scale, experts, rows, model_dim)
        activation = arguments[6].value if self.is_aiters else "0"
        activation = _AITER_ACTIVATIONS.get(activation, activation)
        keeps_16_bits = is_int4 or (weight_dtype == "fp4" and activation != "silu")
        dtype = "fp8" if is_int4 and scale == "rowwise" else x.dtype if keeps_16_bits else w1.dtype
        # Under expert parallelism, the call has a map or a mask with an entry for every expert.
        maps = [a.dims[0] for a in rest if len(a.dims) == 1 and a.type in _INDEX_TYPES]
        ep = max(1, round(max(maps, default=0) / experts))
        is_shuffled = self.is_aiters or arguments[self.preshuffle_flag].value == "True"
        cells = {
            "tokens": ids.dims[0],
            "model_dim": model_dim,
            "inter_dim": packed_inter_dim * packing,
            "experts": experts * ep,
            "topk": ids.dims[1],
            "dtype": dtype,
            "weight_dtype": weight_dtype,
            "out_dtype": "fp16" if x.dtype == "fp16" else "bf16",
            "scale": scale,
            "preshuffle": "1" if is_shuffled else "0" if self.preshuffle_flag else "",
            "activation": activation,
            "gated": rows != packed_inter_dim * packing,
            "weight_first": self.is_aiters and arguments[8].value == "True",
            "bias": is_biased,
            "ep": ep,
            # AITER assumes that each token's last id is a masked expert. The servers append none.
            "no_masked_slot": self.is_aiters and ep > 1,
        }
        return Moe.from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)


def _is_bias(added: Argument) -> bool:
    """Returns whether `added` is one row. `addmm` can also add a matrix, such as a residual."""
    if len(added.dims) < 2:
        return bool(added.dims)
    return bool(added.dims[-2] == 1 or (added.strides and added.strides[-2] == 0))


def _scale(dtype: str, w_scale: Argument, matrices: int, n: int, k: int) -> str:
    """Returns the kind of scale, which follows from how many scales each n x k matrix has."""
    if dtype not in dtypes.BYTES or not dtypes.is_quantised(dtype) or dtype == "fp4":
        return ""
    count = math.prod(w_scale.dims) / matrices
    if count == n * k / scaling.MX_BLOCK:
        return "block32"
    # An expert's gate and up projections may have a scale each.
    return "rowwise" if count == n else "tensor" if count <= 1 + (matrices > 1) else "block"


_ADDED = GemmOp(bias=0, x=1, w=2, k_by_n=True)
_SCALED = GemmOp(w_scale=3, bias=4, out=5)
_BLOCK_SCALED = GemmOp(w_scale=3, out=4)
_PRESHUFFLED = GemmOp(w_scale=3, bias=4, out=5, preshuffle=True)
_BLOCK_PRESHUFFLED = GemmOp(w_scale=3, out=4, preshuffle=True)

OPS: dict[str, GemmOp | MoeOp] = {
    "aten::linear": GemmOp(bias=2),
    "aten::mm": GemmOp(out=2, k_by_n=True),
    "aten::bmm": GemmOp(out=2, k_by_n=True),
    "aten::addmm": _ADDED,
    "aten::_addmm_activation": _ADDED,
    "aten::_scaled_mm": GemmOp(w_scale=3, bias=4, out=6, k_by_n=True),
    "aten::_scaled_mm_v2": GemmOp(w_scale=5, bias=8, out=9, k_by_n=True),
    "tuner::gemm": GemmOp(w_scale=3, bias=4, out=6, preshuffle_flag=7),
    "tuner::moe": MoeOp(is_aiters=False, preshuffle_flag=9),
    "aiter::gemm_a16w16": GemmOp(bias=2, out=3, w_scale=5),
    "aiter::gemm_a8w8": _SCALED,
    "aiter::gemm_a8w8_ck": GemmOp(w_scale=3, out=4, bias=5),
    "aiter::gemm_a8w8_bpreshuffle": _PRESHUFFLED,
    "aiter::gemm_a8w8_blockscale": GemmOp(w_scale=3, out=4, preshuffle_flag=5),
    "aiter::gemm_a8w8_blockscale_bpreshuffle": _BLOCK_PRESHUFFLED,
    "aiter::gemm_a4w4": _PRESHUFFLED,
    "aiter::batched_gemm_a8w8": GemmOp(w_scale=3, out=4, bias=5),
    "aiter::batched_gemm_bf16": GemmOp(out=2, bias=3),
    "aiter::hipb_mm": GemmOp(bias=3, out=4, w_scale=6, preshuffle_flag=8, k_by_n=True),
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
    if any(0 in arguments[place].dims for place in (0, 1)):
        return None
    try:
        return op.problem(arguments)
    except TuneError as error:
        raise TuneError(str(error).removeprefix(f"{PLACE}: ")) from None
    except (ValueError, IndexError, TypeError, ZeroDivisionError):
        raise TuneError("its arguments are unknown") from None
