import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_installed_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--no-deps", "--target=site", ROOT], check=True)
    Path("space.json").write_text('{"block_m": 16, "block_n": 16, "block_k": 64, "pipeline": 1}')

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert str(tmp_path) in run(
        sys.executable, "-c", "from tuner import paths; print(paths.INSTANCES)"
    )
    flags = "gemm --M 16 --N 64 --K 64 --dtype int8 --mode predict --space space.json"
    run("site/bin/tune", *flags.split())
    assert "a8w8_rowwise_64x16x16x64" in Path("results/gfx942_cu304/gemm.predicted.csv").read_text()
    assert "8192" in run("site/bin/tune", "shapes", "llama-70b", "--tp=8")
