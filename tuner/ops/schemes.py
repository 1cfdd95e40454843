"""Defines quantisation schemes: the types of a product's operands, and how the operands are scaled.

Tables and flags give a scheme as the columns `dtype`, `weight_dtype` and `scale`. Code reads
`problem.scheme` instead, because the word `block` in the `scale` column means blocks of 128 for
8-bit types and blocks of 32 for fp4. Each kernel family, such as CK's block-scale GEMM, lists the
schemes that it supports, so a scheme that is added here has no kernels until a family lists it.
"""

import enum
from dataclasses import dataclass

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops.scaling import BLOCK, FINE_BLOCK, MX_BLOCK
from tuner.values import round_up


class Scaling(enum.Enum):
    """Which values of an operand share one scale."""

    NONE = "none"
    TENSOR = "tensor"
    ROWWISE = "rowwise"
    BLOCK = "block"
    """Blocks of 1 x 128 activations and of 128 x 128 weights share a scale."""
    FINE_BLOCK = "block64"
    """Blocks of 1 x 64 activations and of 64 x 64 weights share a scale."""
    MICRO = "block32"
    """Each 32 values of a row share a scale, as in the MX formats."""


@dataclass(frozen=True)
class Scheme:
    """Says which types a product's operands have, and how they are scaled."""

    dtype: str
    """The type of the activations in the product."""
    weight_dtype: str
    scale: str
    """The value of the `scale` column. `scaling` says what it means."""

    @property
    def has_mxfp4_weights(self) -> bool:
        return self.weight_dtype == "fp4"

    @property
    def has_mxfp4_activations(self) -> bool:
        return self.dtype == "fp4"

    @property
    def scaling(self) -> Scaling:
        return Scaling.MICRO if self.has_mxfp4_weights else Scaling(self.scale)

    @property
    def is_scaled(self) -> bool:
        return self.scaling is not Scaling.NONE

    @property
    def block_k(self) -> int | None:
        """How many values along K share a scale, or None if a whole row shares it."""
        sizes = {Scaling.BLOCK: BLOCK, Scaling.FINE_BLOCK: FINE_BLOCK, Scaling.MICRO: MX_BLOCK}
        return sizes.get(self.scaling)

    @property
    def weight_block(self) -> int | None:
        """The side of the square of weights that share a scale, if the scales are for squares."""
        return self.block_k if self.scaling in (Scaling.BLOCK, Scaling.FINE_BLOCK) else None

    def require_valid(self) -> None:
        """Raises `TuneError` if the weights' type cannot have this kind of scale."""
        usual = usual_scale(self.weight_dtype)
        if self.scale == usual:
            return
        # fp4 always has block scales, and unquantised types have none. Other types need some scale.
        has_fixed_scale = self.has_mxfp4_weights or not dtypes.is_quantised(self.weight_dtype)
        if has_fixed_scale or self.scale == "none":
            raise TuneError(
                f"{self.weight_dtype} cannot take scale '{self.scale}'; "
                f"leave it out, or use {usual}"
            )

    def require_whole_blocks(self, problem: object, **sizes: int) -> None:
        """Raises `TuneError` if one of the problem's `sizes` is no multiple of `block_k`."""
        block = self.block_k or 1
        for name, size in sizes.items():
            if size % block:
                raise TuneError(
                    f"{problem}: {name}={size} is not a multiple of the scale block, {block}; "
                    f"pad it to {round_up(size, block)}"
                )


BF16 = Scheme("bf16", "bf16", "none")
FP16 = Scheme("fp16", "fp16", "none")
INT8_ROWWISE = Scheme("int8", "int8", "rowwise")
FP8_ROWWISE = Scheme("fp8", "fp8", "rowwise")
INT8_TENSOR = Scheme("int8", "int8", "tensor")
FP8_TENSOR = Scheme("fp8", "fp8", "tensor")
INT8_BLOCK = Scheme("int8", "int8", "block")
FP8_BLOCK = Scheme("fp8", "fp8", "block")
FP8_FINE_BLOCK = Scheme("fp8", "fp8", "block64")
MXFP4 = Scheme("fp4", "fp4", "block")

UNSCALED = (BF16, FP16)
ROWWISE = (INT8_ROWWISE, FP8_ROWWISE)
PER_TENSOR = (INT8_TENSOR, FP8_TENSOR)
BLOCK_SCALED = (INT8_BLOCK, FP8_BLOCK)


def usual_scale(weight_dtype: str) -> str:
    """Returns the value that the `scale` column has when the user leaves it out."""
    if weight_dtype == MXFP4.weight_dtype:
        return MXFP4.scale
    return "rowwise" if dtypes.is_quantised(weight_dtype) else "none"


def scheme_of(dtype: str, weight_dtype: str = "", scale: str = "") -> Scheme:
    """Returns the scheme for these three columns. An empty column takes its default."""
    weight_dtype = weight_dtype or dtype
    return Scheme(dtype, weight_dtype, scale or usual_scale(weight_dtype))
