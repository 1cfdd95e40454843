from pathlib import Path

import pytest

from tests.shapes.support import (
    BLOCK_KERNEL,
    KERNEL,
    add_raced,
    add_row,
    aiter,
    block,
    document,
    miss,
    refusal,
    write,
)
from tuner.devices import CARDS
from tuner.ops.gemm import Gemm
from tuner.shapes.costs import typical_us
from tuner.tables.layout import PREDICTED

ROWWISE_TABLE = "a8w8_tuned_gemm.csv"


def int8(m, n=5120, k=4096):
    return Gemm(M=m, N=n, K=k, dtype="int8")


def log(*sizes, n=5120):
    return write("server.log", *(miss(m, n, 4096, ROWWISE_TABLE) for m in sizes))


def coverage(tune, *arguments, exit_code=1):
    return document(tune("coverage --json --target mi300x", *arguments), exit_code)


def test_each_shape_names_its_tier_and_only_measured_rows_count(tune):
    add_row(int8(256))
    add_row(int8(8192))
    add_row(int8(512), kind=PREDICTED)
    found = coverage(tune, log(5, 7, 200, 256, 300, 9000))
    assert [(s["tier"], s["row_size"]) for s in found["shapes"]] == [
        *[("borrowed", 256)] * 2,
        *[("padded", 256), ("exact", 256), ("predicted", 512), ("borrowed", 8192)],
    ]
    assert (found["covered"], found["total"]) == (2, 6)
    assert [shape["M"] for shape in found["missing"]] == [8, 512, 16384]


def test_tuning_the_missing_buckets_covers_everything(tune):
    coverage(tune, log(*range(100, 700, 7)), "-o", "missing.csv")
    for shape in document(tune("shapes missing.csv --exact --json")):
        add_row(int8(shape["M"]))
    assert coverage(tune, "server.log", exit_code=0)["missing"] == []
    assert "would be overwritten" in refusal(
        tune("coverage missing.csv -o missing.csv --target mi300x")
    )


def test_rows_of_another_device_are_named_and_never_used(tune):
    add_row(int8(8192, 1536), device=CARDS["mi308x"])
    message = "no rows for gfx942_cu304; gfx942_cu80 has some"
    result = tune("coverage --target mi300x", log(8192, n=1536))
    assert (result.exit_code, message in result.stdout) == (1, True)
    result = tune("lookup gemm --M 8192 --N 1536 --K 4096 --dtype int8 --target mi300x")
    assert message in result.stdout
    assert "tier: default" in result.stdout


def test_a_row_of_a_sibling_card_is_used_and_named(tune):
    add_row(int8(256), card="MI325X")
    add_row(int8(512), card="MI300X")
    found = coverage(tune, log(256, 512), exit_code=0)
    assert [shape["remark"] for shape in found["shapes"]] == ["the row was timed on MI325X", ""]


def test_five_moe_tokens_miss_the_bucket_of_eight(tune):
    found = coverage(tune, "mixtral", "--ops", "moe", "--tokens", "5")
    assert [shape["tokens"] for shape in found["missing"]] == [8]


def test_a_table_for_the_unfused_projection_covers_nothing(tune):
    add_row(int8(256, 2624))
    result = tune("coverage --target mi300x", log(256, n=2688))
    for words in ("0 of 1 shape (0%)", "N=2688", "missing: M=256", "rows exist with N=2624"):
        assert words in result.stdout


def test_a_huge_size_is_explained_by_the_largest_row(tune):
    add_row(int8(8192))
    result = tune("lookup gemm --M 61366 --N 5120 --K 4096 --dtype int8 --target mi300x")
    assert "tier: borrowed" in result.stdout
    assert "row: M=8192" in result.stdout


def test_results_may_name_aiters_tables_as_a_file_or_a_folder(tune):
    rows = (f"304,256,5120,4096,0,0,9.5,{KERNEL}", "304,512,5120,4096,0,0,9.5,_ZN5aiter3asm")
    table = write(f"theirs/{ROWWISE_TABLE}", "cu_num,M,N,K,kernelId,splitK,us,kernelName", *rows)
    for results in (table, table.parent):
        served, foreign = coverage(tune, log(200, 512), "--results", results)["shapes"]
        assert (served["tier"], served["place"]) == ("padded", f"{table}:2")
        assert (foreign["tier"], foreign["place"]) == ("borrowed", f"{table}:2")
        assert "dispatch has no such kernel" in foreign["remark"]
    assert not Path("theirs/.tune").exists()


