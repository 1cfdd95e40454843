"""Names the oldest torch and Triton that we support. Installing `tune` installs neither."""

import re

from tuner.errors import TuneError

# Older ROCm builds give attention's log-sum-exp in base 2, and still older ones lack fp4.
OLDEST_TORCH = "2.9"
OLDEST_TRITON = "3.5"  # the one that torch 2.9 brings


def is_at_least(version: str, oldest: str) -> bool:
    """Compares the first two numbers, so that `2.9.0a0+git1c57644` counts as 2.9."""
    found, wanted = ([int(n) for n in re.findall(r"\d+", text)[:2]] for text in (version, oldest))
    return found >= wanted


def require_torch() -> None:
    """Imports torch, or raises `TuneError` with what to install."""
    remedy = (
        f"install torch {OLDEST_TORCH} or newer, built for your GPU "
        "(on AMD, a ROCm build: see pytorch.org/get-started)"
    )
    try:
        import torch
    except ImportError as error:
        raise TuneError(f"running kernels needs torch ({error}); {remedy}") from None
    if not is_at_least(torch.__version__, OLDEST_TORCH):
        raise TuneError(f"torch {torch.__version__} is too old; {remedy}")
