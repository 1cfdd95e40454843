"""One layer of a decoder as one GPU holds it: what the code for each kind of block works with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops import scaling
from tuner.ops.gemm import Gemm
from tuner.ops.problem import Problem
from tuner.shapes.architectures import Architecture, Bias
from tuner.shapes.config import Config
from tuner.shapes.quantisation import Precision, Quantisation
from tuner.shapes.shape import FIRST_GPU, Options

Calls = Iterator[tuple[str, Problem]]
"""A name and a problem, of size 1, for each kernel call."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    index: int
    config: Config
    architecture: Architecture
    quantisation: Quantisation
    options: Options
    tp: int
    leave_out: Callable[[str, str], None]
    """Takes a part of the model that has no shape here, and the reason."""

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    @property
    def plain_dtype(self) -> str:
        return self.quantisation.plain.dtype

    def precision(self, *modules: str) -> Precision:
        """`modules` are the names that checkpoints give one weight. With none it has 16 bits."""
        return self.quantisation.of(self.index, *modules) if modules else self.quantisation.plain

    def linear(self, name: str, n: int, k: int, *modules: str, bias: Bias = False) -> Calls:
        """A product with n x k weights on this GPU."""
        precision = self.precision(*modules)
        has_bias = self._has(bias)
        if not precision.suits_linear_layers:
            self.leave_out(name, precision.refusal)
            return
        gemm = Gemm(
            M=1,
            N=n,
            K=k,
            dtype=precision.dtype,
            out_dtype=self.plain_dtype,
            scale=precision.scale,
            preshuffle=bool(self.options.preshuffle) and dtypes.is_quantised(precision.dtype),
            bias=has_bias and precision.scale != "block",  # those kernels leave it to the caller
        )
        yield name, gemm

    def reduced_linear(self, name: str, n: int, k: int, *modules: str, bias: Bias = False) -> Calls:
        """One whose K is split over the GPUs. Their results are summed, so one adds the bias."""
        first = list(self.linear(name, n, k, *modules, bias=bias))
        others = first if self.tp == 1 else list(self.linear(name, n, k, *modules))
        yield from others
        if first != others:
            yield from ((name + FIRST_GPU, gemm) for _, gemm in first)

    def shard(
        self, field: str, size: int = 0, precision: Precision | None = None, gpus: int = 0
    ) -> int:
        """This GPU's part of a size, which is the field's unless it is given."""
        size, gpus = size or self.config.size(field), gpus or self.tp
        is_blocked = precision and precision.scale == "block" and not precision.weight_dtype
        block = scaling.block_size(precision.dtype) if precision and is_blocked else 1
        if size % (gpus * block):
            parts = f"whole scale blocks of {block}" if is_blocked else "equal parts"
            remedy = ", or spread the experts with --ep" if field.startswith("moe") else ""
            raise TuneError(
                f"{self.config.place}: {field} is {size}, which {gpus} GPUs cannot split into "
                f"{parts}; choose another --tp{remedy}"
            )
        return size // gpus

    def shard_or_copy(self, field: str, count: int) -> int:
        """With fewer key-value heads or groups than GPUs, each GPU holds a copy of one."""
        return 1 if self.tp % count == 0 else self.shard(field, count)

    def _has(self, bias: Bias) -> bool:
        return self.config.flag(bias) if isinstance(bias, str) else bias
