"""A shape with its weight in a model, and the choices that turn a source into shapes."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tuner import values
from tuner.devices import DEFAULT_TARGET
from tuner.ops.problem import Problem, cell

MAX_SHAPES = 100_000
# From one decoded token to a full prefill batch.
DEFAULT_TOKENS = tuple(2**power for power in range(15))
DEFAULT_OPS = ("gemm", "moe")

Note = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Shape:
    problem: Problem
    calls: int = 1
    """In one forward pass on one GPU. A log cannot tell, and says 1."""
    layer: str = ""

    def document(self) -> dict[str, object]:
        op = self.problem.op
        return {"op": op, **self.problem.fields(), "calls": self.calls, "layer": self.layer}


class Buckets(enum.Enum):
    """Which sources have their sizes moved up to those that lookup reaches."""

    NONE = enum.auto()
    LOGS = enum.auto()
    LOGS_AND_LISTS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Options:
    tp: int = 1
    ep: int = 1
    fuse_shared: bool = False
    """Shared experts run inside the MoE kernel."""
    tokens: tuple[int, ...] = ()
    """Replaces every source's own sizes."""
    ops: tuple[str, ...] = ()
    """Empty means `DEFAULT_OPS` of a model, and everything in a file."""
    dtype: str = ""
    scale: str = ""
    preshuffle: bool | None = None
    buckets: Buckets = Buckets.LOGS

    @property
    def family_cells(self) -> dict[str, str]:
        given = {"dtype": self.dtype, "scale": self.scale, "preshuffle": cell(self.preshuffle)}
        return {name: text for name, text in given.items() if text}


def in_bucket(problem: Problem) -> Problem:
    """As it is tuned, but with the defaults that depend on the device still open."""
    run, tuned = problem.as_run(DEFAULT_TARGET), problem.as_tuned(DEFAULT_TARGET)
    if tuned == run:
        return problem
    moved: dict[str, Any] = dict(tuned.fields().items() - run.fields().items())
    return replace(problem, **moved)


def distinct(shapes: Iterable[Shape]) -> list[Shape]:
    """A repeat adds no calls: naming a source twice changes nothing."""
    found: dict[Problem, Shape] = {}
    for shape in shapes:
        first = found.setdefault(shape.problem, shape)
        if shape.calls > first.calls:
            found[shape.problem] = replace(shape, layer=shape.layer or first.layer)
    return list(found.values())


def parse_tokens(text: str) -> tuple[int, ...]:
    """`1,48,256..2048`: a range stands for its ends and the powers of two between them."""
    sizes: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("..")
        low, high = values.size(first), values.size(last or first)
        if low > high:
            raise ValueError("write a range with its smaller end first, such as 1..8192")
        sizes |= {low, high, *(2**power for power in range(31) if low < 2**power < high)}
    return tuple(sorted(sizes))


def buckets_of(sizes: Iterable[int]) -> dict[int, int | None]:
    """Lookup reaches from a size up to the next power of two, so a row there serves it."""
    return {size: min(values.next_power_of_two(size), 2**30) for size in sizes}
