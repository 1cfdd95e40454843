from pathlib import Path

import pytest

from tests.tables.access import read_table
from tests.tables.samples import (
    SHARED,
    WIDE,
    needs_shared,
    old,
    ours,
    read,
    their_moe,
    theirs,
    without,
    write,
)
from tuner.aiter.formats import other_table
from tuner.aiter.rows import record_of
from tuner.errors import TuneError
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.tabletools.sources import read_file, read_sources


def only_row(name, record):
    (row,) = read_file(write(name, record)).rows
    return row


def test_the_old_layout_gives_the_same_row_as_the_current_one():
    before = only_row("a/a8w8_tuned_gemm.csv", old(theirs(splitK=2)))
    now = only_row("b/a8w8_tuned_gemm.csv", theirs(splitK=2))
    assert before.record() == now.record()
    assert (now.gfx, now.problem.dtype, now.candidate) == ("gfx942", "int8", ("ck", WIDE, 4))


def test_an_old_bf16_table_with_cu_num_in_the_middle_loads():
    Path("bf16_tuned_gemm.csv").write_text(
        "M,N,K,bias,dtype,outdtype,scaleAB,cu_num,libtype,solidx,splitK,us,kernelName\n"
        "8,256,512,True,torch.bfloat16,torch.float32,False,80,asm,1,6,5.5,_ZN5aiterE\n"
    )
    (row,) = read_file(Path("bf16_tuned_gemm.csv")).rows
    assert (row.device_key, row.problem.bias, row.problem.out_dtype) == (
        ("gfx942", 80),
        True,
        "fp32",
    )
    assert row.candidate == ("asm", "_ZN5aiterE", 6)


@pytest.mark.parametrize(
    ("name", "backend", "number", "split_k"),
    [
        ("a8w8_bpreshuffle_tuned_gemm.csv", "ck", 3, 8),
        ("a8w8_bpreshuffle_tuned_gemm.csv", "asm", 3, 3),
        ("a8w8_bpreshuffle_tuned_gemm.csv", "asm", 1, 1),
        ("a4w4_blockscale_tuned_gemm.csv", "asm", 3, 8),
        ("a8w8_blockscale_bpreshuffle_tuned_gemm.csv", "ck", 3, 1),
    ],
)
def test_split_k_follows_the_family_and_is_written_back_as_it_was(name, backend, number, split_k):
    table = read_file(write(name, theirs(libtype=backend, splitK=number)))
    assert table.rows[0].candidate.split_k == split_k
    assert record_of(table.rows[0], table.format)["splitK"] == str(number)


def test_a_table_that_went_through_a_spreadsheet_gives_the_same_row():
    clean = only_row("a8w8_tuned_gemm.csv", theirs(us=1234.5))
    saved = theirs(us="1.234,5", kernelId="34,0", tflops="11,7", bw="380,1", errRatio="0,0")
    lines = ("Tuned on Friday", "", ";".join(saved).upper(), ";".join(map(str, saved.values())))
    Path("a8w8_tuned_gemm.csv").write_text("\r\n".join(lines))
    assert read_file(Path("a8w8_tuned_gemm.csv")).rows[0].record() == clean.record()


def test_a_renamed_table_is_told_by_its_kernels():
    assert only_row("friday.csv", theirs()).problem.scale == "rowwise"
    with pytest.raises(TuneError, match=r"friday.csv: cannot tell what its rows compute"):
        only_row("friday.csv", without(theirs(kernelName="_ZN5aiterE"), "q_dtype_w"))


def test_fewer_local_experts_than_topk_is_expert_parallelism():
    table = read_file(write("tuned_fmoe.csv", their_moe(expert=4, topk=8)))
    record = record_of(table.rows[0], table.format)
    assert (table.rows[0].problem.ep, record["expert"], record["topk"]) == (2, "4", "8")


def test_a_folder_gives_each_kind_and_names_what_it_passes_over():
    write("r/gfx942_cu304/gemm.csv", ours())
    write("r/gfx942_cu304/gemm.aiter.csv", ours())
    write("r/copy.csv", ours(us="", predicted_us=9))
    write("r/a8w8_untuned_gemm.csv", {"M": 1, "N": 2, "K": 3})
    write("r/costs.csv", {"item": "GPU"})
    found = read_sources([Path("r"), Path("r/copy.csv")])
    assert [len(found.rows(kind)) for kind in (DISPATCH, "aiter", PREDICTED)] == [1, 1, 1]
    assert {path.name for path in found.skipped} == {"a8w8_untuned_gemm.csv", "costs.csv"}


def test_a_damaged_table_of_ours_is_never_passed_over():
    write("r/gfx942_cu304/gemm.csv", {"gfx942": "gfx942", "304": 304})
    with pytest.raises(TuneError, match="found no header"):
        read_sources([Path("r")])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"M": "many"}, "M is 'many'"),
        ({"splitK": 99}, "splitK is '99'"),
        ({"gfx": "", "cu_num": 7}, "no known GPU has 7 CUs; add a gfx column"),
    ],
)
def test_a_bad_cell_is_named_with_its_line(change, message):
    table = read_file(write("a8w8_tuned_gemm.csv", theirs(), theirs(**change)))
    (fault,) = table.faults
    assert len(table.rows) == 1
    assert fault.place == "a8w8_tuned_gemm.csv:3"
    assert str(fault.reason).startswith(message)


@needs_shared
@pytest.mark.slow
def test_every_shipped_table_loads_and_each_row_is_written_back_with_its_values():
    found = read_sources([SHARED / "aiter-tables"])
    assert all("untuned" in path.name or other_table(path) for path in found.skipped)
    for table in found.tables:
        for row, original in zip(table.rows, read(table.path), strict=True):
            record = record_of(row, table.format)
            assert {n: record[n] for n in original} == {n: t or "" for n, t in original.items()}


def test_optional_columns_may_be_in_another_letter_case():
    path = write("r/gfx942_cu304/gemm.csv", ours(AITER_US=12, ERRRATIO=0.5, _TAG="spare"))
    for (row,) in (read_sources([path]).rows(), read_table(path, "gemm")):
        assert (row["aiter_us"], row["errRatio"], row["_tag"]) == ("12", "0.5", "spare")


def test_a_users_tag_column_does_not_make_spare_rows():
    (row,) = read_sources([write("a8w8_tuned_gemm.csv", theirs(tag="llama"))]).rows()
    assert (row["tag"], row["_tag"]) == ("llama", "")
