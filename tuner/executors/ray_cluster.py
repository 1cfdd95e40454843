"""Runs on a Ray cluster, where each compile is a task and each GPU's runner is an actor."""

import collections
import contextlib
import functools
import itertools
import logging
import math
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuner import settings
from tuner.build.recipe import Compiled, Failure, Recipe
from tuner.devices import Card
from tuner.errors import TuneError
from tuner.executors import Link, host
from tuner.executors.isolated import IsolatedBench, IsolatedCompiler
from tuner.executors.local import OpenBench, has_gpu
from tuner.executors.visible_gpus import index_of_granted
from tuner.measure.trial import GpuLostError

CONNECT_DEADLINE_S = 10
PLACEMENT_DEADLINE_S = 120
RETRIES = 3
POLL_S = 0.5
GET_DEADLINE_S = 5

Answer = tuple[Any, Exception | None]
"""A node returns a result or an error, because Ray would bury a raised error in a traceback."""


@dataclass(frozen=True)
class NodeSettings:
    """Holds the settings that every node takes from the driver.

    Paths, such as that of the kernel cache, are not among them: each node keeps its own.
    """

    chosen: settings.Settings
    flags: dict[str, str]
    """The user's TUNE_*_FLAGS variables, for compilers."""

    @classmethod
    def of_this_process(cls) -> "NodeSettings":
        ours = (name for name in os.environ if name.startswith("TUNE_"))
        flags = {name: os.environ[name] for name in ours if name.endswith("_FLAGS")}
        return cls(settings.Settings(settings.is_offline(), settings.current().aiter), flags)

    def apply(self) -> None:
        if self.chosen.aiter and not self.chosen.aiter.is_dir():
            raise TuneError(f"--aiter {self.chosen.aiter} must be at that path on every node")
        settings.apply(self.chosen)
        os.environ.update(self.flags)


class RayExecutor:
    """Implements `Executor` on the nodes of a Ray cluster that are alive when it connects."""

    def __init__(
        self, address: str, jobs: int | None = None, bench: OpenBench = IsolatedBench
    ) -> None:
        self._cluster = _Cluster(address)
        self._open_bench = bench
        self._setup = NodeSettings.of_this_process()
        self._nodes = [node for node in ray.nodes() if node["Alive"]]
        compiling = [n["Resources"] for n in self._nodes if n["Resources"].get("CPU", 0) >= 1]
        if not compiling:
            self.close()
            raise TuneError(f"--ray {address}: no node has a CPU to compile on; add one")
        # The list has one entry for each compile that may run at once: by default, one per CPU.
        self.compilers = [self._compile] * (jobs or sum(int(node["CPU"]) for node in compiling))
        self.memory_bytes = sum(int(node["memory"]) for node in compiling)
        self._smallest_memory_bytes = min(int(node["memory"]) for node in compiling)
        self._task = ray.remote(num_cpus=1, max_retries=RETRIES)(compile_batch)

    def open_gpus(self) -> Sequence[Link]:
        count = sum(int(node["Resources"].get("GPU", 0)) for node in self._nodes)
        if not count:
            self._require_no_hidden_gpu()
        # An actor is never restarted, because it could get another GPU in the middle of a race. It
        # has two threads: one waits for the runner's messages, and the other delivers the driver's.
        options = {"num_gpus": 1, "num_cpus": 0, "max_restarts": 0, "max_concurrency": 2}
        actor = ray.remote(**options)(RunnerActor)
        actors = [actor.remote(self._open_bench, self._setup) for _ in range(count)]
        return [RayLink(self._cluster, each) for each in actors]

    def close(self) -> None:
        self._cluster.close()

    def _require_no_hidden_gpu(self) -> None:
        """Raises `TuneError` if a node has a GPU that Ray does not see.

        Otherwise the run would fall back to predictions although it could time the kernels.
        """
        look = ray.remote(num_cpus=0)(look_for_gpu)
        deadline = time.monotonic() + PLACEMENT_DEADLINE_S
        for node in self._nodes:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            with contextlib.suppress(ray.exceptions.RayError):  # the node has just left
                if self._cluster.ask(look.options(scheduling_strategy=there), deadline=deadline):
                    raise TuneError(
                        f"node {node['NodeManagerAddress']} has a GPU that Ray does not see; start "
                        "Ray there with --num-gpus=N, or install amdsmi first. To tune without "
                        "timing, pass --mode predict"
                    )

    def _compile(self, batch: Sequence[Recipe]) -> Compiled | Failure:
        memory_bytes = min(batch[0].memory_bytes, self._smallest_memory_bytes)
        task = self._task.options(memory=memory_bytes)
        deadline = time.monotonic() + (1 + RETRIES) * sum(recipe.deadline_s for recipe in batch)
        try:
            outcome: Compiled | Failure = self._cluster.ask(
                task, batch, batch[0].toolchain(), self._setup, deadline=deadline
            )
        except ray.exceptions.RayError as loss:
            return Failure(f"the compile was lost: {_cause(loss)}", lasting=False)
        return outcome


