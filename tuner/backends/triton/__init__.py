"""Our own Triton kernels, in `instances/triton`. They run on AMD and NVIDIA."""

from pathlib import Path
from typing import Any


def warm_up() -> None:
    """Compiles a tiny kernel, since the first compile in a process takes a second longer."""
    from tuner.backends.triton.recipe import TritonRecipe, why_unavailable

    if not why_unavailable():
        # The card is not known yet, but its driver says which of Triton's two compilers it needs.
        gfx = "gfx942" if Path("/dev/kfd").exists() else "sm90"
        sizes: dict[str, Any] = {"SLICES": 1, "BLOCK": 128, "MULTIPLE": 1}
        TritonRecipe.compile([TritonRecipe.of(gfx, "tiles.add_slices", ("fp32",) * 2, **sizes)])
