"""A real CK kernel, from `tune gemm` to `tuner.gemm`."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch

import tuner
from tests import rig
from tests.tables.samples import read, write
from tuner.backends.ck import recipe
from tuner.build.recipe import content_hash
from tuner.cli import tuning
from tuner.consumers.dispatch import Dispatch
from tuner.executors.isolated import IsolatedBench
from tuner.executors.local import LocalExecutor
from tuner.measure.check import Checker
from tuner.ops.gemm import Gemm
from tuner.ops.workload import Random
from tuner.runtime import dispatcher, plans

KERNEL = "a8w8_rowwise_64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1_intrawave_v1"
FLAGS = "gemm --M 32 --N 40 --K 128 --dtype int8 --bias --backend ck --space space.csv"


@pytest.fixture
def gpu(monkeypatch, caplog):
    gpu = rig.open_gpu()
    monkeypatch.setattr(plans, "open_gpu", lambda where: gpu)
    caplog.set_level(logging.DEBUG, "tuner")
    Path("space.csv").write_text(f"kernelName\n{KERNEL}\n")
    tuner.configure(miss_log="misses")
    yield gpu
    tuner.configure()


def open_with_only_ck(index):
    """Takes torch out of the runner's races, because it beats any CK kernel on the CPU runtime."""
    Dispatch.backends = ("ck",)
    return IsolatedBench(index, rig.open_bench)


@pytest.fixture
def tuned(gpu, tune, monkeypatch, tmp_path_factory):
    kept = tmp_path_factory.getbasetemp() / "dispatch-results"
    if not kept.exists():
        monkeypatch.setattr(tuning, "open_executor", lambda *_: LocalExecutor(1, open_with_only_ck))
        done = tune(FLAGS, "--results", kept)
        assert done.exit_code == 0, done.output
    shutil.copytree(kept, "results")


def call(gpu, M=32, function=tuner.gemm, **shape):
    workload = Gemm(**{"M": M, "N": 40, "K": 128, "dtype": "int8", "bias": True} | shape).workload()
    inputs = workload.inputs(Random(gpu.device, gpu.where))
    verdict = Checker(workload, inputs).judge(function(*inputs[:5]), 8)
    assert verdict.passed, verdict


@pytest.mark.slow
@pytest.mark.parametrize(("M", "tier"), [(32, "exact"), (19, "padded")])
def test_tuned_kernel_runs_and_needs_no_compiler(gpu, tuned, caplog, monkeypatch, M, tier):
    def no_toolchain():
        raise tuner.TuneError("no compiler here")

    monkeypatch.setattr(recipe.CkRecipe, "toolchain", staticmethod(no_toolchain))
    call(gpu, M)
    assert KERNEL in caplog.messages[-1]
    assert caplog.messages[-1].endswith(f"({tier})")
    assert not Path("misses").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("M", "checks"), [(3, 0), (70, 1)])
def test_borrowed_kernel_is_a_miss_and_is_checked_above_its_size(
    gpu, tuned, caplog, monkeypatch, tmp_path, M, checks
):
    (table,) = Path("results").glob("*/gemm.csv")
    write(table, *(row | {"baseline_us": 10 * float(row["us"])} for row in read(table)))
    monkeypatch.setattr(dispatcher, "content_hash", lambda *parts: tmp_path / content_hash(*parts))
    done, check = [], Checker.check
    monkeypatch.setattr(Checker, "check", lambda *given: done.append(1) or check(*given))
    call(gpu, M)
    assert any(KERNEL in line and line.endswith("(borrowed)") for line in caplog.messages)
    assert len(done) == checks
    assert f'"M": "{M}"' in Path("misses").read_text()


@pytest.mark.slow
def test_call_works_under_torch_compile_with_a_dynamic_m(gpu, tuned):
    compiled = torch.compile(tuner.gemm, fullgraph=True, dynamic=True, backend="aot_eager")
    for M in (32, 19):
        call(gpu, M, compiled)


