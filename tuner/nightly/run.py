"""Carries out a nightly run: plans for each GPU model, and tunes until done or out of time."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tuner import paths, settings
from tuner.devices import ARCHITECTURES, DEFAULT_TARGET, Card, Device, describe
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.kernels.space import Space, read_space
from tuner.nightly.config import Config, Source
from tuner.nightly.plan import NightPlan, plan_night
from tuner.ops.problem import Problem
from tuner.search import plan, run
from tuner.search.gpus import open_devices
from tuner.search.request import Progress, Request
from tuner.search.summary import Summary
from tuner.shapes import tuned_models
from tuner.shapes.routes import assign, consumers_by_problem
from tuner.shapes.shape import Note
from tuner.shapes.sources import SourceShapes, load_workloads
from tuner.tables.store import Tables, noting

Loaded = Sequence[tuple[Source, SourceShapes]]


def run_night(
    config: Config, executor: Executor, progress: Progress, *, retime_all: bool = False
) -> list[Summary]:
    """Brings the config's tables up to date, and returns what it did on each model of GPU.

    Raises:
        TuneError: A source is faulty, a target is missing, or the disk is full.
    """
    started = time.monotonic()
    # A faulty source stops the night before any GPU is opened.
    expected = next(iter(config.targets), DEFAULT_TARGET)
    loaded = load_sources(config, expected, progress.note)
    request = replace(_request(config, loaded), started=started)
    require_writable(request.results)
    with open_devices(request, executor, progress) as (groups, _):
        tuned_models.remember(request.results, (workload for _, workload in loaded))
        plans, work, tables = [], {}, Tables(request.results, noting(progress.note))
        for card in (group[0].card for group in groups):
            is_expected = card.device.key == expected.key
            on_card = loaded if is_expected else load_sources(config, card.device, lambda _: None)
            calls, routed = _wanted(config, on_card, card.device, request)
            planned = plan_night(calls, card, routed, tables, retime_all=retime_all)
            plans.append(planned)
            progress.note(f"{card.device.card}: {planned.sentence}")
            if planned.shapes:
                plan.announce(planned.shapes, card.device, request, progress)
                work[card.device] = planned.tasks
        outcomes = run.execute(request, work, groups, executor, progress)
    summaries = []
    for p in plans:
        own = [*p.refused, *(outcome for outcome in outcomes if outcome.device == p.device)]
        summaries.append(Summary(p.device, own, config.slowdown, p.current, p.needs))
    return summaries


def dry_run(config: Config, note: Note, *, retime_all: bool = False) -> list[NightPlan]:
    """Returns the plan for each target, or else for each card that has rows. It opens no GPU."""
    tables = Tables(paths.results_dir(config.results), noting(note))
    known = (key for key in tables.devices if key[0] in ARCHITECTURES)
    tabled = (describe(*key, card) for key in known for card in tables.cards(key) or [""])
    plans = []
    for device in config.targets or list(tabled) or [DEFAULT_TARGET]:
        loaded = load_sources(config, device, note)
        card = Card(device, driver="", label="")
        with settings.changed(offline=True):
            calls, request = _wanted(config, loaded, device, _request(config, loaded))
            plans.append(plan_night(calls, card, request, tables, retime_all=retime_all))
    return plans


def load_sources(config: Config, device: Device, note: Note) -> Loaded:
    """Loads the config's sources for one device, since some shapes depend on the GPU."""
    loaded = []
    for source in config.sources:
        options = replace(source.options, device=lambda: device, tuned_for=config.consumer)
        try:
            loaded += [(source, w) for w in load_workloads([source.location], options, note)]
        except TuneError as error:
            raise TuneError(f"{source.place}: {error}") from None
    return loaded


def _request(config: Config, loaded: Loaded) -> Request:
    space = read_space(config.space) if config.space else Space()
    return Request(
        problems=[shape.problem for _, workload in loaded for shape in workload.shapes],
        results=paths.results_dir(config.results),
        targets=config.targets,
        mode=config.mode,  # a named mode never falls back to prediction
        backends=config.backends,
        space=replace(space, deterministic=config.deterministic),
        budget_s=config.budget,
    )


def _wanted(
    config: Config, loaded: Loaded, device: Device, request: Request
) -> tuple[dict[Problem, int], Request]:
    """Returns how often each shape is called, and the request with each shape's consumers.

    Each source's calls are multiplied by its `weight`.
    """
    calls: dict[Problem, int] = defaultdict(int)
    assignments = []
    for source, workload in loaded:
        if source.is_for(device):
            own = list(assign(workload.shapes, config.consumer, config.backends))
            for shape, problem in dict.fromkeys((each.shape, each.problem) for each in own):
                calls[problem] += source.weight * shape.calls
            assignments += own
    return calls, replace(request, routes=consumers_by_problem(assignments))
