from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm
from tuner.tables.lookup import Tables, Tier, reach
from tuner.tables.row import Row
from tuner.tables.store import Kind, put_rows

KERNEL = "a8w8_rowwise_256x128x128x128_32x32_2x2_8x32x1_8x32x1_1x32x1x8_8x8x1_1x1_intrawave_v3"


def shape(M, **others):
    return Gemm(**{"M": M, "N": 4096, "K": 8192, "dtype": "int8"} | others)


def add(
    M, split_k=1, kind=Kind.MEASURED, device=DEFAULT_TARGET, kernel=KERNEL, us="9000", **others
):
    row = Row.of(device, shape(M, **others), Candidate("ck", kernel, split_k), us=us)
    put_rows(Path("results"), kind, row)


def served(M, deterministic=False, **others):
    tables = Tables(Path("results"), DEFAULT_TARGET)
    choice = tables.choose(shape(M, **others), deterministic=deterministic)
    return choice.tier, choice.row and choice.row.problem.M


@pytest.mark.parametrize(
    ("M", "expected"),
    [
        (48, (Tier.EXACT, 48)),
        (33, (Tier.PADDED, 48)),
        (49, (Tier.PADDED, 64)),
        (32, (Tier.HEURISTIC, None)),
        (200, (Tier.PREDICTED, 256)),
        (5000, (Tier.LARGEST, 2048)),
    ],
)
def test_tiers_come_in_order(M, expected):
    for tuned in (48, 64, 2048):
        add(tuned)
    for predicted in (49, 256):
        add(predicted, kind=Kind.PREDICTED, us="")
    assert served(M) == expected


def test_largest_row_serves_only_if_it_fills_the_device():
    add(128)
    assert served(4096)[0] is Tier.HEURISTIC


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
    assert served(64)[0] is Tier.HEURISTIC


@pytest.mark.parametrize("splits", [2, 4])
def test_deterministic_request_passes_over_atomic_split_k(splits):
    add(48, split_k=splits)
    add(64)
    assert (served(48), served(48, deterministic=True)) == ((Tier.EXACT, 48), (Tier.PADDED, 64))


def test_row_does_not_serve_a_size_that_its_kernel_would_overflow():
    add(8192, N=34816, B=2, kernel=KERNEL.replace("a8w8", "a8w8_batched"), us="900000")
    assert served(30000, N=34816, B=2)[0] is Tier.LARGEST
    assert served(31001, N=34816, B=2)[0] is Tier.HEURISTIC


@pytest.mark.parametrize("M", [1, 255, 256])
@pytest.mark.parametrize(("N", "K"), [(32, 4096), (33, 77)])
def test_heuristic_is_valid_for_narrow_and_odd_shapes(M, N, K):
    problem = shape(M, N=N, K=K)
    choice = Tables(Path("results"), DEFAULT_TARGET).choose(problem)
    assert registry.objection(problem, DEFAULT_TARGET, choice.candidate) is None


@given(st.sets(st.integers(1, 300), max_size=8), st.integers(1, 400))
def test_a_padded_row_is_the_smallest_one_and_under_twice_the_size(tuned, M):
    rows = [Row("gfx942", 304, shape(size), {}) for size in sorted(tuned)]
    for tier, row in list(reach(rows, M))[:1]:
        if tier is Tier.LARGEST:
            assert row.problem.M == max(tuned) < M
        else:
            assert row.problem.M == min(size for size in tuned if size >= M) < 2 * M


def test_reading_writes_nothing():
    served(1)
    assert list(Path().iterdir()) == []


def test_one_of_aiters_spare_rows_serves_no_call():
    spare = Row.of(DEFAULT_TARGET, shape(64), Candidate("ck", KERNEL, 1), us="9000", _tag="spare")
    put_rows(Path("results"), Kind.MEASURED, spare)
    assert served(64) == (Tier.HEURISTIC, None)
