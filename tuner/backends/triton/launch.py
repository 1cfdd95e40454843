"""Launches a compiled Triton kernel without Triton."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tuner.backends.triton.recipe import TritonRecipe
from tuner.build.recipe import Build
from tuner.gpu import launcher

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu


def bind(
    recipe: TritonRecipe, build: Build, gpu: "Gpu", grid: tuple[int, int, int], *integers: int
) -> Callable[..., None]:
    """A function of the kernel's tensors (or None) that launches on the current stream."""
    import msgpack

    return launcher.bind(
        launcher.Kernel(**msgpack.unpackb(build.file.read_bytes())), gpu, grid, integers
    )
