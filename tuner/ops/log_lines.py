"""Defines how a kind of log line is recognised, and the format of dispatch's own miss log."""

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
    """Tells the log reader how to find and parse one kind of line that names a shape."""

    marker: bytes
    """Every such line contains these bytes, so other lines are skipped without the pattern."""
    pattern: re.Pattern[bytes]
    """The pattern has three groups: the text before the varying size, the size, and the text after.

    The reader parses each distinct pair of texts once, so the groups must leave out what changes
    from line to line, such as a timestamp.
    """
    parse: Callable[[str, Mapping[str, str]], Problem]
    """This builds a problem from the text of the three groups, and from columns set by flags."""


PREFIX = "[tune] missed "


def miss_line(problem: Problem) -> str:
    """Returns the line that dispatch logs for a problem that has no tuned row."""
    return PREFIX + json.dumps({"op": problem.op, **problem.cells()})


def line_formats() -> list[LineFormat]:
    """Returns the miss log's format for each op."""
    return [LineFormat(PREFIX.encode(), _pattern(kind), _parse) for kind in OPS.values()]


def _pattern(kind: type[Problem]) -> re.Pattern[bytes]:
    before = rf'\{{"op": "{kind.op}", (?:"\w+": "\w*", )*?"{kind.axis}": "'
    size = r"\d{1,9}"
    after = r'"[^}]{0,1000}\}'
    pattern = f"{re.escape(PREFIX)}({before})({size})({after})"
    # A logger that writes JSON puts a backslash before each quote.
    pattern = pattern.replace('"', r'\\?"')
    return re.compile(pattern.encode())


def _parse(text: str, _: Mapping[str, str]) -> Problem:
    try:
        cells = json.loads(text.replace('\\"', '"'))
    except (ValueError, RecursionError):
        raise TuneError("a line of the miss log is cut short") from None
    return OPS[cells["op"]].from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)
