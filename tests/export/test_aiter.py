import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.tables.samples import (
    SHARED,
    SMALL,
    STAGE_1,
    STAGE_2,
    UNLISTED,
    WIDE,
    contents,
    needs_shared,
    old,
    our_moe,
    ours,
    read,
    release,
    their_moe,
    theirs,
    write,
)
from tuner.aiter import formats
from tuner.aiter.install import Install
from tuner.aiter.kernel_lists import read_lists
from tuner.devices import parse_target
from tuner.kernels import registry
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm

pytestmark = pytest.mark.slow  # needs the release's sources
ROWWISE, MOE = "a8w8_tuned_gemm.csv", "tuned_fmoe.csv"
RESULTS = "results/gfx942_cu304"


def export(tune, site, *records, name="gemm.csv", flags=""):
    """What became of each row, and why."""
    write(f"{RESULTS}/{name}", *records)
    report = json.loads(tune(f"export --to aiter --json {flags} --aiter", site).stdout)
    rows = sorted(report["rows"], key=lambda row: row["place"])
    return [row["why"] or row["outcome"] for row in rows], report


def kernels(name=ROWWISE):
    return {row["M"]: row["kernelName"] for row in read(f"export/{name}")}


def source(script):
    """Runs it as a user would, and gives AITER's variables afterwards."""
    if Path("export/kernels.patch").exists() and not shutil.which("patch"):
        pytest.skip("needs patch")
    command = f"source export/{script} >&2 && env"
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd())}
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return dict(line.split("=", 1) for line in done.stdout.splitlines() if line.startswith("AITER"))


def generate(site, format, *arguments):
    """Runs the release's own generator, and gives the lookup header that it writes."""
    folder, blob = site / "aiter_meta/csrc" / format.source_folder, Path(f"blob_{format.name}")
    blob.mkdir()
    modules = set(sys.modules)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setattr(sys, "argv", ["gen_instances.py", "-w", str(blob), *map(str, arguments)])
        patch.setattr("torch.cuda.is_available", lambda: False)
        # Its own module for this needs ROCm.
        patch.setitem(sys.modules, "chip_info", SimpleNamespace(get_gfx=lambda: "gfx942"))
        runpy.run_path(str(folder / "gen_instances.py"), run_name="__main__")
    for name in set(sys.modules) - modules:
        if str(site) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]
    return next(blob.glob("*lookup.h")).read_text()


def test_the_table_is_complete_and_the_overlap_with_a_models_table_is_named(tune):
    model = f"model_configs/llama_{ROWWISE}"
    site = release("site", {ROWWISE: [old(theirs(M=1, cu_num=80))], model: [old(theirs())]})
    before = contents(site)
    write(f"{RESULTS}/gemm.csv", ours(kernelName=SMALL, split_k=4, us=8, aiter_us=10))
    result = tune("export --to aiter --aiter", site)
    assert f"gemm.csv:2 (see {site}/aiter/configs/{model}:2)" in result.stdout
    shipped, new = read(f"export/{ROWWISE}")
    assert shipped == {name: str(value) for name, value in old(theirs(M=1, cu_num=80)).items()}
    assert (new["kernelId"], new["kernelName"], new["splitK"]) == ("78", SMALL, "2")
    assert contents(site) == before


def test_only_rows_that_beat_aiter_by_more_than_noise_are_exported(tune):
    site = release(
        "site", {ROWWISE: [old(theirs(M=M, kernelId=78, kernelName=SMALL)) for M in (16, 64)]}
    )
    times = {16: 12, 32: 10.2, 64: 9}
    found, _ = export(tune, site, *(ours(M=M, aiter_us=time_us) for M, time_us in times.items()))
    assert found == ["faster", *["it does not beat AITER by more than noise"] * 2]
    assert kernels() == {"16": WIDE, "64": SMALL}


def test_an_unraced_row_neither_replaces_nor_hides_a_shipped_one(tune):
    site = release("site", {ROWWISE: [old(theirs(M=64, kernelId=78, kernelName=SMALL))]})
    found, _ = export(tune, site, ours(M=48), ours(M=64), ours(M=128))
    assert found == [*["it was not raced against AITER, so the shipped row stays"] * 2, "unraced"]
    assert kernels() == {"64": SMALL, "128": WIDE}


