"""Runs compiles and GPU runners as processes of this machine."""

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
G = TypeVar("G", IsolatedBench, Link)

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
    return any(Path(file).exists() for file in DEVICE_FILES) or any(
        ((card / "vendor").read_text()[:6], (card / "class").read_text()[:6]) in COMPUTE_CARDS
        for card in PCI_DEVICES.glob("*")
    )


class LocalExecutor:
    """Implements `Executor` with this machine's cores and GPUs.

    Args:
        jobs: How many compiles run at a time. The default is one for each usable core.
        bench: A function that opens a GPU by its index. It is sent to runners, so it must pickle.
    """

    def __init__(self, jobs: int | None = None, bench: OpenBench | None = None) -> None:
        self.compilers = [IsolatedCompiler() for _ in range(jobs or usable_cores())]
        self.memory_bytes = usable_memory_bytes()
        self._bench = bench or (IsolatedBench if has_gpu() else None)
        self._benches: list[IsolatedBench] = []
        self._opened: list[IsolatedBench | Link] = []

    def open_gpus(self) -> Sequence[Link]:
        return self._open_each(functools.partial(ProcessLink, self._bench)) if self._bench else []

    def benches(self) -> Sequence[IsolatedBench]:
        """Returns a bench for each GPU, without a runner, for callers that do their own timing."""
        if self._bench and not self._benches:
            self._benches = self._open_each(self._bench)
        return self._benches

    def close(self) -> None:
        for compiler in self.compilers:
            compiler.worker.stop(for_good=True)
        for gpu in self._opened:
            gpu.close()

    def _open_each(self, open_gpu: Callable[[int], G]) -> list[G]:
        """Opens every GPU.

        The count of GPUs comes from the first GPU's worker, or from the second's if the first GPU
        is broken.
        """
        gpus: list[G] = []

        def add() -> G:
            gpus.append(open_gpu(len(gpus)))
            self._opened.append(gpus[-1])
            return gpus[-1]

        first = add()
        # The compilers start while the first GPU's worker imports torch.
        for compiler in self.compilers[:WARM_COMPILERS] if self._bench is IsolatedBench else ():
            compiler.warm_up()
        try:
            try:
                count = first.description[1]
            except GpuLostError as loss:
                try:
                    count = add().description[1]
                except (TuneError, GpuLostError):
                    raise loss from None
        except (TuneError, GpuLostError) as error:
            raise TuneError(
                f"this machine has a GPU, but it cannot be used: {error}. "
                "To tune without timing, pass --mode predict"
            ) from None
        while len(gpus) < count:
            add()
        return gpus


class ProcessLink(Link):
    """Connects the driver to a runner that is a child of this process."""

    def __init__(self, open_bench: OpenBench, index: int) -> None:
        self._child = Child(functools.partial(_host_in_child, open_bench, index))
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
            self._child.end(grace_s=2 * GRACE_S)  # the runner's worker needs `GRACE_S` too


def _host_in_child(open_bench: OpenBench, index: int, connection: Connection) -> None:
    with contextlib.closing(open_bench(index)) as bench:
        host(bench, connection.recv, connection.send)
