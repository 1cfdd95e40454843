from dataclasses import replace

import pytest
import torch

import tuner
from tests import cpu_hip, rig
from tests.tables.access import put_rows
from tuner.backends.ck.attention_backward import FAMILIES as BACKWARD
from tuner.devices import DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status
from tuner.ops.attention import Attention
from tuner.ops.workload import Random
from tuner.runtime import plans
from tuner.tables.row import Row


def case(kernel, **shape):
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "seq": 150, "head_dim": 64, "dtype": "bf16"}
    return Attention(**sizes | shape), Candidate("ck", f"fmha_{kernel}")


CASES = {
    "async": case("fwd_async_128x128x32x32_w4_32x32_o2", head_dim=128, causal=True, lse=True),
    "qr": case("fwd_qr_64x64x32x32_w4_16x16_o1", head_dim=256, dtype="fp16"),
    "paged": case(
        "batch_prefill_async_128x64x32x32_w4_32x32_o2", dtype="fp16", causal=True, page_size=1
    ),
    "backward": case("bwd_32x128x32_o1_ordered", causal=True, backward=True),
}
CHANGES = [
    {},
    {"seq": 70, "kv_seq": 290, "batch": 3, "heads": 3, "kv_heads": 1, "softmax_scale": 0.3},
    {"seq": 1, "kv_seq": 33, "kv_heads": 4},
    {"seq": 128, "batch": 1, "heads": 1, "kv_heads": 1},
]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_one_build_matches_the_reference_at_any_length_and_grouping(built, name, change):
    trial = built[CASES[name]]
    verdict = rig.check(replace(trial, problem=replace(trial.problem, **change)))
    assert verdict.status is Status.PASSED, verdict


@pytest.mark.slow
@pytest.mark.skipif(rig.HAS_AMD_GPU, reason="the order of waves is the CPU runtime's")
@pytest.mark.parametrize("name", CASES)
def test_result_does_not_depend_on_the_order_of_waves(built, name, request):
    rig.open_gpu()
    cpu_hip.set_reverse_order(True)
    request.addfinalizer(lambda: cpu_hip.set_reverse_order(False))
    assert rig.check(built[CASES[name]]).status is Status.PASSED


@pytest.mark.slow
def test_dispatched_prefill_reads_no_page_past_a_sequences_end(built, tmp_path, monkeypatch):
    problem, candidate = CASES["paged"]
    gpu = rig.open_gpu()
    monkeypatch.setattr(plans, "open_gpu", lambda _: gpu)
    monkeypatch.setattr(plans, "_dispatchers", {})
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr("tuner.backends.vendor.sdpa.paged", None)  # the row must serve the call
    put_rows(tmp_path, Row.of(gpu.device, problem.resized(256), candidate, us="1"))
    workload = problem.workload()
    *tensors, pages = workload.inputs(Random(gpu.device, gpu.where))
    then_a_free_page = torch.cat([pages, pages.new_zeros(200)])
    out = tuner.paged_attention(*tensors, then_a_free_page, 150, 150, results=tmp_path)
    (expected,) = workload.reference(*tensors, pages)
    torch.testing.assert_close(out.float(), expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("which", [{}, {"backward": True}, {"page_size": 1}], ids=str)
def test_every_head_size_has_kernels_in_every_pass(which, head_dim):
    problem, _ = case("", seq=2048, head_dim=head_dim, **which)
    (family,) = registry.families_for(problem, DEFAULT_TARGET, ["ck"])
    assert family.rank(problem, DEFAULT_TARGET, Space(), 1).valid >= 4


def test_deterministic_backward_never_adds_atomically():
    problem, _ = CASES["backward"]
    ranking = BACKWARD[0].rank(problem, DEFAULT_TARGET, Space(deterministic=True), None)
    assert {entry.candidate.kernel.rpartition("_")[2] for entry in ranking.entries} == {"ordered"}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("async", {"head_dim": 96}, "head_dim is not"),
        ("async", {"seq": 2**21}, "queries are 2 GiB"),
        ("paged", {"pages": 2**23}, "keys are 2 GiB"),
        ("backward", {"seq": 2**17}, "slices take over"),
    ],
)
def test_kernel_is_refused_where_it_would_go_wrong(name, change, cause):
    problem, candidate = CASES[name]
    assert cause in registry.why_invalid(replace(problem, **change), DEFAULT_TARGET, candidate)
