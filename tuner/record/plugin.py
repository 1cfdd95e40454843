"""Records calls as a plugin, which vLLM and SGLang load in each process under `tune record`.

The server's Python may lack `tuner`, so this file imports nothing from that package. The plugin
only describes calls, as lines of JSON, and `tuner.shapes.recordings` turns those lines into shapes.
A line has the call's `route`, which is the name of its op or kernel, and its arguments. If the op
looked up a tuned kernel, the line's `row` says what it found.

A call is observed where it leaves the server's code, because the following three places change
least from one release to the next:

- torch's ops and the servers' compiled ops, in torch's dispatcher. Code that `torch.compile`
  generates also goes through the dispatcher.
- AITER's ops, at the point where they look up their row.
- Triton kernels, at their launch.

Graph capture runs these hooks once for each batch size, and a graph's replay runs no hook.
"""

import functools
import importlib.abc
import importlib.util
import inspect
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

FILE_VARIABLE = "TUNE_RECORDING"

_TORCH_OPS = (
    "mm",
    "addmm",
    "_addmm_activation",
    "bmm",
    "baddbmm",
    "_int_mm",
    "_scaled_mm",
    "_scaled_mm_v2",
    "_grouped_mm",
    "_scaled_grouped_mm",
)
# The ops that other libraries register with torch, by namespace. `_C` and `_rocm_C` are vLLM's.
_OTHER_OPS = {
    "_rocm_C": ("wvSplitK", "wvSplitKrc", "wvSplitKQ", "LLMM1"),
    "_C": ("cutlass_scaled_mm",),
    "sgl_kernel": ("fp8_scaled_mm",),
    "aiter": ("hipb_mm",),
    "tuner": ("gemm", "moe"),
}
# The functions that look up a row in each of AITER's modules, under their names in every release.
_AITER_LOOKUPS = {
    "aiter.ops.gemm_op_a8w8": (
        "get_CKGEMM_config",
        "get_GEMM_config_with_quant_type",
        "get_bpreshuffle_GEMM_config",
    ),
    "aiter.ops.gemm_op_a4w4": ("get_GEMM_config",),
    "aiter.ops.batched_gemm_op_a8w8": ("get_CKBatchedGEMM_config",),
    "aiter.ops.batched_gemm_op_bf16": ("get_CKBatchedGEMM_config",),
    "aiter.tuned_gemm": ("get_GEMM_A16W16_config",),
    "aiter.fused_moe": ("get_2stage_cfgs",),
}
# The modules in which each server reads the JSON file of its Triton MoE kernel.
_MOE_FILE_READERS = (
    "vllm.model_executor.layers.fused_moe.fused_moe",
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config",
)
# Matches names with gemm, matmul, fused_moe_kernel, or the word mm or bmm, but not with "reduce".
_TRITON_GEMM_NAME = re.compile(r"(?!.*reduce).*(gemm|matmul|fused_moe_kernel|(^|_)b?mm(_|$))")
# A Triton kernel's tensors are recorded, and also its arguments with these names.
_TRITON_SIZES = ("M", "N", "K", "top_k", "num_valid_tokens")

# A registration with torch's dispatcher lasts only as long as its library object.
_libraries: list[Any] = []


def start() -> None:
    """Starts recording in this process. Both servers call this function as a plugin."""
    if _libraries:  # this process is already recording
        return
    recorder = CallRecorder(Path(os.environ[FILE_VARIABLE]))
    _watch_ops(recorder)
    patches: dict[str, Callable[[ModuleType], None]] = {}
    for name in _AITER_LOOKUPS:
        patches[name] = functools.partial(_watch_aiter, recorder)
    for name in _MOE_FILE_READERS:
        patches[name] = functools.partial(_watch_moe_files, recorder)
    patches["triton.runtime.jit"] = functools.partial(_watch_triton, recorder)
    # Each module is patched when the server imports it. Importing AITER here would start the GPU's
    # runtime in processes that later fork.
    sys.meta_path.insert(0, _PatchOnImport(patches))
    for name, patch in patches.items():
        if name in sys.modules:
            patch(sys.modules[name])


