"""Holds many kernels' parameters as numpy columns, so that a rule is one array expression."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tuner.errors import TuneError
from tuner.values import StrEnum

Rules = Iterator[tuple[str, Any]]
"""Each rule is a pair: the cause of rejection, and an array that is true for kernels that pass."""

# This is fifty times the size of the largest default space before pruning.
MAX_POINTS = 20_000_000


class Rule(StrEnum):
    """The causes of rejection that callers tell apart. Each is also its own message."""

    TENSOR_OVER_2_GIB = "a tensor is 2 GiB or more"
    OUTPUT_CLUSTER = "the output cluster does not cover the shuffle"


class Grid:
    """The parameters of many kernels. `grid.block_m` is an array with a value for each."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = dict(columns)

    @classmethod
    def product(cls, **axes: Sequence[int | str]) -> "Grid":
        """Returns a kernel for every combination of the axes' values."""
        return cls({}).cross(**axes)

    @classmethod
    def of(cls, kernels: Sequence[Mapping[str, int | str]]) -> "Grid":
        return cls({name: np.array([kernel[name] for kernel in kernels]) for name in kernels[0]})

    def cross(self, **axes: Sequence[int | str]) -> "Grid":
        """Returns every kernel with every combination of values of the new axes."""
        lengths = [len(self), *map(len, axes.values())]
        if math.prod(lengths) > MAX_POINTS:
            raise TuneError(
                f"the space has {math.prod(lengths):,} points before pruning and the limit is "
                f"{MAX_POINTS:,}; list fewer values in --space"
            )
        own, *others = np.indices(lengths, dtype=np.int32).reshape(len(lengths), -1)
        added = zip(axes.items(), others, strict=True)
        return self[own].assign(**{name: np.array(axis)[index] for (name, axis), index in added})

    def assign(self, **columns: Any) -> "Grid":
        """Returns the grid with these columns added or replaced.

        A scalar applies to every kernel.
        """
        shape = (len(self),) if self.columns else np.shape(next(iter(columns.values())))
        return Grid(self.columns | {n: np.broadcast_to(v, shape) for n, v in columns.items()})

    def only(self, names: Iterable[str]) -> "Grid":
        return Grid({name: self.columns[name] for name in names})

    def against(self, **row: Sequence[int]) -> "Grid":
        """Returns a grid for evaluating rules on every pair of a kernel and a value.

        After `against(split_k=(1, 2, 4))`, the kernels' columns have the shape [n, 1] and `split_k`
        has the shape [1, 3], so an expression of both has the shape [n, 3].
        """
        down = {name: column[:, None] for name, column in self.columns.items()}
        return Grid(down | {name: np.array(axis)[None, :] for name, axis in row.items()})

    def find(self, kernel: Mapping[str, int | str]) -> Any:
        """Returns the indices of the kernels that have these parameters."""
        places = np.arange(len(self))
        for name, column in self.columns.items():
            places = places[column[places] == kernel[name]]
        return places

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
        return len(next(iter(self.columns.values()))) if self.columns else 1


def apply_rules(rules: Rules, shape: tuple[int, ...]) -> tuple[Any, Counter[str]]:
    """Returns which points pass every rule, and how many points each rule rejected first."""
    alive = np.ones(shape, dtype=bool)
    rejected: Counter[str] = Counter()
    count = alive.size
    # A later rule may divide by a zero that an earlier one has already rejected.
    with np.errstate(divide="ignore", invalid="ignore"):
        for cause, holds in rules:
            alive &= holds
            left = int(np.count_nonzero(alive))
            rejected[cause] += count - left
            count = left
    return alive, +rejected  # the unary plus drops the rules that rejected nothing


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def divides(divisor: Any, value: Any) -> Any:
    return (divisor > 0) & (value > 0) & (value % np.maximum(divisor, 1) == 0)


def is_power_of_two(value: Any) -> Any:
    return (value > 0) & (value & (value - 1) == 0)
