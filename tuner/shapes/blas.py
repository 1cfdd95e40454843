"""Parses the lines that PyTorch's TunableOp and hipBLASLt write about a GEMM, for `logs.py`.

Both libraries describe a linear layer in column-major order, as weights x activations. Their m is
therefore our N, and their n is our M. Their layout is TN: only the first operand is transposed.
These two lines both describe M=16, N=4096, K=512:

    GemmTunableOp_BFloat16_TN,tn_4096_16_512_ld_512_512_4096
    hipblaslt-bench -m 4096 -n 16 -k 512 --transA T --transB N --precision bf16_r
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
# The values of `--scaleA` and `--scaleB`. Any other value means block scales. A flag without a
# value reads as "true", which in early releases meant one scale for the tensor.
_HIP_SCALES = {
    "0": "tensor",
    "none": "tensor",
    "false": "tensor",
    "1": "tensor",
    "s": "tensor",
    "scalar": "tensor",
    "true": "tensor",
    "2": "rowwise",
    "v": "rowwise",
    "vector": "rowwise",
}
# Matches `-m 16`, `--lda=512` or a bare `--bias_vector`, and captures the name and any value.
_FLAG = re.compile(r"(?<!\S)--?([a-z]\w*)(?:[\s=]+(?!--?[a-z])(\S+))?")
_YAML_ENTRY = re.compile(r"(\w+): *([^,\s]+)")
# Lines of one shape differ only in the solution index. Removing it lets the shape be parsed once.
_SOLUTION_INDEX = re.compile(rb"--solution_index +\d+")
_CONTINUATION = re.compile(rb"\\\r?\n")


class TunableOpCall(NamedTuple):
    """Identifies a call as TunableOp does: by its problem and its operands' row strides.

    `problem` already holds the weights' stride, which is K plus its `row_pad`.
    """

    problem: Problem
    input_stride: int


def with_row_stride(gemm: Gemm, stride: int) -> Gemm:
    """Returns `gemm` with the `row_pad` that makes the weights' rows `stride` elements apart."""
    is_padded = stride > gemm.K and not (gemm.preshuffle or gemm.batched)
    return replace(gemm, row_pad=stride - gemm.K) if is_padded else gemm


def tunable_op_call(signature: str) -> TunableOpCall | None:
    """Parses `operator,sizes` from a row of TunableOp. Returns None if it is no linear layer."""
    # `_ld_` is followed by the row strides of the weights, the input and the output.
    strides = re.search(r"_ld_\d+_(\d+)_", signature)
    try:
        problem = _parse_tunable_op(signature, {})
    except TuneError:
        return None
    return TunableOpCall(problem, int(strides[1])) if strides else None


def tidied(chunk: bytes) -> bytes:
    """Puts each `hipblaslt-bench` command on one line, and removes its solution's number."""
    if b"\\" in chunk:
        chunk = _CONTINUATION.sub(b" ", chunk)
    return _SOLUTION_INDEX.sub(b"", chunk)


def _parse_tunable_op(text: str, _flags: Mapping[str, str]) -> Problem:
    """Parses TunableOp's `operator,sizes`, as in the first example at the top of this file."""
    operator, sizes = re.split(r'[,;\t" ]+', text)
    layout, n, m, k, *option_words = sizes.split("_")
    # An option's value is the word after its name, so `ld_512_512_4096_rw_1` has ld=512 and rw=1.
    options = dict(itertools.pairwise(option_words))
    # In `GemmTunableOp_BFloat16_TN`, the words are one type for all matrices, and then the layout.
    # A scaled GEMM has three types instead: those of both operands and of the result. A type such
    # as `Float8_e4m3fnuz` or `Float4_e2m1fn_x2` is one word, despite its underscores.
    words = re.findall(r"_((?:Float[48]_)?[a-zA-Z0-9]+(?:_x2)?)", operator)
    type_names = words[:-1] or [""]
    types = [_TORCH_TYPES.get(name.lower(), name) for name in type_names]
    operand_types, out_type = types[:2], types[-1]
    cells = {
        "M": m,
        "N": n,
        "K": k,
        "B": options.get("B", ""),
        "stride": options.get("ld", ""),
        "bias": str("AndBias" in operator or options.get("bias", "None") != "None"),
    }
    scale = "rowwise" if options.get("rw") == "1" else "tensor"
    return _linear_problem(cells, layout, operand_types, out_type, scale)


