"""Tries a user's own compiler or CK on a few small kernels, before `family.py` relies on it.

Such a trial is a probe, and is made once for each family of kernels. The probe also tests the
shortcuts, which are our edits to CK's headers that shorten a compile (see `shortcuts.py`). The
shortcuts are used only if they leave the machine code unchanged.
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
    """Builds the kernels without and with the shortcuts, and compares the machine code.

    Both builds are cached, so a later run compiles nothing.

    Raises:
        TuneError: If the machine stopped the compiler, which says nothing about the toolchain.
    """
    cache, first = KernelCache(), batch[0]
    # A mode is one of the two builds: "plain" or "shortcuts".
    keys = {"plain": _cache_key(batch, with_shortcuts=False)}
    # The shortcuts edit only the `ck/` headers, so CK Tile's kernels need only the plain build.
    if first.uses_classic_ck:
        keys["shortcuts"] = _cache_key(batch, with_shortcuts=True)
    outcomes = {mode: cache.get(key.digest, tools.name) for mode, key in keys.items()}

    def build(mode: str) -> Build | Failure:
        outcome = build_library(tools, batch, with_shortcuts=mode == "shortcuts")
        if isinstance(outcome, Compiled):
            # The whole library is cached as one entry, and a probe needs no register counts.
            outcome = Compiled(outcome.blob, [Resources()])
        return cache.put([keys[mode]], tools.name, outcome)[0]

    uncached_modes = [mode for mode, outcome in outcomes.items() if not outcome]
    if uncached_modes:
        # First build a kernel without CK, to test the compiler alone. A failure here is not cached:
        # the cache is keyed by the toolchain's name, which may stay the same when ROCm is repaired.
        error = _error_of(build_library(tools, [first.without_ck()]))
        if error:
            return ProbeResult(f"{tools.clang} builds no kernel: {error}")
        with ThreadPoolExecutor() as threads:
            outcomes.update(zip(uncached_modes, threads.map(build, uncached_modes), strict=True))
    plain, with_shortcuts = outcomes["plain"], outcomes.get("shortcuts")
    if not isinstance(plain, Build):
        return ProbeResult(f"the CK in {tools.includes[0]} does not compile it: {_error_of(plain)}")
    if not isinstance(with_shortcuts, Build):
        return ProbeResult(takes_shortcuts=False)
    plain_code = machine_code(plain.file.read_bytes())
    shortcuts_code = machine_code(with_shortcuts.file.read_bytes())
    return ProbeResult(takes_shortcuts=plain_code == shortcuts_code)


def _cache_key(batch: Sequence[CkRecipe], *, with_shortcuts: bool) -> CkRecipe:
    """Returns a recipe that is never compiled, whose digest identifies this build of the batch.

    The cache stores results by recipe, so a whole batch needs one recipe to be stored under.
    """
    headers_version = headers.version(shortcuts.EDITS) if with_shortcuts else "plain"
    digests = [recipe.digest for recipe in batch]
    return replace(batch[0], body=content_hash(headers_version, *digests))


def _error_of(outcome: Compiled | Build | Failure | None) -> str:
    """Returns the compiler's error, or "" on success. Raises if the machine was at fault."""
    if not isinstance(outcome, Failure):
        return ""
    if not outcome.lasting:
        raise TuneError(f"a trial compile was stopped ({outcome.message}); free memory and disk")
    return outcome.message
