"""Runs the tests' kernels on an AMD GPU if there is one, and otherwise on the CPU runtime."""

import contextlib
import functools
import math
import os
import shlex
import time
from pathlib import Path

import torch

from tests import cpu_hip
from tuner.backends.ck import family, like_aiter, toolchain
from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import Failure
from tuner.devices import DEFAULT_TARGET, Card, parse_target
from tuner.executors.isolated import IsolatedBench
from tuner.executors.local import LocalExecutor
from tuner.gpu.device import Gpu
from tuner.kernels import registry
from tuner.measure.bench import GpuBench, Setup
from tuner.measure.trial import Status, Verdict
from tuner.paths import cache_dir
from tuner.search.building import as_built, order_builds

HAS_AMD_GPU = bool(torch.version.hip) and torch.cuda.is_available()


def prepare_environment():
    """Builds keep their IR for the CPU runtime, in a cache apart from the user's."""
    os.environ.setdefault("TUNE_CACHE", str(Path(__file__).parents[1] / "build/test-cache"))
    if not HAS_AMD_GPU:
        os.environ["TUNE_CK_FLAGS"] = shlex.join(cpu_hip.COMPILE_FLAGS)


def forget_toolchain():
    """Clears the cached toolchain, so that the next build looks at the environment again."""
    found = (toolchain.find_rocm, toolchain.find_ck, toolchain._assemble, like_aiter.installed)
    for function in (*found, family._choose):
        function.cache_clear()


class CpuGpu(Gpu):
    """CPU tensors, and the stand-in HIP runtime. Its times mean nothing."""

    max_launches = 1
    cache_flush_bytes = 0
    libraries = f"PT_VERSION={torch.__version__}"

    def __init__(self, index, target="mi300x", count=1, with_hip=True):
        self.index = index
        self.where = torch.device("cpu")
        self.stream = int
        self.device = parse_target(target)
        self._count = count
        if with_hip:
            cpu_hip.install(toolchain.locate().clang, cache_dir() / "cpu")
            cpu_hip.set_device(*self.device.key)

    def count(self):
        return self._count

    @property
    def card(self):
        return Card(self.device, "cpu-stand-in", f"GPU {self.index}")

    def activate(self):
        torch.set_num_threads(1)

    def selected(self):
        return contextlib.nullcontext()

    def current_index(self):
        return self.index

    def is_capturing(self):
        return False

    def synchronize(self):
        pass

    def timer(self, work):
        """As with a graph, each replay leaves its results in the tensors of the capture."""
        captured = work()

        def time_us():
            start = time.perf_counter()
            for kept, result in zip(captured, work(), strict=True):
                kept.copy_(result)
            return (time.perf_counter() - start) * 1e6

        return time_us, captured


def open_gpu(index=0, device=DEFAULT_TARGET):
    if HAS_AMD_GPU and (real := Gpu(index)).device.gfx == device.gfx:
        return real
    if HAS_AMD_GPU:
        import pytest

        pytest.skip(f"this GPU is not a {device.gfx}")
    return CpuGpu(index, device.folder)


def open_bench(index):
    return GpuBench(open_gpu(index))


def executor(jobs=None, opener=open_bench, deadline_s=300):
    bench = functools.partial(IsolatedBench, opener=opener, deadline_s=deadline_s)
    return LocalExecutor(jobs, bench)


def build_all(cases, device=DEFAULT_TARGET, jobs=1):
    """Compiles (problem, candidate) pairs in batches; maps each to its trial or its failure."""
    with contextlib.closing(LocalExecutor(jobs)) as local:
        builder = Builder(KernelCache(), local.compilers, local.memory_bytes)
        with contextlib.closing(builder):
            orders = as_built(order_builds(builder, device, cases, 0), math.inf)
            return {(order.problem, order.candidate): built for order, built in orders}


def build_recipes(recipes):
    with contextlib.closing(LocalExecutor(1)) as local:
        builder = Builder(KernelCache(), local.compilers, local.memory_bytes)
        with contextlib.closing(builder):
            return [future.result() for future in builder.submit(recipes)]


def check(built, device=DEFAULT_TARGET):
    """Returns the product's own verdict on a trial, which it runs in this process."""
    if isinstance(built, Failure):
        return Verdict(Status.NOT_BUILT, detail=built.message)
    assert registry.why_invalid(built.problem, device, built.candidate) is None
    return Setup(built.problem, open_gpu(device=device)).check(built)
