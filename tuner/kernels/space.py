"""Defines `Space`, the set of kernels to search, and reads it from the user's flags and files.

An axis is a kernel parameter with the values to try, such as `block_m` in (16, 32). A user narrows
the search either with axes, as in the JSON `{"MPerBlock": [16, 32]}`, or with a CSV of kernels.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner import csvfile, values
from tuner.errors import TuneError
from tuner.files import read_json_object
from tuner.kernels.candidate import JOINT

Axes = Mapping[str, tuple[int | str, ...]]
ConsumerRule = Callable[[Any, Any, Any], Any]
"""Takes a family, a `Grid` of its kernels and a problem. Returns a boolean array that is true for
the kernels that a consumer (a reader of the tuned tables, such as AITER) can run."""
MAX_AXIS_VALUE = 65536
MAX_JSON_BYTES = 2**20

TILE_AXES = {
    "MPerBlock": "block_m",
    "NPerBlock": "block_n",
    "KPerBlock": "block_k",
    "MXdlPerWave": "m_repeat",
    "NXdlPerWave": "n_repeat",
}
"""Maps CK's name for each size of a GEMM's tile to tune's name for that axis."""
CK_AXES = TILE_AXES | {"splitK": "split_k", "BlockSize": "threads", "MPerXDL": "xdl"}
"""Maps all of CK's names to tune's. A JSON space may use either name, in upper or lower case."""
_AXIS_OF_CK_NAME = {ck_name.lower(): axis for ck_name, axis in CK_AXES.items()}


@dataclass(frozen=True)
class Space:
    """Says which kernels a search may try. An empty `Space` means every family's default axes."""

    axes: Axes = field(default_factory=dict)
    """The values to try on each named axis. They replace the defaults of every family."""
    kernels: tuple[str, ...] | None = None
    """The names of the only kernels to search, or None to search those that the axes describe."""
    kernel_splits: tuple[tuple[str, int], ...] = ()
    """Pairs of a kernel's name and a `split_k`. Such a kernel is tried only at these counts."""
    has_kernels_from_flag: bool = False
    """Whether the user typed the names in `kernels`, so that each must be valid and timed."""
    deterministic: bool = False
    """Whether to keep only the kernels that give the same bits on every call."""
    consumer_rule: ConsumerRule | None = None
    """A further rule, from a consumer that can run only some of the generated kernels."""

    @property
    def is_narrowed(self) -> bool:
        """Whether the user has chosen axes or kernels in place of the default space."""
        return bool(self.axes) or self.kernels is not None


def ck_name(axis: str) -> str:
    """Returns CK's name for an axis, or `axis` itself if CK has no name for it."""
    for name_in_ck, name_in_tune in CK_AXES.items():
        if name_in_tune == axis:
            return name_in_ck
    return axis


def read_space(path: Path) -> Space:
    """Reads a JSON object of axes, or a CSV file that lists kernels."""
    if path.suffix.lower() == ".json":
        return Space(axes=read_axes(path))
    # A MoE table may name its two stages in separate columns.
    name_columns = ("kernelName", "kernelName1", "kernelName2")
    sheet = csvfile.read_sheet(
        path,
        known=name_columns,
        is_header=lambda header: any(column in header for column in name_columns),
        wanted="kernelName",
    )
    kernels: list[str] = []
    splits: list[tuple[str, int]] = []
    for line, cells in sheet.records:
        listed = stage_names(cells[column] for column in name_columns if cells.get(column))
        kernels += listed
        # The column `splitK` is ignored, because some imported tables store a logarithm in it.
        if listed and cells.get("split_k"):
            split_k = values.read(values.size, cells["split_k"], f"{path}:{line}: split_k")
            splits.append((listed[0], split_k))  # a MoE layer's split belongs to its first stage
    if not kernels:
        raise TuneError(f"{path} names no kernel; fill in its kernelName column")
    return Space(kernels=tuple(dict.fromkeys(kernels)), kernel_splits=tuple(dict.fromkeys(splits)))


def stage_names(names: Iterable[str]) -> list[str]:
    """Returns the kernel names, with each MoE name `first+second` split into its two stages."""
    return [stage.strip() for name in names for stage in name.split(JOINT)]


def parse_axis(text: str) -> tuple[int, ...]:
    """Parses a flag's value, such as `64,128`."""
    numbers = [_normalised(part) for part in text.split(",")]
    if not all(type(number) is int and 0 < number <= MAX_AXIS_VALUE for number in numbers):
        raise ValueError(f"use whole numbers from 1 to {MAX_AXIS_VALUE}, such as 64,128")
    return tuple(dict.fromkeys(numbers))


def read_axes(path: Path) -> Axes:
    """Reads a JSON object that maps CK's or tune's axis names to lists of values."""
    document = read_json_object(path, MAX_JSON_BYTES, 'write it like {"MPerBlock": [16, 32]}')
    axes = {}
    for name, given in document.items():
        raw_values = given if isinstance(given, list) else [given]
        listed = [_normalised(value) for value in raw_values]
        if not listed or not all(map(_is_axis_value, listed)):
            raise TuneError(
                f"{path}: {name} is {json.dumps(given)[:80]}; give a list of words, or of whole "
                f"numbers from 0 to {MAX_AXIS_VALUE}"
            )
        axis = _AXIS_OF_CK_NAME.get(name.lower(), name.lower())
        axes[axis] = tuple(dict.fromkeys(listed))
    return axes


def _normalised(value: Any) -> Any:
    """Turns `16.0` and `"16"` into 16, and puts words in lower case."""
    text = str(value).strip().lower()
    if whole := re.fullmatch(r"([0-9]{1,9})(\.0)?", text):
        return int(whole[1])
    return text if isinstance(value, str) else value


def _is_axis_value(value: object) -> bool:
    return isinstance(value, str) or (type(value) is int and 0 <= value <= MAX_AXIS_VALUE)
