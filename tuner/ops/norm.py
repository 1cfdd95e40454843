"""Defines the norm op: RMSNorm or LayerNorm over the last dimension, with an optional residual.

Each `column` of `Norm` is a flag of `tune norm` and a column of the norm table. A column with
`in_key=False` plays no part in finding a table's row.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner import dtypes, values
from tuner.ops.problem import Problem, column

if TYPE_CHECKING:
    from tuner.ops.workload import Workload

_ALIASES = {"rmsnorm": "rms", "rms_norm": "rms", "layernorm": "layer", "layer_norm": "layer"}


@dataclass(frozen=True, kw_only=True)
class Norm(Problem):
    """Tune RMSNorm or LayerNorm over rows of N values."""

    op = "norm"
    axis = "M"

    M: int = column(values.size, "Rows: the tokens in a batch.")
    N: int = column(values.size, "The length of a row: the hidden size.")
    dtype: str = column(dtypes.parser("bf16", "fp16"), "bf16 or fp16.")
    norm: str = column(
        values.one_of("rms", "layer", aliases=_ALIASES),
        "rms (the default) or layer.",
        default="rms",
    )
    residual: bool = column(
        values.boolean, "A residual is added first, and the sum is returned too.", default=False
    )
    bias: bool | None = column(
        values.boolean,
        "A bias of N values is added. Default: on for LayerNorm, and off for RMSNorm.",
        default=None,
    )
    eps: float = column(
        values.non_negative,
        "The epsilon used while checking. A tuned kernel is valid for any epsilon.",
        default=1e-6,
        in_key=False,
    )

    def __post_init__(self) -> None:
        if self.bias is None:
            object.__setattr__(self, "bias", self.is_centred)

    @property
    def is_centred(self) -> bool:
        """Whether the row's mean is subtracted, as LayerNorm does."""
        return self.norm == "layer"

    @property
    def matrices(self) -> int:
        """Returns how many M x N matrices a kernel reads. It writes the same number."""
        return 2 if self.residual else 1

    @property
    def flops(self) -> float:
        per_value = 6 if self.is_centred else 4
        if self.residual:
            per_value += 1
        if self.bias:
            per_value += 1
        return self.M * self.N * per_value

    @property
    def traffic_bytes(self) -> float:
        parameter_rows = 2 if self.bias else 1
        rows = 2 * self.matrices * self.M + parameter_rows
        return rows * self.N * dtypes.BYTES[self.dtype]

    def workload(self) -> "Workload":
        from tuner.ops.norm_workload import NormWorkload

        return NormWorkload(self)