class CallRecorder:
    """Appends a line to the recording for each call with a new signature or a new weight.

    Every line is written immediately, so a server that is killed loses nothing.
    """

    def __init__(self, path: Path) -> None:
        self.op_functions: set[CodeType] = {_redispatch.__code__}
        """The code objects of the functions that run a recorded op: `_redispatch`, and AITER's ops.

        An AITER op may call `aten::mm`, which must not be recorded as a second GEMM. So a call is
        skipped if one of these functions is on its stack.
        """
        self.thread = threading.local()
        """`thread.has_moe_file` says whether the last Triton MoE lookup found a tuned file."""
        self._path = path
        self._seen: set[object] = set()
        self._tunable_op_rows: set[tuple[str, ...]] = set()
        self._has_named_gpu = False

    def add(
        self,
        route: str,
        arguments: Mapping[str, Any],
        caller: FrameType | None,
        **lookup_result: Any,
    ) -> None:
        """Records a call, unless it is part of another op or `torch.compile` is only tracing it.

        Args:
            caller: The frame from which to search the stack for an enclosing op.
            lookup_result: Further fields for the line, such as the `row` that the op found.
        """
        import torch

        try:
            is_tracing = torch._guards.TracingContext.try_get() is not None
            if is_tracing or any(frame.f_code in self.op_functions for frame in _frames(caller)):
                return
            # A server's parameters are tensor subclasses. Without this, reading any attribute of a
            # parameter would run the subclass's `__torch_function__`.
            with torch._C.DisableTorchFunction():
                self._write_if_new(route, arguments, lookup_result)
        except Exception as error:  # A fault of the recorder must never stop the server.
            if self._is_new(("error", route)):
                logging.getLogger(__name__).exception("tune could not record a call of %s", route)
                self._write({"route": route, "error": repr(error)})

    def _write_if_new(
        self, route: str, arguments: Mapping[str, Any], lookup_result: Mapping[str, Any]
    ) -> None:
        import torch

        matrices = [arg for arg in arguments.values() if torch.is_tensor(arg) and arg.dim() > 1]
        if not matrices:
            return
        # The arguments are stored as a list of pairs, because their positions identify them later.
        described = [(name, _describe(value)) for name, value in arguments.items()]
        call = {"route": route, "arguments": described, **lookup_result}
        # Each layer has its own weights, so the addresses show how many layers have this shape.
        weight_address = _weight_argument(route, arguments, matrices).data_ptr()
        is_new_call = self._is_new(repr(call))
        is_new_weight = self._is_new((route, weight_address))
        if is_new_call or is_new_weight:
            self._write_gpu_and_tunableop_rows()
            self._write({**call, "weight": weight_address, "device": matrices[0].device.type})

    def _write_gpu_and_tunableop_rows(self) -> None:
        """Records the GPU once, and any rows that TunableOp has newly loaded or tuned."""
        import torch

        if not torch.cuda.is_available():
            return
        if not self._has_named_gpu:
            self._has_named_gpu = True
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            if torch.version.hip:
                gfx = gpu.gcnArchName.split(":")[0]  # as in gfx942:sramecc+:xnack-
            else:
                gfx = f"sm{gpu.major}{gpu.minor}"
            self._write(
                {"gpu": {"name": gpu.name, "gfx": gfx, "cu_num": gpu.multi_processor_count}}
            )
        if torch.backends.cuda.is_built() and torch.cuda.tunable.is_enabled():
            results: Any = torch.cuda.tunable.get_results()
            # A result is an operator, its sizes, the chosen solution, and a time that is not kept.
            rows = {tuple(result[:3]) for result in results}
            for row in rows - self._tunable_op_rows:
                self._tunable_op_rows.add(row)
                self._write({"tunableop": row})

    def _is_new(self, key: object) -> bool:
        """Returns True the first time that it is given `key`."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _write(self, record: Mapping[str, Any]) -> None:
        line = json.dumps({"pid": os.getpid(), **record}, separators=(",", ":")) + "\n"
        try:
            # One unbuffered write in append mode keeps the lines of all ranks whole.
            with self._path.open("ab", buffering=0) as file:
                file.write(line.encode())
        except OSError as error:
            if self._is_new("unwritable"):
                logging.getLogger(__name__).error("tune's recording is incomplete: %s", error)


def _describe(value: Any) -> Any:
    """Returns an argument in a form that JSON can store. A tensor's values are left out."""
    import torch

    if torch.is_tensor(value):
        return {"dims": list(value.shape), "type": str(value.dtype), "strides": value.stride()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float) else str(value)


