"""Records calls as a plugin, which vLLM and SGLang load in each process under `tune record`.

The server's Python may not have `tuner` installed, so this file imports nothing from it. It only
describes calls, as lines of JSON. `tuner.shapes.recordings` turns those lines into shapes.

A call is observed where it leaves the server's code, because those places change least from one
release to the next:

- torch's ops and the servers' compiled ops, in torch's dispatcher. Code that `torch.compile`
  generates calls them there too.
- AITER's ops, at the point where they look up their row.
- Triton kernels, at their launch.

Graph capture runs this Python once for each size, and a graph's replay runs none of it.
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
    *("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "_int_mm"),
    *("_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm"),
)
_OTHER_OPS = {
    "_rocm_C": ("wvSplitK", "wvSplitKrc", "wvSplitKQ", "LLMM1"),
    "_C": ("cutlass_scaled_mm",),
    "sgl_kernel": ("fp8_scaled_mm",),
    "aiter": ("hipb_mm",),
    "tuner": ("gemm", "moe"),
}
# Each module's lookups, under every name that they have had.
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
_TRITON_PRODUCT = re.compile(r"(?!.*reduce).*(gemm|matmul|fused_moe_kernel|(^|_)b?mm(_|$))")
_TRITON_SIZES = ("M", "N", "K", "top_k", "num_valid_tokens")

# A registration with torch's dispatcher lasts only as long as its library object.
_libraries: list[Any] = []


def start() -> None:
    """Starts recording in this process. Both servers call this function as a plugin."""
    if _libraries:
        return
    recorder = CallRecorder(Path(os.environ[FILE_VARIABLE]))
    _watch_ops(recorder)
    patches: dict[str, Callable[[ModuleType], None]] = {
        **dict.fromkeys(_AITER_LOOKUPS, functools.partial(_watch_aiter, recorder)),
        **dict.fromkeys(_MOE_FILE_READERS, functools.partial(_watch_moe_files, recorder)),
        "triton.runtime.jit": functools.partial(_watch_triton, recorder),
    }
    # Importing AITER here would start the GPU's runtime in processes that later fork.
    sys.meta_path.insert(0, _PatchOnImport(patches))
    for name, patch in patches.items():
        if name in sys.modules:
            patch(sys.modules[name])


class CallRecorder:
    """Appends a line to the recording for each call with a new signature or a new weight.

    Every line is written at once, so a server that is killed loses nothing.
    """

    def __init__(self, path: Path) -> None:
        self.outer_code: set[CodeType] = {_redispatch.__code__}
        """The functions whose calls are recorded. Calls nested inside them are not recorded."""
        self.thread = threading.local()
        self._path = path
        self._seen: set[object] = set()
        self._tunable_op_rows: set[tuple[str, ...]] = set()
        self._has_named_gpu = False

    def add(
        self, route: str, arguments: Mapping[str, Any], caller: FrameType | None, **answer: Any
    ) -> None:
        """Records a call, unless it is part of another call or of a compilation."""
        import torch

        if torch._guards.TracingContext.try_get() is not None:
            return
        if any(frame.f_code in self.outer_code for frame in _frames(caller)):
            return
        try:
            # A server's parameters are subclasses whose every attribute would run Python code.
            with torch._C.DisableTorchFunction():
                self._add(route, arguments, answer)
        except Exception as error:  # A fault of the recorder must never stop the server.
            if self._is_new(("error", route)):
                logging.getLogger(__name__).exception("tune could not record a call of %s", route)
                self._write({"route": route, "error": repr(error)})

    def _add(self, route: str, arguments: Mapping[str, Any], answer: Mapping[str, Any]) -> None:
        import torch

        matrices = [a for a in arguments.values() if torch.is_tensor(a) and a.dim() > 1]
        if not matrices:
            return
        # The reader relies on the arguments' order, which the keys of a JSON object do not keep.
        described = [(name, _describe(value)) for name, value in arguments.items()]
        call = {"route": route, "arguments": described, **answer}
        # The number of distinct weights tells the reader how many layers have this shape.
        weight = _weight(route, arguments, matrices).data_ptr()
        is_new_call, is_new_weight = self._is_new(repr(call)), self._is_new((route, weight))
        if is_new_call or is_new_weight:
            self._describe_process()
            self._write({**call, "weight": weight, "device": matrices[0].device.type})

    def _describe_process(self) -> None:
        """Records the GPU, and the rows that TunableOp has loaded or tuned since the last line."""
        import torch

        if not torch.cuda.is_available():
            return
        if not self._has_named_gpu:
            self._has_named_gpu = True
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            gfx = (
                gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
            )
            self._write(
                {"gpu": {"name": gpu.name, "gfx": gfx, "cu_num": gpu.multi_processor_count}}
            )
        if torch.backends.cuda.is_built() and torch.cuda.tunable.is_enabled():
            results: Any = torch.cuda.tunable.get_results()
            for row in {tuple(result[:3]) for result in results} - self._tunable_op_rows:
                self._tunable_op_rows.add(row)
                self._write({"tunableop": row})

    def _is_new(self, key: object) -> bool:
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
    import torch

    if torch.is_tensor(value):
        return {"dims": list(value.shape), "type": str(value.dtype), "strides": value.stride()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float) else str(value)


def _weight(route: str, arguments: Mapping[str, Any], matrices: Sequence[Any]) -> Any:
    """Returns the call's weights. Most ops take them as their second matrix."""
    for name in ("mat2", "batch2", "b", "b_ptr"):
        if name in arguments:
            return arguments[name]
    is_first = route.startswith("_rocm_C::") and not route.endswith("wvSplitKrc")
    return matrices[0] if is_first else matrices[:2][-1]


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _never_compiled(function: Callable[..., Any]) -> Any:
    """Keeps `torch.compile` from tracing a hook that runs between two of its graphs."""
    import torch

    return torch.compiler.disable(function)


