"""Reads the file that `tune record` writes, and turns each recorded call of a server into a shape.

Inside the server, `tuner.record.plugin` writes a line of JSON for each call, with these keys:

- `route`: the name of the op, such as `aten::mm`.
- `arguments`: each argument's name, with its value or with a tensor's sizes, type and strides.
- `pid` and `weight`: the process and the address of the weights, which tell layers apart.
- `row`: the kernel that the library found for the call in its tuning table.

Other lines describe the GPU, or a row of TunableOp. docs/reference/sources.md has the full format.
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
from tuner.shapes.shape import Note, powers_of_two_between
from tuner.shapes.signatures import OPS, Argument, Arguments, GemmOp, MoeOp, problem_of

HEADER = '{"tune_recording":1}\n'
MAX_CALLS = 1_000_000
MAX_LINE_BYTES = 64 * 2**10
TRITON_MOE = "triton::fused_moe_kernel"

# Matches the names that Triton GEMMs give to the weights' scale, such as `Bs` or `w_scale_ptr`.
_TRITON_WEIGHT_SCALE = re.compile("(b|w)_?(s|scales?)(_ptr)?", re.IGNORECASE)

Line = Mapping[str, Any]


@dataclass(frozen=True)
class RecordedCall:
    """A call that the server made, at one size."""

    problem: Problem
    route: str
    """The op or kernel that the server called, such as `aiter::gemm_a8w8_blockscale`."""
    table: str
    """The table that the call can read: `aiter`, `tunableop`, `triton-moe`, or empty for none."""
    row: str
    """The kernel in the row that the call found in that table, or empty if it found no row."""


@dataclass(frozen=True)
class Recording:
    """Holds the distinct calls that `tune record` saw in one run of a server."""

    calls: list[RecordedCall]
    layers: dict[Problem, int]
    """How many layers on one GPU have each shape. The key is the series: the shape at size 1."""
    shapeless_ops: tuple[str, ...]
    """The ops whose calls could not be turned into a shape."""
    gpus: frozenset[SourceGpu]

    def calls_to_tune(self) -> list[RecordedCall]:
        """Returns the recorded calls, plus calls at the powers of two between their sizes.

        While a server starts, it runs only one or two large sizes, such as 8192. Under load it also
        runs the sizes below, so a layer that was seen at 512 and 8192 gets 1024, 2048 and 4096.
        """
        calls = list(self.calls)
        by_series = grouped(
            self.calls, lambda call: (call.problem.resized(1), call.route, call.table)
        )
        for (series, route, table), series_calls in by_series.items():
            sizes = {call.problem.size for call in series_calls}
            for size in powers_of_two_between(min(sizes), max(sizes)):
                if size not in sizes:
                    calls.append(RecordedCall(series.resized(size), route, table, row=""))
        return calls


def is_recording(head: bytes) -> bool:
    """Returns whether a file that starts with the bytes `head` was written by `tune record`."""
    return bool(re.match(rb'\W*\{\s*"tune_recording"', head))


def gpus_of(path: Path) -> frozenset[SourceGpu]:
    """Returns the GPU that the first line after the header names, without reading any further."""
    for line in _lines(path, note=lambda _: None):
        is_header = "pid" not in line
        if not is_header:
            return frozenset(_gpus_in(line))
    return frozenset()


def read_recording(path: Path, note: Note) -> Recording:
    """Reads a recording, gzipped or not.

    Raises:
        TuneError: If the file is damaged, or is over the limit of shapes.
    """
    # While it loads, a server also multiplies on the CPU and on meta tensors, which have no values.
    # Those calls must not be mixed with the GPU's, so each device gets a reader. The GPU's calls
    # are used if there are any, else the calls on meta tensors, and else the CPU's.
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
    used_readers = [reader for reader in readers.values() if reader.calls or reader.unread]
    reader = used_readers[0] if used_readers else _CallReader()
    for route, cause in list(reader.unread)[: logs.MAX_NOTES]:
        note(f"Left out calls of {route} in {path}: {cause}.")
    unread = tuple(dict.fromkeys(route for route, _ in reader.unread))
    return Recording(list(reader.calls), reader.layers(), unread, frozenset(gpus))


def _lines(path: Path, note: Note) -> Iterator[Line]:
    """Yields each line's JSON object, and skips damaged lines with a note."""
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
    """Yields the GPU that a line describes, if it describes one."""
    gpu = line.get("gpu")
    if isinstance(gpu, dict) and isinstance(gpu.get("cu_num"), int):
        yield SourceGpu(str(gpu.get("name", "")), str(gpu.get("gfx", "")), gpu["cu_num"])


