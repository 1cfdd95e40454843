"""Defines `Shape`, a problem with its place in a model, and the `Options` for reading shapes.

Shapes are read from a source: a model, a log, a trace, a recording or a list. The functions at the
end of this file name shapes, parse the flags, and choose their sizes. A problem's size is its token
count, which is M for a GEMM.
"""

import enum
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from tuner import values
from tuner.devices import DEFAULT_TARGET, Device
from tuner.ops.problem import Problem, cell
from tuner.servers.route import Route
from tuner.servers.sizes import GRAPH_SIZES, served_sizes

MAX_SHAPES = 100_000
# From one decoded token to a full prefill batch.
DEFAULT_TOKENS = tuple(2**power for power in range(15))
DEFAULT_OPS = ("gemm", "moe")
# Servers batch no more sequences than this, so a larger batch of tokens is a prefill.
MAX_SEQUENCES = 1024

MLA_PREFILL_LAYER = "kv_b"
"""The name of the GEMM layer that multi-head latent attention (MLA) runs only in a prefill."""
MLA_DECODE_LAYERS = ("absorb_k", "absorb_v")
"""The names of the layers that MLA runs instead of `kv_b` when it decodes."""
FIRST_GPU = "_rank0"
"""Ends the name of a layer's variant that only the first GPU runs, such as one with a bias."""

Note = Callable[[str], None]
"""A callback that shows the user a remark, such as what a reader had to leave out."""


