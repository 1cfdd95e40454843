"""From tables to model files."""

import dataclasses
import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from tuner.errors import TuneError
from tuner.files import write_atomically
from tuner.fit.contests import Contest, contests_of
from tuner.fit.dataset import Dataset
from tuner.fit.heats import Heat, challenged, heats_of
from tuner.fit.solve import Correction, fit_physics
from tuner.grouping import grouped
from tuner.kernels import cost
from tuner.paths import INSTANCES
from tuner.tables.row import Row

UNITS = 6
# With fewer shapes, the sums learn the table's accidents and rank other shapes worse.
MIN_SHAPES_FOR_UNITS = 200
MIN_SHAPES = 10
MAX_SHAPES = 6000
# A table with thousands of sizes for one weight must not drown the other weights.
MAX_OF_A_SERIES = 80
# A dozen constants need few shapes, and their slopes are costly.
PHYSICS_SHAPES = 250
CHALLENGE_ROUNDS = 2
CHALLENGED_SHAPES = 40

T = TypeVar("T")


class Fitted(NamedTuple):
    family: str
    shapes: int
    file: Path


def refit(rows: Iterable[Row], folder: Path, listed: Sequence[str]) -> Iterator[Fitted]:
    """A file for each family with enough rows and, from several, one for their backend's others."""
    by_file = grouped(contests_of(rows), lambda contest: contest.family.model_file)
    heats = {file: heats_of(sampled(contests), listed) for file, contests in by_file.items()}
    heats = {file: found for file, found in heats.items() if len(found) >= MIN_SHAPES}
    if not heats:
        raise TuneError(f"no family has {MIN_SHAPES} measured shapes in these tables; add more")
    for file, found in heats.items():
        _write(folder / file, fit(found))
        titles = sorted({heat.contest.family.title for heat in found})
        yield Fitted(" and ".join(titles), len(found), folder / file)
    for backend, files in grouped(heats, lambda file: file.parent).items():
        if len(files) > 1:
            pooled = [heat for file in files for heat in _some(heats[file], PHYSICS_SHAPES // 2)]
            model = fit_physics(Dataset(pooled), _prior(backend), most_share=1)
            _write(folder / backend / "model.json", model)
            yield Fitted(f"other {backend} families", len(pooled), folder / backend / "model.json")


def sampled(contests: Iterable[Contest]) -> list[Contest]:
    series = grouped(contests, lambda contest: (contest.device, contest.problem.series))
    kept = [contest for members in series.values() for contest in _some(members, MAX_OF_A_SERIES)]
    return _some(kept, MAX_SHAPES)


def fit(heats: Sequence[Heat]) -> cost.Coefficients:
    """Lone winners say nothing of unlisted kernels, so the fit's favourites are held back."""
    prior = _prior(heats[0].contest.family.model_file.parent)
    units = UNITS if len(heats) >= MIN_SHAPES_FOR_UNITS else 0
    correction = Correction(fit_physics(Dataset(_some(heats, PHYSICS_SHAPES)), prior), units)
    model = correction.fit(Dataset(heats))
    lone = [heat.contest for heat in heats if len(heat.contest.times_us) == 1]
    for seed in range(CHALLENGE_ROUNDS if lone else 0):
        heats = [*heats, *(challenged(c, model) for c in _some(lone, CHALLENGED_SHAPES, seed))]
        model = correction.fit(Dataset(heats))
    return model


def _some(items: Sequence[T], count: int, seed: int = 0) -> list[T]:
    return random.Random(seed).sample(items, min(count, len(items)))


def _prior(backend: Path) -> cost.Coefficients:
    """A backend whose shared model is itself a fit keeps its first guesses in `prior.json`."""
    files = (INSTANCES / backend / name for name in ("prior.json", "model.json"))
    return cost.read_coefficients(next(file for file in files if file.exists()))


def _write(file: Path, model: cost.Coefficients) -> None:
    text = json.dumps(dataclasses.asdict(model), indent=2)
    one_line_lists = re.sub(r"\[[^\]]*\]", lambda match: json.dumps(json.loads(match[0])), text)
    write_atomically(file, one_line_lists + "\n")
