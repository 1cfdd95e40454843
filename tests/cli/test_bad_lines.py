"""A bad line or a stray file among the tables costs only itself, in every command."""

import json
from pathlib import Path

import pytest

from tests.stand_in import Script, in_threads, installed
from tests.tables.samples import ours, read, theirs, write

TABLE = Path("results/gfx942_cu304/gemm.csv")
SHAPE = "--N 512 --K 7168 --dtype int8"

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.mark.parametrize("line", ["gfx942,304,32", "gfx942,304,3x2,512,7168", 'gfx942,"304,32'])
@pytest.mark.parametrize(
    "command",
    [
        f"gemm --M 8 {SHAPE} --backend vendor",
        f"lookup gemm --M 16 {SHAPE}",
        "coverage list.csv",
        "estimate list.csv",
        "report",
        "diff results results",
        "export --to cpp",
        "nightly nightly.toml",
    ],
)
def test_a_bad_line_is_named_and_stays_and_the_command_goes_on(tune, command, line):
    write(TABLE, ours(card="MI300X"))
    TABLE.write_text(f"{TABLE.read_text()}{line}\n")
    write("list.csv", {"M": 16, "N": 512, "K": 7168, "dtype": "int8"})
    Path("nightly.toml").write_text('backends = ["vendor"]\n[[shapes]]\nfile = "list.csv"')
    with installed(in_threads(Script(times_us={ours()["kernelName"]: 10}))):
        done = tune(command)
    assert done.exit_code == 0, done.output
    assert f"skipped {TABLE}:3: " in done.stderr
    assert "give it with" not in done.stderr
    assert line in TABLE.read_text()


def test_a_copy_beside_a_table_is_neither_exported_nor_merged(tune):
    write(TABLE, ours())
    write(TABLE.with_name("gemm - Copy.csv"), ours(), ours(M=32))
    rows = json.loads(tune("export --to cpp --json").stdout)["rows"]
    assert list(rows.values()) == [[f"{TABLE}:2"]]
    assert "gemm - Copy.csv" in tune("merge results -o merged").stdout
    assert len(read("merged/gfx942_cu304/gemm.csv")) == 1


def test_a_backup_in_the_results_folder_is_merged_only_when_it_is_named(tune):
    write(TABLE, ours())
    write("results/backup/gemm.csv", ours(M=32))
    for source, sizes in (("results", ["16"]), ("results/backup", ["16", "32"])):
        tune(f"merge {source} -o merged")
        assert [row["M"] for row in read("merged/gfx942_cu304/gemm.csv")] == sizes


def test_a_line_that_is_cut_inside_its_time_is_no_row_even_after_a_save(tune):
    write(TABLE, ours(us="10.012", card="MI300X"))
    TABLE.write_text(TABLE.read_text().partition("0.012")[0] + "\n")
    write("new.csv", ours(M=32, owner="ana"))
    for _ in range(2):
        done = tune("merge new.csv -o results")
        assert (done.exit_code, "the line ends before" in done.output) == (1, True)


def test_an_empty_table_of_a_newer_aiter_stops_neither_merge_nor_check(tune):
    write("configs/a8w8_tuned_gemm.csv", theirs())
    Path("configs/batched_gemm_new_tuned.csv").write_text("gfx,B,M,N,K,libtype,kernelId,us\n")
    for command in ("merge configs -o merged", "check configs"):
        done = tune(command)
        assert done.exit_code == 0
        assert "batched_gemm_new_tuned.csv" in done.stdout


def test_an_export_takes_the_card_at_hand_and_asks_where_neither_is(tune):
    write(TABLE, ours(card="MI300X"), ours(card="MI325X"))
    with installed(in_threads(Script(cards=("mi325x",)))):
        rows = json.loads(tune("export --to cpp --json").stdout)["rows"]
    assert next(iter(rows.values()))[0] == f"{TABLE}:3"
    with installed(in_threads(Script(cards=("h100",)))):
        assert "--target mi300x" in tune("export --to cpp").stderr