def test_a_winner_may_not_catch_a_smaller_size_at_which_aiter_was_faster(tune):
    found, _ = export(tune, release("site"), ours(M=24, aiter_us=7), ours(M=32, aiter_us=20))
    assert found[1] == "it would also serve a shape at which AITER was faster"
    assert not Path("export").exists()


SHORT_SPLITS = {"K": 1536, "kernelName": UNLISTED, "split_k": 4, "aiter_us": 20}


@pytest.mark.parametrize(
    ("records", "exported", "clash"),
    [
        # Python gives M=1 the split of row 16, and C++ gives it the default kernel.
        ([ours(**SHORT_SPLITS)], [], "at M=1 "),
        ([ours(**SHORT_SPLITS), ours(M=1, **SHORT_SPLITS)], ["1", "16"], ""),
        ([ours(**SHORT_SPLITS | {"K": 2048})], ["16"], ""),
        # M=33 takes the split of row 48 and the kernel of row 64, whose steps of K are long.
        ([ours(M=48, **SHORT_SPLITS), ours(M=64, K=1536)], ["64"], "at M=33 "),
        ([ours(M=48, **SHORT_SPLITS), ours(M=64, K=1536, kernelName=UNLISTED)], ["48", "64"], ""),
    ],
)
def test_no_split_is_exported_that_aiter_would_give_to_a_kernel_which_refuses_it(
    tune, records, exported, clash
):
    found, _ = export(tune, release("site"), *records)
    assert sorted(kernels() if Path("export").exists() else []) == exported
    assert found[0].startswith(clash or "faster")


def test_no_kernel_is_exported_that_would_refuse_a_shipped_rows_split(tune):
    shipped = old(theirs(M=48, K=1536, kernelId=78, kernelName=SMALL, splitK=1))
    site = release("site", {ROWWISE: [shipped]})
    found, _ = export(tune, site, ours(M=64, K=1536, aiter_us=20))
    assert found[0].startswith("at M=33 AITER would pair")


def test_a_row_stays_when_a_later_race_meets_its_own_exported_kernel(tune):
    site = release("site")
    export(tune, site, ours(aiter_us=20))
    export(tune, site, ours(aiter_us=10.1))
    assert kernels() == {"16": WIDE}


def test_where_another_backend_won_the_best_ck_kernel_is_exported(tune):
    write(f"{RESULTS}/gemm.aiter.csv", ours(aiter_us=12))
    found, _ = export(tune, release("site"), ours(backend="vendor", kernelName="torch", us=8))
    assert (found, kernels()) == (["faster"], {"16": WIDE})


def test_predictions_go_only_on_request(tune):
    site, predicted = release("site"), {"name": "gemm.predicted.csv"}
    assert export(tune, site, ours(us=""), **predicted)[0] == []
    assert export(tune, site, ours(us=""), **predicted, flags="--predicted")[0] == ["unraced"]


@pytest.mark.parametrize(
    ("record", "why"),
    [
        (ours(split_k=3), "AITER cannot run its kernel"),
        (ours(split_k=2, bias=1), "AITER cannot run its kernel"),
        (ours(K=512), "its kernel is not valid"),
        (ours(M=65536, us=1), "its time cannot be believed"),
        (ours(error=0.5), "its error is over the limit"),
        (ours(gfx="sm90", cu_num=132), "AITER has no table"),
        (our_moe(tokens=4), "this AITER never asks for this token"),
        (our_moe(gfx="gfx950", cu_num=256), "this AITER names its gfx950 MoE kernels otherwise"),
    ],
)
def test_a_row_that_would_do_harm_or_nothing_is_held_back(tune, record, why):
    (found,), _ = export(tune, release("site"), record, name="table.csv")
    assert found.startswith(why)


