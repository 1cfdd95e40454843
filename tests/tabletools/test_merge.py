import json
from pathlib import Path

import pytest

from tests.tables.samples import (
    SHARED,
    SMALL,
    WIDE,
    contents,
    needs_shared,
    ours,
    read,
    their_moe,
    theirs,
    without,
    write,
)
from tuner.aiter.formats import other_table
from tuner.tabletools.sources import read_sources

TABLE = "out/gfx942_cu304/gemm.csv"
MONDAY, TUESDAY = "2026-08-24T02:00:00Z", "2026-08-25T02:00:00Z"


def winner(tune, *records, flags=""):
    files = [write(f"in/{place}.csv", record) for place, record in enumerate(records)]
    assert tune(f"merge -o out {flags}", *files).exit_code == 0
    (row,) = read(TABLE)
    return row


def test_overlapping_tables_give_one_row_a_report_and_the_same_bytes_again(tune):
    for name, time_us in (("a", 9), ("b", 8)):
        write(f"in/{name}_a8w8_tuned_gemm.csv", theirs(gfx="gfx950", cu_num=256, us=time_us)).chmod(
            0o444
        )
    inputs = contents("in")
    result = tune("merge in -o out")
    assert "b_a8w8_tuned_gemm.csv:2 over in/a_a8w8_tuned_gemm.csv:2: faster" in result.stdout
    assert [row["us"] for row in read("out/gfx950_cu256/gemm.csv")] == ["8"]
    first = contents("out")
    assert "unchanged" in tune("merge in -o out").stdout
    assert (contents("in"), contents("out")) == (inputs, first)


def test_each_device_keeps_its_own_row(tune):
    devices = [("gfx950", 128), ("gfx950", 256), ("gfx1250", 256)]
    write("a8w8_tuned_gemm.csv", *(theirs(gfx=gfx, cu_num=cu_num) for gfx, cu_num in devices))
    tune("merge a8w8_tuned_gemm.csv -o out")
    for gfx, cu_num in devices:
        (row,) = read(f"out/{gfx}_cu{cu_num}/gemm.csv")
        assert (row["gfx"], row["cu_num"]) == (gfx, str(cu_num))


def test_types_and_bias_are_part_of_the_key(tune):
    tune("merge -o out", write("t.csv", ours(), ours(dtype="fp8"), ours(bias=1)))
    assert len(read(TABLE)) == 3


@pytest.mark.parametrize(
    "fault",
    [
        *({"us": time_us} for time_us in (0, -1, "inf", "nan", "")),
        {"us": 1.0},
        {"us": 900, "errRatio": 0.18},
        {"us": 900, "error": "nan"},
        {"us": 900, "err2": "24.7%"},
    ],
)
def test_a_row_that_cannot_be_believed_never_wins_even_when_newer(tune, fault):
    large = {"M": 8192, "N": 8192}
    good, bad = ours(**large, us=1000, date=MONDAY), ours(**large, date=TUESDAY) | fault
    assert winner(tune, bad, good)["us"] == "1000"


def test_the_newest_measurement_wins_though_it_is_slower(tune):
    newest = ours(us=12, date=TUESDAY, card="AMD Instinct MI300X")
    older = ours(us=9, date=MONDAY, card="MI300X"), ours(us=8, card="MI300X")
    assert winner(tune, *older, newest)["us"] == "12"


def test_a_date_that_could_be_two_days_is_named_and_left_out(tune):
    result = tune("merge -o out", write("t.csv", ours(date="1/2/2027"), ours(date=MONDAY)))
    assert (result.exit_code, "t.csv:2: date is '1/2/2027'" in result.stderr) == (1, True)
    assert [row["date"] for row in read(TABLE)] == [MONDAY]


def test_a_measurement_takes_a_prediction_out_whichever_came_first(tune):
    write("gemm.predicted.csv", ours(us=""), ours(M=32, us=""))
    write("timed.csv", ours())
    for folder, order in (
        ("a", "gemm.predicted.csv timed.csv"),
        ("b", "timed.csv gemm.predicted.csv"),
    ):
        for name in order.split():
            tune(f"merge {name} -o {folder}")
    assert contents("a") == contents("b")
    assert [row["M"] for row in read("a/gfx942_cu304/gemm.predicted.csv")] == ["32"]


