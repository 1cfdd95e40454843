"""Parses the lines in which AITER logs a table lookup, and returns the shape that it looked up.

Old and current releases word these lines differently. Shortened, they look like this:

    shape is M:7, N:4096, K:7168, not found tuned config in /tmp/a8w8_blockscale_tuned_gemm.csv
    [fused_moe] using 2stage default for (304, 16, 7168, 256, 256, 8, 'ActivationType.Silu', ...)

`shapes/logs.py` scans a server's log with `LINE_FORMATS`. `shapes/recordings.py` passes the lookups
that `tune record` captured to `gemm_of_key` and `moe_of_line`.
"""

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

_NAME_AND_VALUE = re.compile(r"(\w+)[:=]'?([\w.]+)")  # matches `M:7` and `dtype='torch.bfloat16'`
# Matches a MoE key's optional gfx and its CU count, as in `('gfx942', 304, `, before five sizes.
_MOE_DEVICE = re.compile(rb" for \((?:'(gfx\w+)', )?(\d{1,4})(?:, \d+){5}, ")
# Matches `cu_num = 304 `. GEMM lines have no gfx, so an empty group takes its place.
_GEMM_DEVICE = re.compile(rb"cu_num = ()(\d{1,4}) ")


def gpus_in(text: bytes) -> set[tuple[str, int]]:
    """Returns each (gfx, CU count) that the lines name. The gfx is "" for a line without one."""
    matches = {*_MOE_DEVICE.findall(text), *_GEMM_DEVICE.findall(text)}
    return {(gfx.decode(), int(count)) for gfx, count in matches}


def moe_of_line(line: str) -> Moe:
    """Returns the MoE problem that `fused_moe` looked up, given its log line."""
    match = MOE_LINE.pattern.search(line.encode())
    if not match:
        raise TuneError("this AITER does not log the key of its MoE lookup")
    moe = _parse_moe(b"".join(match.groups()).decode(), {})
    assert isinstance(moe, Moe)
    return moe


def gemm_of_key(module: str, function: str, key: Mapping[str, Any], out_dtype: str) -> Gemm:
    """Returns the problem of a GEMM lookup.

    Args:
        module: AITER's module that has the lookup.
        function: The function of that module that called the lookup.
        key: The lookup's arguments, by name.
        out_dtype: torch's name for the result's type, as the caller passed it to the op. It is
            ignored for the bf16 table, which is the only table whose key has that type.
    """
    format = _format_of_call(module, function, str(key.get("tuned_file", "")))
    if not format:
        raise TuneError("it reads a table of AITER's that tune does not know")
    # The lookup's argument `otype` is the table's column `outdtype`.
    cells = {name.replace("otype", "outdtype"): str(value) for name, value in key.items()}
    gemm = format.problem(cells, PLACE)
    assert isinstance(gemm, Gemm)
    if format is formats.BF16:
        return gemm
    return replace(gemm, out_dtype=dtypes.SPELLINGS.get(out_dtype, gemm.out_dtype))


def _format_of_call(module: str, function: str, tuned_file: str) -> Format | None:
    """Returns the kind of table that a recorded lookup reads, or None if it is unknown.

    The table is identified by the op `function` that made the lookup, or else by the name of
    `tuned_file`. Failing both, it is the table of `module`, if that module has only one.
    """
    module_formats = [format for format in formats.FORMATS if format.op.module == module]
    for format in module_formats:
        if function in (format.op.function, f"{format.op.function}_CK"):
            return format
    if by_file := _format_of_table(tuned_file, cells={}):
        return by_file
    return module_formats[0] if len(module_formats) == 1 else None


