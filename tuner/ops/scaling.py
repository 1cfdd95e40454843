"""The sizes of scale blocks and the words of the `scale` column, which GEMM and MoE share."""

from typing import NoReturn

from tuner import values
from tuner.errors import TuneError

BLOCK = 128
"""fp8 block scales cover 1 x 128 activations and 128 x 128 weights."""
MX_BLOCK = 32
"""MXFP4 has one power-of-two scale for each 32 elements along K."""

parse = values.one_of(
    "none",
    "rowwise",
    "block",
    "tensor",
    aliases={"token": "rowwise", "per_token": "rowwise", "per_tensor": "tensor"},
)


def parse_with_block32(text: str) -> str:
    """AITER's MoE tables also hold fp8 and int4 weights with a scale for each 32 elements."""
    return "block32" if text.strip().lower() == "block32" else parse(text)


def refuse_block_int8(problem: object, remedy: str) -> NoReturn:
    raise TuneError(
        f"{problem}: CK's preshuffled block-scale kernels do not compile for int8: they scale "
        f"their sums in floating point, and cannot widen the weights; use fp8, or {remedy}"
    )
