"""The launch of a GEMM, whose entry point is the same in classic CK and CK Tile."""

from typing import TYPE_CHECKING, Any

from tuner import dtypes
from tuner.backends.ck.library import entry_point
from tuner.build.recipe import Build
from tuner.kernels.family import Launch
from tuner.ops.gemm import Gemm

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu


def launcher(problem: Gemm, gpu: "Gpu", splits: int, build: Build, *, has_groups: bool) -> Launch:
    """The tensors are x, w, x_scale, w_scale, bias, row_counts if `has_groups`, and the result."""
    call = entry_point(build, gpu.stream, problem.M, problem.N, problem.K, splits, problem.B)
    shape, dtype = problem.out_shape, dtypes.to_torch(problem.out_dtype, gpu.device.gfx)
    taken = slice(None if has_groups else -1)

    def launch(empty: Any, *inputs: Any) -> Any:
        out = empty(shape, dtype=dtype)
        call(*inputs[taken], out)
        return out

    return launch
