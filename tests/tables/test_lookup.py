import csv
import gzip
import statistics
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tables.access import choices, choose, put_rows
from tests.tables.samples import WIDE, our_moe, ours, write
from tuner.consumers.dispatch import Dispatch
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.tables.answer import Tier
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.tables.lookup import MAX_ROWS, compared_size
from tuner.tables.row import Row
from tuner.tables.store import Tables
from tuner.values import next_power_of_two

KERNEL = "a8w8_rowwise_256x128x128x128_32x32_2x2_8x32x1_8x32x1_1x32x1x8_8x8x1_1x1_intrawave_v3"


def shape(M, **others):
    return Gemm(**{"M": M, "N": 4096, "K": 8192, "dtype": "int8"} | others)


def add(M, split_k=1, kind=DISPATCH, device=DEFAULT_TARGET, kernel=KERNEL, us="9000", **others):
    row = Row.of(device, shape(M, **others), Candidate("ck", kernel, split_k), us=us)
    put_rows("results", row, name=kind)


def served(M, deterministic=False, **others):
    choice = choose(shape(M, **others), deterministic=deterministic)
    return choice.tier, choice.row and choice.row.problem.M


@pytest.mark.parametrize(
    ("M", "expected"),
    [
        (48, (Tier.EXACT, 48)),
        (33, (Tier.PADDED, 48)),
        (49, (Tier.PADDED, 64)),
        (32, (Tier.BORROWED, 48)),
        (200, (Tier.PREDICTED, 256)),
        (5000, (Tier.BORROWED, 2048)),
    ],
)
def test_tiers_come_in_order(M, expected):
    for tuned in (48, 64, 2048):
        add(tuned, us="200")
    for predicted in (49, 256):
        add(predicted, kind=PREDICTED, us="")
    assert served(M) == expected


TABLE = "results/gfx942_cu304/gemm.csv"


@pytest.mark.parametrize("baseline_us", ["", 130, 260])
@pytest.mark.parametrize("name", ["gemm.csv", "gemm.predicted.csv"])
def test_a_decode_tile_serves_small_sizes_and_long_prompts_as_a_last_resort(name, baseline_us):
    row = ours(M=16, N=57344, K=8192, kernelName=WIDE, us=120, baseline_us=baseline_us)
    write(Path(TABLE).with_name(name), row)
    assert served(3, N=57344)[1] == 16
    assert served(8192, N=57344) == (Tier.DEFAULT, None)
    first, *_, last = choices(shape(8192, N=57344))
    assert "the default's time" in first.reason.text
    assert (last.candidate.kernel, last.reason) == (WIDE, None)


@pytest.mark.parametrize(("baseline_us", "tier"), [(30, Tier.DEFAULT), (300, Tier.BORROWED)])
def test_a_row_is_borrowed_only_as_far_as_its_gain_over_the_default_carries(baseline_us, tier):
    write(TABLE, ours(M=16, N=4096, K=8192, us=29, baseline_us=baseline_us))
    assert served(200)[0] is tier


@pytest.mark.parametrize(("small_us", "large_us", "lender"), [(20, 900, 64), (900, 40, 512)])
def test_the_neighbour_that_was_measured_faster_is_borrowed(small_us, large_us, lender):
    rows = ((64, small_us), (512, large_us))
    common = {"N": 4096, "K": 8192, "kernelName": KERNEL, "baseline_us": 1000}
    write(TABLE, *(ours(M=M, us=us, **common) for M, us in rows))
    assert served(100) == (Tier.BORROWED, lender)
    assert not Tier.BORROWED.is_measured


def test_a_tile_that_just_fills_the_device_is_not_borrowed_for_a_second_round():
    """On the H100 it took 16% longer than torch at M=100."""
    h100, layer = CARDS["h100"], {"N": 4608, "K": 3584, "dtype": "fp8"}
    tile, torch = Candidate("triton", "triton_64x64x256_w4_s6"), Candidate("vendor", "torch")
    rows = ((64, tile, "8.491", "12.976"), (256, torch, "13.034", "13.034"))
    for M, candidate, us, baseline_us in rows:
        row = Row.of(h100, shape(M, **layer), candidate, us=us, baseline_us=baseline_us)
        put_rows(Path("results"), row)
    assert [choose(shape(M, **layer), device=h100).candidate for M in (24, 100)] == [tile, torch]


@pytest.mark.parametrize(("baseline_us", "tier"), [(31, Tier.DEFAULT), (40, Tier.BORROWED)])
def test_a_row_that_barely_beat_the_default_is_not_borrowed(baseline_us, tier):
    rows = (ours(M=M, N=4096, K=8192, us=30, baseline_us=baseline_us) for M in (1, 16))
    write(TABLE, *rows)
    assert served(4)[0] is tier


def test_a_moe_layer_borrows_downwards_and_leaves_a_long_prompt_to_the_default():
    write(Path(TABLE).with_name("moe.csv"), our_moe(tokens=16, preshuffle=1))
    layer = {"model_dim": 1024, "inter_dim": 256, "experts": 8, "topk": 2, "dtype": "fp8"}
    tiers = [choose(Moe(tokens=n, preshuffle=True, **layer)).tier for n in (2, 9, 10**6)]
    assert tiers == [Tier.BORROWED, Tier.EXACT, Tier.DEFAULT]


