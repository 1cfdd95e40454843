"""Implements the executor for `--ray`, which tunes on the nodes of a Ray cluster.

The driver is the `tune` command's own process. Each compile is a Ray task. Each GPU gets a Ray
actor that hosts the GPU's runner, which tunes the shapes that the driver sends. The driver and a
runner exchange ordered messages: `RayLink` is the driver's end, and `RunnerActor` is the other.
"""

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
PLACEMENT_DEADLINE_S = 120  # how long Ray may take to start an actor or a probe on a node
RETRIES = 3  # how often Ray repeats a compile whose process or node was lost
POLL_S = 0.5
GET_DEADLINE_S = 5  # how long it may take to fetch a result

Answer = tuple[Any, Exception | None]
"""A remote call's result and error. The error is returned and not raised, because Ray would wrap a
raised error in its own traceback."""


@dataclass(frozen=True)
class NodeSettings:
    """Holds the settings that every node takes from the driver.

    `--aiter` is the only path that is passed on, so each node keeps its own kernel cache.
    """

    chosen: settings.Settings
    """The values of `--offline` and `--aiter`."""
    flags: dict[str, str]
    """The user's TUNE_*_FLAGS variables, for compilers."""

    @classmethod
    def of_this_process(cls) -> "NodeSettings":
        flags = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("TUNE_") and name.endswith("_FLAGS")
        }
        return cls(settings.Settings(settings.is_offline(), settings.current().aiter), flags)

    def apply(self) -> None:
        if self.chosen.aiter and not self.chosen.aiter.is_dir():
            raise TuneError(f"--aiter {self.chosen.aiter} must be at that path on every node")
        settings.apply(self.chosen)
        os.environ.update(self.flags)


class RayExecutor:
    """Implements `Executor` on the nodes of a Ray cluster that are alive when it connects.

    `bench` is called on a node with a GPU's index. It returns the object that checks and times
    kernels on that GPU, in a worker process.
    """

    def __init__(
        self, address: str, jobs: int | None = None, bench: OpenBench = IsolatedBench
    ) -> None:
        self._cluster = _Cluster(address)
        self._open_bench = bench
        self._node_settings = NodeSettings.of_this_process()
        self._nodes = [node for node in ray.nodes() if node["Alive"]]
        all_resources = [node["Resources"] for node in self._nodes]
        cpu_nodes = [resources for resources in all_resources if resources.get("CPU", 0) >= 1]
        if not cpu_nodes:
            self.close()
            raise TuneError(f"--ray {address}: no node has a CPU to compile on; add one")
        cpus = sum(int(node["CPU"]) for node in cpu_nodes)
        # The driver runs one compile at a time on each entry. By default, each CPU gets an entry.
        self.compilers = [self._compile] * (jobs or cpus)
        self.memory_bytes = sum(int(node["memory"]) for node in cpu_nodes)
        self._smallest_memory_bytes = min(int(node["memory"]) for node in cpu_nodes)
        self._compile_task = ray.remote(num_cpus=1, max_retries=RETRIES)(compile_batch)

    def open_gpus(self) -> Sequence[Link]:
        """Starts an actor for each of the cluster's GPUs, and returns the links to them."""
        count = sum(int(node["Resources"].get("GPU", 0)) for node in self._nodes)
        if not count:
            self._require_no_hidden_gpu()
        # An actor is never restarted, because it could get another GPU while it tunes a shape. It
        # has two threads, so that `deliver` can run while `collect` waits for the runner.
        options = {"num_gpus": 1, "num_cpus": 0, "max_restarts": 0, "max_concurrency": 2}
        actor_class = ray.remote(**options)(RunnerActor)
        actors = [actor_class.remote(self._open_bench, self._node_settings) for _ in range(count)]
        return [RayLink(self._cluster, actor) for actor in actors]

    def close(self) -> None:
        self._cluster.close()

    def _require_no_hidden_gpu(self) -> None:
        """Raises `TuneError` if a node has a GPU that Ray does not see.

        Otherwise the run would fall back to predictions although it could time the kernels.
        """
        gpu_probe = ray.remote(num_cpus=0)(look_for_gpu)
        deadline = time.monotonic() + PLACEMENT_DEADLINE_S
        for node in self._nodes:
            on_this_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            task = gpu_probe.options(scheduling_strategy=on_this_node)
            with contextlib.suppress(ray.exceptions.RayError):  # the node has just left
                if self._cluster.ask(task, deadline=deadline):
                    raise TuneError(
                        f"node {node['NodeManagerAddress']} has a GPU that Ray does not see; start "
                        "Ray there with --num-gpus=N, or install amdsmi first. To tune without "
                        "timing, pass --mode predict"
                    )

    def _compile(self, batch: Sequence[Recipe]) -> Compiled | Failure:
        """Compiles a batch in a Ray task on any node, and waits for the result."""
        # Ask Ray for no more memory than the smallest node has, so that any node can take the task.
        memory_bytes = min(batch[0].memory_bytes, self._smallest_memory_bytes)
        task = self._compile_task.options(memory=memory_bytes)
        deadline = time.monotonic() + (1 + RETRIES) * sum(recipe.deadline_s for recipe in batch)
        try:
            outcome: Compiled | Failure = self._cluster.ask(
                task, batch, batch[0].toolchain(), self._node_settings, deadline=deadline
            )
        except ray.exceptions.RayError as loss:
            # The kernels are not at fault, so the failure must not be cached.
            return Failure(f"the compile was lost: {_cause(loss)}", lasting=False)
        return outcome


