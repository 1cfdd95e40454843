"""Describes element types by their short names, such as `bf16`, without importing torch."""

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from tuner import values
from tuner.devices import ARCHITECTURES

if TYPE_CHECKING:
    import torch

BYTES = {"fp4": 0.5, "int4": 0.5, "int8": 1, "fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4}
UNIT_ROUNDOFF = {"bf16": 2**-8, "fp16": 2**-11}
"""The worst relative error of one rounding."""

_TORCH_NAMES = {
    "int8": "int8",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp4": "float4_e2m1fn_x2",
    "int4": "int4",
}
_BARE_SPELLINGS = {torch_name: name for name, torch_name in _TORCH_NAMES.items()} | {
    "float8_e4m3fn": "fp8",
    "float8_e4m3fnuz": "fp8",
    "half": "fp16",
    "mxfp4": "fp4",
}
SPELLINGS = _BARE_SPELLINGS | {f"torch.{bare}": name for bare, name in _BARE_SPELLINGS.items()}
"""Maps other names of a type, such as `bfloat16` or `torch.bfloat16`, to the short name."""


def parser(*names: str) -> Callable[[str], str]:
    """Returns a parser that accepts these types, by their short names or by their `SPELLINGS`."""
    return values.one_of(*names, aliases=SPELLINGS)


parse_operand = parser("int8", "fp8", "fp4", "bf16", "fp16")
"""Parses a type that a matrix product can take as its input."""


def values_per_element(dtype: str) -> int:
    """Returns how many values one element of a tensor holds: torch packs fp4 two to a byte."""
    return 2 if dtype == "fp4" else 1


def is_quantised(dtype: str) -> bool:
    return BYTES[dtype] < 2


def float_bits(value: float) -> int:
    """Returns a float's bits as an integer, because a launch passes all scalars as integers."""
    return int(struct.unpack("i", struct.pack("f", value))[0])


def torch_name(dtype: str, gfx: str) -> str:
    """Returns torch's name for a type. fp8 has two encodings, and the GPU decides which is used."""
    if dtype == "fp8":
        is_fnuz = gfx in ARCHITECTURES and ARCHITECTURES[gfx].has_fnuz_fp8
        return "float8_e4m3fnuz" if is_fnuz else "float8_e4m3fn"
    return _TORCH_NAMES[dtype]


def to_torch(dtype: str, gfx: str) -> "torch.dtype":
    import torch

    torch_dtype: torch.dtype = getattr(torch, torch_name(dtype, gfx))
    return torch_dtype
