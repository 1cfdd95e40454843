"""How fast merge, diff and check are, and how they grow: python -m benchmarks.tables"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tuner import csvfile
from tuner.aiter import formats
from tuner.devices import CARDS
from tuner.kernels import registry
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm

# About as in the tables that AITER ships.
ROWS = 31_000
SIZES = sorted({*(2**power for power in range(15)), *range(16, 1024, 16)})
ROWS_PER_FILE = 500
KERNELS, KERNELS_PER_SERIES = 19, 8


def write_tables(folder: Path, rows: int) -> None:
    """Block-scale tables in AITER's layout, with kernels that `check` has to judge."""
    draw, format = random.Random(0), formats.BLOCKSCALE
    example = Gemm(M=64, N=4096, K=4096, dtype="fp8", scale="block")
    families = registry.families_for(example, CARDS["mi300x"], ["ck"])
    rankings = (f.rank(example, CARDS["mi300x"], Space(exportable=True), KERNELS) for f in families)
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


def measure(*arguments: object) -> str:
    """CPU time, which unlike the clock does not depend on what else the machine does."""
    command = [sys.executable, "-m", "tuner", *map(str, arguments)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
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


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="real tables, in place of generated ones")
    real = parser.parse_args(arguments or []).tables
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if real:
            report(str(real), real, folder / "merged")
            return
        for rows in (ROWS // 100, ROWS, 10 * ROWS):
            write_tables(folder / f"in{rows}", rows)
            report(f"{rows:,} rows", folder / f"in{rows}", folder / f"out{rows}")


if __name__ == "__main__":
    main(sys.argv[1:])
