import json
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.tables.samples import (
    SHARED,
    SMALL,
    STAGE_1,
    needs_shared,
    old,
    our_moe,
    ours,
    their_moe,
    theirs,
    write,
)

ROWWISE, MOE, OURS = "a8w8_tuned_gemm.csv", "tuned_fmoe.csv", "gfx942_cu304/gemm.csv"
FP8 = "torch.float8_e4m3fnuz"
TOO_LARGE = "a8w8_rowwise_256x256x256x256_32x32_4x4_16x16x1_16x16x1_1x32x1x8_8x8x1_1x1_intrawave_v3"


def findings(tune, *arguments):
    result = tune("check --json", *arguments)
    found = json.loads(result.stdout)["findings"]
    return [(finding["line"], finding["fault"]) for finding in found], result.exit_code


def test_sound_tables_pass(tune):
    write(f"t/{ROWWISE}", theirs(), theirs(M=32, kernelId=78, kernelName=SMALL))
    write(f"t/{MOE}", their_moe(), their_moe(_tag="flydsl_fallback"))
    write("t/gfx942_cu304/gemm.predicted.csv", ours(M=64, us=""))
    write("t/gfx942_cu304/moe.csv", our_moe(tokens=32))
    assert findings(tune, "t", "--strict") == ([], 0)


@pytest.mark.parametrize(
    ("name", "second", "fault"),
    [
        (ROWWISE, theirs(us=9), "duplicate"),
        (ROWWISE, theirs(M="x"), "unreadable"),
        (ROWWISE, theirs(M=32, us=0), "bad time"),
        (ROWWISE, theirs(M=32, us="inf"), "bad time"),
        (ROWWISE, theirs(M=65536, us=1.0), "impossible time"),
        (ROWWISE, theirs(M=32, errRatio=0.18), "large error"),
        (ROWWISE, theirs(M=32, kernelName=SMALL), "wrong id"),
        (ROWWISE, theirs(K=512), "invalid kernel"),
        (ROWWISE, theirs(M=32, q_dtype_w="torch.float8_e4m3fn"), "unreachable"),
        (MOE, their_moe(token=32, err1="24.7%"), "large error"),
        (MOE, their_moe(token=96), "unreachable"),
        (MOE, their_moe(token=65536, us=9000), "unreachable"),
        (MOE, their_moe(act_type="ActivationType.Gelu"), "unreachable"),
        (MOE, their_moe(token=32, block_m=64), "invalid kernel"),
        (
            MOE,
            their_moe(token=32, kernelName1=STAGE_1.replace("MulABScale", "TypeCast")),
            "invalid kernel",
        ),
        (OURS, ours(M=32, kernelName=TOO_LARGE), "invalid kernel"),
        (OURS, ours(M=32, kernelName="typo"), "invalid kernel"),
        (OURS, ours(dtype="fp4"), "invalid kernel"),
        (OURS, ours(N=400_000, us=9000), "invalid kernel"),
        (OURS, ours(cu_num=80), "unreachable"),
    ],
)
def test_an_error_is_found_at_its_line(tune, name, second, fault):
    first = {ROWWISE: theirs(), MOE: their_moe(), OURS: ours()}[name]
    assert findings(tune, write(name, first, second)) == ([(3, fault)], 1)


@pytest.mark.parametrize(
    ("name", "records", "fault"),
    [
        (ROWWISE, [theirs(M=8, us=22.3), theirs(us=8.4)], "slower than a larger size"),
        (ROWWISE, [theirs(), theirs(q_dtype_w=FP8, kernelId=78, kernelName=SMALL)], "shared slot"),
        (ROWWISE, [theirs(M=400_000, us=9000)], "large tensor"),
        (ROWWISE, [theirs(q_dtype_w="torch.int8\t")], "untidy"),
        (MOE, [their_moe(err2="7%")], "doubtful error"),
        (
            "a8w8_tuned_batched_gemm.csv",
            [theirs(B=2, splitK=2, kernelName=SMALL.replace("a8w8", "a8w8_batched"))],
            "ignored split",
        ),
    ],
)
def test_a_warning_fails_only_when_strict(tune, name, records, fault):
    assert findings(tune, write(name, *records)) == ([(2, fault)], 0)
    assert tune("check --strict", name).exit_code == 1


def test_a_short_line_is_named_as_a_compiler_would(tune):
    Path(ROWWISE).write_text(write(ROWWISE, theirs()).read_text().replace(",380.1,0.0", ""))
    assert f"{ROWWISE}:2: warning: short line" in tune("check", ROWWISE).stdout


def test_a_key_in_two_files_is_a_duplicate(tune):
    files = [write(f"{model}_{ROWWISE}", theirs()) for model in "ab"]
    assert (
        f"b_{ROWWISE}:2: error: duplicate: it repeats a_{ROWWISE}:2" in tune("check", *files).stdout
    )


@pytest.mark.slow
def test_an_id_is_held_to_the_list_of_the_named_aiter(tune):
    write(ROWWISE, old(theirs()), old(theirs(M=32, kernelId=35)), old(theirs(M=64, kernelId=999)))
    assert findings(tune, ROWWISE, "--aiter", cpu_aiter.copy("site")) == (
        [(3, "wrong id"), (4, "wrong id")],
        1,
    )


@needs_shared
@pytest.mark.slow
def test_aiters_shipped_tables_show_their_known_anomalies(tune):
    counts = json.loads(tune("check --json", SHARED / "aiter-tables").stdout)["counts"]
    assert counts.keys() - {"runs in AITER only"} == {
        *("bad time", "impossible time", "large error", "doubtful error", "short line", "untidy"),
        *("slower than a larger size", "unreachable", "shared slot"),
        *("ignored split", "large tensor", "invalid kernel"),
    }
    assert [counts[n] for n in ("short line", "unreachable")] == [19, 457]


def test_aiter_cannot_load_a_table_that_was_saved_with_semicolons(tune):
    for name, record in ((f"theirs/{ROWWISE}", theirs()), (f"ours/{OURS}", ours())):
        write(name, record)
        Path(name).write_text(Path(name).read_text().replace(",", ";"))
    assert (findings(tune, "theirs"), findings(tune, "ours")) == (([(1, "unreadable")], 1), ([], 0))


def test_a_date_that_would_stop_a_merge_is_found(tune):
    write(f"t/{OURS}", ours(date="2026-08-22"), ours(M=32, date="8/2/2026"))
    assert findings(tune, "t") == ([(3, "unreadable")], 1)


def test_one_of_aiters_tables_without_its_header_is_not_passed_over(tune):
    path = write(f"t/{ROWWISE}", theirs())
    path.write_text(path.read_text().partition("\n")[2])
    result = tune("check t")
    assert (result.exit_code, f"{ROWWISE}: found no header" in result.stderr) == (2, True)
