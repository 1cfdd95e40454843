"""Defines `Executor`, which decides where tuning runs: on this machine, or on a Ray cluster.

The driver is the `tune` command's own process. It compiles through the executor's `compilers`, and
talks to one runner for each GPU through a `Link`. A runner is a process that tunes the shapes that
the driver sends. It runs every kernel in a child process, its worker, so that a crashing kernel
costs only that worker. `local.py` and `ray_cluster.py` have the two executors.
"""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tuner.build.builder import Compile
from tuner.devices import Card
from tuner.errors import TuneError
from tuner.executors.isolated import IsolatedBench
from tuner.measure.trial import GpuLostError

Receive = Callable[[], Any]
Send = Callable[[Any], None]

# A runner tunes several shapes in threads. While one thread ranks kernels, a thread that has an
# answer from the GPU waits up to `THREAD_SWITCH_S` for the GIL. Python's default is 5 ms, which is
# about as long as the whole check of a kernel takes.
THREAD_SWITCH_S = 0.0002


class Link(ABC):
    """The driver's end of the connection to one GPU's runner.

    Messages arrive in order. The runner's first message describes its GPU, and the driver's first
    message is the function that the runner is to call. The function `host` is the runner's end.
    """

    shares_files = True
    """Whether the runner can open the driver's files."""

    @abstractmethod
    def send(self, message: object) -> None:
        """Sends without waiting. If the runner is lost, the next `receive` says so."""

    @abstractmethod
    def receive(self) -> Any:
        """Waits for the runner's next message. Raises `GpuLostError` if the runner has ended."""

    @abstractmethod
    def close(self) -> None:
        """Ends the runner and its worker, which gives the GPU back."""

    @property
    def description(self) -> tuple[Card, int]:
        """Returns the card and its machine's GPU count, after waiting for the worker to start.

        Raises:
            GpuLostError: The worker does not start.
            TuneError: torch cannot use the GPU.
        """
        greeting = self._greeting
        if isinstance(greeting, Exception):
            raise greeting
        return greeting

    @property
    def card(self) -> Card:
        card, _ = self.description
        return card

    @functools.cached_property
    def _greeting(self) -> tuple[Card, int] | Exception:
        """The runner's first message. An error is cached too, as the message comes only once."""
        greeting: tuple[Card, int] | Exception = self.receive()
        return greeting


class Executor(Protocol):
    """Provides the cores and GPUs of one machine or of a cluster."""

    @property
    def compilers(self) -> Sequence[Compile]:
        """Returns one compile function for each compile that may run at a time."""

    @property
    def memory_bytes(self) -> int:
        """The memory that the compiles may use in total."""

    def open_gpus(self) -> Sequence[Link]:
        """Starts a runner process for each GPU, and returns the links to them, if any.

        Raises:
            TuneError: There is a GPU, and torch or Ray cannot use it.
        """

    def close(self) -> None:
        """Ends every process that this executor started."""


def host(bench: IsolatedBench, receive: Receive, send: Send) -> None:
    """Runs in a runner: describes the GPU to the driver, and calls the function sent in reply.

    `bench` checks and times kernels in the runner's worker process.
    """
    sys.setswitchinterval(THREAD_SWITCH_S)
    try:
        send(bench.description)
    except (TuneError, GpuLostError) as error:
        send(error)
    else:
        serve = receive()
        serve(bench, receive, send)
