"""How long `tune estimate` takes, and how far off its predicted and borrowed times are.

An argument names an AITER checkout, through whose lookup the command is timed too.
"""

import statistics
import sys
from pathlib import Path

import pandas as pd

from benchmarks.logs import measure
from tuner.devices import ARCHITECTURES, describe
from tuner.shapes.costs import typical_us
from tuner.tables.trust import trusted_us
from tuner.tabletools.sources import read_sources
from tuner.values import next_power_of_two

TABLES = (
    Path(__file__).parents[2] / "shared/data/aiter-tables",
    Path(__file__).parents[1] / "results",
)
COMMAND = ("estimate", "deepseek-v3", "--tp", "8", "--target", "mi300x")
RUNS = 5


def timed_rows():
    for row in read_sources([folder for folder in TABLES if folder.is_dir()]).rows():
        problem, time_us = row.problem, trusted_us(row)
        if time_us and row.gfx in ARCHITECTURES and problem.op in ("gemm", "moe"):
            device = describe(*row.device_key)
            if problem.dtype in device.architecture.flops_per_clock:
                kind = f"{device.card} {problem.op}"
                series, bucket = (device.key, problem.series), next_power_of_two(problem.size)
                yield kind, series, problem.size, bucket, time_us / typical_us(problem, device)


def summarise(basis, rows, ratios):
    for kind, errors in (ratios - 1).abs().groupby(rows.kind):
        print(
            f"{basis}, {kind}: {len(errors):,} rows, median error {errors.median():.0%}, "
            f"nine in ten within {errors.quantile(0.9):.0%}"
        )


def main(aiters):
    for flags in ((), *(("--aiter", folder) for folder in aiters)):
        cpu_s = statistics.median(measure(*COMMAND, *flags)[0] for _ in range(RUNS))
        print(f"tune {' '.join((*COMMAND, *flags))}: {cpu_s:.2f} CPU s")
    rows = pd.DataFrame(timed_rows(), columns=["kind", "series", "size", "bucket", "over_typical"])
    is_bucket = rows["size"] == rows.bucket
    buckets = rows[is_bucket].drop_duplicates(["series", "bucket"])
    summarise("predicted", buckets, 1 / buckets.over_typical)
    lenders = buckets[["series", "bucket", "over_typical"]]
    between = rows[~is_bucket].merge(lenders, on=["series", "bucket"], suffixes=("", "_above"))
    summarise("borrowed", between, between.over_typical_above / between.over_typical)


if __name__ == "__main__":
    main(sys.argv[1:])
