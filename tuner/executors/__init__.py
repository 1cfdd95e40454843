"""Executors say where compiles and timings run."""

from collections.abc import Sequence
from typing import Protocol

from tuner.build.builder import Compile
from tuner.measure.trial import Bench


class Executor(Protocol):
    @property
    def compilers(self) -> Sequence[Compile]:
        """One for each compile that may run at a time."""

    @property
    def memory_bytes(self) -> int:
        """What the compiles may use between them."""

    def benches(self) -> Sequence[Bench]:
        """One for each GPU; none where there is no GPU. A GPU that torch cannot use is an error."""

    def keep_only(self, benches: Sequence[Bench]) -> None:
        """Gives the other GPUs back."""

    def close(self) -> None: ...
