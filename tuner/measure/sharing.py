"""Notices another process on a GPU by what it does to a fixed read of memory.

Process lists cannot tell: inside a container they are empty, or hold the host's ids.
"""

import math
import time

from tuner.gpu.device import Gpu
from tuner.measure.trial import SharedGpuError

INTERVAL_S = 0.5
# Together they last several time slices, while a single read mostly fits inside one.
READS = 64
# A stall of the host spoils one attempt; a neighbour spoils them all.
ATTEMPTS = 3
MAX_SLOWDOWN = 1.35
# More than a worker's own context takes.
FOREIGN_BYTES = 4 * 2**30
# Of the datasheet's bandwidth, what `torch.sum` surely reaches on an idle card. The best figure
# published for an MI300X is 60%.
REACHABLE_BANDWIDTH_SHARE = {"amd": 0.5, "nvidia": 0.75}


class SharingProbe:
    """Make it before the worker allocates anything."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._best_read_us = math.inf
        self._next_look = 0.0
        self._has_unconfirmed_samples = False
        if gpu.rotation_bytes and gpu.used_bytes() > FOREIGN_BYTES:
            # That neighbour may slow every read, which leaves the datasheet as the yardstick.
            share = REACHABLE_BANDWIDTH_SHARE[gpu.device.architecture.vendor]
            self._best_read_us = gpu.rotation_bytes / (share * gpu.device.bytes_per_us)

    def note_samples(self) -> None:
        self._has_unconfirmed_samples = True
        if time.monotonic() >= self._next_look:
            self.confirm_samples()

    def confirm_samples(self) -> None:
        """Raises `SharedGpuError` if the samples since the last look cannot be trusted."""
        if not (self._has_unconfirmed_samples and self._gpu.rotation_bytes):
            return
        self._has_unconfirmed_samples, self._next_look = False, 0
        for _ in range(ATTEMPTS):
            self._best_read_us = min(self._best_read_us, self._gpu.read_timer(1)())
            slowdown = self._gpu.read_timer(READS)() / READS / self._best_read_us
            if slowdown <= MAX_SLOWDOWN:
                self._next_look = time.monotonic() + INTERVAL_S
                return
        raise SharedGpuError(f"another process uses it (reading memory is {slowdown:.1f}x slower)")
