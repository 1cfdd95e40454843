"""AITER's preshuffled weight layout."""

import torch

from tuner.errors import TuneError

ROWS = 16
VECTOR_BYTES = 16


def shuffle_weight(weight: torch.Tensor) -> torch.Tensor:
    """Reorders [..., N, K] weights for the preshuffled kernels. The shape stays as it is.

    Each 16 rows are stored 16 bytes at a time, as a matrix instruction's lanes read them.
    """
    return _swap(weight, (ROWS, -1))


def unshuffle_weight(weight: torch.Tensor) -> torch.Tensor:
    return _swap(weight, (-1, ROWS))


def _swap(weight: torch.Tensor, inner: tuple[int, int]) -> torch.Tensor:
    *_, rows, columns = weight.shape
    if rows % ROWS or columns * weight.element_size() % (2 * VECTOR_BYTES):
        raise TuneError(
            f"weights of {rows} x {columns} cannot be preshuffled; pad N to a multiple of {ROWS} "
            f"and K to a multiple of {2 * VECTOR_BYTES} bytes"
        )
    raw = weight.contiguous().view(torch.uint8)
    vectors = raw.view(weight.numel() // (ROWS * columns), *inner, VECTOR_BYTES)
    return vectors.transpose(1, 2).reshape(raw.shape).view(weight.dtype)
