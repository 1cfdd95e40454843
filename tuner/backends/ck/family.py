"""Defines `CkFamily`, the base class of every family of CK kernels.

A family is the kernels that one Jinja template gives, such as CK's block-scale GEMM. The base class
has two jobs:

- It renders a kernel's template into a recipe, which is the kernel's source and compiler flags.
- It chooses the family's toolchain, which is a compiler and a CK. The user's own toolchain is
  preferred if it passes a probe, a trial compile of a few small kernels. The fallback is the pinned
  toolchain, which `tune` downloads.

`k` holds a kernel's tuning parameters, or numpy columns of them for many kernels (a `Grid`).
"""

import functools
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tuner.backends.ck import like_aiter, recipe, toolchain
from tuner.backends.ck.probing import ProbeResult, probe
from tuner.backends.ck.recipe import CkRecipe
from tuner.backends.ck.releases import CkChange
from tuner.backends.ck.toolchain import Toolchain
from tuner.build.recipe import Recipe
from tuner.devices import Device, describe
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import P
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, Rules, apply_rules
from tuner.kernels.space import TILE_AXES, Space
from tuner.ops import OPS
from tuner.ops.problem import Problem

logger = logging.getLogger("tuner")
# While one thread probes a toolchain, the others wait for its result and do not probe again.
_probing = threading.Lock()


class Choice(NamedTuple):
    """The toolchain that builds a family."""

    toolchain: Toolchain
    misfit: str = ""
    """Why the user's own compiler or CK cannot build the family, or "" if nothing was rejected."""
    takes_shortcuts: bool = True
    """Whether the builds use the header edits in `shortcuts.py`, which shorten a compile."""


class CkFamily(GeneratedFamily[P]):
    """A family whose kernels come from one template under `instances/ck`."""

    backend = "ck"
    template: ClassVar[str]
    aiter_module: ClassVar[like_aiter.Module] = like_aiter.Module()
    """The C++ module in which AITER builds this family's kernels. Its name is empty if none does.

    Our builds copy that module's flags and padding, so that we time the code that AITER will run.
    """
    examples: ClassVar[tuple[Problem, ...]]
    """The probe's problems. They are small, and cover each part of the template that may break."""
    flaws: ClassVar[tuple[CkChange, ...]] = ()
    """The differences from the pinned CK that would make this family give wrong results.

    A user's CK that has one of them is not used for the family.
    """

    def flags(self, device: Device) -> tuple[str, ...]:
        """Returns the family's extra compiler flags: AITER's inlining flags, if AITER builds it."""
        return recipe.INLINE_FLAGS if self.aiter_module.name else ()

    def needs(self, k: Any, problem: P) -> Iterator[tuple[CkChange, Any]]:
        """Yields each feature that some kernels need but the pinned CK lacks, with their mask.

        An example is split-K in the block-scale GEMM, which only a newer CK has.
        """
        yield from ()

    def tile_sizes(self, k: Grid, problem: P) -> tuple[Any, ...]:
        """Returns each kernel's `block_m`, `block_n`, `block_k`, `m_repeat` and `n_repeat`.

        A wave repeats the matrix instruction `m_repeat` x `n_repeat` times. `TILE_AXES` maps CK's
        names for the five sizes, such as `MPerBlock`, to ours. A family without a GEMM's tile, such
        as the norms, returns an empty tuple.
        """
        return ()

    def tile_axes(self, k: Grid, problem: P) -> dict[str, Any]:
        """Returns the kernels' tile sizes under our names, by which `--space` filters them."""
        sizes = zip(TILE_AXES.values(), self.tile_sizes(k, problem), strict=False)
        return super().tile_axes(k, problem) | dict(sizes)

    def tile_columns(self, problem: P, candidate: Candidate) -> dict[str, int]:
        """Returns one kernel's tile sizes under CK's names, such as `{"MPerBlock": 64, ...}`."""
        with np.errstate(divide="ignore"):  # a kernel name from a table may have a size of 0
            sizes = self.tile_sizes(self.grid_of(problem, [candidate]), problem)
        return {name: int(size[0]) for name, size in zip(TILE_AXES, sizes, strict=False)}

    def toolchain_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields a reason and a mask of the passing kernels for each feature that CK lacks."""
        for change, is_needed in self.needs(k, problem):
            if np.any(is_needed) and not self._toolchain_has(change, device.gfx):
                yield recipe.lacking(change), np.logical_not(is_needed)

    def render(
        self,
        problem: P,
        device: Device,
        candidate: Candidate,
        arguments: dict[str, Any],
        order: tuple[object, ...],
    ) -> list[Recipe]:
        """Returns the recipe that the template's `kernel` macro gives for `arguments`.

        `order` is a sort key. Kernels that are close in that order are compiled in one batch.
        """
        needs = self.needs(self.parameters(problem, candidate), problem)
        rendered = CkRecipe.render(type(self), self.template, device.gfx, arguments)
        return [
            replace(
                rendered,
                flags=(*rendered.flags, *self.flags(device)),
                order=order,
                needs=tuple(change for change, is_needed in needs if is_needed),
                aiter_module=self.aiter_module.name,
                aiter_pads=problem.dtype in self.aiter_module.padded,
                threads=int(arguments["k"].threads) if rendered.uses_classic_ck else 0,
                elements=_elements_per_step(arguments["k"]) if rendered.uses_classic_ck else 0,
            )
        ]

    def smallest(self, problem: P, device: Device, min_repeats: int = 1) -> Candidate:
        """Returns the valid candidate with the smallest tile, which is quick to compile.

        If the family has `m_repeat` and `n_repeat`, which CK calls `MXdlPerWave` and `NXdlPerWave`,
        the candidate has at least `min_repeats` of each.
        """
        k, _ = self.kernels(problem, device, Space())  # the default kernels that fit the device
        k = k.assign(split_k=1)
        is_valid, _ = apply_rules(self.shape_and_split_rules(k, problem, device), (len(k),))
        k = k[is_valid]
        tile_sizes = self.tile_sizes(k, problem)
        if tile_sizes:
            _, _, _, m_repeat, n_repeat = tile_sizes
            k = k[np.minimum(m_repeat, n_repeat) >= min_repeats]
        volumes = np.prod([k.columns[name] for name in self.tile_fields], axis=0)
        smallest_index = volumes.argmin()
        (kernel,) = k[[smallest_index]].records()  # that kernel's parameters, as a dict
        return Candidate(self.backend, self.names(problem).format(kernel))

    @classmethod
    def choice(cls, gfx: str) -> Choice:
        """Returns the first toolchain that can build this family.

        The order is the user's compiler with the user's CK, then the user's compiler with the
        pinned CK, and then the pinned compiler with the pinned CK.

        Raises:
            TuneError: If a pinned part is needed and cannot be fetched, or the machine cannot
                finish a compile.
        """
        with _probing:
            return _choose(cls, gfx)

    def _toolchain_has(self, change: CkChange, gfx: str) -> bool:
        """Returns whether the user's CK has the feature, and is the CK that builds this family."""
        # The cheap test comes first, because `choice` may download a toolchain and compile a probe.
        return change in toolchain.own_changes() and self.choice(gfx).toolchain.own_ck

    def try_toolchain(self, tried: Toolchain, gfx: str) -> ProbeResult:
        """Finds out whether the toolchain `tried` can build this family."""
        if not (tried.own_ck or tried.own_compiler):
            return ProbeResult(takes_shortcuts=True)  # the tests cover the pinned toolchain
        for flaw in self.flaws:
            if flaw in tried.changes:
                return ProbeResult(f"the CK in {tried.includes[0]} {flaw.meaning}")
        return probe(tried, self.probe_recipes(gfx))

    def probe_recipes(self, gfx: str) -> list[CkRecipe]:
        """Returns the recipe of a small kernel for each of the family's `examples`."""
        device = describe(gfx, cu_num=1)
        examples: Any = self.examples
        recipes = []
        for index, problem in enumerate(examples):
            # With one repeat, a wave's offsets into its tile are all 0, which would hide a wrong
            # offset. So the first example gets at least 2 x 2 repeats.
            candidate = self.smallest(problem, device, min_repeats=2 if index == 0 else 1)
            recipes.append(self.recipes(problem, device, candidate)[0])
        return [each for each in recipes if isinstance(each, CkRecipe)]


