"""Chooses the GPUs that a run times on, and the devices that it can only predict for."""

import contextlib
from collections.abc import Iterator, Sequence

from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.executors import Executor, Link
from tuner.grouping import grouped
from tuner.measure.trial import GpuLostError
from tuner.search.request import Mode, Progress, Request
from tuner.tables.row import DeviceKey, card_model

GpuGroup = list[Link]
"""GPUs of one model under one driver, whose timings are comparable."""


@contextlib.contextmanager
def open_devices(
    request: Request, executor: Executor, progress: Progress
) -> Iterator[tuple[list[GpuGroup], list[Device]]]:
    """Yields the GPUs to time on, grouped by model, and the devices to predict for.

    GPUs that are not needed are closed at once.

    Raises:
        TuneError: The request needs timing, and a GPU that it names is missing or broken.
    """
    if request.mode is Mode.PREDICT:
        yield [], list(request.targets) or [DEFAULT_TARGET]
        return
    with contextlib.ExitStack() as stack:
        gpus = [stack.enter_context(contextlib.closing(gpu)) for gpu in executor.open_gpus()]
        working = [gpu for gpu in gpus if _works(gpu, progress)]
        found = _by_model(working, progress)
        present = [group[0].card.device for group in found.values()]
        chosen: dict[tuple[DeviceKey, str], GpuGroup] = {}
        absent = []
        for target in request.targets or present or [DEFAULT_TARGET]:
            # If the target is absent, a card with the same architecture and CU count stands in.
            kin = [model for model in found if model[0] == target.key]
            models = [model for model in kin if model == _model(target)] or kin
            chosen |= {model: found[model] for model in models}
            if not models and target not in absent:
                absent.append(target)
        # A GPU that did not start may have been the target, and predicting would hide its loss.
        if absent and (request.mode or len(working) < len(gpus)):
            wanted = absent[0].card if request.targets else "a GPU"
            cards = ", ".join(device.card for device in present) or "no working GPU"
            raise TuneError(
                f"timing kernels needs {wanted}, and this run found {cards}",
                code="no GPU",
                remedy="run it where that GPU is, or predict with `tune run --mode predict`",
            )
        groups = [_one_for_each_card(group, progress) for group in chosen.values()]
        for gpu in set(gpus).difference(*groups):
            gpu.close()
        yield groups, absent


def _works(gpu: Link, progress: Progress) -> bool:
    try:
        return bool(gpu.card)
    except (GpuLostError, TuneError) as loss:
        progress.note(f"Dropped a GPU: {loss}")
        return False


def _model(device: Device) -> tuple[DeviceKey, str]:
    return device.key, card_model(device.card)


def _by_model(gpus: Sequence[Link], progress: Progress) -> dict[tuple[DeviceKey, str], GpuGroup]:
    """Groups the GPUs by model. If a model runs under two drivers, the larger group is kept."""
    kinds = grouped(gpus, lambda gpu: (_model(gpu.card.device), gpu.card.driver))
    models: dict[tuple[DeviceKey, str], GpuGroup] = {}
    for group in sorted(kinds.values(), key=len, reverse=True):
        card = group[0].card
        holder = models.setdefault(_model(card.device), group)[0].card
        if holder.driver != card.driver:
            progress.note(
                f"Left out {', '.join(gpu.card.label for gpu in group)}: the other "
                f"{card.device.card} run {holder.driver}, and times under {card.driver} do not "
                "compare with theirs."
            )
    return models


def _one_for_each_card(group: GpuGroup, progress: Progress) -> GpuGroup:
    """Keeps one partition of each card. Partitions share memory and power, which spoils times."""
    cards = grouped(group, lambda gpu: gpu.card.package or gpu)
    if len(cards) < len(group):
        progress.note(f"Timing on {len(cards)} of {len(group)} partitions: one for each card.")
    return [partitions[0] for partitions in cards.values()]
