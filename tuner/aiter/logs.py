"""Parses the lines and keys of AITER's lookups, as old and current releases write them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from tuner import dtypes
from tuner.aiter import formats
from tuner.aiter.formats import Format
from tuner.errors import TuneError
from tuner.ops.gemm import Gemm
from tuner.ops.log_lines import PLACE, LineFormat
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem

_FIELD = re.compile(r"(\w+)[:=]'?([\w.]+)")
_MOE_DEVICE = re.compile(rb" for \((?:'(gfx\w+)', )?(\d{1,4})(?:, \d+){5}, ")
# The empty group stands for `gfx`, which GEMM lines lack, so that both patterns give pairs.
_GEMM_DEVICE = re.compile(rb"cu_num = ()(\d{1,4}) ")


def gpus_in(text: bytes) -> set[tuple[str, int]]:
    """Returns each architecture and CU count that the lines name. Older lines give no `gfx`."""
    found = {*_MOE_DEVICE.findall(text), *_GEMM_DEVICE.findall(text)}
    return {(gfx.decode(), int(count)) for gfx, count in found}


def moe_of_line(line: str) -> Moe:
    """Returns the MoE problem that `fused_moe` looked up, given its log line."""
    found = MOE_LINE.pattern.search(line.encode())
    if not found:
        raise TuneError("this AITER does not log the key of its MoE lookup")
    moe = _moe(b"".join(found.groups()).decode(), {})
    assert isinstance(moe, Moe)
    return moe


def gemm_of_key(module: str, function: str, key: Mapping[str, Any], out_dtype: str) -> Gemm:
    """Returns the problem of a GEMM lookup.

    Args:
        module: AITER's module that has the lookup.
        function: The function of that module that called the lookup.
        key: The lookup's arguments, by name.
        out_dtype: torch's name for the result's type. Only the bf16 table's key has it.
    """
    of_module = [format for format in formats.FORMATS if format.op.module == module]
    named = [f for f in of_module if function in (f.op.function, f"{f.op.function}_CK")]
    by_table = _format_of_table(str(key.get("tuned_file", "")), {})
    # The calling function decides the format, or else the table's name, or else the module.
    format = next(iter(named), by_table or (of_module[0] if len(of_module) == 1 else None))
    if not format:
        raise TuneError("it reads a table of AITER's that tune does not know")
    cells = {name.replace("otype", "outdtype"): str(value) for name, value in key.items()}
    gemm = format.problem(cells, PLACE)
    assert isinstance(gemm, Gemm)
    if format is formats.BF16:
        return gemm
    return replace(gemm, out_dtype=dtypes.SPELLINGS.get(out_dtype, gemm.out_dtype))


def _gemm(text: str, flags: Mapping[str, str]) -> Problem:
    # Ranks share a stream, so another line may begin inside this one.
    text = re.split(r"shape (?:is )?[BM]:", text)[0]
    cells = dict(_FIELD.findall(text))
    if "otype" in cells:
        cells["outdtype"] = cells["otype"]
    table = re.search(r"[^\s/]+\.csv|CKGEMM|ASMGEMM", text)
    if table and (purpose := formats.other_table(table[0])):
        raise TuneError(f"{table[0]} is AITER's table for {purpose}, which tune does not tune")
    format = _format(text, cells)
    if format in (formats.ROWWISE, formats.PRESHUFFLE) and flags.get("dtype") in ("int8", "fp8"):
        cells.setdefault("q_dtype_w", flags["dtype"])  # old releases do not log it
    if format:
        return format.problem(cells, PLACE)
    if not table:
        raise TuneError("a line of AITER's is cut short")
    if "dtype" not in flags:
        raise TuneError(
            f"'{table[0]}' does not tell which family AITER looked in; "
            "name it with --dtype, --scale and --preshuffle"
        )
    return Gemm.from_cells(
        {**flags, **cells, "dtype": cells.get("q_dtype_w", flags["dtype"])}, PLACE
    )


def _format(text: str, cells: Mapping[str, str]) -> Format | None:
    if "B" in cells:
        return formats.BF16_BATCHED if "dtype is bf16" in text else formats.BATCHED
    if "CKGEMM or asmGEMM" in text:
        return formats.A4W4
    if "/aiter/configs/tuned_gemm.csv" in text:  # the default of 0.1.7
        return formats.BF16
    table = re.search(r"\S+\.csv", text)
    return _format_of_table(table[0], cells) if table else None


def _format_of_table(path: str, cells: Mapping[str, str]) -> Format | None:
    # SGLang adds its own rows to a table, and saves it as `a8w8_bpreshuffle.<hash>.csv`.
    short_name = PurePath(path).name.partition(".")[0]
    renamed = next((format for format in formats.FORMATS if format.name == short_name), None)
    return formats.format_for(path, cells) or renamed


def _moe(text: str, _: Mapping[str, str]) -> Problem:
    # int4 weights are packed eight to a word.
    key = [word.strip("' ").replace("torch.uint32", "torch.int4") for word in text.split(",")]
    return formats.MOE.problem(dict(zip(formats.MOE.shape_columns, key, strict=False)), PLACE)


def _gemm_line(marker: bytes, table: bytes) -> LineFormat:
    """Returns a GEMM line's format. Its lookahead lets a line that starts inside it match too."""
    shape = rb"shape (?:is )?((?:B:\d+, )?M:)(\d{1,9})"
    return LineFormat(marker, re.compile(shape + rb"(?=(, N:.{0,400}" + table + rb"))"), _gemm)


GEMM_LINES = (
    _gemm_line(b".csv", rb"\.csv"),
    _gemm_line(b"in CKGEMM", rb"in CKGEMM(?: or asmGEMM)?"),
    _gemm_line(b"in ASMGEMM", rb"in ASMGEMM"),
)
MOE_LINE = LineFormat(
    b"[fused_moe] using",
    re.compile(
        # The key starts with the GPU in later releases. Five sizes come before the activation.
        rb"\[fused_moe\] using .{0,600} for \((?:'gfx\w+', )?(?:\d+, )?"
        rb"()(\d{1,9})((?:, \d+){4}, [^\d)][^)]{0,400})\)"
    ),
    _moe,
)
LINE_FORMATS = (*GEMM_LINES, MOE_LINE)
