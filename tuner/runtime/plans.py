"""Caches the kernel launch for each kind of call, and has the argument checks that all ops share.

`tuner.gemm`, `tuner.moe` and the other dispatched ops all end in `run`. A plan is the launch that
was chosen for one combination of tensor shapes, types, device and options. The first such call
checks its arguments and asks a `Dispatcher` for the kernel. Every later call costs only one
dictionary look-up before the launch.
"""

import numbers
import os
import threading
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling

from tuner import dtypes, paths
from tuner.errors import TuneError
from tuner.gpu.device import Gpu
from tuner.ops.problem import Problem
from tuner.runtime.dispatcher import Dispatcher

ALIGNMENT = 16  # kernels load 16 bytes at a time
MAX_PLANS = 2**16  # bounds the cache, as a server may see any number of distinct lengths

ARGUMENT_ERRORS = (AttributeError, RuntimeError, TypeError, ValueError)
"""The errors that an argument of the wrong type may cause, somewhere inside a call."""
# An argument that is declared as `float` may be any real number, such as an int, and so on.
_ALSO_ACCEPTED = {bool: numbers.Integral, int: numbers.Integral, float: numbers.Real}

Describe = Callable[..., Problem]
"""`describe(gfx, *tensors, *options)` gives the problem, or raises `TuneError`."""

_Plan = tuple[Callable[..., Any], Gpu]
"""A launch and its GPU. It is a plain tuple, because a named one is slower to unpack."""

_plans: dict[tuple[object, ...], _Plan] = {}
_dispatchers: dict[tuple[torch.device, str | None], Dispatcher] = {}
_settings: dict[str, Any] = {}
_lock = threading.Lock()
"""Guards the three dictionaries above. It is never held while a kernel is compiled or checked."""


def configure(
    results: str | os.PathLike[str] | None = None, miss_log: str | os.PathLike[str] | None = None
) -> None:
    """Sets where later calls find their tables and log their misses, and reads the tables afresh.

    Each call replaces both settings.

    Args:
        results: The folder that `tune` wrote to. Default: `TUNE_RESULTS`, else `./results`.
        miss_log: A file that gets a line for each shape still to be tuned, for `tune run FILE`.
            Default: `TUNE_MISS_LOG`, else no file.

    Raises:
        TuneError: If `results` is not a folder.
    """
    paths.results_dir(results, must_exist=True)
    with _lock:
        _settings.update(results=results, miss_log=miss_log)
        _plans.clear()
        _dispatchers.clear()


def needs_op(*tensors: torch.Tensor | None) -> bool:
    """Returns whether a call must go through its registered torch op, which is slower.

    The op is needed under `torch.compile` and the profiler, which would not see a direct launch. It
    is also needed if a tensor requires a gradient, which a direct launch would lose silently.
    """
    if is_compiling() or _is_profiled():
        return True
    if is_grad_enabled():
        for tensor in tensors:  # `any` and torch's own function both take twice as long
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def run(
    describe: Describe,
    tensors: Sequence[Any],
    options: tuple[object, ...],
    deterministic: bool,
    results: str | None,
    is_ragged: bool = False,
) -> Any:
    """Launches the kernel for these tensors. The first call with a new key chooses and loads it.

    Args:
        describe: Checks the arguments and returns their problem. It runs only for a new key.
        tensors: The kernel's inputs, with None for an absent input.
        options: The call's other arguments, for `describe`. They are part of the key.
        deterministic: Whether to use only kernels that give the same bits on every call.
        results: The tables' folder, if the call names one.
        is_ragged: Leaves the tensors' first dimensions out of the key, as for packed sequences. The
            lengths that choose the kernel must then be in `options`.
    """
    # Turn autocast off, because it would change the types in torch's kernels but not in ours.
    if _autocast_is_on():
        with torch._C._DisableAutocast():
            return run(describe, tensors, options, deterministic, results, is_ragged)
    first = tensors[0]
    deterministic = deterministic or _determinism_is_on()
    key_parts = [describe, options, deterministic, results]
    is_dense = True  # whether every tensor is contiguous and aligned
    for tensor in tensors:
        if tensor is None:
            key_parts.append(None)
            continue
        key_parts.append(tensor.shape[1:] if is_ragged else tensor.shape)
        key_parts.append(tensor.dtype)
        key_parts.append(tensor.get_device())
        is_dense = is_dense and tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT
    key = tuple(key_parts)
    plan = _plans.get(key)
    if plan is None:
        plan = _make_plan(key, describe, tensors, options, deterministic, results)
    launch, gpu = plan
    if not is_dense:
        tensors = [None if tensor is None else _dense(tensor) for tensor in tensors]
    # A launch allocates its result by calling its first argument.
    if gpu.current_index() == gpu.index:
        return launch(first.new_empty, *tensors)
    with gpu.selected():
        return launch(first.new_empty, *tensors)