def recorded_h100():
    """The tuned rows, and for each untuned shape the time of every kernel of its series."""
    rows, times = [], defaultdict(dict)
    path = Path(__file__).parents[2] / "benchmarks/data/h100-untuned.csv.gz"
    with gzip.open(path, "rt") as file:
        for cells in csv.DictReader(file):
            problem = Gemm.from_cells(cells, str(path))
            candidate = Candidate(cells["backend"], cells["kernelName"], int(cells["split_k"]))
            if cells["is_borrowed"]:
                times[problem][candidate] = float(cells["us"])
            else:
                timings = {name: cells[name] for name in ("us", "baseline_us")}
                rows.append(Row.of(CARDS["h100"], problem, candidate, **timings))
    return rows, times


@pytest.mark.parametrize(
    ("tuned", "share"),
    [
        ((1, 16, 64, 256, 2048, 8192), 0.94),
        ((1, 4, 16, 64, 256, 1024, 4096), 0.94),
        ((16, 4096), 0.88),
        ((1, 16, 64), 0.75),
        ((2048,), 0.75),
    ],
    ids=str,
)
def test_replayed_h100_times_are_near_tuning_each_size_and_never_under_torch(tuned, share):
    rows, times = recorded_h100()
    put_rows(Path("results"), *(row for row in rows if row.problem.M in tuned))
    tables, shares = Tables(Path("results")), []
    for row in (row for row in rows if row.problem in times):
        known = times[row.problem]
        served_us = known[choose(row.problem, tables, CARDS["h100"]).candidate]
        assert served_us <= known[Candidate("vendor", "torch")], row.problem
        shares.append(known[row.candidate] / served_us)
    assert statistics.geometric_mean(shares) >= share


def test_a_long_series_of_unusable_rows_is_not_searched_and_hides_no_power_of_two():
    theirs = [ours(M=M, N=4096, K=8192, backend="asm", us=900) for M in range(257, 512)]
    write(TABLE, *theirs, ours(M=512, N=4096, K=8192, us=900))
    answers = Dispatch().lookup(Tables(Path("results")), shape(257), DEFAULT_TARGET)
    assert len(list(answers)) <= MAX_ROWS + 2
    assert served(257) == (Tier.PADDED, 512)


@pytest.mark.parametrize(
    "difference",
    [
        {"device": CARDS["mi308x"]},
        {"dtype": "fp8"},
        {"bias": True},
        {"us": "-1"},
        {"us": "1.0"},
        {"kernel": "_ZN5aiter42assembly"},
        {"split_k": 32},  # too few steps of K for this pipeline
    ],
    ids=str,
)
def test_row_of_another_device_or_problem_or_without_a_usable_kernel_never_serves(difference):
    add(64, **difference)
    assert served(64)[0] is Tier.DEFAULT


@pytest.mark.parametrize("splits", [2, 4])
def test_deterministic_request_passes_over_atomic_split_k(splits):
    add(48, split_k=splits)
    add(64)
    assert (served(48), served(48, deterministic=True)) == ((Tier.EXACT, 48), (Tier.PADDED, 64))


def test_row_does_not_serve_a_size_that_its_kernel_would_overflow():
    add(8192, N=34816, B=2, kernel=KERNEL.replace("a8w8", "a8w8_batched"), us="900000")
    assert served(30000, N=34816, B=2)[0] is Tier.BORROWED
    assert served(31001, N=34816, B=2)[0] is Tier.DEFAULT


@pytest.mark.parametrize("M", [1, 255, 256])
@pytest.mark.parametrize(("N", "K"), [(32, 4096), (33, 77)])
def test_the_default_is_valid_for_narrow_and_odd_shapes(M, N, K):
    problem = shape(M, N=N, K=K)
    choice = choose(problem)
    assert registry.why_invalid(problem, DEFAULT_TARGET, choice.candidate) is None


@given(st.sets(st.integers(1, 300), max_size=8), st.integers(1, 400))
def test_a_size_is_a_miss_unless_its_bucket_has_a_row_and_then_the_smallest_serves(tuned, M):
    write(TABLE, *(ours(M=size, N=4096, K=8192, us=900) for size in {*tuned, 5000}))
    tier, size = served(M)
    bucket = [size for size in tuned if M <= size <= next_power_of_two(M)]
    assert tier.is_measured == bool(bucket)
    assert not bucket or size == min(bucket)


@given(st.integers(1, 2**31))
def test_kernels_are_compared_at_a_size_in_the_same_bucket(size):
    step = compared_size(size)
    assert size <= step == compared_size(step) <= next_power_of_two(size)


def test_reading_writes_nothing():
    served(1)
    assert list(Path().iterdir()) == []


def test_an_imported_row_with_a_tag_serves_no_call():
    spare = Row.of(DEFAULT_TARGET, shape(64), Candidate("ck", KERNEL, 1), us="9000", _tag="spare")
    put_rows(Path("results"), spare)
    assert served(64) == (Tier.DEFAULT, None)