class Server(values.StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


@dataclass(frozen=True, slots=True)
class Shape:
    """Holds a problem, with the layer that it comes from and how often it is called."""

    problem: Problem
    calls: int = 1
    """How often one GPU makes the call in a forward pass, or in a whole trace. A log gives 1."""
    layer: str = ""
    """The layer's name, such as `qkv`, if the source gives one."""
    profiled_us: float | None = None
    """The GPU time of one call, where a trace has it."""
    route: Route | None = None
    """What the server does with the call. It is None if no server was named."""
    batch: int = 0
    """The tokens of the forward pass if they differ from the problem's size, and otherwise 0.

    They differ when a server pads the batch, or gathers the tokens of several ranks.
    """

    @property
    def tokens(self) -> int:
        """The tokens of the forward pass that makes this call."""
        return self.batch or self.problem.size

    def resized(self, size: int) -> "Shape":
        """Returns the same layer at another size, for which nothing was profiled."""
        return Shape(self.problem.resized(size), self.calls, self.layer, route=self.route)

    def document(self) -> dict[str, object]:
        """Returns the shape's fields as JSON output and shape lists have them."""
        fields = {"op": self.problem.op, **self.problem.fields()}
        if self.profiled_us:
            fields["profiled_us"] = round(self.profiled_us, 3)
        fields |= {"calls": self.calls, "layer": self.layer}
        if self.route:
            fields |= {"route": self.route.server_op, "consumer": self.route.consumer or None}
        return fields


class Buckets(enum.Enum):
    """Says which sources have their sizes rounded up to buckets.

    A bucket is a size that a table's lookup rounds other sizes up to, such as 64 for 48.
    """

    NONE = enum.auto()
    LOGS = enum.auto()
    """Logs, traces and recordings."""
    LOGS_AND_LISTS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that say how a model is served, and which of a source's shapes are wanted."""

    tp: int | tuple[int, ...] = 1
    """GPUs that a model's layers are split over. Several values give the shapes of each."""
    dp: int = 1
    """The ranks of data-parallel (DP) attention, each of which has its own batch."""
    ep: int = 1
    """GPUs that the experts are spread over."""
    fuse_shared: bool = False
    """Whether shared experts are fused into the MoE kernel, whatever the server's default."""
    server: Server | None = None
    """The server whose routes the shapes follow."""
    uses_aiter: bool | None = None
    """Whether the server has AITER on. If None, the server's environment variable decides."""
    tuned_for: str | None = None
    """The value of `--for`: a server, or a consumer (a reader of tables) such as `aiter`."""
    tokens: tuple[int, ...] = ()
    """The value of `--tokens`. If it is given, these sizes replace the sizes in every source."""
    with_graph_sizes: bool = False
    """Whether a model also gets the batch sizes at which a server captures CUDA or HIP graphs.

    This matters only with `Buckets.NONE`. With any other value of `buckets`, a model always gets
    the buckets that the graph sizes fall into.
    """
    ops: tuple[str, ...] = ()
    """The ops to keep. Empty means `DEFAULT_OPS` for a model, and every op for a file."""
    dtype: str = ""
    """`--dtype`. It overrides a model's data type, and applies to a file's shapes that lack one."""
    scale: str = ""
    preshuffle: bool | None = None
    buckets: Buckets = Buckets.LOGS
    device: Callable[[], Device] = lambda: DEFAULT_TARGET
    """Returns the target GPU. It is lazy, as few shapes need it and detection takes seconds."""

    @property
    def each_tp(self) -> tuple[int, ...]:
        """`tp` as a tuple, even if it is a single value."""
        return self.tp if isinstance(self.tp, tuple) else (self.tp,)

    @property
    def dtype_cells(self) -> dict[str, str]:
        """`--dtype`, `--scale` and `--preshuffle` as text, for lists and logs that lack them."""
        given = {"dtype": self.dtype, "scale": self.scale, "preshuffle": cell(self.preshuffle)}
        return {name: text for name, text in given.items() if text}

    def tunes(self, route: Route | None) -> bool:
        """Returns whether this run tunes the table that the route reads.

        With `--for vllm`, the run tunes every table that vLLM reads. With `--for aiter`, it tunes
        only the routes that read AITER's tables. A route without a consumer reads no table.
        """
        if route is None or not route.consumer:
            return False
        return self.tuned_for in (self.server, route.consumer)


def series_title(problem: Problem) -> str:
    """Returns the problem in words, without its size."""
    return str(problem).replace(f" {problem.axis}={problem.size}", "", 1)


def series_words(problem: Problem, *, sizes: bool) -> str:
    """Splits `series_title` in two, and returns one part.

    If `sizes` is true, the part is the fixed sizes, such as `N=4096 K=512`. If it is false, the
    part is all the other words, such as the op and the type.
    """
    # A column is a field of the problem, and the sizes are the columns that are parsed as sizes.
    size_names = {column.name for column in problem.columns() if column.parse is values.size}
    size_words, other_words = [], []
    for word in series_title(problem).split():
        name, _, _value = word.partition("=")
        if name in size_names:
            size_words.append(word)
        else:
            other_words.append(word)
    return " ".join(size_words if sizes else other_words)


def in_bucket(problem: Problem) -> Problem:
    """Rounds a problem as a lookup does. For example, a MoE call of 48 tokens becomes one of 64.

    The result suits any GPU, because the fields whose defaults depend on the GPU, such as a MoE's
    `preshuffle`, stay unset.
    """
    # `lookup_shape` both fills in a GPU's defaults and rounds, while `with_device_defaults` only
    # fills in. So the fields in which their results differ are the ones that were rounded.
    unrounded, rounded = (
        problem.with_device_defaults(DEFAULT_TARGET),
        problem.lookup_shape(DEFAULT_TARGET),
    )
    if rounded == unrounded:
        return problem
    before = unrounded.fields()
    changes = {name: value for name, value in rounded.fields().items() if value != before[name]}
    return replace(problem, **changes)


def distinct(shapes: Iterable[Shape]) -> list[Shape]:
    """Returns each shape once. Of repeats, the shape with the most calls is kept.

    The calls are not added up, so naming a source twice is harmless.
    """
    kept: dict[tuple[Problem, Route | None], Shape] = {}
    for shape in shapes:
        key = (shape.problem, shape.route)
        earlier = kept.setdefault(key, shape)
        if shape.calls > earlier.calls:
            kept[key] = replace(shape, layer=shape.layer or earlier.layer)
    return list(kept.values())


def parse_tp(text: str) -> tuple[int, ...]:
    """Parses a list such as `4,8`, and drops repeated values."""
    return tuple(dict.fromkeys(map(values.size, text.split(","))))


def parse_server(text: str) -> Server:
    return Server(values.one_of(*Server)(text))


def parse_tokens(text: str) -> tuple[int, ...]:
    """Reads a list such as `1,48,256..2048,vllm`.

    A range stands for its ends and the powers of two between them. A server's name stands for the
    batch sizes of that server's captured graphs and of its prefills.
    """
    sizes: set[int] = set()
    for part in values.items(text.lower()):
        if part.strip() in set(Server):
            sizes.update(served_sizes(parse_server(part)))
            continue
        first, _, last = part.partition("..")
        if first.strip().isalpha():
            raise ValueError(f"use token counts, ranges such as 1..8192, {' or '.join(Server)}")
        low, high = values.size(first), values.size(last or first)
        if low > high:
            raise ValueError("write a range with its smaller end first, such as 1..8192")
        sizes.update((low, high), powers_of_two_between(low, high))
    return tuple(sorted(sizes))


def powers_of_two_between(low: int, high: int) -> list[int]:
    """Returns the powers of two above `low` and below `high`, up to 2**30."""
    return [2**power for power in range(31) if low < 2**power < high]


def served_between(sizes: Collection[int], server: Server | None, model_type: str) -> set[int]:
    """Returns the batch sizes that a server runs between neighbouring powers of two in `sizes`.

    For example, if `sizes` has 32 and 64, the result has graph sizes such as 40, 48 and 56. Without
    a server, the graph sizes of both servers are used.
    """
    if server:
        served = set(served_sizes(server, model_type))
    else:
        served = set(itertools.chain.from_iterable(GRAPH_SIZES.values()))
    between = set()
    for size in served:
        power_above = values.next_power_of_two(size)
        if power_above in sizes and power_above // 2 in sizes:
            between.add(size)
    return between


def buckets_of(sizes: Iterable[int]) -> dict[int, int | None]:
    """Maps each size to its next power of two, which is its bucket in tune's own lookup."""
    return {size: min(values.next_power_of_two(size), 2**30) for size in sizes}
