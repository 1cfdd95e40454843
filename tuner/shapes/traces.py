"""The shapes, calls and GPU times in a trace of torch's profiler.

A kernel's event names the runtime call that launched it, and that call lies within an op on the
same thread. The three come far apart in the file, so they meet in a temporary database on disk,
and memory grows with the distinct shapes alone.
"""

import contextlib
import itertools
import math
import re
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops import scaling
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.shapes import logs
from tuner.shapes.shape import MAX_SHAPES, Note, Shape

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


PLACE = "a call"

_TYPES = {
    "c10::BFloat16": "bf16",
    "c10::Half": "fp16",
    "float": "fp32",
    "c10::Float8_e4m3fn": "fp8",
    "c10::Float8_e4m3fnuz": "fp8",
    "signed char": "int8",
    **dict.fromkeys(("c10::Float4_e2m1fn_x2", "unsigned char"), "fp4"),
}
# An argument that names a type is recorded as the number of torch's ScalarType.
_SCALAR_TYPES = {"5": "fp16", "6": "fp32", "15": "bf16"}
_INDICES = ("int", "long int", "bool")
_AITER_ACTIVATIONS = {"0": "silu", "1": "gelu", "2": "swiglu", "3": "situv2", "4": "gelu_tanh"}


@dataclass(frozen=True)
class Trace:
    shapes: list[Shape]
    cu_nums: frozenset[int]
    """Of the GPUs that it was recorded on."""


def is_trace(head: bytes) -> bool:
    return bool(re.match(rb'(?s)\W*\{.*?"(traceEvents|deviceProperties|schemaVersion)"', head))


def cu_nums(head: bytes) -> frozenset[int]:
    return frozenset(map(int, re.findall(rb'"numSms": *(\d{1,9})', head)))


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
        note(f"{path} does not record its MoE layers' activation; took it for silu.")
    if total_us := sum(us for *_, us in times):
        share = sum(shape_us.values()) / total_us
        note(f"{path}: these shapes take {share:.0%} of the GPU's time.")
    if graph_us := sum(us for is_graph, _, us in times if is_graph):
        note(f"{path}: {graph_us / total_us:.0%} ran in graphs, without shapes; {HOW_TO_RECORD}.")
    return Trace(shapes, cu_nums(logs.head(path)))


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
        self.assumed_silu |= isinstance(op, MoeOp) and not op.is_aiters
        return self.problems.setdefault(problem, len(self.problems))


def _thread(event: Mapping[str, Any]) -> str:
    return f"{event.get('pid')} {event.get('tid')}"


class Argument(NamedTuple):
    dims: Sequence[Any] = ()
    type: str = ""
    strides: Sequence[Any] = ()
    value: str = ""
    """Of a number or a flag."""

    @property
    def dtype(self) -> str:
        return _TYPES.get(self.type, self.type)


class Arguments(dict[int | None, Argument]):
    """By position. One that the op lacks, or that was left out, is empty."""

    def __missing__(self, _: int | None) -> Argument:
        return Argument()


@dataclass(frozen=True, kw_only=True)
class GemmOp:
    """The positions of an op's arguments."""

    x: int = 0
    w: int = 1
    w_scale: int | None = None
    bias: int | None = None
    out: int | None = None
    """The result, or its type."""
    k_by_n: bool = False
    """The weights are passed transposed, as in `x @ w.T`."""
    preshuffle: bool = False
    preshuffle_flag: int | None = None

    def problem(self, arguments: Arguments) -> Problem:
        x, w, out = arguments[self.x], arguments[self.w], arguments[self.out]
        *batch, n, k = w.dims
        if self.k_by_n:
            n, k = k, n
            if w.strides and w.strides[-2] != 1 and k > 1:
                raise TuneError("its weights are not laid out as a linear layer's")
        if x.dtype != w.dtype:
            raise TuneError(f"no kernel multiplies {x.dtype} by {w.dtype}")
        if w.dtype == "fp32":
            raise TuneError("no kernel multiplies fp32")
        count = math.prod(batch)
        cells = {
            "B": count,
            "M": math.prod(x.dims[:-1]) // count,
            "N": n,
            "K": k * dtypes.values_per_element(w.dtype),
            "dtype": w.dtype,
            "out_dtype": out.dtype if out.dims else _SCALAR_TYPES.get(out.value, ""),
            "scale": _scale(w.dtype, arguments[self.w_scale], count, n, k),
            "preshuffle": self.preshuffle or arguments[self.preshuffle_flag].value == "True",
            "bias": bool(arguments[self.bias].dims),
        }
        return Gemm.from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)