def _parse_bench_command(text: str, _flags: Mapping[str, str]) -> Problem:
    bench_flags = _FLAG.findall(_lowercase_unquoted(text))
    return _problem_of_settings({name: value or "true" for name, value in bench_flags})


def _parse_yaml(text: str, _flags: Mapping[str, str]) -> Problem:
    entries = _YAML_ENTRY.findall(_lowercase_unquoted(text))
    return _problem_of_settings(dict(entries))


def _lowercase_unquoted(text: str) -> str:
    return re.sub("['\"]", "", text.lower())


def _problem_of_settings(given: Mapping[str, str]) -> Problem:
    """Returns the problem for `hipblaslt-bench`'s settings. Absent ones take its defaults."""
    settings = {_HIP_ALIASES.get(name, name): value for name, value in given.items()}

    def type_of(matrix: str) -> str:
        name = settings.get(f"{matrix}_type", settings.get("precision", "f16_r"))
        return _HIP_TYPES.get(name, name)

    # hipBLASLt calls the weights A, the activations B, and the result D.
    operand_types, out_type = [type_of("a"), type_of("b")], type_of("d")
    cells = {
        "M": settings.get("n", "128"),
        "N": settings.get("m", "128"),
        "K": settings.get("k", "128"),
        "B": settings.get("batch_count", ""),
        "stride": settings.get("lda", ""),
        "bias": settings.get("bias_vector", ""),
        "preshuffle": settings.get("swizzlea", ""),
    }
    layout = settings.get("transa", "n") + settings.get("transb", "n")
    scale_modes = [settings.get("scalea", "0"), settings.get("scaleb", "0")]
    scales = {_HIP_SCALES.get(mode, "block") for mode in scale_modes}
    if "block" in scales and type_of("a") != "fp4":
        raise TuneError(
            f"no GEMM kernel takes {type_of('a')} with hipBLASLt's block scales, as in MXFP8"
        )
    scale = "rowwise" if "rowwise" in scales else "tensor"
    return _linear_problem(cells, layout, operand_types, out_type, scale)


def _linear_problem(
    cells: dict[str, str], layout: str, operands: list[str], out: str, scale: str
) -> Problem:
    """Returns the GEMM whose sizes are in `cells`, or raises if the product is no linear layer.

    `operands` and `out` are the types of the inputs and of the result. `scale` applies only to
    8-bit operands.
    """
    if layout.upper() != "TN":
        raise TuneError(f"{layout.upper()} products are not linear layers, which are TN")
    if len(set(operands)) > 1:
        raise TuneError(f"no kernel multiplies {operands[0]} by {operands[1]}")
    is_8_bit = operands[0].lower().startswith(("float8", "fp8", "int8"))
    types = {"dtype": operands[0], "out_dtype": out, "scale": scale if is_8_bit else ""}
    stride = int(cells["stride"]) if re.fullmatch(r"\d{1,9}", cells["stride"]) else 0
    return with_row_stride(Gemm.from_cells(cells | types, PLACE), stride)


# Each pattern captures the text before our M, then M itself, and then the text after M. The log
# reader calls the parser with the three groups joined, and with our flags, which are unused here.
TUNABLE_OP = LineFormat(
    b"TunableOp_",
    re.compile(
        rb'(Gemm[A-Za-z]{0,14}TunableOp_[0-9A-Z_a-z]{1,99}[,;\t" ]{1,4}[nt][nt]_\d+_)'
        rb"(\d{1,9})(_\d[0-9A-Z_a-z]{0,200})\W"
    ),
    _parse_tunable_op,
)
# The characters that a `hipblaslt-bench` command may contain. Any other character ends the command.
_IN_COMMAND = rb"""-\w \t.=:/+'\""""
HIPBLASLT = LineFormat(
    b"hipblaslt-bench",
    re.compile(
        rb"hipblaslt-bench([%s]{0,1500}?[ \t](?:-n|--sizen)[ \t='\"]+)(\d{1,9})([%s]{0,1500})[^%s]"
        % (_IN_COMMAND, _IN_COMMAND, _IN_COMMAND)
    ),
    _parse_bench_command,
)
# hipBLASLt's YAML has the same settings in one pair of braces: `{M: 4096, N: 16, transA: T, ...}`.
HIPBLASLT_YAML = LineFormat(
    b"transA:",
    re.compile(rb"\{((?:[^{}]{0,1500}?[\s,])?N: *)(\d{1,9})([^{}]{0,2000})\}"),
    _parse_yaml,
)
LINE_FORMATS = (TUNABLE_OP, HIPBLASLT, HIPBLASLT_YAML)
