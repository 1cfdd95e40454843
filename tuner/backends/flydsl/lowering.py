"""Drives FlyDSL's compiler. It loads MLIR, LLVM and torch, so only a worker imports it."""

import inspect
import os
from pathlib import Path
from typing import Any

from flydsl._mlir import ir
from flydsl._mlir.dialects import gpu, llvm
from flydsl._mlir.passmanager import PassManager
from flydsl.compiler import get_backend, jit_function


def code_object(launcher: Any, arguments: tuple[Any, ...], gfx: str, toolkit: Path) -> bytes:
    """The kernels that `launcher` launches. `toolkit` holds `llvm/bin/ld.lld`."""
    # FlyDSL would otherwise look for a GPU, and its own tracer adds a parameter to each kernel.
    os.environ.update(FLYDSL_GPU_ARCH=gfx, ARCH=gfx, FLYDSL_KTRACE_ENABLE="0")
    passes, _ = get_backend("rocm", arch=gfx).external_binary_pipeline_fragments(compile_hints={})
    signature = inspect.signature(launcher.func)
    # FlyDSL's public route ends in a host launcher, which links a HIP runtime of its own choice.
    with jit_function._create_mlir_context() as context, ir.Location.unknown():
        bound = signature.bind(*arguments)
        traced = launcher._trace(context, signature, bound, None, execute=False)
        module = ir.Module.parse(str(traced.module))  # the passes abort on a module as it is traced
        _run(",".join(passes).replace("abi=600", "abi=500"), module)  # version 6 needs ROCm 6.3
        _keep_ir(_child(module, "gpu.module"))
        _run(f'gpu-module-to-binary{{format=bin toolkit="{toolkit}"}}', module)
        (binary,) = _child(module, "gpu.binary").objects
        return bytes(gpu.ObjectAttr(binary).object)


def _run(passes: str, module: Any) -> None:
    PassManager.parse(f"builtin.module({passes})").run(module.operation)


def _child(module: Any, name: str) -> Any:
    return next(child for child in module.body.operations if child.operation.name == name)


def _keep_ir(kernels: Any) -> None:
    """Stores the kernels' LLVM IR in the code object, so that the tests can run it on a CPU.

    The IR goes into a section that the GPU does not load.
    """
    text = llvm.translate_module_to_llvmir(kernels.operation).encode()
    with ir.InsertionPoint(kernels.regions[0].blocks[0]):
        llvm.GlobalOp(
            ir.Type.parse(f"!llvm.array<{len(text)} x i8>"),
            "llvm_ir",
            ir.Attribute.parse("#llvm.linkage<external>"),  # or it is dropped as unused
            visibility_=llvm.Visibility.Hidden,
            constant=True,
            value=ir.StringAttr.get(text),
            section=".llvmbc",
            addr_space=4,
        )
