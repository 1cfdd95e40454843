"""Which of an executor's GPUs a run times on, and which targets are left to prediction."""

from collections import defaultdict
from collections.abc import Sequence

from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.measure.trial import Bench, GpuLostError
from tuner.search.request import Mode, Progress, Request

Twins = list[Bench]
"""GPUs of one model under one driver, whose times can share a table."""


def choose_devices(
    request: Request, executor: Executor, progress: Progress
) -> tuple[list[Twins], list[Device]]:
    """The GPUs to time on, by model, and the devices to predict for."""
    if request.mode is Mode.PREDICT:
        return [], list(request.targets) or [DEFAULT_TARGET]
    benches = executor.benches()
    working = [bench for bench in benches if _works(bench, progress)]
    found = _by_table(working, request.targets, progress)
    present = [twins[0].card.device for twins in found.values()]
    targets = {t.key: t for t in request.targets or present or [DEFAULT_TARGET]}
    unseen = [target for key, target in targets.items() if key not in found]
    # A GPU that did not start may have been the target: predicting would hide its loss.
    if unseen and (request.mode or len(working) < len(benches)):
        wanted = unseen[0].card if request.targets else "a GPU"
        cards = ", ".join(device.card for device in present) or "no working GPU"
        raise TuneError(
            f"timing kernels needs {wanted}, and this run found {cards}; run it where that "
            "GPU is, or predict with `tune run --mode predict`"
        )
    chosen = [found[key] for key in targets if key in found]
    executor.keep_only([bench for twins in chosen for bench in twins])
    return chosen, unseen


def _works(bench: Bench, progress: Progress) -> bool:
    try:
        return bool(bench.card)
    except (GpuLostError, TuneError) as loss:
        progress.note(f"Dropped a GPU: {loss}")
        return False


def _by_table(
    benches: Sequence[Bench], targets: Sequence[Device], progress: Progress
) -> dict[tuple[str, int], Twins]:
    """Where two kinds of GPU would share a table, the named one gets it, else the commoner."""
    kinds: dict[object, Twins] = defaultdict(list)
    for bench in benches:
        kinds[bench.card.device.key, bench.card.device.card, bench.card.driver].append(bench)

    def claim(twins: Twins) -> tuple[bool, int]:
        return any(t.card in twins[0].card.device.card.upper() for t in targets), len(twins)

    tables: dict[tuple[str, int], Twins] = {}
    for twins in sorted(kinds.values(), key=claim, reverse=True):
        card = twins[0].card
        holder = tables.setdefault(card.device.key, twins)[0].card
        if holder != card:
            progress.note(
                f"Left out {', '.join(bench.card.label for bench in twins)}: {card.device.card} "
                f"({card.driver}) would share a table with {holder.device.card} ({holder.driver})."
            )
    return tables
