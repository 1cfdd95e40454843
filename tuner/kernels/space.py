"""What the user narrows or widens the search to."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner import csvfile
from tuner.errors import TuneError
from tuner.files import read_json_object

Axes = Mapping[str, tuple[int | str, ...]]
ConsumerRule = Callable[[Any, Any, Any], Any]
"""Takes a family, a grid of its kernels and a problem, and says of each kernel if it may race."""
MAX_AXIS_VALUE = 65536
MAX_JSON_BYTES = 2**20


@dataclass(frozen=True)
class Space:
    axes: Axes = field(default_factory=dict)
    """Each replaces the default values of that axis, in every family that has it."""
    kernels: tuple[str, ...] | None = None
    """Search just these."""
    deterministic: bool = False
    consumer_rule: ConsumerRule | None = None
    """A further rule, from a consumer that can run only some of the generated kernels."""


def read_space(path: Path) -> Space:
    if path.suffix.lower() == ".json":
        return Space(axes=read_axes(path))
    names = ("kernelName", "kernelName1", "kernelName2")
    sheet = csvfile.read_sheet(path, names, lambda found: any(n in found for n in names), names[0])
    kernels = {cells.get(name, ""): None for _, cells in sheet.records for name in names}
    kernels.pop("", None)
    if not kernels:
        raise TuneError(f"{path} names no kernel; fill in its kernelName column")
    return Space(kernels=tuple(kernels))


def read_axes(path: Path) -> Axes:
    document = read_json_object(path, MAX_JSON_BYTES, 'write it like {"block_m": [16, 32]}')
    axes = {}
    for name, given in document.items():
        listed = list(map(_normalised, given if isinstance(given, list) else [given]))
        if not listed or not all(map(_is_axis_value, listed)):
            raise TuneError(
                f"{path}: {name} is {json.dumps(given)[:80]}; give a list of words, or of whole "
                f"numbers from 0 to {MAX_AXIS_VALUE}"
            )
        axes[name.lower()] = tuple(dict.fromkeys(listed))
    return axes


def _normalised(value: Any) -> Any:
    """`16.0` and `"16"` are 16, and words are in lower case."""
    text = str(value).strip().lower()
    if whole := re.fullmatch(r"([0-9]{1,9})(\.0)?", text):
        return int(whole[1])
    return text if isinstance(value, str) else value


def _is_axis_value(value: object) -> bool:
    return isinstance(value, str) or (type(value) is int and 0 <= value <= MAX_AXIS_VALUE)
