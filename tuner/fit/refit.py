"""Fits a cost model for each kernel family in the measured shapes, and writes the model files.

`tune fit` calls `refit`. A model has two parts. A formula with a dozen constants gives an
analytic time. A small neural network then gives a correction, which multiplies that time.

The data is one `RankingGroup` for each shape: the kernels that the model must put in order. Most
shapes have a lone winner: a table gives the time of the best kernel, and of no other.
"""

import dataclasses
import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from tuner.errors import TuneError
from tuner.files import write_atomically
from tuner.fit.data import Dataset, MeasuredShape, RankingGroup, challenge_group, ranking_groups
from tuner.fit.solve import Correction, fit_formula
from tuner.grouping import grouped
from tuner.kernels import cost
from tuner.ops.moe import MoeStage
from tuner.paths import INSTANCES

HIDDEN_UNITS = 6
# With fewer shapes than this, the correction is linear. A hidden layer would overfit them, and rank
# the kernels of new shapes worse.
MIN_SHAPES_FOR_HIDDEN_LAYER = 200
MIN_SHAPES = 10
MAX_SHAPES = 6000
# A table with thousands of sizes for one weight matrix (a series) must not dominate the fit.
MAX_SHAPES_PER_SERIES = 80
# The formula has few constants and costly gradients, so it is fitted to a sample of the shapes.
FORMULA_SHAPES = 250
# Each family gives the general model this many shapes, so that a large table does not dominate it.
POOLED_SHAPES = 125
# A challenge compares a shape's winner with the kernels that the fitted model ranks highest among
# all generated kernels. Each round adds challenges for `CHALLENGED_SHAPES` shapes, and fits again.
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

    A backend also has a general model, `model.json`, for the families that have no file of their
    own. It is written too if two or more of the backend's GEMM families are fitted.

    Args:
        listed: The names of kernels that each lone winner is assumed to have beaten.
    """
    groups_by_file = {}
    for file, family_shapes in grouped(shapes, lambda shape: shape.family.model_file).items():
        groups = ranking_groups(sampled(family_shapes), listed)
        if len(groups) >= MIN_SHAPES:
            groups_by_file[file] = groups
    if not groups_by_file:
        raise TuneError(f"no family has {MIN_SHAPES} measured shapes in these tables; add more")

    gemm_files = [file for file, groups in groups_by_file.items() if not _are_moe_stages(groups)]
    # A model file's path, such as `ck/gemm.model.json`, starts with the name of its backend.
    general_models = {}
    for backend, files in grouped(gemm_files, lambda file: file.parent).items():
        if len(files) > 1:
            pooled = []
            for file in files:
                pooled += _random_sample(groups_by_file[file], POOLED_SHAPES)
            # The general model serves unseen families, so it may not assume more than the
            # datasheet's rates.
            general_models[backend] = fit_formula(Dataset(pooled), _prior(backend), max_share=1)
            _write(folder / backend / "model.json", general_models[backend])
            yield Fitted(f"other {backend} families", len(pooled), folder / backend / "model.json")
    for file, groups in groups_by_file.items():
        _write(folder / file, fit(groups, general_models.get(file.parent)))
        titles = sorted({group.shape.family.title for group in groups})
        yield Fitted(" and ".join(titles), len(groups), folder / file)


def sampled(shapes: Iterable[MeasuredShape]) -> list[MeasuredShape]:
    """Returns a random sample within the limits `MAX_SHAPES_PER_SERIES` and `MAX_SHAPES`."""
    series = grouped(shapes, lambda shape: (shape.device, shape.problem.series))
    kept = [
        shape
        for members in series.values()
        for shape in _random_sample(members, MAX_SHAPES_PER_SERIES)
    ]
    return _random_sample(kept, MAX_SHAPES)


def fit(
    groups: Sequence[RankingGroup], general: cost.Coefficients | None = None
) -> cost.Coefficients:
    """Returns one family's model. Its `proven` lists the lone winners, which searches try first.

    For a MoE stage only that list is new, and the coefficients are those of the backend's general
    model. That model is `general`, or else the one that ships.
    """
    backend = groups[0].shape.family.model_file.parent
    lone_winner_shapes = [group.shape for group in groups if len(group.shape.times_us) == 1]
    if _are_moe_stages(groups):
        # The kernels in a stage's group all have one `block_m`, so a fit cannot learn to choose it.
        # On new layers, the general model ranked AITER's `block_m` first or second in 74% of cases.
        # A model that was fitted to AITER's rows did so in only 11%.
        model = general or cost.read_coefficients(INSTANCES / backend / "model.json")
    else:
        model = _fit_coefficients(groups, lone_winner_shapes, _prior(backend))
    proven = sorted({shape.winner.kernel for shape in lone_winner_shapes})
    return dataclasses.replace(model, proven=tuple(proven))


def _are_moe_stages(groups: Sequence[RankingGroup]) -> bool:
    return isinstance(groups[0].shape.problem, MoeStage)


def _fit_coefficients(
    groups: Sequence[RankingGroup],
    lone_winner_shapes: Sequence[MeasuredShape],
    prior: cost.Coefficients,
) -> cost.Coefficients:
    """Fits the formula's constants, and then the correction.

    A lone winner says nothing about kernels that were never tried, so a first fit may rank untried
    kernels far too high. Each further round adds challenges, which penalise the untried kernels
    that the model puts far ahead of a winner.
    """
    units = HIDDEN_UNITS if len(groups) >= MIN_SHAPES_FOR_HIDDEN_LAYER else 0
    formula = fit_formula(Dataset(_random_sample(groups, FORMULA_SHAPES)), prior)
    correction = Correction(formula, units)
    model = correction.fit(Dataset(groups))
    if not lone_winner_shapes:
        return model
    for seed in range(CHALLENGE_ROUNDS):
        challenges = [
            challenge_group(shape, model)
            for shape in _random_sample(lone_winner_shapes, CHALLENGED_SHAPES, seed)
        ]
        groups = [*groups, *challenges]
        model = correction.fit(Dataset(groups))
    return model


def _random_sample(items: Sequence[T], count: int, seed: int = 0) -> list[T]:
    """Returns a seeded random sample of at most `count` items."""
    return random.Random(seed).sample(items, min(count, len(items)))


def _prior(backend: Path) -> cost.Coefficients:
    """Returns the coefficients that a fit starts from.

    A backend whose shipped `model.json` came from a fit also has a `prior.json`, so that a refit
    does not start from an earlier fit's output. The other backends start from `model.json`.
    """
    files = (INSTANCES / backend / name for name in ("prior.json", "model.json"))
    return cost.read_coefficients(next(file for file in files if file.exists()))


def _write(file: Path, model: cost.Coefficients) -> None:
    """Writes the model as JSON, with each list of numbers on one line."""
    text = json.dumps(dataclasses.asdict(model), indent=2)
    list_without_strings = r"\[[^\]\"]*\]"
    one_line_lists = re.sub(
        list_without_strings, lambda match: json.dumps(json.loads(match[0])), text
    )
    write_atomically(file, one_line_lists + "\n")