class _CallReader:
    """Turns the lines of a recording into calls. All ranks' calls of one shape become one."""

    def __init__(self) -> None:
        self.calls: dict[RecordedCall, None] = {}
        """The distinct calls, as an ordered set."""
        self.unread: dict[tuple[str, str], None] = {}
        """The route of each call that gave no shape, with the cause, as an ordered set."""
        # The addresses of the weights that were used, by shape (at size 1) and process id.
        self._weights: dict[tuple[Problem, int], set[int]] = defaultdict(set)
        # The kernel (solution) of each TunableOp row that the server has loaded or tuned.
        self._tunable_op_rows: dict[blas.TunableOpCall, str] = {}
        # The arguments of a Triton MoE launch that waits for its second launch, by process id.
        self._first_moe_launch: dict[int, Line] = {}

    def layers(self) -> dict[Problem, int]:
        """Counts each shape's layers, as the most distinct weights that one process used for it."""
        counts: dict[Problem, int] = {}
        for (series, _pid), weights in self._weights.items():
            counts[series] = max(counts.get(series, 0), len(weights))
        return counts

    def read(self, line: Line) -> None:
        """Takes in one line: a row of TunableOp, a call that failed to record, or a call."""
        if "tunableop" in line:
            operator, sizes, solution = line["tunableop"]
            if row_key := blas.tunable_op_call(f"{operator},{sizes}"):
                self._tunable_op_rows[row_key] = solution
        elif "error" in line:
            self.unread[line["route"], f"the recorder failed with {line['error']}"] = None
        elif "route" in line:
            try:
                call = self._call(line)
            except TuneError as error:
                self.unread[line["route"], f"{error}{_weights_size_for_message(line)}"] = None
                return
            if call:
                self.calls[call] = None
                self._weights[call.problem.resized(1), line["pid"]].add(line["weight"])

    def _call(self, line: Line) -> RecordedCall | None:
        """Returns a line's call, or None for a call without tokens or a MoE's first launch."""
        route = line["route"]
        arguments = {name: _argument(described) for name, described in line["arguments"]}
        # The plugin writes the row's kernel, or True for a row that names no kernel.
        recorded_row = line.get("row") or ""
        row = "a row" if recorded_row is True else str(recorded_row)
        table = ""
        if route.startswith("aiter."):  # a Python function of AITER that looked up a row
            route, problem = _aiter_call(line, arguments)
            table = "aiter"
        elif route == TRITON_MOE:
            problem, table = self._triton_moe(line), "triton-moe"
        elif route.startswith("triton::"):
            problem = _triton_gemm(arguments)
        elif route in OPS:  # an op that is registered with torch, such as `aten::mm`
            op = OPS[route]  # says at which position the op takes `x`, `out` and so on
            positional = Arguments(enumerate(arguments.values()))
            problem = problem_of(op, positional)
            if problem and route.startswith("aten::") and isinstance(op, GemmOp):
                x, out = positional[op.x], positional[op.out]
                table, row = self._tunable_op_table_and_row(problem, x, out)
        else:
            raise TuneError("no kernel of ours computes this op")
        return RecordedCall(problem, route, table, row) if problem else None

    def _tunable_op_table_and_row(
        self, problem: Problem, x: Argument, out: Argument
    ) -> tuple[str, str]:
        """Returns the table that one of torch's GEMMs can read, and the kernel in the call's row.

        A row of TunableOp applies only to calls with the same strides, and tune writes rows only
        for a contiguous `x` and `out`. No row of ours could serve a strided call, so its table is
        "". The exception is a strided `x` for which TunableOp already has a row.
        """
        if _is_strided(out):
            return "", ""
        row = self._tunable_op_rows.get(blas.TunableOpCall(problem, x.strides[-2]), "")
        if _is_strided(x) and not row:
            return "", ""
        return "tunableop", row

    def _triton_moe(self, line: Line) -> Problem | None:
        """Returns a Triton MoE layer's problem at its second launch, and None at its first.

        Both servers launch the kernel twice for a layer, once for each GEMM.
        """
        # Try this launch as the second. If it completes no layer, keep it as the next first launch.
        second = dict(line["arguments"])
        first = self._first_moe_launch.pop(line["pid"], None)
        if first is None or not _is_one_layer(first, second):
            self._first_moe_launch[line["pid"]] = second
            return None
        # The kernel's `a_ptr`, `b_ptr` and `c_ptr` are its input, its weights and its output.
        experts, topk = first["b_ptr"]["dims"][0], first["top_k"]
        # The weights may be padded along K, so the launch's own N and K give their sizes.
        w1 = Argument((experts, first["N"], first["K"]), first["b_ptr"]["type"])
        w2 = Argument((experts, second["N"], second["K"]), second["b_ptr"]["type"])
        tokens = first["num_valid_tokens"] // topk  # that argument counts (token, expert) pairs
        topk_ids = topk_weights = Argument((tokens, topk))
        # The input may already be quantised, so the hidden states' type is taken from the output.
        x = Argument(first["a_ptr"]["dims"], first["c_ptr"]["type"])
        w1_scale = _argument(first.get("b_scale_ptr"))
        # Describe the two launches as one call of a fused MoE op, which `problem_of` can read.
        positional = Arguments(enumerate((x, w1, w2, topk_weights, topk_ids, w1_scale)))
        problem = problem_of(MoeOp(is_aiters=False), positional)
        if not isinstance(problem, Moe):
            return None
        has_bias = "bias_ptr" in first or "b_bias_ptr" in first
        return replace(problem, preshuffle=False, bias=has_bias)


