"""What is settled before anything is built: the GPUs, the shapes, and the families for each."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tuner import values
from tuner.aiter.install import installed, why_not_exportable
from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.executors import Executor, Link
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranking, Role, explain_rejections, merged
from tuner.kernels.space import Space
from tuner.measure.trial import GpuLostError
from tuner.ops.problem import Problem
from tuner.paths import aiter_root
from tuner.search.request import Mode, Progress, Request
from tuner.tables.policy import DISPATCHED
from tuner.values import StrEnum

GpuGroup = list[Link]
"""GPUs of one model under one driver, whose times can share a table."""

# The multiples that a size without a kernel is tried at.
PADDINGS = (8, 16, 32, 64, 128, 256)


class Action(StrEnum):
    """What a command does with its shapes, as it announces it."""

    TUNE = "Tuning"
    PREDICT = "Predicting"
    LIST = "Ranking"
    COMPILE = "Compiling the leaders of"


@contextlib.contextmanager
def open_devices(
    request: Request, executor: Executor, progress: Progress
) -> Iterator[tuple[list[GpuGroup], list[Device]]]:
    """The GPUs to time on, by model, and the devices to predict for. Other GPUs are given back.

    Raises:
        TuneError: The request needs timing, and a GPU that it names is missing or broken.
    """
    if request.mode is Mode.PREDICT:
        yield [], list(request.targets) or [DEFAULT_TARGET]
        return
    with contextlib.ExitStack() as stack:
        gpus = [stack.enter_context(contextlib.closing(gpu)) for gpu in executor.open_gpus()]
        working = [gpu for gpu in gpus if _works(gpu, progress)]
        found = _by_table(working, request.targets, progress)
        present = [group[0].card.device for group in found.values()]
        targets = {t.key: t for t in request.targets or present or [DEFAULT_TARGET]}
        absent = [target for key, target in targets.items() if key not in found]
        # A GPU that did not start may have been the target: predicting would hide its loss.
        if absent and (request.mode or len(working) < len(gpus)):
            wanted = absent[0].card if request.targets else "a GPU"
            cards = ", ".join(device.card for device in present) or "no working GPU"
            raise TuneError(
                f"timing kernels needs {wanted}, and this run found {cards}; run it where that "
                "GPU is, or predict with `tune run --mode predict`"
            )
        groups = [_one_for_each_card(found[key], progress) for key in targets if key in found]
        for gpu in set(gpus).difference(*groups):
            gpu.close()
        yield groups, absent


def validate(
    asked: Iterable[Problem],
    device: Device,
    request: Request,
    progress: Progress,
    action: Action = Action.TUNE,
) -> list[Problem]:
    """The distinct shapes, as they will be tuned. It announces them and their families.

    Raises:
        TuneError: A shape does not fit the device or has no family, or the space is faulty.
    """
    problems: dict[tuple[str, ...], Problem] = {}
    families: dict[Family[Any], None] = {}
    for given in asked:
        problem = given.as_tuned(device)
        families |= dict.fromkeys(families_for(action, problem, device, request))
        if problem != given.as_run(device):
            progress.note(f"Moved {given} to its bucket, {problem}.")
        problems.setdefault((problem.op, *problem.key), problem)
    axes = sorted({name for family in families for name in family.axis_names()})
    if unknown := [name for name in request.space.axes if name not in axes]:
        raise TuneError(f"--space: no family has the axis '{unknown[0]}'; use {', '.join(axes)}")
    absent = [f for f in families if f.role is Role.RIVAL and f.why_unavailable()]
    titles = ", ".join(dict.fromkeys(family.title for family in families if family not in absent))
    shapes = f"{len(problems)} shape{'s' * (len(problems) != 1)}"
    progress.note(f"{action} {shapes} for {device.card} ({device.folder}): {titles}.")
    if action is Action.TUNE and any(family.backend == "aiter" for family in absent):
        progress.note(
            "AITER is not installed, so no row can show that it beats AITER, which an export asks "
            "for; name a checkout with --aiter."
        )
    return list(problems.values())


def refusals(
    problems: Iterable[Problem], device: Device, request: Request, action: Action = Action.TUNE
) -> dict[Problem, str]:
    """The shapes that `validate` would refuse, each with the reason."""
    refused = {}
    for problem in problems:
        try:
            families_for(action, problem.as_tuned(device), device, request)
        except TuneError as error:
            refused[problem] = str(error)
    return refused


def families_for(
    action: Action, problem: Problem, device: Device, request: Request
) -> list[Family[Any]]:
    """The families that an action uses for a shape. Raises `TuneError` if it cannot be done."""
    problem.require_fit(device)
    if cause := why_not_for_aiter(problem, device, request):
        raise TuneError(f"{problem} cannot be exported: {cause}")
    racing = racing_families(problem, device, request)
    if action in (Action.TUNE, Action.COMPILE):
        return racing
    estimating = _estimating(racing, problem, device, request)
    export_only = [family for family in racing if family.role is Role.EXPORT_ONLY]
    if action is Action.LIST and (request.space.exportable or not estimating):
        return estimating + export_only
    if not estimating:
        raise TuneError(
            f"only {export_only[0].title} runs {problem}, and nothing predicts its kernels; "
            f"tune it on {device.card}"
        )
    return estimating


def racing_families(problem: Problem, device: Device, request: Request) -> list[Family[Any]]:
    """Those of the request's backends that serve the shape. Raises `TuneError` if none can win."""
    serving = registry.families_for(problem, device)
    allowed = [f for f in serving if f.backend in (request.backends or [f.backend])]
    contenders = [family for family in allowed if family.role is not Role.RIVAL]
    named = bool(request.backends)
    missing = {f: reason for f in contenders if (reason := f.why_unavailable(named=named))}
    working = {family.backend for family in contenders if family not in missing}
    for family, reason in missing.items():
        if not working or (named and family.backend not in working):
            raise TuneError(f"the {family.backend} backend cannot run here: {reason}")
    if not working:
        others = sorted({f.backend for f in serving if f.role is not Role.RIVAL})
        remedy = f"use --backend {','.join(others)}" if others else "the docs list what does"
        if not others and device.architecture.vendor == "amd" and not aiter_root():
            remedy = "AITER's own kernels may, so install it or name it with --aiter"
        chosen = f" in {','.join(request.backends)}" if request.backends else ""
        raise TuneError(f"no kernel family{chosen} runs {problem} on {device.gfx}; {remedy}")
    return [family for family in allowed if family not in missing]


