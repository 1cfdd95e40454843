"""Implements the executor that compiles and times kernels in child processes on this machine.

The driver is the `tune` command's own process. Each GPU gets a runner process, which tunes the
shapes that the driver sends over a `Link`. The runner checks and times kernels through a bench
(`IsolatedBench`), which runs them in yet another process, the worker.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from tuner.errors import TuneError
from tuner.executors import Link, host
from tuner.executors.isolated import IsolatedBench, IsolatedCompiler
from tuner.executors.limits import usable_cores, usable_memory_bytes
from tuner.executors.process import GRACE_S, Child
from tuner.measure.trial import GpuLostError

OpenBench = Callable[[int], IsolatedBench]
OpenedGpu = TypeVar("OpenedGpu", IsolatedBench, Link)

DEVICE_FILES = ("/dev/kfd", "/dev/nvidiactl")
PCI_DEVICES = Path("/sys/bus/pci/devices")
# These are the PCI vendor and class ids of AMD's accelerators and NVIDIA's compute cards.
COMPUTE_CARDS = {("0x1002", "0x1200"), ("0x1002", "0x0380"), ("0x10de", "0x0302")}
# Up to this many compile workers are started before the first compile is requested.
WARM_COMPILERS = 16


def has_gpu() -> bool:
    """Returns whether this machine has a GPU.

    It does not ask torch, which takes seconds to import and may not see the GPU.
    """
    if any(Path(file).exists() for file in DEVICE_FILES):
        return True
    for pci_device in PCI_DEVICES.glob("*"):
        # Each id is `0x` and four digits. The class file has two more digits, which do not matter.
        vendor_id = (pci_device / "vendor").read_text()[:6]
        class_id = (pci_device / "class").read_text()[:6]
        if (vendor_id, class_id) in COMPUTE_CARDS:
            return True
    return False


class LocalExecutor:
    """Implements `Executor` with this machine's cores and GPUs.

    Args:
        jobs: How many compiles run at a time. The default is one for each usable core.
        bench: A function that opens a GPU by its index. It is sent to runners, so it must pickle.
    """

    def __init__(self, jobs: int | None = None, bench: OpenBench | None = None) -> None:
        self.compilers = [IsolatedCompiler() for _ in range(jobs or usable_cores())]
        self.memory_bytes = usable_memory_bytes()
        self._open_bench = bench  # stays None on a machine without a GPU
        if bench is None and has_gpu():
            self._open_bench = IsolatedBench
        self._benches: list[IsolatedBench] = []
        self._opened: list[IsolatedBench | Link] = []

    def open_gpus(self) -> Sequence[Link]:
        """Starts a runner for each GPU, and returns the links to them."""
        if not self._open_bench:
            return []
        return self._open_each(functools.partial(ProcessLink, self._open_bench))

    def benches(self) -> Sequence[IsolatedBench]:
        """Returns a bench for each GPU, without a runner, for callers that do their own timing."""
        if self._open_bench and not self._benches:
            self._benches = self._open_each(self._open_bench)
        return self._benches

    def close(self) -> None:
        for compiler in self.compilers:
            compiler.worker.stop(for_good=True)
        for gpu in self._opened:
            gpu.close()

    def _open_each(self, open_gpu: Callable[[int], OpenedGpu]) -> list[OpenedGpu]:
        """Opens every GPU.

        Only a worker imports torch, so only a worker can count the GPUs. The count comes from the
        first GPU's worker, or from the second's if the first GPU is broken.
        """
        gpus: list[OpenedGpu] = []

        def open_next() -> OpenedGpu:
            gpus.append(open_gpu(len(gpus)))
            self._opened.append(gpus[-1])
            return gpus[-1]

        first = open_next()
        # The compilers start while the first GPU's worker imports torch.
        if self._open_bench is IsolatedBench:
            for compiler in self.compilers[:WARM_COMPILERS]:
                compiler.warm_up()
        try:
            try:
                _card, gpu_count = first.description
            except GpuLostError as loss:
                try:
                    _card, gpu_count = open_next().description
                except (TuneError, GpuLostError):
                    raise loss from None  # there may be no second GPU, so report the first error
        except (TuneError, GpuLostError) as error:
            raise TuneError(
                f"this machine has a GPU, but it cannot be used: {error}. "
                "To tune without timing, pass --mode predict"
            ) from None
        while len(gpus) < gpu_count:
            open_next()
        return gpus


class ProcessLink(Link):
    """Connects the driver to a runner that is a child of this process."""

    def __init__(self, open_bench: OpenBench, index: int) -> None:
        self._child = Child(functools.partial(_runner_main, open_bench, index))
        self._is_closed = False

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self._child.connection.send(message)

    def receive(self) -> Any:
        try:
            return self._child.connection.recv()
        except (EOFError, OSError):
            raise GpuLostError(f"its runner ended: {self._child.last_words()}") from None

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            # The runner may itself wait `GRACE_S` for its worker to end.
            self._child.end(grace_s=2 * GRACE_S)


def _runner_main(open_bench: OpenBench, index: int, connection: Connection) -> None:
    """Runs in a new runner process: opens the GPU, and then does what the driver sends."""
    with contextlib.closing(open_bench(index)) as bench:
        host(bench, connection.recv, connection.send)
