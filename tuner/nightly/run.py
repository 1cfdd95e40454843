"""Carries out a nightly run: plans for each GPU model, and tunes until done or out of time.

`tune nightly` calls `run_night`, or `dry_run` to see only the plan. Both load the shapes of the
config's sources, such as models and logs, and ask `plan_night` which of them need timing.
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
from tuner.search.outcome import Outcome
from tuner.search.request import Progress, Request
from tuner.search.summary import Summary
from tuner.shapes import tuned_models
from tuner.shapes.routes import assign, consumers_by_problem
from tuner.shapes.shape import Note
from tuner.shapes.sources import SourceShapes, load_workloads
from tuner.tables.store import Tables, noting

LoadedSources = Sequence[tuple[Source, SourceShapes]]
"""Pairs each entry of the config with a workload, which is a set of shapes that the entry gives."""


def run_night(
    config: Config, executor: Executor, progress: Progress, *, retime_all: bool = False
) -> list[Summary]:
    """Brings the config's tables up to date, and returns what it did on each model of GPU.

    Raises:
        TuneError: A source is faulty, a target is missing, or the disk is full.
    """
    started = time.monotonic()
    # The sources are loaded before any GPU is opened, so that a faulty one stops the run early.
    # Some shapes depend on the GPU, so one is assumed. If it is wrong, they are loaded again below.
    assumed_device = config.targets[0] if config.targets else DEFAULT_TARGET
    loaded = load_sources(config, assumed_device, progress.note)
    request = replace(_request(config, loaded), started=started)  # the budget includes the loading
    require_writable(request.results)
    with open_devices(request, executor, progress) as (gpus_by_model, _):
        # Store each model's shapes beside the tables, so that `tune report` can show its saving.
        tuned_models.remember(request.results, (workload for _, workload in loaded))
        tables = Tables(request.results, on_fault=noting(progress.note))
        night_plans = []
        tasks_by_device = {}
        for gpus in gpus_by_model:
            card = gpus[0].card
            device = card.device
            if device.key == assumed_device.key:
                device_sources = loaded
            else:  # The first loading has already printed the sources' notes.
                device_sources = load_sources(config, device, note=lambda _: None)
            calls, routed_request = _calls_and_request(config, device_sources, device, request)
            night_plan = plan_night(calls, card, routed_request, tables, retime_all=retime_all)
            night_plans.append(night_plan)
            progress.note(f"{device.card}: {night_plan.sentence}")
            if night_plan.shapes:
                plan.announce(night_plan.shapes, device, request, progress)
                tasks_by_device[device] = night_plan.tasks
        outcomes = run.execute(request, tasks_by_device, gpus_by_model, executor, progress)
    return [_summary(night_plan, outcomes, config) for night_plan in night_plans]


def _summary(night_plan: NightPlan, outcomes: Sequence[Outcome], config: Config) -> Summary:
    """Summarises one GPU model: the shapes that it cannot run, and its share of the `outcomes`."""
    tuned = [outcome for outcome in outcomes if outcome.device == night_plan.device]
    return Summary(
        device=night_plan.device,
        outcomes=night_plan.refused + tuned,
        slowdown=config.slowdown,
        current=night_plan.current,
        needs=night_plan.needs,
    )


def dry_run(config: Config, note: Note, *, retime_all: bool = False) -> list[NightPlan]:
    """Returns the plan for each target, or else for each card that has rows. It opens no GPU."""
    tables = Tables(paths.results_dir(config.results), on_fault=noting(note))
    plans = []
    for device in config.targets or _devices_with_rows(tables) or [DEFAULT_TARGET]:
        loaded = load_sources(config, device, note)
        card = Card(device, driver="", label="")  # a stand-in, whose driver's version is unknown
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
    """Returns how often each shape is called, and `request` with its `routes` filled in.

    The routes say whose tables each shape is tuned for, such as dispatch's and AITER's. The calls
    decide which shapes are tuned first, and each source's calls are multiplied by its `weight`.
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
