"""Compiles an installed server's `fused_moe_kernel` ahead of time, and launches the result.

Triton's JIT specialises a kernel on its arguments: it makes an integer that is 1 a constant, and
notes which integers and pointers are multiples of 16. `ServerRecipe` does the same without any
tensors, so that we time the code that the server would run. Only the two arguments that count
tokens are not specialised, so that one build can run many batch sizes.
"""

import functools
import inspect
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tuner import dtypes
from tuner.backends.triton.amd import MAX_BUFFER_BYTES
from tuner.backends.triton.recipe import ALIGNED, UNDER_2_GIB, AheadOfTime, element_type
from tuner.build.recipe import Build, content_hash
from tuner.devices import ARCHITECTURES, Device
from tuner.errors import TuneError
from tuner.ops.moe import MoeStage
from tuner.ops.schemes import FP8_ROWWISE
from tuner.triton_moe.installed import load_functions, source_text
from tuner.triton_moe.servers import Config, MoeServer

# The kernel's two arguments that count tokens. They get their values only at the launch.
_TOKEN_COUNTS = ("EM", "num_valid_tokens")


class Pointer(NamedTuple):
    """Describes a tensor argument at compile time, when there is no tensor."""

    dtype: str
    is_under_2_gib: bool = True


class TileDescriptor(NamedTuple):
    """Describes a TMA descriptor, with which Hopper loads the weights one tile at a time."""

    dtype: str
    tile: tuple[int, ...]


@dataclass(frozen=True)
class ServerRecipe(AheadOfTime):
    """Says what to compile: one server's kernel, for one GEMM stage and one config."""

    server: MoeServer
    gfx: str
    arguments: dict[str, Any]
    """The kernel's arguments and the config's entries, by name."""
    option_names: tuple[str, ...]
    """The names in `arguments` that are options of Triton's compiler, such as `num_warps`."""

    @classmethod
    def of(
        cls, server: MoeServer, stage: MoeStage, device: Device, k: Any, config: Config
    ) -> "ServerRecipe":
        """Returns the recipe for `config`.

        `k` has the same values under our names: `k.block_n` is the config's `BLOCK_SIZE_N`.
        """
        arguments = _arguments_of_both_servers(server, stage, device) | config
        arguments |= server.specific_arguments(stage, device, k)
        if arguments.get("naive_block_assignment"):  # vLLM skips the sort
            arguments["sorted_token_ids_ptr"] = None
        if arguments.get("USE_TMA_B"):
            arguments["b_desc"] = TileDescriptor(stage.dtype, (1, k.block_n, k.block_k))
        if arguments.get("USE_GDC"):  # SGLang uses programmatic dependent launch
            config = config | {"launch_pdl": True}
        # A config's upper-case keys are kernel parameters, and its other keys are options.
        options = tuple(name for name in config if not name.isupper())
        return cls(server, device.gfx, arguments | config, options)

    @functools.cached_property
    def digest(self) -> str:
        return content_hash(self, kernel_hash(self.server))

    def options(self) -> dict[str, object]:
        return {name: self.arguments[name] for name in self.option_names}

    def source(self) -> Any:
        """Returns the kernel, specialised as Triton's JIT would specialise it for `arguments`."""
        import triton
        from triton.compiler import ASTSource

        is_amd = ARCHITECTURES[self.gfx].vendor == "amd"
        has_buffer_loads = is_amd and triton.knobs.amd.use_buffer_ops
        kernel, values = jit_kernel(self.server), self.values()
        signature, constants, attributes = {}, {}, {}
        for parameter in kernel.params:
            name, value = parameter.name, values[parameter.name]
            position = (parameter.num,)  # Triton keys a parameter's attributes by this tuple
            if name in _TOKEN_COUNTS:
                signature[name] = "i32"
            elif isinstance(value, TileDescriptor):
                element = element_type(value.dtype, self.gfx)
                signature[name] = f"tensordesc<{element}{list(value.tile)}>"
            elif isinstance(value, Pointer):
                signature[name] = "*" + element_type(value.dtype, self.gfx)
                # On AMD, Triton reads a tensor under 2 GiB with buffer loads.
                is_buffer = has_buffer_loads and value.is_under_2_gib
                attributes[position] = [ALIGNED, UNDER_2_GIB] if is_buffer else [ALIGNED]
            elif parameter.is_constexpr or value in (None, 1):
                signature[name], constants[name] = "constexpr", value
            else:
                signature[name] = "i32" if value < 2**31 else "i64"
                attributes[position] = [ALIGNED] if value % 16 == 0 else []
        return ASTSource(kernel, signature, constants, attributes)

    def values(self) -> dict[str, Any]:
        """Returns a value for each of the kernel's parameters, in order.

        Raises:
            TuneError: This release's kernel needs an argument that we do not know.
        """
        import triton.language as tl

        known = self.arguments | dict.fromkeys(_TOKEN_COUNTS)  # the counts are None until a launch
        known["compute_type"] = tl.dtype(known["compute_type"])
        values = {}
        for parameter in inspect.signature(jit_kernel(self.server).fn).parameters.values():
            if parameter.name not in known and parameter.default is parameter.empty:
                raise TuneError(
                    f"{self.server.title}'s kernel takes {parameter.name}, which tune does not "
                    f"know; {self.server.release_remedy}"
                )
            values[parameter.name] = known.get(parameter.name, parameter.default)
        return values

    def pack(self, kernel: Any) -> dict[str, object]:
        """Returns the files from which `_launcher` loads the compiled kernel, by file name."""
        from triton.compiler import make_backend

        binary_name = f"kernel.{make_backend(kernel.metadata.target).binary_ext}"
        metadata = json.dumps(kernel.metadata._asdict(), default=vars)
        return {binary_name: kernel.kernel, "kernel.json": metadata.encode()}

    def bind(self, build: Build, blocks: int) -> Callable[..., None]:
        """Returns a function that launches the kernel. It takes tensors and counts by name."""
        from triton.tools.tensor_descriptor import TensorDescriptor

        launcher, values = self._launcher(build, blocks), self.values()

        def call(**given: Any) -> None:
            descriptor = values.get("b_desc")
            if descriptor:
                given["b_desc"] = TensorDescriptor.from_tensor(given["b_ptr"], [*descriptor.tile])
            arguments = [given.get(name, value) for name, value in values.items()]
            launcher(*arguments)

        return call

    def _launcher(self, build: Build, blocks: int) -> Any:
        """Loads the build as Triton loads a cached kernel, and binds it to a grid of `blocks`."""
        import msgpack
        from triton.compiler import CompiledKernel

        with tempfile.TemporaryDirectory(prefix="tune-") as folder:
            files = {}
            for name, content in msgpack.unpackb(build.file.read_bytes()).items():
                files[name] = Path(folder, name)
                files[name].write_bytes(content)
            return CompiledKernel(self.source(), files, self.digest)[blocks, 1, 1]


