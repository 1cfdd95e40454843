"""This machine's cores and GPUs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tuner.errors import TuneError
from tuner.executors.isolated import IsolatedBench, IsolatedCompiler
from tuner.measure.trial import Bench, GpuLostError

DEVICE_FILES = ("/dev/kfd", "/dev/nvidiactl")
PCI_DEVICES = Path("/sys/bus/pci/devices")
# Vendor and class: AMD's accelerators, and NVIDIA's cards without a display.
COMPUTE_CARDS = {("0x1002", "0x1200"), ("0x1002", "0x0380"), ("0x10de", "0x0302")}
WARM_COMPILERS = 16
CGROUP = Path("/sys/fs/cgroup")


def has_gpu() -> bool:
    """Asks the system and not torch, which takes seconds to import and may be blind to it."""
    return any(Path(file).exists() for file in DEVICE_FILES) or any(
        ((card / "vendor").read_text()[:6], (card / "class").read_text()[:6]) in COMPUTE_CARDS
        for card in PCI_DEVICES.glob("*")
    )


def usable_cores() -> int:
    quota = _cgroup_limit("cpu.max")
    cores = len(os.sched_getaffinity(0))
    return min(cores, max(1, round(quota[0] / quota[1]))) if quota else cores


def usable_memory_bytes() -> int:
    import psutil

    return min([int(psutil.virtual_memory().available), *_cgroup_limit("memory.max")])


def _cgroup_limit(name: str) -> list[int]:
    """A container's limit, which the machine's own figures do not show."""
    words = (CGROUP / name).read_text().split() if (CGROUP / name).exists() else ["max"]
    return [] if words[0] == "max" else list(map(int, words))


class LocalExecutor:
    def __init__(
        self, jobs: int | None = None, bench: Callable[[int], IsolatedBench] | None = None
    ) -> None:
        self.compilers = [IsolatedCompiler() for _ in range(jobs or usable_cores())]
        self.memory_bytes = usable_memory_bytes()
        self._bench = bench or (IsolatedBench if has_gpu() else None)
        self._benches: list[IsolatedBench] = []

    def benches(self) -> Sequence[IsolatedBench]:
        if self._bench and not self._benches:
            # These start while the first GPU's worker imports torch.
            for compiler in self.compilers[:WARM_COMPILERS] if self._bench is IsolatedBench else ():
                compiler.warm_up()
            try:
                count = self._count_gpus(self._bench)
            except (TuneError, GpuLostError) as error:
                raise TuneError(
                    f"this machine has a GPU, but it cannot be used: {error}. "
                    "To tune without timing, pass --mode predict"
                ) from None
            self._benches += map(self._bench, range(len(self._benches), count))
        return self._benches

    def keep_only(self, benches: Sequence[Bench]) -> None:
        for bench in self._benches:
            if bench not in benches:
                bench.worker.stop()

    def _count_gpus(self, open_bench: Callable[[int], IsolatedBench]) -> int:
        """Asks the first GPU's worker; if that one is broken, the second's."""
        self._benches.append(open_bench(0))
        try:
            return self._benches[0].description[1]
        except GpuLostError as loss:
            self._benches.append(open_bench(1))
            try:
                return self._benches[1].description[1]
            except GpuLostError:
                raise loss from None

    def close(self) -> None:
        for worker in [c.worker for c in self.compilers] + [b.worker for b in self._benches]:
            worker.stop(for_good=True)
