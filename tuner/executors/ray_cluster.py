"""A Ray cluster's cores and GPUs. Ray places compiles and retries them; an actor holds each GPU."""

import contextlib
import functools
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from tuner.build.recipe import Compiled, Failure, Recipe
from tuner.devices import Card
from tuner.errors import TuneError
from tuner.executors import ray_node
from tuner.executors.isolated import IsolatedBench
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Bench, GpuLostError, Trial, Verdict
from tuner.ops.problem import Problem

CONNECT_DEADLINE_S = 10
PLACEMENT_DEADLINE_S = 120
RETRIES = 3
POLL_S = 0.5
GET_DEADLINE_S = 5
# They describe the run. Paths describe a machine, so each node keeps its own.
FORWARDED_SETTINGS = ("TUNE_OFFLINE", "TUNE_CK_FLAGS")


class RayExecutor:
    """Uses the nodes that are alive when it connects."""

    def __init__(
        self,
        address: str,
        jobs: int | None = None,
        bench: Callable[[int], IsolatedBench] = IsolatedBench,
    ) -> None:
        self._link = _Link(address)
        self._open_bench = bench
        self._benches: list[RayBench] = []
        self._settings = {n: os.environ[n] for n in FORWARDED_SETTINGS if n in os.environ}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        compiling = [node for node in nodes if node.get("CPU", 0) >= 1]
        if not compiling:
            self.close()
            raise TuneError(f"--ray {address}: no node has a CPU to compile on; add one")
        self.compilers = [self._compile] * (jobs or sum(int(node["CPU"]) for node in compiling))
        self.memory_bytes = sum(int(node["memory"]) for node in compiling)
        self._smallest_memory_bytes = min(int(node["memory"]) for node in compiling)
        self._task = ray.remote(num_cpus=1, max_retries=RETRIES)(ray_node.compile_batch)

    def benches(self) -> Sequence["RayBench"]:
        if not self._benches:
            # No restarts: the new actor could get another GPU in the middle of a race.
            actor = ray.remote(num_gpus=1, num_cpus=0, max_restarts=0)(ray_node.NodeBench)
            self._benches = [
                RayBench(self._link, actor.remote(self._open_bench, self._settings))
                for _ in range(self._gpus)
            ]
        return self._benches

    def keep_only(self, benches: Sequence[Bench]) -> None:
        for bench in self._benches:
            if bench not in benches:
                ray.kill(bench.actor)

    def close(self) -> None:
        self._link.close()

    def _compile(self, batch: Sequence[Recipe]) -> Compiled | Failure:
        memory_bytes = min(batch[0].memory_bytes, self._smallest_memory_bytes)
        task = self._task.options(memory=memory_bytes)
        deadline = time.monotonic() + (1 + RETRIES) * sum(recipe.deadline_s for recipe in batch)
        try:
            outcome: Compiled | Failure = self._link.ask(
                task, batch, batch[0].toolchain(), self._settings, deadline=deadline
            )
        except ray.exceptions.RayError as loss:
            return Failure(f"the compile was lost: {_cause(loss)}", lasting=False)
        return outcome


class RayBench:
    def __init__(self, link: "_Link", actor: Any) -> None:
        self.actor = actor
        self._link = link
        self._placed_by = time.monotonic() + PLACEMENT_DEADLINE_S
        self._sent: set[Path] = set()

    @functools.cached_property
    def card(self) -> Card:
        self._ask(self.actor.is_placed, deadline=self._placed_by)
        card: Card = self._ask(self.actor.card)
        return card

    def check(self, trial: Trial) -> Verdict:
        return self._attempt("check", trial)

    def sample(self, trial: Trial, count: int) -> Verdict:
        return self._attempt("sample", trial, count)

    def discover(self, problem: Problem, backend: str) -> list[Candidate]:
        return list(self._ask(self.actor.call, "discover", problem, backend))

    def release(self, problem: Problem) -> None:
        self._ask(self.actor.call, "release", problem)

    def _attempt(self, method: str, trial: Trial, *arguments: object) -> Verdict:
        unsent = {build.file for build in trial.builds} - self._sent
        blobs = [file.read_bytes() for file in unsent]
        verdict: Verdict = self._ask(self.actor.attempt, method, trial, blobs, *arguments)
        self._sent |= unsent
        return verdict

    def _ask(self, method: Any, *arguments: object, deadline: float = math.inf) -> Any:
        try:
            return self._link.ask(method, *arguments, deadline=deadline)
        except ray.exceptions.GetTimeoutError:
            raise GpuLostError("Ray did not grant it; another job may hold it") from None
        except ray.exceptions.RayError as loss:
            raise GpuLostError(f"Ray lost it: {_cause(loss)}") from None


class _Link:
    """The connection. Ray must not be shut down under a call, nor called afterwards."""

    def __init__(self, address: str) -> None:
        self._calls = 0
        self._closed = False
        self._changed = threading.Condition()
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            _require_listener(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, OverflowError, ray.exceptions.RayError) as error:
            raise TuneError(
                f"cannot join the Ray cluster at '{address}': {_cause(error)}; start one with "
                "`ray start --head`, and give its HOST:PORT or auto"
            ) from None
        signal.signal(signal.SIGTERM, on_terminate)  # Ray puts its own handler there
        self._cleanup = contextlib.ExitStack()
        # Ray announces a lost node on standard output, where the results go.
        self._cleanup.enter_context(contextlib.redirect_stdout(sys.stderr))
        self._cleanup.callback(ray.shutdown)

    def ask(self, remote: Any, *arguments: object, deadline: float) -> Any:
        with self._calling():
            reference = remote.remote(*arguments)
            while not ray.wait([reference], timeout=POLL_S)[0] and time.monotonic() < deadline:
                self._require_open()
            result, error = ray.get(reference, timeout=GET_DEADLINE_S)
        if error:
            raise error
        return result

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._calls)
        self._cleanup.close()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with self._changed:
            self._require_open()
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def _require_open(self) -> None:
        if self._closed:
            raise InterruptedError("the run is over")


def _require_listener(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes, and start a cluster for none."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()) or "/" in host:
        raise ValueError("that is not HOST:PORT")
    socket.create_connection((host.strip("[]"), int(port)), CONNECT_DEADLINE_S).close()


def _cause(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip()[:300].rstrip(".")
