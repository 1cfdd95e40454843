"""Implements `tuner.read_results`, which reads a results folder as one pandas DataFrame.

It is for users who analyse tuning results in a script or a notebook. Each consumer (a program that
reads tables) has its own table. Dispatch, which is `tuner.gemm` and the like, is the main consumer.
"""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from tuner.devices import ARCHITECTURES, describe
from tuner.kernels import registry
from tuner.paths import results_dir
from tuner.tables.layout import DISPATCH, TableId
from tuner.tables.row import RESOURCE_COLUMNS, RESULT_COLUMNS, Row, holds_fractions
from tuner.tables.store import Tables

_WHOLE_NUMBERS = ("split_k", "deterministic", "kernelId", "block_m", *RESOURCE_COLUMNS)


def read_results(folder: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """Reads every table of a results folder.

    Args:
        folder: Where `tune` wrote its tables. Default: TUNE_RESULTS, else ./results.

    Returns:
        One row for each row of a table. `gfx`, `cu_num`, `op` and `table` name that table.
        `table` is `measured` for dispatch's rows, `predicted`, or another consumer's name such as
        `aiter`. The shape and the table's other columns follow.

        Rows of CK's GEMM kernels also have the tile columns MPerBlock, NPerBlock, KPerBlock,
        MXdlPerWave and NXdlPerWave. Rows of CK's MoE kernels have the tile columns once for each
        stage, as in MPerBlock1 and MPerBlock2. A value that a row lacks is missing, not zero.

    Raises:
        TuneError: If the folder does not exist. A line that cannot be read is only logged.
    """
    # `must_exist` does not check the default `./results`. So resolve the folder first, and then
    # pass it by name.
    results = results_dir(folder)
    tables = Tables(results_dir(results, must_exist=True))
    frames = []
    for table in tables.ids:
        if rows := tables.rows(table):
            frames.append(_frame(rows, table))
    if not frames:
        return pd.DataFrame(columns=["gfx", "cu_num", "op", "table", *RESULT_COLUMNS])
    return pd.concat(frames, ignore_index=True)


def _frame(rows: Sequence[Row], table: TableId) -> pd.DataFrame:
    """Returns one table as a frame.

    Integer columns get nullable types, from `convert_dtypes` or `Int64`. Otherwise they would turn
    into floats when `pd.concat` joins this frame with a frame that lacks them.
    """
    origins = pd.DataFrame([row.device_key for row in rows], columns=["gfx", "cu_num"])
    origins = origins.assign(
        op=table.op, table="measured" if table.name == DISPATCH else table.name
    )

    shape_columns = {}
    for field in dataclasses.fields(rows[0].problem):
        shape_columns[field.name] = [getattr(row.problem, field.name) for row in rows]
    shapes = pd.DataFrame(shape_columns).convert_dtypes()

    cells = pd.DataFrame([row.cells for row in rows], dtype="string").replace("", pd.NA)
    for name in cells:
        if name in _WHOLE_NUMBERS:
            cells[name] = pd.to_numeric(cells[name], errors="coerce").convert_dtypes()
        elif holds_fractions(str(name)):
            cells[name] = pd.to_numeric(cells[name], errors="coerce").astype(float)

    tiles = pd.DataFrame(_tiles(rows), dtype="Int64")
    tiles = tiles.drop(columns=list(cells), errors="ignore")  # the table's own column wins
    return pd.concat([origins, shapes, cells, tiles], axis="columns")


def _tiles(rows: Sequence[Row]) -> Iterator[dict[str, int]]:
    """Yields each row's tile columns. A kernel's name is parsed once, however many rows have it."""
    by_kernel: dict[Any, dict[str, int]] = {}
    for row in rows:
        key = row.gfx, row["backend"], row["kernelName"]
        if key not in by_kernel:
            by_kernel[key] = {}
            if row.gfx in ARCHITECTURES:
                device = describe(row.gfx, row.cu_num)
                by_kernel[key] = registry.tile_columns(row.problem, device, row.candidate)
        yield by_kernel[key]
