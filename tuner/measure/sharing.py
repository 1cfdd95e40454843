"""Detects another process on the GPU, whose work would distort the timing of kernels.

The probe measures how long a fixed buffer takes to read, which is longer on a shared GPU. The GPU
driver's list of processes is no help: in a container it is empty, or has the host's process ids.
`bench.GpuBench` runs the probe in the worker, the process that times kernels.
"""

import math
import time

from tuner.gpu.device import Gpu
from tuner.measure.trial import SharedGpuError

INTERVAL_S = 0.5
# A GPU alternates between processes in time slices. One read mostly fits in one slice, and so runs
# at full speed. This many reads span several slices, and so slow down if the GPU is shared.
READS = 64
# The GPU counts as shared only if this many attempts in a row are slow. A stall of the host slows
# one attempt, while another process on the GPU slows them all.
ATTEMPTS = 3
# An attempt is slow if the mean of its `READS` reads is over this many times the best single read.
MAX_SLOWDOWN = 1.35
# A worker's own context takes less memory than this, so higher use means another process.
FOREIGN_BYTES = 4 * 2**30
# The probe reads with `torch.sum`, which surely reaches this share of the datasheet's bandwidth on
# an idle card. The share for AMD leaves a margin below the best published figure, 60% on an MI300X.
REACHABLE_BANDWIDTH_SHARE = {"amd": 0.5, "nvidia": 0.75}


class SharingProbe:
    """Confirms from time to time that the worker has the GPU to itself.

    Create the probe before the worker allocates anything, because the constructor treats memory
    that is already in use as a sign of another process.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._best_read_us = math.inf
        self._next_probe = 0.0
        self._has_unconfirmed_samples = False
        # `gpu.cache_flush_bytes` is the size of the buffer that is read, which exceeds the caches.
        if gpu.cache_flush_bytes and gpu.used_bytes() > FOREIGN_BYTES:
            # The other process may slow even the first read, so start from the datasheet's time.
            share = REACHABLE_BANDWIDTH_SHARE[gpu.device.architecture.vendor]
            self._best_read_us = gpu.cache_flush_bytes / (share * gpu.device.bytes_per_us)

    def note_samples(self) -> None:
        """Records that samples were taken, and probes the GPU if `INTERVAL_S` has passed."""
        self._has_unconfirmed_samples = True
        if time.monotonic() >= self._next_probe:
            self.confirm_samples()

    def confirm_samples(self) -> None:
        """Raises `SharedGpuError` if the samples since the last probe cannot be trusted."""
        if not (self._has_unconfirmed_samples and self._gpu.cache_flush_bytes):
            return
        self._has_unconfirmed_samples = False
        self._next_probe = 0  # if this probe fails, the next samples are probed at once
        for _ in range(ATTEMPTS):
            time_one_read = self._gpu.read_timer(1)
            self._best_read_us = min(self._best_read_us, time_one_read())
            time_many_reads = self._gpu.read_timer(READS)
            mean_read_us = time_many_reads() / READS
            slowdown = mean_read_us / self._best_read_us
            if slowdown <= MAX_SLOWDOWN:
                self._next_probe = time.monotonic() + INTERVAL_S
                return
        raise SharedGpuError(f"another process uses it (reading memory is {slowdown:.1f}x slower)")