TWO_CARDS = (ours(us=9, card="MI325X", date=MONDAY), ours(us=10, card="MI300X", date=TUESDAY))


def test_two_cards_keep_their_own_rows(tune):
    assert tune("merge -o out", write("t.csv", *TWO_CARDS)).exit_code == 0
    assert [(row["card"], row["us"]) for row in read(TABLE)] == [("MI300X", "10"), ("MI325X", "9")]


def test_two_cards_stop_the_merge_before_anything_is_written_if_that_is_asked_for(tune):
    result = tune("merge -o out --on-conflict stop", write("t.csv", ours(cu_num=80), *TWO_CARDS))
    assert result.exit_code == 1
    assert "MI300X 10 us at t.csv:4, MI325X 9 us at t.csv:3" in result.stdout
    assert not contents("out")


@pytest.mark.parametrize(
    ("policy", "card"), [("newest", "MI300X"), ("fastest", "MI325X"), ("mi325x", "MI325X")]
)
def test_a_policy_settles_two_cards(tune, policy, card):
    assert winner(tune, *TWO_CARDS, flags=f"--on-conflict {policy}")["card"] == card


def test_a_card_that_a_policy_dropped_does_not_return_with_its_runner_up(tune):
    runner_up = TWO_CARDS[1] | {"kernelName": SMALL, "us": 77}
    tune("merge -o out --on-conflict mi300x", write("t.csv", *TWO_CARDS, runner_up))
    tune("merge -o out", write("more.csv", ours(M=1)))
    assert "MI325X" not in [row["card"] for row in read(TABLE)]


@pytest.mark.parametrize("date", [MONDAY, "1/4/2027 19:53"])
def test_a_row_returns_when_the_kernel_that_replaced_it_is_refuted_elsewhere(tune, date):
    old, new = ours(card="MI300X", date=MONDAY), ours(card="MI300X", kernelName=SMALL, us=9)
    write("a/gfx942_cu304/gemm.csv", new | {"date": TUESDAY})
    write("a/gfx942_cu304/history/gemm.csv", old | {"date": TUESDAY, "status": "replaced"})
    write("b/gfx942_cu304/gemm.csv", old)
    write("b/gfx942_cu304/history/gemm.csv", new | {"date": date, "status": "wrong"})
    assert tune("merge a b -o out").exit_code == 0
    lookup = tune("lookup gemm --M 16 --N 512 --K 7168 --dtype int8 --results out").stdout
    assert ("tier: exact" in lookup, old["kernelName"] in lookup) == (True, True)


def test_a_status_that_is_cut_short_in_the_history_is_named(tune):
    write("a/gfx942_cu304/history/gemm.csv", ours(status="wr"))
    assert "status is 'wr'" in tune("merge a -o out").output


def test_a_mistyped_policy_is_refused(tune):
    result = tune("merge -o out --on-conflict newst", write("t.csv", ours()))
    assert (result.exit_code, "'newst'" in result.stderr) == (2, True)


def test_rows_in_the_output_foreign_kernels_and_notes_stay(tune):
    write(TABLE, ours(owner="ana", vendor_us=11), ours(M=1, backend="asm", kernelName="_ZN5aiterE"))
    tune("merge -o out", write("t.csv", ours(kernelName=SMALL, us=9)))
    found = [(row["kernelName"], row["owner"], row.get("vendor_us")) for row in read(TABLE)]
    assert found == [("_ZN5aiterE", "", None), (SMALL, "ana", None)]


@needs_shared
@pytest.mark.slow
def test_merging_aiters_tables_accounts_for_every_row(tune):
    tuned = [p for p in (SHARED / "aiter-tables").rglob("*.csv") if "untuned" not in p.name]
    count = sum(len(read(path)) for path in tuned if not other_table(path))
    report = json.loads(tune("merge -o out --json", SHARED / "aiter-tables").stdout)
    assert report["rows_read"] == report["added"] == count
    assert len(read_sources([Path("out")]).rows()) == count


