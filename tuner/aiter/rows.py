"""Converts the lines of AITER's tuned tables to our `Row`s and back, for imports and exports.

A `Format` describes one of AITER's tables. Its columns differ from ours in a few places:

    AITER                       ours
    libtype                     backend
    splitK (ksplit for MoE)     split_k, which is always a count, while `splitK` may be a log2
    kernelName1, kernelName2    kernelName, as `FIRST+SECOND`

An imported row should export as the same line. So where our columns cannot express one of AITER's
values, the row keeps that value in an extra cell: `aiter_fp8` or `aiter_splitK`.
"""

import functools
import logging
import re
from pathlib import Path

from tuner import dtypes
from tuner.aiter import formats
from tuner.aiter.deploy.tables import GFX_BY_CU_NUM
from tuner.aiter.formats import MOE, Format, Split
from tuner.csvfile import Sheet, read_sheet
from tuner.errors import TuneError
from tuner.tables.reading import RowReader, ShapeReader, read_device, read_rows
from tuner.tables.row import ORIGIN, Row

logger = logging.getLogger("tuner")

# The largest `splitK` that is read, for each thing that the column can mean.
MAX_SPLIT_NUMBER = {Split.LOG2: 30, Split.COUNT: 2**30, Split.IGNORED: 2**30}
STAGE_JOINER = "+"

# Maps two columns that only the bf16 table has to our names for them.
_OUR_NAMES = {"solidx": "kernelId", "err_ratio": "errRatio"}


def read_table(path: Path, format: Format) -> list[Row]:
    """Returns the rows of a table that AITER ships. Skips unreadable rows, with one warning.

    A newer AITER may have rows of types or activations that we do not know. Skipping those rows is
    safe, because no shape that we tune has such a type.
    """
    sheet = read_sheet(
        path, formats.COLUMNS, is_header=lambda columns: "cu_num" in columns, wanted="cu_num"
    )
    faults: list[TuneError] = []
    rows = read_rows(sheet, row_reader(sheet, format), faults.append)
    if faults:
        count = "1 row" if len(faults) == 1 else f"{len(faults):,} rows"
        place, cause = faults[0].place, faults[0].reason.text
        logger.warning(
            "Skipped %s of AITER's that tune cannot read, at %s: %s", count, place, cause
        )
    return rows


def row_reader(sheet: Sheet, format: Format) -> RowReader:
    """Returns a function that reads one line of `sheet`, which has AITER's column names."""
    shapes = ShapeReader(format.shape_columns, format.axis, sheet.columns, format.problem)
    split_column = "ksplit" if format is MOE else "splitK"
    # Old tables lack some shape columns, which then get defaults. But if the table's key also has
    # an unknown column, AITER has probably renamed the missing one. The default could then give a
    # wrong shape, so the rows are refused.
    missing = [name for name in format.shape_columns if name not in sheet.columns]
    unknown = format.unknown_key_columns([name for name in sheet.columns if name])

    def read(cells: dict[str, str], place: str) -> Row:
        if missing and unknown:
            raise TuneError(
                f"{place}: the key has {unknown[0]}, which tune does not know, and no "
                f"{missing[0]}; rename the column, or upgrade tune"
            )
        gfx, cu_num = device_of(cells.pop("gfx", ""), cells.pop("cu_num", ""), place)
        if encoding := _foreign_fp8(cells.get("q_dtype_w", ""), gfx):
            cells["aiter_fp8"] = encoding
        problem = shapes.take(cells, place)
        # `err_ratio` needs no such renaming, since `read_rows` respells it as `errRatio`.
        if "solidx" in cells:
            cells["kernelId"] = cells.pop("solidx")
        if format is MOE:
            cells["kernelName"] = cells.pop("kernelName1", "")
            if cells.get("kernelName2", "") not in ("", "Null"):
                cells["kernelName"] += STAGE_JOINER + cells.pop("kernelName2")
        backend = cells.pop("libtype", "").lower() or backend_of(cells.get("kernelName", ""))
        split_text = cells.pop(split_column, "")
        try:
            cells["split_k"], original_number = _read_split(format, backend, split_text)
        except ValueError as error:
            raise TuneError(f"{place}: {split_column} is '{split_text[:80]}'; {error}") from None
        if original_number:
            cells["aiter_splitK"] = original_number
        cells["backend"] = backend
        cells[ORIGIN] = "aiter"  # marks the row as imported
        return Row(gfx, cu_num, problem, cells, place)

    return read


