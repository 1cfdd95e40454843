"""The shapes, calls and GPU times in a trace of torch's profiler.

A kernel's event names the runtime call that launched it, and that call lies within an op on the
same thread. The three come far apart in the file, so they meet in a temporary database on disk,
and memory grows with the distinct shapes alone.
"""

import contextlib
import itertools
import re
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.errors import TuneError
from tuner.ops.problem import Problem
from tuner.shapes import logs
from tuner.shapes.shape import MAX_SHAPES, Note, Shape
from tuner.shapes.traced_ops import OPS, PLACE, Argument, Arguments, MoeOp

EVENTS_AT_A_TIME = 10_000
HOW_TO_RECORD = (
    "profile with record_shapes=True and without graphs: for vLLM, --enforce-eager and "
    "--profiler-config.torch_profiler_record_shapes=true; for SGLang, --disable-cuda-graph and "
    "SGLANG_PROFILE_RECORD_SHAPES=1"
)

_LAUNCHES = ("cuda_runtime", "cuda_driver")
_ON_GPU = ("kernel", "gpu_memset")
_ARGUMENT_LISTS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE ops (thread, start, finish, shape);
CREATE TABLE launches (correlation, thread, start, is_graph);
CREATE TABLE kernels (correlation, us);
"""
# Ops nest, as aten::mm does in aten::linear. The outermost is the call.
_JOINS = """
CREATE TABLE calls AS SELECT thread, start, finish, shape FROM (
    SELECT *, max(finish) OVER (
        PARTITION BY thread ORDER BY start, finish DESC
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ) AS covered FROM ops
) WHERE covered IS NULL OR start >= covered;
CREATE INDEX calls_by_time ON calls (thread, start);
CREATE INDEX launches_by_correlation ON launches (correlation);
"""
_TIMES = """
SELECT is_graph, (
    SELECT CASE WHEN launches.start <= finish THEN shape END FROM calls
    WHERE thread = launches.thread AND start <= launches.start ORDER BY start DESC LIMIT 1
) AS owner, sum(us) FROM kernels JOIN launches USING (correlation) GROUP BY is_graph, owner
"""


@dataclass(frozen=True)
class Trace:
    shapes: list[Shape]
    cu_nums: frozenset[int]
    """Of the GPUs that it was recorded on."""


def is_trace(head: bytes) -> bool:
    return bool(re.match(rb'(?s)\W*\{.*"(traceEvents|deviceProperties|schemaVersion)"', head))


def read_trace(path: Path, note: Note) -> Trace:
    """Reads a trace, gzipped or not.

    Raises:
        TuneError: If it is damaged, or records no shape.
    """
    import ijson

    reader = _Reader()
    # An empty name is a file that SQLite deletes when it closes.
    with contextlib.closing(sqlite3.connect("")) as database, logs.opened(path) as stream:
        try:
            database.executescript(_SCHEMA)
            events = ijson.items(stream, "traceEvents.item", use_float=True)
            while reader.store(itertools.islice(events, EVENTS_AT_A_TIME), database):
                if len(reader.problems) > MAX_SHAPES:
                    raise TuneError(f"{path} has over {MAX_SHAPES:,} shapes; profile fewer steps")
            database.executescript(_JOINS)
            calls = dict(database.execute("SELECT shape, count(*) FROM calls GROUP BY shape"))
            times = database.execute(_TIMES).fetchall()
        except (ijson.JSONError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = str(error).partition("\n")[0][:80]
            raise TuneError(
                f"{path} is not a whole trace of torch's profiler ({cause}); let the profiler "
                "finish writing it"
            ) from None
        except sqlite3.Error as error:
            raise TuneError(f"cannot sort {path} ({error}); set TMPDIR to a larger disk") from None
    shape_us = {owner: us for _, owner, us in times if owner is not None}
    shapes = [
        Shape(problem, calls[number], "", shape_us.get(number, 0) / calls[number] or None)
        for problem, number in reader.problems.items()
        if number in calls
    ]
    if not shapes:
        cause = next(iter(reader.left_out), HOW_TO_RECORD)
        raise TuneError(f"found no shape in {path}: {cause}")
    for cause in reader.left_out:
        note(f"Left out calls in {path}: {cause}.")
    if reader.assumed_silu:
        note(f"{path} does not record the activation of Triton's MoE kernels; took it for silu.")
    if total_us := sum(us for *_, us in times):
        share = sum(shape_us.values()) / total_us
        note(f"{path}: these shapes take {share:.0%} of the GPU's time.")
    if graph_us := sum(us for is_graph, _, us in times if is_graph):
        note(f"{path}: {graph_us / total_us:.0%} ran in graphs, without shapes; {HOW_TO_RECORD}.")
    cu_nums = re.findall(rb'"numSms": *(\d{1,9})', logs.head(path))
    return Trace(shapes, frozenset(map(int, cu_nums)))


class _Reader:
    def __init__(self) -> None:
        self.problems: dict[Problem, int] = {}
        self.left_out: dict[str, None] = {}
        self.assumed_silu = False
        self._numbers: dict[str, int | None] = {}

    def store(self, events: Iterable[Mapping[str, Any]], database: sqlite3.Connection) -> bool:
        """Returns whether there was any event."""
        ops, launches, kernels, event = [], [], [], None
        for event in events:
            category = event.get("cat")
            if category == "cpu_op":
                if event["name"] in OPS and (number := self._number(event)) is not None:
                    ops.append((_thread(event), event["ts"], event["ts"] + event["dur"], number))
            elif category in _LAUNCHES:
                correlation = event["args"].get("correlation")
                launches.append(
                    (correlation, _thread(event), event["ts"], "Graph" in event["name"])
                )
            elif category in _ON_GPU:
                kernels.append((event["args"].get("correlation"), event["dur"]))
        database.executemany("INSERT INTO ops VALUES (?, ?, ?, ?)", ops)
        database.executemany("INSERT INTO launches VALUES (?, ?, ?, ?)", launches)
        database.executemany("INSERT INTO kernels VALUES (?, ?)", kernels)
        return event is not None

    def _number(self, event: Mapping[str, Any]) -> int | None:
        """Of the event's problem. Each distinct call is parsed once."""
        name, lists = event["name"], [event.get("args", {}).get(key, ()) for key in _ARGUMENT_LISTS]
        signature = f"{name}{lists}"
        if signature not in self._numbers:
            if len(self._numbers) > logs.MAX_REMEMBERED_TEXTS:
                self._numbers.clear()
            self._numbers[signature] = self._parse(name, lists) if lists[0] else None
        return self._numbers[signature]

    def _parse(self, name: str, lists: list[Any]) -> int | None:
        columns = itertools.zip_longest(*lists, fillvalue="")
        arguments, op = Arguments(enumerate(itertools.starmap(Argument, columns))), OPS[name]
        if any(0 in argument.dims for argument in (arguments[0], arguments[1]) if argument.dims):
            return None  # a rank without tokens
        try:
            problem = op.problem(arguments)
        except (TuneError, ValueError, IndexError, TypeError, ZeroDivisionError) as error:
            cause = str(error) if isinstance(error, TuneError) else "its arguments are unknown"
            if len(self.left_out) < logs.MAX_NOTES:
                self.left_out[f"{name}: {cause.removeprefix(f'{PLACE}: ')}"] = None
            return None
        self.assumed_silu |= op == MoeOp(is_aiters=False)
        return self.problems.setdefault(problem, len(self.problems))


def _thread(event: Mapping[str, Any]) -> str:
    return f"{event.get('pid')} {event.get('tid')}"
