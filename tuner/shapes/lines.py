"""What the log reader has to know about one kind of line."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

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