@pytest.mark.slow
def test_strided_and_leading_dimensions_give_the_same_result(gpu, tuned):
    def awkward(x, w, x_scale, w_scale, bias):
        x, x_scale = x.T.contiguous().T.unflatten(0, (4, 8)), x_scale.view(4, 8, 1)
        return tuner.gemm(x, w, x_scale, w_scale.T, bias).flatten(0, 1)

    call(gpu, 32, awkward)


@pytest.mark.slow
def test_predicted_kernel_runs_only_once_it_passes_its_check(gpu, tune, caplog, monkeypatch):
    assert tune(FLAGS, "--mode", "predict").exit_code == 0
    with monkeypatch.context() as patch:
        patch.setattr(dispatcher, "content_hash", lambda *_: "never checked")
        patch.setattr(dispatcher.Checker, "check", lambda self, *_: self.judge(torch.zeros(1), 1))
        with pytest.raises(tuner.NoKernelError, match="wrong result"):
            patch.setattr(Dispatch, "choices", only_first(Dispatch.choices))
            call(gpu)
    call(gpu)
    assert any(KERNEL in line and line.endswith("(predicted)") for line in caplog.messages)


@pytest.mark.slow
def test_pass_with_one_row_does_not_stand_for_more(gpu, tune, monkeypatch, tmp_path):
    flags = FLAGS.replace("--M 32", "--M 1,32")
    assert tune(flags, "--mode", "predict").exit_code == 0
    # Passes are recorded here, so that none from an earlier run counts.
    monkeypatch.setattr(dispatcher, "content_hash", lambda *parts: tmp_path / content_hash(*parts))
    checks, check = [], Checker.check
    monkeypatch.setattr(Checker, "check", lambda *given: checks.append(1) or check(*given))
    for M in (1, 32, 19):
        call(gpu, M)
    assert len(checks) == 2


@pytest.mark.slow
def test_with_no_memory_for_a_check_torch_serves_the_call(gpu, tune, caplog, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    assert tune(FLAGS, "--mode", "predict").exit_code == 0
    monkeypatch.setattr(dispatcher, "content_hash", lambda *_: "never checked")
    monkeypatch.setattr(dispatcher, "Checker", no_memory)
    call(gpu)
    assert any(f"no memory is free to check ck {KERNEL}" in line for line in caplog.messages)
    assert any(line.endswith("vendor torch (default)") for line in caplog.messages)


def only_first(choices):
    return lambda *arguments, **options: [next(choices(*arguments, **options))]


@pytest.mark.slow
def test_miss_runs_the_default_and_is_logged_once(gpu):
    for _ in range(2):
        call(gpu, 7, dtype="bf16")
    (line,) = Path("misses").read_text().splitlines()
    assert json.loads(line[line.index("{") :])["M"] == "7"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w, *rest: (x, w[:, :64], *rest), r"w is \[40, 64\]"),
        (lambda x, w, *rest: (x, w), "x_scale is missing"),
        (lambda x, w, *rest: (x, w, 0.5, 0.25), "got 0.5 for a tensor"),
        (lambda x, w, *rest: (x.float(), w, *rest), "fp32"),
        (lambda x, w, *rest: (x.to(torch.float8_e4m3fn), w, *rest), "computes in .*e4m3fnuz"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(gpu, change, message):
    with pytest.raises(tuner.TuneError, match=message):
        call(gpu, function=lambda *inputs: tuner.gemm(*change(*inputs)))


def test_named_results_folder_must_exist():
    with pytest.raises(tuner.TuneError, match="'nowhere' is not a folder"):
        tuner.configure("nowhere")


def test_cpu_tensors_are_refused():
    with pytest.raises(tuner.TuneError, match="move them to a GPU"):
        tuner.gemm(torch.ones(2, 8).half(), torch.ones(4, 8).half())