class RayLink(Link):
    """Connects the driver to a runner that is a Ray actor."""

    shares_files = False  # so the driver sends each build's bytes, and not just its path

    def __init__(self, cluster: "_Cluster", actor: Any) -> None:
        self._cluster, self._actor = cluster, actor
        self._placement_deadline = time.monotonic() + PLACEMENT_DEADLINE_S
        self._message_numbers = itertools.count()
        self._arrived: collections.deque[object] = collections.deque()

    @functools.cached_property
    def card(self) -> Card:
        """The GPU as the runner's first message describes it, labelled with its node's address."""
        # Ask for the label first. That call has a deadline, in case Ray never starts the actor.
        label = self._ask(self._actor.label, self._placement_deadline)
        card, _gpu_count = self.description
        return replace(card, label=label)

    def send(self, message: object) -> None:
        with contextlib.suppress(InterruptedError), self._cluster.calling():
            self._actor.deliver.remote(next(self._message_numbers), message)

    def receive(self) -> Any:
        if not self._arrived:
            self._arrived += self._ask(self._actor.collect)
        return self._arrived.popleft()

    def close(self) -> None:
        with contextlib.suppress(InterruptedError), self._cluster.calling():
            ray.kill(self._actor)

    def _ask(self, method: Any, deadline: float = math.inf) -> Any:
        """Calls a method of the actor. Any failure of Ray's becomes a `GpuLostError`."""
        try:
            return self._cluster.ask(method, deadline=deadline)
        except ray.exceptions.GetTimeoutError:
            raise GpuLostError("Ray did not grant it; another job may hold it") from None
        except (ray.exceptions.RayError, InterruptedError) as loss:
            raise GpuLostError(f"Ray lost it: {_cause(loss)}") from None


