import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import rig
from tests.tables.access import choose, put_rows
from tuner.backends.vendor import sdpa
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.check import Checker
from tuner.ops import attention_workload
from tuner.ops.attention import Attention
from tuner.ops.workload import Random
from tuner.tables.answer import Tier
from tuner.tables.row import Row

CPU = torch.device("cpu")
PASSES = [{}, {"lse": True}, {"backward": True}, {"page_size": 1}]


def attention(**shape):
    return Attention(**{"batch": 2, "heads": 4, "seq": 20, "head_dim": 64, "dtype": "bf16"} | shape)


def vendor_passes(checked, run):
    workload, candidate = checked.workload(), Candidate("vendor", "torch")
    family = registry.family_of(run, DEFAULT_TARGET, candidate)
    launch = family.load(run, rig.CpuGpu(0, with_hip=False), candidate, ())
    return Checker(workload, workload.inputs(Random(DEFAULT_TARGET, CPU))).check(launch, 1).passed


@pytest.mark.parametrize("which", PASSES, ids=str)
def test_reference_agrees_with_torch_and_catches_a_lost_mask_or_scale(which, monkeypatch):
    monkeypatch.setattr(attention_workload, "REFERENCE_SCORES", 600)
    problem = attention(**which, kv_heads=2, causal=True)
    assert vendor_passes(problem, problem)
    assert not vendor_passes(problem, attention(**which, kv_heads=2))
    assert not vendor_passes(
        problem, attention(**which, kv_heads=2, causal=True, softmax_scale=0.13)
    )


@pytest.mark.parametrize(("seq", "head_dim"), [(1, 64), (7, 64), (7, 20)])
def test_torch_aligns_queries_after_a_prefix_with_the_last_key(seq, head_dim):
    problem = attention(seq=seq, kv_seq=30, head_dim=head_dim, kv_heads=1, causal=True)
    assert vendor_passes(problem, problem)


@pytest.mark.parametrize(("card", "has_flash"), [("mi300x", False), ("h100", True)])
def test_rocms_flash_kernels_never_get_queries_after_a_prefix(card, has_flash, monkeypatch):
    def serves(**which):
        problem = attention(**which, kv_seq=30, causal=True)
        return not registry.why_invalid(problem, CARDS[card], Candidate("vendor", "torch"))

    assert (serves(), serves(lse=True), serves(backward=True)) == (True, has_flash, has_flash)
    flash_users = []
    monkeypatch.setattr(sdpa, "forward_with_lse", flash_users.append)
    sdpa.forward(attention(kv_seq=30, causal=True), CARDS[card])
    assert bool(flash_users) == has_flash


def test_row_serves_every_length_and_batch_of_its_bucket(tmp_path):
    tuned = attention(batch=4, seq=512, kv_seq=4096, causal=True)
    put_rows(tmp_path, Row.of(DEFAULT_TARGET, tuned, Candidate("vendor", "torch"), us="9"))
    served = attention(batch=3, seq=300, kv_seq=2049, causal=True, softmax_scale=1.0)
    assert choose(served, tmp_path).tier is Tier.EXACT
    assert choose(attention(batch=3, seq=300, kv_seq=2048, causal=True), tmp_path).row is None


def test_table_with_and_without_optional_sizes_is_read_by_every_command(tune, tmp_path):
    for change in ({"kv_seq": 64}, {}, {"page_size": 1}):
        row = Row.of(
            DEFAULT_TARGET, attention(seq=32, **change), Candidate("vendor", "torch"), us="9"
        )
        put_rows(tmp_path / "results", row)
    shape = (
        "--batch 2 --heads 4 --seq 32 --kv-seq 33,999 --head-dim 64 --dtype bf16 --target mi300x"
    )
    for command in ("check results", "merge results -o merged", "diff results merged"):
        assert tune(command).exit_code == 0
    assert re.findall(r"tier: (\w+)", tune(f"lookup attention {shape}").stdout) == [
        "exact",
        "default",
    ]


@given(st.integers(1, 10**5), st.integers(0, 10**5), st.integers(1, 10**5), st.booleans())
def test_every_derived_shape_is_valid_and_reads_back(seq, prefix, size, causal):
    problem = attention(seq=seq, kv_seq=seq + prefix, causal=causal)
    tuned = problem.lookup_shape(DEFAULT_TARGET)
    assert problem.keys <= tuned.keys < 2 * problem.keys
    for derived in (tuned, problem.resized(size), problem.shrunk(size)):
        assert Attention.from_cells(derived.cells(), "") == derived


def test_causal_flops_count_only_the_keys_that_are_seen():
    assert attention(batch=1, heads=1, seq=2, kv_seq=5, causal=True).flops == 4 * 64 * (4 + 5)


@pytest.mark.parametrize("card", ["mi300x", "h100"])
@pytest.mark.parametrize("which", PASSES, ids=str)
def test_tuned_kernels_are_the_same_builds_for_every_length_and_scale(card, which):
    device = CARDS[card]
    tuned = attention(**which, seq=1024, causal=True)
    served = attention(**which, batch=5, seq=77, kv_seq=999, causal=True, softmax_scale=0.5)
    for family in registry.families_for(tuned, device, ["ck", "triton"]):
        (best,) = (entry.candidate for entry in family.rank(tuned, device, Space(), 1).entries)
        assert family.why_invalid(served, device, best) is None
        assert family.recipes(tuned, device, best) == family.recipes(served, device, best)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-heads 3", "kv_heads=3 must divide heads=16"),
        ("--page-size 16", "page_size=16 is not in CK's batch prefill; use 1"),
        ("--backward --page-size 1", "exclude each other"),
        ("--softmax-scale nan", "--softmax-scale is 'nan'"),
    ],
)
def test_command_names_a_bad_flag(tune, flags, message):
    done = tune(f"attention --batch 2 --heads 16 --seq 64 --head-dim 128 --dtype bf16 {flags}")
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
