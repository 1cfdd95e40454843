"""Reads the shapes, calls and GPU times in a trace of torch's profiler, for `sources.py`.

Three kinds of event are joined. An op, such as `aten::mm`, has the shape. A launch, such as
`cudaLaunchKernel`, lies within the op's time on the same thread. A kernel has the GPU time, and
shares a `correlation` id with its launch. So each kernel can be traced back through its launch to
an op, which is called the kernel's "owner".

The three events lie far apart in the file, so they are joined in a temporary database on disk, and
memory grows only with the distinct shapes.
"""

import contextlib
import functools
import itertools
import json
import marshal
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import TuneError
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.shapes import logs
from tuner.shapes.gpus import SourceGpu
from tuner.shapes.shape import MAX_SHAPES, Note, Shape
from tuner.shapes.signatures import OPS, Argument, Arguments, MoeOp, problem_of

EVENTS_AT_A_TIME = 10_000
# A trace's JSON nests seven deep. The parser's memory grows with the square of the depth.
MAX_NESTING = 32
# Below this share of the GPU's time, work without a shape is not worth a note.
MIN_NOTED_SHARE = 0.02
HOW_TO_RECORD = (
    "profile with record_shapes=True and without graphs, or run the server under `tune record`"
)

_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver")
_KERNEL_CATEGORIES = ("kernel", "gpu_memset")
_ARGUMENT_LISTS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_MOE_NAME = re.compile("moe|expert", re.IGNORECASE)
# `Cijk` starts the names of hipBLASLt's and rocBLAS's GEMMs.
_GEMM_OR_MOE_NAME = re.compile("moe|expert|gemm|matmul|Cijk", re.IGNORECASE)
_DEVICE_LIST = re.compile(rb'"deviceProperties"\s*:\s*\[\s*(\{[^{}]*\})')

# The ops go into two tables. `nested_calls` has the ops whose arguments give a shape, and their
# `label` is the number that `_EventReader` gives the shape. `nested_wrappers` has the ops that look
# like a MoE layer by their name but give no shape, and their `label` is that name.
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE nested_calls (thread, start, finish, label);
CREATE TABLE nested_wrappers (thread, start, finish, label);
CREATE TABLE launches (correlation, thread, start, is_graph);
CREATE TABLE kernels (correlation, us, gemm_or_moe_name);
"""
# Ops nest, as `aten::mm` does in `aten::linear`, and only the outermost op counts. This script
# copies the outermost ops from `nested_calls` to `calls`, or from `nested_wrappers` to `wrappers`.
# `covered` is the latest finish among the thread's earlier ops, so an op that starts before
# `covered` is nested.
_KEEP_OUTERMOST = """
CREATE TABLE {table} AS SELECT thread, start, finish, label FROM (
    SELECT *, max(finish) OVER (
        PARTITION BY thread ORDER BY start, finish DESC
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ) AS covered FROM nested_{table}
) WHERE covered IS NULL OR start >= covered;
CREATE INDEX {table}_by_time ON {table} (thread, start);
"""
# Gives the label of the op that was running on a launch's thread, or NULL. It takes the last op
# that started before the launch, provided that this op had not finished.
_OP_AROUND_LAUNCH = """(
    SELECT CASE WHEN launches.start <= finish THEN label END FROM {table}
    WHERE thread = launches.thread AND start <= launches.start ORDER BY start DESC LIMIT 1
)"""
# Sums the kernels' times by owner. The owner is the call around the kernel's launch, or else the
# wrapper around it. Without either, a kernel that looks like a GEMM or a MoE is its own owner.
_TIME_BY_OWNER = f"""
SELECT is_graph, coalesce(
    {_OP_AROUND_LAUNCH.format(table="calls")},
    {_OP_AROUND_LAUNCH.format(table="wrappers")},
    gemm_or_moe_name
) AS owner, sum(us) FROM kernels JOIN launches USING (correlation) GROUP BY is_graph, owner
"""


@dataclass(frozen=True)
class Trace:
    """Holds the shapes and the GPU that a profiler trace shows."""

    shapes: list[Shape]
    gpus: frozenset[SourceGpu]
    shapeless_ops: tuple[str, ...]
    """The names of the ops and kernels that seem to be GEMMs or MoE layers, and show no shape."""


class _KernelTime(NamedTuple):
    """The total GPU time of one owner's kernels."""

    is_graph: bool
    """Whether the kernels ran in a graph's replay, for which the profiler records no ops."""
    owner: int | str | None
    """A shape's number, or the name of a GEMM or MoE of unknown shape, or None for other work."""
    us: float


