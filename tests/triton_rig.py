"""Runs the Triton families' own launches through Triton's interpreter, on the CPU.

The interpreter must be chosen before Triton is imported, so it lives in a worker.
"""

import functools
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tests import rig
from tuner.backends.triton import moe
from tuner.backends.triton.recipe import TritonRecipe
from tuner.build.recipe import Build, Resources
from tuner.devices import CARDS
from tuner.executors.process import Worker
from tuner.kernels import registry
from tuner.measure.bench import Setup
from tuner.measure.trial import Trial
from tuner.triton_moe.backend.recipe import ServerRecipe, jit_kernel

DEVICE = CARDS["mi355x"]  # its fp8 is the one that the interpreter knows


def check(problem, candidate, **moe_limits):
    """Returns the product's verdict. `moe_limits` lower constants that only large layers reach."""
    assert registry.why_invalid(problem, DEVICE, candidate) is None
    return _worker(tuple(sys.path)).call("check", problem, candidate, moe_limits, deadline_s=600)


@functools.cache
def _worker(path):
    """A worker keeps the import path that it started with, on which it finds the servers."""
    return Worker(Interpreter)


class Interpreter:
    def __init__(self):
        os.environ["TRITON_INTERPRET"] = "1"
        TritonRecipe.bind = _bind
        ServerRecipe._launcher = lambda recipe, _, blocks: jit_kernel(recipe.server)[(blocks,)]
        _round_like_hardware()
        _allow_loop_bounds()
        _allow_what_the_compiler_allows()
        self._gpu = rig.CpuGpu(0, DEVICE.folder, with_hip=False)
        self._gpu.activate()

    def check(self, problem, candidate, moe_limits):
        with np.errstate(all="ignore"), mock.patch.dict(vars(moe), moe_limits):
            family = registry.family_of(problem, DEVICE, candidate)
            recipes = family.recipes(problem, DEVICE, candidate)
            builds = tuple(Build(recipe.digest, "", Path(), Resources()) for recipe in recipes)
            return Setup(problem, self._gpu).check(Trial(problem, candidate, builds))


def _bind(recipe, build, gpu, grid, *integers):
    def call(*tensors):
        given = [torch.zeros(1) if tensor is None else tensor for tensor in tensors]
        recipe.jit_function()[grid](*given, *integers, **dict(recipe.constants))

    return call


def _allow_loop_bounds():
    """Triton 3.6's interpreter calls `int` on an array of one element, which numpy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    if triton.__version__.startswith("3.6."):
        interpreter._patch_lang_tensor = patch_index_too


def _allow_what_the_compiler_allows():
    """Triton 3.9's interpreter refuses a constant plus a tensor, and a broadcast scalar mask."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    add, load = tl.constexpr.__add__, InterpreterBuilder.create_masked_load

    def masked_load(self, pointers, mask, *rest):
        return load(self, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *rest)

    tl.constexpr.__add__ = lambda a, b: b + a.value if isinstance(b, tl.tensor) else add(a, b)
    InterpreterBuilder.create_masked_load = masked_load


def _round_like_hardware():
    """The interpreter holds bf16 and fp8 as integers, and truncates or mangles them."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

    narrow = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    raw = {1: torch.uint8, 2: torch.uint16}
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def convert(self, source, kind, rounding=None):
        held, wanted = narrow.get(source.dtype.scalar.name), narrow.get(kind.scalar.name)
        if not (held or wanted):
            return cast(self, source, kind)
        values = torch.from_numpy(np.array(source.data))
        values = (values.view(held) if held else values).float()
        values = values.to(wanted).view(raw[wanted.itemsize]) if wanted else values
        return TensorHandle(values.numpy().astype(_get_np_dtype(kind)), kind.scalar)

    def multiply(self, a, b, total, *rest):
        a, b = (convert(self, operand, total.dtype) for operand in (a, b))
        return dot(self, a, b, total, *rest)

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.create_dot = multiply
