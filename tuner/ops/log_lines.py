"""What the log reader has to know about one kind of line."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tuner.errors import TuneError
from tuner.ops import OPS
from tuner.ops.problem import Problem

PLACE = "a line"


@dataclass(frozen=True)
class LineFormat:
    marker: bytes
    """Every such line holds this, so most of a log never meets the pattern."""
    pattern: re.Pattern[bytes]
    """Three groups: the text before the size that varies, the size, and the text after it.

    Each distinct pair of texts is parsed once, so they leave out what changes from line to line.
    """
    parse: Callable[[str, Mapping[str, str]], Problem]
    """From the three groups joined, and the family that the user's flags name."""


PREFIX = "[tune] missed "


def miss_line(problem: Problem) -> str:
    return PREFIX + json.dumps({"op": problem.op, **problem.cells()})


def line_formats() -> list[LineFormat]:
    return [LineFormat(PREFIX.encode(), _pattern(kind), _parse) for kind in OPS.values()]


def _pattern(kind: type[Problem]) -> re.Pattern[bytes]:
    before = rf'\{{"op": "{kind.op}", (?:"\w+": "\w*", )*?"{kind.axis}": "'
    # A logger that writes JSON escapes the quotes.
    pattern = rf'{re.escape(PREFIX)}({before})(\d{{1,9}})("[^}}]{{0,1000}}\}})'.replace(
        '"', r'\\?"'
    )
    return re.compile(pattern.encode())


def _parse(text: str, _: Mapping[str, str]) -> Problem:
    try:
        cells = json.loads(text.replace('\\"', '"'))
    except (ValueError, RecursionError):
        raise TuneError("a line of the miss log is cut short") from None
    return OPS[cells["op"]].from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)
