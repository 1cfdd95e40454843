"""How long `tune --help`, `tune show` and `--top 10` take, the last two with a warm cache."""

import os
import resource
import subprocess
import sys
import time

from benchmarks.common import geomean

SHAPE = "--M 16 --N 4096 --K 8192 --dtype fp8 --target mi300x"
KERNEL = "a8w8_rowwise_64x16x16x256_16x16_1x1_16x4x1_16x4x1_1x16x1x4_4x4x1_1x1_interwave_v2"
COMMANDS = {
    "tune --help": "-m tuner --help",
    "tune show": f"-m tuner show {KERNEL} {SHAPE} --splitK 4",
    "tune gemm --top 10": f"-m tuner gemm {SHAPE} --mode predict --top 10 --no-save",
    "bare Python": "-c pass",
}


def clocks():
    return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds(*command):
    """Returns the wall time and the CPU time of one run."""
    before = clocks()
    subprocess.run([sys.executable, *command], capture_output=True, check=True)
    return [end - start for start, end in zip(before, clocks(), strict=True)]


def main():
    # An install has its bytecode, and the cache its kernels, after the first run here.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for label, command in COMMANDS.items():
        wall_s, cpu_s = zip(*[seconds(*command.split()) for _ in range(21)][1:], strict=True)
        print(f"{label}: {geomean(wall_s, '{:.3f} s')}; CPU {geomean(cpu_s, '{:.3f} s')}")


if __name__ == "__main__":
    main()
