import re

import pytest

from tests import rig, triton_rig
from tuner.backends.triton import recipe
from tuner.devices import CARDS
from tuner.gpu.releases import is_at_least
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status, Trial
from tuner.ops.attention import Attention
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
    "one row, bf16": gemm("gemv_4x128_w1", M=1, dtype="bf16", bias=True),
    "one row, int8": gemm("gemv_2x512_w1", M=1, dtype="int8", bias=True),
    "one row, fp8 per tensor": gemm("gemv_8x64_w2", M=1, K=256, dtype="fp8", scale="tensor"),
    "MoE bf16": moe(FLIPPED, dtype="bf16", activation="gelu"),
    "MoE fp8, preshuffled": moe(SQUARE, dtype="fp8", inter_dim=64, preshuffle=True),
    "MoE block scale, one token": moe(FLIPPED, dtype="fp8", scale="block", inter_dim=128, tokens=1),
    "MoE block scale, tall tiles": moe(
        SQUARE, dtype="fp8", scale="block", model_dim=384, inter_dim=256, experts=2
    ),
    "MoE block scale, a tile over two blocks": moe(
        "16x256x128_w4_s2", dtype="fp8", scale="block", model_dim=256, inter_dim=256, tokens=3
    ),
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


def test_moe_sorts_several_chunks_and_groups_the_blocks_of_large_experts():
    layer, candidate = moe(FLIPPED, dtype="bf16", tokens=300, model_dim=64, experts=9, ep=2)
    verdict = triton_rig.check(layer, candidate, MAX_SORT_CHUNKS=3, CACHED_EXPERT_BYTES=0)
    assert verdict.status is Status.PASSED, verdict


@pytest.mark.parametrize("card", ["mi300x", "mi355x", "h100"])
def test_kernels_compile_without_a_gpu(card):
    built = rig.build_all(CASES.values(), CARDS[card])
    assert [outcome for outcome in built.values() if not isinstance(outcome, Trial)] == []


# Older releases turn fewer loads into buffer loads, and so take more registers.
IS_BEFORE_3_6 = not is_at_least(recipe.installed_version() or "", "3.6")
AMD_LEADERS = [
    Gemm(M=16, N=1280, K=8192, dtype="bf16"),
    Gemm(M=4096, N=4096, K=8192, dtype="bf16"),
    Gemm(M=256, N=7168, K=2048, dtype="fp8", scale="block"),
    Attention(batch=2, heads=16, seq=2048, head_dim=128, dtype="bf16", causal=True),
]


@pytest.mark.parametrize("card", ["mi300x", "mi355x"])
def test_leaders_on_amd_use_its_options_and_fit_the_card(card):
    device = CARDS[card]
    leaders = [(problem, leader(problem, device)) for problem in AMD_LEADERS]
    for (_, candidate), trial in rig.build_all(leaders, device).items():
        assert re.search(r"_i16_e\d_p1_buffer$", candidate.kernel)
        assert isinstance(trial, Trial), trial
        resources = trial.builds[0].resources
        assert resources.registers > 32
        assert resources.spills < 32 or IS_BEFORE_3_6


def test_options_reach_amds_compiler():
    def compiled(ending):
        problem, candidate = gemm(f"64x64x64_w4_s2{ending}", dtype="fp16", N=128, K=512)
        family = registry.family_of(problem, CARDS["mi300x"], candidate)
        return family.recipes(problem, CARDS["mi300x"], candidate)[0].compiled()

    chosen, plain = compiled("_i16_e4_p2_buffer"), compiled("")
    assert (chosen.metadata.waves_per_eu, chosen.metadata.kpack) == (4, 2)
    assert "v_mfma_f32_16x16" in chosen.asm["amdgcn"]
    assert "v_mfma_f32_32x32" in plain.asm["amdgcn"]
    assert "buffer_load" in chosen.asm["amdgcn"]
    assert "global_load" not in chosen.asm["amdgcn"] or IS_BEFORE_3_6


def test_spills_are_read():
    case = gemm("128x128x64_w4_s2_i16_e8_p1_buffer", dtype="fp16", N=128, K=512)
    (trial,) = rig.build_all([case], CARDS["mi300x"]).values()
    assert trial.builds[0].resources.spills > 0


@pytest.mark.parametrize("waves", [1, 2, 4])
def test_model_counts_the_registers_that_waves_per_eu_pads_to(waves):
    device = CARDS["mi300x"]
    problem, candidate = gemm(f"16x32x64_w2_s2_i16_e{waves}_p1_buffer", dtype="fp16", K=512)
    family = registry.family_of(problem, device, candidate)
    assembly = family.recipes(problem, device, candidate)[0].compiled().asm["amdgcn"]
    allotted = int(re.search(r"next_free_vgpr (\d+)", assembly)[1])
    tiling = family.tiling(family.grid_of(problem, [candidate]), problem, device)
    assert tiling.registers == allotted


def test_registers_are_read_on_nvidia():
    (trial,) = rig.build_all([CASES["fp8"]], CARDS["h100"]).values()
    assert 16 < trial.builds[0].resources.registers < 256


def leader(problem, device):
    family = registry.families_for(problem, device, ["triton"])[0]
    return family.rank(problem, device, Space(), 1).entries[0].candidate
