"""Runs tuned kernels on torch tensors. Each name imports torch only when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from tuner.errors import NoKernelError, TuneError

if TYPE_CHECKING:
    from tuner.ops.layouts import shuffle_weight
    from tuner.runtime.gemm import gemm
    from tuner.runtime.moe import moe
    from tuner.runtime.plans import configure

__all__ = ["NoKernelError", "TuneError", "configure", "gemm", "moe", "shuffle_weight"]

_HOMES = {
    "configure": "tuner.runtime.plans",
    "gemm": "tuner.runtime.gemm",
    "moe": "tuner.runtime.moe",
    "shuffle_weight": "tuner.ops.layouts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute '{name}'")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]
