"""What large tables cost tuning, lookup, merge, diff and check: python -m benchmarks.tables"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.stand_in import Script
from tests.tables.access import FOR_AITER
from tuner import csvfile
from tuner.aiter import formats
from tuner.backends.ck import pinned
from tuner.devices import CARDS
from tuner.kernels import registry
from tuner.ops.gemm import Gemm
from tuner.tables.row import RESOURCE_COLUMNS, Row, table_columns

# About as in the tables that AITER ships.
ROWS = 31_000
SIZES = sorted({*(2**power for power in range(15)), *range(16, 1024, 16)})
ROWS_PER_FILE = 500
KERNELS, KERNELS_PER_SERIES = 19, 8
# What the first dispatched call does with the tables.
FIRST_LOOKUP = """
import pathlib, sys
from tuner.devices import CARDS
from tuner.ops.gemm import Gemm
from tuner.consumers.dispatch import Dispatch
from tuner.tables.store import Tables
shape = Gemm(M=24, N=1024, K=2048, dtype="int8")
assert next(Dispatch().choices(Tables(pathlib.Path(sys.argv[1])), shape, CARDS["mi300x"])).row
"""


def write_tables(folder: Path, rows: int) -> None:
    """Writes block-scale tables in AITER's layout, with kernels that `check` has to judge."""
    draw, format = random.Random(0), formats.BLOCKSCALE
    example = Gemm(M=64, N=4096, K=4096, dtype="fp8", scale="block")
    families = registry.families_for(example, CARDS["mi300x"], ["ck"])
    rankings = (f.rank(example, CARDS["mi300x"], FOR_AITER, KERNELS) for f in families)
    kernels = [entry.candidate.kernel for ranking in rankings for entry in ranking.entries]
    lines = []
    for series in range(-(-rows // len(SIZES))):
        device = CARDS[draw.choice(["mi300x", "mi308x", "mi355x"])]
        N, K = 128 * (series % 101 + 4), 512 * (series // 101 + 2)
        ids = draw.sample(range(len(kernels)), KERNELS_PER_SERIES)
        for M in SIZES:
            time_us = 5 + 3 * Gemm(M=M, N=N, K=K, dtype="fp8", scale="block").roofline_us(device)
            number = draw.choice(ids)
            cells = (*device.key, M, N, K, "ck", number, 0, f"{time_us:.4f}", kernels[number])
            lines.append([*map(str, cells), "100.0", "1000.0", "0.0"])
    folder.mkdir()
    for start in range(0, rows, ROWS_PER_FILE):
        text = csvfile.render_lines(format.columns, lines[start : min(rows, start + ROWS_PER_FILE)])
        (folder / f"{format.stem}_{start}.csv").write_text(text)


def write_one_table(path: Path, rows: int) -> None:
    """Writes one of our tables, with full rows for one device.

    It has no `_origin` column, so a save must add one.
    """
    shape, device = Gemm(M=16, N=512, K=1024, dtype="int8"), CARDS["mi300x"]
    (family, *_) = registry.families_for(shape, device, ["ck"])
    (leader,) = family.rank(shape, device, FOR_AITER, 1).entries
    cells = {"us": "9000.000", "tflops": "100.00", "bw": "1000.00", "error": "0.002"}
    cells |= {"card": "AMD Instinct MI300X", "date": "2026-08-22T14:30:00Z", "noise": "0.0020"}
    cells |= {
        "driver": "torch-2.9.1+rocm7.2.0 hip-7.2.26015",
        "toolchain": "clang-22.1.0 ck-0123abcd",
    }
    cells |= {"baseline": "vendor torch", "baseline_us": "9900.000", "build": "0123456789ab"}
    cells["scope"] = "ck"
    cells |= {"registers": "128", "spills": "0", "lds_bytes": "32768", "occupancy": "2"}
    series = ((128 * (n % 101 + 4), 512 * (n // 101 + 2)) for n in itertools.count())
    shapes = (replace(shape, M=M, N=N, K=K) for N, K in series for M in SIZES)
    records = (Row.of(device, each, leader.candidate, **cells).record() for each in shapes)
    path.parent.mkdir(parents=True)
    path.write_text(
        csvfile.render(
            [*table_columns("gemm"), "scope", *sorted(RESOURCE_COLUMNS)],
            itertools.islice(records, rows),
        )
    )


def measure(*arguments: object) -> str:
    return measure_command([sys.executable, "-m", "tuner", *map(str, arguments)])


def measure_command(command: list[str]) -> str:
    """Measures a command's CPU time, which does not depend on the machine's load."""
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"{' '.join(command)} failed")
    return f"{usage.ru_utime + usage.ru_stime:6.2f} CPU s {usage.ru_maxrss / 1024:6.0f} MiB"


def report(title: str, tables: Path, merged: Path) -> None:
    print(title)
    print(f"  merge        {measure('merge', tables, '-o', merged)}")
    print(f"  merge again  {measure('merge', tables, '-o', merged)}")
    print(f"  diff         {measure('diff', tables, merged)}")
    print(f"  check        {measure('check', tables)}", flush=True)


def report_one_shape(results: Path, rows: int) -> None:
    """Times tuning one shape on a scripted GPU with no compile, so only the table costs time."""
    table = results / CARDS["mi300x"].folder / "gemm.csv"
    # In another process: a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_one_table, table, rows).result()
    shape = ["gemm", "--M", "24", "--N", "1024", "--K", "2048", "--dtype", "int8"]
    tuning = Script().command(*shape, "--backend", "vendor", "--results", results)
    lookup = [sys.executable, "-c", FIRST_LOOKUP, str(results)]
    print(f"One shape beside {rows:,} rows, with Python's start")
    print(f"  tune         {measure_command(tuning)}")
    print(f"  first lookup {measure_command(lookup)}")
    table.rename(table.with_name("gemm.aiter.csv"))
    export = ["export", "--to", "aiter", "--results", results, "-o", results.with_name("export")]
    print(f"  export all   {measure(*export, '--aiter', pinned.aiter_release())}", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="real tables, in place of generated ones")
    real = parser.parse_args(arguments or []).tables
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if real:
            report(str(real), real, folder / "merged")
            return
        report_one_shape(folder / "results", 300_000)
        for rows in (ROWS // 100, ROWS, 10 * ROWS):
            write_tables(folder / f"in{rows}", rows)
            report(f"{rows:,} rows", folder / f"in{rows}", folder / f"out{rows}")


if __name__ == "__main__":
    main(sys.argv[1:])
