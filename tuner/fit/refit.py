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
from tuner.fit.data import Dataset, MeasuredShape, RankingGroup, challenged, ranking_groups
from tuner.fit.solve import Correction, fit_physics
from tuner.grouping import grouped
from tuner.kernels import cost
from tuner.ops.moe import MoeStage
from tuner.paths import INSTANCES

HIDDEN_UNITS = 6
# With fewer shapes, the hidden layer learns the table's accidents and ranks other shapes worse.
MIN_SHAPES_FOR_UNITS = 200
MIN_SHAPES = 10
MAX_SHAPES = 6000
# A table with thousands of sizes for one weight must not drown the other weights.
MAX_OF_A_SERIES = 80
# A dozen constants need few shapes, and their gradients are costly.
PHYSICS_SHAPES = 250
CHALLENGE_ROUNDS = 2
CHALLENGED_SHAPES = 40

T = TypeVar("T")


class Fitted(NamedTuple):
    """A model file that a fit has written."""

    family: str
    shapes: int
    file: Path


def refit(shapes: Iterable[MeasuredShape], folder: Path, listed: Sequence[str]) -> Iterator[Fitted]:
    """A file for each family with enough rows and, from several, one for their backend's others."""
    by_file = grouped(shapes, lambda shape: shape.family.model_file)
    groups = {file: ranking_groups(sampled(own), listed) for file, own in by_file.items()}
    groups = {file: found for file, found in groups.items() if len(found) >= MIN_SHAPES}
    if not groups:
        raise TuneError(f"no family has {MIN_SHAPES} measured shapes in these tables; add more")
    products = {file: found for file, found in groups.items() if not _are_stages(found)}
    for backend, files in grouped(products, lambda file: file.parent).items():
        if len(files) > 1:
            pooled = [group for file in files for group in _some(groups[file], PHYSICS_SHAPES // 2)]
            model = fit_physics(Dataset(pooled), _prior(backend), max_share=1)
            _write(folder / backend / "model.json", model)
            yield Fitted(f"other {backend} families", len(pooled), folder / backend / "model.json")
    for file, found in groups.items():
        _write(folder / file, fit(found))
        titles = sorted({group.shape.family.title for group in found})
        yield Fitted(" and ".join(titles), len(found), folder / file)


def sampled(shapes: Iterable[MeasuredShape]) -> list[MeasuredShape]:
    """At most `MAX_OF_A_SERIES` sizes of each weight, and `MAX_SHAPES` in all."""
    series = grouped(shapes, lambda shape: (shape.device, shape.problem.series))
    kept = [shape for members in series.values() for shape in _some(members, MAX_OF_A_SERIES)]
    return _some(kept, MAX_SHAPES)


def fit(groups: Sequence[RankingGroup]) -> cost.Coefficients:
    """One family's model, with the lone winners as its proven kernels."""
    backend = groups[0].shape.family.model_file.parent
    lone = [group.shape for group in groups if len(group.shape.times_us) == 1]
    if _are_stages(groups):
        # A stage's rivals all share its block_m, so a fit cannot learn that choice: fitted to
        # AITER's rows, it had AMD's block_m among its first two in 11% of new layers, against 74%.
        model = cost.read_coefficients(INSTANCES / backend / "model.json")
    else:
        model = _fit_coefficients(groups, lone, _prior(backend))
    return dataclasses.replace(model, proven=tuple(sorted({s.winner.kernel for s in lone})))


def _are_stages(groups: Sequence[RankingGroup]) -> bool:
    return isinstance(groups[0].shape.problem, MoeStage)


def _fit_coefficients(
    groups: Sequence[RankingGroup], lone: Sequence[MeasuredShape], prior: cost.Coefficients
) -> cost.Coefficients:
    """Lone winners say nothing of unlisted kernels, so the fit's favourites are held back."""
    units = HIDDEN_UNITS if len(groups) >= MIN_SHAPES_FOR_UNITS else 0
    correction = Correction(fit_physics(Dataset(_some(groups, PHYSICS_SHAPES)), prior), units)
    model = correction.fit(Dataset(groups))
    for seed in range(CHALLENGE_ROUNDS if lone else 0):
        groups = [*groups, *(challenged(c, model) for c in _some(lone, CHALLENGED_SHAPES, seed))]
        model = correction.fit(Dataset(groups))
    return model


def _some(items: Sequence[T], count: int, seed: int = 0) -> list[T]:
    return random.Random(seed).sample(items, min(count, len(items)))


def _prior(backend: Path) -> cost.Coefficients:
    """A backend whose shared model is itself a fit keeps its first guesses in `prior.json`."""
    files = (INSTANCES / backend / name for name in ("prior.json", "model.json"))
    return cost.read_coefficients(next(file for file in files if file.exists()))


def _write(file: Path, model: cost.Coefficients) -> None:
    text = json.dumps(dataclasses.asdict(model), indent=2)
    one_line_lists = re.sub(r"\[[^\]\"]*\]", lambda match: json.dumps(json.loads(match[0])), text)
    write_atomically(file, one_line_lists + "\n")
