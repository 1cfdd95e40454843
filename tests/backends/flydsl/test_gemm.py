import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tuner
from tests import cpu_hip, rig
from tests.backends.ck.gemm_families import assert_right
from tests.tables.access import put_rows
from tuner.backends.ck.code_object import device_code
from tuner.backends.flydsl import gemm, pinned
from tuner.build import fetch
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status
from tuner.ops.gemm import Gemm
from tuner.runtime import plans
from tuner.search.plan import searches_for
from tuner.search.request import Request
from tuner.tables.row import Row

FAMILY = gemm.FlyGemm()
DECODE = Gemm(M=16, N=512, K=7168, dtype="fp8", preshuffle=True)


def case(kernel, split_k=1, **shape):
    problem = Gemm(**{"M": 37, "N": 80, "dtype": "int8", "preshuffle": True} | shape)
    return problem, Candidate("flydsl", f"fly_a8w8_{kernel}", split_k)


CASES = {
    # Too few steps for a loop, and then each remainder after one.
    **{f"{n} steps": case("16x32x64_1x2_d2", K=64 * n) for n in (1, 2, 3, 5, 6)},
    "three steps ahead": case("32x64x128_2x2_d3", K=128 * 11, dtype="fp8", bias=True),
    "one step ahead": case("48x32x256_1x1_d1", K=1024, dtype="fp8", out_dtype="fp16"),
    "one row, eight waves": case("16x128x512_1x8_d2", M=1, N=256, K=1024, out_dtype="fp32"),
    "splits with bias": case("16x32x64_1x2_d2", 3, K=64 * 15, bias=True),
    "fp8 in splits": case("32x32x128_2x1_d4", 7, K=128 * 7, dtype="fp8", out_dtype="fp16"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference(built, name):
    assert_right(built[CASES[name]])


@pytest.mark.slow
@pytest.mark.skipif(rig.HAS_AMD_GPU, reason="needs the CPU runtime")
def test_result_does_not_depend_on_the_order_of_waves(built):
    rig.open_gpu()
    cpu_hip.set_reverse_order(True)
    try:
        assert rig.check(built[CASES["three steps ahead"]]).status is Status.PASSED
    finally:
        cpu_hip.set_reverse_order(False)


@pytest.mark.slow
def test_code_object_is_of_version_5_and_states_its_resources(built):
    (build,) = built[CASES["three steps ahead"]].builds
    assert build.resources.lds_bytes == 2 * 32 * 128
    assert 32 < build.resources.registers < 128
    assert build.resources.spills == 0
    assert device_code(build.file.read_bytes())["e_ident"]["EI_ABIVERSION"] == 3


@pytest.mark.slow
def test_gfx950_kernel_matches_the_reference():
    device = CARDS["mi355x"]
    (trial,) = rig.build_all([CASES["fp8 in splits"]], device).values()
    assert rig.check(trial, device).status is Status.PASSED


@pytest.mark.slow
def test_dispatch_compiles_a_rows_kernel_beside_the_servers_own_flydsl(
    tmp_path, monkeypatch, caplog
):
    problem, candidate = case("16x32x64_1x2_d2", 2, M=16, K=256)
    gpu = rig.open_gpu()
    monkeypatch.setattr(plans, "open_gpu", lambda where: gpu)
    monkeypatch.setattr(plans, "_settings", {})
    monkeypatch.setenv("TUNE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "flydsl.py").write_text("raise ImportError('this one is the server\\'s')")
    monkeypatch.syspath_prepend(tmp_path)
    put_rows(tmp_path, Row.of(gpu.device, problem, candidate, us="1"))
    torch.manual_seed(0)
    x, w = (torch.randint(-128, 128, (rows, 256), dtype=torch.int8) for rows in (13, 80))
    x_scale, w_scale = torch.rand(13, 1), torch.rand(80, 1)
    tensors = [t.to(gpu.where) for t in (x, tuner.shuffle_weight(w), x_scale, w_scale)]
    environment = dict(os.environ)
    with caplog.at_level("DEBUG", "tuner"):
        out = tuner.gemm(*tensors, preshuffled=True, results=tmp_path)
    expected = (x * x_scale) @ (w * w_scale).T
    assert (out.cpu() - expected).norm() < 0.004 * expected.norm()
    assert candidate.kernel in caplog.text
    assert ": skipped " not in caplog.text
    assert os.environ == environment
    assert "flydsl" not in sys.modules


def racing(problem, *backends):
    request = Request([problem], Path(), backends=backends or None)
    return {family.backend for family in searches_for(problem, DEFAULT_TARGET, request)[0].families}


def test_it_races_for_preshuffled_rows_once_it_is_fetched_or_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNE_TOOLCHAIN", str(tmp_path))
    assert "flydsl" not in racing(DECODE)
    assert "flydsl" in racing(DECODE, "flydsl")
    monkeypatch.setattr(fetch, "unpack_wheel", lambda wheel, folder: fetch.downloads(folder))
    pinned.folder()
    assert {"ck", "flydsl"} <= racing(DECODE)
    assert "flydsl" not in racing(replace(DECODE, preshuffle=False))


def test_named_backend_says_why_it_cannot_run(monkeypatch, tmp_path, tune):
    flags = "gemm --M 16 --N 512 --K 7168 --dtype fp8 --preshuffle --backend flydsl"
    monkeypatch.setenv("TUNE_TOOLCHAIN", str(tmp_path))
    assert "flydsl is not in" in tune(flags, "--offline").output
    monkeypatch.setattr(pinned, "_PYTHON", "3.9")
    assert "3.12, 3.13, and this is 3.9" in tune(flags).output


def test_ranking_and_recipes_do_not_import_flydsl():
    script = """if True:
        import sys
        from tuner.backends.flydsl.gemm import FAMILIES, Gemm
        from tuner.kernels.space import Space
        from tuner.devices import DEFAULT_TARGET as device
        (family,), problem = FAMILIES, Gemm(M=1, N=64, K=64, dtype="fp8", preshuffle=True)
        assert family.serves(problem, device)
        (best,) = family.rank(problem, device, Space(), 1).entries
        assert family.recipes(problem, device, best.candidate)[0].digest
        assert not {"flydsl", "torch"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_one_build_serves_every_m():
    (best,) = FAMILY.rank(DECODE, DEFAULT_TARGET, Space(), 1).entries
    small, large = (
        FAMILY.recipes(replace(DECODE, M=M), DEFAULT_TARGET, best.candidate) for M in (1, 777)
    )
    assert small[0].digest == large[0].digest


def test_split_that_leaves_part_of_a_step_is_refused():
    problem, candidate = case("16x32x64_1x2_d2", 2, K=192)
    assert FAMILY.why_invalid(problem, DEFAULT_TARGET, candidate) == (
        "K is not whole steps in every split"
    )


@given(st.lists(st.integers(0, 600), min_size=6, max_size=6), st.integers(1, 70))
def test_any_name_of_the_grammar_is_judged_without_an_exception(numbers, split_k):
    parameters = dict(zip(FAMILY.names(DECODE).fields, numbers, strict=True))
    kernel = FAMILY.names(DECODE).format(parameters | {"block_m": numbers[0] | 1})
    assert FAMILY.why_invalid(DECODE, DEFAULT_TARGET, Candidate("flydsl", kernel, split_k))
