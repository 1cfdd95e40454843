"""`tune export --to aiter --patch`, judged by git and by AITER's own loaders and generators."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.aiter.support import MOE, RESULTS, ROWWISE, served, shell, shipped, solution
from tests.tables.samples import SMALL, STAGE_1, STAGE_2, UNLISTED, WIDE, our_moe, ours, read, write
from tuner.aiter import formats
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow  # needs the release's sources
MODEL_TABLE = f"model_configs/llama_{ROWWISE}"
PATCHED_FOLDERS = ("ck_gemm_a8w8", "ck_gemm_moe_2stages_codegen")


def winner(**changes):
    return ours(baseline="aiter public_op", baseline_us=20) | changes


def patch(tune, site, *gemms, layers=(), flags=""):
    """Exports these rows as a patch, and returns the command's result."""
    for name, rows in (("gemm.aiter.csv", gemms), ("moe.aiter.csv", layers)):
        if rows:
            write(f"{RESULTS}/{name}", *rows)
    return tune(f"export --to aiter --patch {flags} --aiter", site)


def apply(site):
    command = ["git", "apply", "--whitespace=nowarn", Path("export/aiter.patch").resolve()]
    subprocess.run(["git", "init", "--quiet"], cwd=site, check=True)
    done = subprocess.run(command, cwd=site, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def rows_of(site, name=ROWWISE):
    rows = read(site / "aiter/configs" / name)
    return [(int(row["N"]), int(row["M"]), row["kernelName"]) for row in rows]


def test_rows_replace_those_that_they_beat_and_new_ones_go_in_aiters_order(tune):
    site = cpu_aiter.copy(
        "site",
        {
            ROWWISE: [shipped(N=256, M=512), shipped(N=1024)],
            MODEL_TABLE: [shipped(M=16), shipped(M=128)],
        },
    )
    rows = [winner(kernelName=SMALL, M=M) for M in (16, 64, 32)] + [winner(kernelName=SMALL, N=768)]
    assert patch(tune, site, *rows).exit_code == 0
    apply(site)
    assert rows_of(site) == [(256, 512, WIDE), (768, 16, SMALL), (1024, 16, WIDE)]
    assert rows_of(site, MODEL_TABLE) == [
        *((512, M, SMALL) for M in (16, 32, 64)),
        (512, 128, WIDE),
    ]


@pytest.mark.parametrize(("ending", "last"), [("\n", ""), ("\r\n", "\r\n"), ("\r\n", "")])
def test_the_other_lines_of_a_table_stay_as_they_were_saved(tune, ending, last):
    site = cpu_aiter.copy("site", {ROWWISE: [shipped(M=16), shipped(M=32)]})
    table = site / "aiter/configs" / ROWWISE
    before = (ending.join(table.read_text().splitlines()) + last).encode()
    table.write_bytes(before)
    patch(tune, site, winner(M=64))
    apply(site)
    assert table.read_bytes().startswith(before)
    assert table.read_bytes().count(ending.encode()) == 4
    assert [M for _, M, _ in rows_of(site)] == [16, 32, 64]


def test_the_summary_gives_the_times_before_and_after(tune):
    site = cpu_aiter.copy("site", {ROWWISE: [shipped(M=16)]})
    card = "MI300X | [a](b)"
    faster = winner(kernelName=SMALL, card=card, us=10, baseline_us=40)
    patch(tune, site, faster, winner(M=32, card=card, us=10, baseline_us=22.5))
    summary = Path("export/summary.md").read_text()
    assert "adds 1 row and replaces 1 row" in summary
    assert "3.00x in the geometric mean, from 2.25x to 4.00x" in summary
    assert f"| 40.00 | 10.00 | 4.00x | `{SMALL}` | `{WIDE}` |" in summary
    table = [line for line in summary.splitlines() if line.startswith("|")]
    assert len({line.count("|") for line in table}) == 1
    assert "](" not in summary


def test_a_hipblaslt_solution_is_left_out_and_an_earlier_patch_goes(tune):
    site = cpu_aiter.copy("site")
    patch(tune, site, winner())
    result = patch(tune, site, solution(7))
    assert result.exit_code == 1
    assert "hipBLASLt" in result.output
    assert list(Path("export").iterdir()) == []


def test_a_summary_of_the_users_own_is_not_overwritten(tune):
    Path("export").mkdir()
    Path("export/summary.md").write_text("My notes")
    result = patch(tune, cpu_aiter.copy("site"), winner())
    assert result.exit_code == 2
    assert Path("export/summary.md").read_text() == "My notes"
    assert not Path("export/aiter.patch").exists()


def test_rows_that_beat_only_the_users_own_table_make_no_patch(tune, monkeypatch):
    mine = write(f"mine/{ROWWISE}", cpu_aiter.as_shipped(shipped(M=64)))
    monkeypatch.setenv(formats.ROWWISE.variable, str(mine.resolve()))
    result = patch(tune, cpu_aiter.copy("site"), winner())
    assert result.exit_code == 2
    assert "names your own table" in result.stderr


def test_aiter_runs_every_patched_row_beside_all_that_it_ships(tune):
    real = cpu_aiter.install()
    cpu_aiter.needs((real.root / "csrc").is_dir(), "layout of a checkout")
    site = cpu_aiter.copy("site")
    shutil.copytree(real.package / "configs", site / "aiter/configs", dirs_exist_ok=True)
    # Git patches no link, and a linked generator would import the list beside the real one.
    (site / "csrc").unlink()
    (site / "csrc").mkdir()
    for path in real.csrc.iterdir():
        if path.name in PATCHED_FOLDERS:
            shutil.copytree(path, site / "csrc" / path.name)
        else:
            (site / "csrc" / path.name).symlink_to(path)

    beaten, kept = (
        next(row for row in real.shipped_rows(formats.BLOCKSCALE) if is_wanted(row, M))
        for M in (16, 64)
    )
    other_kernel = next(
        row["kernelName"]
        for row in real.shipped_rows(formats.BLOCKSCALE)
        if row["kernelName"].endswith("_v1") and row["kernelName"] != beaten["kernelName"]
    )
    unlisted_stage = STAGE_1.replace("256x32x64x128", "256x32x128x256")
    whole_layer = "_ZN5aiter60fmoe_bf16_a16_blockscaleFp8_g1u1_vs_silu_1tg_16x128_flat_pf3E"
    result = patch(
        tune,
        real.root,
        winner(kernelName=UNLISTED),
        winner(**beaten.problem.cells(), kernelName=other_kernel),
        layers=[
            our_moe(
                kernelName=f"{unlisted_stage}+{STAGE_2}", baseline="aiter public_op", baseline_us=60
            ),
            our_moe(scale="block", backend="aiter", kernelName=f"m1,xbf16,flat1:{whole_layer}")
            | {"baseline": "aiter public_op", "baseline_us": 60},
        ],
        flags="--one-activation",
    )
    assert "held back" not in result.output
    apply(site)

    layer = Moe(tokens=16, model_dim=1024, inter_dim=256, experts=8, topk=2, dtype="fp8")
    block_layer = Moe(**layer.fields() | {"scale": "block"})
    expected = {
        Gemm(M=16, N=512, K=7168, dtype="int8"): UNLISTED,
        beaten.problem: other_kernel,
        kept.problem: kept["kernelName"],
        layer: f"{unlisted_stage}+{STAGE_2}",
        block_layer: whole_layer,
    }
    assert served(shell(site), *expected) == list(expected.values())
    with cpu_aiter.server(shell(site)) as call:
        assert unlisted_stage in call("generated", layer)
    # AITER's main MoE table has no `flat` column, so that row needs a file of its own.
    (whole,) = read(site / "aiter/configs/model_configs" / MOE.replace(".csv", "_gfx942.csv"))
    assert (whole["xbf16"], whole["flat"]) == ("1", "1")


def is_wanted(row, M):
    return row.device_key == ("gfx942", 304) and row["backend"] == "ck" and row.problem.M == M
