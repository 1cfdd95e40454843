"""GPUs that only pretend, for tests of scheduling. They load no kernel and import no torch.

`python -m tests.stand_in SCRIPT ARGUMENTS...` is `tune` on such GPUs, in real processes.
"""

import contextlib
import functools
import json
import math
import os
import queue
import random
import subprocess
import sys
import threading
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import psutil

from tuner import cli
from tuner.build.recipe import Compiled, Failure, Resources
from tuner.cli import tuning
from tuner.devices import Card, parse_target
from tuner.executors import Link, host, isolated
from tuner.executors.isolated import IsolatedBench
from tuner.executors.local import LocalExecutor
from tuner.measure.trial import GpuLostError, SharedGpuError, Status, Verdict
from tuner.search import settings


@dataclass(frozen=True)
class Script:
    """How the GPUs behave. Keys of `faults` are a kernel's name or a GPU's label."""

    cards: tuple = ("mi300x",)
    driver: str = "stand-in 1"
    log: str = ""
    """A file that gets a line for each check."""
    check_s: float = 0
    stalls_above: float = math.inf
    """The check of a larger size never ends, so a run cannot outpace the test that stops it."""
    scale: float = 1
    """Multiplies every time."""
    times_us: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)
    """abort, hang, wrong, overwrite, no memory, no start, or shared."""

    def checks(self):
        """(GPU, M, kernel) of each check so far."""
        lines = Path(self.log).read_text().splitlines() if Path(self.log).exists() else []
        return [tuple(json.loads(line)) for line in lines]

    def command(self, *arguments):
        return [sys.executable, "-m", __name__, json.dumps(vars(self)), *map(str, arguments)]


class ScriptedBench:
    _is_overwritten = False
    """The inputs that every later check would use."""

    def __init__(self, script, index):
        self._script = script
        self._samplings = Counter()
        self.card = Card(parse_target(script.cards[index]), script.driver, f"GPU {index}")
        if script.faults.get(self.card.label) == "no start":
            os._exit(1)

    def describe(self):
        return self.card, len(self._script.cards)

    def check(self, trial):
        if self._script.log:
            with Path(self._script.log).open("a") as log:
                print(
                    json.dumps([self.card.label, trial.problem.size, trial.candidate.kernel]),
                    file=log,
                )
        assert all(build.file.is_file() for build in trial.builds)
        if self._fault(trial) == "abort":
            os.abort()
        if self._fault(trial) == "overwrite":
            self._is_overwritten = True
            return Verdict(Status.OUT_OF_BOUNDS)
        if self._fault(trial) == "wrong" or self._is_overwritten:
            return Verdict(Status.WRONG, error=1, detail="planted")
        if self._fault(trial) == "no memory":
            return Verdict(Status.REFUSED, detail="out of memory", lasting=False)
        hangs = self._fault(trial) == "hang" or trial.problem.size > self._script.stalls_above
        time.sleep(3600 if hangs else self._script.check_s)
        return Verdict(Status.PASSED, error=0.001)

    def sample(self, trial, count):
        if self._fault(trial) == "shared":
            raise SharedGpuError("another process uses it")
        kernel, split_k = trial.candidate.kernel, trial.candidate.split_k
        made_up_us = (
            50 + zlib.crc32(kernel.encode()) % 50 + 3 * trial.problem.roofline_us(self.card.device)
        )
        time_us = self._script.scale * (
            self._script.times_us.get(kernel, made_up_us) + 5 * (split_k - 1)
        )
        # A kernel's noise must not depend on what other races have timed meanwhile.
        key = trial.problem, trial.candidate
        self._samplings[key] += 1
        noise = random.Random(f"{key} {self._samplings[key]}")
        samples = (time_us * noise.gauss(1, 0.002) for _ in range(count))
        return Verdict(Status.PASSED, samples_us=tuple(samples))

    def prepare(self, problem, backend, family_index):
        return None

    def discover(self, problem, backend):
        return []

    def release(self, problem):
        pass

    def _fault(self, trial):
        faults = self._script.faults
        return faults.get(trial.candidate.kernel) or faults.get(self.card.label)


