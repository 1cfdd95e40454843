"""Tries a user's own compiler or CK on a few small kernels before a family is built with it.

The probe also tests the shortcuts, which are our edits to CK's headers that shorten a compile (see
`shortcuts.py`). They are used only if they leave the machine code unchanged.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from tuner.backends.ck import headers, shortcuts
from tuner.backends.ck.code_object import machine_code
from tuner.backends.ck.recipe import CkRecipe, build_library
from tuner.backends.ck.toolchain import Toolchain
from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, Compiled, Failure, Resources, content_hash
from tuner.errors import TuneError


class ProbeResult(NamedTuple):
    """Says whether a toolchain built a family's probe kernels, and if shortcuts are safe."""

    misfit: str = ""
    """Why the toolchain cannot build the family. It is empty if the toolchain can."""
    takes_shortcuts: bool = False
    """Whether the shortcuts gave the same machine code as the plain build."""


def probe(tools: Toolchain, batch: Sequence[CkRecipe]) -> ProbeResult:
    """Builds the kernels plainly and with the shortcuts, and compares. Both builds are cached.

    Raises:
        TuneError: If the machine stopped the compiler, which says nothing about the toolchain.
    """
    cache, first = KernelCache(), batch[0]
    ways = (False, True) if first.uses_classic_ck else (False,)
    labels = {way: _label(batch, with_shortcuts=way) for way in ways}
    known = {way: cache.get(label.digest, tools.name) for way, label in labels.items()}

    def build(with_shortcuts: bool) -> Build | Failure:
        outcome = build_library(tools, batch, with_shortcuts=with_shortcuts)
        if isinstance(outcome, Compiled):
            outcome = Compiled(outcome.blob, [Resources()])
        return cache.put([labels[with_shortcuts]], tools.name, outcome)[0]

    if absent := [way for way in ways if not known[way]]:
        # First build a kernel without CK, to test the compiler alone. A failure is not cached,
        # because repairing a ROCm install need not change the toolchain's name, which is the key.
        if error := _error_of(build_library(tools, [first.without_ck()])):
            return ProbeResult(f"{tools.clang} builds no kernel: {error}")
        with ThreadPoolExecutor() as threads:
            known.update(zip(absent, threads.map(build, absent), strict=True))
    plain, quick = known[False], known.get(True)
    if not isinstance(plain, Build):
        return ProbeResult(f"the CK in {tools.includes[0]} does not compile it: {_error_of(plain)}")
    if not isinstance(quick, Build):
        return ProbeResult()
    is_same = machine_code(plain.file.read_bytes()) == machine_code(quick.file.read_bytes())
    return ProbeResult(takes_shortcuts=is_same)


def _label(batch: Sequence[CkRecipe], *, with_shortcuts: bool) -> CkRecipe:
    """Returns a stand-in recipe, whose digest is the cache key for this build of the batch."""
    way = headers.version(shortcuts.EDITS) if with_shortcuts else "plain"
    return replace(batch[0], body=content_hash(way, *(recipe.digest for recipe in batch)))


def _error_of(outcome: Compiled | Build | Failure | None) -> str:
    if not isinstance(outcome, Failure):
        return ""
    if not outcome.lasting:
        raise TuneError(f"a trial compile was stopped ({outcome.message}); free memory and disk")
    return outcome.message
