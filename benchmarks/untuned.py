"""Speed at sizes that have no row, against tuning those sizes and against having no table.

With `--record FILE` it runs the shapes that lookup was developed on, and keeps every row's time at
every untuned size, for the tests to replay.
"""

import sys
import tempfile
from pathlib import Path

import tuner
from benchmarks import common
from tests.tables.access import put_rows, read_table, table_path
from tuner import csvfile
from tuner.gpu.device import Gpu
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.bench import Setup

UNTUNED = (3, 24, 100, 300, 700, 3000)
TABLES = {
    "six tuned sizes": (1, 16, 64, 256, 2048, 8192),
    "powers of two": (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192),
}
DTYPES = ("bf16", "fp8", "int8")
DEVELOPED_ON = ((1280, 8192), (8192, 1024), (7168, 2048))
TORCH = Candidate("vendor", "torch")


def main(record=None):
    weights = DEVELOPED_ON if record else common.NEW_WEIGHTS[:3]
    sizes = sorted({*UNTUNED, *(size for tuned in TABLES.values() for size in tuned)})
    # Each type has two of the three weights.
    pairs = [(dtype, weights[i - 1], weights[i]) for i, dtype in enumerate(DTYPES)]
    folder = Path(tempfile.mkdtemp(prefix="untuned-", dir=common.RESULTS))
    common.tune([p for dtype, *own in pairs for p in common.gemms(dtype, sizes, own)], folder)

    gpu = Gpu(0)
    gpu.activate()
    rows = read_table(table_path(folder, gpu.device.key, "gemm"), "gemm")
    for label, tuned in TABLES.items():
        put_rows(folder / label, *(row for row in rows if row.problem.M in tuned))
    scores, records = {label: [] for label in TABLES}, [row.record() for row in rows]
    for row in (row for row in rows if row.problem.M in UNTUNED):
        problem = row.problem
        others = [other.candidate for other in rows if other.problem.series == problem.series]
        usable = [c for c in others if record and not registry.why_invalid(problem, gpu.device, c)]
        candidates = list(dict.fromkeys([row.candidate, TORCH, *usable]))
        launches = [served_from(folder / label) for label in TABLES]
        launches += [common.load(problem, gpu, candidate) for candidate in candidates]
        times = common.head_to_head(Setup(problem, gpu), launches)
        known = dict(zip(candidates, times[len(TABLES) :], strict=True))
        for label, served_us in zip(TABLES, times, strict=False):
            scores[label].append((known[row.candidate] / served_us, known[TORCH] / served_us))
        print(f"  {problem}:", *(f"{a:.2f} {b:.2f} |" for a, b in (s[-1] for s in scores.values())))
        records += [
            {**problem.cells(), "backend": c.backend, "kernelName": c.kernel, "split_k": c.split_k}
            | {"us": f"{time_us:.3f}", "is_borrowed": 1}
            for c, time_us in known.items()
        ]
    for label, pairs in scores.items():
        of_tuned, of_torch = zip(*pairs, strict=True)
        print(
            f"{gpu.device.card}, {label}: {common.geomean(of_tuned, '{:.1%}')} of tuning that M, "
            f"worst {min(of_tuned):.1%}; {common.geomean(of_torch)} no table, "
            f"worst {min(of_torch):.3f}x"
        )
    if record:
        columns = [*rows[0].problem.cells(), "backend", "kernelName", "split_k", "us"]
        columns += ["baseline_us", "is_borrowed"]
        cells = ({name: str(found.get(name, "")) for name in columns} for found in records)
        Path(record).write_text(csvfile.render(columns, cells))


def served_from(results):
    return lambda _, *inputs: tuner.gemm(*inputs[:5], results=results)


if __name__ == "__main__":
    main(sys.argv[2] if sys.argv[1:2] == ["--record"] else None)
