"""Provides conditions for pruning rules that can explain a failure, with the value and the limit.

A family's rule yields a cause and a boolean array that is true for each kernel that passes. A
`Requirement` can replace the array:

    yield "LDS is over the device's limit", at_most("LDS in bytes", lds, 65536)

A search reads only the array. `tune show` also prints "LDS in bytes is 98,304, and the limit is
65,536".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.kernels.grid import divides


@dataclass(frozen=True)
class Requirement:
    """Pairs a rule's boolean array with a sentence that explains why a kernel fails it."""

    holds: Any
    """For each kernel of the grid, whether it meets the requirement."""
    sentence: str
    """A `str.format` pattern with one field for each of `values`."""
    values: tuple[Any, ...]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.holds, dtype)

    def explain(self) -> str:
        """Returns the sentence for a grid that holds one kernel."""
        # Each value is a number or an array of one number.
        numbers = [np.ravel(value)[0] for value in self.values]
        texts = [f"{number:,.0f}" for number in numbers]
        return self.sentence.format(*texts)


def requires(holds: Any, sentence: str, *values: Any) -> Requirement:
    return Requirement(holds, sentence, values)


def at_most(what: str, need: Any, limit: Any) -> Requirement:
    return requires(need <= limit, what + " is {}, and the limit is {}", need, limit)


def at_least(what: str, value: Any, least: Any) -> Requirement:
    return requires(value >= least, what + " is {}, and must be at least {}", value, least)


def one_of(what: str, value: Any, choices: Sequence[int]) -> Requirement:
    listed = " or ".join(map(str, choices))
    return requires(np.isin(value, choices), what + " is {}, and must be " + listed, value)


def multiple_of(what: str, value: Any, unit_name: str, unit: Any) -> Requirement:
    sentence = what + " is {}, and must be a multiple of " + unit_name + ", which is {}"
    return requires(divides(unit, value), sentence, value, unit)
