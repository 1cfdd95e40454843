"""Compiles, ranks and launches our own Triton kernels, which run on AMD and NVIDIA GPUs.

The kernels' sources are in `instances/triton`.
"""

from pathlib import Path
from typing import Any


def warm_up() -> None:
    """Compiles a tiny kernel, since the first compile in a process takes a second longer."""
    from tuner.backends.triton.recipe import TritonRecipe, why_unavailable

    if not why_unavailable():
        # The GPU's model is not known yet. `/dev/kfd` belongs to AMD's driver, so it tells whether
        # to warm up Triton's compiler for AMD or the one for NVIDIA.
        gfx = "gfx942" if Path("/dev/kfd").exists() else "sm90"
        constants: dict[str, Any] = {"SLICES": 1, "BLOCK": 128, "MULTIPLE": 1}
        recipe = TritonRecipe.of(gfx, "tiles.add_slices", pointers=("fp32", "fp32"), **constants)
        TritonRecipe.compile([recipe])
