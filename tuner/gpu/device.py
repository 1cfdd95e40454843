"""Defines `Gpu`, which wraps one GPU through torch. ROCm and CUDA builds share this interface.

Tuning uses it in a worker process to time kernels, and `tuner.gemm` and the other ops use it in the
caller's process to launch kernels. A `Device` describes a GPU model, and a `Card` describes one
physical GPU with its driver.
"""

import functools
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from tuner import devices
from tuner.devices import Card
from tuner.errors import TuneError

T = TypeVar("T")

Timer = Callable[[], float]
"""A timer runs its work once, and returns the microseconds that the device took."""

PCI_DEVICES = Path("/sys/bus/pci/devices")


class CaptureError(RuntimeError):
    """A graph capture was invalidated. Every later capture in this process would fail too."""


class Gpu:
    """Describes one GPU of this process, and times work on it by replaying graphs."""

    max_launches = 64
    """The limit on launches in a timed graph. More are slow to capture and add little precision."""

    def __init__(self, index: int) -> None:
        if not (torch.version.hip or torch.version.cuda):
            raise TuneError(f"torch {torch.__version__} is a CPU build; install one for the GPU")
        if not torch.cuda.is_available():
            raise TuneError(
                f"torch {torch.__version__} sees no GPU; check that it is built for this make of "
                "GPU, the visible-devices variables, and a container's access to the device"
            )
        self.index = index
        self.where = torch.device("cuda", index)
        self._read_timers: dict[int, Timer] = {}
        # `self.stream()` returns the handle of torch's current stream. The public
        # `torch.cuda.current_stream()` builds an object, and is several times slower.
        self.stream: Callable[[], int] = functools.partial(
            torch._C._cuda_getCurrentRawStream, index
        )

    def count(self) -> int:
        """Returns how many GPUs this process can see."""
        return torch.cuda.device_count()

    @functools.cached_property
    def device(self) -> devices.Device:
        """Returns the GPU's architecture, CU count, model name and memory size."""
        properties = torch.cuda.get_device_properties(self.index)
        pci_id = None
        if torch.version.hip:
            gfx = properties.gcnArchName.split(":")[0]
            # The PCI device id tells the model more reliably than the name that ROCm reports.
            id_file = PCI_DEVICES / f"{self._pci_slot}.0/device"
            if id_file.exists():
                pci_id = int(id_file.read_text(), 16)
        else:
            gfx = f"sm{properties.major}{properties.minor}"
        name = devices.card_name(properties.name, pci_id)
        described = devices.describe(gfx, properties.multi_processor_count, name)
        return replace(described, memory_bytes=properties.total_memory)

    @property
    def card(self) -> Card:
        """Returns this particular card: its model, its driver and its place in the machine."""
        runtime = f"hip-{torch.version.hip}" if torch.version.hip else f"cuda-{torch.version.cuda}"
        return Card(
            self.device,
            driver=f"torch-{torch.__version__} {runtime}",
            label=f"GPU {self.index}",
            package=f"{socket.gethostname()} {self._pci_slot}",
        )

    @functools.cached_property
    def libraries(self) -> str:
        """Returns the versions of torch and its BLAS libraries, as `NAME=VALUE|NAME=VALUE`."""
        validators: Any = torch.cuda.tunable.get_validators()
        return "|".join(f"{name}={value}" for name, value in sorted(validators))

    @property
    def _pci_slot(self) -> str:
        """Returns the PCI address without the function number, so a card's partitions share it."""
        gpu: Any = torch.cuda.get_device_properties(self.index)
        return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"

    def activate(self) -> None:
        """Prepares a worker process for timing: later launches go to a side stream of this GPU.

        A graph cannot be captured on the default stream.
        """
        # Unset TunableOp's variables, which a server's container image may set. They override the
        # settings made in code, so torch's GEMM could start tuning itself while it is being timed.
        for name in [name for name in os.environ if name.startswith("PYTORCH_TUNABLEOP_")]:
            del os.environ[name]
        torch.cuda.set_device(self.index)
        torch.cuda.set_stream(torch.cuda.Stream(self.index))

    def selected(self) -> Any:
        """Returns a context manager in which this GPU is the current device."""
        return torch.cuda.device(self.index)

    def current_index(self) -> int:
        return torch._C._cuda_getDevice()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    def attach_thread(self) -> None:
        """Gives this thread a CUDA context, as a side effect of a harmless runtime call."""
        torch.cuda.mem_get_info(self.index)

    def timer(self, work: Callable[[], T]) -> tuple[Timer, T]:
        """Captures `work` in a graph, which leaves out the host's cost of launching it.

        Returns:
            A timer of the graph's replay, and the result of `work`, which each replay overwrites.

        Raises:
            CaptureError: If `work` does what a graph cannot hold, such as a copy to the host.
        """
        graph, results = _capture(work, self._pool_owner.pool())
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)

        def time_us() -> float:
            # This read flushes the cache, and keeps the stream busy while the replay is queued.
            self._cache_filler.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3

        return time_us, results

    def read_timer(self, reads: int) -> Timer:
        """Returns a timer for `reads` consecutive reads of a buffer that is larger than the cache.

        A slowdown of these reads shows that another process is using the GPU.
        """
        if reads not in self._read_timers:
            filler = self._cache_filler
            self._read_timers[reads], _ = self.timer(lambda: [filler.sum() for _ in range(reads)])
            self._read_timers[reads]()  # the first replay uploads the graph
        return self._read_timers[reads]

    def used_bytes(self) -> int:
        """Returns the memory that all processes together use on this GPU."""
        free, total = torch.cuda.mem_get_info(self.index)
        return total - free

    @property
    def cache_flush_bytes(self) -> int:
        """Returns how many bytes must be read to flush the last-level cache."""
        return max(2**28, 2 * self.device.last_cache_bytes)

    @functools.cached_property
    def _cache_filler(self) -> torch.Tensor:
        return torch.zeros(self.cache_flush_bytes // 4, device=self.where)  # 4 bytes in a float32

    @functools.cached_property
    def _pool_owner(self) -> torch.cuda.CUDAGraph:
        """Returns a trivial graph that keeps a memory pool alive.

        All timed graphs share that pool, which is safe because they replay one at a time.
        """
        graph, _ = _capture(lambda: torch.zeros(1, device=self.where), pool=None)
        return graph


def _capture(work: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """Captures `work` in a graph, and returns the graph and what `work` returned."""
    graph = torch.cuda.CUDAGraph()
    # The capture is begun by hand, because the context manager `torch.cuda.graph` would collect
    # garbage and empty the allocator's cache every time.
    graph.capture_begin(pool)
    try:
        return graph, work()
    finally:
        try:
            graph.capture_end()
        except RuntimeError as error:
            # Prefer the exception from `work`, which names the call that cannot be captured.
            raise CaptureError(str(error.__context__ or error)) from None
