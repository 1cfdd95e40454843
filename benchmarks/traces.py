"""How fast `tune shapes` reads a profiler trace, and in how much memory.

The events come in the mix and the sizes of an eager decoder's: three ops for each kernel, and one
kernel in seven a GEMM. Arguments are the traces' sizes in MB.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.logs import LAYERS, MB, measure

KERNELS_A_CALL = 7
OPS_A_KERNEL = 3
MAX_TOKENS = 512
KERNEL = "void at::native::vectorized_elementwise_kernel<8, " + "c10::BFloat16, " * 30 + ">"


def event(category, name, start, length, arguments):
    place = {"ph": "X", "cat": category, "name": name, "pid": 641, "tid": 641}
    return json.dumps(place | {"ts": start + 0.25, "dur": length, "args": arguments}) + ",\n"


def host_events(number, draw):
    (n, k), m, start = draw.choice(LAYERS), draw.randint(1, MAX_TOKENS), 100 * number
    inputs = {"Concrete Inputs": ["", ""], "Input type": ["c10::BFloat16"] * 2}
    inputs |= {"Input Strides": [[k, 1], [k, 1]], "Input Dims": [[m, k], [n, k]], "Ev Idx": number}
    name = "aten::mul" if number % KERNELS_A_CALL else "aten::linear"
    views = event("cpu_op", "aten::as_strided", start + 1, 2, inputs) * (OPS_A_KERNEL - 1)
    return event("cpu_op", name, start, 50, inputs) + views


def gpu_events(number):
    start, link = 100 * number, {"External id": number, "correlation": number}
    grid = {"stream": 7, "registers per thread": 32, "grid": [32, 1, 1], "block": [128, 1, 1]}
    return (
        event("kernel", KERNEL, start + 60, 9.5, link | grid)
        + event("cuda_runtime", "hipLaunchKernel", start + 10, 5, link)
        + 2 * event("ac2g", "ac2g", start + 10, 0, {})
    )


def write(path, size_bytes):
    """Writes a trace in the profiler's order: all host events, and then all GPU events."""
    draw = random.Random(0)
    numbers = range(size_bytes // len(host_events(10**5, draw) + gpu_events(10**5)))
    with path.open("w") as trace:
        trace.write('{"schemaVersion": 1, "traceEvents": [\n')
        trace.writelines(host_events(number, draw) for number in numbers)
        trace.writelines(map(gpu_events, numbers))
        trace.write('{"name": "Record Window End"}]}')


def main(sizes_mb):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        for size_mb in sizes_mb:
            write(path, size_mb * MB)
            cpu_s, peak_mb = measure("shapes", path)
            rate = path.stat().st_size / MB / cpu_s
            print(f"{size_mb:5} MB {cpu_s:6.1f} CPU s {rate:4.0f} MB/s {peak_mb:4.0f} MB peak")


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or (100, 1000))
