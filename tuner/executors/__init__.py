"""Executors say where the work runs: a process for each compile slot, and a runner for each GPU."""

from collections.abc import Sequence
from typing import Protocol

from tuner.build.builder import Compile
from tuner.executors.link import Link


class Executor(Protocol):
    @property
    def compilers(self) -> Sequence[Compile]:
        """One for each compile that may run at a time."""

    @property
    def memory_bytes(self) -> int:
        """What the compiles may use between them."""

    def open_gpus(self) -> Sequence[Link]:
        """Starts a runner process for each GPU. There are none where there is no GPU.

        Raises:
            TuneError: There is a GPU, and torch or Ray cannot use it.
        """

    def close(self) -> None:
        """Ends every process that it started."""
