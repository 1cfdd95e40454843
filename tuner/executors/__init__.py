"""Executors say where the work runs: a process for each compile slot, and a runner for each GPU."""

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

# A thread that has an answer from the GPU waits this long for the GIL while another thread ranks
# candidates. Python's default of 5 ms is as long as a whole check.
THREAD_SWITCH_S = 0.0002


class Link(ABC):
    """The driver's end of the connection to one GPU's runner.

    Messages arrive in order. The first is the function that the runner is to call; see `host`.
    """

    shares_files = True
    """Whether the runner can open the driver's files."""

    @abstractmethod
    def send(self, message: object) -> None:
        """Sends without waiting. If the runner is lost, the next `receive` says so."""

    @abstractmethod
    def receive(self) -> Any:
        """Waits for the runner's next message, and raises `GpuLostError` if it has ended."""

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
        if isinstance(greeting := self._greeting, Exception):
            raise greeting
        return greeting

    @property
    def card(self) -> Card:
        return self.description[0]

    @functools.cached_property
    def _greeting(self) -> tuple[Card, int] | Exception:
        greeting: tuple[Card, int] | Exception = self.receive()
        return greeting


class Executor(Protocol):
    """Provides the cores and GPUs of one machine or of a cluster."""

    @property
    def compilers(self) -> Sequence[Compile]:
        """Returns one compile function for each compile that may run at a time."""

    @property
    def memory_bytes(self) -> int:
        """The memory that the compiles may use between them."""

    def open_gpus(self) -> Sequence[Link]:
        """Starts a runner process for each GPU, and returns the links to them, if any.

        Raises:
            TuneError: There is a GPU, and torch or Ray cannot use it.
        """

    def close(self) -> None:
        """Ends every process that this executor started."""


def host(bench: IsolatedBench, receive: Receive, send: Send) -> None:
    """Sends the driver a description of the GPU, and calls the function that it sends back."""
    sys.setswitchinterval(THREAD_SWITCH_S)
    try:
        send(bench.description)
    except (TuneError, GpuLostError) as error:
        send(error)
    else:
        serve = receive()
        serve(bench, receive, send)
