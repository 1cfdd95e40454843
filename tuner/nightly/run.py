"""Carries out a nightly run: plans for each GPU model, and tunes until done or out of time.

A `Source` is one entry of the nightly config, such as a model or a log, and a workload is the
shapes that it gives. `nightly/plan.py` decides which of those shapes need timing.
"""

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

LoadedSources = Sequence[tuple[Source, SourceShapes]]


def run_night(
    config: Config, executor: Executor, progress: Progress, *, retime_all: bool = False
) -> list[Summary]:
    """Brings the config's tables up to date, and returns what it did on each model of GPU.

    Raises:
        TuneError: A source is faulty, a target is missing, or the disk is full.
    """
    started = time.monotonic()
    # The sources are loaded before any GPU is opened, so that a faulty one stops the run early.
    # Some shapes depend on the GPU, so the sources are loaded again if another GPU is found.
    assumed_device = config.targets[0] if config.targets else DEFAULT_TARGET
    loaded = load_sources(config, assumed_device, progress.note)
    request = replace(_request(config, loaded), started=started)
    require_writable(request.results)
    with open_devices(request, executor, progress) as (groups, _):
        # `tune report` reads this back, to show each model's saving.
        tuned_models.remember(request.results, (workload for _, workload in loaded))
        tables = Tables(request.results, noting(progress.note))
        plans = []
        tasks_by_device = {}
        for group in groups:  # each group has the GPUs of one model
            card = group[0].card
            if card.device.key == assumed_device.key:
                card_sources = loaded
            else:
                card_sources = load_sources(config, card.device, note=lambda _: None)
            calls, card_request = _calls_and_request(config, card_sources, card.device, request)
            planned = plan_night(calls, card, card_request, tables, retime_all=retime_all)
            plans.append(planned)
            progress.note(f"{card.device.card}: {planned.sentence}")
            if planned.shapes:
                plan.announce(planned.shapes, card.device, request, progress)
                tasks_by_device[card.device] = planned.tasks
        outcomes = run.execute(request, tasks_by_device, groups, executor, progress)
    summaries = []
    for planned in plans:
        tuned = [outcome for outcome in outcomes if outcome.device == planned.device]
        summary = Summary(
            planned.device, planned.refused + tuned, config.slowdown, planned.current, planned.needs
        )
        summaries.append(summary)
    return summaries


def dry_run(config: Config, note: Note, *, retime_all: bool = False) -> list[NightPlan]:
    """Returns the plan for each target, or else for each card that has rows. It opens no GPU."""
    tables = Tables(paths.results_dir(config.results), noting(note))
    plans = []
    for device in config.targets or _devices_with_rows(tables) or [DEFAULT_TARGET]:
        loaded = load_sources(config, device, note)
        card = Card(device, driver="", label="")
        with settings.changed(offline=True):  # planning must not download a toolchain
            calls, request = _calls_and_request(config, loaded, device, _request(config, loaded))
            plans.append(plan_night(calls, card, request, tables, retime_all=retime_all))
    return plans


def _devices_with_rows(tables: Tables) -> list[Device]:
    """Returns each supported card that the tables have rows for."""
    devices = []
    for gfx, cu_num in tables.devices:
        if gfx in ARCHITECTURES:
            # If the rows name no card, `describe` picks the usual card for these CUs.
            card_names = tables.cards((gfx, cu_num)) or [""]
            devices += [describe(gfx, cu_num, name) for name in card_names]
    return devices


def load_sources(config: Config, device: Device, note: Note) -> LoadedSources:
    """Loads the config's sources for one device, since some shapes depend on the GPU."""
    loaded = []
    for source in config.sources:
        options = replace(source.options, device=lambda: device, tuned_for=config.consumer)
        try:
            workloads = load_workloads([source.location], options, note)
        except TuneError as error:
            raise TuneError(f"{source.place}: {error}") from None
        loaded += [(source, workload) for workload in workloads]
    return loaded


def _request(config: Config, loaded: LoadedSources) -> Request:
    """Returns the search request that the config's settings describe, for all loaded shapes."""
    space = read_space(config.space) if config.space else Space()
    return Request(
        problems=[shape.problem for _, workload in loaded for shape in workload.shapes],
        results=paths.results_dir(config.results),
        targets=config.targets,
        mode=config.mode,  # always set, so a missing GPU gives an error and not a prediction
        backends=config.backends,
        space=replace(space, deterministic=config.deterministic),
        budget_s=config.budget,
    )


def _calls_and_request(
    config: Config, loaded: LoadedSources, device: Device, request: Request
) -> tuple[dict[Problem, int], Request]:
    """Returns how often each shape is called, and the request with each shape's consumers.

    Each source's calls are multiplied by its `weight`.
    """
    calls: dict[Problem, int] = defaultdict(int)
    assignments = []
    for source, workload in loaded:
        if not source.is_for(device):
            continue
        assigned = list(assign(workload.shapes, config.consumer, config.backends))
        # A shape is assigned once for each consumer, but its calls must count only once.
        distinct = dict.fromkeys((each.shape, each.problem) for each in assigned)
        for shape, problem in distinct:
            calls[problem] += source.weight * shape.calls
        assignments += assigned
    return calls, replace(request, routes=consumers_by_problem(assignments))
