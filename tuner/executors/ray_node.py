"""What runs on a Ray cluster's nodes. Each function and method returns an `Answer`."""

import functools
import os
import queue
import socket
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuner import settings
from tuner.build.recipe import Compiled, Failure, Recipe
from tuner.errors import TuneError
from tuner.executors.isolated import IsolatedCompiler
from tuner.executors.link import host
from tuner.executors.local import OpenBench, has_gpu
from tuner.measure.trial import GpuLostError

Answer = tuple[Any, Exception | None]
"""A result or an error. Ray would bury a raised error's message in a traceback."""


@dataclass(frozen=True)
class Setup:
    """What describes the run. Other variables, such as paths, describe a machine and stay there."""

    chosen: settings.Settings
    flags: dict[str, str]
    """The user's TUNE_*_FLAGS variables, for compilers."""

    @classmethod
    def of_this_process(cls) -> "Setup":
        ours = (name for name in os.environ if name.startswith("TUNE_"))
        flags = {name: os.environ[name] for name in ours if name.endswith("_FLAGS")}
        return cls(settings.Settings(settings.is_offline(), settings.current().aiter), flags)

    def apply(self) -> None:
        if self.chosen.aiter and not self.chosen.aiter.is_dir():
            raise TuneError(f"--aiter {self.chosen.aiter} must be at that path on every node")
        settings.apply(self.chosen)
        os.environ.update(self.flags)


def compile_batch(batch: Sequence[Recipe], toolchain: str, setup: Setup) -> Answer:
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
    """The runner process of one GPU. Kernels run in its worker, so a crash spares the actor."""

    def __init__(self, open_bench: OpenBench, setup: Setup) -> None:
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._early: dict[int, object] = {}
        self._delivered = 0
        self._lock = threading.Lock()
        threading.Thread(target=self._host, args=(open_bench, setup), daemon=True).start()

    def label(self) -> Answer:
        import ray

        return f"GPU {ray.get_gpu_ids()[0]} of {ray.util.get_node_ip_address()}", None

    def deliver(self, number: int, message: object) -> None:
        """Messages are numbered, since an actor with two threads takes calls in any order."""
        with self._lock:
            self._early[number] = message
            while self._delivered in self._early:
                self._inbox.put(self._early.pop(self._delivered))
                self._delivered += 1

    def collect(self) -> Answer:
        """Waits for the runner's next messages."""
        first = self._outbox.get()
        return [first, *(self._outbox.get() for _ in range(self._outbox.qsize()))], None

    def _host(self, open_bench: OpenBench, setup: Setup) -> None:
        try:
            setup.apply()
            host(open_bench(0), self._inbox.get, self._outbox.put)  # Ray hides the other GPUs
        except Exception as error:
            self._outbox.put(GpuLostError(f"node {socket.gethostname()}: {error}"))


@functools.cache
def _compiler() -> IsolatedCompiler:
    return IsolatedCompiler()
