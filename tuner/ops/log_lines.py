"""Defines `LineFormat`, with which `tuner.shapes.logs` finds shapes in a log, and the miss log.

Dispatch is tune's own run-time lookup, behind functions such as `tuner.gemm`. It writes a line to
the miss log for each problem that has no tuned row:

    [tune] missed {"op": "gemm", "M": "48", "N": "4096", "K": "512", "dtype": "bf16", ...}
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tuner.errors import TuneError
from tuner.ops import OPS
from tuner.ops.problem import Problem

PLACE = "a line"
"""Error messages name this as the place of a fault, because the log reader counts no lines."""


@dataclass(frozen=True)
class LineFormat:
    """Tells the log reader how to find and parse one format of line that names a shape."""

    marker: bytes
    """Every such line contains these bytes, so other lines are skipped without the pattern."""
    pattern: re.Pattern[bytes]
    """The pattern has three groups: the text before the varying size, the size, and the text after.

    The varying size is M in the example above. The reader parses a line only if the first or the
    third group is new, so these groups must leave out whatever else changes, such as a timestamp.
    """
    parse: Callable[[str, Mapping[str, str]], Problem]
    """Builds a problem from the three groups' joined text, and from flags such as `--dtype`."""


PREFIX = "[tune] missed "


def miss_line(problem: Problem) -> str:
    """Returns the line that dispatch logs for a problem that has no tuned row."""
    return PREFIX + json.dumps({"op": problem.op, **problem.cells()})


def line_formats() -> list[LineFormat]:
    """Returns the miss log's format for each op."""
    return [
        LineFormat(PREFIX.encode(), _pattern(problem_class), _parse)
        for problem_class in OPS.values()
    ]


def _pattern(problem_class: type[Problem]) -> re.Pattern[bytes]:
    # The text up to the axis' value, such as `{"op": "gemm", "M": "`. Other columns may come first.
    before = rf'\{{"op": "{problem_class.op}", (?:"\w+": "\w*", )*?"{problem_class.axis}": "'
    size = r"\d{1,9}"
    after = r'"[^}]{0,1000}\}'
    pattern = f"{re.escape(PREFIX)}({before})({size})({after})"
    # A logger that writes JSON puts a backslash before each quote.
    pattern = pattern.replace('"', r'\\?"')
    return re.compile(pattern.encode())


def _parse(text: str, _flags: Mapping[str, str]) -> Problem:
    try:
        cells = json.loads(text.replace('\\"', '"'))
    except (ValueError, RecursionError):
        raise TuneError("a line of the miss log is cut short") from None
    texts = {name: str(cell) for name, cell in cells.items()}
    return OPS[cells["op"]].from_cells(texts, PLACE)