def _watch_ops(recorder: CallRecorder) -> None:
    """Hooks each op at `BackendSelect`, the last key that every call passes before its kernel.

    The dispatcher accepts a kernel for an op that a library will only define later.
    """
    import torch

    aten = [
        f"{name}.{overload}".removesuffix(".default")
        for name in _TORCH_OPS
        if hasattr(torch.ops.aten, name)
        for overload in getattr(torch.ops.aten, name).overloads()
    ]
    for namespace, names in {"aten": aten, **_OTHER_OPS}.items():
        library = torch.library.Library(namespace, "IMPL")
        _libraries.append(library)
        for name in names:
            hook = _op_hook(recorder, namespace, name)
            library.impl(name, hook, "BackendSelect", with_keyset=True)


def _op_hook(recorder: CallRecorder, namespace: str, name: str) -> Any:
    import torch

    op_name, _, overload = name.partition(".")

    def hook(keys: Any, *args: Any, **kwargs: Any) -> Any:
        op = getattr(getattr(getattr(torch.ops, namespace), op_name), overload or "default")
        result = _redispatch(op, keys.remove(torch._C.DispatchKey.BackendSelect), args, kwargs)
        names = [argument.name for argument in op._schema.arguments]
        arguments = dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs
        recorder.add(f"{namespace}::{op_name}", arguments, inspect.currentframe())
        return result

    return _never_compiled(hook)


