"""One night: plan for each model of GPU, and race until the plan or the budget ends."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tuner import paths
from tuner.devices import DEFAULT_TARGET, Card, Device
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.kernels.space import Space, read_space
from tuner.nightly.config import Config, Source
from tuner.ops.problem import Problem
from tuner.search import run
from tuner.search.plan import open_devices, racing_families, refusals, validate
from tuner.search.request import Outcome, Progress, Request
from tuner.search.results import DeviceTables
from tuner.search.summary import Summary
from tuner.shapes import tuned_models
from tuner.shapes.shape import Note, Shape
from tuner.shapes.sources import Workload, load_workloads
from tuner.tables.policy import DISPATCHED, Change, Need, need_of
from tuner.tables.row import Row
from tuner.tables.store import Kind

# What even the smallest kernel takes. It only orders shapes that have no time yet.
LAUNCH_US = 4

Loaded = Sequence[tuple[Source, Sequence[Shape]]]


@dataclass(frozen=True)
class Plan:
    device: Device
    needs: Mapping[Problem, Need | None]
    """In the order of the work. None for a current row that is timed again on request."""
    current: int
    """Rows that are left alone."""
    refused: Sequence[Outcome]
    """Shapes that this device cannot run."""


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
        work = {p.device: validate(p.needs, p.device, request, progress) for p in plans if p.needs}
        outcomes = run.execute(request, work, groups, executor, progress)
    summaries = []
    for p in plans:
        own = [*p.refused, *(outcome for outcome in outcomes if outcome.device == p.device)]
        summaries.append(Summary(p.device, own, config.slowdown, p.current, p.needs))
    return summaries


def plan(loaded: Loaded, card: Card, request: Request, *, retime_all: bool) -> Plan:
    """Missing rows, then stale ones; each group by the time that its shapes cost the models."""
    device, calls = card.device, _calls(loaded, card.device)
    tables = DeviceTables(request.results, device)
    reasons = refusals(calls, device, request)
    wanted, refused, current = [], [], 0
    for problem, count in calls.items():
        if reason := reasons.get(problem) or tables.refusal(problem):
            refused.append(Outcome(problem, device, Change.FAILED, reason=reason))
            continue
        row = _row_to_keep_current(problem, tables, request)
        is_allowed = not request.space.deterministic or (row and row["deterministic"] == "1")
        need = need_of(row if is_allowed else None, card)
        if need or retime_all:
            time_us = (row and row.time_us) or LAUNCH_US + problem.roofline_us(device)
            urgency = need is Need.MISSING, need is not None, count * time_us
            wanted.append((urgency, problem, need))
        else:
            current += 1
    wanted.sort(key=lambda item: item[0], reverse=True)
    return Plan(device, {problem: need for _, problem, need in wanted}, current, refused)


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


def _row_to_keep_current(problem: Problem, tables: DeviceTables, request: Request) -> Row | None:
    """The row that dispatch runs, or the exportable one where no other is asked for or possible."""
    exportable = tables.incumbents(problem, Kind.EXPORTABLE).main
    if request.space.exportable:
        return exportable
    if (served := tables.incumbents(problem, Kind.MEASURED).served) or not exportable:
        return served
    families = (f for f in racing_families(problem, tables.device, request) if f.role in DISPATCHED)
    can_be_served = any(f.rank(problem, tables.device, request.space, 1).entries for f in families)
    return None if can_be_served else exportable


def _calls(loaded: Loaded, device: Device) -> dict[Problem, int]:
    """Summed over the sources. Shapes that share a row count as the first of them."""
    first: dict[tuple[str, ...], Problem] = {}
    calls: dict[Problem, int] = defaultdict(int)
    for source, shapes in loaded:
        if not source.targets or device.key in {target.key for target in source.targets}:
            for shape in shapes:
                tuned = shape.problem.as_tuned(device)
                calls[first.setdefault((tuned.op, *tuned.key), tuned)] += (
                    source.weight * shape.calls
                )
    return calls