class RayLink(Link):
    """Connects the driver to a runner that is a Ray actor."""

    shares_files = False

    def __init__(self, cluster: "_Cluster", actor: Any) -> None:
        self._cluster, self._actor = cluster, actor
        self._placed_by = time.monotonic() + PLACEMENT_DEADLINE_S
        self._numbers = itertools.count()
        self._arrived: collections.deque[object] = collections.deque()

    @functools.cached_property
    def card(self) -> Card:
        label = self._ask(self._actor.label, self._placed_by)
        return replace(self.description[0], label=label)

    def send(self, message: object) -> None:
        with contextlib.suppress(InterruptedError), self._cluster.calling():
            self._actor.deliver.remote(next(self._numbers), message)

    def receive(self) -> Any:
        if not self._arrived:
            self._arrived += self._ask(self._actor.collect)
        return self._arrived.popleft()

    def close(self) -> None:
        with contextlib.suppress(InterruptedError), self._cluster.calling():
            ray.kill(self._actor)

    def _ask(self, method: Any, deadline: float = math.inf) -> Any:
        try:
            return self._cluster.ask(method, deadline=deadline)
        except ray.exceptions.GetTimeoutError:
            raise GpuLostError("Ray did not grant it; another job may hold it") from None
        except (ray.exceptions.RayError, InterruptedError) as loss:
            raise GpuLostError(f"Ray lost it: {_cause(loss)}") from None


class _Cluster:
    """Holds the connection to Ray. Closing it waits for running calls, and refuses new ones."""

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
        """Calls a remote function that returns an `Answer`, and returns or raises that answer."""
        with self.calling():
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
    def calling(self) -> Iterator[None]:
        """Keeps `close` waiting while the block calls Ray."""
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


def compile_batch(batch: Sequence[Recipe], toolchain: str, setup: NodeSettings) -> Answer:
    """Compiles a batch on a node, provided that the node has the driver's toolchain."""
    try:
        setup.apply()
        own = batch[0].toolchain()
        if own != toolchain:
            raise TuneError(
                f"its toolchain is '{own}', and the driver's is '{toolchain}'; give every node "
                "the same one, for instance with TUNE_ROCM=pinned and TUNE_CK=pinned"
            )
        outcome: Compiled | Failure = _compiler()(batch)
    except TuneError as error:
        return None, TuneError(f"node {socket.gethostname()}: {error}")
    return outcome, None


def look_for_gpu() -> Answer:
    return has_gpu(), None


class RunnerActor:
    """Hosts one GPU's runner. Kernels run in a worker process, so a crash spares the actor."""

    def __init__(self, open_bench: OpenBench, setup: NodeSettings) -> None:
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._early: dict[int, object] = {}
        self._delivered = 0
        self._lock = threading.Lock()
        self._granted = ray.get_gpu_ids()[0]
        threading.Thread(target=self._host, args=(open_bench, setup), daemon=True).start()

    def label(self) -> Answer:
        return f"GPU {self._granted} of {ray.util.get_node_ip_address()}", None

    def deliver(self, number: int, message: object) -> None:
        """Queues messages in the order of their numbers, as Ray's calls may arrive in any order."""
        with self._lock:
            self._early[number] = message
            while self._delivered in self._early:
                self._inbox.put(self._early.pop(self._delivered))
                self._delivered += 1

    def collect(self) -> Answer:
        """Waits for the runner's next messages."""
        first = self._outbox.get()
        return [first, *(self._outbox.get() for _ in range(self._outbox.qsize()))], None

    def _host(self, open_bench: OpenBench, setup: NodeSettings) -> None:
        try:
            setup.apply()
            bench = open_bench(index_of_granted(self._granted, os.environ))
            host(bench, self._inbox.get, self._outbox.put)
        except Exception as error:
            self._outbox.put(GpuLostError(f"node {socket.gethostname()}: {error}"))


def _require_listener(address: str) -> None:
    """Checks the address, since Ray retries a wrong one for minutes and ignores an empty one."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()) or "/" in host:
        raise ValueError("that is not HOST:PORT")
    socket.create_connection((host.strip("[]"), int(port)), CONNECT_DEADLINE_S).close()


def _cause(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip()[:300].rstrip(".")


@functools.cache
def _compiler() -> IsolatedCompiler:
    return IsolatedCompiler()
