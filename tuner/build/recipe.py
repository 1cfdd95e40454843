"""Defines `Recipe`, which each backend subclasses to have its kernels compiled and cached.

A recipe says what to compile for one kernel, and a build is the compiled file in the cache. A batch
is a few recipes that are compiled into one file. A toolchain is the compiler with the libraries
that the kernel includes, and is identified by a name such as `flydsl-0.5.0`.
"""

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
    """Whether a retry would fail too, so the failure is cached. A full disk is not lasting."""


@dataclass(frozen=True)
class Build:
    """A recipe's compiled kernel, in the cache."""

    digest: str
    toolchain: str
    file: Path
    resources: Resources


class Recipe(ABC):
    """Everything that determines one kernel's machine code. Subclasses are frozen dataclasses."""

    runs_without_toolchain: ClassVar[bool] = False
    """Whether a build can be loaded on a machine that lacks the toolchain that compiled it."""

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
        """Compiles a batch. This method runs in a child process, which is killed if it hangs."""

    @property
    def batch_key(self) -> Hashable:
        """Recipes with the same key can be compiled in one file."""
        return self.digest

    @property
    def batch_order(self) -> tuple[object, ...]:
        """A key by which the builder picks similar recipes for a batch.

        For example, `("fp8", 128, 256)` is batched with `("fp8", 128, 64)` in preference to
        `("fp8", 64, 256)`. The longer the common prefix, the more work the compiler can share.
        """
        return ()

    @property
    def batch_limit(self) -> int:
        """The most recipes that one file may hold."""
        return 1

    @property
    def compile_s(self) -> float:
        """The compile's rough CPU time, used to plan the queue and to forecast a run's length."""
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
    """Returns the id of a kernel's builds, which is stored in the kernel's row of a table.

    By comparing ids, dispatch can tell whether it is about to run the builds that were timed.
    """
    return _short_id((build.digest, build.toolchain) for build in builds)


def recipes_id(recipes: Sequence[Recipe]) -> str:
    """Returns the `build_id` that compiling these recipes on this machine would give."""
    return _short_id((recipe.digest, recipe.toolchain()) for recipe in recipes)


def _short_id(keys: Iterable[BuildKey]) -> str:
    return content_hash(*keys)[:12]
