import pytest

from tests import rig, triton_rig
from tuner.devices import CARDS
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Status, Trial
from tuner.ops.attention import Attention
from tuner.ops.norm import Norm

pytestmark = pytest.mark.slow


def norm(block, **shape):
    problem = Norm(**{"M": 7, "N": 1000, "dtype": "bf16"} | shape)
    return problem, Candidate("triton", f"triton_norm_{block}_cached")


def attention(tile="32x32", **shape):
    sizes = {"batch": 2, "heads": 2, "seq": 75, "head_dim": 64, "dtype": "bf16"}
    return Attention(**sizes | shape), Candidate("triton", f"triton_attention_{tile}_w4_s2")


CASES = {
    "RMSNorm": norm("r1_w2", eps=1e-5),
    "RMSNorm with a residual": norm("r2_w4", residual=True),
    "LayerNorm of odd rows": norm("r4_w2", N=333, dtype="fp16", norm="layer", residual=True),
    "LayerNorm without a bias": norm("r1_w4", N=1024, norm="layer", bias=False),
    "attention": attention("64x32", softmax_scale=0.3),
    "causal attention": attention("32x64", causal=True, dtype="fp16", batch=1),
    "groups of three after a prefix": attention(
        causal=True, heads=3, kv_heads=1, seq=30, kv_seq=140, lse=True
    ),
    "one query": attention("16x32", seq=1, kv_seq=99, causal=True, heads=4, kv_heads=2),
    "paged and causal": attention(page_size=1, causal=True, seq=40, kv_seq=100, kv_heads=1),
    "paged, with fewer keys than queries": attention("64x32", page_size=1, kv_seq=30),
}


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference_in_the_interpreter(name):
    verdict = triton_rig.check(*CASES[name])
    assert verdict.status is Status.PASSED, verdict


@pytest.mark.parametrize("card", ["mi300x", "mi355x", "h100"])
def test_kernels_compile_without_a_gpu(card):
    names = ("LayerNorm of odd rows", "groups of three after a prefix", "paged and causal")
    built = rig.build_all([CASES[name] for name in names], CARDS[card])
    assert [outcome for outcome in built.values() if not isinstance(outcome, Trial)] == []