@functools.cache
def jit_kernel(server: MoeServer) -> Any:
    """Returns the server's `fused_moe_kernel`, without importing the server."""
    import triton
    import triton.language as tl

    names = ["write_zeros_to_output", "fused_moe_kernel"]
    functions = load_functions(server.path(server.kernel_file), names, triton=triton, tl=tl)
    return functions["fused_moe_kernel"]


@functools.cache
def kernel_hash(server: MoeServer) -> str:
    return content_hash(source_text(server.path(server.kernel_file)))


def _arguments_of_both_servers(
    server: MoeServer, stage: MoeStage, device: Device
) -> dict[str, Any]:
    """Returns the arguments that both servers' kernels take under the same names."""
    p, pairs = stage, stage.tokens * stage.topk
    row_stride = server.weight_row_stride(stage, device)
    # Stage 1 reads a row for each token, and stage 2 a row for each (token, expert) pair.
    a_rows = p.tokens if p.stage == 1 else pairs

    def pointer(dtype: str, elements: int) -> Pointer:
        return Pointer(dtype, elements * dtypes.BYTES[dtype] < MAX_BUFFER_BYTES)

    is_scaled, scale_block = p.scheme.is_scaled, p.scheme.block_k or 0
    scale_rows = scale_columns = 0
    if is_scaled:
        _, scales_shape = p.weight_shapes(p.stage)
        _experts, scale_rows, scale_columns = scales_shape
    return {
        "a_ptr": pointer(p.dtype, a_rows * p.K),
        "b_ptr": pointer(p.dtype, p.local_experts * p.N * row_stride),
        "c_ptr": pointer(p.out_dtype, pairs * p.N),
        "a_desc": None,
        "b_desc": None,
        "a_scale_ptr": Pointer("fp32") if is_scaled else None,
        "b_scale_ptr": Pointer("fp32") if is_scaled else None,
        "topk_weights_ptr": Pointer("fp32"),
        "sorted_token_ids_ptr": Pointer("int32"),
        "expert_ids_ptr": Pointer("int32"),
        "num_tokens_post_padded_ptr": Pointer("int32"),
        "N": p.N,
        "K": p.K,
        # A stride's name has its tensor and then its dimension, so `stride_bse` steps through b's
        # scales (`bs`) by expert (`e`). `a` is the activations, `b` the weights and `c` the result.
        "stride_am": p.K,
        "stride_ak": 1,
        "stride_be": p.N * row_stride,
        "stride_bn": row_stride,
        "stride_bk": 1,
        "stride_cm": p.N,
        "stride_cn": 1,
        "stride_asm": scale_columns,
        "stride_ask": int(is_scaled),
        "stride_bse": scale_rows * scale_columns,
        "stride_bsn": scale_columns,
        "stride_bsk": int(is_scaled),
        "group_n": scale_block,
        "group_k": scale_block,
        "MUL_ROUTED_WEIGHT": p.stage == 2,
        "top_k": p.topk if p.stage == 1 else 1,
        "compute_type": p.out_dtype,
        "use_fp8_w8a8": is_scaled,
        "use_int8_w8a8": False,
        "use_int8_w8a16": False,
        "per_channel_quant": p.scheme == FP8_ROWWISE,
    }
