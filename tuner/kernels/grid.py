"""Stores many kernels' parameters as numpy columns, so that a pruning rule is one array expression.

A kernel family builds a `Grid` from axes, such as `block_m=(16, 32)`. It writes its rules as
generators over a grid `k`: `yield "the tile is too tall", k.block_m <= 256`. `apply_rules` runs the
rules over all kernels at once, and counts the kernels that each rule rejects.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tuner.errors import TuneError
from tuner.values import StrEnum

Rules = Iterator[tuple[str, Any]]
"""Each rule is a pair: the cause of rejection, and an array that is true for kernels that pass."""

# The most kernels in a grid. This is fifty times the largest default space before pruning.
MAX_POINTS = 20_000_000


class Rule(StrEnum):
    """The causes of rejection that other code tests for. Each value is the message to show."""

    TENSOR_OVER_2_GIB = "a tensor is 2 GiB or more"
    OUTPUT_CLUSTER = "the output cluster does not cover the shuffle"


class Grid:
    """The parameters of many kernels. `grid.block_m` is an array with one value per kernel."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = dict(columns)

    @classmethod
    def product(cls, **axes: Sequence[int | str]) -> "Grid":
        """Returns a kernel for every combination of the axes' values."""
        return cls({}).cross(**axes)

    @classmethod
    def of(cls, kernels: Sequence[Mapping[str, int | str]]) -> "Grid":
        """Returns a grid of these kernels, each given as a dictionary of its parameters."""
        return cls({name: np.array([kernel[name] for kernel in kernels]) for name in kernels[0]})

    def cross(self, **axes: Sequence[int | str]) -> "Grid":
        """Returns every kernel with every combination of values of the new axes."""
        lengths = [len(self), *map(len, axes.values())]
        if math.prod(lengths) > MAX_POINTS:
            raise TuneError(
                f"the space has {math.prod(lengths):,} points before pruning and the limit is "
                f"{MAX_POINTS:,}; list fewer values in --space"
            )
        # `indices` has a column for each combination. Row 0 picks an existing kernel, and each
        # further row picks a value of one new axis.
        indices = np.indices(lengths, dtype=np.int32).reshape(len(lengths), -1)
        new_columns = {}
        for row, (name, axis) in enumerate(axes.items(), start=1):
            new_columns[name] = np.array(axis)[indices[row]]
        return self[indices[0]].assign(**new_columns)

    def assign(self, **columns: Any) -> "Grid":
        """Returns the grid with these columns added or replaced.

        A scalar applies to every kernel.
        """
        shape: tuple[int, ...] = (len(self),)
        if not self.columns:  # an empty grid takes its length from the new columns
            first_new_column = next(iter(columns.values()))
            shape = np.shape(first_new_column)
        new_columns = {name: np.broadcast_to(value, shape) for name, value in columns.items()}
        return Grid(self.columns | new_columns)

    def only(self, names: Iterable[str]) -> "Grid":
        """Returns the grid with only the named columns."""
        return Grid({name: self.columns[name] for name in names})

    def against(self, **row: Sequence[int]) -> "Grid":
        """Returns a grid for evaluating rules on every pair of a kernel and a value.

        After `against(split_k=(1, 2, 4))`, the kernels' columns have the shape [n, 1] and `split_k`
        has the shape [1, 3], so an expression of both has the shape [n, 3].
        """
        vertical = {name: column[:, None] for name, column in self.columns.items()}
        horizontal = {name: np.array(axis)[None, :] for name, axis in row.items()}
        return Grid(vertical | horizontal)

    def find(self, kernel: Mapping[str, int | str]) -> Any:
        """Returns the indices of the kernels that have these parameters."""
        indices = np.arange(len(self))
        for name, column in self.columns.items():
            indices = indices[column[indices] == kernel[name]]
        return indices

    def records(self) -> list[dict[str, Any]]:
        """Returns each kernel's parameters as a dictionary of Python values."""
        columns = (column.tolist() for column in self.columns.values())
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def __getitem__(self, selection: Any) -> "Grid":
        return Grid({name: column[selection] for name, column in self.columns.items()})

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["columns"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __len__(self) -> int:
        # A grid without columns is one kernel without parameters, from which `product` starts.
        return len(next(iter(self.columns.values()))) if self.columns else 1


def apply_rules(rules: Rules, shape: tuple[int, ...]) -> tuple[Any, Counter[str]]:
    """Returns a boolean array of `shape` that is true for the kernels that pass every rule.

    Also returns the number of rejections by cause. A kernel counts under the first rule it fails.
    """
    is_valid = np.ones(shape, dtype=bool)
    rejected: Counter[str] = Counter()
    count = is_valid.size
    # A later rule may divide by a zero in a kernel that an earlier rule has already rejected.
    with np.errstate(divide="ignore", invalid="ignore"):
        for cause, passes in rules:
            is_valid &= passes
            remaining = int(np.count_nonzero(is_valid))
            rejected[cause] += count - remaining
            count = remaining
    return is_valid, +rejected  # the unary plus drops the rules that rejected nothing


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def divides(divisor: Any, value: Any) -> Any:
    """Returns where both numbers are positive, and `value` is a multiple of `divisor`."""
    return (divisor > 0) & (value > 0) & (value % np.maximum(divisor, 1) == 0)


def is_power_of_two(value: Any) -> Any:
    return (value > 0) & (value & (value - 1) == 0)