def _weight_argument(route: str, arguments: Mapping[str, Any], matrices: Sequence[Any]) -> Any:
    """Returns the call's weights. Most ops take them as their second matrix."""
    for name in ("mat2", "batch2", "b", "b_ptr"):
        if name in arguments:
            return arguments[name]
    # vLLM's skinny GEMMs for ROCm take the weights first, except for `wvSplitKrc`.
    takes_weights_first = route.startswith("_rocm_C::") and not route.endswith("wvSplitKrc")
    if takes_weights_first or len(matrices) == 1:
        return matrices[0]
    return matrices[1]


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields `frame`, and then the frames of its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def _never_compiled(function: Callable[..., Any]) -> Any:
    """Keeps `torch.compile` from tracing a hook that runs between two of its graphs."""
    import torch

    return torch.compiler.disable(function)


def _watch_ops(recorder: CallRecorder) -> None:
    """Hooks each op at `BackendSelect`, the last dispatch key that a call passes before its kernel.

    The server's libraries need not be loaded yet, because torch's dispatcher accepts a hook for an
    op that is only defined later.
    """
    import torch

    aten_overloads = []
    for name in _TORCH_OPS:
        if hasattr(torch.ops.aten, name):
            for overload in getattr(torch.ops.aten, name).overloads():
                aten_overloads.append(f"{name}.{overload}".removesuffix(".default"))
    for namespace, names in {"aten": aten_overloads, **_OTHER_OPS}.items():
        library = torch.library.Library(namespace, "IMPL")
        _libraries.append(library)
        for name in names:
            hook = _op_hook(recorder, namespace, name)
            library.impl(name, hook, "BackendSelect", with_keyset=True)


def _op_hook(recorder: CallRecorder, namespace: str, name: str) -> Any:
    """Returns a dispatcher kernel that runs the real op, and then records the call."""
    import torch

    op_name, _, overload = name.partition(".")

    def hook(keys: Any, *args: Any, **kwargs: Any) -> Any:
        overloads = getattr(getattr(torch.ops, namespace), op_name)
        op = getattr(overloads, overload or "default")
        later_keys = keys.remove(torch._C.DispatchKey.BackendSelect)
        result = _redispatch(op, later_keys, args, kwargs)
        names = [argument.name for argument in op._schema.arguments]
        # Omitted arguments are recorded as None, so that every argument keeps its position.
        arguments: dict[str, Any] = dict.fromkeys(names)
        arguments.update(zip(names, args, strict=False))
        arguments.update(kwargs)
        recorder.add(f"{namespace}::{op_name}", arguments, inspect.currentframe())
        return result

    return _never_compiled(hook)


