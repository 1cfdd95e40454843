"""Names the oldest torch and Triton that `tune` supports, and checks the installed torch.

Installing `tune` installs neither package, so pip cannot enforce these versions.
"""

import re

from tuner.errors import TuneError

# Older ROCm builds of torch give attention's log-sum-exp in base 2, and even older builds lack fp4.
OLDEST_TORCH = "2.9"
OLDEST_TRITON = "3.5"  # the Triton that is installed with torch 2.9


def is_at_least(version: str, oldest: str) -> bool:
    """Compares the first two numbers, so that `2.9.0a0+git1c57644` counts as 2.9."""
    return _major_and_minor(version) >= _major_and_minor(oldest)


def _major_and_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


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
