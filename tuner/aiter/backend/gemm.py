"""Defines the two GEMM families that call AITER's public ops, as a server does.

`RivalGemm` lets AITER choose the kernel, which gives the baseline time. `OwnGemm` forces one of the
kernels that AITER ships, by patching the op's table lookup to return a row that names the kernel.
"""

import contextlib
import functools
import importlib
import random
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tuner import dtypes
from tuner.aiter.backend import worker
from tuner.aiter.backend.base import (
    OwnKernels,
    Patches,
    Rival,
    ThroughAiter,
    cached_on,
    format_of,
    inventory,
)
from tuner.aiter.deploy.sources import hipblaslt_version
from tuner.aiter.install import installed
from tuner.aiter.own_kernels import gemm_kernel, parse_gemm
from tuner.devices import Device
from tuner.executors.isolated import DISCOVERY_DEADLINE_S
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.ops import schemes
from tuner.ops.gemm import Gemm
from tuner.values import round_up

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

FP4_ROW_PADDING = 32
"""An early AITER takes the fp4 GEMM's output as an argument, with M padded to this multiple."""
KEPT_SOLUTIONS = 4
"""`discover` briefly measures hipBLASLt's solutions (kernels), and keeps this many of the best."""
DISCOVERY_S = DISCOVERY_DEADLINE_S / 2
"""`discover` stops after this time, well before the deadline at which its process is killed."""


class _Gemm(ThroughAiter[Gemm]):
    """The base of both families, which passes our tensors to AITER's op."""

    problem_type = Gemm

    def call(self, problem: Gemm, gfx: str) -> Launch:
        """Returns a function that runs the problem through AITER's op for its types and layout.

        Each of AITER's ops takes different arguments, so the function has a branch for each.
        """
        p, install = problem, installed()
        op_names = format_of(problem).op
        module = importlib.import_module(op_names.module)
        op, dtype = getattr(module, op_names.function), dtypes.to_torch(p.out_dtype, gfx)

        def launch(
            empty: Any, x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, _row_counts: Any
        ) -> Any:
            if p.batched:
                scales = () if x_scale is None else (x_scale, w_scale.mT)
                return op(x, w, *scales, dtype=dtype)
            if p.scale in ("none", "tensor"):
                w.is_shuffled = p.preshuffle  # this op reads the layout from an attribute
                return op(x, w, bias, dtype, x_scale, w_scale)
            if p.preshuffle and p.dtype == "int8":  # these assembly kernels always add an fp32 bias
                # The bias is converted once and then cached, so that the conversion is not timed.
                fp32_bias = cached_on(w_scale, lambda: _fp32_bias(bias, w_scale, p.N))
                return module.gemm_a8w8_ASM(x, w, x_scale, w_scale, fp32_bias, dtype=dtype)
            if (
                p.scheme == schemes.MXFP4
                and install
                and not install.capabilities.fp4_allocates_result
            ):
                out = empty((round_up(p.M, FP4_ROW_PADDING), p.N), dtype=dtype)
                op(x, w, x_scale, w_scale, out)
                return out[: p.M]
            if p.preshuffle and p.scheme == schemes.FP8_BLOCK:
                # AITER reads the scales transposed, as ours are, but wants a shape of M rows.
                x_scale = x_scale.view(p.M, -1)
            if p.bias:
                return op(x, w, x_scale, w_scale, dtype=dtype, bias=bias)
            return op(x, w, x_scale, w_scale, dtype=dtype)

        return launch


class RivalGemm(_Gemm, Rival[Gemm]):
    """Runs AITER's GEMM op with the kernel that AITER chooses by itself."""

    title = "AITER GEMM"