@pytest.mark.parametrize("layout", [old, dict])
def test_int8_and_fp8_with_different_kernels_warn(tune, layout):
    site = release("site", {ROWWISE: [layout(theirs(M=1))]})
    _, report = export(tune, site, ours(), ours(dtype="fp8", kernelName=SMALL))
    assert "have different kernels and one key in AITER" in report["warnings"][0]
    assert len(read(f"export/{ROWWISE}")) == (2 if layout is old else 3)


def test_the_current_layout_has_gfx_its_own_fp8_and_no_empty_flag(tune):
    site = release(
        "site", {MOE: [their_moe(token=1)], f"model_configs/a_{MOE}": [old(their_moe(token=2))]}
    )
    export(tune, site, our_moe(aiter_us=60), name="moe.csv")
    rows = read(f"export/{MOE}")
    assert [(row["gfx"], row["token"], row["flat"]) for row in rows] == [
        ("gfx942", token, "0") for token in ("1", "2", "16")
    ]
    unmeasured = dict.fromkeys(("us1", "err1", "us2", "err2", "tflops", "bw"), "")
    assert rows[2] == {name: str(value) for name, value in (their_moe() | unmeasured).items()}


def test_an_imported_row_gets_the_id_that_its_name_has_in_this_aiter(tune):
    export(tune, release("site"), theirs(kernelId=3), name=ROWWISE)
    assert read(f"export/{ROWWISE}")[0]["kernelId"] == "34"


def test_nothing_is_written_into_aiter(tune):
    write(f"{RESULTS}/gemm.csv", ours())
    result = tune("export --to aiter -o site/aiter/configs --aiter", release("site"))
    assert (result.exit_code, "is inside AITER" in result.stderr) == (2, True)


def test_a_target_without_rows_names_the_devices_that_have_some(tune):
    write("results/gfx942_cu80/gemm.csv", ours(cu_num=80))
    result = tune("export --to aiter --target mi300x --aiter", release("site"))
    assert "no rows for gfx942:304, only for gfx942:80" in result.stderr


def test_the_steps_patch_the_list_and_remove_stale_modules_and_the_way_back_undoes_them(tune):
    site = release("site")
    before = contents(site)
    export(tune, site, ours(kernelName=UNLISTED))
    stale = write(site / "aiter/jit/module_gemm_a8w8.so", {})
    other = write(site / "aiter/jit/module_gemm_a8w8_blockscale.so", {})
    for _ in range(2):
        assert source("apply.sh") == {
            "AITER_CONFIG_GEMM_A8W8": str(Path(f"export/{ROWWISE}").resolve())
        }
    assert (stale.exists(), other.exists()) == (False, True)
    other.unlink()
    table = read(f"export/{ROWWISE}")
    export(tune, site, ours(kernelName=UNLISTED))
    assert (read(f"export/{ROWWISE}"), Path("export/kernels.patch").exists()) == (table, False)
    assert (source("undo.sh"), contents(site)) == ({}, before)


GEMMS = {
    formats.ROWWISE: {"dtype": "int8"},
    formats.PRESHUFFLE: {"dtype": "fp8", "preshuffle": True},
    formats.BLOCKSCALE: {"dtype": "fp8", "scale": "block"},
    formats.BLOCKSCALE_PRESHUFFLE: {"dtype": "fp8", "scale": "block", "preshuffle": True},
    formats.A4W4: {"dtype": "fp4", "preshuffle": True},
    formats.BATCHED: {"dtype": "int8", "B": 4},
    formats.BF16_BATCHED: {"dtype": "bf16", "B": 4},
}


@pytest.mark.parametrize("format", GEMMS, ids=lambda format: format.name)
def test_the_releases_generator_builds_its_lookup_with_our_new_kernels(tune, format):
    device = parse_target("mi355x" if format is formats.A4W4 else "mi300x")
    problem = Gemm(M=64, N=4096, K=4096, **GEMMS[format])
    families = registry.families_for(problem, device, ["ck"])
    rankings = (family.rank(problem, device, Space(exportable=True), 60) for family in families)
    names = list(dict.fromkeys(e.candidate.kernel for r in rankings for e in r.entries))[:8]
    shape = {"gfx": device.gfx, "cu_num": device.cu_num, **problem.cells(), "us": 100}
    site = release("site")
    rows = [ours(**shape | {"M": M}, kernelName=name) for M, name in enumerate(names, 1)]
    export(tune, site, *rows)
    assert Path("export/kernels.patch").exists()
    table = source("apply.sh")[format.variable]
    header = "".join(generate(site, format, "--tune_file", table).replace("\\", "").split())
    exported = read(table)
    assert len(exported) > len(rows) / 2
    for row in exported:
        key = ",".join(row[name] for name in "BMNK" if name in row)
        assert f"{{{{{key}}},{row['kernelName']}" in header


