"""The torch ops that are a GEMM or an MoE layer, and how to read one's shape from a trace."""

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

PLACE = "a call"

_TYPES = {
    "c10::BFloat16": "bf16",
    "c10::Half": "fp16",
    "float": "fp32",
    "c10::Float8_e4m3fn": "fp8",
    "c10::Float8_e4m3fnuz": "fp8",
    "signed char": "int8",
    **dict.fromkeys(("c10::Float4_e2m1fn_x2", "unsigned char"), "fp4"),
}
# An argument that names a type is recorded as the number of torch's ScalarType.
_SCALAR_TYPES = {"5": "fp16", "6": "fp32", "15": "bf16"}
_AITER_ACTIVATIONS = {"0": "silu", "1": "gelu", "2": "swiglu", "3": "situv2", "4": "gelu_tanh"}


class Argument(NamedTuple):
    dims: Sequence[Any] = ()
    type: str = ""
    strides: Sequence[Any] = ()
    value: str = ""
    """Of a number or a flag."""

    @property
    def dtype(self) -> str:
        return _TYPES.get(self.type, self.type)


class Arguments(dict[int | None, Argument]):
    """By position. One that the op lacks, or that was left out, is empty."""

    def __missing__(self, _: int | None) -> Argument:
        return Argument()


@dataclass(frozen=True, kw_only=True)
class GemmOp:
    """The positions of an op's arguments."""

    x: int = 0
    w: int = 1
    w_scale: int | None = None
    bias: int | None = None
    out: int | None = None
    """The result, or its type."""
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
            "K": 2 * k if w.dtype == "fp4" else k,
            "dtype": w.dtype,
            "out_dtype": out.dtype if out.dims else _SCALAR_TYPES.get(out.value, ""),
            "scale": _scale(w.dtype, arguments[self.w_scale], count, n, k),
            "preshuffle": self.preshuffle or arguments[self.preshuffle_flag].value == "True",
            "bias": bool(arguments[self.bias].dims),
        }
        return Gemm.from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)


@dataclass(frozen=True)
class MoeOp:
    """One that starts with the hidden states, both weights, the routing weights and the ids."""

    is_aiters: bool

    def problem(self, arguments: Arguments) -> Problem:
        x, w1, w2, _, ids = (arguments[place] for place in range(5))
        (experts, rows, columns), (_, model_dim, packed_inter_dim) = w1.dims, w2.dims
        packing = model_dim // columns
        per_expert = [a for a in [*arguments.values()][5:] if list(a.dims[:1]) == [experts]]
        tensors = [a for a in per_expert if a.type not in ("int", "bool")]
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
        # With expert parallelism, AITER takes a mask, and one id of each token is a dummy.
        mask = math.prod(arguments[5].dims) if self.is_aiters and arguments[5].dims else 0
        ep = max(1, round(mask / experts))
        cells = {
            "tokens": ids.dims[0],
            "model_dim": model_dim,
            "inter_dim": packed_inter_dim * packing,
            "experts": experts * ep,
            "topk": ids.dims[1] - bool(mask),
            "dtype": dtype,
            "weight_dtype": weight_dtype,
            "out_dtype": "fp16" if x.dtype == "fp16" else "bf16",
            "scale": scale,
            "preshuffle": "1" if self.is_aiters else "",
            "activation": activation,
            "gated": rows != packed_inter_dim * packing,
            "weight_first": self.is_aiters and arguments[8].value == "True",
            "bias": is_biased,
            "ep": ep,
        }
        return Moe.from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)


def _scale(dtype: str, w_scale: Argument, matrices: int, n: int, k: int) -> str:
    """The number of scales tells how they apply."""
    if dtype not in dtypes.BYTES or not dtypes.is_quantised(dtype) or dtype == "fp4":
        return ""
    count = math.prod(w_scale.dims) / matrices
    if count == n * k / scaling.MX_BLOCK:
        return "block32"
    # An expert's gate and up projections may have a scale each.
    return "rowwise" if count == n else "tensor" if count <= 1 + (matrices > 1) else "block"


_SCALED = GemmOp(w_scale=3, bias=4, out=5)
_BLOCK_SCALED = GemmOp(w_scale=3, out=4)
_PRESHUFFLED = GemmOp(w_scale=3, bias=4, out=5, preshuffle=True)
_BLOCK_PRESHUFFLED = GemmOp(w_scale=3, out=4, preshuffle=True)

OPS: dict[str, GemmOp | MoeOp] = {
    "aten::linear": GemmOp(bias=2),
    "aten::mm": GemmOp(k_by_n=True),
    "aten::bmm": GemmOp(k_by_n=True),
    "aten::addmm": GemmOp(bias=0, x=1, w=2, k_by_n=True),
    "aten::_scaled_mm": GemmOp(w_scale=3, bias=4, out=6, k_by_n=True),
    "tuner::gemm": GemmOp(w_scale=3, bias=4, out=6, preshuffle_flag=7),
    "aiter::gemm_a16w16": GemmOp(bias=2, out=3, w_scale=5),
    "aiter::gemm_a8w8": _SCALED,
    "aiter::gemm_a8w8_ck": GemmOp(w_scale=3, out=4, bias=5),
    "aiter::gemm_a8w8_bpreshuffle": _PRESHUFFLED,
    "aiter::gemm_a8w8_blockscale": GemmOp(w_scale=3, out=4, preshuffle_flag=5),
    "aiter::gemm_a8w8_blockscale_bpreshuffle": _BLOCK_PRESHUFFLED,
    "aiter::gemm_a4w4": _PRESHUFFLED,
    "aiter::batched_gemm_a8w8": GemmOp(w_scale=3, out=4, bias=5),
    "aiter::batched_gemm_bf16": GemmOp(out=2, bias=3),
    "aiter::fused_moe_": MoeOp(is_aiters=True),
    "vllm::rocm_unquantized_gemm": GemmOp(bias=2),
    "vllm::rocm_aiter_w8a8_gemm": _SCALED,
    "vllm::rocm_aiter_gemm_a8w8_blockscale": _BLOCK_SCALED,
    "vllm::rocm_aiter_triton_gemm_a8w8_blockscale": _BLOCK_SCALED,
    "vllm::rocm_aiter_fused_moe": MoeOp(is_aiters=True),
    "vllm::fused_experts": MoeOp(is_aiters=False),
    "_C::cutlass_scaled_mm": GemmOp(out=0, x=1, w=2, w_scale=4, bias=5, k_by_n=True),
    "sgl_kernel::fp8_scaled_mm": GemmOp(w_scale=3, out=4, bias=5, k_by_n=True),
    "sglang::inplace_fused_experts": MoeOp(is_aiters=False),
    "sglang::outplace_fused_experts": MoeOp(is_aiters=False),
}
