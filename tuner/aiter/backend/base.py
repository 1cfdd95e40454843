"""Defines the base classes of the kernel families that run through AITER's public ops.

A public op is the function that a server calls, such as `gemm_a8w8_blockscale`. It looks the shape
up in a tuned CSV table, and runs the kernel that the row names. `Rival` leaves that lookup alone,
so it gives the baseline time. `OwnKernels` patches the lookup to return a row that we make up, so
that any kernel that AITER ships can be timed. `gemm.py` and `moe.py` hold the subclasses.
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
# AITER's kernel may split K and add the parts in the output's precision. The correctness check
# therefore allows for the error of this many roundings.
MAX_ROUNDINGS = 16

Patches = list[tuple[Any, str, Any]]
"""Monkey patches, each as (object, attribute name, the attribute's value during a launch)."""


class ThroughAiter(Family[P]):
    """A family that launches its kernels by calling AITER's public op, as a server does."""

    backend = BACKEND

    @abstractmethod
    def call(self, problem: P, gfx: str) -> Launch:
        """Imports AITER, and returns a function that calls the public op for `problem`."""

    def serves(self, problem: P, device: Device) -> bool:
        return not why_not_exportable(problem, device)

    def why_unavailable(self, *, named: bool = False) -> str | None:
        return None if installed() else "AITER is not installed; name a checkout with --aiter"

    def patches(self, problem: P, device: Device, candidate: Candidate) -> Patches:
        """Returns the monkey patches that make AITER run `candidate`."""
        return []

    @contextlib.contextmanager
    def requiring_kernel(self, problem: P, candidate: Candidate) -> Iterator[None]:
        """Wraps each launch, and raises if AITER ran a kernel other than the candidate."""
        yield

    def load(self, problem: P, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]) -> Launch:
        with _as_runtime_error():
            # AITER compiles into an overlay, a private folder, so that its install stays unchanged.
            worker.enter_overlay(inventory(gpu.device).install, gpu.device)
            call = self.call(problem, gpu.device.gfx)
            patches = self.patches(problem, gpu.device, candidate)

        def launch(*arguments: Any) -> Any:
            with _as_runtime_error(), patched(patches), self.requiring_kernel(problem, candidate):
                return call(*arguments)

        return launch

    def roundings(self, problem: P, candidate: Candidate) -> int:
        return MAX_ROUNDINGS


