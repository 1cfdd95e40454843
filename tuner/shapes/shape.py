"""A shape with its weight in a model, and the choices that turn a source into shapes."""

import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tuner import values
from tuner.devices import DEFAULT_TARGET, Device
from tuner.ops.problem import Problem, cell

MAX_SHAPES = 100_000
# From one decoded token to a full prefill batch.
DEFAULT_TOKENS = tuple(2**power for power in range(15))
DEFAULT_OPS = ("gemm", "moe")
# Servers batch no more sequences than this, so a larger batch of tokens is a prefill.
MAX_SEQUENCES = 1024

# Layers that do not run in every forward pass on every GPU.
EXPANDED = "kv_b"
"""Latent attention's product in a prefill."""
ABSORBED = ("absorb_k", "absorb_v")
"""Its products when decoding."""
FIRST_GPU = "_rank0"
"""Ends the name of a shape that the first GPU runs in place of the others'."""

Note = Callable[[str], None]


class Server(values.StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


_FINE_STEPS = (*range(8, 256, 8), *range(256, 513, 16))
GRAPH_SIZES = {Server.VLLM: (1, 2, 4, *_FINE_STEPS), Server.SGLANG: (1, 2, 4, 12, *_FINE_STEPS)}
"""The batches for which a server captures a decoding graph by default. It pads others to these."""


@dataclass(frozen=True, slots=True)
class Shape:
    problem: Problem
    calls: int = 1
    """On one GPU: in a model's forward pass, or in the whole of a trace. A log says 1."""
    layer: str = ""
    profiled_us: float | None = None
    """The GPU time of one call, where a trace has it."""

    def document(self) -> dict[str, object]:
        profiled = {"profiled_us": round(self.profiled_us, 3)} if self.profiled_us else {}
        usage = {"calls": self.calls, "layer": self.layer}
        return {"op": self.problem.op, **self.problem.fields(), **profiled, **usage}


class Buckets(enum.Enum):
    """Which sources have their sizes moved up to those that lookup reaches."""

    NONE = enum.auto()
    LOGS = enum.auto()
    """And traces."""
    LOGS_AND_LISTS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Options:
    tp: int | tuple[int, ...] = 1
    """GPUs that a model's layers are split over. Several values give the shapes of each."""
    ep: int = 1
    fuse_shared: bool = False
    """Shared experts run inside the MoE kernel."""
    server: Server = Server.VLLM
    tokens: tuple[int, ...] = ()
    """Replaces every source's own sizes."""
    ops: tuple[str, ...] = ()
    """Empty means `DEFAULT_OPS` of a model, and everything in a file."""
    dtype: str = ""
    scale: str = ""
    preshuffle: bool | None = None
    buckets: Buckets = Buckets.LOGS
    device: Callable[[], Device] = lambda: DEFAULT_TARGET
    """Gives the target. Few shapes depend on it, and finding this machine's takes seconds."""

    @property
    def each_tp(self) -> tuple[int, ...]:
        return self.tp if isinstance(self.tp, tuple) else (self.tp,)

    @property
    def family_cells(self) -> dict[str, str]:
        given = {"dtype": self.dtype, "scale": self.scale, "preshuffle": cell(self.preshuffle)}
        return {name: text for name, text in given.items() if text}


def series_title(problem: Problem) -> str:
    """The problem in words, without its size."""
    return str(problem).replace(f" {problem.axis}={problem.size}", "", 1)


def series_words(problem: Problem, *, sizes: bool) -> str:
    """The part of the title that is sizes, such as `N=4096 K=512`, or else the rest of it."""
    names = {column.name for column in problem.columns() if column.parse is values.size}
    words = series_title(problem).split()
    return " ".join(word for word in words if (word.partition("=")[0] in names) == sizes)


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


def parse_tp(text: str) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(values.size, text.split(","))))


def parse_server(text: str) -> Server:
    return Server(values.one_of(*Server)(text))


def parse_tokens(text: str) -> tuple[int, ...]:
    """`1,48,256..2048,vllm`.

    A range stands for its ends and the powers of two between them, and a server for its graphs.
    """
    sizes: set[int] = set()
    for part in values.items(text.lower()):
        if part.strip() in set(Server):
            sizes.update(GRAPH_SIZES[parse_server(part)])
            continue
        first, _, last = part.partition("..")
        if first.strip().isalpha():
            raise ValueError(f"use token counts, ranges such as 1..8192, {' or '.join(Server)}")
        low, high = values.size(first), values.size(last or first)
        if low > high:
            raise ValueError("write a range with its smaller end first, such as 1..8192")
        sizes |= {low, high, *(2**power for power in range(31) if low < 2**power < high)}
    return tuple(sorted(sizes))


def served_between(sizes: Collection[int]) -> set[int]:
    """The servers' graph sizes that lie between two neighbouring powers of two among `sizes`."""
    above = {s: values.next_power_of_two(s) for graphs in GRAPH_SIZES.values() for s in graphs}
    return {size for size, power in above.items() if {power, power // 2} <= {*sizes}}


def buckets_of(sizes: Iterable[int]) -> dict[int, int | None]:
    """Lookup reaches from a size up to the next power of two, so a row there serves it."""
    return {size: min(values.next_power_of_two(size), 2**30) for size in sizes}
