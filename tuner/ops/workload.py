"""The tensors of a problem: inputs that expose faults, and the result that they must give."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from tuner import dtypes
from tuner.devices import Device

Inputs = tuple[Any, ...]
"""A launch's tensors in the op's own order, with None for each that the problem lacks."""


class Random:
    """Seeded tensors. They use neither the random state nor the default dtype of a server."""

    def __init__(self, device: Device, where: torch.device, seed: int = 0) -> None:
        self.gfx = device.gfx
        self.where = where
        self.generator = torch.Generator(where).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, device=self.where, dtype=dtype)

    def operand(self, shape: tuple[int, ...], dtype: str, spread: float = 1) -> torch.Tensor:
        """Zero-mean, so that a lost term shows, with a few outliers."""
        result = torch.empty(shape, device=self.where, dtype=dtypes.to_torch(dtype, self.gfx))
        for part in result.view(-1).split(2**26):
            values = self.normal(part.numel())
            values[::997] *= 5
            values *= spread * unit(dtype)
            part.copy_(values.round_().clamp_(-127, 127) if dtype == "int8" else values)
        return result

    def scales(self, shape: tuple[int, ...], typical: float) -> torch.Tensor:
        """Uneven, so that a scale from the wrong row shows."""
        shares = torch.rand(shape, generator=self.generator, device=self.where, dtype=torch.float32)
        return typical * (2 * shares - 1).exp2()


def unit(dtype: str) -> float:
    """The standard deviation at which an operand uses its type's range without leaving it."""
    return {"int8": 24.0, "fp8": 6.0}.get(dtype, 1.0)


class Workload(ABC):
    streamed: ClassVar[tuple[int, ...]]
    """Places of the inputs that a server reads from memory, never from cache: the weights."""

    @abstractmethod
    def inputs(self, random: Random) -> Inputs: ...

    @abstractmethod
    def reference(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """Each result, computed in higher precision."""

    @abstractmethod
    def result_dtypes(self) -> tuple[str, ...]: ...

    def inner_error(self) -> float:
        """The relative error that a right kernel has before it rounds its result."""
        return 1e-4

    def defined(self, result: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """The result with zeros wherever a kernel need not write."""
        return result
