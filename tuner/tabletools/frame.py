"""Implements `tuner.read_results`, which reads a results folder as one pandas DataFrame."""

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
        One row for each row of a table. `gfx`, `cu_num`, `op` and `table` say where it stands.
        `table` is `measured` for dispatch's rows, `predicted`, or another consumer's name such as
        `aiter`. The shape and the table's other columns follow.

        CK's GEMMs also have MPerBlock, NPerBlock, KPerBlock, MXdlPerWave and NXdlPerWave. Its MoE
        has these for each stage, as in MPerBlock1 and MPerBlock2. A value that a row lacks is
        missing, not zero.

    Raises:
        TuneError: If the folder does not exist. A line that cannot be read is only logged.
    """
    tables = Tables(results_dir(results_dir(folder), must_exist=True))
    frames = [_frame(rows, table) for table in tables.ids if (rows := tables.rows(table))]
    if not frames:
        return pd.DataFrame(columns=["gfx", "cu_num", "op", "table", *RESULT_COLUMNS])
    return pd.concat(frames, ignore_index=True)


def _frame(rows: Sequence[Row], table: TableId) -> pd.DataFrame:
    """Returns one table. Its types allow missing values, so whole numbers stay whole in a join."""
    places = pd.DataFrame([row.device_key for row in rows], columns=["gfx", "cu_num"])
    names = [field.name for field in dataclasses.fields(rows[0].problem)]
    shapes = pd.DataFrame({name: [getattr(row.problem, name) for row in rows] for name in names})
    cells = pd.DataFrame([row.cells for row in rows], dtype="string").replace("", pd.NA)
    for name in cells:
        if name in _WHOLE_NUMBERS or holds_fractions(str(name)):
            numbers = pd.to_numeric(cells[name], errors="coerce")
            cells[name] = (
                numbers.convert_dtypes() if name in _WHOLE_NUMBERS else numbers.astype(float)
            )
    tiles = pd.DataFrame(_tiles(rows), dtype="Int64")
    name = "measured" if table.name == DISPATCH else table.name
    parts = [places.assign(op=table.op, table=name), shapes.convert_dtypes(), cells]
    return pd.concat([*parts, tiles.drop(columns=list(cells), errors="ignore")], axis="columns")


def _tiles(rows: Sequence[Row]) -> Iterator[dict[str, int]]:
    """Yields each row's tile. A kernel's name is parsed once, however many rows have it."""
    known: dict[Any, dict[str, int]] = {}
    for row in rows:
        if (key := (row.gfx, row["backend"], row["kernelName"])) not in known:
            device = describe(*row.device_key) if row.gfx in ARCHITECTURES else None
            known[key] = registry.tile_columns(row.problem, device, row.candidate) if device else {}
        yield known[key]
