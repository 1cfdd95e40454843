import csv
import json

import pytest

from tests.tables.samples import SMALL, ours, theirs, write


def section(tune, flags=""):
    result = tune(f"diff old.csv new.csv --json {flags}")
    (found,) = json.loads(result.stdout)["sections"]
    return found, result.exit_code


@pytest.fixture
def nightly():
    write("old.csv", *(ours(M=M) for M in (1, 2, 4, 8)))
    write(
        "new.csv", ours(M=2, us=5), ours(M=4, us=12.5, kernelName=SMALL), ours(M=8, us=10.1), ours()
    )


def test_each_shape_gets_a_verdict_and_the_device_a_geomean(tune, nightly):
    found, exit_code = section(tune)
    assert [found[name] for name in ("added", "removed", "faster", "slower", "within_noise")] == [
        1
    ] * 5
    assert found["geomean_speedup"] == pytest.approx((2 * 0.8 / 1.01) ** (1 / 3))
    assert (found["rows"][0]["change"], found["rows"][0]["new_kernel"]) == (0.25, f"ck {SMALL}")
    assert exit_code == 0


@pytest.mark.parametrize(("limit", "exit_code"), [("3%", 1), ("24", 1), ("25%", 0), ("0.03", 2)])
def test_a_regression_over_the_limit_fails(tune, nightly, limit, exit_code):
    assert tune(f"diff old.csv new.csv --fail-on-regression {limit}").exit_code == exit_code


@pytest.mark.parametrize(
    ("new", "verdict", "exit_code"),
    [
        ({"us": 10.5, "noise": 0.08}, "within_noise", 0),
        ({"us": 10.5, "noise": 0.01}, "slower", 1),
        ({"us": "inf"}, "broken", 1),
        ({"us": 5, "errRatio": 0.5}, "broken", 1),
    ],
)
def test_noise_excuses_a_row_and_a_placeholder_does_not(tune, new, verdict, exit_code):
    write("old.csv", ours())
    write("new.csv", ours(**new))
    found, code = section(tune, "--fail-on-regression 3%")
    assert (found[verdict], code) == (1, exit_code)


@pytest.mark.parametrize("other", [{"cu_num": 80}, {"card": "MI325X"}])
def test_across_devices_nothing_is_a_regression(tune, other):
    write("old.csv", *(ours(M=M, card="MI300X") for M in (1, 2, 4)))
    write("new.csv", ours(M=1, us=40, kernelName=SMALL, **other), ours(M=2, us=40, **other))
    found, exit_code = section(tune, "--fail-on-regression 3%")
    assert [found[name] for name in ("shared", "only_old", "only_new", "same_tile")] == [2, 1, 0, 1]
    first = found["rows"][0]
    assert (first["old_tile"], first["new_tile"]) == ("16x64x512", "16x16x128")
    assert first["old_roofline_share"] == pytest.approx(513 * 7168 / 5300e3 / 10, abs=1e-4)
    assert (exit_code, "slower" in found) == (0, False)


def test_across_devices_the_cards_are_named_above_their_microseconds(tune):
    write("old.csv", ours(), ours(M=1))
    triton = {
        "backend": "triton",
        "kernelName": "triton_16x64x128_w4_s5",
        "card": "NVIDIA H100 PCIe",
    }
    write(
        "new.csv",
        ours(gfx="sm90", cu_num=132, us=8, **triton),
        ours(gfx="gfx950", cu_num=256, N=64),
    )
    markdown = tune("diff old.csv new.csv --format markdown").stdout
    assert "| MI300X us | H100 us | speedup |" in markdown
    assert "| 10.00 | 8.00 | 1.25x | 16x64x512 | 16x64x128 |" in markdown
    assert "| only MI300X |" in markdown
    assert "MI355X" not in markdown  # it shares no shape


def test_of_several_rows_for_a_shape_the_one_that_merge_keeps_counts(tune):
    write("old.csv", ours(us=30, kernelName=SMALL), ours(), ours(us="inf"))
    write("new.csv", ours(us=5))
    assert section(tune)[0]["geomean_speedup"] == pytest.approx(2)


def test_two_devices_of_one_folder_can_be_named(tune):
    write("r/t.csv", ours(), ours(cu_num=80))
    assert "1 shape on both" in tune("diff r r --target mi300x --against mi308x").stdout
    result = tune("diff r r --target mi355x")
    assert "no rows for gfx950:256; its devices are: gfx942:80, gfx942:304" in result.stderr


def test_aiters_table_compares_with_ours(tune):
    write("old.csv", theirs())
    write("new.csv", ours(us=8))
    assert section(tune)[0]["geomean_speedup"] == pytest.approx(1.25)


def test_markdown_and_csv_keep_a_name_as_text(tune):
    write("old.csv", ours())
    write("new.csv", ours(us=20, backend="=x", kernelName="a|<b>"))
    markdown = tune("diff old.csv new.csv --format markdown").stdout
    assert "| slower |" in markdown and r"a\|\<b\>" in markdown
    (record,) = csv.DictReader(tune("diff old.csv new.csv --format csv").stdout.splitlines())
    assert (record["change"], record["new_kernel"]) == ("1.0", "'=x a|<b>")


def test_against_needs_a_target(tune, nightly):
    result = tune("diff old.csv new.csv --against mi300x")
    assert (result.exit_code, "--target" in result.stderr) == (2, True)


def test_a_regression_in_any_consumers_table_fails(tune):
    for folder, aiter_us in (("old", 10), ("new", 19)):
        write(f"{folder}/gfx942_cu304/gemm.csv", ours())
        write(f"{folder}/gfx942_cu304/gemm.aiter.csv", ours(us=aiter_us))
    result = tune("diff old new --fail-on-regression 3%")
    assert result.exit_code == 1
    assert "aiter table: 1 slower" in result.stdout


def test_two_cards_of_one_folder_are_compared_with_themselves_or_with_each_other(tune):
    write("old/t.csv", ours(card="MI300X"), ours(card="MI325X", us=8))
    write("new/t.csv", ours(card="MI300X"), ours(card="MI325X", us=9))
    sections = json.loads(tune("diff old new --json").stdout)["sections"]
    assert [(s["title"], s["slower"]) for s in sections] == [
        ("gfx942:304 MI300X", 0),
        ("gfx942:304 MI325X", 1),
    ]
    across = tune("diff old old --target mi300x --against mi325x --json")
    (section,) = json.loads(across.stdout)["sections"]
    assert section["geomean_speedup"] == pytest.approx(1.25)


def test_a_kernel_of_aiters_is_compared_across_cards_where_aiter_is_not_installed(tune):
    row = ours(dtype="bf16", backend="aiter", kernelName="asm:_ZN5aiter_32x64E")
    write("r/gfx942_cu304/gemm.aiter.csv", row)
    write("r/gfx942_cu80/gemm.aiter.csv", row | {"cu_num": 80})
    assert "1 shape on both" in tune("diff r r --target mi300x --against mi308x").stdout


def test_a_gate_for_one_card_does_not_pass_on_its_siblings_rows(tune):
    old, new = write("old.csv", ours(card="MI325X")), write("new.csv", ours(card="MI300X"))
    done = tune("diff --target mi325x --fail-on-regression 3%", old, new)
    assert (done.exit_code, "no rows for MI325X" in done.stderr) == (2, True)
