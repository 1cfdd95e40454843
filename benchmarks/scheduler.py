"""A simulation of how busy 8 GPUs stay, and the driver's CPU: python -m benchmarks.scheduler

No GPU runs. The driver, the runners and their workers are the real processes, and the search is the
real one. Each worker answers from the recorded H100 sweeps, and sleeps for as long as a GPU would
have worked. Only those sleeps count as busy. Unless it says otherwise, every kernel
is in the cache: a runner reads one stock entry in place of each.

Eight GPUs need 10 cores. With fewer, two runs stand in for that one. The first has one GPU in real
time, and shows what a runner loses to searching and to messages. The second has eight GPUs whose
sleeps are stretched until the cores suffice, and shows what the scheduler and the driver lose. The
estimate is the product of the two.
"""

import contextlib
import functools
import math
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from benchmarks.replay import read_landscape
from tests.stand_in import Notes, Script, ScriptedBench, pretend_to_compile
from tuner.build.cache import KernelCache
from tuner.build.recipe import Compiled, Resources
from tuner.executors.isolated import IsolatedBench
from tuner.executors.limits import usable_cores
from tuner.executors.local import LocalExecutor
from tuner.measure.trial import Status, Verdict
from tuner.search import run
from tuner.search.request import Request

GPUS = 8
FEW, MANY = 160, 960
# Assumed, for a check and the capture of its graph.
CHECK_S = 0.005
# As the bench times: a read that empties the cache, then launches that fill a sample.
FLUSH_US, SAMPLE_US = 90, 400
STRETCH = 6
# Copies of a recorded shape differ by this much in N, and keep its times.
N_STEP = 256
STOCK = SimpleNamespace(digest="stock")


def copies(sweeps, count):
    """Makes distinct shapes with recorded sweeps, with the longest races first as in a night."""
    shapes = {}
    for step in range(count):
        for problem, times in sweeps.items():
            if len(shapes) < count:
                shapes.setdefault(replace(problem, N=problem.N + step * N_STEP), times)
    return dict(sorted(shapes.items(), key=lambda item: -min(item[1].values())))


class RecordedBench(ScriptedBench):
    """Replays timings, and logs when it first and last worked, and for how long in all."""

    def __init__(self, gpus, count, stretch, log, index):
        super().__init__(Script(cards=("h100",) * gpus), index)
        self._sweeps = copies(read_landscape(), count)
        self._stretch = stretch
        self._first, self._last, self._busy_s = math.inf, 0, 0
        # Mapped, since the time to write a file would count as idle.
        self._log = np.memmap(Path(log, str(index)), float, "w+", shape=3)

    def check(self, trial):
        self._work(CHECK_S)
        # A shape that is not listed is the winner's check at an unaligned size.
        is_recorded = trial.candidate in self._sweeps.get(trial.problem, [trial.candidate])
        return Verdict(Status.PASSED if is_recorded else Status.REFUSED, error=0)

    def sample(self, trial, count):
        time_us = self._sweeps[trial.problem][trial.candidate]
        self._work(count * (FLUSH_US + math.ceil(SAMPLE_US / time_us) * time_us) / 1e6)
        return Verdict(Status.PASSED, samples_us=(time_us,) * count)

    def release(self, problem):
        self._log[:] = self._first, self._last, self._busy_s

    def _work(self, seconds):
        started = time.monotonic()
        time.sleep(self._stretch * seconds)
        self._first, self._last = min(self._first, started), time.monotonic()
        self._busy_s += self._last - started


def open_with_empty_cache(opener, index):
    return IsolatedBench(index, opener)


def open_with_warm_cache(opener, index):
    """Runs in a runner. No earlier run could fill its cache, since each picks other kernels."""
    KernelCache().put([STOCK], "any", Compiled(b"", [Resources()]))
    get = KernelCache.get
    KernelCache.get = lambda cache, *_: get(cache, STOCK.digest, "any")
    return IsolatedBench(index, opener)


def simulate(gpus, count, stretch, open_bench=open_with_warm_cache):
    """Returns the GPUs' busy share from the first kernel to the last, and the driver's CPU time."""
    with tempfile.TemporaryDirectory() as folder:
        opener = functools.partial(RecordedBench, gpus, count, stretch, folder)
        executor = LocalExecutor(1, functools.partial(open_bench, opener))
        problems = list(copies(read_landscape(), count))
        request = Request(problems, Path(folder, "results"), backends=("triton",))
        with (
            contextlib.closing(executor),
            mock.patch.object(executor, "compilers", [pretend_to_compile]),
        ):
            started_s = time.process_time()
            outcomes = run.tune(request, executor, Notes())
            driver_s = time.process_time() - started_s
        assert all(outcome.row for outcome in outcomes)
        logs = (np.fromfile(Path(folder, str(index))) for index in range(gpus))
        firsts, lasts, busy_s = zip(*logs, strict=True)
    return sum(busy_s) / gpus / (max(lasts) - min(firsts)), driver_s


def main():
    print("A simulation from recorded H100 sweeps, in real processes; no GPU ran.")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TUNE_CACHE"] = cache
        cold_ms = simulate(GPUS, FEW, 0, open_with_empty_cache)[1] / FEW * 1e3
        if usable_cores() >= GPUS + 2:
            for count in (FEW, MANY):
                busy, driver_s = simulate(GPUS, count, 1)
                print(f"  {GPUS} GPUs, {count} shapes: {busy:.1%} busy")
        else:
            one, many = simulate(1, 96, 1)[0], simulate(GPUS, FEW, STRETCH)[0]
            print(f"  1 GPU, 96 shapes, in real time: {one:.1%} busy")
            print(f"  {GPUS} GPUs, {FEW} shapes, stretched {STRETCH} times: {many:.1%} busy")
            print(f"  {GPUS} GPUs with enough cores, estimated: {one * many:.1%} busy")
            driver_s = simulate(GPUS, MANY, 0)[1]
        print(f"  The driver's CPU a shape, for {MANY} shapes: {driver_s / MANY * 1e3:.2f} ms")
        print(f"  For {FEW} from an empty cache, with imports and storing builds: {cold_ms:.2f} ms")


if __name__ == "__main__":
    from benchmarks import scheduler  # workers cannot unpickle classes of `__main__`

    scheduler.main()
