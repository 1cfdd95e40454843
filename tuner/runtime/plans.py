"""The fast path of every dispatched op: one dictionary look-up from tensors to a launch."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tuner import dtypes, paths
from tuner.errors import TuneError
from tuner.gpu.device import Gpu
from tuner.ops.problem import Problem
from tuner.runtime.dispatcher import Dispatcher

ALIGNMENT = 16  # kernels load 16 bytes at a time
MAX_PLANS = 2**16  # a server that sees every pair of lengths must not grow without end

Describe = Callable[..., Problem]
"""`describe(gfx, *tensors, *options)` gives the problem, or raises `TuneError`."""


class _Plan(NamedTuple):
    launch: Callable[..., Any]
    gpu: Gpu


_plans: dict[tuple[object, ...], _Plan] = {}
_dispatchers: dict[tuple[torch.device, str | None], Dispatcher] = {}
_settings: dict[str, Any] = {}
_lock = threading.RLock()


def configure(
    results: str | os.PathLike[str] | None = None, miss_log: str | os.PathLike[str] | None = None
) -> None:
    """Names the tables' folder and the miss log for later calls, and reads the tables afresh.

    They default to TUNE_RESULTS (else ./results) and TUNE_MISS_LOG (else no file).
    """
    paths.results_dir(results, must_exist=True)
    with _lock:
        _settings.update(results=results, miss_log=miss_log)
        _plans.clear()
        _dispatchers.clear()


def needs_op(*tensors: torch.Tensor | None) -> bool:
    """A kernel's result has no history, so without its op a gradient would be lost in silence."""
    return torch.compiler.is_compiling() or (
        torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
    )


def run(
    describe: Describe,
    tensors: Sequence[Any],
    options: tuple[object, ...],
    deterministic: bool,
    results: str | None,
    is_ragged: bool = False,
) -> Any:
    """If `is_ragged`, the tensors' lengths choose no kernel: `options` has those that do."""
    if _autocast_is_on():  # it would change the types in torch's kernels, and in no others
        with torch._C._DisableAutocast():
            return run(describe, tensors, options, deterministic, results, is_ragged)
    first = tensors[0]
    deterministic = deterministic or _determinism_is_on()
    key: tuple[object, ...] = (describe, options, deterministic, results)
    is_packed = True
    for tensor in tensors:
        if tensor is None:
            key += (None,)
            continue
        try:
            shape = tensor.shape[1:] if is_ragged else tensor.shape
            key += (shape, tensor.dtype, tensor.get_device())
        except AttributeError:
            raise TuneError(f"got {tensor!r:.80} for a tensor; give a tensor on the GPU") from None
        is_packed = is_packed and tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT
    launch, gpu = _plans.get(key) or _plan(key, describe, tensors, options, deterministic, results)
    if not is_packed:
        tensors = [None if tensor is None else _packed(tensor) for tensor in tensors]
    if gpu.current_index() == gpu.index:
        return launch(first.new_empty, *tensors)
    with gpu.selected():
        return launch(first.new_empty, *tensors)


def open_gpu(where: torch.device) -> Gpu:
    if where.type != "cuda":
        raise TuneError(f"the tensors are on '{where}'; move them to a GPU")
    return Gpu(where.index)


def dtype_name(dtype: torch.dtype, gfx: str, what: str) -> str:
    name = dtypes.SPELLINGS.get(str(dtype))
    if name is None:
        raise TuneError(f"{what} is {dtype}; use int8, fp8 (e4m3), fp4, bfloat16 or float16")
    if str(dtype) != (native := f"torch.{dtypes.torch_name(name, gfx)}"):
        raise TuneError(f"{what} is {dtype}, and {gfx} computes in {native}; convert it")
    return name


def require(
    tensors: Mapping[str, Any], gfx: str, **wanted: tuple[Sequence[int], str] | None
) -> None:
    """Each named tensor has the shape and type wanted, apart from dimensions of 1."""
    for name, specification in wanted.items():
        tensor = tensors[name]
        if specification is None or tensor is None:
            if (specification is None) != (tensor is None):
                raise TuneError(f"{name} is {'missing' if tensor is None else 'not used here'}")
            continue
        shape, dtype = specification
        torch_dtype = torch.int32 if dtype == "int32" else dtypes.to_torch(dtype, gfx)
        same_shape = [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]
        if not same_shape or tensor.dtype != torch_dtype:
            raise TuneError(
                f"{name} is {list(tensor.shape)} of {tensor.dtype}; "
                f"it must be {list(shape)} of {torch_dtype}"
            )


def _plan(
    key: tuple[object, ...],
    describe: Describe,
    tensors: Sequence[Any],
    options: tuple[object, ...],
    deterministic: bool,
    results: str | None,
) -> _Plan:
    places = {tensor.device for tensor in tensors if tensor is not None}
    if len(places) > 1:
        raise TuneError(f"the tensors are on {sorted(map(str, places))}; move them to one GPU")
    with _lock:
        dispatcher = _dispatcher(places.pop(), results)
        problem = describe(dispatcher.gpu.device.gfx, *tensors, *options)
        launch, is_final = dispatcher.launch_for(problem, deterministic)
        plan = _Plan(launch, dispatcher.gpu)
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        if is_final:
            _plans[key] = plan
        return plan


def _dispatcher(where: torch.device, results: str | None) -> Dispatcher:
    if (where, results) not in _dispatchers:
        folder = paths.results_dir(results or _settings.get("results"), must_exist=True)
        log = _settings.get("miss_log") or os.environ.get("TUNE_MISS_LOG")
        dispatcher = Dispatcher(open_gpu(where), folder.absolute(), Path(log) if log else None)
        _dispatchers[where, results] = dispatcher
    return _dispatchers[where, results]


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


_autocast_is_on = torch._C._is_any_autocast_enabled
_determinism_is_on = torch._C._get_deterministic_algorithms