def require_argument_types(function: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """Raises `TuneError` for an argument that is not of the type that `function` declares.

    Call it with the `locals()` of a call that has already failed, so that successful calls do not
    pay for the check.
    """
    for name, hint in typing.get_type_hints(function).items():
        if name not in given:
            continue
        # The hint `str | os.PathLike[str]` has two members, whose classes are `str` and `PathLike`.
        members = typing.get_args(hint) or [hint]
        classes = [typing.get_origin(member) or member for member in members]
        accepted = tuple(_ALSO_ACCEPTED.get(cls, cls) for cls in classes)
        if isinstance(given[name], accepted):
            continue
        expected = classes[0]
        message = f"got {_value_in_words(given[name])} for a {expected.__name__.lower()}"
        if expected is torch.Tensor:
            message += "; give a torch tensor on the GPU"
        raise TuneError(f"tuner.{function.__name__}: {name}: {message}") from None


def _value_in_words(value: object) -> str:
    """Returns a simple value's repr, or else words such as `a numpy.ndarray` or `a list`."""
    if isinstance(value, numbers.Real | str | None):
        return f"{value!r:.80}"
    return f"a {type(value).__module__}.{type(value).__name__}".replace("builtins.", "")


def refuse_shuffled(name: str) -> NoReturn:
    """Raises the error for shuffled weights that were passed without `preshuffled=True`."""
    raise TuneError(
        f"{name} was shuffled by shuffle_weight; pass preshuffled=True, "
        f"or {name}.clone() if it has since been overwritten with plain weights"
    )


def can_read(tensor: torch.Tensor) -> bool:
    """Returns whether the host may read a tensor's values, which a graph capture forbids."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def open_gpu(where: torch.device) -> Gpu:
    if where.type != "cuda":
        raise TuneError(f"the tensors are on '{where}'; move them to a GPU")
    return Gpu(where.index)


def dtype_name(dtype: torch.dtype, gfx: str, what: str) -> str:
    """Returns the tables' name for a torch type, such as `fp8`. `what` names the tensor in errors.

    Raises:
        TuneError: The type is unknown, or is not the variant that `gfx` computes in. For example,
            gfx942 has `float8_e4m3fnuz` and not `float8_e4m3fn`.
    """
    name = dtypes.SPELLINGS.get(str(dtype))
    if name is None:
        raise TuneError(f"{what} is {dtype}; use int8, fp8 (e4m3), fp4, bfloat16 or float16")
    native = f"torch.{dtypes.torch_name(name, gfx)}"
    if str(dtype) != native:
        raise TuneError(f"{what} is {dtype}, and {gfx} computes in {native}; convert it")
    return name


def require(
    tensors: Mapping[str, Any], gfx: str, **wanted: tuple[Sequence[int], str] | None
) -> None:
    """Raises `TuneError` unless each tensor has the wanted shape and type.

    For example, `bias=((N,), "bf16")` describes `tensors["bias"]`, and `bias=None` says that this
    tensor must be None. Dimensions of 1 are ignored.
    """
    for name, specification in wanted.items():
        tensor = tensors[name]
        if specification is None:
            if tensor is not None:
                raise TuneError(f"{name} is not used here")
            continue
        if tensor is None:
            raise TuneError(f"{name} is missing")
        shape, dtype = specification
        torch_dtype = torch.int32 if dtype == "int32" else dtypes.to_torch(dtype, gfx)
        same_shape = [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]
        if not same_shape or tensor.dtype != torch_dtype:
            raise TuneError(
                f"{name} is {list(tensor.shape)} of {tensor.dtype}; "
                f"it must be {list(shape)} of {torch_dtype}"
            )


def _make_plan(
    key: tuple[object, ...],
    describe: Describe,
    tensors: Sequence[Any],
    options: tuple[object, ...],
    deterministic: bool,
    results: str | None,
) -> _Plan:
    """Chooses and loads the kernel for a call, and caches the plan under `key` if allowed."""
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise TuneError(f"the tensors are on {sorted(map(str, devices))}; move them to one GPU")
    with _lock:
        dispatcher = _dispatcher(devices.pop(), results)
    problem = describe(dispatcher.gpu.device.gfx, *tensors, *options)
    # A kernel cannot be checked during a graph capture. If a better kernel was skipped for that
    # reason, `may_cache` is false, so that a later call can still choose it.
    launch, may_cache = dispatcher.launch_for(problem, deterministic)
    plan = launch, dispatcher.gpu
    with _lock:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        # Do not cache the plan if `configure` has replaced the dispatcher in the meantime.
        if may_cache and dispatcher in _dispatchers.values():
            _plans[key] = plan
    return plan


def _dispatcher(where: torch.device, results: str | None) -> Dispatcher:
    """Returns the dispatcher for a device and a results folder. The caller must hold `_lock`."""
    if (where, results) not in _dispatchers:
        folder = paths.results_dir(results or _settings.get("results"), must_exist=True)
        log = _settings.get("miss_log") or os.environ.get("TUNE_MISS_LOG")
        dispatcher = Dispatcher(open_gpu(where), folder.absolute(), Path(log) if log else None)
        _dispatchers[where, results] = dispatcher
    return _dispatchers[where, results]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor if it is contiguous and aligned, or else a copy that is."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


# `run` and `needs_op` call these on every launch, so they are looked up only once.
_is_profiled = torch._C._autograd._profiler_enabled
_autocast_is_on = torch._C._is_any_autocast_enabled
_determinism_is_on = torch._C._get_deterministic_algorithms
