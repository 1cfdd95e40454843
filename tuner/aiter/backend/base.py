"""Defines the base classes of the families that call AITER's public op.

`Rival` lets AITER choose the kernel, and `OwnKernels` makes it run a candidate's kernel.
"""

import contextlib
import functools
import importlib
import importlib.util
import io
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tuner import csvfile
from tuner.aiter import formats, limits
from tuner.aiter.backend import worker
from tuner.aiter.formats import Format
from tuner.aiter.install import installed, why_not_exportable
from tuner.aiter.inventory import Inventory, inventory_of
from tuner.aiter.own_kernels import BACKEND, kernels_of, parse_moe
from tuner.aiter.ranking import Ranker, Scored
from tuner.aiter.rows import STAGE_JOINER
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Launch, P, Ranked, Ranking, Role
from tuner.kernels.library import LibraryFamily, library_estimate_us
from tuner.kernels.space import Space
from tuner.ops import schemes
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

RIVAL = Candidate(BACKEND, "public_op")
# AITER's kernel may split K and add the parts in the output's precision, so allow for that.
MAX_ROUNDINGS = 16

Patches = list[tuple[Any, str, Any]]
"""Each patch is an object, an attribute's name, and the value that it has during a call."""


class ThroughAiter(Family[P]):
    """A family whose launch is the call that a server makes."""

    backend = BACKEND

    @abstractmethod
    def call(self, problem: P, gfx: str) -> Launch:
        """Imports AITER, and returns a function that calls its op as a server does."""

    def serves(self, problem: P, device: Device) -> bool:
        return not why_not_exportable(problem, device)

    def why_unavailable(self, *, named: bool = False) -> str | None:
        return None if installed() else "AITER is not installed; name a checkout with --aiter"

    def patches(self, problem: P, device: Device, candidate: Candidate) -> Patches:
        """Returns the changes to AITER's Python that make it run the candidate."""
        return []

    @contextlib.contextmanager
    def watching(self, problem: P, candidate: Candidate) -> Iterator[None]:
        """Wraps each launch, and raises if AITER ran a kernel other than the candidate."""
        yield

    def load(self, problem: P, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]) -> Launch:
        with _as_runtime_error():
            worker.enter_overlay(inventory(gpu.device).install, gpu.device)
            call = self.call(problem, gpu.device.gfx)
            patches = self.patches(problem, gpu.device, candidate)

        def launch(*arguments: Any) -> Any:
            with _as_runtime_error(), patched(patches), self.watching(problem, candidate):
                return call(*arguments)

        return launch

    def roundings(self, problem: P, candidate: Candidate) -> int:
        return MAX_ROUNDINGS


