"""Defines the sizes of scale blocks, and parses the `scale` column of GEMM and MoE.

That column says which values of a quantised operand share one scale: each row, each block, or the
whole tensor.
"""

from typing import NoReturn

from tuner import values
from tuner.errors import TuneError

BLOCK = 128
"""fp8 block scales cover 1 x 128 activations and 128 x 128 weights."""
FINE_BLOCK = 64
"""`block64` scales cover 1 x 64 activations and 64 x 64 weights. vLLM splits the blocks of 128 into
these when tensor parallelism leaves a MoE expert a width such as 192."""
MX_BLOCK = 32
"""MXFP4 has one power-of-two scale for each 32 elements along K."""

parse = values.one_of(
    "none",
    "rowwise",
    "block",
    "tensor",
    aliases={"token": "rowwise", "per_token": "rowwise", "per_tensor": "tensor"},
)


def parse_for_moe(text: str) -> str:
    """Parses the `scale` of a MoE layer, which also allows `block32` and `block64`."""
    word = text.strip().lower()
    return word if word in ("block32", "block64") else parse(text)


def refuse_block_int8(problem: object, remedy: str) -> NoReturn:
    """Raises the error for block-scaled int8 in a preshuffled GEMM or a MoE layer.

    The version of CK that tune builds against cannot compile such a kernel in any of three ways:

    - With int32 sums, the pipeline scales the sums with an `fma` that takes only floats.
    - With fp32 sums, a static assertion fails, because the int8 matrix instruction gives integers.
    - The plain GEMM converts int8 to fp16 first, but preshuffled weights go straight to registers.
    """
    raise TuneError(
        f"{problem}: CK's preshuffled block-scale kernels do not compile for int8: they scale "
        f"their sums in floating point, and cannot widen the weights; use fp8, or {remedy}"
    )
