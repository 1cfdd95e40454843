"""Reads the shapes, calls and GPU times in a trace of torch's profiler.

A kernel's event names the runtime call that launched it, and that call lies within an op on the
same thread. The three come far apart in the file, so they are joined in a temporary database on
disk, and memory grows only with the distinct shapes.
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
# The profiler nests seven deep. The parser's memory grows with the square of the depth.
MAX_NESTING = 32
# Below this share of the GPU's time, work without a shape is not worth a note.
MIN_NOTED_SHARE = 0.02
HOW_TO_RECORD = (
    "profile with record_shapes=True and without graphs, or run the server under `tune record`"
)

_LAUNCHES = ("cuda_runtime", "cuda_driver")
_ON_GPU = ("kernel", "gpu_memset")
_ARGUMENT_LISTS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_MOE_NAME = re.compile("moe|expert", re.IGNORECASE)
_PRODUCT_NAME = re.compile("moe|expert|gemm|matmul|Cijk", re.IGNORECASE)
_DEVICE_LIST = re.compile(rb'"deviceProperties"\s*:\s*\[\s*(\{[^{}]*\})')

# `calls` holds the ops whose arguments give a shape. `wrappers` holds the MoE ops that give none.
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE nested_calls (thread, start, finish, label);
CREATE TABLE nested_wrappers (thread, start, finish, label);
CREATE TABLE launches (correlation, thread, start, is_graph);
CREATE TABLE kernels (correlation, us, product_name);
"""
# Ops nest, as `aten::mm` does in `aten::linear`. Only the outermost one counts.
_KEEP_OUTERMOST = """
CREATE TABLE {table} AS SELECT thread, start, finish, label FROM (
    SELECT *, max(finish) OVER (
        PARTITION BY thread ORDER BY start, finish DESC
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ) AS covered FROM nested_{table}
) WHERE covered IS NULL OR start >= covered;
CREATE INDEX {table}_by_time ON {table} (thread, start);
"""
_AROUND_LAUNCH = """(
    SELECT CASE WHEN launches.start <= finish THEN label END FROM {table}
    WHERE thread = launches.thread AND start <= launches.start ORDER BY start DESC LIMIT 1
)"""
_TIMES = f"""
SELECT is_graph, coalesce(
    {_AROUND_LAUNCH.format(table="calls")}, {_AROUND_LAUNCH.format(table="wrappers")}, product_name
) AS owner, sum(us) FROM kernels JOIN launches USING (correlation) GROUP BY is_graph, owner
"""


@dataclass(frozen=True)
class Trace:
    """Holds the shapes and the GPU that a profiler trace shows."""

    shapes: list[Shape]
    gpus: frozenset[SourceGpu]
    unread: tuple[str, ...]
    """The names of the ops and kernels that seem to be GEMMs or MoE layers, and show no shape."""


class _KernelTime(NamedTuple):
    is_graph: bool
    owner: int | str | None
    """The index of the kernels' shape, or the name of a GEMM or MoE whose shape is unknown."""
    us: float


def is_trace(head: bytes) -> bool:
    return bool(re.match(rb'(?s)\W*\{.*?"(traceEvents|deviceProperties|schemaVersion)"', head))


def gpus_of(path: Path) -> frozenset[SourceGpu]:
    """Returns the GPU that a trace names. Some writers put it before the events, and some after."""
    with logs.opened(path) as stream:
        tail = b""
        while chunk := stream.read(logs.CHUNK_BYTES):
            if found := _DEVICE_LIST.search(tail + chunk):
                return _gpus_in(found[1])
            tail = chunk[-logs.MAX_MESSAGE_BYTES :]
    return frozenset()


def _gpus_in(text: bytes) -> frozenset[SourceGpu]:
    try:
        device = json.loads(text)
        name, cu_num = str(device.get("name", "")), int(device["numSms"])
    except (ValueError, KeyError, TypeError):
        return frozenset()
    capability = f"{device.get('computeMajor', '')}{device.get('computeMinor', '')}"
    is_amd = device.get("warpSize") == 64 or "AMD" in name or capability in ("94", "95")
    # HIP reports gfx90a as 9.0, gfx942 as 9.4 and gfx950 as 9.5.
    amd_gfx = {"90": "gfx90a", "94": "gfx942"}.get(capability, f"gfx{capability}0")
    gfx = amd_gfx if is_amd else f"sm{capability}"
    return frozenset([SourceGpu(name, gfx if capability else "", cu_num)])


