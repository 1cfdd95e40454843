"""A race's worker in the overlay that has none of our rows."""

import os
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.aiter.support import builds, export, shell, snapshot, solution, source
from tests.cpu_aiter import rocm
from tests.tables.samples import STAGE_1, STAGE_2
from tuner import settings
from tuner.aiter import formats, probe
from tuner.aiter.backend.base import inventory
from tuner.aiter.own_kernels import parse_moe
from tuner.devices import DEFAULT_TARGET
from tuner.executors.process import Worker
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow  # needs the release's sources
LAYER = Moe(tokens=16, model_dim=512, inter_dim=256, experts=4, topk=2, dtype="fp8")
TWO_STAGES = Candidate("aiter", f"m32:{STAGE_1}+{STAGE_2}")


def worker(environment):
    return cpu_aiter.server(environment, "start_worker")


def prebuild(site, names):
    module = probe.moe_module(site, LAYER).name
    (site / f"aiter/jit/{module}.so").write_text("\0".join(names))
    return module


def test_a_module_with_another_gpus_kernels_is_built_anew_outside_aiter():
    site = cpu_aiter.copy("site")
    module = prebuild(site, [STAGE_1])
    files = snapshot(site)
    with worker(shell(site)) as call:
        verdict, _ = call("check", LAYER, TWO_STAGES)
    assert verdict.passed, verdict.detail
    assert builds() == [module]
    assert snapshot(site) == files


def test_a_whole_module_is_used_and_a_kernel_that_it_lacks_is_refused():
    site = cpu_aiter.copy("site")
    with settings.changed(aiter=site):
        first, second = inventory(DEFAULT_TARGET).ck_stages(
            LAYER.with_device_defaults(DEFAULT_TARGET)
        )
    prebuild(site, first + second)
    unlisted = TWO_STAGES._replace(kernel=TWO_STAGES.kernel.replace("x64x128", "x256x128", 1))
    with worker(shell(site)) as call:
        assert call("check", LAYER, TWO_STAGES)[0].passed
        assert "lacks the kernel" in call("check", LAYER, unlisted)[0].detail
    assert builds() == []


def test_a_failed_build_is_tried_once_in_a_run_and_gives_the_compilers_message():
    environment = shell(cpu_aiter.copy("site")) | {rocm.COMPILER_ERROR: "no member named 'Run'"}
    for _ in range(2):  # the second worker follows a crash
        with worker(environment) as call:
            call("prepare", LAYER)
            verdict, _ = call("check", LAYER, TWO_STAGES)
        assert "error: no member named 'Run'" in verdict.detail
        assert not verdict.lasting
    assert len(builds()) == 1


def test_a_row_that_aiters_python_drops_is_a_failure():
    site = cpu_aiter.copy("site")
    drop = 'logger.warning("discarding the config; using default heuristics"); cfg = None'
    cpu_aiter.edit(
        site,
        formats.MOE.op.file,
        lambda text: text.replace("\n    if cfg is None", f"\n    {drop}\n    if cfg is None"),
    )
    with worker(shell(site)) as call:
        assert "the op ignores the row" in call("check", LAYER, TWO_STAGES)[0].detail


def test_a_search_of_hipblaslt_that_runs_out_of_time_keeps_what_it_found():
    problem = Gemm(M=16, N=256, K=1024, dtype="bf16")
    with worker(shell(cpu_aiter.copy("site"))) as call:
        assert [len(call("discovered", problem, seconds)) for seconds in (1, 60)] == [1, 2]


def _variables(_):
    return [name for name in os.environ if name.startswith(("AITER_CONFIG", "AITER_JIT"))]


def test_a_worker_never_inherits_an_applied_export(tune, monkeypatch):
    site = cpu_aiter.copy("site")
    export(tune, site, solution(7))
    for name, value in source("export/apply.sh", shell(site)).items():
        monkeypatch.setenv(name, value)
    child = Worker(object)
    try:
        assert len(_variables(None)) == 2
        assert child.call(_variables, deadline_s=60) == []
    finally:
        child.stop(for_good=True)


@pytest.mark.parametrize("has_column", [True, False])
def test_non_temporal_loads_are_raced_where_aiters_table_has_the_column(has_column):
    site = cpu_aiter.copy("site")
    table = Path(site, "aiter/configs", formats.MOE.file_name)
    if has_column:
        table.write_text(f"{table.read_text().strip()},nt\n")
    layer = Moe(**LAYER.fields() | {"scale": "block"}).with_device_defaults(DEFAULT_TARGET)
    with settings.changed(aiter=site):
        _, own = registry.families_for(layer, DEFAULT_TARGET, ["aiter"])
        ranked = [e.candidate for e in own.rank(layer, DEFAULT_TARGET, Space(), None).entries]
        twins = [candidate for candidate in ranked if parse_moe(candidate.kernel).nt]
        assert {inventory(DEFAULT_TARGET).cells(layer, twin)["nt"] for twin in twins} <= {"1"}
    assert bool(twins) == has_column
    assert all("moe_ck2stages" in twin.kernel for twin in twins)