@pytest.mark.parametrize(
    ("newer", "kernel"),
    [
        ({"scope": "ck vendor"}, WIDE),
        ({"scope": "vendor", "driver": "newer"}, WIDE),
        ({"scope": "ck vendor", "driver": "newer", "cut_short": "a worker was killed"}, WIDE),
        ({"scope": "ck vendor", "driver": "newer"}, "torch"),
    ],
    ids=["same driver", "narrower", "cut short", "whole search under a new driver"],
)
def test_a_slower_row_wins_only_after_as_wide_a_search_under_another_driver(tune, newer, kernel):
    slower = ours(backend="vendor", kernelName="torch", us=77, date=TUESDAY) | newer
    assert winner(tune, ours(date=MONDAY, scope="ck vendor"), slower)["kernelName"] == kernel


@pytest.mark.parametrize("order", [1, -1])
def test_an_imported_row_that_dispatch_cannot_run_stays_beside_ours(tune, order):
    files = (
        write("a8w8_tuned_gemm.csv", theirs(kernelName="_ZN5aiterE")),
        write("t.csv", ours(us=9, card="MI300X")),
    )
    for file in files[::order] * 2:
        tune("merge -o out", file)
    found = [(row["kernelName"], row["card"], row["_origin"]) for row in read(TABLE)]
    assert found == [("_ZN5aiterE", "", "aiter"), (WIDE, "MI300X", "")]


@pytest.mark.parametrize("column", ["prod_us", "owner"])
def test_a_users_time_goes_with_its_kernel_and_a_note_stays_with_its_shape(tune, column):
    assert winner(tune, ours(**{column: 11}), ours(date=MONDAY))[column] == "11"
    replaced = winner(tune, ours(kernelName=SMALL, us=8, date=TUESDAY))
    assert replaced.get(column, "") == ("11" if column == "owner" else "")


@pytest.mark.parametrize(
    "date", ["02.01.2026 12:35", "2026/1/2 12:35", "1/2/2026 12:35 PM", "2026-01-02T13:35+01:00"]
)
def test_a_date_as_a_spreadsheet_writes_it_is_read_and_merges_again(tune, date):
    around = ours(us=9, date="2026-01-02T12:34Z"), ours(us=11, date="2026-01-02T12:36Z")
    assert winner(tune, ours(date=date), around[0])["us"] == "10"
    assert winner(tune, around[1])["us"] == "11"


def test_odd_lines_are_named_and_the_others_are_merged(tune):
    file = write("t.csv", ours(), ours(M="many"), ours(M=32))
    file.write_text(file.read_text() + "gfx942,304,64" + ",1" * 9 + "\n")
    result = tune("merge t.csv -o out")
    assert (result.exit_code, [row["M"] for row in read(TABLE)]) == (1, ["16", "32"])
    assert "left out t.csv:3: M is 'many'" in result.stderr
    assert "left out t.csv:5: it has 12 cells" in result.stderr


def test_a_split_of_minus_one_is_no_split(tune):
    assert tune("merge -o out", write("tuned_fmoe.csv", their_moe(ksplit=-1))).exit_code == 0
    assert read("out/gfx942_cu304/moe.csv")[0]["split_k"] == "1"


@pytest.mark.parametrize(
    ("absent", "cu_num", "message"),
    [(["gfx"], 64, "--target gfx942:64"), (["gfx", "cu_num"], 304, "cu_num is missing")],
)
def test_a_flag_names_the_device_of_rows_that_do_not(tune, absent, cu_num, message):
    file = write("a8w8_tuned_gemm.csv", without(theirs(cu_num=cu_num), *absent))
    assert message in tune("merge -o out", file).stderr
    assert tune(f"merge -o out --target gfx942:{cu_num}", file).exit_code == 0
    assert len(read(f"out/gfx942_cu{cu_num}/gemm.csv")) == 1


def test_gits_conflict_markers_are_named(tune):
    header, row = write("t.csv", ours()).read_text().splitlines()
    Path("t.csv").write_text("\n".join([header, "<<<<<<< HEAD", row, "=======", ">>>>>>> main"]))
    assert "t.csv:2 is a conflict marker" in tune("merge t.csv -o out").stderr


def test_a_time_under_expert_parallelism_is_believed_of_an_imported_row(tune):
    large = their_moe(token=16384, model_dim=6144, inter_dim=2048, expert=16, topk=8, us=750)
    assert tune("check", write("tuned_fmoe.csv", large)).exit_code == 0
    assert "impossible time" in tune("check", write("tuned_fmoe.csv", large | {"us": 1})).stdout
