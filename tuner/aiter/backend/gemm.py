"""Calls AITER's GEMM ops as a server does, with AITER's own choice or with one of its kernels."""

import contextlib
import functools
import importlib
import itertools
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
    format_of,
    inventory,
    remembered,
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

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

FP4_ROW_PADDING = 32
"""An early release takes the fp4 result as an argument, with its rows padded to this multiple."""
SOLUTIONS = 4
"""hipBLASLt's solutions are timed briefly, and this many of the fastest join the race."""
DISCOVERY_S = DISCOVERY_DEADLINE_S / 2
"""The search among hipBLASLt's solutions stops after this time, well before its worker is ended."""


class _Gemm(ThroughAiter[Gemm]):
    problem_type = Gemm

    def call(self, problem: Gemm, gfx: str) -> Launch:
        p, format, install = problem, format_of(problem), installed()
        module = importlib.import_module(format.op.module)
        op, dtype = getattr(module, format.op.function), dtypes.to_torch(p.out_dtype, gfx)

        def launch(
            empty: Any, x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, _: Any
        ) -> Any:
            if p.batched:
                scales = () if x_scale is None else (x_scale, w_scale.mT)
                return op(x, w, *scales, dtype=dtype)
            if p.scale in ("none", "tensor"):
                w.is_shuffled = p.preshuffle
                return op(x, w, bias, dtype, x_scale, w_scale)
            if p.preshuffle and p.dtype == "int8":  # its assembly always adds a bias, in fp32
                added = remembered(
                    w_scale, lambda: w_scale.new_zeros(1, p.N).add_(0 if bias is None else bias)
                )
                return module.gemm_a8w8_ASM(x, w, x_scale, w_scale, added, dtype=dtype)
            if p.scheme == schemes.MXFP4 and install and not install.can.fp4_allocates:
                out = empty((p.M + -p.M % FP4_ROW_PADDING, p.N), dtype=dtype)
                op(x, w, x_scale, w_scale, out)
                return out[: p.M]
            if p.preshuffle and p.scheme == schemes.FP8_BLOCK:
                x_scale = x_scale.view(p.M, -1)  # the bytes stay transposed, as AITER expects
            return op(x, w, x_scale, w_scale, dtype=dtype, **({"bias": bias} if p.bias else {}))

        return launch


class RivalGemm(_Gemm, Rival[Gemm]):
    """Runs AITER's GEMM op with the kernel that AITER chooses by itself."""

    title = "AITER GEMM"


class OwnGemm(_Gemm, OwnKernels[Gemm]):
    """Runs AITER's GEMM op with the AITER kernel that a candidate names."""

    title = "AITER's GEMM kernels"

    def serves(self, problem: Gemm, device: Device) -> bool:
        """Requires a table with a lookup in Python.

        The other tables hold only CK kernels, which our own families build.
        """
        return super().serves(problem, device) and bool(format_of(problem).op.lookups)

    def owns(self, problem: Gemm, kernel: str) -> bool:
        return parse_gemm(kernel) is not None

    def override_lookup(
        self, module: Any, problem: Gemm, device: Device, row: dict[str, Any]
    ) -> Patches:
        op = format_of(problem).op
        patches: Patches = [
            (module, name, lambda *_, **__: row) for name in op.lookups if hasattr(module, name)
        ]
        if not patches:
            raise LookupError(f"{op.module} has no {op.lookups[0]}, so no row can be put in force")
        if row.get("libtype") != "cktile":
            return patches
        # The served module has only the table's kernels. AITER's module for tuning has them all.
        tuning = getattr(module, f"{op.function}_cktile_tune")

        def by_id(*arguments: Any, **_: Any) -> Any:
            split = int(row["splitK"])
            return tuning(*arguments[:5], int(row["kernelId"]), split)

        return [*patches, (module, f"{op.function}_cktile", by_id)]

    def discover(self, problem: Gemm, gpu: "Gpu", inputs: Sequence[Any]) -> list[Candidate]:
        """Times hipBLASLt's solutions for the shape, and returns the fastest as candidates."""
        if "solidx" not in format_of(problem).columns:
            return []
        worker.enter_overlay(inventory(gpu.device).install, gpu.device)
        aiter, (x, w, x_scale, w_scale, bias, _) = importlib.import_module("aiter"), inputs
        rest = (
            bias,
            dtypes.to_torch(problem.out_dtype, gpu.device.gfx),
            x_scale,
            w_scale,
            None,
            problem.preshuffle,
        )
        stop_at = time.monotonic() + DISCOVERY_S
        _start_hipblaslt(aiter)
        # The row also serves smaller sizes, so keep only the solutions that support those too.
        sizes = {problem.M, max(1, problem.M - 1), 1 if problem.M <= 16 else problem.M // 2 + 1}
        supported = set.intersection(*({*aiter.hipb_findallsols(x[:m], w.T, *rest)} for m in sizes))
        times_us = {}
        # Shuffle the solutions, so that those timed before the deadline are a fair sample.
        order = random.Random(0).sample(sorted(supported), len(supported))
        for index in itertools.takewhile(lambda _: time.monotonic() < stop_at, order):
            with contextlib.suppress(RuntimeError):
                aiter.hipb_mm(x, w.T, index, *rest)  # it loads its kernel at the first call
                timer, _ = gpu.timer(functools.partial(aiter.hipb_mm, x, w.T, index, *rest))
                times_us[index] = min(timer(), timer())
        version, fastest = hipblaslt_version(), sorted(times_us, key=times_us.__getitem__)
        return [gemm_kernel("hipblaslt", f"{i}@{version}").candidate() for i in fastest[:SOLUTIONS]]


@functools.cache
def _start_hipblaslt(aiter: Any) -> None:
    aiter.hipb_create_extension()


FAMILIES = [RivalGemm(), OwnGemm()]
