"""The guided search against recorded exhaustive sweeps, whose times count as exact."""

import csv
import gzip
import math
import os
import re
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

from tests.stand_in import Notes, Script, ScriptedBench, ThreadExecutor
from tuner.backends.triton.gemm import FAMILIES
from tuner.devices import CARDS
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status, Verdict
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.search import run
from tuner.search.history import History
from tuner.search.request import Request
from tuner.search.settings import DEFAULTS
from tuner.search.strategy import Guided

LANDSCAPE = Path(__file__).parent / "data/h100-landscape.csv.gz"
MOE_STAGES = LANDSCAPE.with_name("h100-moe-stages.csv.gz")
DEVICE = CARDS["h100"]


def read_landscape(path=LANDSCAPE):
    sweeps = defaultdict(dict)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            shape = tuple((name, row[name]) for name in ("M", "N", "K", "dtype", "scale"))
            candidate = Candidate("triton", row["kernelName"], int(row["split_k"]))
            sweeps[shape][candidate] = float(row["us"])
    return {Gemm.from_cells(dict(shape), str(path)): times for shape, times in sweeps.items()}


def guided(family, problem, lessons, device=DEVICE, max_timed=DEFAULTS.max_timed):
    """Returns the search that a race runs in one family, with the default settings."""
    pool = family.rank(problem, device, Space(), DEFAULTS.pool).entries
    return Guided(problem, device, {family: pool}, lessons, DEFAULTS, max_timed)


def replay(sweeps, family=FAMILIES[0], *, alone=True):
    """Returns, for each shape, the best time over the guided winner's, and the count timed."""
    lag = len(sweeps) if alone else DEFAULTS.races_per_gpu
    history, scores = History(list(sweeps), lag, {}, DEFAULTS), []
    for problem, times in sweeps.items():
        search, tried = guided(family, problem, history.lessons(problem)), {}
        while batch := search.propose(tried):
            tried |= {candidate: times.get(candidate) for candidate in batch}
        timed = {candidate: time_us for candidate, time_us in tried.items() if time_us}
        history.learn(problem, {problem: timed})
        scores.append((min(times.values()) / min(timed.values()), len(timed)))
    return scores


class RecordedStages(ScriptedBench):
    """Replays timings, and gives a MoE layer the sum of its stages' recorded times."""

    def __init__(self):
        super().__init__(Script(cards=("h100",)), 0)
        self.sweeps = defaultdict(dict)
        with gzip.open(MOE_STAGES, "rt") as file:
            for row in csv.DictReader(file):
                layer = Moe.from_cells(row, str(MOE_STAGES)).lookup_shape(DEVICE)
                self.sweeps[layer.series, layer.tokens][row["kernelName"]] = layer, float(row["us"])

    def check(self, trial):
        is_ragged = trial.problem.tokens % 2
        return Verdict(Status.PASSED if is_ragged or self._time_us(trial) else Status.REFUSED, 0)

    def sample(self, trial, count):
        return Verdict(Status.PASSED, samples_us=(self._time_us(trial),) * count)

    def _time_us(self, trial):
        layer = Moe.from_cells(trial.problem.cells(), "")
        known, names = self.sweeps[layer.series, layer.tokens], trial.candidate.kernel.split("+")
        return all(name in known for name in names) and sum(known[name][1] for name in names)


def replay_moe():
    """Returns the same scores as `replay`, from a whole tuning run of each MoE layer."""
    bench, scores = RecordedStages(), []
    for sweep in list(bench.sweeps.values()):
        fastest = defaultdict(lambda: math.inf)
        for name, (layer, time_us) in sweep.items():  # noqa: B007
            stage, height = re.search(r"moe(\d)_(\d+)x", name).groups()
            fastest[height, stage] = min(fastest[height, stage], time_us)
        best_us = min(fastest[height, "1"] + fastest[height, "2"] for height, _ in list(fastest))
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, TUNE_CACHE=folder),
        ):
            request = Request([layer], Path(folder), backends=("triton",))
            (outcome,) = run.tune(request, ThreadExecutor([bench]), Notes())
        scores.append((best_us / outcome.row.time_us, outcome.timed))
    return scores


def summary(scores):
    shares, counts = zip(*scores, strict=True)
    return statistics.geometric_mean(shares), min(shares), statistics.mean(counts)


def main():
    print("Replays of recorded H100 sweeps, on which the search was developed:")
    for op, scores in (("GEMM", replay(read_landscape())), ("MoE", replay_moe())):
        mean, worst, timed = summary(scores)
        print(f"  {op}: {mean:.1%} of the best, worst {worst:.1%}, {timed:.1f} timed a shape")


if __name__ == "__main__":
    main()
