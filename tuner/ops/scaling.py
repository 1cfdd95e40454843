"""How quantised operands are scaled; GEMM and MoE share the vocabulary."""

from typing import NoReturn

from tuner import dtypes, values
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


def usual(dtype: str) -> str:
    return "block" if dtype == "fp4" else "rowwise" if dtypes.is_quantised(dtype) else "none"


def block_size(dtype: str) -> int:
    return MX_BLOCK if dtype == "fp4" else BLOCK


def require_match(dtype: str, scale: str) -> None:
    if (scale != "none") != dtypes.is_quantised(dtype) or (dtype == "fp4" and scale != "block"):
        raise TuneError(f"{dtype} cannot take scale '{scale}'; leave it out, or use {usual(dtype)}")


def refuse_block_int8(problem: object, remedy: str) -> NoReturn:
    raise TuneError(
        f"{problem}: CK's preshuffled block-scale kernels do not compile for int8: they scale "
        f"their sums in floating point, and cannot widen the weights; use fp8, or {remedy}"
    )


def require_whole_blocks(problem: object, dtype: str, **sizes: int) -> None:
    block = block_size(dtype)
    for name, size in sizes.items():
        if size % block:
            raise TuneError(
                f"{problem}: {name}={size} is not a multiple of the scale block, {block}; "
                f"pad it to {size - size % block + block}"
            )
