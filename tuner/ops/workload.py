"""Defines `Workload`, which makes a problem's test inputs and computes its expected result.

Each op has a subclass. The checker compares a kernel's output with `Workload.reference`, and the
timer runs the kernel on the same inputs. In the workloads, "spread" means standard deviation.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from tuner import dtypes
from tuner.devices import Device

Inputs = tuple[Any, ...]
"""A kernel's input tensors in the op's order. An unused input, such as a bias, is None."""


class Random:
    """Makes seeded tensors, without using or changing a server's random state or default dtype."""

    def __init__(self, device: Device, where: torch.device, seed: int = 0) -> None:
        self.gfx = device.gfx
        self.where = where
        self.generator = torch.Generator(where).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, device=self.where, dtype=dtype)

    def operand(self, shape: tuple[int, ...], dtype: str, spread: float = 1) -> torch.Tensor:
        """Returns normally distributed values with a few outliers.

        Their standard deviation is about `spread * full_range_spread(dtype)`. Their mean is zero,
        so that a kernel which drops a term of a sum has a visible error.
        """
        result = torch.empty(shape, device=self.where, dtype=dtypes.to_torch(dtype, self.gfx))
        # Filling in parts limits the memory that the fp32 values take.
        for part in result.view(-1).split(2**26):
            values = self.normal(part.numel())
            values[::997] *= 5  # the outliers
            values *= spread * full_range_spread(dtype)
            if dtype == "int8":
                values.round_().clamp_(-127, 127)
            part.copy_(values)
        return result

    def scales(self, shape: tuple[int, ...], typical: float) -> torch.Tensor:
        """Returns scales from half to twice `typical`, so that a wrong row's scale is noticed."""
        draws = torch.rand(shape, generator=self.generator, device=self.where, dtype=torch.float32)
        exponents = 2 * draws - 1  # uniform from -1 to 1
        return typical * exponents.exp2()


def full_range_spread(dtype: str) -> float:
    """Returns the standard deviation at which an operand fills its type without overflowing."""
    return {"int8": 24.0, "fp8": 6.0}.get(dtype, 1.0)


class Workload(ABC):
    """Makes the inputs on which a problem's kernels are checked and timed, and the reference."""

    cold_inputs: ClassVar[tuple[int, ...]]
    """The indexes of the inputs that a server never finds in cache, such as weights.

    The timer rotates through copies of these inputs, so that a timed kernel reads them from memory.
    """

    @abstractmethod
    def inputs(self, random: Random) -> Inputs:
        """Returns inputs that are chosen to expose a kernel's faults."""

    @abstractmethod
    def reference(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """Returns each expected result, computed in higher precision."""

    @abstractmethod
    def result_dtypes(self) -> tuple[str, ...]:
        """Returns the type in which a kernel writes each result."""

    def inner_error(self) -> float:
        """Returns the relative error that a correct kernel may have before it rounds its result."""
        return 1e-4

    def mask_undefined(self, result: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """Returns `result` with zeros in the places that a kernel need not write."""
        return result
