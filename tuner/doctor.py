"""What this machine has, and whether one kernel gets through it."""

import importlib.metadata
import math
import platform
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from tuner.backends.ck import toolchain
from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import Failure
from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.executors.local import LocalExecutor
from tuner.kernels import registry
from tuner.kernels.family import Role
from tuner.kernels.space import Space
from tuner.measure.trial import Bench, GpuLostError
from tuner.ops.gemm import Gemm
from tuner.paths import cache_dir
from tuner.search.building import as_built, order_builds

TRIAL_SHAPE = Gemm(M=16, N=256, K=1024, dtype="int8")


class Finding(NamedTuple):
    subject: str
    text: str
    ok: bool = True


def describe_toolchain() -> dict[str, str]:
    found = toolchain.locate()
    return {
        "compiler": f"{found.clang} ({'yours' if found.own_compiler else 'pinned'})",
        "CK": f"{found.includes[0]} ({'yours' if found.own_ck else 'pinned'})",
        "toolchain": found.name,
    }


def examine(executor: LocalExecutor, target: Device | None) -> Iterator[Finding]:
    yield Finding("Python", platform.python_version())
    torch = next(iter(importlib.metadata.distributions(name="torch")), None)
    yield Finding("torch", torch.version if torch else "not installed; only predictions work")
    yield Finding("kernel cache", str(cache_dir()))
    benches: list[Bench] = []
    try:
        benches = list(executor.benches())
        names = (f"{b.card.device.card} ({b.card.device.folder})" for b in benches)
        yield Finding("GPU", ", ".join(names) or "none, so runs will predict")
    except (TuneError, GpuLostError) as error:
        yield Finding("GPU", str(error), ok=False)
    device = target or (benches[0].card.device if benches else DEFAULT_TARGET)
    bench = next((b for b in benches[:1] if b.card.device.key == device.key), None)
    try:
        if device.architecture.vendor == "amd":
            yield from (Finding(*item) for item in describe_toolchain().items())
        yield _try_kernel(executor, device, bench)
    except TuneError as error:
        yield Finding("toolchain", str(error), ok=False)


def _try_kernel(executor: LocalExecutor, device: Device, bench: Bench | None) -> Finding:
    tuned = [
        f
        for f in registry.families_for(TRIAL_SHAPE, device)
        if f.role is Role.TUNED and not f.why_unavailable()
    ]
    if not tuned:
        return Finding("kernel", f"no backend compiles for {device.gfx}; install Triton", ok=False)
    candidate = tuned[0].rank(TRIAL_SHAPE, device, Space(), 1).entries[0].candidate
    with closing(Builder(KernelCache(), executor.compilers, executor.memory_bytes)) as builder:
        ((_, built),) = as_built(
            order_builds(builder, device, [(TRIAL_SHAPE, candidate)], 0), math.inf
        )
    if isinstance(built, Failure):
        return Finding("kernel", f"{candidate} does not compile: {built.message}", ok=False)
    if bench is None:
        return Finding("kernel", f"{candidate} compiles for {device.gfx}; it was not run")
    verdict = bench.check(built)
    return Finding(
        "kernel", f"{candidate}: {verdict.status} {verdict.detail}".strip(), verdict.passed
    )