def _redispatch(op: Any, keys: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs the op. This function's frame tells the recorder to skip any op nested in the call."""
    return op.redispatch(keys, *args, **kwargs)


def _watch_aiter(recorder: CallRecorder, module: ModuleType) -> None:
    """Replaces the lookup functions in one of AITER's modules with hooks."""
    listener = None
    if module.__name__ == "aiter.fused_moe":
        listener = _MoeLogListener(module.logger)
        vars(module)["logger"] = listener
    for name in _AITER_LOOKUPS[module.__name__]:
        if hasattr(module, name):
            setattr(module, name, _lookup_hook(recorder, module, getattr(module, name), listener))


class _MoeLogListener:
    """Wraps the logger of `aiter.fused_moe`, and keeps the last line about a lookup.

    AITER's MoE lookup does not return the key or the row that it used. Only its log line has both.
    """

    def __init__(self, logger: logging.Logger) -> None:
        self.line = ""
        self._logger = logger

    def info(self, message: object, *args: object, **kwargs: Any) -> None:
        if str(message).startswith("[fused_moe] using"):
            self.line = str(message)
        self._logger.info(message, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)


def _lookup_hook(
    recorder: CallRecorder, module: ModuleType, lookup: Any, listener: _MoeLogListener | None
) -> Any:
    """Returns a wrapper of AITER's `lookup` that records the calling op, its key and its row.

    `listener` is given only for the MoE lookup, whose row has to be read from AITER's log.
    """
    signature = inspect.signature(lookup)
    # AITER caches the MoE lookup and logs each key only the first time, so the lines are kept here.
    log_line_by_key: dict[str, str] = {}

    def hook(*args: Any, **kwargs: Any) -> Any:
        config = lookup(*args, **kwargs)
        lookup_arguments = signature.bind(*args, **kwargs).arguments
        key = {name: _describe(value) for name, value in lookup_arguments.items()}
        lookup_result: dict[str, Any] = {"key": key}
        if listener:
            line = log_line_by_key.setdefault(repr(key), listener.line)
            lookup_result |= {"logged": line, "row": _moe_row(line)}
        else:
            lookup_result["row"] = _gemm_row(config)
        # The lookup is not given the call's tensors, so they are read from the frame of the op that
        # called it. There is no such frame if vLLM itself searches for rows while it loads a model.
        op_frame = _innermost_frame_in(module)
        if op_frame:
            recorder.op_functions.add(op_frame.f_code)
            route = f"{module.__name__}.{op_frame.f_code.co_name}"
            recorder.add(route, _tensor_arguments(op_frame), op_frame.f_back, **lookup_result)
        return config

    return _disguised_as(lookup, _never_compiled(hook))


def _innermost_frame_in(module: ModuleType) -> FrameType | None:
    """Returns the frame of the innermost running function that `module` defines, if any."""
    for frame in _frames(inspect.currentframe()):
        if frame.f_globals is vars(module):
            return frame
    return None


def _tensor_arguments(frame: FrameType) -> dict[str, Any]:
    """Returns the arguments of a running function that are tensors or dtypes, by name."""
    import torch

    parameter_names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    arguments = {}
    for name in parameter_names:
        value = frame.f_locals.get(name)
        if isinstance(value, torch.Tensor | torch.dtype):
            arguments[name] = value
    return arguments


def _gemm_row(config: Mapping[str, Any] | None) -> str | bool:
    """Returns the name of the kernel in the row that a GEMM lookup found.

    It returns True if the row names no kernel, and False if the lookup found no row.
    """
    # Without a row, the bf16 lookup makes up a default config, which has no time (`us`).
    if not config or "us" not in config:
        return False
    for name in (config.get("kernelName"), config.get("libtype")):
        if name and isinstance(name, str):
            return name
    return True


def _moe_row(line: str) -> str | bool:
    """Returns the kernels in AITER's log line, True if it names none, or False for no row."""
    if not line or " default for " in line:
        return False
    return " + ".join(re.findall(r"kernelName\d='([^']+)'", line)) or True


def _watch_moe_files(recorder: CallRecorder, module: ModuleType) -> None:
    """Hooks the server's `get_moe_configs`, to learn whether a Triton MoE has a tuned file."""
    read_file = vars(module).get("get_moe_configs")
    if not read_file:
        return

    def hook(*args: Any, **kwargs: Any) -> Any:
        configs = read_file(*args, **kwargs)
        if not kwargs.get("down_moe"):  # SGLang's second file is optional
            recorder.thread.has_moe_file = bool(configs)
        return configs

    vars(module)["get_moe_configs"] = _disguised_as(read_file, hook)


def _disguised_as(original: Any, hook: Any) -> Any:
    """Returns `hook` with the name and the cache methods of the function that it replaces."""
    for name in ("cache_clear", "cache_info"):
        if hasattr(original, name):
            setattr(hook, name, getattr(original, name))
    return functools.update_wrapper(hook, original)


def _watch_triton(recorder: CallRecorder, module: ModuleType) -> None:
    """Hooks every Triton launch, and records the kernels whose names suggest a GEMM or a MoE."""
    import torch

    launch = module.JITFunction.run

    def hook(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name = kernel.fn.__name__
        if _is_gemm_kernel(name) and not kwargs.get("warmup"):
            all_arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            arguments = {
                parameter: value
                for parameter, value in all_arguments.items()
                if torch.is_tensor(value) or parameter in _TRITON_SIZES
            }
            lookup_result = {}
            if name.startswith("fused_moe_kernel"):  # `_watch_moe_files` has set `has_moe_file`
                lookup_result["row"] = getattr(recorder.thread, "has_moe_file", None)
            recorder.add(f"triton::{name}", arguments, inspect.currentframe(), **lookup_result)
        return launch(kernel, *args, **kwargs)

    module.JITFunction.run = _never_compiled(hook)


@functools.cache
def _is_gemm_kernel(kernel_name: str) -> bool:
    return bool(_TRITON_GEMM_NAME.match(kernel_name))


class _PatchOnImport(importlib.abc.MetaPathFinder):
    """Patches each module in `patches` as soon as it has been imported."""

    def __init__(self, patches: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._patches = patches
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self._patches or name in self._finding:
            return None
        # `importlib.util.find_spec` asks this finder again, and `_finding` stops that recursion.
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patches[name](module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec
