"""Fits a cost model for each family in the measured shapes, and writes the model files."""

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
# With fewer shapes, the hidden layer overfits, and ranks other shapes worse.
MIN_SHAPES_FOR_UNITS = 200
MIN_SHAPES = 10
MAX_SHAPES = 6000
# A table with thousands of sizes for one weight must not dominate the fit.
MAX_OF_A_SERIES = 80
# The analytic model has only a dozen constants, so a sample suffices. Its gradients are costly.
PHYSICS_SHAPES = 250
# How often, and on how many shapes, the fit is checked against the whole generated space.
CHALLENGE_ROUNDS = 2
CHALLENGED_SHAPES = 40

T = TypeVar("T")


class Fitted(NamedTuple):
    """Describes a model file that a fit has written."""

    family: str
    shapes: int
    file: Path


def refit(shapes: Iterable[MeasuredShape], folder: Path, listed: Sequence[str]) -> Iterator[Fitted]:
    """Writes a model file into `folder` for each family that has at least `MIN_SHAPES` shapes.

    If a backend has several such GEMM families, their shapes are also pooled into its `model.json`,
    which serves the families that have no file of their own.
    """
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
    """Returns at most `MAX_OF_A_SERIES` sizes of each weight, and `MAX_SHAPES` shapes in all."""
    series = grouped(shapes, lambda shape: (shape.device, shape.problem.series))
    kept = [shape for members in series.values() for shape in _some(members, MAX_OF_A_SERIES)]
    return _some(kept, MAX_SHAPES)


def fit(groups: Sequence[RankingGroup]) -> cost.Coefficients:
    """Returns one family's model, which lists the lone winners as its proven kernels."""
    backend = groups[0].shape.family.model_file.parent
    lone = [group.shape for group in groups if len(group.shape.times_us) == 1]
    if _are_stages(groups):
        # The kernels of a MoE stage all share one block_m, so a fit cannot learn to choose it. A
        # model fitted to AITER's rows ranked AMD's block_m first or second in 11% of new layers,
        # and the backend's shared model did so in 74%.
        model = cost.read_coefficients(INSTANCES / backend / "model.json")
    else:
        model = _fit_coefficients(groups, lone, _prior(backend))
    proven = sorted({shape.winner.kernel for shape in lone})
    return dataclasses.replace(model, proven=tuple(proven))


def _are_stages(groups: Sequence[RankingGroup]) -> bool:
    return isinstance(groups[0].shape.problem, MoeStage)


def _fit_coefficients(
    groups: Sequence[RankingGroup], lone: Sequence[MeasuredShape], prior: cost.Coefficients
) -> cost.Coefficients:
    """Fits the analytic constants, and then the correction.

    A lone winner says nothing about kernels that were never tried, so a first fit may favour them
    wildly. Each further round penalises the untried kernels that the model puts far ahead of a
    winner.
    """
    units = HIDDEN_UNITS if len(groups) >= MIN_SHAPES_FOR_UNITS else 0
    physics = fit_physics(Dataset(_some(groups, PHYSICS_SHAPES)), prior)
    correction = Correction(physics, units)
    model = correction.fit(Dataset(groups))
    if not lone:
        return model
    for seed in range(CHALLENGE_ROUNDS):
        challenges = [challenged(shape, model) for shape in _some(lone, CHALLENGED_SHAPES, seed)]
        groups = [*groups, *challenges]
        model = correction.fit(Dataset(groups))
    return model


def _some(items: Sequence[T], count: int, seed: int = 0) -> list[T]:
    """Returns a seeded random sample of at most `count` items."""
    return random.Random(seed).sample(items, min(count, len(items)))


def _prior(backend: Path) -> cost.Coefficients:
    """Returns the coefficients that a fit starts from.

    They are in the backend's `model.json`, or in `prior.json` if `model.json` is itself a fit.
    """
    files = (INSTANCES / backend / name for name in ("prior.json", "model.json"))
    return cost.read_coefficients(next(file for file in files if file.exists()))


def _write(file: Path, model: cost.Coefficients) -> None:
    """Writes the model as JSON, with each list of numbers on one line."""
    text = json.dumps(dataclasses.asdict(model), indent=2)
    one_line_lists = re.sub(r"\[[^\]\"]*\]", lambda match: json.dumps(json.loads(match[0])), text)
    write_atomically(file, one_line_lists + "\n")
