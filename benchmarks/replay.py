"""The guided search against recorded exhaustive sweeps, whose times count as exact."""

import csv
import gzip
import statistics
from collections import defaultdict
from pathlib import Path

from tuner.backends.candidate import Candidate
from tuner.backends.space import Space
from tuner.backends.triton.gemm import FAMILIES
from tuner.devices import CARDS
from tuner.ops.gemm import Gemm
from tuner.search import strategy
from tuner.search.experience import Experience

LANDSCAPE = Path(__file__).parent / "data/h100-landscape.csv.gz"
DEVICE = CARDS["h100"]


def read_landscape(path=LANDSCAPE):
    sweeps = defaultdict(dict)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            shape = tuple((name, row[name]) for name in ("M", "N", "K", "dtype", "scale"))
            candidate = Candidate("triton", row["kernelName"], int(row["split_k"]))
            sweeps[shape][candidate] = float(row["us"])
    return {Gemm.from_cells(dict(shape), str(path)): times for shape, times in sweeps.items()}


def replay(sweeps, family=FAMILIES[0], *, alone=True):
    """For each shape: the best time over the guided winner's, and how many were timed."""
    experience, scores = Experience(DEVICE, {}), []
    for problem, times in sweeps.items():
        experience = Experience(DEVICE, {}) if alone else experience
        pool = family.rank(problem, DEVICE, Space(), strategy.POOL).entries
        search, tried = strategy.Guided(problem, {family: pool}, experience), {}
        while batch := search.propose(tried):
            tried |= {candidate: times.get(candidate) for candidate in batch}
        timed = {candidate: time_us for candidate, time_us in tried.items() if time_us}
        experience.learn(problem, timed)
        scores.append((min(times.values()) / min(timed.values()), len(timed)))
    return scores


def summary(scores):
    shares, counts = zip(*scores, strict=True)
    return statistics.geometric_mean(shares), min(shares), statistics.mean(counts)


def main():
    sweeps = read_landscape()
    mean, worst, timed = summary(replay(sweeps))
    print(f"Replay of {len(sweeps)} recorded H100 sweeps, which the model was fitted to:")
    print(f"  {mean:.1%} of the best, worst {worst:.1%}, {timed:.1f} timed a shape")


if __name__ == "__main__":
    main()
