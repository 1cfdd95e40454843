"""Converts the lines of AITER's tuned tables to our rows and back, and loses no value."""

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

MAX_SPLIT_NUMBER = {Split.LOG2: 30, Split.COUNT: 2**30, Split.IGNORED: 2**30}
STAGE_JOINER = "+"

# The bf16 table has its own names for two columns.
_OUR_NAMES = {"solidx": "kernelId", "err_ratio": "errRatio"}


def read_table(path: Path, format: Format) -> list[Row]:
    """Returns the rows of a table that AITER ships. Skips unreadable rows, with one warning.

    A newer AITER may have rows of types or activations that we do not know. No shape of ours has
    such a type, so those rows cannot serve it.
    """
    sheet = read_sheet(path, formats.COLUMNS, lambda found: "cu_num" in found, "cu_num")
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
    # Old tables lack some key columns, which is allowed. But if the key also has an unknown column,
    # the missing one was probably renamed, so the rows are refused.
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
        if "solidx" in cells:  # `line_reader` has already renamed `err_ratio` to `errRatio`
            cells["kernelId"] = cells.pop("solidx")
        if format is MOE:
            cells["kernelName"] = cells.pop("kernelName1", "")
            if cells.get("kernelName2", "") not in ("", "Null"):
                cells["kernelName"] += STAGE_JOINER + cells.pop("kernelName2")
        backend = cells.pop("libtype", "").lower() or backend_of(cells.get("kernelName", ""))
        text = cells.pop(split_column, "")
        try:
            cells["split_k"], unusual = _split(format, backend, text)
        except ValueError as error:
            raise TuneError(f"{place}: {split_column} is '{text[:80]}'; {error}") from None
        if unusual:
            cells["aiter_splitK"] = unusual
        cells["backend"], cells[ORIGIN] = backend, "aiter"
        return Row(gfx, cu_num, problem, cells, place)

    return read


def record_of(row: Row, format: Format) -> dict[str, str]:
    """Returns the row's cells under AITER's columns. Its split must be expressible in `splitK`."""
    split = format.split_of(row["backend"])
    number = row["aiter_splitK"]
    if not (re.fullmatch("[0-9]{1,3}", number) and split.read(int(number)) == int(row["split_k"])):
        number = str(split.write(int(row["split_k"])))
    first, _, second = row["kernelName"].partition(STAGE_JOINER)
    shape = format.cells(row.problem, row.gfx)
    if row["aiter_fp8"]:
        shape = {n: row["aiter_fp8"] if "float8" in text else text for n, text in shape.items()}
    special = {
        **shape,
        **{theirs: row[ours] for theirs, ours in _OUR_NAMES.items()},
        "gfx": row.gfx,
        "cu_num": str(row.cu_num),
        "libtype": row["backend"],
        "splitK": number,
        "ksplit": number,
        "kernelName1": first,
        "kernelName2": second or row["kernelName2"],
    }
    return {name: special.get(name, row[name]) for name in format.columns}


@functools.cache
def backend_of(kernel: str) -> str:
    """Returns the backend that a kernel's name shows, for the tables that have no `libtype`."""
    if STAGE_JOINER in kernel:
        return STAGE_JOINER.join(dict.fromkeys(map(backend_of, kernel.split(STAGE_JOINER))))
    if kernel.startswith("_ZN"):
        return "asm"
    if named := re.search("cktile|flydsl|opus|triton", kernel):
        return named[0]
    return "ck" if format_of_kernel(kernel) else "unknown"


@functools.lru_cache(maxsize=4096)
def format_of_kernel(kernel: str) -> Format | None:
    """Returns the table whose CK kernels have names like this one, if there is such a table."""
    return next(
        (f for f in formats.FORMATS if f.ck_prefix and kernel.startswith(f.ck_prefix)), None
    )


def device_of(gfx: str, cu_num: str, place: str) -> tuple[str, int]:
    """Returns a line's device. Without a `gfx`, the count of CUs tells the architecture."""
    if gfx in ("", "0"):  # AITER's own merge fills a missing column with 0
        count = read_device("gfx942", cu_num, place)[1]
        if count not in GFX_BY_CU_NUM:
            raise TuneError(
                f"{place}: no known GPU has {count} CUs; add a gfx column, or name the "
                f"GPU to `tune merge`, as in --target gfx942:{count}"
            )
        return GFX_BY_CU_NUM[count], count
    return read_device(gfx, cu_num, place)


@functools.cache
def _foreign_fp8(dtype: str, gfx: str) -> str:
    """Returns `dtype` if it is an fp8 encoding that this GPU lacks. No call finds such a row."""
    is_foreign = "float8" in dtype.lower() and not dtype.lower().endswith(
        dtypes.torch_name("fp8", gfx)
    )
    return dtype if is_foreign else ""


@functools.cache
def _split(format: Format, backend: str, text: str) -> tuple[str, str]:
    """Returns the count of splits, and AITER's own number if we would write it differently."""
    split = format.split_of(backend)
    unsplit = text in ("", "-1")  # some of AITER's tuners write -1
    whole = re.fullmatch(r"(\d{1,10})([.,]0*)?", "0" if unsplit else text, re.ASCII)
    if not whole or int(whole[1]) > MAX_SPLIT_NUMBER[split]:
        raise ValueError(f"use a whole number from 0 to {MAX_SPLIT_NUMBER[split]}")
    number = int(whole[1])
    split_k = split.read(number)
    return str(split_k), "" if split.write(split_k) == number else str(number)