def read_trace(path: Path, note: Note) -> Trace:
    """Reads a trace, gzipped or not.

    Raises:
        TuneError: If the trace is damaged, or records no shape.
    """
    reader = _EventReader()
    calls, times = _join_events(path, reader)
    shape_us: dict[object, float] = defaultdict(float)
    for time in times:
        shape_us[time.owner] += time.us
    shapes = [
        Shape(problem, calls[number], "", shape_us[number] / calls[number] or None)
        for problem, number in reader.problems.items()
        if number in calls
    ]
    if not shapes:
        cause = next(iter(reader.left_out), HOW_TO_RECORD)
        raise TuneError(f"found no shape in {path}: {cause}")
    for cause in reader.left_out:
        note(f"Left out calls in {path}: {cause}.")
    if reader.assumed_silu:
        note(f"{path} does not record its MoE layers' activation; took it for silu.")
    unread = _unread_shares(times, has_moe=any(isinstance(s.problem, Moe) for s in shapes))
    for sentence in _time_notes(times, unread):
        note(f"{path}: {sentence}.")
    return Trace(shapes, gpus_of(path), tuple(unread))


def _join_events(path: Path, reader: "_EventReader") -> tuple[dict[int, int], list[_KernelTime]]:
    """Returns the calls of each shape, by the shape's number, and the kernels' times by owner."""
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
            return calls, list(itertools.starmap(_KernelTime, database.execute(_TIMES)))
        except (ijson.JSONError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = str(error).partition("\n")[0][:80]
            raise TuneError(
                f"{path} is not a whole trace of torch's profiler ({cause}); let the profiler "
                "finish writing it"
            ) from None
        except sqlite3.Error as error:
            raise TuneError(f"cannot sort {path} ({error}); set TMPDIR to a larger disk") from None


def _unread_shares(times: Sequence[_KernelTime], *, has_moe: bool) -> dict[str, float]:
    """Returns the share of GPU time of each GEMM or MoE whose shape is unknown, largest first.

    If the trace has MoE shapes, other work with a MoE name is only their routing, and is skipped.
    """
    total_us = sum(time.us for time in times) or 1
    shares = {
        time.owner: time.us / total_us
        for time in sorted(times, key=lambda time: -time.us)
        if isinstance(time.owner, str) and not time.is_graph
        if not (has_moe and _MOE_NAME.search(time.owner))
    }
    return {name: share for name, share in shares.items() if share >= MIN_NOTED_SHARE}


def _time_notes(times: Sequence[_KernelTime], unread: Mapping[str, float]) -> Iterator[str]:
    total_us = sum(time.us for time in times)
    if not total_us:
        return
    if shapes_us := sum(time.us for time in times if isinstance(time.owner, int)):
        yield f"these shapes take {shapes_us / total_us:.0%} of the GPU's time"
    else:
        yield "it has no GPU time for these shapes, as happens while a graph is being captured"
    if graph_us := sum(time.us for time in times if time.is_graph):
        yield f"{graph_us / total_us:.0%} ran in graphs, without shapes; {HOW_TO_RECORD}"
    for name, share in unread.items():
        work = "MoE layers" if _MOE_NAME.search(name) else "products"
        yield (
            f"{name} takes {share:.0%} of the GPU's time, in {work} whose shapes the trace does "
            "not show; the model's config or `tune record` gives them"
        )


class _DepthLimit:
    """A stream of JSON that refuses deep nesting before the parser reads it."""

    _ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
    _STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")

    def __init__(self, stream: Any, path: Path) -> None:
        self._stream, self._path = stream, path
        self._depth = 0
        self._is_in_string = False
        self._open_escape = b""

    def read(self, size: int) -> bytes:
        import numpy as np

        data: bytes = self._stream.read(size)
        text = self._open_escape + data
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        # Each bracket becomes +1 or -1, and each quote becomes 0.
        steps = np.frombuffer(text.translate(self._STEPS, self._ALL_BUT_STRUCTURE), np.int8)
        if steps.size:
            in_string = np.logical_xor.accumulate(steps == 0) ^ self._is_in_string
            depths = self._depth + np.cumsum(steps * ~in_string, dtype=np.int32)
            if depths.max() > MAX_NESTING:
                raise TuneError(
                    f"{self._path} nests more than {MAX_NESTING} deep, which no trace of torch's "
                    "profiler does; give the file that the profiler wrote"
                )
            self._depth, self._is_in_string = int(depths[-1]), bool(in_string[-1])
        return data


class _EventReader:
    """Sorts events into the database's tables, and gives each distinct problem a number."""

    def __init__(self) -> None:
        self.problems: dict[Problem, int] = {}
        self.left_out: dict[str, None] = {}
        self.assumed_silu = False
        self._numbers: dict[bytes, int | None] = {}

    def store(self, events: Iterable[Mapping[str, Any]], database: sqlite3.Connection) -> bool:
        """Stores the events, and returns whether there were any."""
        calls, wrappers, launches, kernels, event = [], [], [], [], None
        for event in events:
            category = event.get("cat")
            if category == "cpu_op":
                name = event["name"]
                if name in OPS and (number := self._number(event)) is not None:
                    calls.append((*_span(event), number))
                elif _is_moe_name(name):
                    wrappers.append((*_span(event), name))
            elif category in _LAUNCHES:
                correlation, is_graph = event["args"].get("correlation"), "Graph" in event["name"]
                launches.append((correlation, _thread(event), event["ts"], is_graph))
            elif category in _ON_GPU:
                correlation = event["args"].get("correlation")
                kernels.append((correlation, event["dur"], _product_name(event["name"])))
        database.executemany("INSERT INTO nested_calls VALUES (?, ?, ?, ?)", calls)
        database.executemany("INSERT INTO nested_wrappers VALUES (?, ?, ?, ?)", wrappers)
        database.executemany("INSERT INTO launches VALUES (?, ?, ?, ?)", launches)
        database.executemany("INSERT INTO kernels VALUES (?, ?, ?)", kernels)
        return event is not None

    def _number(self, event: Mapping[str, Any]) -> int | None:
        """Returns the number of the event's problem. Each distinct call is parsed only once."""
        name, lists = event["name"], [event.get("args", {}).get(key, ()) for key in _ARGUMENT_LISTS]
        # Lists cannot be keys, and `marshal` turns them into bytes much faster than `repr`.
        signature = marshal.dumps((name, lists), 2)
        if signature not in self._numbers:
            if len(self._numbers) > logs.MAX_REMEMBERED_TEXTS:
                self._numbers.clear()
            self._numbers[signature] = self._parse(name, lists) if lists[0] else None
        return self._numbers[signature]

    def _parse(self, name: str, lists: list[Any]) -> int | None:
        columns = itertools.zip_longest(*lists, fillvalue="")
        arguments, op = Arguments(enumerate(itertools.starmap(Argument, columns))), OPS[name]
        try:
            problem = problem_of(op, arguments)
        except TuneError as error:
            if len(self.left_out) < logs.MAX_NOTES:
                self.left_out[f"{name}: {error}"] = None
            return None
        if problem is None:
            return None
        self.assumed_silu |= isinstance(op, MoeOp) and not op.is_aiters
        return self.problems.setdefault(problem, len(self.problems))


@functools.lru_cache(maxsize=4096)
def _is_moe_name(op: str) -> bool:
    return bool(_MOE_NAME.search(op))


@functools.lru_cache(maxsize=4096)
def _product_name(kernel: str) -> str | None:
    """Returns a kernel's name without its parameters, if the name suggests a GEMM or a MoE."""
    name = re.split("[<(]", kernel.removeprefix("void "))[0][:60]
    return name if _PRODUCT_NAME.search(name) else None


def _thread(event: Mapping[str, Any]) -> str:
    return f"{event.get('pid')} {event.get('tid')}"


def _span(event: Mapping[str, Any]) -> tuple[str, float, float]:
    return _thread(event), event["ts"], event["ts"] + event["dur"]
