"""The line that dispatch logs for a shape that no measured row serves."""

import json
import re
from collections.abc import Mapping

from tuner.errors import TuneError
from tuner.ops import OPS
from tuner.ops.problem import Problem
from tuner.shapes.lines import PLACE, LineFormat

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
