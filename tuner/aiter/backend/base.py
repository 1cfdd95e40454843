"""A rival whose one candidate is whatever the installed AITER runs, assembly included."""

import contextlib
import functools
import importlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tuner.aiter.install import installed
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch, P, Role
from tuner.kernels.library import LibraryFamily

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

CANDIDATE = Candidate("aiter", "public_op")
# The row that AITER picks may split K, and adds its parts in the output's precision.
MAX_ROUNDINGS = 16


@functools.cache
def is_installed() -> bool:
    return installed() is not None


class AiterFamily(LibraryFamily[P]):
    backend, kernel = CANDIDATE[:2]
    role = Role.RIVAL
    discovers = True

    def serves(self, problem: P, device: Device) -> bool:
        return device.architecture.vendor == "amd" and is_installed() and self.takes(problem)

    @abstractmethod
    def takes(self, problem: P) -> bool: ...

    @abstractmethod
    def call(self, aiter: Any, problem: P, gfx: str) -> Launch:
        """The op as a server calls it."""

    def load(self, problem: P, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]) -> Launch:
        call = functools.cache(
            lambda: self.call(importlib.import_module("aiter"), problem, gpu.device.gfx)
        )

        def launch(*arguments: Any) -> Any:
            try:
                return call()(*arguments)
            except (Exception, SystemExit) as error:  # AITER asserts, and exits on a failed build
                raise RuntimeError(f"AITER: {type(error).__name__}: {error}") from None

        return launch

    def discover(self, problem: P, gpu: "Gpu", inputs: Sequence[Any]) -> list[Candidate]:
        """AITER compiles in its first call, and discovery has a longer deadline than a check."""
        with contextlib.suppress(RuntimeError):  # the check meets it again, and reports it
            self.load(problem, gpu, CANDIDATE, ())(inputs[0].new_empty, *inputs)
        return []

    def roundings(self, problem: P, candidate: Candidate) -> int:
        return MAX_ROUNDINGS
