import os
from pathlib import Path

import pytest

from tuner.executors import limits

MIB = 2**20
STEP = "slurm/job_7/step_0"


@pytest.fixture
def cgroups(monkeypatch):
    """Lays out the groups as the kernel shows them, and puts this process into one."""

    def lay_out(membership, files):
        Path("own").write_text(membership)
        for name, text in files.items():
            Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
            Path("cgroup", name).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "CGROUP_ROOT", Path("cgroup"))
    monkeypatch.setattr(limits, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    return lay_out


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (f"0::/{STEP}\n", {f"{STEP}/memory.max": "max", "slurm/job_7/memory.max": 64 * MIB}),
        ("0::/\n", {"memory.max": 64 * MIB}),
        (
            f"7:cpu,cpuacct:/\n4:memory:/{STEP}\n",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": 64 * MIB,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
        ),
    ],
    ids=["a Slurm job", "a container", "a Slurm job under cgroup v1"],
)
def test_compiles_get_a_share_of_the_jobs_memory(cgroups, membership, files):
    cgroups(membership, files)
    assert limits.usable_memory_bytes() == 48 * MIB


def test_the_tightest_quota_above_the_process_limits_its_cores(cgroups):
    files = {"slurm/cpu.max": "800000 100000", f"{STEP}/cpu.max": "1600000 100000"}
    cgroups(f"0::/{STEP}\n", files)
    assert limits.usable_cores() == 8


def test_a_quota_under_cgroup_v1_limits_the_cores_too(cgroups):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/docker/cpu.cfs_quota_us": 200000}
    files |= {"cpu/cpu.cfs_period_us": 100000, "cpu/docker/cpu.cfs_period_us": 100000}
    cgroups("7:cpu,cpuacct:/docker\n", files)
    assert limits.usable_cores() == 2


def test_another_jobs_limit_does_not_count(cgroups):
    cgroups(f"0::/{STEP}\n", {"slurm/job_8/cpu.max": "100000 100000"})
    assert limits.usable_cores() == 64
