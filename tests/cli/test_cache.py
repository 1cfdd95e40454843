import json
import os
import zipfile
from pathlib import Path

import pytest

from tests import rig
from tests.stand_in import Script, in_threads, installed
from tests.tables.access import put_rows
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.cache import KernelCache
from tuner.build.recipe import Build
from tuner.devices import DEFAULT_TARGET
from tuner.kernels.candidate import Candidate
from tuner.measure.check import Checker
from tuner.ops.gemm import Gemm
from tuner.ops.workload import Random
from tuner.runtime.dispatcher import Dispatcher
from tuner.search.building import build_cells, builds_for_tables
from tuner.tables.row import Row

TILE = "a8w8_rowwise_64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1"
KERNELS = [f"{TILE}_intrawave_v1", f"{TILE}_interwave_v1"]

pytest_plugins = ["tests.own_cache"]


@pytest.fixture
def tuned(tune, own_cache):
    """A table with one row, and a cache with its kernel and a loser's, each in its own blob."""
    with installed(in_threads(Script(times_us={KERNELS[0]: 90, KERNELS[1]: 20}))):
        for count in (1, 2):
            Path("space.csv").write_text("\n".join(["kernelName", *KERNELS[:count]]))
            tune("gemm --M 1 --N 64 --K 16 --dtype int8 --backend ck --space space.csv")
        (key,) = builds_for_tables(Path("results"))
        yield key


def answer(tune, command):
    return json.loads(tune(f"{command} --json").stdout)


@pytest.mark.parametrize("part", ["blob", "entry"])
@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: b"", lambda data: b"[1]"])
def test_a_damaged_entry_is_never_loaded_and_is_built_again(tune, tuned, part, damage):
    build = KernelCache().get(*tuned)
    path = build.file if part == "blob" else KernelCache().entry_path(*tuned)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert KernelCache().get(*tuned) is None
    assert answer(tune, "cache")["damaged"] == 1
    tune("cache pack kernels.zip --results results")
    assert (KernelCache().get(*tuned), path.read_bytes()) == (build, whole)


@pytest.mark.parametrize(("flags", "entries"), [("", 2), ("--results results", 1)])
def test_a_packed_cache_serves_another_machine(tune, tuned, monkeypatch, flags, entries):
    assert answer(tune, f"cache pack kernels.zip {flags}")["entries"] == entries
    monkeypatch.setenv("TUNE_CACHE", "elsewhere")
    assert answer(tune, "cache unpack kernels.zip") == {
        "added": entries,
        "present": 0,
        "damaged": 0,
    }
    assert isinstance(KernelCache().get(*tuned), Build)
    assert answer(tune, "cache unpack kernels.zip")["present"] == entries


def test_a_blob_damaged_on_the_way_is_left_out(tune, tuned, monkeypatch):
    blob = KernelCache().get(*tuned).file.name
    tune("cache pack kernels.zip")
    with zipfile.ZipFile("kernels.zip") as good, zipfile.ZipFile("bad.zip", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, b"other code" if blob in name else good.read(name))
    monkeypatch.setenv("TUNE_CACHE", "elsewhere")
    done = tune("cache unpack bad.zip")
    assert (done.exit_code, done.stdout) == (1, "1 added, 0 present, 1 damaged.\n")
    assert KernelCache().get(*tuned) is None


def test_a_file_that_is_no_packed_cache_is_refused_and_nothing_is_written(tune, own_cache):
    with zipfile.ZipFile("other.zip", "w") as other:
        other.writestr("../outside", "text")
    Path("text.zip").write_text("text")
    for name in ("other.zip", "text.zip", "absent.zip"):
        done = tune("cache unpack", name)
        assert (done.exit_code, f"cannot unpack {name}" in done.stderr) == (2, True)
    assert {path.name for path in Path().iterdir()} == {"other.zip", "text.zip"}


def test_a_row_timed_with_another_toolchain_is_not_packed_with_this_one(tune, tuned, monkeypatch):
    monkeypatch.setenv("TUNE_CACHE", "elsewhere")
    monkeypatch.setattr("tuner.backends.ck.recipe.CkRecipe.toolchain", lambda *_: "newer")
    done = tune("cache pack kernels.zip --results results")
    assert (done.exit_code, f"no build of {KERNELS[1]}" in done.stderr) == (1, True)


def test_pruning_goes_by_last_use_and_spares_files_that_are_not_ours(tune, tuned, own_cache):
    (own_cache / "blobs/notes.txt").write_text("mine")
    for path in own_cache.glob("*/*"):
        os.utime(path, (0, 0))
    assert answer(tune, "cache prune")["entries"] == 0
    build = KernelCache().get(*tuned)
    assert answer(tune, "cache prune --days 30")["entries"] == 1
    assert {path.name for path in own_cache.glob("blobs/*")} == {build.file.name, "notes.txt"}


def test_pruning_removes_precompiled_headers_once_they_are_idle(tune, own_cache):
    idle, busy = (KernelCache().headers_path(digit * 24) for digit in "01")
    for folder in (idle, busy):
        folder.mkdir(parents=True)
        (folder / "device.pch").write_text("1234")
    os.utime(idle, (0, 0))
    assert answer(tune, "cache prune")["freed_bytes"] == 4
    assert list((own_cache / "headers").iterdir()) == [busy]


@pytest.mark.parametrize(("folder", "flags"), [("results", ""), ("tables", "--keep tables")])
def test_pruning_keeps_the_tables_kernels(tune, tuned, folder, flags):
    Path("results").rename(folder)
    assert answer(tune, f"cache prune --days 0 {flags}")["entries"] == 1
    assert KernelCache().get(*tuned)


def test_filling_compiles_the_leaders_without_a_gpu(tune, own_cache):
    Path("list.csv").write_text("M,N,K,dtype\n16,512,512,int8\n")
    with installed(in_threads(Script(cards=()))):
        filled = answer(tune, "cache fill list.csv --top 3 --backend ck --target mi300x")
    assert 1 <= filled["kernels"] == answer(tune, "cache")["toolchains"][0]["kernels"] <= 3


@pytest.mark.slow
def test_dispatch_runs_a_carried_kernel_without_a_compiler(tune, monkeypatch):
    problem, candidate = Gemm(M=21, N=40, K=64, dtype="int8"), Candidate("ck", KERNELS[0])
    (trial,) = rig.build_all([(problem, candidate)]).values()
    row = Row.of(DEFAULT_TARGET, problem, candidate, us="9", **build_cells(trial.builds))
    put_rows(Path("results"), row)
    assert tune("cache pack kernels.zip --results results").exit_code == 0
    gpu = rig.open_gpu()

    def no_compiler(*_):
        pytest.fail("dispatch looked for a compiler")

    monkeypatch.setenv("TUNE_CACHE", "image")
    monkeypatch.setattr(CkRecipe, "toolchain", no_compiler)
    assert tune("cache unpack kernels.zip").exit_code == 0
    launch, _ = Dispatcher(gpu, Path("results"), Path("misses")).launch_for(problem, False)
    workload = problem.workload()
    assert Checker(workload, workload.inputs(Random(gpu.device, gpu.where))).check(launch, 1).passed
    assert str(Path("image").absolute()) in Path("/proc/self/maps").read_text()
