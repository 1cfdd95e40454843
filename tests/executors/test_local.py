"""Stand-in GPUs in real worker processes: crashes, hangs, signals and a full disk."""

import contextlib
import functools
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests import stand_in
from tests.search.plugins import library
from tests.stand_in import Script
from tests.tables.access import read_table, table_path
from tuner.devices import DEFAULT_TARGET
from tuner.executors.isolated import IsolatedBench
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Trial
from tuner.ops.gemm import Gemm

TILE = "a8w8_rowwise_64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1"
TABLE = table_path(Path("results"), DEFAULT_TARGET.key, "gemm")
KILLS = int(os.environ.get("TUNE_TEST_KILLS", "4"))
SHAPES_PER_KILL = 8

pytest_plugins = ["tests.own_cache"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cache")]


def gemm_flags(count):
    sizes = ",".join(str(2 * n + 1) for n in range(count))
    return f"gemm --M {sizes} --N 64 --K 16 --dtype int8 --json".split()


def environment():
    return os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OWNER": str(Path.cwd())}


def sizes_in_table():
    return {row.problem.M for row in read_table(TABLE, "gemm") if row.time_us}


def orphans():
    find = functools.partial(stand_in.processes_with, {"OWNER": str(Path.cwd())})
    return stand_in.outliving(find)


def test_a_kernel_that_aborts_and_one_that_hangs_cost_only_themselves(tune):
    aborts, hangs = (f"{TILE}_{v}" for v in ("intrawave_v1", "interwave_v1"))
    works = "a8w8_rowwise_64x32x32x64_32x32_1x1_4x16x1_4x16x1_1x16x1x4_8x8x1_1x1_intrawave_v1"
    Path("space.csv").write_text(f"kernelName\n{aborts}\n{hangs}\n{works}\n")
    script = Script(faults={aborts: "abort", hangs: "hang"}, times_us={aborts: 1, hangs: 1})
    bench = stand_in.isolated_bench(script, 0, deadline_s=2)
    with contextlib.ExitStack() as stack:
        stack.callback(bench.worker.stop)
        stack.enter_context(stand_in.installed(stand_in.ThreadExecutor([bench])))
        done = tune("gemm --backend ck --mode exhaustive --space space.csv", *gemm_flags(1)[1:])
    (outcome,) = json.loads(done.stdout)
    assert (outcome["rejected"]["crashed"], outcome["rejected"]["hung"]) == (1, 1)
    (row,) = read_table(TABLE, "gemm")
    assert (row["kernelName"], done.exit_code) == (works, 0)
    assert 0 < row.time_us < 200


@pytest.mark.parametrize("fault", ["abort", "hang", "overwrite"])
def test_calls_that_wait_behind_one_that_ends_the_worker_are_not_blamed(fault):
    script = Script(faults={"bad": fault}, check_s=0.05)
    shape = Gemm(M=1, N=64, K=16, dtype="int8")
    kernels = ["first", "bad", *(f"good {number}" for number in range(4))]
    trials = [Trial(shape, Candidate("vendor", kernel), ()) for kernel in kernels]
    with contextlib.closing(stand_in.isolated_bench(script, 0, deadline_s=2)) as bench:
        assert bench.card
        with ThreadPoolExecutor(3) as pool:
            verdicts = list(pool.map(bench.check, trials))
    assert [verdict.passed for verdict in verdicts] == [kernel != "bad" for kernel in kernels]


def test_a_node_whose_first_gpu_does_not_start_uses_the_others(tune):
    script = Script(cards=("mi300x",) * 3, faults={"GPU 0": "no start"})
    with stand_in.installed(stand_in.in_workers(script)):
        done = tune(*gemm_flags(4), "--backend", "vendor")
    assert done.exit_code == 0
    assert "Dropped a GPU: its worker does not start" in done.stderr
    assert len(read_table(TABLE, "gemm")) == 4


def test_a_workers_children_end_even_if_it_is_killed_together_with_its_parent():
    program = """
import functools, os, subprocess
from tuner.executors.process import Worker
worker = Worker(functools.partial(subprocess.Popen, ["sleep", "60"]))
assert worker.call("poll", deadline_s=60) is None
print(worker.start().scratch, flush=True)
worker.start().process.kill()
os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", program], env=environment(), capture_output=True)
    assert (done.returncode, orphans()) == (-signal.SIGKILL, [])
    assert not Path(done.stdout.decode().strip()).exists()


class Building(stand_in.ScriptedBench):
    """Holds a lock file for as long as it prepares, and searches without end."""

    def prepare(self, problem, backend, place):
        Path("lock").write_text(str(resource.getrlimit(resource.RLIMIT_CORE)))
        try:
            time.sleep(3600)
        finally:
            Path("lock").rename("released")

    def discover(self, problem, backend):
        time.sleep(3600)


def open_building(index):
    registry.BACKENDS["aiter"] = library.__name__
    return IsolatedBench(index, functools.partial(Building, Script()))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_library_that_is_building_gets_to_remove_its_lock_and_no_core_is_dumped(stop):
    program = """
from tests import stand_in
from tests.executors.test_local import library, open_building
with library.registered(), stand_in.installed(stand_in.LocalExecutor(1, open_building)):
    stand_in.cli.main()
"""
    command = [sys.executable, "-c", program, *gemm_flags(1), "--backend", "aiter"]
    with subprocess.Popen(command, env=environment()) as run:
        while not Path("lock").exists() and run.poll() is None:
            time.sleep(0.05)
        time.sleep(0.1)
        run.send_signal(stop)
    assert (orphans(), Path("released").read_text()) == ([], "(0, 0)")


def test_a_librarys_own_search_takes_only_a_share_of_the_budget(tune, monkeypatch):
    stand_in.search_with(monkeypatch, discovery_budget_share=0.001)
    bench = IsolatedBench(0, functools.partial(Building, Script()))
    with stand_in.installed(stand_in.ThreadExecutor([bench])):
        done = tune(*gemm_flags(1), "--backend", "vendor", "--budget", "1000s")
    assert "Stopped the vendor library's own search after 1 s." in done.stderr
    assert sizes_in_table() == {1}


def test_kills_at_random_moments_lose_no_shape_and_leave_nothing_behind():
    """TUNE_TEST_KILLS=20 gives the long version."""
    count, chance = SHAPES_PER_KILL * (KILLS + 1), random.Random(6)
    script = Script(cards=("mi300x",) * 2, log=str(Path.cwd() / "log"), check_s=0.1)
    signals = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT]
    finished = set()
    for kill in range(KILLS + 1):
        Path(script.log).write_text("")
        stalling = replace(script, stalls_above=2 * SHAPES_PER_KILL * (kill + 1))
        command = stalling.command(*gemm_flags(count), "--backend", "vendor")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell that starts the tests in the background hands down an ignored SIGINT.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        run = subprocess.Popen(command, env=environment(), preexec_fn=heed, **pipes)
        if kill < KILLS:
            # One kill in five comes during the start; the others come among the races and writes.
            while kill % 5 != 2 and sizes_in_table() == finished and run.poll() is None:
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 0.35))
            run.send_signal(signals[kill % 4])
        output, errors = run.communicate()
        assert (run.returncode == 0) == (kill == KILLS), errors
        assert orphans() == []
        assert finished.isdisjoint(size for _, size, _ in script.checks())
        reported = {int(size) for size in re.findall(r"M=(\d+).*: (?:added|resumed)", errors)}
        assert finished | reported <= sizes_in_table()
        finished = sizes_in_table()
    assert len(finished) == count
    assert {shape["change"] for shape in json.loads(output)} == {"added", "resumed"}
    assert [path.name for path in TABLE.parent.iterdir()] == ["gemm.csv"]


def test_after_a_full_disk_the_same_command_goes_on():
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not stand_in.succeeds(f"{' '.join(own_mounts)} mount -t tmpfs none ."):
        pytest.skip("needs a private mount namespace")
    steps = """mkdir results; mount -t tmpfs -o size=96k none results
        "$@" 2>full.log; echo $? >full.exit; cp -r results full
        mount -o remount,size=8m results; "$@"; cp -r results after"""
    command = Script().command(*gemm_flags(120), "--backend", "vendor")
    done = subprocess.run(
        [*own_mounts, "sh", "-c", steps, "sh", *command], env=environment(), capture_output=True
    )
    assert Path("full.exit").read_text() == "2\n"
    assert re.search(r"^error: .*(space|disk is full)", Path("full.log").read_text(), re.MULTILINE)
    saved = {row.problem.M for row in read_table("full" / TABLE.relative_to("results"), "gemm")}
    changes = {shape["shape"]["M"]: shape["change"] for shape in json.loads(done.stdout)}
    assert 0 < len(saved) < 120
    # The disk may fill between a table and the journal, and those shapes then race again.
    assert {M for M, change in changes.items() if change in ("resumed", "kept")} == saved
    assert len(read_table("after" / TABLE.relative_to("results"), "gemm")) == 120
