"""What CK Tile's attention families share."""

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
    """The compiler is asked to leave room for `occupancy` waves on a SIMD."""

    problem_type = Attention
    tile_fields = ("block_m", "block_n")

    @abstractmethod
    def lds_bytes(self, k: Any, problem: Attention) -> Any: ...

    @abstractmethod
    def registers(self, k: Any, problem: Attention) -> Any:
        """An estimate, for one thread."""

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
        """Fields of a `Tiling`. Asked for more waves than fit, the compiler spills."""
        wanted, room = self.registers(k, problem), xdl.MAX_REGISTERS / k.occupancy
        # A bound that the kernel meets anyway repeats another kernel, so it goes behind that one.
        is_loose = wanted * (k.occupancy + 1) <= xdl.MAX_REGISTERS
        return {
            "lds_bytes": self.lds_bytes(k, problem),
            "registers": np.minimum(wanted, room),
            "features": {"over_registers": np.maximum(0, wanted / room - 1) + is_loose / 8},
        }

    def recipes(self, problem: Attention, device: Device, candidate: Candidate) -> list[Recipe]:
        k = self.parameters(problem, candidate)
        arguments = self.template_arguments(k, problem)
        order = (problem.dtype, problem.head_dim, candidate.kernel)
        return self.render(problem, device, candidate, arguments, order)


def example(**kind: Any) -> Attention:
    return Attention(batch=1, heads=2, seq=64, head_dim=64, dtype="bf16", causal=True, **kind)


def sizes(p: Attention) -> tuple[int, ...]:
    """As the templates' `Sizes` reads them."""
    return p.batch, p.heads, p.kv_heads, p.seq, p.keys, p.head_dim, dtypes.float_bits(p.scale)


def fits_buffer(
    rows: Any, heads: int, problem: Attention, element_bytes: int = ELEMENT_BYTES
) -> Any:
    """Count the rows past the edge of a tile too: their offsets must not wrap."""
    return rows * float(heads * problem.head_dim * element_bytes) < xdl.MAX_BUFFER_BYTES