def record_of(row: Row, format: Format) -> dict[str, str]:
    """Returns the row as a line of AITER's table, by column.

    The table's `splitK` must be able to express the row's split. A log2 cannot express 3 splits.
    """
    split = format.split_of(row["backend"])  # converts between AITER's `splitK` and our count
    split_k = int(row["split_k"])
    # Write back AITER's original number, unless the row's `split_k` has changed since the import.
    original = row["aiter_splitK"]
    if re.fullmatch("[0-9]{1,3}", original) and split.read(int(original)) == split_k:
        split_text = original
    else:
        split_text = str(split.write(split_k))
    first_stage, _, second_stage = row["kernelName"].partition(STAGE_JOINER)
    shape = format.cells(row.problem, row.gfx)
    if row["aiter_fp8"]:  # the imported line had an fp8 encoding other than its GPU's
        for name, text in shape.items():
            if "float8" in text:
                shape[name] = row["aiter_fp8"]
    # This has the converted columns of every format. The last line picks those of `format`.
    converted = {
        **shape,
        **{theirs: row[ours] for theirs, ours in _OUR_NAMES.items()},
        "gfx": row.gfx,
        "cu_num": str(row.cu_num),
        "libtype": row["backend"],
        "splitK": split_text,
        "ksplit": split_text,
        "kernelName1": first_stage,
        "kernelName2": second_stage or row["kernelName2"],
    }
    return {name: converted.get(name, row[name]) for name in format.columns}


@functools.cache
def backend_of(kernel: str) -> str:
    """Returns the backend that a kernel's name shows, for the tables that have no `libtype`."""
    if STAGE_JOINER in kernel:
        backends = [backend_of(stage) for stage in kernel.split(STAGE_JOINER)]
        return STAGE_JOINER.join(dict.fromkeys(backends))  # `asm+ck`, but `ck` for two CK stages
    if kernel.startswith("_ZN"):  # assembly kernels go by their mangled C++ names
        return "asm"
    if named := re.search("cktile|flydsl|opus|triton", kernel):
        return named[0]
    return "ck" if format_of_kernel(kernel) else "unknown"


@functools.lru_cache(maxsize=4096)
def format_of_kernel(kernel: str) -> Format | None:
    """Returns the table whose CK kernels have names like this one, if there is such a table."""
    for format in formats.FORMATS:
        if format.ck_prefix and kernel.startswith(format.ck_prefix):
            return format
    return None


def device_of(gfx: str, cu_num: str, place: str) -> tuple[str, int]:
    """Parses a line's `gfx` and `cu_num`. An empty `gfx` is inferred from the count of CUs."""
    if gfx in ("", "0"):  # AITER's own merge fills a missing column with 0
        _, count = read_device("gfx942", cu_num, place)  # any `gfx` will do for parsing `cu_num`
        if count not in GFX_BY_CU_NUM:
            raise TuneError(
                f"{place}: no known GPU has {count} CUs; add a gfx column, or name the "
                f"GPU to `tune merge`, as in --target gfx942:{count}"
            )
        return GFX_BY_CU_NUM[count], count
    return read_device(gfx, cu_num, place)


@functools.cache
def _foreign_fp8(dtype: str, gfx: str) -> str:
    """Returns `dtype` if it is an fp8 encoding that this GPU does not use, and otherwise "".

    An example is `torch.float8_e4m3fn` on gfx942, which uses `fnuz`. No call finds such a row.
    """
    name = dtype.lower()
    if "float8" in name and not name.endswith(dtypes.torch_name("fp8", gfx)):
        return dtype
    return ""


@functools.cache
def _read_split(format: Format, backend: str, text: str) -> tuple[str, str]:
    """Parses a `splitK` cell, and returns our cells `split_k` and `aiter_splitK`.

    `aiter_splitK` is usually "". It keeps AITER's number only if `split_k` would be written back as
    a different number. For example, where `splitK` is a count, both 0 and 1 become `split_k` = 1.
    """
    split = format.split_of(backend)
    if text in ("", "-1"):  # some of AITER's tuners write -1 for an unsplit kernel
        text = "0"
    match = re.fullmatch(r"(\d{1,10})([.,]0*)?", text, re.ASCII)  # also takes `2.0` and `2,0`
    if not match or int(match[1]) > MAX_SPLIT_NUMBER[split]:
        raise ValueError(f"use a whole number from 0 to {MAX_SPLIT_NUMBER[split]}")
    number = int(match[1])
    split_k = split.read(number)
    original_number = "" if split.write(split_k) == number else str(number)
    return str(split_k), original_number
