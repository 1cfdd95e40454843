"""Runs the real `tune run` on scripted GPUs and compilers in simulated time, and prints JSON.

The arguments are the costs as JSON, the number of cores, and the arguments of `tune run`. The
search, the driver and the compile queue are those of the `tuner` on the path. A compile or a timing
only moves a simulated clock, which advances whenever every thread is waiting. The search's own CPU
time is therefore not counted.
"""

import contextlib
import functools
import io
import json
import math
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from tiles import elements_of, kind_of, sizes_of

from tests import stand_in
from tuner import cli
from tuner.build.recipe import Compiled, Resources
from tuner.kernels import registry
from tuner.measure.trial import Status, Verdict

GPUS = 8
# A scripted time strays this far from the estimate. The model's median error on new shapes is 12%,
# of which much is common to all kernels of a shape.
MODEL_ERROR = 0.08
# This tile reloads spilled registers in its loop, which the estimate does not know. It is assumed
# to take twice as long.
SPILLING_TILE = "rowwise_256x256x256x128_32x32_4x4"
# Commit 4501a1b screens drafts.
# A draft's time differs from its real build's by 1.9% in the median and 13% at the 90th percentile.
# That is from a latency model of 22 pairs of builds.
DRAFT_ERROR = (math.log(0.019), math.log(0.13 / 0.019) / 1.28)
# These are assumed: the check of a kernel, and the read that empties the cache before a sample.
CHECK_S, FLUSH_US, MIN_SAMPLE_US = 0.005, 90, 400
# Waits that end within this time of each other end together, which keeps the simulation quick.
TICK_S = 0.25


class Clock:
    """Simulated time, which jumps to the end of the next wait when no thread can run."""

    def __init__(self):
        self.now_s = 0.0
        self._waits, self._lock = [], threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def sleep(self, seconds):
        ended = threading.Event()
        with self._lock:
            self._waits.append((math.ceil((self.now_s + seconds) / TICK_S - 0.5) * TICK_S, ended))
        ended.wait()

    def _run(self):
        while True:
            if self._is_quiet() and self._waits:
                with self._lock:
                    self.now_s = min(end_s for end_s, _ in self._waits)
                    due = [wait for wait in self._waits if wait[0] <= self.now_s]
                    self._waits = [wait for wait in self._waits if wait[0] > self.now_s]
                for _, ended in due:
                    ended.set()

    def _is_quiet(self):
        """Returns whether all other threads sleep, and have hardly run for two milliseconds."""
        others_s = time.process_time() - time.thread_time()
        time.sleep(0.002)
        if time.process_time() - time.thread_time() - others_s > 1e-4:
            time.sleep(0.01)
            return False
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # the thread has ended
                state = (task / "stat").read_text().rpartition(") ")[2][0]
                if state != "S" and int(task.name) != threading.get_native_id():
                    return False
        return time.process_time() - time.thread_time() - others_s <= 1e-4


@functools.cache
def scripted_us(problem, device, candidate):
    """Returns the estimate with two errors: one of the kernel, and one of it at this shape."""
    if candidate.backend != "ck":  # the vendor's kernel is timed as the baseline, and never wins
        return 100 + 10 * problem.roofline_us(device)
    family = registry.family_of(problem, device, candidate)
    if problem.op == "moe" and hasattr(family, "parts"):
        return sum(scripted_us(stage, device, c) for stage, c in family.parts(problem, candidate))
    (entry,) = family.describe(problem, device, [candidate])
    seeds = (candidate.kernel, f"{problem.sizes()} {candidate.kernel} {candidate.split_k}")
    error = sum(random.Random(seed).gauss(0, MODEL_ERROR / math.sqrt(2)) for seed in seeds)
    spill_factor = 2 if SPILLING_TILE in candidate.kernel and problem.dtype == "fp8" else 1
    return entry.estimate_us * math.exp(error) * spill_factor


def draft_error(digest):
    """Returns the log of a draft's time over its real build's."""
    rng = random.Random(f"draft {digest}")
    return rng.choice((-1, 1)) * min(rng.lognormvariate(*DRAFT_ERROR), 0.5)


class Bench(stand_in.ScriptedBench):
    """A scripted GPU. It notes each candidate's true time, and whether a real build was timed."""

    def __init__(self, clock, timed, index):
        super().__init__(stand_in.Script(cards=("mi300x",) * GPUS), index)
        self._clock, self._timed, self._owed_s = clock, timed, 0.0
        self._lock = threading.Lock()

    def check(self, trial):
        self._work(CHECK_S)
        return Verdict(Status.PASSED, error=0.001)

    def sample(self, trial, count):
        time_us = scripted_us(trial.problem, self.card.device, trial.candidate)
        shape = f"{trial.problem.op} {trial.problem.cells()}"
        name = f"{trial.candidate.kernel} {trial.candidate.split_k}"
        known = self._timed.setdefault(shape if trial.builds else "", {}).setdefault(
            name, {"us": time_us, "real": False}
        )
        # A pretended library lists its drafts; see `pretend_to_compile`.
        drafts = [b.digest for b in trial.builds if f"draft:{b.digest}" in b.file.read_text()]
        known["real"] |= not drafts
        known["builds"] = sorted({*known.get("builds", ()), *(b.digest for b in trial.builds)})
        time_us *= math.exp(draft_error(drafts[0])) if drafts else 1
        self._work(count * (FLUSH_US + max(MIN_SAMPLE_US, time_us)) / 1e6)
        return Verdict(Status.PASSED, samples_us=(time_us,) * count)

    def _work(self, seconds):
        with self._lock:
            self._owed_s += seconds
            if self._owed_s >= TICK_S:
                self._owed_s -= TICK_S
                self._clock.sleep(TICK_S)


def is_draft(recipe):
    return getattr(recipe, "is_draft", False)


def pretend_to_compile(batch):
    names = [f"draft:{r.digest}" if is_draft(r) else r.digest for r in batch]
    return Compiled(" ".join(names).encode(), [Resources()] * len(batch))


def batch_cost_s(costs, batch):
    way = "draft" if is_draft(batch[0]) else "real"
    return float(np.dot(costs[way][kind_of(batch[0])], sizes_of(batch)))


def simulate(costs, cores, arguments):
    clock, timed, batches = Clock(), {}, []

    def compile_batch(batch):
        cost_s, started_s = batch_cost_s(costs, batch), clock.now_s
        builds = [
            {
                "digest": r.digest,
                "kind": kind_of(r),
                "elements": elements_of(r),
                "is_draft": is_draft(r),
            }
            for r in batch
        ]
        batches.append({"started_s": started_s, "cost_s": cost_s, "builds": builds})
        clock.sleep(cost_s)
        return pretend_to_compile(batch)

    # A runner staggers its races in real time, which the simulated clock must not overtake.
    timer = threading.Timer
    threading.Timer = lambda delay_s, *rest: timer(delay_s if delay_s > 1 else 0, *rest)
    executor = stand_in.ThreadExecutor([Bench(clock, timed, index) for index in range(GPUS)])
    executor.compilers = [compile_batch] * cores
    with (
        tempfile.TemporaryDirectory() as results,
        stand_in.installed(executor),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        command = ["run", *arguments, "--backend", "ck", "--results", results, "--json"]
        try:
            cli.tune(command)
        except SystemExit as ending:
            if ending.code:
                raise
    return {
        "wall_s": clock.now_s,
        "batches": batches,
        "timed": {s: own for s, own in timed.items() if s},
    }


if __name__ == "__main__":
    print(json.dumps(simulate(json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])))