def is_trace(head: bytes) -> bool:
    """Returns whether a file's first bytes look like a trace."""
    return bool(re.match(rb'(?s)\W*\{.*?"(traceEvents|deviceProperties|schemaVersion)"', head))


def gpus_of(path: Path) -> frozenset[SourceGpu]:
    """Returns the GPU that a trace names. Some writers put it before the events, and some after."""
    with logs.opened(path) as stream:
        tail = b""  # the end of the last chunk, in case a match spans two chunks
        while chunk := stream.read(logs.CHUNK_BYTES):
            if match := _DEVICE_LIST.search(tail + chunk):
                return _gpus_in(match[1])
            tail = chunk[-logs.MAX_MESSAGE_BYTES :]
    return frozenset()


def _gpus_in(text: bytes) -> frozenset[SourceGpu]:
    """Parses the first entry of a trace's `deviceProperties`."""
    try:
        device = json.loads(text)
        name, cu_num = str(device.get("name", "")), int(device["numSms"])
    except (ValueError, KeyError, TypeError):
        return frozenset()
    capability = f"{device.get('computeMajor', '')}{device.get('computeMinor', '')}"
    is_amd = device.get("warpSize") == 64 or "AMD" in name or capability in ("94", "95")
    if not capability:
        gfx = ""
    elif is_amd:
        # HIP reports gfx90a as 9.0, gfx942 as 9.4 and gfx950 as 9.5.
        gfx = {"90": "gfx90a", "94": "gfx942"}.get(capability, f"gfx{capability}0")
    else:
        gfx = f"sm{capability}"
    return frozenset([SourceGpu(name, gfx, cu_num)])


def read_trace(path: Path, note: Note) -> Trace:
    """Reads a trace, gzipped or not.

    Raises:
        TuneError: If the trace is damaged, or records no shape.
    """
    reader = _EventReader()
    call_counts, times = _join_events(path, reader)
    us_by_owner: dict[object, float] = defaultdict(float)
    for time in times:
        us_by_owner[time.owner] += time.us
    shapes = []
    for problem, number in reader.problems.items():
        if number in call_counts:  # a problem that occurs only nested in other ops is not counted
            mean_us = us_by_owner[number] / call_counts[number]
            shapes.append(Shape(problem, call_counts[number], profiled_us=mean_us or None))
    if not shapes:
        cause = next(iter(reader.left_out), HOW_TO_RECORD)
        raise TuneError(f"found no shape in {path}: {cause}")
    for cause in reader.left_out:
        note(f"Left out calls in {path}: {cause}.")
    if reader.assumed_silu:
        note(f"{path} does not record its MoE layers' activation; assuming silu.")
    has_moe = any(isinstance(shape.problem, Moe) for shape in shapes)
    shapeless = _shares_without_shape(times, has_moe=has_moe)
    for sentence in _time_notes(times, shapeless):
        note(f"{path}: {sentence}.")
    return Trace(shapes, gpus_of(path), shapeless_ops=tuple(shapeless))


