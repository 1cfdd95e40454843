"""Defines the GEMM op: out[M, N] = x[M, K] @ w[N, K].T, with its scales and bias."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner import dtypes, values
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.ops import scaling, schemes
from tuner.ops.problem import Problem, column
from tuner.ops.schemes import Scaling, Scheme

if TYPE_CHECKING:
    from tuner.ops.workload import Workload

# AITER pads MXFP4's scales to multiples of these.
MX_SCALE_ROWS = 256
MX_SCALE_COLUMNS = 8
MX_MIN_K = 768  # three K steps of 256, because the pipeline prefetches two steps


def padded_mx_scales(rows: int, columns: int) -> tuple[int, int]:
    """Returns the shape of an MXFP4 scale matrix, rounded up as AITER pads it."""
    return rows + -rows % MX_SCALE_ROWS, columns + -columns % MX_SCALE_COLUMNS


@dataclass(frozen=True, kw_only=True)
class Gemm(Problem):
    """Tune a matrix product: out[M, N] = x[M, K] @ w[N, K].T."""

    op = "gemm"
    axis = "M"

    M: int = column(values.size, "Rows of the activations: the tokens in a batch.")
    N: int = column(values.size, "Rows of the weights: the output features.")
    K: int = column(values.size, "The input features.")
    dtype: str = column(dtypes.parse_operand, "int8, fp8, fp4, bf16 or fp16.")
    out_dtype: str = column(
        dtypes.parser("bf16", "fp16", "fp32"),
        "bf16, fp16 or fp32. Default: fp16 for fp16 inputs, else bf16.",
        default="",
    )
    scale: str = column(
        scaling.parse, "rowwise, block or tensor. Default: rowwise for 8-bit types.", default=""
    )
    preshuffle: bool = column(
        values.boolean, "The weights are preshuffled, as fp4's always are.", default=False
    )
    bias: bool = column(values.boolean, "A bias of N values is added.", default=False)
    B: int = column(values.size, "Batch of independent products.", default=1, flag="--batch")
    grouped: bool = column(
        values.boolean, "Each product of the batch has its own row count, up to M.", default=False
    )
    row_pad: int = column(
        values.count,
        "Unused elements after each row of the weights, as vLLM adds.",
        default=0,
        in_repr=False,
    )

    def __post_init__(self) -> None:
        self._default("out_dtype", "fp16" if self.dtype == "fp16" else "bf16")
        self._default("scale", schemes.usual_scale(self.dtype))
        self._default("preshuffle", self.scheme == schemes.MXFP4)
        self.scheme.require_valid()
        if self.row_pad and (self.preshuffle or self.batched):
            raise TuneError(
                f"row_pad={self.row_pad} needs one matrix of plain weights; leave it out"
            )

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.dtype, self.dtype, self.scale)

    @property
    def batched(self) -> bool:
        """Whether the operands have a leading dimension of B."""
        return self.B > 1 or self.grouped

    @property
    def w_stride(self) -> int:
        """The number of elements from the start of one row of the weights to the next."""
        return self.K + self.row_pad

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.B, self.M, self.N) if self.batched else (self.M, self.N)

    @property
    def scale_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of `x_scale` and `w_scale`, before any shuffle or transposition."""
        batch = self.out_shape[:-2]
        if self.scheme.scaling is Scaling.TENSOR:
            return (1,), (1,)
        columns = -(-self.K // (self.scheme.block_k or self.K))
        w_rows = -(-self.N // scaling.BLOCK) if self.scheme.scaling is Scaling.BLOCK else self.N
        return (*batch, self.M, columns), (*batch, w_rows, columns)

    @property
    def largest_matrix_bytes(self) -> float:
        x_or_w = max(self.M * self.K, self.N * self.w_stride) * dtypes.BYTES[self.dtype]
        return max(x_or_w, self.M * self.N * dtypes.BYTES[self.out_dtype])

    @property
    def mean_rows(self) -> float:
        """The rows of one product. The groups of a grouped GEMM are measured half full."""
        return self.M / 2 if self.grouped else self.M

    @property
    def flops(self) -> float:
        return 2 * self.B * self.mean_rows * self.N * self.K

    @property
    def traffic_bytes(self) -> float:
        operands = (self.mean_rows + self.N) * self.K * dtypes.BYTES[self.dtype]
        return self.B * (operands + self.mean_rows * self.N * dtypes.BYTES[self.out_dtype])

    def require_fit(self, device: Device) -> None:
        super().require_fit(device)
        self.scheme.require_whole_blocks(self, K=self.K)
        if self.preshuffle:
            self._require_preshuffled_kernel()

    def _require_preshuffled_kernel(self) -> None:
        is_mxfp4 = self.scheme == schemes.MXFP4
        rows, columns = (32, 256) if is_mxfp4 else (16, 32 // dtypes.BYTES[self.dtype])
        if self.N % rows or self.K % columns:
            raise TuneError(
                f"{self}: preshuffled {self.dtype} weights come in tiles of {rows} x {columns}; "
                "pad N and K to multiples of these"
            )
        if is_mxfp4 and self.K < MX_MIN_K:
            raise TuneError(f"{self}: CK's fp4 kernels need K of {MX_MIN_K} or more; pad K")
        if is_mxfp4 and (self.batched or self.out_dtype == "fp32"):
            raise TuneError(f"{self}: the fp4 kernels give one product at a time, in bf16 or fp16")
        if self.scheme == schemes.INT8_BLOCK:
            scaling.refuse_block_int8(self, "weights that are not preshuffled")

    def workload(self) -> "Workload":
        from tuner.ops.gemm_workload import GemmWorkload

        return GemmWorkload(self)
