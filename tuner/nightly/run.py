"""One night: plan for each model of GPU, and race until the plan or the budget ends."""

import time
from collections import Counter
from dataclasses import replace

from tuner import paths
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
from tuner.shapes.shape import Shape
from tuner.shapes.sources import load_shapes


def run_night(
    config: Config, executor: Executor, progress: Progress, *, retime_all: bool = False
) -> list[Summary]:
    started = time.monotonic()
    loaded = [(source, _load(source, progress)) for source in config.sources]
    space = read_space(config.space) if config.space else Space()
    request = Request(
        problems=[shape.problem for _, shapes in loaded for shape in shapes],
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
        plans = [plan(loaded, group[0].card, request, retime_all=retime_all) for group in groups]
        for each in plans:
            progress.note(_announcement(each))
        work = {p.device: admit(p.needs, p.device, request, progress) for p in plans if p.needs}
        outcomes = run.execute(request, work, groups, executor, progress)
    summaries = []
    for p in plans:
        own = [*p.refused, *(outcome for outcome in outcomes if outcome.device == p.device)]
        summaries.append(Summary(p.device, own, config.slowdown, p.current, p.needs))
    return summaries


def _load(source: Source, progress: Progress) -> list[Shape]:
    try:
        return load_shapes([source.location], source.options, progress.note)
    except TuneError as error:
        raise TuneError(f"{source.place}: {error}") from None


def _announcement(planned: Plan) -> str:
    causes = Counter(need or "asked for" for need in planned.needs.values())
    listed = "; ".join(f"{count:,}: {cause}" for cause, count in causes.items())
    to_time = f"{len(planned.needs):,} to time ({listed})" if listed else "nothing to time"
    return f"{planned.device.card}: {planned.current:,} rows are current, {to_time}."