def why_not_for_aiter(problem: Problem, device: Device, request: Request) -> str | None:
    """Why a request that is only for AITER has no use for the shape, if it has none."""
    return why_not_exportable(problem, device, installed()) if request.space.exportable else None


def races_aiter(problem: Problem, device: Device, request: Request) -> bool:
    """Whether AITER's own choice for the shape would be timed beside the winner."""
    return any(
        family.role is Role.RIVAL and family.backend == "aiter" and not family.why_unavailable()
        for family in racing_families(problem, device, request)
    ) and not why_not_exportable(problem, device, installed())


def aiter_version() -> str:
    """What a row records of the AITER that it raced. Empty if none is installed."""
    return install.fingerprint if (install := installed()) else ""


def is_exportable(
    family: Family[Any], problem: Problem, device: Device, candidate: Candidate
) -> bool:
    """Whether one of the family's candidates may enter the exportable table.

    The search asks nothing else. `problem` is a shape, or one stage of a shape.
    """
    if family.role is not Role.TUNED:
        return family.role is Role.EXPORT_ONLY
    is_ignored = (install := installed()) and install.why_ignores_ck(problem, candidate.split_k)
    return not is_ignored and family.is_exportable(problem, candidate)


def why_no_kernel(
    families: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> str:
    """For a shape that these families cannot run: the cause, or the padding that would cure it."""

    def ranking(shape: Problem) -> Ranking:
        serving = (family for family in families if family.serves(shape, device))
        return merged([family.rank(shape, device, space, 1) for family in serving])

    rejected = ranking(problem).rejected
    required = (c.name for c in problem.columns() if c.required and c.parse is values.size)
    sizes = [name for name in required if name != problem.axis] if rejected else []
    for multiple, name in itertools.product(PADDINGS, sizes):
        size = getattr(problem, name)
        change: dict[str, Any] = {name: values.round_up(size, multiple)}
        with contextlib.suppress(TuneError):
            if size < change[name] < 2 * size and ranking(replace(problem, **change)).entries:
                # Tensor parallelism cuts this size, and expert parallelism leaves it whole.
                other = ", or use --ep" if name == "inter_dim" else ""
                remedy = f"pad it to {change[name]}{other}"
                return f"no kernel takes {name}={size} ({next(reversed(rejected))}); {remedy}"
    if space.exportable and not any(family.role is Role.EXPORT_ONLY for family in families):
        return (
            "no kernel of ours can be exported for it; AITER's own race on the GPU, where AITER is "
            "installed or named with --aiter"
        )
    unbound = replace(space, exportable=False)
    if space.exportable and any(f.rank(problem, device, unbound, 1).entries for f in families):
        return "none of its kernels can be exported; tune it without --for"
    return explain_rejections(rejected)


def toolchains(problems: Sequence[Problem], device: Device, request: Request) -> set[str]:
    """Of every family that will race. A missing one is fetched, or refused, here."""
    one_of_each_kind = {problem.kind: problem for problem in reversed(problems)}.values()
    examples = {f: p for p in one_of_each_kind for f in racing_families(p, device, request)}
    return {
        recipe.toolchain()
        for family, problem in examples.items()
        for entry in family.rank(problem, device, request.space, 1).entries
        for recipe in family.recipes(problem, device, entry.candidate)
    }


def _estimating(
    racing: Sequence[Family[Any]], problem: Problem, device: Device, request: Request
) -> list[Family[Any]]:
    """Estimates of different backends do not compare, so only the first that serves gives any."""
    space = request.space
    ours = [family for family in racing if family.role in DISPATCHED]
    tuned = [family for family in ours if family.role is Role.TUNED] or ours
    named = (f for f in tuned if any(f.owns(problem, name) for name in space.kernels or ()))
    tuned = list(named) or tuned
    if space.deterministic:  # a family that always adds atomically has nothing to offer
        tuned = [f for f in tuned if f.rank(problem, device, space, 1).entries] or tuned
    return [family for family in tuned if family.backend == tuned[0].backend]


def _works(gpu: Link, progress: Progress) -> bool:
    try:
        return bool(gpu.card)
    except (GpuLostError, TuneError) as loss:
        progress.note(f"Dropped a GPU: {loss}")
        return False


def _by_table(
    gpus: Sequence[Link], targets: Sequence[Device], progress: Progress
) -> dict[tuple[str, int], GpuGroup]:
    """Where two kinds of GPU would share a table, the named one gets it, else the commoner."""
    kinds = grouped(gpus, lambda gpu: (gpu.card.device.key, gpu.card.device.card, gpu.card.driver))

    def claim(group: GpuGroup) -> tuple[bool, int]:
        return any(t.card in group[0].card.device.card.upper() for t in targets), len(group)

    tables: dict[tuple[str, int], GpuGroup] = {}
    for group in sorted(kinds.values(), key=claim, reverse=True):
        card = group[0].card
        holder = tables.setdefault(card.device.key, group)[0].card
        if holder != card:
            progress.note(
                f"Left out {', '.join(gpu.card.label for gpu in group)}: {card.device.card} "
                f"({card.driver}) would share a table with {holder.device.card} ({holder.driver})."
            )
    return tables


def _one_for_each_card(group: GpuGroup, progress: Progress) -> GpuGroup:
    """Partitions of one card share its memory and power, so they would spoil each other's times."""
    cards = grouped(group, lambda gpu: gpu.card.package or gpu)
    if len(cards) < len(group):
        progress.note(f"Timing on {len(cards)} of {len(group)} partitions: one for each card.")
    return [partitions[0] for partitions in cards.values()]