class _Cluster:
    """Holds the connection to Ray. Closing it waits for running calls, and refuses new ones."""

    def __init__(self, address: str) -> None:
        self._running_calls = 0
        self._closed = False
        self._changed = threading.Condition()
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            _require_listener(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, OverflowError, ray.exceptions.RayError) as error:
            raise TuneError(
                f"cannot join the Ray cluster at '{address}': {_cause(error)}; start one with "
                "`ray start --head`, and give its HOST:PORT or auto"
            ) from None
        signal.signal(signal.SIGTERM, sigterm_handler)  # undoes the handler of `ray.init`
        self._cleanup = contextlib.ExitStack()
        # Ray announces a lost node on standard output, where the results go. So standard output is
        # redirected to standard error while the connection is open.
        self._cleanup.enter_context(contextlib.redirect_stdout(sys.stderr))
        self._cleanup.callback(ray.shutdown)

    def ask(self, remote: Any, *arguments: object, deadline: float) -> Any:
        """Calls a remote function that returns an `Answer`. Returns its result or raises its error.

        `deadline` is a value of `time.monotonic()`.
        """
        with self.calling():
            reference = remote.remote(*arguments)
            # Wait in short steps, so that `close` can interrupt the wait.
            while True:
                ready, _ = ray.wait([reference], timeout=POLL_S)
                if ready or time.monotonic() >= deadline:
                    break
                self._require_open()
            # Past the deadline, this raises `GetTimeoutError`.
            result, error = ray.get(reference, timeout=GET_DEADLINE_S)
        if error:
            raise error
        return result

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._running_calls)
        self._cleanup.close()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Keeps `close` waiting while the block calls Ray. Raises `InterruptedError` if closed."""
        with self._changed:
            self._require_open()
            self._running_calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._running_calls -= 1
                self._changed.notify_all()

    def _require_open(self) -> None:
        if self._closed:
            raise InterruptedError("the run is over")


def compile_batch(batch: Sequence[Recipe], toolchain: str, node_settings: NodeSettings) -> Answer:
    """Compiles a batch on a node, provided that the node has the driver's toolchain."""
    try:
        node_settings.apply()
        node_toolchain = batch[0].toolchain()
        if node_toolchain != toolchain:
            raise TuneError(
                f"its toolchain is '{node_toolchain}', and the driver's is '{toolchain}'; give "
                "every node the same one, for instance with TUNE_ROCM=pinned and TUNE_CK=pinned"
            )
        outcome: Compiled | Failure = _compiler()(batch)
    except TuneError as error:
        return None, TuneError(f"node {socket.gethostname()}: {error}")
    return outcome, None


def look_for_gpu() -> Answer:
    return has_gpu(), None


class RunnerActor:
    """Hosts one GPU's runner. Kernels run in a worker process, so a crash spares the actor."""

    def __init__(self, open_bench: OpenBench, node_settings: NodeSettings) -> None:
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._out_of_order: dict[int, object] = {}
        self._next_number = 0
        self._lock = threading.Lock()
        self._gpu_id = ray.get_gpu_ids()[0]
        arguments = open_bench, node_settings
        threading.Thread(target=self._run_runner, args=arguments, daemon=True).start()

    def label(self) -> Answer:
        return f"GPU {self._gpu_id} of {ray.util.get_node_ip_address()}", None

    def deliver(self, number: int, message: object) -> None:
        """Queues messages in the order of their numbers, as Ray's calls may arrive in any order."""
        with self._lock:
            self._out_of_order[number] = message
            while self._next_number in self._out_of_order:
                self._inbox.put(self._out_of_order.pop(self._next_number))
                self._next_number += 1

    def collect(self) -> Answer:
        """Waits for the runner's next message, and returns it with any others that are queued."""
        messages = [self._outbox.get()]
        for _ in range(self._outbox.qsize()):
            messages.append(self._outbox.get())
        return messages, None

    def _run_runner(self, open_bench: OpenBench, node_settings: NodeSettings) -> None:
        """Opens the GPU, and serves the driver's messages until the driver stops the runner."""
        try:
            node_settings.apply()
            bench = open_bench(index_of_granted(self._gpu_id, os.environ))
            host(bench, receive=self._inbox.get, send=self._outbox.put)
        except Exception as error:
            self._outbox.put(GpuLostError(f"node {socket.gethostname()}: {error}"))


def _require_listener(address: str) -> None:
    """Checks the address, since Ray retries a wrong one for minutes and ignores an empty one."""
    if address == "auto":
        return
    hostname, _, port = address.rpartition(":")
    if not (hostname and port.isdecimal()) or "/" in hostname:
        raise ValueError("that is not HOST:PORT")
    socket.create_connection((hostname.strip("[]"), int(port)), CONNECT_DEADLINE_S).close()


def _cause(error: Exception) -> str:
    """Returns the last line of an error's message, which in a Ray traceback names the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip()[:300].rstrip(".")


@functools.cache
def _compiler() -> IsolatedCompiler:
    """Returns this Ray worker's compiler process, which later compile tasks reuse."""
    return IsolatedCompiler()
