"""Provides the base class and the helpers of CK Tile's attention (FMHA) families."""

from abc import abstractmethod
from typing import Any

import numpy as np

from tuner import dtypes
from tuner.backends.ck import xdl
from tuner.backends.ck.family import CkFamily
from tuner.build.recipe import Recipe
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.grid import Grid, Rules, is_power_of_two
from tuner.ops.attention import Attention

HEAD_DIMS = (64, 128, 256)
ELEMENT_BYTES = 2


class FmhaFamily(CkFamily[Attention]):
    """This is the base of the attention families, which all have an `occupancy` axis.

    The compiler is asked to leave registers for `occupancy` waves on each SIMD. It spills if they
    do not fit. In every method, `k` holds the parameters of one kernel or of a `Grid` of kernels.
    """

    problem_type = Attention
    tile_fields = ("block_m", "block_n")

    @abstractmethod
    def lds_bytes(self, k: Any, problem: Attention) -> Any:
        """Returns the LDS that one block uses."""

    @abstractmethod
    def registers(self, k: Any, problem: Attention) -> Any:
        """Estimates the registers that one thread needs."""

    def template_arguments(self, k: Any, problem: Attention) -> dict[str, Any]:
        p = problem
        return {"k": k, "dtype": p.dtype, "head_dim": p.head_dim, "causal": p.causal}

    def kernel_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield "a block size is not a power of two", is_power_of_two(k.block_m * k.block_n)
        yield "the occupancy is not 1 to 8", (k.occupancy >= 1) & (k.occupancy <= 8)

    def shape_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield "head_dim is not 64, 128 or 256", problem.head_dim in HEAD_DIMS
        registers = self.registers(k, problem) * k.occupancy
        yield from xdl.resource_rules(self.lds_bytes(k, problem), registers, device)

    def resources(self, k: Any, problem: Attention) -> dict[str, Any]:
        """Returns the fields of `cost.Tiling` that describe LDS, registers and spills."""
        wanted = self.registers(k, problem)
        allowed = xdl.MAX_REGISTERS / k.occupancy
        # If the registers leave room for one more wave, asking for `occupancy + 1` gives the same
        # kernel. This duplicate gets a penalty, so that it ranks lower.
        is_loose = wanted * (k.occupancy + 1) <= xdl.MAX_REGISTERS
        penalty = np.maximum(0, wanted / allowed - 1) + np.where(is_loose, 1 / 8, 0)
        return {
            "lds_bytes": self.lds_bytes(k, problem),
            "registers": np.minimum(wanted, allowed),
            "features": {"over_registers": penalty},
        }

    def recipes(self, problem: Attention, device: Device, candidate: Candidate) -> list[Recipe]:
        k = self.parameters(problem, candidate)
        arguments = self.template_arguments(k, problem)
        order = (problem.dtype, problem.head_dim, candidate.kernel)
        return self.render(problem, device, candidate, arguments, order)


def example(**kind: Any) -> Attention:
    """Returns a small problem, for a family's `examples`."""
    return Attention(batch=1, heads=2, seq=64, head_dim=64, dtype="bf16", causal=True, **kind)


def sizes(p: Attention) -> tuple[int, ...]:
    """Returns the launch's integers, in the order of the `Sizes` struct in the templates."""
    return p.batch, p.heads, p.kv_heads, p.seq, p.keys, p.head_dim, dtypes.float_bits(p.scale)


def fits_buffer(
    rows: Any, heads: int, problem: Attention, element_bytes: int = ELEMENT_BYTES
) -> Any:
    """Returns whether a tensor of `rows` x `heads` x `head_dim` fits CK's 32-bit offsets.

    `rows` must include the rows past the edge of the last tile, whose offsets must not wrap either.
    """
    return rows * float(heads * problem.head_dim * element_bytes) < xdl.MAX_BUFFER_BYTES
