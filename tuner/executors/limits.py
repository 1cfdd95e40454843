"""Finds how many cores and how much memory this job may use, to size the pool of compilers.

A container or a Slurm job is limited by its cgroup, and the machine's own figures do not show that.
A limit may be set on the process's cgroup or on any ancestor, and the lowest limit applies.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# The compiles get this share of a cgroup's memory. The remainder is for the GPUs' worker processes,
# each of which imports torch.
COMPILES_SHARE = 0.75
_CGROUP_V2 = ""  # v1 has a named hierarchy for each controller, and v2 has one without a name


def usable_cores() -> int:
    """Returns the number of cores that the CPU affinity and the cgroup's quota allow."""
    cores: float = len(os.sched_getaffinity(0))
    for quota_us, period_us in _limits(_CGROUP_V2, "cpu.max"):  # `200000 100000` is two cores
        cores = min(cores, quota_us / period_us)
    v1_limits = zip(
        _limits("cpu", "cpu.cfs_quota_us"), _limits("cpu", "cpu.cfs_period_us"), strict=True
    )
    for (quota_us,), (period_us,) in v1_limits:
        if quota_us > 0:  # -1 means no limit
            cores = min(cores, quota_us / period_us)
    return max(1, round(cores))


def usable_memory_bytes() -> int:
    """Returns the memory that the compiles may use in total."""
    import psutil

    v2_limits = _limits(_CGROUP_V2, "memory.max")
    v1_limits = _limits("memory", "memory.limit_in_bytes")
    shares = [COMPILES_SHARE * limit for (limit,) in [*v2_limits, *v1_limits]]
    return int(min([psutil.virtual_memory().available, *shares]))


def _limits(controller: str, name: str) -> Iterator[list[int]]:
    """Yields the numbers in the file `name` of this process's cgroup and of each group above it.

    `controller` is a v1 controller such as `memory`, or `_CGROUP_V2`. A group is skipped if its
    file is missing or says `max`, which means no limit.
    """
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)  # as in `4:memory:/slurm/job_7` or `0::/job_7`
        if controller in controllers.split(","):
            innermost = PurePosixPath(path.lstrip("/"))
            for group in (innermost, *innermost.parents):
                file = CGROUP_ROOT / controller / group / name
                words = file.read_text().split() if file.is_file() else ["max"]
                if words[0] != "max":
                    yield list(map(int, words))