def _elements_per_step(k: Any) -> int:
    """Counts the values that a thread loads and multiplies in one K step of a classic CK kernel.

    Classic CK is the `ck/` headers, as opposed to CK Tile. Its compile time grows with this count.
    """
    loaded = (k.block_m + k.block_n) * k.block_k // k.threads
    # A wave reads a fragment of A for each `m_repeat`, and a fragment of B for each `n_repeat`. It
    # then multiplies every A fragment by every B fragment, and each product counts as two more.
    fragments = k.m_repeat + k.n_repeat + 2 * k.m_repeat * k.n_repeat
    # `xdl` is the side of the matrix instruction. A fragment has `xdl` x `block_k` values, which a
    # wave's 64 threads share.
    return int(loaded + fragments * k.block_k * k.xdl // 64)


@functools.cache
def _choose(family_class: type[CkFamily[Any]], gfx: str) -> Choice:
    """Returns the first toolchain that passes the probe, and warns if an earlier one failed."""
    family, misfits = family_class(), []
    for tried in toolchain.in_order():
        result = family.try_toolchain(tried, gfx)
        if not result.misfit:
            break
        misfits.append(result.misfit)
    reason = "; ".join(dict.fromkeys(misfits))  # without duplicates
    if reason:
        logger.warning("%s is built with %s, since %s", family.title, tried.describe(), reason)
    return Choice(tried, reason, result.takes_shortcuts)


def families_on(device: Device) -> list[CkFamily[Any]]:
    """Returns the CK families, of all ops, that can run on a device."""
    runnable = []
    for op in OPS:
        for family in registry.families_of(op, CkFamily.backend):
            if not isinstance(family, CkFamily):
                continue  # a whole MoE layer, whose stages are listed as a family of their own
            if family in registry.families_for(family.examples[0], device, [family.backend]):
                runnable.append(family)
    return runnable
