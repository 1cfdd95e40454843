import csv
import json

import pandas as pd
import pytest

import tuner
from tests.backends.ck import test_moe as moe
from tests.tables.access import put_rows
from tests.tables.samples import ours, write
from tuner.devices import DEFAULT_TARGET
from tuner.tables.layout import PREDICTED
from tuner.tables.row import Row

TILE = ["MPerBlock", "NPerBlock", "KPerBlock", "MXdlPerWave", "NXdlPerWave"]
WIDE = "a8w8_rowwise_256x224x256x128_16x16_7x8_8x32x1_8x32x1_1x32x1x8_8x8x1_1x2_intrawave_v3"


def test_a_folder_is_one_typed_frame_with_cks_own_names(tmp_path):
    write(
        "results/gfx942_cu304/gemm.csv",
        ours(kernelName=WIDE, split_k=2, us="12.5", ticket="007"),
        ours(M=4096, backend="vendor", kernelName="torch", ticket=""),
    )
    layer = moe.layer("bf16", tokens=32)
    put_rows(
        tmp_path / "results", Row.of(DEFAULT_TARGET, layer, moe.smallest(layer)), name=PREDICTED
    )
    frame = tuner.read_results("results")
    ck, vendor, predicted = (row for _, row in frame.iterrows())
    assert list(ck[[*TILE, "split_k", "us", "ticket"]]) == [224, 256, 128, 7, 8, 2, 12.5, "007"]
    assert vendor[TILE].isna().all() and pd.isna(predicted["us"])
    assert list(predicted[["op", "table", "MPerBlock1", "NXdlPerWave2"]]) == [
        "moe",
        "predicted",
        16,
        2,
    ]
    assert {str(frame[name].dtype) for name in ("M", "tokens", "split_k", *TILE)} == {"Int64"}


def test_an_empty_folder_has_no_rows_and_a_missing_one_is_an_error():
    assert tuner.read_results(".").query("op == 'gemm'").empty
    with pytest.raises(tuner.TuneError, match="'results' is not a folder"):
        tuner.read_results()


@pytest.mark.parametrize("flags", ["", "--preshuffle", "--grouped --batch 2", "--scale block"])
def test_list_spells_out_the_tile_that_the_name_holds(tune, flags):
    command = f"gemm --M 64 --N 512 --K 2048 --dtype fp8 --target mi300x --list 6 {flags}"
    rows = list(csv.DictReader(tune(command).stdout.splitlines()))
    assert rows == json.loads(tune(f"{command} --json").stdout) and len(rows) >= 6
    for row in rows:
        assert "{MPerBlock}x{NPerBlock}x{KPerBlock}_".format_map(row) in row["kernelName"]
        assert int(row["MPerBlock"]) % (16 * int(row["MXdlPerWave"])) == 0
