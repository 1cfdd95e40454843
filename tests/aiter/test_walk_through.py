"""From a model's config to AITER's own lookup, on scripted timings.

TUNE_TEST_TOKENS=vllm takes all of that server's sizes, and several minutes.
"""

import csv
import json
import os

import pytest

from tests import cpu_aiter, stand_in
from tests.aiter.support import exported, shell, source
from tuner.aiter import formats
from tuner.aiter.backend.base import RIVAL
from tuner.aiter.install import why_not_exportable
from tuner.devices import parse_target
from tuner.ops import OPS

pytestmark = pytest.mark.slow
TOKENS = os.environ.get("TUNE_TEST_TOKENS", "48")


@pytest.mark.parametrize(
    ("model", "target"),
    [
        ("llama-70b", "mi300x"),
        ("llama-70b --dtype fp8", "mi300x"),
        ("deepseek-v3", "mi300x"),
        ("qwen3-235b-a22b", "mi300x"),
        ("gpt-oss-120b", "mi355x"),
        ("kimi-k2", "mi300x"),
    ],
)
def test_aiter_serves_our_row_at_every_size_of_a_model(tune, model, target):
    install, device = cpu_aiter.install(), parse_target(target)
    flags = f"{model} --tp 8 --tokens {TOKENS} --target {target} --aiter {install.root}"
    script = stand_in.Script(cards=(target,), times_us={RIVAL.kernel: 1e7})
    with stand_in.installed(stand_in.in_threads(script)):
        tuned = tune(f"run {flags} --for aiter")
    result = tune(f"export --to aiter --bf16-only --json --aiter {install.root}")
    assert [row for row in json.loads(result.stdout)["rows"] if row["outcome"] == "held"] == []

    shapes = csv.DictReader(tune(f"shapes {flags}").stdout.splitlines())
    problems = [OPS[shape["op"]].from_cells(shape, "") for shape in shapes]
    reachable = [p for p in problems if not why_not_exportable(p, device, install)]
    assert len(reachable) >= 3, tuned.output
    with cpu_aiter.server(source("export/apply.sh", shell(install.root, target))) as call:
        for problem in reachable:
            assert call("served", problem) == expected(problem, device, install), problem


def expected(problem, device, install):
    """From the exported row at the first size that AITER tries, or from its own if it is ours."""
    problem = problem.as_run(device)
    format = formats.format_of(problem)
    wanted = format.cells(problem, device.gfx)
    del wanted[format.axis]
    rows = [row for row in exported(format.file_name) if (wanted | row).items() >= wanted.items()]
    sizes = install.sizes_tried(format, problem.size, getattr(problem, "N", 0))
    row = next((r for size in sizes for r in rows if r[format.axis] == str(size)), None)
    assert row, f"no row of ours for {problem}"
    if format is formats.MOE:
        return "+".join(filter(None, (row["kernelName1"], row["kernelName2"]))), int(row["block_m"])
    return row["kernelName"] or row["solidx"], int(row["splitK"])
