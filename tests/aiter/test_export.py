"""Which rows an export takes, and which it holds back."""

import json
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.aiter.support import BF16, MOE, RESULTS, ROWWISE, export, exported, snapshot
from tests.tables.samples import (
    SHARED,
    SMALL,
    UNLISTED,
    WIDE,
    contents,
    needs_shared,
    our_moe,
    ours,
    their_moe,
    theirs,
    write,
)
from tuner.aiter.install import Install
from tuner.devices import DEFAULT_TARGET
from tuner.ops.gemm import Gemm

pytestmark = pytest.mark.slow  # needs the release's sources
NO_GAIN = "it does not beat AITER by more than noise"
OTHER_TYPE = "it would change the kernel of another type or activation, for which it was not timed"


def site(tables=None):
    return cpu_aiter.copy("site", tables)


def kernels():
    return {row["M"]: row["kernelName"] for row in exported()}


def test_the_shape_and_the_row_that_it_replaces_are_named_and_aiter_is_only_read(tune):
    model = f"model_configs/llama_{ROWWISE}"
    root = site({ROWWISE: [theirs(M=1, cu_num=80)], model: [theirs()]})
    before = snapshot(root)
    write(f"{RESULTS}/gemm.aiter.csv", ours(kernelName=SMALL, us=8, aiter_us=10))
    result = tune("export --to aiter --aiter", root)
    assert "gemm M=16 N=512 K=7168 dtype=int8" in result.stdout
    assert f"gemm.aiter.csv:2 (see {root}/aiter/configs/{model}:2)" in result.stdout
    (new,) = exported()
    assert (new["kernelId"], new["kernelName"], new["splitK"]) == ("78", SMALL, "0")
    assert snapshot(root) == before


def test_only_rows_that_beat_aiter_by_more_than_noise_are_exported(tune):
    root = site({ROWWISE: [theirs(M=M, kernelId=78, kernelName=SMALL) for M in (16, 64)]})
    times = {16: 12, 32: 10.2, 64: 9}
    found = export(tune, root, *(ours(M=M, aiter_us=time_us) for M, time_us in times.items()))
    assert (found, kernels()) == (["faster", NO_GAIN, NO_GAIN], {"16": WIDE})


def test_an_unraced_row_goes_only_on_request_and_never_hides_a_shipped_one(tune):
    root = site({ROWWISE: [theirs(M=64, kernelId=78, kernelName=SMALL)]})
    rows = ours(M=48), ours(M=64), ours(M=128)
    assert export(tune, root, *rows)[2].endswith("or pass --unraced")
    assert not Path("export").exists()
    found = export(tune, root, *rows, flags="--unraced")
    assert found == [*["it was not raced against AITER, whose row stays"] * 2, "unraced"]
    assert kernels() == {"128": WIDE}


def test_having_beaten_another_aiter_is_no_reason_to_override_this_one(tune):
    root = site()
    version = Install.at(root).baseline_version(
        Gemm(M=16, N=512, K=7168, dtype="int8"), DEFAULT_TARGET
    )
    row = ours(baseline="aiter public_op", baseline_us=20, baseline_version=version)
    write(root / "aiter/configs" / ROWWISE, cpu_aiter.as_shipped(theirs(M=1)))
    assert export(tune, root, row) == ["faster"]
    write(root / "aiter/configs" / ROWWISE, cpu_aiter.as_shipped(theirs(kernelName=SMALL)))
    assert export(tune, root, row)[0].startswith("it was raced against another AITER")


def test_a_winner_may_not_catch_a_smaller_size_at_which_aiter_was_faster(tune):
    found = export(tune, site(), ours(M=24, aiter_us=7), ours(M=32, aiter_us=20))
    assert found[1] == "it would also serve a shape at which AITER was faster"
    assert not Path("export").exists()


def test_no_kernel_is_exported_that_would_refuse_a_shipped_rows_split(tune):
    root = site({ROWWISE: [theirs(M=48, K=1536, kernelId=78, kernelName=SMALL, splitK=1)]})
    (found,) = export(tune, root, ours(M=64, K=1536, aiter_us=20))
    assert found == "AITER would give its kernel another row's split, which it cannot run"


def test_where_another_backend_won_the_best_ck_kernel_is_exported(tune):
    write(f"{RESULTS}/gemm.aiter.csv", ours(aiter_us=12))
    found = export(tune, site(), ours(backend="vendor", kernelName="torch", us=8), name="gemm.csv")
    assert (found, kernels()) == (["faster"], {"16": WIDE})


def test_predictions_go_only_on_request(tune):
    root, predicted = site(), {"name": "gemm.predicted.csv"}
    assert export(tune, root, ours(us=""), **predicted) == []
    assert export(tune, root, ours(us=""), **predicted, flags="--predicted") == ["unraced"]