def _is_strided(matrix: Argument) -> bool:
    """Returns whether a matrix's rows do not follow each other, as in a slice or a transpose."""
    if len(matrix.dims) < 2:
        return False
    rows, width = matrix.dims[-2:]
    stride = matrix.strides[-2]
    return bool(stride > width or (rows > 1 and stride < width))


def _weights_size_for_message(line: Line) -> str:
    """Returns a text such as ` (4096 x 512)` for a call's second matrix, usually its weights."""
    arguments = (_argument(described) for _, described in line["arguments"])
    matrices = [argument.dims for argument in arguments if len(argument.dims) > 1]
    if len(matrices) < 2:
        return ""
    sizes = " x ".join(map(str, matrices[1]))
    return f" ({sizes})"


def _is_one_layer(first: Line, second: Line) -> bool:
    """Returns whether two MoE launches have the sizes of a layer's up and down projections.

    The first launch's N is twice the second's K if the layer also has a gate projection.
    """
    return bool(
        first["num_valid_tokens"] == second["num_valid_tokens"]
        and first["K"] == second["N"]
        and first["N"] in (second["K"], 2 * second["K"])
    )


def _argument(described: Any) -> Argument:
    """Converts an argument from the form in which the plugin wrote it."""
    if isinstance(described, list):  # `_scaled_mm_v2` takes its scales as lists
        return _argument(described[0] if described else None)
    if isinstance(described, dict):
        return Argument(described["dims"], described["type"], described["strides"])
    return Argument(value="" if described is None else str(described))


