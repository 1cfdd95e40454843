"""Loads a compiled Triton kernel and launches it without Triton's dispatch on the arguments."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.backends.triton.recipe import TritonRecipe
from tuner.build.recipe import Build

if TYPE_CHECKING:
    from tuner.measure.gpu import Gpu


def bind(
    recipe: TritonRecipe, build: Build, gpu: "Gpu", grid: tuple[int, int, int], *integers: int
) -> Callable[..., None]:
    """A function of the kernel's tensors (or None) that launches on the current stream."""
    kernel = _load(recipe, build.file, gpu.index)
    run, stream = kernel.run, gpu.stream
    head = (kernel.function, kernel.packed_metadata, None, None, None)  # the last three are hooks
    tail = (*integers, *(None for _ in recipe.constants))
    x, y, z = grid

    def call(*tensors: Any) -> None:
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        run(x, y, z, stream(), *head, *addresses, *tail)

    return call


@functools.cache
def _load(recipe: TritonRecipe, file: Path, device_index: int) -> Any:
    """A loaded kernel belongs to one device."""
    import msgpack
    from triton.compiler import CompiledKernel

    with tempfile.TemporaryDirectory(prefix="tune-") as folder:
        paths = {}
        for name, content in msgpack.unpackb(file.read_bytes()).items():
            paths[name] = Path(folder, Path(name).name)
            paths[name].write_bytes(content)
        return CompiledKernel(recipe.source(), paths, recipe.digest)
