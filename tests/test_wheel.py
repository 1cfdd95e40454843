import json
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


@pytest.mark.slow
def test_installing_leaves_alone_a_rocm_torch_whose_pin_is_unmet(tmp_path):
    for name, version, needs in (
        ("torch", "2.9.1+rocm7.2.0", "Requires-Dist: triton==3.5.1+rocm7.2.0\n"),
        ("triton", "3.7.0", ""),
        ("flydsl", "0.3.1", ""),
    ):
        (folder := Path(f"site/{name}-{version}.dist-info")).mkdir(parents=True)
        head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (folder / "METADATA").write_text(head + needs)
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--report=plan.json", ROOT]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    planned = json.loads(Path("plan.json").read_text())["install"]
    assert [package["metadata"]["name"] for package in planned] == ["tuner"]
