"""The rival and AITER's own kernels, through AITER's real Python."""

import functools
import sys
from contextlib import ExitStack

import pytest

from tests import cpu_aiter
from tuner import settings
from tuner.aiter.backend.base import RIVAL
from tuner.aiter.install import why_not_exportable
from tuner.aiter.own_kernels import parse_moe
from tuner.devices import DEFAULT_TARGET, parse_target
from tuner.kernels import registry
from tuner.kernels.family import Role
from tuner.kernels.space import Space
from tuner.measure.trial import Status
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow  # needs the release's sources
gemm = functools.partial(Gemm, M=5, N=256, K=1024)
moe = functools.partial(Moe, tokens=16, model_dim=512, inter_dim=256, experts=4, topk=2)
PROBLEMS = {
    "mi300x": [
        gemm(dtype="int8", bias=True, out_dtype="fp16"),
        gemm(dtype="fp8"),
        gemm(dtype="fp8", preshuffle=True),
        gemm(dtype="int8", preshuffle=True, bias=True),
        gemm(dtype="fp8", scale="block"),
        gemm(dtype="fp8", scale="block", preshuffle=True),
        gemm(dtype="fp8", scale="tensor"),
        gemm(dtype="bf16", bias=True),
        gemm(dtype="fp16"),
        gemm(dtype="int8", B=3),
        gemm(dtype="bf16", B=3),
        moe(dtype="bf16", activation="gelu"),
        moe(dtype="bf16", experts=8, ep=2),
        moe(dtype="bf16", experts=8, ep=2, no_masked_slot=True),
        moe(dtype="fp8"),
        moe(dtype="fp8", weight_first=True),
        moe(dtype="fp8", scale="tensor"),
        moe(dtype="fp8", scale="block"),
        moe(dtype="fp8", weight_dtype="int4"),
        moe(dtype="bf16", weight_dtype="int4", scale="block32"),
    ],
    "mi355x": [
        gemm(dtype="fp4", preshuffle=True),
        gemm(dtype="fp8", preshuffle=True),
        gemm(dtype="fp8", scale="block", preshuffle=True),
        gemm(dtype="bf16"),
        moe(dtype="fp8", scale="block"),
        moe(dtype="fp4"),
        moe(dtype="fp8", scale="block32"),
        moe(dtype="fp8", weight_dtype="fp4", activation="swiglu", bias=True),
        moe(dtype="bf16", weight_dtype="fp4", activation="swiglu", bias=True),
    ],
}
each_problem = pytest.mark.parametrize(
    ("target", "problem"), [(t, p) for t, problems in PROBLEMS.items() for p in problems], ids=str
)


@pytest.fixture(scope="module")
def server_for(tmp_path_factory):
    with ExitStack() as stack:

        @functools.cache
        def start(target):
            folder = tmp_path_factory.mktemp("server")
            environment = cpu_aiter.environment(cpu_aiter.install().root, folder, target)
            return stack.enter_context(cpu_aiter.server(environment, "start_worker"))

        def for_problem(target, problem):
            if cause := why_not_exportable(problem, parse_target(target), cpu_aiter.install()):
                pytest.skip(cause)
            if getattr(problem, "no_masked_slot", False):
                cpu_aiter.needs(cpu_aiter.install().capabilities.expects_masked_slot, "masked slot")
            return start(target)

        yield for_problem


@each_problem
def test_each_public_op_gets_its_operands_as_it_takes_them(server_for, target, problem):
    verdict, _ = server_for(target, problem)("check", problem)
    assert verdict.passed, verdict.detail


@each_problem
def test_each_generators_leader_runs_with_its_row_in_force(server_for, target, problem):
    call = server_for(target, problem)
    for candidate in call("leaders", problem):
        verdict, ops = call("check", problem, candidate)
        assert verdict.passed, (candidate, verdict.detail)
        assert call("was_run", problem, candidate), (candidate, ops)


def test_aiter_sorts_by_the_block_m_of_every_assembly_stage_that_we_offer(server_for):
    problem = moe(dtype="fp8", scale="block").with_device_defaults(DEFAULT_TARGET)
    with settings.changed(aiter=cpu_aiter.install().root):
        _, own = registry.families_for(problem, DEFAULT_TARGET, ["aiter"])
        entries = own.rank(problem, DEFAULT_TARGET, Space(), None).entries
    offered = (entry.candidate for entry in entries if "fmoe_stage1" in entry.candidate.kernel)
    by_block_m = {parse_moe(c.kernel).block_m: c for c in offered}
    assert by_block_m
    for block_m, candidate in by_block_m.items():
        _, ops = server_for("mi300x", problem)("check", problem, candidate)
        assert {given["unit_size"] for _, given in ops if "unit_size" in given} == {block_m}


def test_a_kernel_that_gives_wrong_numbers_is_caught(server_for):
    problem = gemm(dtype="int8", bias=True)
    verdict = server_for("mi300x", problem)("check_with_split", problem, 4)
    assert verdict.status is Status.WRONG


def test_an_aiter_that_exits_costs_only_its_own_place_in_the_race(server_for):
    problem = gemm(dtype="fp8")
    verdict = server_for("mi300x", problem)("check_with_failing_build", problem)
    assert (verdict.status, verdict.detail) == (Status.REFUSED, "AITER: SystemExit: build failed")


def test_it_races_on_amd_where_a_table_can_take_the_winner_and_is_not_imported_for_that():
    def roles(problem, device=DEFAULT_TARGET):
        return [family.role for family in registry.families_for(problem, device, ["aiter"])]

    with settings.changed(aiter=cpu_aiter.install().root):
        assert roles(gemm(dtype="int8")) == [Role.RIVAL]
        assert roles(gemm(dtype="bf16")) == [Role.RIVAL, Role.TUNED]
        assert roles(gemm(dtype="int8"), parse_target("h100")) == []
        assert not registry.family_of(gemm(dtype="bf16"), DEFAULT_TARGET, RIVAL).why_unavailable()
    assert "aiter" not in sys.modules


def test_without_aiter_the_rival_says_so():
    family = registry.family_of(gemm(dtype="int8"), DEFAULT_TARGET, RIVAL)
    assert "AITER is not installed" in family.why_unavailable()