class OwnGemm(_Gemm, OwnKernels[Gemm]):
    """Runs AITER's GEMM op with the AITER kernel that a candidate names."""

    title = "AITER's GEMM kernels"

    def serves(self, problem: Gemm, device: Device) -> bool:
        """Returns true only if the op chooses its kernel in Python, where we can patch the lookup.

        The ops that choose in C++ have only CK kernels, which our CK backend builds and times.
        """
        return super().serves(problem, device) and bool(format_of(problem).op.lookups)

    def owns(self, problem: Gemm, kernel: str) -> bool:
        """Returns whether `kernel` names one of AITER's GEMM kernels, as in `asm:NAME`."""
        return parse_gemm(kernel) is not None

    def override_lookup(
        self, module: Any, problem: Gemm, device: Device, row: dict[str, Any]
    ) -> Patches:
        """Returns the monkey patches to AITER's `module` that make the op run `row`'s kernel."""
        op = format_of(problem).op

        def return_our_row(*_: Any, **__: Any) -> dict[str, Any]:
            return row

        # The lookup function's name differs between AITER's releases.
        lookups = [name for name in op.lookups if hasattr(module, name)]
        if not lookups:
            raise LookupError(f"{op.module} has no {op.lookups[0]}, so tune cannot choose a kernel")
        patches: Patches = [(module, name, return_our_row) for name in lookups]
        if row.get("libtype") != "cktile":
            return patches
        # The CK Tile module that a server loads has only the kernels in AITER's table. So call the
        # module of AITER's own tuner instead, which has every kernel and selects one by id.
        tuning_op = getattr(module, f"{op.function}_cktile_tune")

        def run_by_id(*arguments: Any, **_: Any) -> Any:
            tensors = arguments[:5]  # x, w, their two scales, and the output
            return tuning_op(*tensors, int(row["kernelId"]), int(row["splitK"]))

        return [*patches, (module, f"{op.function}_cktile", run_by_id)]

    def discover(self, problem: Gemm, gpu: "Gpu", inputs: Sequence[Any]) -> list[Candidate]:
        """Times hipBLASLt's solutions for the shape, and returns the fastest as candidates."""
        # A row selects a solution by its index in the column `solidx`, which most tables lack.
        if "solidx" not in format_of(problem).columns:
            return []
        # AITER must first be imported in the overlay, so that its install stays unchanged.
        worker.enter_overlay(inventory(gpu.device).install, gpu.device)
        aiter = importlib.import_module("aiter")
        x, w, x_scale, w_scale, bias, _row_counts = inputs
        out_dtype = dtypes.to_torch(problem.out_dtype, gpu.device.gfx)
        out_scale = None
        options = (bias, out_dtype, x_scale, w_scale, out_scale, problem.preshuffle)
        stop_at = time.monotonic() + DISCOVERY_S
        _start_hipblaslt(aiter)
        # AITER pads M for its lookup, so the row for M = 64 may also run M = 33 to 63. A solution
        # is therefore kept only if it supports M = 33, 63 and 64.
        smallest_m = 1 if problem.M <= 16 else problem.M // 2 + 1
        sizes = {problem.M, max(1, problem.M - 1), smallest_m}
        solutions_by_size = [set(aiter.hipb_findallsols(x[:m], w.T, *options)) for m in sizes]
        supported = set.intersection(*solutions_by_size)
        # Shuffle the solutions, so that the ones timed before the deadline are a fair sample.
        shuffled = random.Random(0).sample(sorted(supported), len(supported))
        times_us = {}
        for index in shuffled:
            if time.monotonic() >= stop_at:
                break
            multiply = functools.partial(aiter.hipb_mm, x, w.T, index, *options)
            with contextlib.suppress(RuntimeError):
                multiply()  # the first call loads the kernel, so it is not timed
                timer, _ = gpu.timer(multiply)
                times_us[index] = min(timer(), timer())
        fastest = sorted(times_us, key=lambda index: times_us[index])[:KEPT_SOLUTIONS]
        version = hipblaslt_version()
        return [gemm_kernel("hipblaslt", f"{index}@{version}").candidate() for index in fastest]


def _fp32_bias(bias: Any, w_scale: Any, n: int) -> Any:
    """Returns `bias`, or zeros if it is None, as a [1, n] tensor of `w_scale`'s type and device."""
    zeros = w_scale.new_zeros(1, n)
    return zeros if bias is None else zeros.add_(bias)


@functools.cache
def _start_hipblaslt(aiter: Any) -> None:
    """Initialises AITER's hipBLASLt extension, once for each process."""
    aiter.hipb_create_extension()


FAMILIES = [RivalGemm(), OwnGemm()]
