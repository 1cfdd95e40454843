"""Defines the GEMM op: out[M, N] = x[M, K] @ w[N, K].T, with its scales and bias.

Each `column` of `Gemm` is a flag of `tune gemm` and a column of the GEMM table. Preshuffled weights
have been reordered ahead of time into the order in which the matrix instructions read them. MXFP4
is fp4 with one power-of-two scale for each 32 values along K.
"""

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

# AITER pads the rows and the columns of an MXFP4 scale matrix to multiples of these sizes.
MX_SCALE_ROWS = 256
MX_SCALE_COLUMNS = 8
MX_MIN_K = 768  # three K steps of 256, because the pipeline prefetches two steps


def padded_mx_scales(rows: int, columns: int) -> tuple[int, int]:
    """Returns the shape of an MXFP4 scale matrix, rounded up as AITER pads it."""
    return values.round_up(rows, MX_SCALE_ROWS), values.round_up(columns, MX_SCALE_COLUMNS)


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
        """The quantisation scheme: the types of `x` and `w`, and the kind of their scales."""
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
        values_per_scale = self.scheme.block_k or self.K
        scales_per_row = -(-self.K // values_per_scale)  # rounded up
        w_scale_rows = self.N
        if self.scheme.scaling is Scaling.BLOCK:  # 128 rows of the weights share their scales
            w_scale_rows = -(-self.N // scaling.BLOCK)
        return (*batch, self.M, scales_per_row), (*batch, w_scale_rows, scales_per_row)

    @property
    def largest_matrix_bytes(self) -> float:
        x_bytes = self.M * self.K * dtypes.BYTES[self.dtype]
        w_bytes = self.N * self.w_stride * dtypes.BYTES[self.dtype]
        out_bytes = self.M * self.N * dtypes.BYTES[self.out_dtype]
        return max(x_bytes, w_bytes, out_bytes)

    @property
    def mean_rows(self) -> float:
        """The mean rows of a product. A grouped GEMM is timed with row counts from M down to 0."""
        return self.M / 2 if self.grouped else self.M

    @property
    def flops(self) -> float:
        return 2 * self.B * self.mean_rows * self.N * self.K

    @property
    def traffic_bytes(self) -> float:
        """The bytes that move if `x` and `w` are read once, and the result is written once."""
        operands = (self.mean_rows + self.N) * self.K * dtypes.BYTES[self.dtype]
        return self.B * (operands + self.mean_rows * self.N * dtypes.BYTES[self.out_dtype])

    def require_fit(self, device: Device) -> None:
        """Raises `TuneError` if the device or the quantised layout cannot take these sizes."""
        super().require_fit(device)
        self.scheme.require_whole_blocks(self, K=self.K)
        if self.preshuffle:
            self._require_preshuffled_kernel()

    def _require_preshuffled_kernel(self) -> None:
        """Raises `TuneError` if no kernel for preshuffled weights supports the sizes and types."""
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