@dataclass(frozen=True)
class MoeOp:
    """One that starts with the hidden states, both weights, the routing weights and the ids."""

    is_aiters: bool
    preshuffle_flag: int | None = None

    def problem(self, arguments: Arguments) -> Problem:
        x, w1, w2, _, ids = (arguments[place] for place in range(5))
        (experts, rows, columns), (_, model_dim, packed_inter_dim) = w1.dims, w2.dims
        packing = model_dim // columns
        rest = [*arguments.values()][5:]
        tensors = [a for a in rest if list(a.dims[:1]) == [experts] and a.type not in _INDICES]
        biases = [a for a in tensors if list(a.dims) == [experts, model_dim]]
        is_biased = self.is_aiters and len(tensors) > 2 and bool(biases)
        w_scale = next(iter(tensors), Argument())
        is_int4 = packing > 1 and w_scale.dtype in ("bf16", "fp16", "fp32")
        weight_dtype = "int4" if is_int4 else w1.dtype
        scale = _scale(weight_dtype, w_scale, experts, rows, model_dim)
        activation = arguments[6].value if self.is_aiters else "0"
        activation = _AITER_ACTIVATIONS.get(activation, activation)
        keeps_16_bits = is_int4 or (weight_dtype == "fp4" and activation != "silu")
        dtype = "fp8" if is_int4 and scale == "rowwise" else x.dtype if keeps_16_bits else w1.dtype
        # Expert parallelism shows in a map or mask of all experts. With AITER's, each token also
        # has the id of a dummy.
        maps = [a.dims[0] for a in rest if len(a.dims) == 1 and a.type in _INDICES]
        ep = max(1, round(max(maps, default=0) / experts))
        has_dummy = self.is_aiters and bool(arguments[5].dims)
        is_shuffled = self.is_aiters or arguments[self.preshuffle_flag].value == "True"
        cells = {
            "tokens": ids.dims[0],
            "model_dim": model_dim,
            "inter_dim": packed_inter_dim * packing,
            "experts": experts * ep,
            "topk": ids.dims[1] - has_dummy,
            "dtype": dtype,
            "weight_dtype": weight_dtype,
            "out_dtype": "fp16" if x.dtype == "fp16" else "bf16",
            "scale": scale,
            "preshuffle": "1" if is_shuffled else "0" if self.preshuffle_flag else "",
            "activation": activation,
            "gated": rows != packed_inter_dim * packing,
            "weight_first": self.is_aiters and arguments[8].value == "True",
            "bias": is_biased,
            "ep": ep,
        }
        return Moe.from_cells({name: str(cell) for name, cell in cells.items()}, PLACE)


def _scale(dtype: str, w_scale: Argument, matrices: int, n: int, k: int) -> str:
    """The number of scales tells how they apply."""
    if dtype not in dtypes.BYTES or not dtypes.is_quantised(dtype) or dtype == "fp4":
        return ""
    count = math.prod(w_scale.dims) / matrices
    if count == n * k / scaling.MX_BLOCK:
        return "block32"
    # An expert's gate and up projections may have a scale each.
    return "rowwise" if count == n else "tensor" if count <= 1 + (matrices > 1) else "block"


_SCALED = GemmOp(w_scale=3, bias=4, out=5)
_BLOCK_SCALED = GemmOp(w_scale=3, out=4)
_PRESHUFFLED = GemmOp(w_scale=3, bias=4, out=5, preshuffle=True)
_BLOCK_PRESHUFFLED = GemmOp(w_scale=3, out=4, preshuffle=True)

OPS: dict[str, GemmOp | MoeOp] = {
    "aten::linear": GemmOp(bias=2),
    "aten::mm": GemmOp(k_by_n=True),
    "aten::bmm": GemmOp(k_by_n=True),
    "aten::addmm": GemmOp(bias=0, x=1, w=2, k_by_n=True),
    "aten::_scaled_mm": GemmOp(w_scale=3, bias=4, out=6, k_by_n=True),
    "tuner::gemm": GemmOp(w_scale=3, bias=4, out=6, preshuffle_flag=7),
    "tuner::moe": MoeOp(is_aiters=False, preshuffle_flag=9),
    "aiter::gemm_a16w16": GemmOp(bias=2, out=3, w_scale=5),
    "aiter::gemm_a8w8": _SCALED,
    "aiter::gemm_a8w8_ck": GemmOp(w_scale=3, out=4, bias=5),
    "aiter::gemm_a8w8_bpreshuffle": _PRESHUFFLED,
    "aiter::gemm_a8w8_blockscale": GemmOp(w_scale=3, out=4, preshuffle_flag=5),
    "aiter::gemm_a8w8_blockscale_bpreshuffle": _BLOCK_PRESHUFFLED,
    "aiter::gemm_a4w4": _PRESHUFFLED,
    "aiter::batched_gemm_a8w8": GemmOp(w_scale=3, out=4, bias=5),
    "aiter::batched_gemm_bf16": GemmOp(out=2, bias=3),
    "aiter::fused_moe_": MoeOp(is_aiters=True),
    "vllm::rocm_unquantized_gemm": GemmOp(bias=2),
    "vllm::rocm_aiter_w8a8_gemm": _SCALED,
    "vllm::rocm_aiter_gemm_a8w8_blockscale": _BLOCK_SCALED,
    "vllm::rocm_aiter_triton_gemm_a8w8_blockscale": _BLOCK_SCALED,
    "vllm::rocm_aiter_fused_moe": MoeOp(is_aiters=True),
    "vllm::fused_experts": MoeOp(is_aiters=False),
    "_C::cutlass_scaled_mm": GemmOp(out=0, x=1, w=2, w_scale=4, bias=5, k_by_n=True),
    "sgl_kernel::fp8_scaled_mm": GemmOp(w_scale=3, out=4, bias=5, k_by_n=True),
    "sglang::inplace_fused_experts": MoeOp(is_aiters=False),
    "sglang::outplace_fused_experts": MoeOp(is_aiters=False),
}
