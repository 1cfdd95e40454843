import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tables.access import put_rows, read_table
from tests.tables.samples import SMALL, our_moe, ours, read, their_moe, theirs, write
from tuner.tables.file import TableFile
from tuner.tables.layout import DISPATCH
from tuner.tabletools.merge import merge
from tuner.tabletools.sources import read_file

RESULTS, TABLE = Path("results"), Path("results/gfx942_cu304/gemm.csv")
WRITERS, ROWS_EACH = 8, 12
FORK = multiprocessing.get_context("fork")


def filled(row):
    return {name: text for name, text in row.cells.items() if text}


def row(record):
    return read_file(write(f"row{os.getpid()}.csv", record)).rows[0]


def test_tuning_one_shape_keeps_other_rows_and_unknown_columns():
    write(TABLE, ours(owner="ana"), ours(M=32, owner="bo", backend="asm", kernelName="_ZN"))
    put_rows(RESULTS, row(ours(kernelName=SMALL)))
    found = [(r["M"], r["kernelName"], r["owner"]) for r in read(TABLE)]
    assert found == [("16", SMALL, "ana"), ("32", "_ZN", "bo")]


def test_a_table_with_decimal_commas_gets_its_new_row_with_decimal_commas():
    write(TABLE, ours(us="12.5"))
    TABLE.write_text(TABLE.read_text().replace(",", ";").replace("12.5", "12,5"))
    put_rows(RESULTS, row(ours(M=32, us="10.012")))
    assert ";10,012" in TABLE.read_text()
    assert [each.time_us for each in read_file(TABLE).rows] == [12.5, 10.012]


def test_a_new_kernel_takes_nothing_over_from_the_imported_row_that_it_replaces():
    merge([write("a8w8_tuned_gemm.csv", theirs(errRatio=0.3))], RESULTS)
    put_rows(RESULTS, row(ours(kernelName=SMALL)))
    assert not {"kernelId", "errRatio"} & read(TABLE)[0].keys()


def test_an_imported_row_with_a_tag_stays_beside_a_new_one():
    merge([write("tuned_fmoe.csv", their_moe(), their_moe(_tag="flydsl_fallback"))], RESULTS)
    put_rows(RESULTS, row(our_moe(us=20)))
    found = [(r["us"], r["_tag"]) for r in read(TABLE.with_name("moe.csv"))]
    assert found == [("20", ""), ("30", "flydsl_fallback")]


def keep_writing(writer):
    for size in range(1, ROWS_EACH + 1):
        record = ours(M=size, N=512 * (writer + 1))
        if writer % 2:
            put_rows(RESULTS, row(record))
        else:
            merge([write(f"in{writer}.csv", record)], RESULTS)


@pytest.mark.slow
def test_eight_writers_lose_no_row_and_a_reader_always_sees_a_whole_table():
    writers = [FORK.Process(target=keep_writing, args=(n,)) for n in range(WRITERS)]
    for writer in writers:
        writer.start()
    seen = set()
    while any(writer.is_alive() for writer in writers):
        rows = read_table(TABLE, "gemm")
        assert all(found["us"] == "10" for found in rows)
        assert seen <= (seen := {found.identity for found in rows})
    assert [writer.exitcode for writer in writers] == [0] * WRITERS
    assert len(read_table(TABLE, "gemm")) == WRITERS * ROWS_EACH


def die_before_the_rename():
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    merge([Path("new.csv")], RESULTS)


def test_a_kill_in_mid_write_loses_no_row_and_leaves_no_lock():
    merge([write("first.csv", ours())], RESULTS)
    before = TABLE.read_bytes()
    write("new.csv", ours(M=32))
    victim = FORK.Process(target=die_before_the_rename)
    victim.start()
    victim.join()
    assert (victim.exitcode, TABLE.read_bytes()) == (-signal.SIGKILL, before)
    merge([Path("new.csv"), RESULTS], RESULTS)
    assert [found["M"] for found in read(TABLE)] == ["16", "32"]


CELLS = st.sampled_from(["", "a", "b,c", 'say "hi"', "two\nlines", "#7", "=1"])
RECORDS = st.builds(
    ours,
    M=st.integers(1, 4),
    N=st.sampled_from([512, "1,024", "1024.0"]),
    note=CELLS,
    vendor_us=st.sampled_from(["", 9]),
    spills=st.sampled_from(["", 3]),
)


@given(st.lists(st.lists(RECORDS, min_size=1, max_size=4), min_size=1, max_size=4), st.booleans())
def test_edits_of_single_lines_leave_a_sorted_table_of_the_last_rows(batches, starts_by_hand):
    shutil.rmtree(RESULTS, ignore_errors=True)
    expected = {}
    if starts_by_hand:
        first = ours(M=2, N=512, ticket="#1", spills=1)
        write(TABLE, dict(reversed(first.items())))
        expected[512, 2] = filled(row(first))
    for batch in batches:
        rows = list({each.identity: each for each in map(row, batch)}.values())
        put_rows(RESULTS, *rows)
        for new in rows:
            held = expected.get((new.problem.N, new.problem.M), {})
            notes = {*held.get("note", "").split(" | "), new["note"]} - {""}
            kept = {"note": " | ".join(sorted(notes)), "ticket": held.get("ticket")}
            expected[new.problem.N, new.problem.M] = filled(new.with_cells(kept))
    table = TableFile(TABLE, "gemm", DISPATCH, print)
    found = [((r.problem.N, r.problem.M), filled(r)) for r in table.rows()]
    assert found == sorted(expected.items())
    assert all(table.shape(r.device_key, r.problem) == [r] for r in table.rows())
