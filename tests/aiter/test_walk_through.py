"""From a model's config to AITER's own lookup, on scripted timings.

TUNE_TEST_FULL=1 tunes the default sizes and looks up all of vLLM's and SGLang's.
"""

import csv
import json
import os
from pathlib import Path

import pytest

from tests import cpu_aiter, stand_in
from tests.aiter.support import deployed
from tests.tables.samples import read
from tuner.aiter import formats
from tuner.aiter.backend.base import RIVAL
from tuner.aiter.install import why_not_exportable
from tuner.devices import parse_target
from tuner.ops import OPS

pytest_plugins = ["tests.own_cache"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cache")]
IS_FULL = bool(os.environ.get("TUNE_TEST_FULL"))
TUNED, SERVED = ("", "--tokens vllm,sglang") if IS_FULL else ("--tokens 48", "--tokens 48")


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
def test_aiter_serves_our_row_at_every_size_of_a_model(tune, monkeypatch, model, target):
    Path("site/flydsl").mkdir(parents=True)  # AITER's FlyDSL kernels need only find it
    monkeypatch.syspath_prepend("site")
    install, device = cpu_aiter.install(), parse_target(target)
    flags = f"{model} --tp 8 --server sglang --target {target} --aiter {install.root}"
    script = stand_in.Script(cards=(target,), times_us={RIVAL.kernel: 1e7})
    with stand_in.installed(stand_in.in_threads(script)):
        tuned = tune(f"run {flags} {TUNED} --for aiter")
    result = tune(f"export --to aiter --json --aiter {install.root}")
    decisions = json.loads(result.stdout)["rows"]
    assert [row for row in decisions if row["outcome"] == "held"] == []
    # Where AITER ships our winner already, that row is ours too.
    shipped = [row["other"].rpartition(":") for row in decisions if row["outcome"] == "shipped"]
    ours = [read(file)[int(line) - 2] | {"table": file} for file, _, line in shipped]
    for path in Path("export/rows").glob("*.csv"):
        ours += [row | {"table": path.name} for row in read(path)]

    shapes = csv.DictReader(tune(f"shapes {flags} {SERVED}").stdout.splitlines())
    problems = [OPS[shape["op"]].from_cells(shape, "") for shape in shapes]
    reachable = [p for p in problems if not why_not_exportable(p, device, install)]
    assert len(reachable) >= 2, tuned.output
    with cpu_aiter.server(deployed(install.root, target)) as call:
        for problem in reachable:
            assert call("served", problem) == expected(problem, device, install, ours), problem


def expected(problem, device, install, ours):
    """From our row at the first size that AITER tries."""
    problem = problem.with_device_defaults(device)
    format = formats.format_of(problem)
    wanted = format.cells(problem, device.gfx)
    del wanted[format.axis]
    rows = [row for row in ours if format.stem in row["table"]]
    rows = [row for row in rows if (wanted | row).items() >= wanted.items()]
    sizes = install.sizes_tried(format, problem.size, getattr(problem, "N", 0))
    row = next((r for size in sizes for r in rows if r[format.axis] == str(size)), None)
    assert row, f"no row of ours for {problem}"
    if format is formats.MOE:
        stages = filter(None, (row["kernelName1"], row["kernelName2"]))
        return "+".join("cktile" if "cktile" in s else s for s in stages), int(row["block_m"])
    return row["kernelName"] or row["solidx"], int(row["splitK"])