class Notes:
    """A `Progress` that remembers."""

    def __init__(self):
        self.text, self.outcomes = "", []

    def note(self, text):
        self.text += f"{text}\n"

    def start(self, shapes):
        pass

    def compiled(self, done, total):
        pass

    def finished(self, outcome):
        self.outcomes.append(outcome)


def pretend_to_compile(batch, broken=()):
    if any(recipe.digest in broken for recipe in batch):
        return Failure("error: planted")
    return Compiled(" ".join(r.digest for r in batch).encode(), [Resources()] * len(batch))


class InProcess:
    """In a worker's place: calls a bench in this process, which is quick but survives no crash."""

    is_running = True

    def __init__(self, bench):
        self._bench, self._closed = bench, False

    def call(self, action, *arguments, deadline_s):
        if self._closed:
            raise InterruptedError("the run is over")
        if action == "describe":
            return self._bench.card, 1
        if isinstance(action, str):
            return getattr(self._bench, action)(*arguments)
        return action(self._bench, *arguments)

    def submit(self, action, *arguments):
        return lambda deadline_s: self.call(action, *arguments, deadline_s=deadline_s)

    def start(self):
        pass

    def stop(self, for_good=False, grace_s=0):
        self._closed |= for_good


class ThreadLink(Link):
    """The link to a runner that is a thread of this process."""

    def __init__(self, bench):
        if not isinstance(bench, IsolatedBench):
            with mock.patch.object(isolated, "Worker", lambda _: InProcess(bench)):
                bench = IsolatedBench(0)
        self._bench, self._there, self._here = bench, queue.SimpleQueue(), queue.SimpleQueue()
        threading.Thread(target=self._host, daemon=True).start()

    def send(self, message):
        self._there.put(message)

    def receive(self):
        return self._here.get()

    def close(self):
        self._there.put(EOFError)
        self._bench.close()

    def _host(self):
        try:
            host(self._bench, self._next_message, self._here.put)
        except EOFError:
            self._here.put(GpuLostError("closed"))
        except Exception as error:
            self._here.put(error)

    def _next_message(self):
        if (message := self._there.get()) is EOFError:
            raise EOFError
        return message


class ThreadExecutor:
    """Runners and benches in this process, so that a test's patches and classes reach them."""

    memory_bytes = 2**40

    def __init__(self, benches, broken=()):
        self.compilers = [functools.partial(pretend_to_compile, broken=broken)]
        self._benches = benches

    def benches(self):
        return self._benches

    def open_gpus(self):
        return list(map(ThreadLink, self._benches))

    def close(self):
        pass


def in_threads(script, broken=()):
    return ThreadExecutor([ScriptedBench(script, i) for i in range(len(script.cards))], broken)


def isolated_bench(script, index, deadline_s=60):
    return IsolatedBench(index, functools.partial(ScriptedBench, script), deadline_s)


def in_workers(script, deadline_s=60):
    return LocalExecutor(1, functools.partial(isolated_bench, script, deadline_s=deadline_s))


def search_with(monkeypatch, **changes):
    """Gives every run of this test other search settings."""
    monkeypatch.setattr(settings, "DEFAULTS", replace(settings.DEFAULTS, **changes))


def succeeds(command):
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


def processes_with(marks):
    """The living processes whose environment has these variables."""
    described = psutil.process_iter(["environ", "name", "status"])
    living = (p for p in described if p.info["status"] != psutil.STATUS_ZOMBIE)
    return [p for p in living if marks.items() <= (p.info["environ"] or {}).items()]


def outliving(find, patience_s=20):
    """The processes that `find` still returns after they have had time to end."""
    deadline = time.monotonic() + patience_s
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return [str(process) for process in found]


@contextlib.contextmanager
def installed(executor):
    """Makes the CLI use this executor."""
    original, tuning.open_executor = tuning.open_executor, lambda *_: executor
    try:
        yield executor
    finally:
        tuning.open_executor = original


if __name__ == "__main__":
    from tests import stand_in  # workers cannot unpickle classes of `__main__`

    with installed(stand_in.in_workers(stand_in.Script(**json.loads(sys.argv.pop(1))))):
        cli.main()