def test_the_releases_moe_generator_builds_a_new_stage_kernel(tune):
    first = STAGE_1.replace("256x32x64x128", "256x32x128x128")
    site = release("site")
    export(tune, site, our_moe(kernelName=f"{first}+{STAGE_2}"), name="moe.csv")
    assert Path("export/kernels.patch").read_text().count("kernelInstanceGEMM1(256, 32, 128,") == 1
    source("apply.sh")
    header = generate(site, formats.MOE, "-a", "f8", "-b", "f8", "-q", "per_token")
    (row,) = read(f"export/{MOE}")
    assert (row["kernelName1"], row["block_m"]) == (first, "32")
    assert f'"{first}"' in header and f'"{row["kernelName2"]}"' in header


def test_an_assembly_rows_id_just_past_the_list_does_not_break_the_generator(tune):
    site, format = release("site"), formats.A4W4
    count = len(read_lists(Install.at(site), format).names(format))
    assembly = {"gfx": "gfx950", "cu_num": 256, "kernelId": count, "kernelName": "_ZN5aiterE"}
    export(tune, site, theirs(**assembly), name=format.file_name)
    assert "7168" not in generate(site, format, "--tune_file", f"export/{format.file_name}")


@needs_shared
def test_import_then_export_gives_back_the_same_values(tune):
    Path("site/aiter/configs").mkdir(parents=True)
    tune("merge -o results", SHARED / "aiter-tables")
    report = json.loads(tune("export --to aiter --aiter site --json").stdout)
    held = [row["why"] for row in report["rows"] if row["outcome"] == "held"]
    assert set(held) == {"its error is over the limit"}
    missing, tables = 0, {path.name: read(path) for path in Path("export").glob("*.csv")}
    for path in (p for p in (SHARED / "aiter-tables").rglob("*.csv") if "untuned" not in p.name):
        if original := read(path):
            columns = list(original[0])
            exported = tables[formats.format_for(path).file_name]
            back = {tuple(row[name] for name in columns) for row in exported}
            missing += sum(tuple(t or "" for t in row.values()) not in back for row in original)
    assert missing == len(held)


def test_a_table_of_the_users_own_is_not_overwritten(tune):
    write(f"mine/{ROWWISE}", theirs(M=999))
    before = contents("mine")
    write(f"{RESULTS}/gemm.csv", ours())
    result = tune("export --to aiter -o mine --aiter", release("site"))
    assert (result.exit_code, "would be overwritten" in result.stderr) == (2, True)
    assert contents("mine") == before


def test_a_prebuilt_library_that_would_hide_the_rebuild_is_set_aside(tune):
    site = release("site")
    library = site / "aiter/jit/aiter_.so"
    library.write_text("stock")
    for _ in range(2):
        export(tune, site, ours())
        source("apply.sh")
        assert not library.exists()
    source("undo.sh")
    assert library.read_text() == "stock"


def test_rows_that_the_server_already_loads_by_variable_are_not_lost(tune, monkeypatch):
    site, mine = release("site"), write(f"mine/{ROWWISE}", old(theirs(N=1024)))
    monkeypatch.setenv("AITER_CONFIG_GEMM_A8W8", str(mine))
    write(f"{RESULTS}/gemm.csv", ours())
    assert f"{mine}:2, and the export has no row" in tune("export --to aiter --aiter", site).stderr
    tune("merge mine -o results")
    assert tune("export --to aiter --aiter", site).exit_code == 0
    assert {row["N"] for row in read(f"export/{ROWWISE}")} == {"512", "1024"}
