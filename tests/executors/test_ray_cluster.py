import importlib.util
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import stand_in, two_nodes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
]


@pytest.fixture(scope="module")
def happened():
    if not (shutil.which("ip") and stand_in.succeeds(" ".join([*two_nodes.OWN_NETWORK, "true"]))):
        pytest.skip("needs `ip` and a private network namespace")
    # Not pytest's folder: the paths of Ray's sockets have to be short.
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.two_nodes", folder]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=900)
        assert stand_in.outliving(lambda: stand_in.processes_with({"CLUSTER": folder})) == []
    print(output.decode())
    return json.loads(output)


def test_a_stopped_driver_takes_its_compiles_with_it(happened):
    run = happened["stopped"]
    assert (run["exit"], run["compiled on"], run["compilers left"]) == (130, ["head", "second"], [])


def test_compiles_spread_over_both_nodes_and_each_sku_gets_its_table(happened):
    run = happened["mixed"]
    assert (run["exit"], run["compiled on"]) == (0, ["head", "second"])
    devices = [shape["device"] for shape in json.loads(run["output"]) if shape["measured"]]
    assert sorted(devices) == ["gfx942_cu304"] * 4 + ["gfx942_cu80"] * 4


def test_a_run_finishes_when_a_node_is_killed_in_the_middle_of_a_compile(happened):
    run = happened["killed"]
    assert (run["exit"], run["compiled on"]) == (0, ["head", "second"])
    assert any(note.startswith("Dropped GPU 0 of 127.0.0.3") for note in run["notes"])
    # Two shipped kernels in three splits each, and the baseline, passed on the CPU runtime.
    shapes = json.loads(run["output"])
    assert [(shape["change"], shape["timed"]) for shape in shapes] == [("added", 7)] * 4
    assert happened["left on the killed node"] == []


def test_a_gpu_that_ray_does_not_see_is_an_error_and_never_a_prediction(happened):
    assert "has a GPU that Ray does not see; start Ray there with --num-gpus" in happened["hidden"]


def test_an_address_where_nothing_listens_is_refused(tune):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unused.getsockname()[1]}", "local", ""):
            done = tune("gemm --M 1 --N 64 --K 64 --dtype int8 --ray", address)
            assert done.exit_code == 2
            assert f"cannot join the Ray cluster at '{address}'" in done.stderr
