"""What generated norm families share, whatever their backend: the cost and the launch."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tuner import dtypes
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.family import Launch
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, Rules, ceil_div
from tuner.ops.norm import Norm

MAX_THREADS = 1024
# Values in a thread: enough loads to hide their latency, and registers left for many waves.
BEST_HELD = 24
# Bytes that a CU must have on their way to keep the memory bus busy.
BYTES_IN_FLIGHT = 2**15


class Block(NamedTuple):
    """A block holds `rows` x `columns` at a time, and reads longer rows twice."""

    rows: Any
    columns: Any
    threads: Any
    vector: Any

    @property
    def held(self) -> Any:
        return self.rows * self.columns / self.threads


class NormFamily(GeneratedFamily[Norm]):
    problem_type = Norm

    @abstractmethod
    def block(self, k: Any, problem: Norm, device: Device) -> Block: ...

    def worth_trying(self, k: Grid, problem: Norm, device: Device) -> Rules:
        yield (
            "over half of the rows are padding",
            self.block(k, problem, device).rows < 2 * problem.M,
        )

    def tiling(self, k: Grid, problem: Norm, device: Device) -> cost.Tiling:
        b = self.block(k, problem, device)
        steps = ceil_div(problem.N, b.columns)
        passes = np.minimum(steps, 2)
        block_bytes = np.minimum(b.rows, problem.M) * problem.matrices * problem.N * 2
        return cost.Tiling(
            dtype=problem.dtype,
            blocks=ceil_div(problem.M, b.rows),
            loops=steps * passes,
            loop_flops=problem.flops / problem.M * b.rows / steps,
            loop_bytes=block_bytes / steps,
            loads_in_flight=1,
            wave_reuse=1,
            store_bytes=block_bytes,
            threads=b.threads,
            lds_bytes=0,
            registers=24 + 2 * b.held,
            memory_bytes=problem.traffic_bytes * (1 + passes) / 2,
        )

    def estimate_us(self, k: Grid, problem: Norm, device: Device) -> Any:
        """With no main loop to speak of, the time is the bus's, as far as the blocks fill it."""
        b, t, c = self.block(k, problem, device), self.tiling(k, problem, device), self.coefficients
        room = cost.resident_blocks(device, t.threads, t.lds_bytes, t.registers)
        in_flight = np.minimum(room, t.blocks / device.cu_num) * t.loop_bytes
        share = c.memory_share * np.minimum(1, in_flight / BYTES_IN_FLIGHT)
        time_us = (
            c.launch_us + c.latency_us * t.loops + t.memory_bytes / device.bytes_per_us / share
        )
        # A lone block leaves its CU's bus idle while it sums.
        awkward = np.log2(8 / b.vector) + np.abs(np.log2(b.held / BEST_HELD)) + 2 / room
        return time_us * (1 + 0.05 * awkward)


def launcher(problem: Norm, device: Device, call: Callable[..., None]) -> Launch:
    """`call` takes x, weight, bias, residual, out, total. Results take x's own shape."""
    dtype = dtypes.to_torch(problem.dtype, device.gfx)

    def launch(empty: Any, x: Any, weight: Any, bias: Any, residual: Any) -> Any:
        shape = x.shape
        out = empty(shape, dtype=dtype)
        total = None if residual is None else empty(shape, dtype=dtype)
        call(x, weight, bias, residual, out, total)
        return out if total is None else (out, total)

    return launch
