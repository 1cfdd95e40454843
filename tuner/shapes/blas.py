"""Lines of PyTorch's TunableOp and of hipBLASLt.

Both describe a linear layer column-major, as weights x activations: their m is our N, their n
is our M, and its operands are transposed and plain (TN).
"""

import itertools
import re
from collections.abc import Mapping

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
    "i8_r": "int8",
}
_VECTOR_SCALE = "2"


def _tunable_op(text: str, _: Mapping[str, str]) -> Problem:
    name, signature = re.split(r'[,;\t" ]+', text)
    layout, n, m, k, *rest = signature.split("_")
    options = dict(itertools.pairwise(rest))
    found = re.findall(r"_((?:Float[48]_)?[a-zA-Z0-9]+)", name)[:-1] or [""]
    types = [_TORCH_TYPES.get(found_type.lower(), found_type) for found_type in found]
    cells = {
        "M": m,
        "N": n,
        "K": k,
        "B": options.get("B", ""),
        "bias": str("AndBias" in name or options.get("bias", "None") != "None"),
    }
    return _linear(cells, layout, types[:2], types[-1], is_rowwise=options.get("rw") == "1")


def _hipblaslt(text: str, _: Mapping[str, str]) -> Problem:
    words = text.split()
    options = dict(itertools.pairwise(words))
    a, b, out = (options.get(f"--{operand}_type", "f16_r") for operand in "abd")
    cells = {
        "M": options["-n"],
        "N": options["-m"],
        "K": options.get("-k", ""),
        "B": options.get("--batch_count", ""),
        "bias": str("--bias_vector" in words),
    }
    layout = options.get("--transA", "N") + options.get("--transB", "N")
    a, b, out = (_HIP_TYPES.get(name, name) for name in (a, b, out))
    is_rowwise = _VECTOR_SCALE in (options.get("--scaleA"), options.get("--scaleB"))
    return _linear(cells, layout, [a, b], out, is_rowwise=is_rowwise)


def _linear(
    cells: dict[str, str], layout: str, operands: list[str], out: str, *, is_rowwise: bool
) -> Problem:
    if layout.upper() != "TN":
        raise TuneError(f"{layout.upper()} products are not linear layers, which are TN")
    if len({*operands}) > 1:
        raise TuneError(f"no kernel multiplies {operands[0]} by {operands[1]}")
    is_scaled = operands[0].lower().startswith(("float8", "fp8", "int8"))
    scale = ("rowwise" if is_rowwise else "tensor") if is_scaled else ""
    return Gemm.from_cells(cells | {"dtype": operands[0], "out_dtype": out, "scale": scale}, PLACE)


TUNABLE_OP = LineFormat(
    b"TunableOp_",
    re.compile(
        rb'(Gemm[A-Za-z]{0,14}TunableOp_[0-9A-Z_a-z]{1,99}[,;\t" ]{1,4}[nt][nt]_\d+_)'
        rb"(\d{1,9})(_\d[0-9A-Z_a-z]{0,200})\W"
    ),
    _tunable_op,
)
HIPBLASLT = LineFormat(
    b"hipblaslt-bench",
    re.compile(
        rb"hipblaslt-bench +(?:--\w+ +\w+ +){0,9}(-m +\d+ +-n +)(\d{1,9})( .{0,900}--d_type +\w+)"
    ),
    _hipblaslt,
)
