"""What a backend must say for its kernels to be compiled, cached and shipped."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from typing_extensions import Self


@dataclass(frozen=True)
class Resources:
    """As the compiler reports them; 0 where it does not."""

    registers: int = 0
    spills: int = 0
    lds_bytes: int = 0
    occupancy: int = 0
    """Waves on one SIMD."""


@dataclass(frozen=True)
class Compiled:
    """One file with the kernels of a batch of recipes, and the resources of each."""

    blob: bytes
    resources: Sequence[Resources]


@dataclass(frozen=True)
class Failure:
    message: str
    lasting: bool = True
    """False where the machine was at fault (memory, disk, load), so that it is not cached."""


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
        """A hash of source, flags and target."""

    @abstractmethod
    def toolchain(self) -> str:
        """Names what builds it on this machine. Raises `TuneError` if there are none."""

    @classmethod
    @abstractmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        """Runs in a worker process, which is killed if it hangs."""

    def draft(self) -> Self:
        """A build of nearly the same speed that compiles sooner, or else this one.

        A search may screen a draft, but no row, export or dispatched call ever uses one.
        """
        return self

    @property
    def batch_key(self) -> Hashable:
        """Recipes that share it can be compiled together."""
        return self.digest

    @property
    def batch_order(self) -> tuple[object, ...]:
        """Recipes with a longer common start share more of their compile."""
        return ()

    @property
    def batch_limit(self) -> int:
        return 1

    @property
    def deadline_s(self) -> float:
        return 300

    @property
    def memory_bytes(self) -> int:
        return 2**29


def content_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def build_id(builds: Sequence[Build]) -> str:
    """Kept with a row, so that dispatch knows whether it holds the build that was timed."""
    return _short_id((build.digest, build.toolchain) for build in builds)


def recipes_id(recipes: Sequence[Recipe]) -> str:
    """The `build_id` that compiling these here would give."""
    return _short_id((recipe.digest, recipe.toolchain()) for recipe in recipes)


def _short_id(keys: Iterable[tuple[str, str]]) -> str:
    return content_hash(*keys)[:12]