def _redispatch(op: Any, keys: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return op.redispatch(keys, *args, **kwargs)


def _watch_aiter(recorder: CallRecorder, module: ModuleType) -> None:
    listener = _MoeLogListener(module.logger) if module.__name__ == "aiter.fused_moe" else None
    if listener:
        vars(module)["logger"] = listener
    for name in _AITER_LOOKUPS[module.__name__]:
        if hasattr(module, name):
            setattr(module, name, _lookup_hook(recorder, module, getattr(module, name), listener))


class _MoeLogListener:
    """Stands in for the logger of `aiter.fused_moe`, and keeps the last line about a lookup.

    That lookup returns neither its key nor its row. Only its log line has them.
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
    import torch

    signature = inspect.signature(lookup)
    # AITER caches the MoE lookup, and so logs each key only the first time.
    moe_lines: dict[str, str] = {}

    def hook(*args: Any, **kwargs: Any) -> Any:
        found = lookup(*args, **kwargs)
        key = {name: _describe(v) for name, v in signature.bind(*args, **kwargs).arguments.items()}
        answer: dict[str, Any] = {"key": key}
        if listener:
            line = moe_lines.setdefault(repr(key), listener.line)
            answer |= {"logged": line, "row": _moe_row(line)}
        else:
            answer["row"] = _gemm_row(found)
        # The innermost frame in AITER's module is the op that made this lookup.
        in_module = (f for f in _frames(inspect.currentframe()) if f.f_globals is vars(module))
        # A lookup from outside AITER, such as vLLM's search for rows at load, is not a call.
        if op := next(in_module, None):
            recorder.outer_code.add(op.f_code)
            arguments = {
                name: value
                for name in op.f_code.co_varnames[: op.f_code.co_argcount]
                if isinstance(value := op.f_locals.get(name), torch.Tensor | torch.dtype)
            }
            recorder.add(f"{module.__name__}.{op.f_code.co_name}", arguments, op.f_back, **answer)
        return found

    return _like(lookup, _never_compiled(hook))


def _gemm_row(config: Mapping[str, Any] | None) -> str | bool:
    """Returns the kernel of the row that a lookup found, True if unnamed, or False for no row.

    The bf16 lookup makes up a default config, which we recognise by its missing time.
    """
    if not config or "us" not in config:
        return False
    names = (config.get("kernelName"), config.get("libtype"))
    return next((name for name in names if name and isinstance(name, str)), True)


def _moe_row(line: str) -> str | bool:
    """Returns the row's kernels, or False if the line says that AITER used its default."""
    if not line or " default for " in line:
        return False
    return " + ".join(re.findall(r"kernelName\d='([^']+)'", line)) or True


def _watch_moe_files(recorder: CallRecorder, module: ModuleType) -> None:
    read_file = vars(module).get("get_moe_configs")
    if not read_file:
        return

    def hook(*args: Any, **kwargs: Any) -> Any:
        configs = read_file(*args, **kwargs)
        if not kwargs.get("down_moe"):  # SGLang's second file is optional
            recorder.thread.has_moe_file = bool(configs)
        return configs

    vars(module)["get_moe_configs"] = _like(read_file, hook)


def _like(original: Any, hook: Any) -> Any:
    """Copies the name and the cache methods of `original` to the hook that replaces it."""
    for name in ("cache_clear", "cache_info"):
        if hasattr(original, name):
            setattr(hook, name, getattr(original, name))
    return functools.update_wrapper(hook, original)


def _watch_triton(recorder: CallRecorder, module: ModuleType) -> None:
    import torch

    launch = module.JITFunction.run

    def hook(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name = kernel.fn.__name__
        if _is_product(name) and not kwargs.get("warmup"):
            given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            arguments = {n: v for n, v in given.items() if torch.is_tensor(v) or n in _TRITON_SIZES}
            answer = {}
            if name.startswith("fused_moe_kernel"):
                answer["row"] = getattr(recorder.thread, "has_moe_file", None)
            recorder.add(f"triton::{name}", arguments, inspect.currentframe(), **answer)
        return launch(kernel, *args, **kwargs)

    module.JITFunction.run = _never_compiled(hook)


@functools.cache
def _is_product(kernel_name: str) -> bool:
    return bool(_TRITON_PRODUCT.match(kernel_name))


class _PatchOnImport(importlib.abc.MetaPathFinder):
    """Patches each module in `patches` as soon as it has been imported."""

    def __init__(self, patches: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._patches = patches
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self._patches or name in self._finding:
            return None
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
