"""Chooses the GPUs on which a run times kernels, and the GPU models that it can only predict for.

A target is a GPU model (a `Device`) that the user wants tuned, such as MI300X. If no GPU of that
model is present, the cost model predicts the target's kernels.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.executors import Executor, Link
from tuner.grouping import grouped
from tuner.measure.trial import GpuLostError
from tuner.search.request import Mode, Progress, Request
from tuner.tables.row import DeviceKey, card_model

GpuGroup = list[Link]
"""GPUs of one model with the same driver version, whose timings are comparable.

A `Link` is the connection to one GPU's process, and `link.card` describes that GPU: its `device`,
its `driver` and its `label` in messages.
"""


class _GpuModel(NamedTuple):
    key: DeviceKey
    """The architecture and the CU count."""
    name: str
    """The name tells apart models with the same key, such as MI300X and MI325X."""


@contextlib.contextmanager
def open_devices(
    request: Request, executor: Executor, progress: Progress
) -> Iterator[tuple[list[GpuGroup], list[Device]]]:
    """Yields the GPUs to time on, grouped by model, and the targets to predict for.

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
        gpus_by_model = _by_model(working, progress)
        present = [group[0].card.device for group in gpus_by_model.values()]
        targets = request.targets or present or [DEFAULT_TARGET]
        chosen, absent = _match_targets(targets, gpus_by_model)
        # `--mode predict` has returned above, so any `--mode` here asks for timing. Nor is a target
        # predicted if a GPU failed to start: that GPU may be the target, and its fault must show.
        may_predict = request.mode is None and len(working) == len(gpus)
        if absent and not may_predict:
            wanted = absent[0].card if request.targets else "a GPU"
            found = ", ".join(device.card for device in present) or "no working GPU"
            raise TuneError(
                f"timing kernels needs {wanted}, and this run found {found}",
                code="no GPU",
                remedy="run it where that GPU is, or predict with `tune run --mode predict`",
            )
        groups = [_one_partition_per_board(group, progress) for group in chosen]
        unused = set(gpus).difference(*groups)
        for gpu in unused:
            gpu.close()
        yield groups, absent


def _match_targets(
    targets: Sequence[Device], gpus_by_model: dict[_GpuModel, GpuGroup]
) -> tuple[list[GpuGroup], list[Device]]:
    """Returns the groups of GPUs that can time a target, and the targets that no GPU can time."""
    chosen: dict[_GpuModel, GpuGroup] = {}
    absent: list[Device] = []
    for target in targets:
        # Without the exact model, use the models with the same architecture and CU count.
        compatible = [model for model in gpus_by_model if model.key == target.key]
        exact = [model for model in compatible if model == _model(target)]
        models = exact or compatible
        chosen |= {model: gpus_by_model[model] for model in models}
        if not models and target not in absent:
            absent.append(target)
    return list(chosen.values()), absent


def _works(gpu: Link, progress: Progress) -> bool:
    """Returns whether the GPU's process started. If it did not, reading `gpu.card` raises."""
    try:
        return bool(gpu.card)
    except (GpuLostError, TuneError) as loss:
        progress.note(f"Dropped a GPU: {loss}")
        return False


def _model(device: Device) -> _GpuModel:
    return _GpuModel(device.key, card_model(device.card))


def _by_model(gpus: Sequence[Link], progress: Progress) -> dict[_GpuModel, GpuGroup]:
    """Groups the GPUs by model. If a model runs under two drivers, the larger group is kept."""
    by_model_and_driver = grouped(gpus, lambda gpu: (_model(gpu.card.device), gpu.card.driver))
    models: dict[_GpuModel, GpuGroup] = {}
    for group in sorted(by_model_and_driver.values(), key=len, reverse=True):
        device, driver = group[0].card.device, group[0].card.driver
        kept_group = models.setdefault(_model(device), group)
        kept_driver = kept_group[0].card.driver
        if kept_driver != driver:
            progress.note(
                f"Left out {', '.join(gpu.card.label for gpu in group)}: the other "
                f"{device.card} GPUs run {kept_driver}, and times under {driver} are "
                "not comparable with times under that driver."
            )
    return models


def _one_partition_per_board(group: GpuGroup, progress: Progress) -> GpuGroup:
    """Keeps one GPU of each physical board.

    A board can be partitioned into several GPUs, which all have the same `package`. They share
    memory and power, so work on one partition would skew the times measured on another.
    """
    # A GPU whose `package` is unknown counts as a board of its own.
    boards = grouped(group, lambda gpu: gpu.card.package or gpu)
    if len(boards) < len(group):
        progress.note(f"Timing on {len(boards)} of {len(group)} partitions: one for each card.")
    return [partitions[0] for partitions in boards.values()]
