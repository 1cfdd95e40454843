"""The lines that AITER logs when it looks a shape up, found or not, old and current."""

import re
from collections.abc import Mapping

from tuner.aiter import formats
from tuner.aiter.formats import Format
from tuner.errors import TuneError
from tuner.ops.gemm import Gemm
from tuner.ops.log_lines import PLACE, LineFormat
from tuner.ops.problem import Problem

_FIELD = re.compile(r"(\w+)[:=]'?([\w.]+)")
_MOE_DEVICE = re.compile(rb" for \((?:'gfx\w+', )?(\d{1,4})(?:, \d+){5}, ")
_GEMM_DEVICE = re.compile(rb"cu_num = (\d{1,4}) ")


def cu_nums(text: bytes) -> list[int]:
    """The CU counts that the lines name. A GEMM's miss names none."""
    return [int(count) for line in (_MOE_DEVICE, _GEMM_DEVICE) for count in line.findall(text)]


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
    return formats.format_for(table[0], cells) if table else None


def _moe(text: str, _: Mapping[str, str]) -> Problem:
    # int4 weights are packed eight to a word.
    key = [word.strip("' ").replace("torch.uint32", "torch.int4") for word in text.split(",")]
    return formats.MOE.problem(dict(zip(formats.MOE.shape_columns, key, strict=False)), PLACE)


def _gemm_line(marker: bytes, table: bytes) -> LineFormat:
    """Looking ahead leaves a line that starts inside this one to be found as well."""
    shape = rb"shape (?:is )?((?:B:\d+, )?M:)(\d{1,9})"
    return LineFormat(marker, re.compile(shape + rb"(?=(, N:.{0,400}" + table + rb"))"), _gemm)


LINE_FORMATS = (
    _gemm_line(b".csv", rb"\.csv"),
    _gemm_line(b"in CKGEMM", rb"in CKGEMM(?: or asmGEMM)?"),
    _gemm_line(b"in ASMGEMM", rb"in ASMGEMM"),
    LineFormat(
        b"[fused_moe] using",
        re.compile(
            # The key starts with the GPU in later releases. Five sizes come before the activation.
            rb"\[fused_moe\] using .{0,600} for \((?:'gfx\w+', )?(?:\d+, )?"
            rb"()(\d{1,9})((?:, \d+){4}, [^\d)][^)]{0,400})\)"
        ),
        _moe,
    ),
)
