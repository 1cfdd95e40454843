"""Converts tensors to and from AITER's layouts: preshuffled weights, packed fp4 and MXFP4 scales.

To shuffle a tensor is to reorder its bytes into the order in which a kernel's lanes load them.
Users call `shuffle_weight` and `shuffle_scales` to prepare a model's tensors. The references, with
which kernels are checked, call the inverse functions.
"""

import torch

from tuner.errors import TuneError
from tuner.ops.gemm import MX_SCALE_COLUMNS, padded_mx_scales

# Weights are shuffled within groups of `ROWS` rows, in vectors of `VECTOR_BYTES` bytes.
ROWS = 16
VECTOR_BYTES = 16
SCALE_BYTES = (torch.float8_e8m0fnu, torch.uint8)  # the types in which MXFP4's scales may come
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def shuffle_weight(weight: torch.Tensor) -> torch.Tensor:
    """Reorders [..., N, K] weights for the preshuffled kernels. The shape stays as it is.

    Each group of 16 rows is interleaved in pieces of 16 bytes, which is the order in which a matrix
    instruction's lanes read them.

    Args:
        weight: A tensor of any type, with N a multiple of 16 and K a multiple of 32 bytes.

    Returns:
        A new tensor, to be passed with `preshuffled=True`.

    Raises:
        TuneError: If N or K is not such a multiple.
    """
    _require_tensor(weight, "shuffle_weight")
    shuffled = _transpose_vectors(weight, (ROWS, -1))
    if not torch.compiler.is_compiling():
        # Mark the storage, not the tensor, so that a view or a `torch.nn.Parameter` keeps the mark.
        shuffled.untyped_storage().__dict__["is_shuffled"] = True
    return shuffled


def is_shuffled(weight: torch.Tensor) -> bool:
    """Returns whether our `shuffle_weight` or AITER's has marked the weights as shuffled.

    A copy of the weights loses the mark, and so do weights that are loaded from a file.
    """
    return getattr(weight, "is_shuffled", False) or hasattr(weight.untyped_storage(), "is_shuffled")


def unshuffle_weight(weight: torch.Tensor) -> torch.Tensor:
    """Undoes `shuffle_weight`."""
    return _transpose_vectors(weight, (-1, ROWS))


def shuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """Pads and reorders MXFP4's [rows, K / 32] e8m0 scales, for activations and weights alike.

    Afterwards, one 32-bit word holds the four scales that a lane needs for four matrix
    instructions: two along the rows by two along K.

    Args:
        scales: A matrix of `torch.float8_e8m0fnu` or `torch.uint8`.

    Returns:
        A new tensor, with the rows padded to a multiple of 256 and columns to a multiple of 8.

    Raises:
        TuneError: If the scales are of another type, or are not a matrix.
    """
    _require_tensor(scales, "shuffle_scales")
    if scales.dim() != 2 or scales.dtype not in SCALE_BYTES:
        raise TuneError(
            f"the scales are {list(scales.shape)} of {scales.dtype}; "
            "give [rows, K / 32] of torch.float8_e8m0fnu or torch.uint8"
        )
    rows, columns = padded_mx_scales(*scales.shape)
    padding = (0, columns - scales.shape[1], 0, rows - scales.shape[0])
    padded = torch.nn.functional.pad(scales.view(torch.uint8), padding)
    # A tile of 32 rows by 8 columns is split into 2 x 16 rows and 2 x 4 columns, and reordered:
    # from [row tile, row half, row, column tile, column half, column]
    # to   [row tile, column tile, column, row, column half, row half].
    words = padded.reshape(rows // (2 * ROWS), 2, ROWS, columns // MX_SCALE_COLUMNS, 2, 4)
    return words.permute(0, 3, 5, 2, 4, 1).reshape(rows, columns).view(scales.dtype)


def unshuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """Undoes the reordering of `shuffle_scales`, but keeps its padding."""
    # From [row tile, column tile, column, row, column half, row half]
    # to   [row tile, row half, row, column tile, column half, column].
    words = scales.view(torch.uint8).view(-1, scales.shape[1] // MX_SCALE_COLUMNS, 4, ROWS, 2, 2)
    return words.permute(0, 5, 3, 1, 4, 2).reshape(scales.shape).view(scales.dtype)


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    """Decodes each byte into two floats. The low half of a byte is the earlier element."""
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=packed.device, dtype=torch.float32)
    pairs = packed.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    value_of_code = torch.cat([magnitudes, -magnitudes])  # a code's top bit is its sign
    return value_of_code[codes.int()]


def _require_tensor(value: object, function: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TuneError(f"tuner.{function}: got {type(value).__name__}; give a torch tensor")


def _transpose_vectors(weight: torch.Tensor, inner: tuple[int, int]) -> torch.Tensor:
    """Views each group of 16 rows as a matrix of 16-byte vectors, and transposes that matrix.

    `inner` is the matrix's shape: (16, -1) shuffles the weights, and (-1, 16) unshuffles them.
    """
    if weight.dim() < 2 or not weight.numel():
        raise TuneError(f"the weights are {list(weight.shape)}; give [..., N, K]")
    *_, rows, columns = weight.shape
    if rows % ROWS or columns * weight.element_size() % (2 * VECTOR_BYTES):
        raise TuneError(
            f"weights of {rows} x {columns} cannot be preshuffled; pad N to a multiple of {ROWS} "
            f"and K to a multiple of {2 * VECTOR_BYTES} bytes"
        )
    raw = weight.contiguous().view(torch.uint8)
    vectors = raw.view(weight.numel() // (ROWS * columns), *inner, VECTOR_BYTES)
    return vectors.transpose(1, 2).reshape(raw.shape).view(weight.dtype)
