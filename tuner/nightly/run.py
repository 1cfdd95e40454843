"""One night: plan for each model of GPU, and race until the plan or the budget ends."""

import time
from collections import Counter
from dataclasses import replace

from tuner import paths
from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.kernels.space import Space, read_space
from tuner.nightly.config import Config, Source
from tuner.nightly.plan import Plan, plan
from tuner.search import run
from tuner.search.plan import admit, open_devices
from tuner.search.request import Progress, Request
from tuner.search.summary import Summary
from tuner.shapes import tuned_models
from tuner.shapes.shape import Note
from tuner.shapes.sources import Workload, load_workloads


def run_night(
    config: Config, executor: Executor, progress: Progress, *, retime_all: bool = False
) -> list[Summary]:
    started = time.monotonic()
    # A faulty source stops the night before any GPU is opened.
    expected = next(iter(config.targets), DEFAULT_TARGET)
    workloads = _load(config, expected, progress.note)
    space = read_space(config.space) if config.space else Space()
    request = Request(
        problems=[shape.problem for _, workload in workloads for shape in workload.shapes],
        results=paths.results_dir(config.results),
        targets=config.targets,
        mode=config.mode,  # a named mode never falls back to prediction
        backends=config.backends,
        space=replace(space, deterministic=config.deterministic, exportable=config.for_aiter),
        budget_s=config.budget,
        started=started,
    )
    require_writable(request.results)
    with open_devices(request, executor, progress) as (groups, _):
        tuned_models.remember(request.results, (workload for _, workload in workloads))
        plans = []
        for card in (group[0].card for group in groups):
            is_expected = card.device.key == expected.key
            on_card = workloads if is_expected else _load(config, card.device, lambda _: None)
            loaded = [(source, workload.shapes) for source, workload in on_card]
            plans.append(plan(loaded, card, request, retime_all=retime_all))
        for each in plans:
            progress.note(_announcement(each))
        work = {p.device: admit(p.needs, p.device, request, progress) for p in plans if p.needs}
        outcomes = run.execute(request, work, groups, executor, progress)
    summaries = []
    for p in plans:
        own = [*p.refused, *(outcome for outcome in outcomes if outcome.device == p.device)]
        summaries.append(Summary(p.device, own, config.slowdown, p.current, p.needs))
    return summaries


def _load(config: Config, device: Device, note: Note) -> list[tuple[Source, Workload]]:
    """Some shapes depend on the GPU, as do the sizes at which AITER ships rows."""
    loaded = []
    for source in config.sources:
        options = replace(source.options, device=lambda: device)
        try:
            loaded += [(source, w) for w in load_workloads([source.location], options, note)]
        except TuneError as error:
            raise TuneError(f"{source.place}: {error}") from None
    return loaded


def _announcement(planned: Plan) -> str:
    causes = Counter(need or "asked for" for need in planned.needs.values())
    listed = "; ".join(f"{count:,}: {cause}" for cause, count in causes.items())
    to_time = f"{len(planned.needs):,} to time ({listed})" if listed else "nothing to time"
    return f"{planned.device.card}: {planned.current:,} rows are current, {to_time}."
