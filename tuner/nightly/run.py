"""One night: plan for each model of GPU, and race until the plan or the budget ends."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tuner import paths, settings
from tuner.devices import DEFAULT_TARGET, Card, Device, describe
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.kernels.family import Role
from tuner.kernels.space import Space, read_space
from tuner.nightly.config import Config, Source
from tuner.ops.problem import Problem
from tuner.search import plan, run
from tuner.search.request import Outcome, Progress, Request
from tuner.search.results import DeviceTables
from tuner.search.summary import Summary
from tuner.shapes import tuned_models
from tuner.shapes.shape import Note
from tuner.shapes.sources import Workload, load_workloads
from tuner.tables.policy import DISPATCHED, Change, Need, need_of, need_of_rival
from tuner.tables.row import Row
from tuner.tables.store import Kind, devices_in
from tuner.tabletools.sections import Record, Section

# What even the smallest kernel takes. It only orders shapes that have no time yet.
LAUNCH_US = 4

Loaded = Sequence[tuple[Source, Workload]]


@dataclass
class Plan:
    """What a night has to time on one device."""

    device: Device
    needs: dict[Problem, Need] = field(default_factory=dict)
    """In the order of the work."""
    current: int = 0
    """Shapes that are left alone."""
    refused: list[Outcome] = field(default_factory=list)
    """Shapes that this device cannot run."""
    unexportable: Counter[str] = field(default_factory=Counter)
    """In a night for AITER, the shapes that it has no table for, by cause."""

    @property
    def sentence(self) -> str:
        needs = Counter(self.needs.values())
        causes = "; ".join(f"{count:,}: {need}" for need, count in needs.items())
        to_time = f"{len(self.needs):,} to time ({causes})" if needs else "nothing to time"
        left_out = (f" Left out {count:,}: {why}." for why, count in self.unexportable.items())
        return f"{self.current:,} current, {to_time}.{''.join(left_out)}"

    @property
    def needs_attention(self) -> bool:
        return bool(self.refused)

    def section(self) -> Section:
        steps = [("fails", outcome.problem, outcome.reason) for outcome in self.refused]
        steps += [("time", problem, need.value) for problem, need in self.needs.items()]
        records: list[Record] = [{"step": s, "shape": str(p), "why": why} for s, p, why in steps]
        counts: Record = {
            "current": self.current,
            "to_time": len(self.needs),
            "failed": len(self.refused),
            "left_out": self.unexportable.total(),
        }
        return Section(f"{self.device.card} ({self.device.folder})", counts, self.sentence, records)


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
    loaded = _load(config, expected, progress.note)
    request = replace(_request(config, loaded), started=started)
    require_writable(request.results)
    with plan.open_devices(request, executor, progress) as (groups, _):
        tuned_models.remember(request.results, (workload for _, workload in loaded))
        plans, work = [], {}
        for card in (group[0].card for group in groups):
            is_expected = card.device.key == expected.key
            on_card = loaded if is_expected else _load(config, card.device, lambda _: None)
            plans.append(planned := _plan(on_card, card, request, retime_all))
            progress.note(f"{card.device.card}: {planned.sentence}")
            if planned.needs:
                work[card.device] = plan.validate(planned.needs, card.device, request, progress)
        outcomes = run.execute(request, work, groups, executor, progress)
    summaries = []
    for p in plans:
        own = [*p.refused, *(outcome for outcome in outcomes if outcome.device == p.device)]
        summaries.append(Summary(p.device, own, config.slowdown, p.current, p.needs))
    return summaries


def dry_run(config: Config, note: Note, *, retime_all: bool = False) -> list[Plan]:
    """The plan for each target, else each device with tables. It opens and fetches nothing."""
    tabled = [describe(*key) for key in devices_in(paths.results_dir(config.results))]
    plans = []
    for device in config.targets or tabled or [DEFAULT_TARGET]:
        loaded = _load(config, device, note)
        with settings.changed(offline=True):
            card = Card(device, driver="", label="")
            plans.append(_plan(loaded, card, _request(config, loaded), retime_all))
    return plans


def _load(config: Config, device: Device, note: Note) -> Loaded:
    """Some shapes depend on the GPU, as do the sizes at which AITER ships rows."""
    loaded = []
    for source in config.sources:
        options = replace(source.options, device=lambda: device)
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
        space=replace(space, deterministic=config.deterministic, exportable=config.for_aiter),
        budget_s=config.budget,
    )


def _plan(loaded: Loaded, card: Card, request: Request, retime_all: bool) -> Plan:
    """Missing rows, then stale ones; each group by the time that its shapes cost the models."""
    device, calls = card.device, _calls(loaded, card.device)
    planned, tables = Plan(device), DeviceTables(request.results, device)
    reasons, aiter_version = plan.refusals(calls, device, request), plan.aiter_version()
    wanted = []
    for problem, count in calls.items():
        if cause := plan.why_not_for_aiter(problem, device, request):
            planned.unexportable[cause] += 1
        elif reason := reasons.get(problem) or tables.refusal(problem):
            planned.refused.append(Outcome(problem, device, Change.FAILED, reason=reason))
        else:
            rows = _rows_to_keep_current(problem, tables, request)
            need = _need(problem, rows, card, request, aiter_version)
            if need := need or (Need.ASKED if retime_all else None):
                time_us = (rows[0] and rows[0].time_us) or LAUNCH_US + problem.roofline_us(device)
                urgency = need is Need.MISSING, need is not Need.ASKED, count * time_us
                wanted.append((urgency, problem, need))
            else:
                planned.current += 1
    wanted.sort(key=lambda item: item[0], reverse=True)
    planned.needs = {problem: need for _, problem, need in wanted}
    return planned


def _calls(loaded: Loaded, device: Device) -> dict[Problem, int]:
    """Summed over the sources. Shapes that share a row count as the first of them."""
    first: dict[tuple[str, ...], Problem] = {}
    calls: dict[Problem, int] = defaultdict(int)
    for source, workload in loaded:
        if not source.targets or device.key in {target.key for target in source.targets}:
            for shape in workload.shapes:
                tuned = shape.problem.as_tuned(device)
                shared = first.setdefault((tuned.op, *tuned.key), tuned)
                calls[shared] += source.weight * shape.calls
    return calls


def _rows_to_keep_current(
    problem: Problem, tables: DeviceTables, request: Request
) -> list[Row | None]:
    """The row that dispatch runs and the exportable one, as far as this night could write them."""
    exportable = tables.incumbents(problem, Kind.EXPORTABLE).main
    if request.space.exportable:
        return [exportable]
    families = plan.racing_families(problem, tables.device, request)

    def can_run(*roles: Role) -> bool:
        own = (family for family in families if family.role in roles)
        return any(f.rank(problem, tables.device, request.space, 1).entries for f in own)

    rows: list[Row | None] = []
    if (served := tables.incumbents(problem, Kind.MEASURED).served) or can_run(*DISPATCHED):
        rows.append(served)
    has_aiter = any(family.role is Role.EXPORT_ONLY for family in families)
    if not rows or (has_aiter and (exportable or can_run(Role.EXPORT_ONLY))):
        rows.append(exportable)
    return rows


def _need(
    problem: Problem, rows: Sequence[Row | None], card: Card, request: Request, aiter_version: str
) -> Need | None:
    held = [row for row in rows if row]
    if len(held) < len(rows) or (
        request.space.deterministic and any(row["deterministic"] != "1" for row in held)
    ):
        return Need.MISSING
    for row in held:
        # A dry run may have no toolchain to compare the row's with.
        with contextlib.suppress(*(() if card.driver else (TuneError,))):
            if need := need_of(row, card):
                return need
    if plan.races_aiter(problem, card.device, request):
        return next(filter(None, (need_of_rival(row, aiter_version) for row in held)), None)
    return None