class Rival(ThroughAiter[P], LibraryFamily[P]):
    """Runs whichever kernel the installed AITER chooses today, which an export has to beat."""

    kernel = RIVAL.kernel
    role = Role.RIVAL

    def objection(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        return why_not_exportable(problem, device, installed())

    def prepare(self, problem: P, gpu: "Gpu", inputs: Sequence[Any]) -> None:
        self.load(problem, gpu, RIVAL, ())(inputs[0].new_empty, *inputs)


class OwnKernels(ThroughAiter[P]):
    """Runs any of AITER's own kernels, by making the public op's lookup return a row for it."""

    def __init__(self) -> None:
        self._prepared: set[object] = set()

    @abstractmethod
    def override_lookup(
        self, module: Any, problem: P, device: Device, row: dict[str, Any]
    ) -> Patches:
        """Returns the patches that make the lookup in the op's `module` return `row`."""

    def rank(self, problem: P, device: Device, space: Space, limit: int | None) -> Ranking:
        if cause := self.why_unavailable():
            return Ranking([], 0, Counter([cause]))
        scored, rejected = _ranked(inventory(device), device, problem)
        if space.kernels is not None:
            scored = [(score, c) for score, c in scored if _is_named(c, space.kernels)]
        if space.deterministic:
            return Ranking([], 0, Counter({"not deterministic": len(scored)}))
        # The ranker's scores give an order but no times. Since the entries have no tile, a race
        # simply times the first ones.
        estimate_us = library_estimate_us(problem, device)
        entries = [Ranked(candidate, estimate_us) for _, candidate in scored[:limit]]
        return Ranking(entries, len(scored), rejected)

    def objection(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        return limits.why_refused(problem, device, candidate, installed())

    def is_deterministic(self, problem: P, candidate: Candidate) -> bool:
        return False  # AITER does not say which of its kernels add atomically

    def patches(self, problem: P, device: Device, candidate: Candidate) -> Patches:
        import pandas

        format = format_of(problem)
        cells = inventory(device).cells(problem, candidate)
        # The cells go through pandas, so that they get the same types as in AITER's own loader.
        (row,) = pandas.read_csv(io.StringIO(csvfile.render(list(cells), [cells]))).to_dict(
            "records"
        )
        module = importlib.import_module(format.op.module)
        return self.override_lookup(module, problem, device, {str(k): v for k, v in row.items()})

    @contextlib.contextmanager
    def watching(self, problem: P, candidate: Candidate) -> Iterator[None]:
        with worker.refusing_fallbacks():
            yield
        for kernel in kernels_of(candidate):
            if isinstance(problem, Moe) and kernel.name.startswith(formats.MOE.ck_prefix):
                worker.require_moe_kernel(problem, kernel.name)

    def prepare(self, problem: P, gpu: "Gpu", inputs: Sequence[Any]) -> None:
        """Calls one kernel of each module, so that AITER compiles it before anything is timed."""
        for _, candidate in _ranked(inventory(gpu.device), gpu.device, problem)[0]:
            if (key := (problem.kind, modules_of(candidate))) not in self._prepared:
                self._prepared.add(key)
                with contextlib.suppress(RuntimeError, OSError):  # the check will report this error
                    self.load(problem, gpu, candidate, ())(inputs[0].new_empty, *inputs)


def modules_of(candidate: Candidate) -> tuple[object, ...]:
    """Returns a key that is equal for candidates which AITER compiles into the same modules."""
    return tuple((kernel.generator, kernel.is_split_stage) for kernel in kernels_of(candidate))


def _is_named(candidate: Candidate, names: Collection[str]) -> bool:
    """Returns whether `names` has the candidate, in our tables' spelling or in AITER's."""
    aiters_name = STAGE_JOINER.join(kernel.name for kernel in kernels_of(candidate))
    return candidate.kernel in names or aiters_name in names


def inventory(device: Device) -> Inventory:
    """Returns the kernels that the installed AITER has for the device."""
    install = installed()
    assert install
    return inventory_of(install, device.gfx)


def format_of(problem: Problem) -> Format:
    format = formats.format_of(problem)
    assert format
    return format


@contextlib.contextmanager
def patched(patches: Patches) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def remembered(tensor: Any, make: Callable[[], Any]) -> Any:
    """Returns the result of `make`, which is cached on `tensor`.

    A server prepares its weights only once, so that work must not be timed.
    """
    if not hasattr(tensor, "for_aiter"):
        tensor.for_aiter = make()
    return tensor.for_aiter


@contextlib.contextmanager
def _as_runtime_error() -> Iterator[None]:
    """Turns AITER's exceptions into a `RuntimeError` that names AITER.

    Faults of the machine pass through unchanged, so that no kernel is blamed for them.
    """
    import torch

    try:
        yield
    except (torch.OutOfMemoryError, OSError):
        raise
    except (Exception, SystemExit) as error:  # AITER asserts, and some releases exit
        raise RuntimeError(f"AITER: {type(error).__name__}: {error}") from None


_ranker = functools.cache(Ranker)


@functools.lru_cache(maxsize=32)
def _ranked(found: Inventory, device: Device, problem: Problem) -> tuple[Scored, Counter[str]]:
    if cause := why_not_exportable(problem, device, found.install):
        return [], Counter([cause])
    scored, rejected = _ranker(found, device).rank(problem, format_of(problem))
    if "nt" in found.install.columns(format_of(problem)):
        scored = [(score, twin) for score, c in scored for twin in _with_each_nt(problem, c)]
    if not importlib.util.find_spec("flydsl"):  # AITER would silently ignore a FlyDSL row
        usable = [item for item in scored if "flydsl" not in item[1].kernel]
        return usable, rejected + Counter({"FlyDSL is not installed": len(scored) - len(usable)})
    return scored, rejected


def _with_each_nt(problem: Problem, candidate: Candidate) -> list[Candidate]:
    """Returns the candidate, and its twin with `nt` = 1 if it has a stage that reads that column.

    Only CK's block-scale MoE stages have a variant with non-temporal loads.
    """
    layer = parse_moe(candidate.kernel)
    if not (layer and isinstance(problem, Moe) and problem.scheme == schemes.FP8_BLOCK):
        return [candidate]
    if not any(stage.name.startswith(formats.MOE.ck_prefix) for stage in layer.stages):
        return [candidate]
    return [candidate, layer._replace(nt=True).candidate(candidate.split_k)]
