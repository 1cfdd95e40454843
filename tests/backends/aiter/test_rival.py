import sys

import pytest

from tests.backends.aiter import stand_in
from tuner.aiter.backend.base import CANDIDATE
from tuner.devices import DEFAULT_TARGET, parse_target
from tuner.kernels import registry
from tuner.kernels.family import Role
from tuner.measure.trial import Status, Trial
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

SIZES = {"M": 5, "N": 128, "K": 256}
LAYER = {"tokens": 8, "model_dim": 64, "inter_dim": 32, "dtype": "bf16", "preshuffle": True}
ROWWISE = Gemm(**SIZES, dtype="int8")


@pytest.fixture
def aiter(tmp_path, monkeypatch):
    yield stand_in.install(tmp_path / "site", monkeypatch)
    stand_in.forget()


def rivals(problem, device=DEFAULT_TARGET):
    return [family.role for family in registry.families_for(problem, device, ["aiter"])]


def test_without_aiter_there_is_no_rival(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    stand_in.forget()
    assert rivals(ROWWISE) == []
    stand_in.forget()


def test_it_races_on_amd_where_a_table_can_take_the_winner_and_is_not_imported_for_that(aiter):
    assert rivals(ROWWISE) == [Role.RIVAL]
    assert rivals(ROWWISE, parse_target("h100")) == rivals(Gemm(**SIZES, dtype="bf16")) == []
    assert "aiter" not in sys.modules


@pytest.mark.parametrize(
    "problem",
    [
        Gemm(**SIZES, dtype="int8", bias=True, out_dtype="fp16"),
        Gemm(**SIZES, dtype="fp8", preshuffle=True),
        Gemm(**SIZES, dtype="fp8", scale="block"),
        Gemm(**SIZES, dtype="fp8", scale="block", preshuffle=True),
        Gemm(**SIZES, dtype="int8", B=3),
        Gemm(**SIZES, dtype="bf16", B=3),
        Moe(**LAYER, experts=4, topk=2, activation="gelu"),
        Moe(**LAYER, experts=9, topk=3, ep=3),
    ],
    ids=str,
)
def test_each_public_op_gets_its_operands_as_it_takes_them(aiter, problem):
    verdict = stand_in.RanBench().check(Trial(problem, CANDIDATE, ()))
    assert verdict.passed, verdict.detail


def test_an_aiter_that_exits_costs_only_its_own_place_in_the_race(aiter, monkeypatch):
    monkeypatch.setenv("AITER_STAND_IN", "exit")
    bench = stand_in.RanBench()
    assert bench.discover(ROWWISE, "aiter") == []
    verdict = bench.check(Trial(ROWWISE, CANDIDATE, ()))
    assert (verdict.status, verdict.detail) == (Status.REFUSED, "AITER: SystemExit: build failed")