def test_a_results_folder_that_is_not_there_is_an_error(tune):
    assert "'gone'" in refusal(tune("coverage llama-8b --target mi300x --results gone"))


def test_coverage_gives_the_share_of_the_time_and_not_only_of_the_shapes(tune):
    write("list.csv", "M,N,K,dtype,calls", "256,5120,4096,int8,1", "256,5120,4096,bf16,9")
    add_row(int8(256))
    found = coverage(tune, "list.csv")
    other_us = 9 * typical_us(Gemm(M=256, N=5120, K=4096, dtype="bf16"), CARDS["mi300x"])
    assert (found["covered"], found["total"]) == (1, 2)
    assert (
        found["time_share"] == found["decode_time_share"] == pytest.approx(5000 / (5000 + other_us))
    )
    assert (
        "They serve 93% of the estimated time." in tune("coverage list.csv --target mi300x").stdout
    )


def test_a_shape_that_cannot_be_tuned_is_named_and_is_not_missing(tune):
    write("list.csv", "M,N,K,dtype,layer", "16,4096,4096,fp4,qkv", "16,4096,4096,bf16,o")
    found = coverage(tune, "list.csv")
    assert (found["total"], [shape["layer"] for shape in found["missing"]]) == (1, ["o"])
    assert found["shapes"][0]["obstacle"].startswith("cannot be tuned: gfx942 has no fp4")
    for flags, layers in (("", ["qkv", "o"]), ("--target mi300x", ["o"])):
        listed = tune(f"shapes list.csv --json {flags}")
        assert [shape["layer"] for shape in document(listed)] == layers
        assert "qkv cannot be tuned" in listed.stderr


def test_a_shape_that_cannot_be_exported_is_tuned_for_dispatch_alone(tune):
    model, theirs = "llama-8b --ops norm --tokens 4 --target mi300x", aiter()
    assert "norm cannot be exported" in tune(f"shapes {model}").stderr
    assert len(document(tune(f"coverage --json {model}"), 1)["missing"]) == 2
    assert document(tune(f"coverage --json {model} --aiter", theirs))["missing"] == []
    assert document(tune(f"shapes --json {model} --aiter", theirs)) == []


@pytest.mark.parametrize(
    ("cells", "cause", "missing"),
    [
        ({"us": "620", "baseline_us": "500"}, "it does not beat AITER", []),
        ({"us": "620"}, "it was not raced against AITER", [64]),
        ({"us": "620", "baseline_us": "900", "error": "0.9"}, "its error is over the limit", [64]),
    ],
)
def test_a_row_that_an_export_holds_back_is_missing_only_if_tuning_can_mend_it(
    tune, cells, cause, missing
):
    add_raced(block(64), BLOCK_KERNEL, **cells)
    arguments = write("server.log", miss(64, 512, 7168)), "--aiter", aiter()
    found = coverage(tune, *arguments, exit_code=len(missing))
    assert (found["covered"], found["time_share"]) == (0, 0)
    assert f"gemm.aiter.csv:2: an export holds it back: {cause}" in found["shapes"][0]["remark"]
    assert [shape["M"] for shape in found["missing"]] == missing


def test_an_empty_results_folder_has_every_shape_missing(tune):
    Path("results").mkdir()
    assert len(coverage(tune, log(5), "--results", "results", "--aiter", aiter())["missing"]) == 1


def test_experts_that_only_aiter_runs_stay_in_a_list_and_are_not_missing_for_dispatch(tune):
    model = "gpt-oss --tp 8 --ops moe --tokens 16"
    listed = tune(f"shapes {model} --target mi355x --json")
    assert len(document(listed)) == 1 and "experts cannot be dispatched" in listed.stderr
    assert document(tune(f"coverage {model} --target mi355x --json"))["missing"] == []


def test_a_width_that_no_kernel_of_aiter_takes_is_named_before_tuning(tune):
    write("list.csv", "tokens,model_dim,inter_dim,experts,topk,dtype", "16,1024,176,16,4,bf16")
    assert len(coverage(tune, "list.csv")["missing"]) == 1
    (shape,) = coverage(tune, "list.csv", "--aiter", aiter(), exit_code=0)["shapes"]
    assert shape["obstacle"].startswith("cannot be exported: none of AITER's kernels")
