import pytest

from tests import rig, triton_rig
from tuner.backends.triton import recipe
from tuner.devices import CARDS
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Status, Trial
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow

SQUARE, FLIPPED = "32x32x128_w4_s2", "16x64x128_w4_s2"


def gemm(tile, split_k=1, **shape):
    problem = Gemm(**{"M": 37, "N": 70, "K": 300} | shape)
    return problem, Candidate("triton", f"triton_{tile}", split_k)


def moe(tile, **shape):
    sizes = {"tokens": 19, "model_dim": 128, "inter_dim": 48, "experts": 4, "topk": 2}
    problem = Moe(**sizes | {"preshuffle": False} | shape)
    return problem, Candidate("triton", f"triton_moe1_{tile}+triton_moe2_{tile}")


CASES = {
    "int8 with bias": gemm(SQUARE, dtype="int8", bias=True),
    "int8 in uneven splits": gemm(FLIPPED, 2, dtype="int8", bias=True),
    "fp8": gemm(FLIPPED, dtype="fp8", out_dtype="fp16"),
    "fp8 per tensor": gemm(SQUARE, 3, dtype="fp8", scale="tensor"),
    "fp8 block scale": gemm(FLIPPED, 2, dtype="fp8", scale="block", N=200, K=384),
    "int8 preshuffled": gemm(FLIPPED, 2, dtype="int8", preshuffle=True, N=80, K=288),
    "bf16 batched": gemm(SQUARE, 3, dtype="bf16", B=2, bias=True),
    "fp16 with a tall grid": gemm(FLIPPED, dtype="fp16", M=150, K=64),
    "fp8 grouped": gemm(FLIPPED, dtype="fp8", B=3, grouped=True),
    "MoE bf16": moe(FLIPPED, dtype="bf16", activation="gelu"),
    "MoE fp8, preshuffled": moe(SQUARE, dtype="fp8", inter_dim=64, preshuffle=True),
    "MoE block scale, one token": moe(FLIPPED, dtype="fp8", scale="block", inter_dim=128, tokens=1),
    "MoE with a shared expert, on one of two GPUs": moe(FLIPPED, dtype="fp16", experts=7, ep=2),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference_in_the_interpreter(name):
    verdict = triton_rig.check(*CASES[name])
    assert verdict.status is Status.PASSED, verdict


@pytest.mark.parametrize("stage", [1, 2])
def test_moe_stage_matches_its_own_reference(stage):
    layer, _ = moe(FLIPPED, dtype="fp8", scale="block", inter_dim=128, experts=7, ep=2)
    candidate = Candidate("triton", f"triton_moe{stage}_{FLIPPED}")
    verdict = triton_rig.check(layer.stage_problem(stage, 16), candidate)
    assert verdict.status is Status.PASSED, verdict
    assert verdict.error < 0.006


@pytest.mark.parametrize("card", ["mi300x", "h100"])
def test_kernels_compile_without_a_gpu(card):
    built = rig.build_all(CASES.values(), CARDS[card])
    assert [outcome for outcome in built.values() if not isinstance(outcome, Trial)] == []


@pytest.mark.parametrize(
    ("version", "races"), [("3.3.1+git1", False), ("3.10.0", True), (None, False)]
)
def test_only_a_recent_triton_races(monkeypatch, version, races):
    monkeypatch.setattr(recipe, "installed_version", lambda: version)
    families = registry.families_for(CASES["fp8"][0], CARDS["mi300x"], ["triton"])
    assert bool(families) == races
