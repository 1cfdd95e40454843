"""Finds how many cores and how much memory this job may use.

A container or a Slurm job is held to the limits of its cgroup, which the machine's own figures do
not show. The limit may be set on any group between the process's own and the root.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# The GPUs' workers share a job's memory with the compiles, and each worker imports torch.
COMPILES_SHARE = 0.75


def usable_cores() -> int:
    """Returns the number of cores that the CPU affinity and the cgroup's quota allow."""
    quotas = [quota / period for quota, period in _limits("", "cpu.max")]
    return max(1, round(min([len(os.sched_getaffinity(0)), *quotas])))


def usable_memory_bytes() -> int:
    """Returns the memory that the compiles may use between them."""
    import psutil

    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    shares = [COMPILES_SHARE * limit for (limit,) in limits]
    return int(min([psutil.virtual_memory().available, *shares]))


def _limits(controller: str, name: str) -> Iterator[list[int]]:
    """Yields the numbers in the file `name` of this process's cgroup and of each group above it.

    `controller` names a hierarchy of cgroup v1. The one hierarchy of v2 has the empty name.
    """
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                file = CGROUP_ROOT / controller / group / name
                words = file.read_text().split() if file.is_file() else ["max"]
                if words[0] != "max":
                    yield list(map(int, words))