@pytest.mark.parametrize(
    ("record", "why"),
    [
        (ours(split_k=4), "it splits K, and AITER would add a layer's bias once for each split"),
        (ours(split_k=2, bias=1), "it splits K"),
        (ours(K=512), "its kernel is not valid"),
        (ours(M=65536, us=1), "its time is implausible"),
        (ours(error=0.5), "its error is over the limit"),
        (ours(dtype="int8", B=2, preshuffle=1), "AITER has no table"),
        (ours(backend="triton", kernelName="triton_32x64x128_w4_s2", block_m=32), "AITER cannot"),
        (our_moe(tokens=24), "this AITER never asks for this token"),
        (our_moe(backend="aiter", kernelName="m32:_ZN5aiter7no_suchE"), "this AITER does not have"),
    ],
)
def test_a_row_that_would_do_harm_or_nothing_is_held_back(tune, record, why):
    (found,) = export(tune, site(), record | {"aiter_us": 500})
    assert found.startswith(why)
    assert not Path("export").exists()


@pytest.mark.parametrize("twin", [{"dtype": "fp8"}, {"out_dtype": "fp16"}])
def test_types_that_share_a_key_go_only_if_they_agree_on_the_kernel(tune, twin):
    root, first = site(), ours(aiter_us=20, out_dtype="bf16")
    assert export(tune, root, first, first | twin | {"kernelName": SMALL}) == [OTHER_TYPE] * 2
    assert "faster" in export(tune, root, first, first | twin)
    assert set(kernels().values()) == {WIDE}


def test_a_row_leaves_the_shipped_kernel_of_another_type_alone(tune):
    cpu_aiter.needs(cpu_aiter.install().capabilities.keys_by_gfx, "types in its rowwise table")
    row = ours(dtype="fp8", kernelName=SMALL, aiter_us=20)
    assert export(tune, site({ROWWISE: [theirs()]}), row) == [OTHER_TYPE]


def test_a_hipblaslt_solution_goes_only_if_it_was_timed_through_aiter(tune):
    """Only there was it asked whether it runs the smaller sizes that its row would serve."""
    root, row = site(), ours(dtype="bf16", aiter_us=20)
    by_torch = {"backend": "vendor", "kernelName": "torch_Gemm_Hipblaslt_1219_M16_5c0f31aa"}
    assert export(tune, root, row | by_torch)[0].endswith("tune the shape with --for aiter")
    by_aiter = {"backend": "aiter", "kernelName": "hipblaslt:1219@10bb23a7"}
    assert export(tune, root, row | by_aiter) == ["faster"]
    (new,) = exported(BF16)
    assert (new["libtype"], new["solidx"]) == ("hipblaslt", "1219")


def test_a_moe_row_has_aiters_own_spelling(tune):
    assert export(tune, site(), our_moe(aiter_us=60)) == ["faster"]
    (new,), expected = exported(MOE), cpu_aiter.as_shipped(their_moe())
    figures = ("us1", "err1", "us2", "err2", "tflops", "bw")
    compared = [name for name in expected if name in new and name not in figures]
    assert len(compared) > 15
    assert [new[name] for name in compared] == [str(expected[name]) for name in compared]


def test_an_imported_row_gets_the_id_that_its_name_has_in_this_aiter(tune):
    tune("merge -o results", write(ROWWISE, theirs(kernelId=3)))
    tune("export --to aiter --unraced --aiter", site())
    assert exported()[0]["kernelId"] == "34"


def test_an_export_that_loses_its_last_row_is_emptied(tune):
    root = site()
    export(tune, root, ours(kernelName=UNLISTED, aiter_us=20))
    assert export(tune, root, ours(kernelName=UNLISTED, aiter_us=5)) == [NO_GAIN]
    assert exported() == []


def test_nothing_is_written_into_aiter(tune):
    write(f"{RESULTS}/gemm.aiter.csv", ours())
    result = tune("export --to aiter -o site/aiter/configs --aiter", site())
    assert (result.exit_code, "is inside AITER" in result.stderr) == (2, True)


def test_a_target_without_rows_names_the_devices_that_have_some(tune):
    write("results/gfx942_cu80/gemm.csv", ours(cu_num=80))
    result = tune("export --to aiter --target mi300x --aiter", site())
    assert "no rows for gfx942:304, only for gfx942:80" in result.stderr


def test_a_table_of_the_users_own_is_not_overwritten(tune):
    write(f"mine/rows/{ROWWISE}", theirs(M=999))
    before = contents("mine")
    write(f"{RESULTS}/gemm.aiter.csv", ours(aiter_us=20))
    result = tune("export --to aiter -o mine --aiter", site())
    assert (result.exit_code, "would be overwritten" in result.stderr) == (2, True)
    assert contents("mine") == before


@needs_shared
def test_aiters_own_rows_come_back_from_an_import_as_they_were(tune):
    Path("site/aiter").mkdir(parents=True)
    Path("site/aiter/configs").symlink_to(SHARED / "aiter-tables")
    tune("merge -o results", SHARED / "aiter-tables")
    rows = json.loads(tune("export --to aiter --aiter site --json").stdout)["rows"]
    assert len(rows) > 10_000
    assert [row for row in rows if row["outcome"] != "shipped"] == []
