"""Defines what a backend must say for its kernels to be compiled, cached and shipped."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from typing_extensions import Self

BuildKey = tuple[str, str]
"""A recipe's digest and the name of a toolchain. Together they identify a build."""


@dataclass(frozen=True)
class Resources:
    """What a kernel uses of the GPU. A count is 0 where the compiler does not report it."""

    registers: int = 0
    spills: int = 0
    lds_bytes: int = 0
    occupancy: int = 0
    """How many waves fit on one SIMD."""


@dataclass(frozen=True)
class Compiled:
    """One file with the kernels of a batch of recipes, and the resources of each kernel."""

    blob: bytes
    resources: Sequence[Resources]


@dataclass(frozen=True)
class Failure:
    """A compile that gave no kernel."""

    message: str
    lasting: bool = True
    """Whether to cache the failure. It is false if memory, disk or load was at fault."""


@dataclass(frozen=True)
class Build:
    """A recipe's compiled kernel, in the cache."""

    digest: str
    toolchain: str
    file: Path
    resources: Resources


class Recipe(ABC):
    """Everything that shapes one kernel's machine code. Subclasses are frozen dataclasses."""

    runs_without_toolchain: ClassVar[bool] = False
    """Whether a build from another toolchain can be loaded here."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of the source, the flags and the target."""

    @abstractmethod
    def toolchain(self) -> str:
        """Returns the name of this machine's toolchain. Raises `TuneError` if there is none."""

    @classmethod
    @abstractmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        """Compiles a batch. It runs in a worker process, which is killed if it hangs."""

    @property
    def batch_key(self) -> Hashable:
        """Recipes with the same key can be compiled in one file."""
        return self.digest

    @property
    def batch_order(self) -> tuple[object, ...]:
        """A key for batching: recipes whose tuples start alike share more of their compile time."""
        return ()

    @property
    def batch_limit(self) -> int:
        """The most recipes that one file may hold."""
        return 1

    @property
    def compile_s(self) -> float:
        """A rough estimate of the compile's CPU time. It plans the queue and forecasts a run."""
        return 1

    @property
    def deadline_s(self) -> float:
        """The wall time after which the compile counts as hung."""
        return 300

    @property
    def memory_bytes(self) -> int:
        """The memory that is set aside for the compile."""
        return 2**29


def content_hash(*parts: object) -> str:
    """Returns 24 hex digits that identify the `repr` of the parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def build_id(builds: Sequence[Build]) -> str:
    """Returns the id that a row keeps, which tells dispatch if it has the build that was timed."""
    return _short_id((build.digest, build.toolchain) for build in builds)


def recipes_id(recipes: Sequence[Recipe]) -> str:
    """Returns the `build_id` that compiling these recipes on this machine would give."""
    return _short_id((recipe.digest, recipe.toolchain()) for recipe in recipes)


def _short_id(keys: Iterable[BuildKey]) -> str:
    return content_hash(*keys)[:12]