def _parse_gemm(text: str, flags: Mapping[str, str]) -> Problem:
    """Returns a GEMM line's problem. The user's `flags` supply the types that a line omits."""
    # The server's ranks write to one stream, so another rank's line may begin inside this line.
    # Keep only the text before such a line.
    text = re.split(r"shape (?:is )?[BM]:", text)[0]
    cells = dict(_NAME_AND_VALUE.findall(text))
    if "otype" in cells:  # the table calls the result's type `outdtype`
        cells["outdtype"] = cells["otype"]
    # Old releases write only `CKGEMM` or `ASMGEMM` in place of the table's file name.
    table = re.search(r"[^\s/]+\.csv|CKGEMM|ASMGEMM", text)
    if table and (purpose := formats.other_table(table[0])):
        raise TuneError(f"{table[0]} is AITER's table for {purpose}, which tune does not tune")
    format = _format_of_line(text, cells)
    # Old releases do not log the weights' type, `q_dtype_w`, so `--dtype` supplies it.
    if format in (formats.ROWWISE, formats.PRESHUFFLE) and flags.get("dtype") in ("int8", "fp8"):
        cells.setdefault("q_dtype_w", flags["dtype"])
    if format:
        return format.problem(cells, PLACE)
    if not table:
        raise TuneError("a line of AITER's log is cut short")
    # The line names a table whose kind is unknown, so the types must come from the user's flags.
    if "dtype" not in flags:
        raise TuneError(
            f"'{table[0]}' does not tell which family AITER looked in; "
            "name it with --dtype, --scale and --preshuffle"
        )
    dtype = cells.get("q_dtype_w", flags["dtype"])
    return Gemm.from_cells({**flags, **cells, "dtype": dtype}, PLACE)


def _format_of_line(text: str, cells: Mapping[str, str]) -> Format | None:
    """Returns the kind of table that a GEMM line is about, or None if the line does not tell."""
    if "B" in cells:  # only the batched ops log a batch size
        return formats.BF16_BATCHED if "dtype is bf16" in text else formats.BATCHED
    if "CKGEMM or asmGEMM" in text:  # only the fp4 GEMM uses these words
        return formats.A4W4
    if "/aiter/configs/tuned_gemm.csv" in text:  # the bf16 table's name in AITER 0.1.7
        return formats.BF16
    table = re.search(r"\S+\.csv", text)
    return _format_of_table(table[0], cells) if table else None


def _format_of_table(path: str, cells: Mapping[str, str]) -> Format | None:
    """Returns the kind of table at `path`, going by its file name or by the columns in `cells`."""
    # SGLang adds its own rows to a table, and saves it as `a8w8_bpreshuffle.<hash>.csv`. Such a
    # file is recognised by its name up to the first dot.
    short_name = PurePath(path).name.partition(".")[0]
    by_short_name = next((format for format in formats.FORMATS if format.name == short_name), None)
    return formats.format_for(path, cells) or by_short_name


def _parse_moe(text: str, _flags: Mapping[str, str]) -> Problem:
    """Returns the problem of a MoE line's key, whose values come in the table's column order."""
    # AITER logs int4 weights as uint32, because it packs eight of them into a word.
    key = [word.strip("' ").replace("torch.uint32", "torch.int4") for word in text.split(",")]
    return formats.MOE.problem(dict(zip(formats.MOE.shape_columns, key, strict=False)), PLACE)


def _gemm_line_format(marker: bytes, table: bytes) -> LineFormat:
    """Tells the log scanner how to find and parse one wording of GEMM line.

    The scanner skips the lines that lack the bytes `marker`. In the others, it matches from `shape`
    up to the table's name, whose end is the regex `table`. It needs three groups: the text before
    M, M itself, and the text after M. Lines that differ only in M are then parsed only once.
    """
    before_m_and_m = rb"shape (?:is )?((?:B:\d+, )?M:)(\d{1,9})"
    # Another rank's line may start inside the text after M. That text is matched by a lookahead,
    # which does not consume it, so that the other line can be matched too.
    after_m = rb"(?=(, N:.{0,400}" + table + rb"))"
    return LineFormat(marker, re.compile(before_m_and_m + after_m), _parse_gemm)


GEMM_LINES = (
    _gemm_line_format(b".csv", rb"\.csv"),
    _gemm_line_format(b"in CKGEMM", rb"in CKGEMM(?: or asmGEMM)?"),
    _gemm_line_format(b"in ASMGEMM", rb"in ASMGEMM"),
)
MOE_LINE = LineFormat(
    b"[fused_moe] using",
    re.compile(
        rb"\[fused_moe\] using .{0,600} for \("
        rb"(?:'gfx\w+', )?(?:\d+, )?"  # later releases start the key with a gfx or a CU count
        rb"()(\d{1,9})"  # the text before the token count, which is empty, and the token count
        rb"((?:, \d+){4}, [^\d)][^)]{0,400})\)"  # four sizes, then the activation and the types
    ),
    _parse_moe,
)
LINE_FORMATS = (*GEMM_LINES, MOE_LINE)
