"""The public Python API: `tuner.gemm`, `tuner.moe` and others run tuned kernels on torch tensors.

Each function is imported when it is first used, so that `import tuner` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tuner.errors import NoKernelError, TuneError

if TYPE_CHECKING:
    from tuner.ops.layouts import shuffle_scales, shuffle_weight
    from tuner.runtime.attention import attention, paged_attention
    from tuner.runtime.gemm import gemm
    from tuner.runtime.linear import patch
    from tuner.runtime.moe import moe
    from tuner.runtime.norm import layer_norm, rms_norm
    from tuner.runtime.plans import configure
    from tuner.tabletools.frame import read_results

__all__ = [
    "NoKernelError",
    "TuneError",
    "attention",
    "configure",
    "gemm",
    "layer_norm",
    "moe",
    "paged_attention",
    "patch",
    "read_results",
    "rms_norm",
    "shuffle_scales",
    "shuffle_weight",
]

_MODULE_BY_NAME = {
    "attention": "tuner.runtime.attention",
    "configure": "tuner.runtime.plans",
    "gemm": "tuner.runtime.gemm",
    "layer_norm": "tuner.runtime.norm",
    "moe": "tuner.runtime.moe",
    "paged_attention": "tuner.runtime.attention",
    "patch": "tuner.runtime.linear",
    "read_results": "tuner.tabletools.frame",
    "rms_norm": "tuner.runtime.norm",
    "shuffle_scales": "tuner.ops.layouts",
    "shuffle_weight": "tuner.ops.layouts",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'tuner' has no attribute '{name}'")
    if name != "read_results":  # the only function that works without torch
        importlib.import_module("tuner.gpu.releases").require_torch()
    function = getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
    globals()[name] = function  # later uses find it without calling `__getattr__`
    return function
