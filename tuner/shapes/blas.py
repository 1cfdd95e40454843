"""Parses the lines that PyTorch's TunableOp and hipBLASLt write about a GEMM.

Both describe a linear layer in column-major order, as weights x activations. Their m is therefore
our N, and their n is our M. The first operand is transposed and the second is not, which is TN.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tuner.errors import TuneError
from tuner.ops.gemm import Gemm
from tuner.ops.log_lines import PLACE, LineFormat
from tuner.ops.problem import Problem

_TORCH_TYPES = {"half": "fp16", "float": "fp32"}
_HIP_TYPES = {
    "bf16_r": "bf16",
    "f16_r": "fp16",
    "f32_r": "fp32",
    "f8_r": "fp8",
    "f8_fnuz_r": "fp8",
    "f4_r": "fp4",
    "i8_r": "int8",
}
_HIP_ALIASES = {"sizem": "m", "sizen": "n", "sizek": "k", "r": "precision"}
# A flag without a value reads as "true". In early releases it meant one scale for the tensor.
_HIP_SCALES = {
    **dict.fromkeys(("0", "none", "false", "1", "s", "scalar", "true"), "tensor"),
    **dict.fromkeys(("2", "v", "vector"), "rowwise"),
}
_FLAG = re.compile(r"(?<!\S)--?([a-z]\w*)(?:[\s=]+(?!--?[a-z])(\S+))?")
_KEY = re.compile(r"(\w+): *([^,\s]+)")
# Lines of one shape differ only in the solution index. Removing it lets the shape be parsed once.
_NOISE = re.compile(rb"--solution_index +\d+")
_CONTINUATION = re.compile(rb"\\\r?\n")


class TunableOpCall(NamedTuple):
    """Identifies a call as TunableOp does. A row serves only calls with the same strides."""

    problem: Problem
    input_stride: int


def with_row_stride(gemm: Gemm, stride: int) -> Gemm:
    """Returns the product with this many elements from one row of its weights to the next."""
    is_padded = stride > gemm.K and not (gemm.preshuffle or gemm.batched)
    return replace(gemm, row_pad=stride - gemm.K) if is_padded else gemm


def tunable_op_call(signature: str) -> TunableOpCall | None:
    """Returns the call for a row's first two fields, or None if the call is no linear layer's."""
    strides = re.search(r"_ld_\d+_(\d+)_", signature)
    try:
        problem = _tunable_op(signature, {})
    except TuneError:
        return None
    return TunableOpCall(problem, int(strides[1])) if strides else None


def tidied(chunk: bytes) -> bytes:
    """Puts each `hipblaslt-bench` command on one line, and removes its solution's number."""
    return _NOISE.sub(b"", _CONTINUATION.sub(b" ", chunk) if b"\\" in chunk else chunk)


def _tunable_op(text: str, _: Mapping[str, str]) -> Problem:
    name, signature = re.split(r'[,;\t" ]+', text)
    layout, n, m, k, *rest = signature.split("_")
    options = dict(itertools.pairwise(rest))
    found = re.findall(r"_((?:Float[48]_)?[a-zA-Z0-9]+(?:_x2)?)", name)[:-1] or [""]
    types = [_TORCH_TYPES.get(found_type.lower(), found_type) for found_type in found]
    cells = {
        "M": m,
        "N": n,
        "K": k,
        "B": options.get("B", ""),
        "stride": options.get("ld", ""),
        "bias": str("AndBias" in name or options.get("bias", "None") != "None"),
    }
    scale = "rowwise" if options.get("rw") == "1" else "tensor"
    return _linear(cells, layout, types[:2], types[-1], scale)


def _command(text: str, _: Mapping[str, str]) -> Problem:
    return _hipblaslt({name: value or "true" for name, value in _FLAG.findall(_plain(text))})


def _yaml(text: str, _: Mapping[str, str]) -> Problem:
    return _hipblaslt(dict(_KEY.findall(_plain(text))))


def _plain(text: str) -> str:
    return re.sub("['\"]", "", text.lower())


def _hipblaslt(given: Mapping[str, str]) -> Problem:
    """Returns the problem for `hipblaslt-bench`'s settings, in lower case, with its defaults."""
    settings = {_HIP_ALIASES.get(name, name): value for name, value in given.items()}
    names = (settings.get(f"{side}_type", settings.get("precision", "f16_r")) for side in "abd")
    a, b, out = (_HIP_TYPES.get(name, name) for name in names)
    cells = {
        **{ours: settings.get(theirs, "128") for ours, theirs in ("Mn", "Nm", "Kk")},
        "B": settings.get("batch_count", ""),
        "stride": settings.get("lda", ""),
        "bias": settings.get("bias_vector", ""),
        "preshuffle": settings.get("swizzlea", ""),
    }
    layout = settings.get("transa", "n") + settings.get("transb", "n")
    scales = {_HIP_SCALES.get(settings.get(f"scale{side}", "0"), "block") for side in "ab"}
    if "block" in scales and a != "fp4":
        raise TuneError(f"no GEMM kernel takes {a} with hipBLASLt's block scales, as in MXFP8")
    return _linear(cells, layout, [a, b], out, "rowwise" if "rowwise" in scales else "tensor")


def _linear(
    cells: dict[str, str], layout: str, operands: list[str], out: str, scale: str
) -> Problem:
    """Returns the problem of a linear layer. `scale` applies only to 8-bit operands."""
    if layout.upper() != "TN":
        raise TuneError(f"{layout.upper()} products are not linear layers, which are TN")
    if len({*operands}) > 1:
        raise TuneError(f"no kernel multiplies {operands[0]} by {operands[1]}")
    is_8_bit = operands[0].lower().startswith(("float8", "fp8", "int8"))
    types = {"dtype": operands[0], "out_dtype": out, "scale": scale if is_8_bit else ""}
    stride = int(cells["stride"]) if re.fullmatch(r"\d{1,9}", cells["stride"]) else 0
    return with_row_stride(Gemm.from_cells(cells | types, PLACE), stride)


TUNABLE_OP = LineFormat(
    b"TunableOp_",
    re.compile(
        rb'(Gemm[A-Za-z]{0,14}TunableOp_[0-9A-Z_a-z]{1,99}[,;\t" ]{1,4}[nt][nt]_\d+_)'
        rb"(\d{1,9})(_\d[0-9A-Z_a-z]{0,200})\W"
    ),
    _tunable_op,
)
_IN_COMMAND = rb"""-\w \t.=:/+'\""""
HIPBLASLT = LineFormat(
    b"hipblaslt-bench",
    re.compile(
        rb"hipblaslt-bench([%s]{0,1500}?[ \t](?:-n|--sizen)[ \t='\"]+)(\d{1,9})([%s]{0,1500})[^%s]"
        % ((_IN_COMMAND,) * 3)
    ),
    _command,
)
HIPBLASLT_YAML = LineFormat(
    b"transA:",
    re.compile(rb"\{((?:[^{}]{0,1500}?[\s,])?N: *)(\d{1,9})([^{}]{0,2000})\}"),
    _yaml,
)
LINE_FORMATS = (TUNABLE_OP, HIPBLASLT, HIPBLASLT_YAML)
