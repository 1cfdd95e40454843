"""The wall time of `tune --help`."""

import os
import subprocess
import sys
import time

from benchmarks.common import geomean


def main():
    # An install has its bytecode, which the first run here writes.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    def seconds(*command):
        start = time.perf_counter()
        subprocess.run([sys.executable, *command], capture_output=True, check=True)
        return time.perf_counter() - start

    for label, command in (("tune --help", ("-m", "tuner", "--help")), ("bare Python", ("-c", ""))):
        print(f"{label}: {geomean([seconds(*command) for _ in range(21)][1:], '{:.3f} s')}")


if __name__ == "__main__":
    main()
