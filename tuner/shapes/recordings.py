"""Reads the file that `tune record` writes, in which each line of JSON describes one call.

`tuner.record.plugin` writes the lines, and docs/reference/sources.md describes them.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuner.aiter import logs as aiter_logs
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.shapes import blas, logs
from tuner.shapes.gpus import SourceGpu
from tuner.shapes.shape import Note
from tuner.shapes.signatures import OPS, Argument, Arguments, GemmOp, MoeOp, problem_of

HEADER = '{"tune_recording":1}\n'
MAX_CALLS = 1_000_000
MAX_LINE_BYTES = 64 * 2**10
TRITON_MOE = "triton::fused_moe_kernel"

_TRITON_WEIGHT_SCALE = re.compile("(b|w)_?(s|scales?)(_ptr)?", re.IGNORECASE)

Line = Mapping[str, Any]


@dataclass(frozen=True)
class RecordedCall:
    """A call that the server made, at one size."""

    problem: Problem
    route: str
    """The op or kernel that the server called, such as `aiter::gemm_a8w8_blockscale`."""
    table: str
    """The table whose rows can answer the call: `aiter`, `tunableop`, `triton-moe` or none."""
    row: str
    """The kernel of the row that answered, or empty if no row did."""


@dataclass(frozen=True)
class Recording:
    """Holds the distinct calls that `tune record` saw in one run of a server."""

    calls: list[RecordedCall]
    layers: dict[Problem, int]
    """How many layers of one GPU have each series. A series is given as its problem of size 1."""
    unread: tuple[str, ...]
    """The routes of the calls that gave no shape."""
    gpus: frozenset[SourceGpu]

    def calls_to_tune(self) -> list[RecordedCall]:
        """Returns the calls, and the powers of two between the sizes of each layer's route.

        A server starts with only one or two large sizes, and later serves all those between.
        """
        calls = list(self.calls)
        by_route = grouped(
            self.calls, lambda call: (call.problem.resized(1), call.route, call.table)
        )
        for (series, route, table), same in by_route.items():
            sizes = {call.problem.size for call in same}
            between = (2**power for power in range(31) if min(sizes) < 2**power < max(sizes))
            unseen = (size for size in between if size not in sizes)
            calls += [RecordedCall(series.resized(size), route, table, "") for size in unseen]
        return calls


def is_recording(head: bytes) -> bool:
    return bool(re.match(rb'\W*\{\s*"tune_recording"', head))


def gpus_of(path: Path) -> frozenset[SourceGpu]:
    """Returns the GPU that a recording names before its first call."""
    first = next((line for line in _lines(path, lambda _: None) if "pid" in line), {})
    return frozenset(_gpus_in(first))


def read_recording(path: Path, note: Note) -> Recording:
    """Reads a recording, gzipped or not.

    Raises:
        TuneError: If the file is damaged, or is over the limit of shapes.
    """
    readers = {device: _CallReader() for device in ("cuda", "meta", "cpu")}
    gpus: set[SourceGpu] = set()
    for line in _lines(path, note):
        try:
            gpus.update(_gpus_in(line))
            readers[line.get("device", "cuda")].read(line)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise TuneError(
                f"{path} has a line that `tune record` did not write ({error!r}); record it again"
            ) from None
        if sum(len(reader.calls) for reader in readers.values()) > MAX_CALLS:
            raise TuneError(f"{path} has over {MAX_CALLS:,} shapes; record a shorter run")
    # While it loads, a server also multiplies on the CPU and on tensors without values.
    reader = next((each for each in readers.values() if each.calls or each.unread), _CallReader())
    for route, cause in list(reader.unread)[: logs.MAX_NOTES]:
        note(f"Left out calls of {route} in {path}: {cause}.")
    unread = tuple(dict.fromkeys(route for route, _ in reader.unread))
    return Recording(list(reader.calls), reader.layers(), unread, frozenset(gpus))


def _lines(path: Path, note: Note) -> Iterator[Line]:
    damaged = 0
    with logs.opened(path) as stream:
        while text := stream.readline(MAX_LINE_BYTES):
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                line = None
            if isinstance(line, dict):
                yield line
            elif text.strip():
                damaged += 1
    if damaged:
        note(f"Left out the lines of {path} that are cut or damaged: {damaged:,}.")


def _gpus_in(line: Line) -> Iterator[SourceGpu]:
    gpu = line.get("gpu")
    if isinstance(gpu, dict) and isinstance(gpu.get("cu_num"), int):
        yield SourceGpu(str(gpu.get("name", "")), str(gpu.get("gfx", "")), gpu["cu_num"])


class _CallReader:
    """Turns the lines of a recording into calls. All ranks' calls of one shape become one."""

    def __init__(self) -> None:
        self.calls: dict[RecordedCall, None] = {}
        self.unread: dict[tuple[str, str], None] = {}
        self._weights: dict[tuple[Problem, int], set[int]] = defaultdict(set)
        self._tunable_op_rows: dict[blas.TunableOpCall, str] = {}
        self._first_moe_launch: dict[int, Line] = {}

    def layers(self) -> dict[Problem, int]:
        """Returns the most distinct weights that any one process used in each series."""
        counts: dict[Problem, int] = {}
        for (series, _), weights in self._weights.items():
            counts[series] = max(counts.get(series, 0), len(weights))
        return counts

    def read(self, line: Line) -> None:
        if "tunableop" in line:
            operator, sizes, solution = line["tunableop"]
            if call := blas.tunable_op_call(f"{operator},{sizes}"):
                self._tunable_op_rows[call] = solution
        elif "error" in line:
            self.unread[line["route"], f"the recorder failed with {line['error']}"] = None
        elif "route" in line:
            try:
                call_made = self._call(line)
            except TuneError as error:
                self.unread[line["route"], f"{error}{_operand_sizes(line)}"] = None
                return
            if call_made:
                self.calls[call_made] = None
                self._weights[call_made.problem.resized(1), line["pid"]].add(line["weight"])

    def _call(self, line: Line) -> RecordedCall | None:
        route, named = line["route"], {n: _argument(a) for n, a in line["arguments"]}
        row = "" if not line.get("row") else "a row" if line["row"] is True else str(line["row"])
        table = ""
        if route.startswith("aiter."):
            route, problem = _aiter_call(line, named)
            table = "aiter"
        elif route == TRITON_MOE:
            problem, table = self._triton_moe(line), "triton-moe"
        elif route.startswith("triton::"):
            problem = _triton_gemm(named)
        elif route in OPS:
            op, arguments = OPS[route], Arguments(enumerate(named.values()))
            problem = problem_of(op, arguments)
            if problem and route.startswith("aten::") and isinstance(op, GemmOp):
                table, row = self._tunable_op_answer(problem, arguments[op.x], arguments[op.out])
        else:
            raise TuneError("no kernel of ours computes this op")
        return RecordedCall(problem, route, table, row) if problem else None

    def _tunable_op_answer(self, problem: Problem, x: Argument, out: Argument) -> tuple[str, str]:
        """Returns the table and the row of one of torch's products.

        TunableOp tells calls apart by their strides, and our rows are for operands without gaps.
        """
        if _has_gaps(out):
            return "", ""
        row = self._tunable_op_rows.get(blas.TunableOpCall(problem, x.strides[-2]), "")
        return "tunableop" if row or not _has_gaps(x) else "", row

    def _triton_moe(self, line: Line) -> Problem | None:
        """Returns a Triton MoE layer's problem at its second launch, and None at its first.

        Both servers launch the kernel twice for a layer, once for each GEMM.
        """
        second = dict(line["arguments"])
        first = self._first_moe_launch.pop(line["pid"], None)
        if first is None or not _is_one_layer(first, second):
            self._first_moe_launch[line["pid"]] = second
            return None
        experts, topk = first["b_ptr"]["dims"][0], first["top_k"]
        # The weights may be padded along K, so the launch's own N and K give their sizes.
        w1, w2 = (
            Argument((experts, launch["N"], launch["K"]), launch["b_ptr"]["type"])
            for launch in (first, second)
        )
        ids = Argument((first["num_valid_tokens"] // topk, topk))
        x = Argument(first["a_ptr"]["dims"], first["c_ptr"]["type"])
        given = (x, w1, w2, ids, ids, _argument(first.get("b_scale_ptr")))
        problem = problem_of(MoeOp(is_aiters=False), Arguments(enumerate(given)))
        has_bias = "bias_ptr" in first or "b_bias_ptr" in first
        return (
            replace(problem, preshuffle=False, bias=has_bias) if isinstance(problem, Moe) else None
        )


def _has_gaps(matrix: Argument) -> bool:
    """Returns whether a matrix's rows do not follow each other, as in a slice or a transpose."""
    if len(matrix.dims) < 2:
        return False
    (rows, width), stride = matrix.dims[-2:], matrix.strides[-2]
    return bool(stride > width or (rows > 1 and stride < width))


def _operand_sizes(line: Line) -> str:
    """Returns the sizes of a call's second matrix, which is usually its weights, in brackets."""
    arguments = (_argument(described) for _, described in line["arguments"])
    matrices = [argument.dims for argument in arguments if len(argument.dims) > 1]
    return "".join(f" ({' x '.join(map(str, dims))})" for dims in matrices[1:2])


def _is_one_layer(first: Line, second: Line) -> bool:
    return bool(
        first["num_valid_tokens"] == second["num_valid_tokens"]
        and first["K"] == second["N"]
        and first["N"] in (second["K"], 2 * second["K"])
    )


def _argument(described: Any) -> Argument:
    if isinstance(described, list):  # `_scaled_mm_v2` takes its scales as lists
        return _argument(described[0] if described else None)
    if isinstance(described, dict):
        return Argument(described["dims"], described["type"], described["strides"])
    return Argument(value="" if described is None else str(described))


def _aiter_call(line: Line, named: Mapping[str, Argument]) -> tuple[str, Problem | None]:
    """Returns the op's name, and the problem that AITER looked up."""
    module, _, function = line["route"].rpartition(".")
    if 0 in next(iter(named.values())).dims:
        return function, None
    if "logged" in line:
        return "aiter::fused_moe", _aiter_moe(line, named)
    out_dtype = named["dtype"].value if "dtype" in named else ""
    gemm = aiter_logs.gemm_of_key(module, function, line["key"], out_dtype)
    weights = list(named.values())[1]
    return f"aiter::{function}", blas.with_row_stride(gemm, weights.strides[-2])


def _aiter_moe(line: Line, named: Mapping[str, Argument]) -> Moe:
    """Returns the whole layer. AITER's key has only a token bucket and one GPU's experts."""
    keyed = aiter_logs.moe_of_line(line["logged"])
    tokens, topk = named["topk_ids"].dims
    mask, ep = named.get("expert_mask"), keyed.ep
    if mask:
        ep = max(ep, round(math.prod(mask.dims) / keyed.local_experts))
    # Some AITER releases assume that each token's last id is a masked expert, and so put
    # `topk - 1` in the key.
    drops_a_slot = ep > 1 and keyed.topk == topk - 1
    return replace(
        keyed,
        tokens=tokens,
        experts=keyed.local_experts * ep,
        ep=ep,
        topk=topk if drops_a_slot else keyed.topk,
        no_masked_slot=drops_a_slot,
        bias="bias2" in named,
        model_pad=line["key"].get("hidden_pad", 0),
        inter_pad=line["key"].get("intermediate_pad", 0),
    )


def _triton_gemm(named: Mapping[str, Argument]) -> Problem | None:
    """Returns the problem of a kernel that takes `x`, then `w`, and has arguments N and K."""
    x, w, *_ = [argument for argument in named.values() if argument.dims] + [Argument()]
    n, k = (int(named[size].value) if size in named else 0 for size in "NK")
    if len(w.dims) != 2 or x.dims[-1] != k or sorted(w.dims) != sorted((n, k)):
        raise TuneError("its weights are packed or batched")
    scales = (argument for name, argument in named.items() if _TRITON_WEIGHT_SCALE.fullmatch(name))
    bias = named.get("bias_ptr", Argument())
    given = (x, Argument((n, k), w.type), next(scales, Argument()), bias)
    return problem_of(GemmOp(w_scale=2, bias=3), Arguments(enumerate(given)))