def _aiter_call(line: Line, arguments: Mapping[str, Argument]) -> tuple[str, Problem | None]:
    """Returns the op's name, and the problem that AITER looked up in its table.

    The line's `route` is the Python function that made the lookup, and its `key` has the lookup's
    arguments. `arguments` are those of the function, and start with the input and the weights.
    """
    module, _, function = line["route"].rpartition(".")
    x = next(iter(arguments.values()))
    if 0 in x.dims:  # this rank has no tokens
        return function, None
    is_moe = "logged" in line  # only a MoE lookup is recorded with the line that AITER logged
    if is_moe:
        return "aiter::fused_moe", _aiter_moe(line, arguments)
    out_dtype = arguments["dtype"].value if "dtype" in arguments else ""
    gemm = aiter_logs.gemm_of_key(module, function, line["key"], out_dtype)
    weights = list(arguments.values())[1]
    row_stride = weights.strides[-2]  # the key does not show whether the weights' rows are padded
    return f"aiter::{function}", blas.with_row_stride(gemm, row_stride)


def _aiter_moe(line: Line, arguments: Mapping[str, Argument]) -> Moe:
    """Returns a MoE layer's problem, from the key of AITER's lookup and the call's arguments.

    The key alone is not enough: its tokens are rounded, and it counts only this GPU's experts.
    """
    from_key = aiter_logs.moe_of_line(line["logged"])
    tokens, topk = arguments["topk_ids"].dims
    mask, ep = arguments.get("expert_mask"), from_key.ep
    if mask:
        # The mask has an entry for every expert of the model. So 256 entries, with 32 experts on
        # this GPU, mean that the experts are spread over `ep` = 8 GPUs.
        ep = max(ep, round(math.prod(mask.dims) / from_key.local_experts))
    # With expert parallelism, some AITER releases assume that each token's last id is a dummy
    # expert (the masked slot), and put `topk - 1` in the key. We then keep the call's own `topk`,
    # and set `no_masked_slot` so that our row is stored under `topk - 1`.
    key_lacks_a_slot = ep > 1 and from_key.topk == topk - 1
    return replace(
        from_key,
        tokens=tokens,
        experts=from_key.local_experts * ep,
        ep=ep,
        topk=topk if key_lacks_a_slot else from_key.topk,
        no_masked_slot=key_lacks_a_slot,
        bias="bias2" in arguments,
        model_pad=line["key"].get("hidden_pad", 0),
        inter_pad=line["key"].get("intermediate_pad", 0),
    )


def _triton_gemm(arguments: Mapping[str, Argument]) -> Problem | None:
    """Reads any other Triton kernel as a GEMM, and raises `TuneError` if it does not look like one.

    A GEMM's first two tensors are the input and the weights, and it has arguments named N and K.
    """
    tensors = [argument for argument in arguments.values() if argument.dims]
    tensors.append(Argument())  # this empty argument is `w` if the kernel takes a single tensor
    x, w = tensors[:2]
    n = int(arguments["N"].value) if "N" in arguments else 0
    k = int(arguments["K"].value) if "K" in arguments else 0
    # The weights may be passed as N x K or as K x N.
    if len(w.dims) != 2 or x.dims[-1] != k or sorted(w.dims) != sorted((n, k)):
        raise TuneError("its weights are packed or batched")
    scale_names = [name for name in arguments if _TRITON_WEIGHT_SCALE.fullmatch(name)]
    w_scale = arguments[scale_names[0]] if scale_names else Argument()
    bias = arguments.get("bias_ptr", Argument())
    positional = Arguments(enumerate((x, Argument((n, k), w.type), w_scale, bias)))
    return problem_of(GemmOp(x=0, w=1, w_scale=2, bias=3), positional)
