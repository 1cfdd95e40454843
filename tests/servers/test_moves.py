"""One rowwise fp8 row moves a whole layer of vLLM from torch to AITER."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests import cpu_aiter
from tests.aiter.support import RESULTS, exported
from tests.servers.walk import LIBRARIES, SLOW_BASELINES, scripted_gpu
from tests.tables.samples import ours, read, write
from tuner.aiter import formats
from tuner.aiter.backend.base import RIVAL
from tuner.aiter.install import Install
from tuner.devices import DEFAULT_TARGET
from tuner.measure.runoff import REPLACEMENT_GAIN
from tuner.ops.gemm import Gemm
from tuner.servers.moves import TORCH
from tuner.servers.sizes import served_sizes

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")

KERNEL = "a8w8_bpreshuffle_256x64x128x128_16x16_16x16_8x32x1_8x32x1_1x32x1x8_8x8x1_2x1_intrawave_v3"
TABLE = formats.PRESHUFFLE.file_name
LAYER = {"N": 1280, "K": 2048, "dtype": "fp8"}
POWERS = [2**power for power in range(15)]
TORCH_US = 1000


@pytest.fixture
def site():
    """An AITER that ships no rows."""
    return cpu_aiter.copy("site")


def against_torch(M, us):
    baseline = {"baseline": str(TORCH), "baseline_version": TORCH.kernel, "baseline_us": TORCH_US}
    return ours(**LAYER, M=M, preshuffle=1, kernelName=KERNEL, us=us, scope="ck", **baseline)


def against_aiter(site, M, **changes):
    row = ours(**LAYER, M=M, preshuffle=1, kernelName=KERNEL, us=500) | changes
    problem = Gemm.from_cells({name: str(value) for name, value in row.items()}, "")
    version = Install.at(site).baseline_version(problem, DEFAULT_TARGET)
    return row | {"baseline": str(RIVAL), "baseline_version": version, "baseline_us": 2000}


def export(tune, site, *rows, to="vllm"):
    """Returns the sizes that went out, and what the command said."""
    shutil.rmtree("export", ignore_errors=True)
    write(f"{RESULTS}/gemm.aiter.csv", *rows)
    done = tune(f"export --to {to} --no-build --aiter", site)
    return sorted(int(row["M"]) for row in exported(TABLE)), done.stdout


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    usual_us=st.sampled_from([400, 900, 990]),
    odd_ones=st.dictionaries(
        st.sampled_from(POWERS), st.sampled_from([None, 300, 1010, 1100, 3000]), max_size=3
    ),
    to=st.sampled_from(["vllm", "aiter"]),
)
@example(usual_us=400, odd_ones={}, to="vllm")
@example(usual_us=400, odd_ones={1024: 1100}, to="vllm")
def test_no_export_moves_a_layer_to_a_kernel_that_lost_to_torch(tune, site, usual_us, odd_ones, to):
    times_us = {M: us for M in POWERS if (us := odd_ones.get(M, usual_us))}
    sizes, _ = export(tune, site, *(against_torch(M, us) for M, us in times_us.items()), to=to)
    if usual_us == 400 and not odd_ones:
        assert sizes == POWERS
    if not sizes:
        return
    served_us = []
    for M in served_sizes("vllm"):
        tried = formats.sizes_tried(formats.Order.PYTHON, M, LAYER["N"])
        served_us.append(next((times_us[size] for size in tried if size in sizes), None))
    assert None not in served_us, "AITER's untuned default would serve this size"
    assert max(served_us) <= TORCH_US * (1 + REPLACEMENT_GAIN)
    assert sum(served_us) < TORCH_US * len(served_us)


def test_size_that_only_ties_goes_out_with_the_rest(tune, site):
    rows = [against_torch(M, TORCH_US if M > 2048 else 500) for M in POWERS]
    assert export(tune, site, *rows)[0] == POWERS


def test_export_names_the_size_that_keeps_a_layer_with_torch(tune, site):
    _, said = export(tune, site, *(against_torch(M, 2000 if M == 64 else 500) for M in POWERS))
    assert "torch is faster at M=64, so vLLM's layer stays with torch" in said


def test_rows_that_only_beat_aiters_default_go_to_sglang_and_not_to_vllm(tune, site):
    rows = [against_aiter(site, M) for M in POWERS]
    assert export(tune, site, *rows, to="sglang")[0] == POWERS
    sizes, said = export(tune, site, *rows)
    assert sizes == []
    assert "tune the model with --for vllm" in said


def test_rows_that_only_beat_torch_do_not_go_to_sglang(tune, site):
    assert export(tune, site, *(against_torch(M, 500) for M in POWERS), to="sglang")[0] == []


def test_layer_stays_with_torch_where_tunableop_gains_more(tune, site):
    solution = {"backend": "vendor", "kernelName": "torch", "libraries": LIBRARIES}
    timings = {"us": 300, "baseline": "vendor torch", "baseline_us": TORCH_US}
    lines = (ours(**LAYER, M=M, **solution, **timings) for M in served_sizes("vllm"))
    write(f"{RESULTS}/gemm.tunableop.csv", *lines)
    assert export(tune, site, *(against_torch(M, 500) for M in POWERS))[0] == []
    assert Path("export/tunableop_results0.csv").exists()
    assert export(tune, site, *(against_torch(M, 250) for M in POWERS))[0] == POWERS
    assert not Path("export/tunableop_results0.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("torch_us", "moves"), [(20, False), (1e6, True)])
def test_run_races_against_torch_and_coverage_follows_the_export(tune, site, torch_us, moves):
    Path("layer.csv").write_text("N,K,dtype\n1280,2048,fp8\n")
    flags = f"layer.csv --tokens 1..16384 --aiter {site}"
    with scripted_gpu("mi300x", SLOW_BASELINES | {TORCH.kernel: torch_us, "torch": torch_us}):
        assert tune(f"run {flags} --for vllm --backend ck").exit_code == 0
    assert {row["baseline"] for row in read(f"{RESULTS}/gemm.aiter.csv")} == {str(TORCH)}
    tune("export --to vllm --no-build --aiter", site)
    found = json.loads(tune(f"coverage {flags} --server vllm --json").stdout)
    assert bool(exported(TABLE)) == moves
    assert found["covered"] == (len(POWERS) if moves else 0)
