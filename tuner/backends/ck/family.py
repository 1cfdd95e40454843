"""Defines the base of all CK families, which renders recipes and chooses a toolchain for them."""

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
_probing = threading.Lock()  # so that threads wait for one probe


class Choice(NamedTuple):
    """The toolchain that builds a family."""

    toolchain: Toolchain
    misfit: str = ""
    """Why the user's own toolchain was passed over. It is empty if none was."""
    takes_shortcuts: bool = True
    """Whether the builds use `shortcuts.py`, which gives the same machine code sooner."""


class CkFamily(GeneratedFamily[P]):
    """A family whose kernels come from one template under `instances/ck`."""

    backend = "ck"
    template: ClassVar[str]
    aiter_module: ClassVar[like_aiter.Module] = like_aiter.Module()
    examples: ClassVar[tuple[Problem, ...]]
    """Small problems that cover each path of the template that a CK release may break."""
    flaws: ClassVar[tuple[CkChange, ...]] = ()
    """The differences from the pinned CK that would make this family give wrong results."""

    def flags(self, device: Device) -> tuple[str, ...]:
        """Returns the flags that this family adds to the compiler's."""
        return recipe.INLINE_FLAGS if self.aiter_module.name else ()

    def needs(self, k: Any, problem: P) -> Iterator[tuple[CkChange, Any]]:
        """Yields each `CkChange` that some kernels need, with a mask of those kernels."""
        yield from ()

    def tile_sizes(self, k: Grid, problem: P) -> tuple[Any, ...]:
        """Returns a size for each of `TILE_AXES`, or none in a family without a GEMM's tile."""
        return ()

    def tile_axes(self, k: Grid, problem: P) -> dict[str, Any]:
        sizes = zip(TILE_AXES.values(), self.tile_sizes(k, problem), strict=False)
        return super().tile_axes(k, problem) | dict(sizes)

    def tile_columns(self, problem: P, candidate: Candidate) -> dict[str, int]:
        with np.errstate(divide="ignore"):  # a table may name any numbers
            sizes = self.tile_sizes(self.grid_of(problem, [candidate]), problem)
        return {name: int(size[0]) for name, size in zip(TILE_AXES, sizes, strict=False)}

    def toolchain_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        for change, is_needed in self.needs(k, problem):
            if np.any(is_needed) and not self._has(change, device.gfx):
                yield recipe.lacking(change), np.logical_not(is_needed)

    def render(
        self,
        problem: P,
        device: Device,
        candidate: Candidate,
        arguments: dict[str, Any],
        order: tuple[object, ...],
    ) -> list[Recipe]:
        """Returns the recipe that the template's `kernel` macro gives for `arguments`."""
        needs = self.needs(self.parameters(problem, candidate), problem)
        plain = CkRecipe.render(type(self), self.template, device.gfx, arguments)
        return [
            replace(
                plain,
                flags=(*plain.flags, *self.flags(device)),
                order=order,
                needs=tuple(change for change, is_needed in needs if is_needed),
                aiter_module=self.aiter_module.name,
                aiter_pads=problem.dtype in self.aiter_module.padded,
                elements=_elements(arguments["k"]) if plain.uses_classic_ck else 0,
            )
        ]

    def smallest(self, problem: P, device: Device, min_repeats: int = 1) -> Candidate:
        """Returns the valid candidate with the smallest tile, which is quick to compile.

        `min_repeats` is the least `MXdlPerWave` and `NXdlPerWave`, in a family that has them.
        """
        k = self.kernels(problem, device, Space())[0].assign(split_k=1)
        k = k[apply_rules(self.size_rules(k, problem, device), (len(k),))[0]]
        if repeats := self.tile_sizes(k, problem)[-2:]:
            k = k[np.minimum(*repeats) >= min_repeats]
        volumes = np.prod([k.columns[name] for name in self.tile_fields], axis=0)
        (kernel,) = k[[volumes.argmin()]].records()
        return Candidate(self.backend, self.names(problem).format(kernel))

    @classmethod
    def choice(cls, gfx: str) -> Choice:
        """Returns the first toolchain that can build this family.

        The user's own is tried first, then their compiler with the pinned CK, then the pinned
        toolchain.

        Raises:
            TuneError: If a pinned part is needed and cannot be fetched, or the machine cannot
                finish a compile.
        """
        with _probing:
            return _choose(cls, gfx)

    def _has(self, change: CkChange, gfx: str) -> bool:
        # Test the user's CK first, because `choice` may download a toolchain and compile a probe.
        return change in toolchain.own_changes() and self.choice(gfx).toolchain.own_ck

    def try_toolchain(self, tried: Toolchain, gfx: str) -> ProbeResult:
        """Finds out whether the toolchain builds this family. The tests cover the pinned one."""
        if not (tried.own_ck or tried.own_compiler):
            return ProbeResult(takes_shortcuts=True)
        if flaw := next((flaw for flaw in self.flaws if flaw in tried.changes), None):
            return ProbeResult(f"the CK in {tried.includes[0]} {flaw.meaning}")
        return probe(tried, self.probe_recipes(gfx))

    def probe_recipes(self, gfx: str) -> list[CkRecipe]:
        """Returns the recipe of a small kernel for each of the family's `examples`."""
        device = describe(gfx, 1)
        examples: Any = self.examples
        # The first example gets at least 2 x 2 repeats, so that not all of its offsets are 0.
        candidates = [self.smallest(p, device, 2 if p is examples[0] else 1) for p in examples]
        recipes = [self.recipes(p, device, c)[0] for p, c in zip(examples, candidates, strict=True)]
        return [each for each in recipes if isinstance(each, CkRecipe)]


def _elements(k: Any) -> int:
    """Counts the values that a thread of a classic CK kernel loads and multiplies in a K step."""
    loaded = (k.block_m + k.block_n) * k.block_k // k.threads
    operands = k.m_repeat + k.n_repeat + 2 * k.m_repeat * k.n_repeat
    return int(loaded + operands * k.block_k * k.xdl // 64)


@functools.cache
def _choose(kind: type[CkFamily[Any]], gfx: str) -> Choice:
    family, misfits = kind(), []
    for tried in toolchain.in_order():
        result = family.try_toolchain(tried, gfx)
        if not result.misfit:
            break
        misfits.append(result.misfit)
    if reason := "; ".join(dict.fromkeys(misfits)):
        logger.warning("%s is built with %s, since %s", family.title, tried.describe(), reason)
    return Choice(tried, reason, result.takes_shortcuts)


def families_on(device: Device) -> list[CkFamily[Any]]:
    """Returns the CK families that run on a device.

    For each, `choice` gives the toolchain and the reason, and `examples` with `smallest` give
    kernels to try.
    """
    families = (f for op in OPS for f in registry.families_of(op, CkFamily.backend))
    return [
        family
        for family in families
        if isinstance(family, CkFamily)
        and family in registry.families_for(family.examples[0], device, [family.backend])
    ]
