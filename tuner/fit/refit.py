"""From tables to model files."""

import dataclasses
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tuner.backends import cost
from tuner.errors import TuneError
from tuner.files import write_atomically
from tuner.fit.contests import Contest, contests_by_family
from tuner.fit.dataset import Dataset
from tuner.fit.solve import fit
from tuner.tables.row import Row

LEAST_SHAPES = 10
MOST_SHAPES = 6000
# Kernels slower than this, against the best of a sweep, teach nothing about winners.
SLOWEST = 2


class Fitted(NamedTuple):
    family: str
    shapes: int
    file: Path


def refit(rows: Iterable[Row], folder: Path, products: int) -> Iterator[Fitted]:
    by_family = contests_by_family(rows)
    enough = {family: found for family, found in by_family.items() if len(found) >= LEAST_SHAPES}
    if not enough:
        raise TuneError(f"no family has {LEAST_SHAPES} measured shapes in these tables; add more")
    for family, contests in enough.items():
        sample = random.Random(0).sample(contests, min(MOST_SHAPES, len(contests)))
        start = cost.coefficients(family.model_file.with_name("model.json"))
        coefficients = fit(Dataset(family, list(map(_contenders, sample))), start, products)
        file = folder / family.model_file
        write_atomically(file, json.dumps(dataclasses.asdict(coefficients), indent=2) + "\n")
        yield Fitted(family.title, len(sample), file)


def _contenders(contest: Contest) -> Contest:
    limit_us = SLOWEST * min(contest.times_us.values())
    return dataclasses.replace(
        contest, times_us={c: t for c, t in contest.times_us.items() if t < limit_us}
    )
