"""RMSNorm and LayerNorm over the last dimension, with a residual added first if there is one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner import dtypes, values
from tuner.ops.problem import Problem, column

if TYPE_CHECKING:
    from tuner.ops.workload import Workload

_KINDS = {"rmsnorm": "rms", "rms_norm": "rms", "layernorm": "layer", "layer_norm": "layer"}


@dataclass(frozen=True, kw_only=True)
class Norm(Problem):
    """Tune RMSNorm or LayerNorm over rows of N values."""

    op = "norm"
    axis = "M"

    M: int = column(values.size, "Rows: the tokens in a batch.")
    N: int = column(values.size, "The length of a row: the hidden size.")
    dtype: str = column(dtypes.parser("bf16", "fp16"), "bf16 or fp16.")
    norm: str = column(
        values.one_of("rms", "layer", aliases=_KINDS), "rms (the default) or layer.", default="rms"
    )
    residual: bool = column(
        values.boolean, "A residual is added first, and the sum is returned too.", default=False
    )
    bias: bool | None = column(
        values.boolean, "A bias of N values is added. Default: for LayerNorm.", default=None
    )
    eps: float = column(
        values.non_negative, "Added to the variance. A row serves any.", default=1e-6, in_key=False
    )

    def __post_init__(self) -> None:
        if self.bias is None:
            object.__setattr__(self, "bias", self.is_centred)

    @property
    def is_centred(self) -> bool:
        return self.norm == "layer"

    @property
    def matrices(self) -> int:
        """How many are read, and as many are written."""
        return 2 if self.residual else 1

    @property
    def flops(self) -> float:
        return self.M * self.N * (4 + 2 * self.is_centred + self.residual + bool(self.bias))

    @property
    def traffic_bytes(self) -> float:
        rows = 2 * self.matrices * self.M + 1 + bool(self.bias)
        return rows * self.N * dtypes.BYTES[self.dtype]

    def workload(self) -> "Workload":
        from tuner.ops.norm_workload import NormWorkload

        return NormWorkload(self)
