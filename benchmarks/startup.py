"""How long `tune --help` takes."""

import os
import resource
import subprocess
import sys
import time

from benchmarks.common import geomean


def clocks():
    return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds(*command):
    """On the wall clock, and of CPU."""
    before = clocks()
    subprocess.run([sys.executable, *command], capture_output=True, check=True)
    return [end - start for start, end in zip(before, clocks(), strict=True)]


def main():
    # An install has its bytecode, which the first run here writes.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for label, command in (("tune --help", ("-m", "tuner", "--help")), ("bare Python", ("-c", ""))):
        wall_s, cpu_s = zip(*[seconds(*command) for _ in range(21)][1:], strict=True)
        print(f"{label}: {geomean(wall_s, '{:.3f} s')}; CPU {geomean(cpu_s, '{:.3f} s')}")


if __name__ == "__main__":
    main()
