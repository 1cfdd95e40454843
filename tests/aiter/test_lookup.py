from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.shapes.support import (
    BLOCK_KERNEL,
    add_raced,
    add_row,
    aiter,
    block,
    document,
    miss,
    write,
)
from tuner.aiter import formats
from tuner.aiter.consumer import Aiter
from tuner.aiter.install import Install
from tuner.devices import DEFAULT_TARGET
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.tables.answer import Tier, first_usable
from tuner.tabletools.sources import open_tables

FLAGS = "--aiter aiter --target mi300x"
SHAPE = "--N 512 --K 7168 --dtype fp8 --scale block"
RACED = {"baseline_us": "9000"}


def consumer():
    return Aiter(Install.at(Path("aiter")))


def look_up(problem, tables=None):
    answers = consumer().lookup(tables or open_tables(None), problem, DEFAULT_TARGET)
    return first_usable(answers)[0]


def is_ours(problem, tables=None):
    answer = look_up(problem, tables)
    return answer is not None and answer.tier in (Tier.EXACT, Tier.PADDED)


@pytest.mark.parametrize(
    ("format", "size", "n", "is_current", "expected"),
    [
        (formats.BLOCKSCALE, 3, 512, True, [3, 16, 4]),
        (formats.BLOCKSCALE, 257, 512, False, [257, 288, 512]),
        (formats.BF16, 1025, 512, True, [1025, 1088, 2048]),
        (formats.PRESHUFFLE, 9000, 4096, True, [9000, 9088, 16384]),
        (formats.PRESHUFFLE, 9000, 4097, True, [9000, 9088, 8192]),
        (formats.ROWWISE, 1, 512, True, [1]),
        (formats.ROWWISE, 3, 512, True, [3, 16]),
        (formats.BATCHED, 40, 512, True, [40, 64]),
        (formats.ROWWISE, 17000, 512, True, [17000, 20480]),
        (formats.ROWWISE, 30000, 512, True, [30000]),
        (formats.MOE, 5, 0, True, [8]),
        (formats.MOE, 70000, 0, True, [32768]),
        (formats.MOE, 140000, 0, True, [131072, 32768]),
        (formats.MOE, 5, 0, False, [16]),
        (formats.MOE, 5000, 0, False, [1024]),
    ],
)
def test_sizes_are_tried_in_aiters_order(format, size, n, is_current, expected):
    assert (
        formats.sizes_tried(format.order, size, n, looks_up_large_token_counts=is_current)
        == expected
    )


def test_a_huge_size_lands_on_the_row_of_8192(tune):
    aiter([8192, 65536], n=5120)
    result = tune(f"lookup gemm --M 61366 --N 5120 --K 7168 --dtype fp8 --scale block {FLAGS}")
    assert "AITER tries M=61366, 61440, 8192" in result.stdout
    assert "row: M=8192" in result.stdout


def test_a_shipped_row_shadows_a_new_one_behind_it(tune):
    aiter([48, 64, 128])
    add_raced(block(64), BLOCK_KERNEL, **RACED)
    found = document(tune(f"lookup gemm --json --M 40,60,128,200 {SHAPE} {FLAGS}"))
    assert [shape["tier"] for shape in found] == ["shipped", "padded", "shipped", "default"]
    assert [other["code"] for other in found[0]["passed_over"]] == ["shadowed"]
    log = write("server.log", *(miss(m, 512, 7168) for m in (40, 60, 200)))
    result = tune(f"coverage {FLAGS}", log)
    assert "gemm.aiter.csv:2: " in result.stdout
    assert "comes before it" in result.stdout
    assert "missing: M=256" in result.stdout
    assert [s["M"] for s in document(tune(f"shapes --json {FLAGS}", log))] == [48, 64, 256]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(
    st.sets(st.integers(1, 1300).map(lambda steps: 16 * steps) | st.integers(1, 40), max_size=30),
    st.sets(st.integers(1, 40) | st.integers(1, 70000), min_size=1, max_size=8),
    st.sampled_from([512, 5120]),
)
def test_rows_at_the_buckets_serve_every_observed_size(shipped, observed, n):
    aiter(sorted(shipped), n=n)
    Path("results/gfx942_cu304/gemm.aiter.csv").unlink(missing_ok=True)
    buckets = consumer().sizes_to_tune(open_tables(None), block(1, n), DEFAULT_TARGET, observed)
    for bucket in set(buckets.values()):
        add_raced(block(bucket, n), BLOCK_KERNEL, **RACED)
    after = open_tables(None)
    assert all(is_ours(block(size, n), after) for size in observed)


def test_a_kernel_that_aiter_cannot_run_serves_nothing():
    aiter()
    add_row(block(64), "triton_32x64x128_w4_s6", backend="triton")
    assert look_up(block(64)) is None


def test_rows_shipped_for_another_device_are_named(tune):
    aiter([64], cu_num=80)
    result = tune(f"lookup gemm --M 64 {SHAPE} {FLAGS}")
    assert "no rows for gfx942_cu304; gfx942_cu80 has some" in result.stdout


def test_the_rowwise_kernel_is_chosen_without_a_look_at_the_type():
    aiter()
    add_raced(Gemm(M=16, N=512, K=7168, dtype="int8"), **RACED)
    assert look_up(Gemm(M=3, N=512, K=7168, dtype="fp8")).row.problem.dtype == "int8"


@pytest.mark.parametrize(("is_current", "kernel"), [(True, "gelu"), (False, "silu")])
def test_current_moe_lookup_takes_the_first_row_of_any_activation(is_current, kernel):
    aiter(is_current=is_current)
    types = "torch.bfloat16," * 3
    write(
        "aiter/aiter/configs/tuned_fmoe.csv",
        "gfx," * is_current + ",".join(["cu_num", *formats.MOE.shape_columns, "kernelName1", "us"]),
        *(
            "gfx942," * is_current
            + f"304,16,256,128,8,2,ActivationType.{name.title()},{types}QuantType.No,1,0,{name},9"
            for name in ("gelu", "silu")
        ),
    )
    moe = Moe(tokens=9, model_dim=256, inter_dim=128, experts=16, topk=2, ep=2, dtype="bf16")
    assert look_up(moe).row["kernelName"] == kernel


def test_old_aiter_gets_only_the_moe_token_counts_that_it_asks_for(tune):
    aiter(is_current=False)
    shapes = document(tune(f"shapes mixtral --ops moe --json {FLAGS}"))
    assert [shape["tokens"] for shape in shapes] == [16, 32, 64, 128, 256, 512, 1024]


@pytest.mark.parametrize(("error", "serves"), [("0.001", True), ("0.9", False)])
def test_a_row_that_no_export_would_take_serves_nothing(error, serves):
    aiter()
    add_raced(block(64), BLOCK_KERNEL, error=error, **RACED)
    assert is_ours(block(64)) == serves


def test_a_row_that_lost_to_aiter_is_named_and_serves_nothing(tune):
    aiter()
    add_raced(block(64), BLOCK_KERNEL, baseline_us="4000")
    shown = tune(f"lookup gemm --M 64 {SHAPE} {FLAGS}").stdout
    assert "tier: default" in shown
    assert (
        "gemm.aiter.csv:2: an export holds it back: it does not beat AITER by more than noise"
        in shown
    )