def _join_events(path: Path, reader: "_EventReader") -> tuple[dict[int, int], list[_KernelTime]]:
    """Returns the count of calls by shape number, and the total GPU time of each owner."""
    import ijson

    # With an empty name, SQLite uses a temporary file and deletes it when it closes.
    with contextlib.closing(sqlite3.connect("")) as database, logs.opened(path) as stream:
        try:
            database.executescript(_SCHEMA)
            events = ijson.items(_DepthLimit(stream, path), "traceEvents.item", use_float=True)
            while reader.store(itertools.islice(events, EVENTS_AT_A_TIME), database):
                if len(reader.problems) > MAX_SHAPES:
                    raise TuneError(f"{path} has over {MAX_SHAPES:,} shapes; profile fewer steps")
            for table in ("calls", "wrappers"):
                database.executescript(_KEEP_OUTERMOST.format(table=table))
            database.execute("CREATE INDEX launches_by_correlation ON launches (correlation)")
            calls = dict(database.execute("SELECT label, count(*) FROM calls GROUP BY label"))
            times = [_KernelTime(*row) for row in database.execute(_TIME_BY_OWNER)]
            return calls, times
        except (ijson.JSONError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = str(error).partition("\n")[0][:80]
            raise TuneError(
                f"{path} is not a whole trace of torch's profiler ({cause}); let the profiler "
                "finish writing it"
            ) from None
        except sqlite3.Error as error:
            raise TuneError(f"cannot sort {path} ({error}); set TMPDIR to a larger disk") from None


def _shares_without_shape(times: Sequence[_KernelTime], *, has_moe: bool) -> dict[str, float]:
    """Returns the share of GPU time of each GEMM or MoE whose shape is unknown, largest first.

    `has_moe` says that the trace does show the shapes of its MoE layers. Any other work with a MoE
    name is then only the routing for those layers, and is skipped.
    """
    total_us = sum(time.us for time in times) or 1
    shares = {}
    for time in sorted(times, key=lambda time: -time.us):
        if time.is_graph or not isinstance(time.owner, str):
            continue
        is_moe_routing = has_moe and _MOE_NAME.search(time.owner)
        share = time.us / total_us
        if share >= MIN_NOTED_SHARE and not is_moe_routing:
            shares[time.owner] = share
    return shares


def _time_notes(times: Sequence[_KernelTime], shapeless: Mapping[str, float]) -> Iterator[str]:
    """Yields sentences on how much of the GPU's time the shapes explain, and on what they miss."""
    total_us = sum(time.us for time in times)
    if not total_us:
        return
    if shapes_us := sum(time.us for time in times if isinstance(time.owner, int)):
        yield f"these shapes take {shapes_us / total_us:.0%} of the GPU's time"
    else:
        yield "it has no GPU time for these shapes, as happens while a graph is being captured"
    if graph_us := sum(time.us for time in times if time.is_graph):
        yield f"{graph_us / total_us:.0%} ran in graphs, without shapes; {HOW_TO_RECORD}"
    for name, share in shapeless.items():
        work = "MoE layers" if _MOE_NAME.search(name) else "products"
        yield (
            f"{name} takes {share:.0%} of the GPU's time, in {work} whose shapes the trace does "
            "not show; the model's config or `tune record` gives them"
        )


class _DepthLimit:
    """Passes a stream of JSON on to the parser, but raises first if it nests too deeply.

    The depth is a running sum over the brackets, which numpy computes for a whole chunk at once.
    """

    # With these two tables, `bytes.translate` turns each opening bracket into +1, each closing
    # bracket into -1 (0xff as int8) and each quote into 0, and deletes all other bytes.
    _ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
    _STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")

    def __init__(self, stream: Any, path: Path) -> None:
        self._stream, self._path = stream, path
        self._depth = 0
        self._is_in_string = False
        self._carried_backslash = b""

    def read(self, size: int) -> bytes:
        import numpy as np

        data: bytes = self._stream.read(size)
        # Remove escaped quotes, which end no string. Escaped backslashes go first, since they
        # escape nothing further. A final backslash escapes the next chunk's first byte, so it is
        # carried over to the next read.
        text = self._carried_backslash + data
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._carried_backslash = b"\\" if text.endswith(b"\\") else b""
        steps = np.frombuffer(text.translate(self._STEPS, self._ALL_BUT_STRUCTURE), np.int8)
        if steps.size:
            # Each quote toggles `in_string`, and brackets within a string do not count.
            in_string = np.logical_xor.accumulate(steps == 0) ^ self._is_in_string
            steps_outside_strings = steps * ~in_string
            depths = self._depth + np.cumsum(steps_outside_strings, dtype=np.int32)
            if depths.max() > MAX_NESTING:
                raise TuneError(
                    f"{self._path} nests more than {MAX_NESTING} deep, which no trace of torch's "
                    "profiler does; give the file that the profiler wrote"
                )
            self._depth, self._is_in_string = int(depths[-1]), bool(in_string[-1])
        return data


class _EventReader:
    """Puts each event into its table of the database, and gives each distinct problem a number."""

    def __init__(self) -> None:
        self.problems: dict[Problem, int] = {}
        self.left_out: dict[str, None] = {}
        """The reasons why calls gave no shape, as an ordered set."""
        self.assumed_silu = False
        """Whether a MoE op did not record its activation, which was then taken to be silu."""
        self._number_by_signature: dict[bytes, int | None] = {}

    def store(self, events: Iterable[Mapping[str, Any]], database: sqlite3.Connection) -> bool:
        """Stores the events, and returns whether there were any."""
        calls, wrappers, launches, kernels = [], [], [], []
        has_events = False
        for event in events:
            has_events = True
            category = event.get("cat")
            if category == "cpu_op":
                name = event["name"]
                is_known_op = name in OPS  # we know which of its arguments give the shape
                number = self._problem_number(event) if is_known_op else None
                if number is not None:
                    calls.append((*_span(event), number))
                elif _is_moe_name(name):
                    wrappers.append((*_span(event), name))
            elif category in _LAUNCH_CATEGORIES:
                correlation = event["args"].get("correlation")
                is_graph = "Graph" in event["name"]
                launches.append((correlation, _thread(event), event["ts"], is_graph))
            elif category in _KERNEL_CATEGORIES:
                correlation = event["args"].get("correlation")
                kernels.append((correlation, event["dur"], _gemm_or_moe_name(event["name"])))
        database.executemany("INSERT INTO nested_calls VALUES (?, ?, ?, ?)", calls)
        database.executemany("INSERT INTO nested_wrappers VALUES (?, ?, ?, ?)", wrappers)
        database.executemany("INSERT INTO launches VALUES (?, ?, ?, ?)", launches)
        database.executemany("INSERT INTO kernels VALUES (?, ?, ?)", kernels)
        return has_events

    def _problem_number(self, event: Mapping[str, Any]) -> int | None:
        """Returns the number of the event's problem. Each distinct call is parsed only once."""
        name, details = event["name"], event.get("args", {})
        # Four parallel lists give the arguments' dimensions, types, strides and values.
        argument_lists = [details.get(key, ()) for key in _ARGUMENT_LISTS]
        # Lists cannot be a dictionary's keys, so serialise them. `marshal` is far faster than
        # `repr`. Its format 2 gives equal lists equal bytes, which later formats do not.
        signature = marshal.dumps((name, argument_lists), 2)
        if signature not in self._number_by_signature:
            if len(self._number_by_signature) > logs.MAX_REMEMBERED_TEXTS:
                self._number_by_signature.clear()
            self._number_by_signature[signature] = self._parse(name, argument_lists)
        return self._number_by_signature[signature]

    def _parse(self, name: str, argument_lists: list[Any]) -> int | None:
        """Returns the number of a call's problem, or None if the call gives no problem."""
        dims, types, strides, values = argument_lists
        if not dims:  # the trace was made without `record_shapes`
            return None
        by_argument = itertools.zip_longest(dims, types, strides, values, fillvalue="")
        arguments = Arguments(enumerate(Argument(*fields) for fields in by_argument))
        op = OPS[name]
        try:
            problem = problem_of(op, arguments)
        except TuneError as error:
            if len(self.left_out) < logs.MAX_NOTES:
                self.left_out[f"{name}: {error}"] = None
            return None
        if problem is None:
            return None
        if isinstance(op, MoeOp) and not op.is_aiters:  # only AITER's op records its activation
            self.assumed_silu = True
        return self.problems.setdefault(problem, len(self.problems))


@functools.lru_cache(maxsize=4096)
def _is_moe_name(op: str) -> bool:
    return bool(_MOE_NAME.search(op))


@functools.lru_cache(maxsize=4096)
def _gemm_or_moe_name(kernel: str) -> str | None:
    """Returns a kernel's name without its parameters, if the name suggests a GEMM or a MoE."""
    name = re.split("[<(]", kernel.removeprefix("void "))[0][:60]
    return name if _GEMM_OR_MOE_NAME.search(name) else None


def _thread(event: Mapping[str, Any]) -> str:
    return f"{event.get('pid')} {event.get('tid')}"


def _span(event: Mapping[str, Any]) -> tuple[str, float, float]:
    """Returns the event's thread, start time and finish time."""
    return _thread(event), event["ts"], event["ts"] + event["dur"]