class Rival(ThroughAiter[P], LibraryFamily[P]):
    """Runs the kernel that the installed AITER chooses by itself, which our rows have to beat."""

    kernel = RIVAL.kernel
    role = Role.RIVAL

    def why_invalid(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        return why_not_exportable(problem, device, installed())

    def prepare(self, problem: P, gpu: "Gpu", inputs: Sequence[Any]) -> None:
        """Calls the op once, so that AITER's JIT compiles its module before anything is timed."""
        launch = self.load(problem, gpu, RIVAL, ())
        # A launch takes a function that allocates its outputs, and then the op's inputs.
        launch(inputs[0].new_empty, *inputs)


class OwnKernels(ThroughAiter[P]):
    """Runs any kernel that AITER ships, by making the op's lookup return a row that names it."""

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
        # A score is not a time, so all entries get the same estimate. They also have no features
        # for a guided search to learn from, so the search times them in the order of their scores.
        estimate_us = library_estimate_us(problem, device)
        entries = [Ranked(candidate, estimate_us) for _, candidate in scored[:limit]]
        return Ranking(entries, len(scored), rejected)

    def why_invalid(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        return limits.why_refused(problem, device, candidate, installed())

    def is_deterministic(self, problem: P, candidate: Candidate) -> bool:
        return False  # AITER does not say which of its kernels add atomically

    def patches(self, problem: P, device: Device, candidate: Candidate) -> Patches:
        """Makes up a table row that names the candidate, and returns patches that serve the row."""
        import pandas

        cells = inventory(device).cells(problem, candidate)
        # The cells go through pandas, so that they get the same types as in AITER's own loader.
        csv_text = csvfile.render(list(cells), [cells])
        (parsed,) = pandas.read_csv(io.StringIO(csv_text)).to_dict("records")
        row = {str(column): value for column, value in parsed.items()}
        module = importlib.import_module(format_of(problem).op.module)
        return self.override_lookup(module, problem, device, row)

    @contextlib.contextmanager
    def requiring_kernel(self, problem: P, candidate: Candidate) -> Iterator[None]:
        """Raises if AITER fell back to another kernel, or its module lacks a CK MoE stage."""
        with worker.refusing_fallbacks():
            yield
        for kernel in kernels_of(candidate):
            if isinstance(problem, Moe) and kernel.name.startswith(formats.MOE.ck_prefix):
                worker.require_moe_kernel(problem, kernel.name)

    def prepare(self, problem: P, gpu: "Gpu", inputs: Sequence[Any]) -> None:
        """Calls one kernel of each JIT module, so that AITER compiles before anything is timed."""
        scored, _ = _ranked(inventory(gpu.device), gpu.device, problem)
        for _, candidate in scored:
            modules_key = (problem.kind, modules_of(candidate))
            if modules_key in self._prepared:
                continue
            self._prepared.add(modules_key)
            # A kernel that fails here fails again in its correctness check, which reports it.
            with contextlib.suppress(RuntimeError, OSError):
                launch = self.load(problem, gpu, candidate, ())
                launch(inputs[0].new_empty, *inputs)


def modules_of(candidate: Candidate) -> tuple[object, ...]:
    """Returns a key that is equal for candidates which AITER compiles into the same modules."""
    return tuple((kernel.generator, kernel.is_split_stage) for kernel in kernels_of(candidate))


def _is_named(candidate: Candidate, names: Collection[str]) -> bool:
    """Returns whether `names` has the candidate, in our spelling (`asm:X`) or AITER's (`X`)."""
    aiters_name = STAGE_JOINER.join(kernel.name for kernel in kernels_of(candidate))
    return candidate.kernel in names or aiters_name in names


def inventory(device: Device) -> Inventory:
    """Returns the kernels that the installed AITER has for the device."""
    install = installed()
    assert install
    return inventory_of(install, device.gfx)


def format_of(problem: Problem) -> Format:
    """Returns the AITER table that the op reads for `problem`, which must have such a table."""
    format = formats.format_of(problem)
    assert format
    return format


@contextlib.contextmanager
def patched(patches: Patches) -> Iterator[None]:
    """Applies the patches for the length of a `with` block."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def cached_on(tensor: Any, make: Callable[[], Any]) -> Any:
    """Calls `make` once for each `tensor`, and keeps the result in an attribute of the tensor.

    A server converts its weights only once, at load time, so the conversion must not be timed.
    """
    if not hasattr(tensor, "for_aiter"):
        tensor.for_aiter = make()
    return tensor.for_aiter


@contextlib.contextmanager
def _as_runtime_error() -> Iterator[None]:
    """Turns AITER's exceptions into a `RuntimeError` that names AITER.

    Out-of-memory and OS errors pass through unchanged, because they are not the kernel's fault.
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
def _ranked(kernels: Inventory, device: Device, problem: Problem) -> tuple[Scored, Counter[str]]:
    """Returns the valid candidates, best first, and counts the rejected candidates by cause."""
    if cause := why_not_exportable(problem, device, kernels.install):
        return [], Counter([cause])
    scored, rejected = _ranker(kernels, device).rank(problem, format_of(problem))
    # Only an AITER whose table has the column `nt` lets a row ask for non-temporal loads.
    if "nt" in kernels.install.columns(format_of(problem)):
        with_variants = []
        for score, candidate in scored:
            for variant in _with_non_temporal_variant(problem, candidate):
                with_variants.append((score, variant))
        scored = with_variants
    if not importlib.util.find_spec("flydsl"):  # AITER would silently ignore a FlyDSL row
        usable = [(score, c) for score, c in scored if "flydsl" not in c.kernel]
        return usable, rejected + Counter({"FlyDSL is not installed": len(scored) - len(usable)})
    return scored, rejected


def _with_non_temporal_variant(problem: Problem, candidate: Candidate) -> list[Candidate]:
    """Returns the candidate, and also its variant with non-temporal loads if there is one.

    A MoE row selects that variant with `nt` = 1. Only CK's block-scale stages read the column.
    """
    layer = parse_moe(candidate.kernel)
    if not (layer and isinstance(problem, Moe) and problem.scheme == schemes.FP8_BLOCK):
        return [candidate]
    if not any(stage.name.startswith(formats.MOE.ck_prefix) for stage in layer.stages):
        return [candidate]
    return [candidate, layer._replace(nt=True).candidate(candidate.split_k)]
