"""Returns a generated kernel's source and assembly, for `tune show --source` and `--isa`.

A `Recipe` says what to compile for a kernel, and a `Build` is the compiled file. The assembly is
disassembled from the same build that a run would time.
"""

import importlib.util
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import msgpack

from tuner.backends.ck import toolchain
from tuner.backends.ck.code_object import device_code, kernel_addresses
from tuner.backends.ck.recipe import CkRecipe, symbol
from tuner.backends.flydsl.recipe import FlyRecipe
from tuner.backends.triton.recipe import TritonRecipe
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.paths import INSTANCES


def source(recipe: Recipe) -> str:
    """Returns the source that the recipe compiles.

    For CK this is a generated C++ file. For Triton and FlyDSL it is the kernel's Python file, under
    a comment that lists the compile-time constants.
    """
    if isinstance(recipe, CkRecipe):
        return CkRecipe.source([recipe])
    if isinstance(recipe, TritonRecipe):
        file, kernel = INSTANCES / f"triton/{recipe.module}.py", recipe.function
        options = (("num_warps", recipe.warps), ("num_stages", recipe.stages), *recipe.amd_options)
        constants = (*recipe.constants, *options)
    else:
        assert isinstance(recipe, FlyRecipe)
        file, kernel = INSTANCES / "flydsl" / recipe.file, recipe.kernel
        constants = recipe.constants
    settings = "".join(f"#   {name} = {value!r}\n" for name, value in constants)
    return f"# The kernel `{kernel}` of this file is compiled with:\n{settings}\n{file.read_text()}"


def assembly(recipe: Recipe, build: Build, device: Device) -> str:
    """Returns the kernel's disassembly, with labels instead of addresses as branch targets."""
    image = build.file.read_bytes()
    if isinstance(recipe, TritonRecipe):  # a Triton build packs the binary with its metadata
        image = msgpack.unpackb(image)["image"]
    if not device.is_amd:
        return _disassemble([_nvdisasm(), "--print-code"], image)

    objdump = toolchain.locate().clang.with_name("llvm-objdump")
    command: list[Any] = [objdump, "-d", "--symbolize-operands", "--no-leading-addr"]
    # CK kernels are compiled several to a library, so only this kernel's addresses are listed.
    if isinstance(recipe, CkRecipe):
        start, end = kernel_addresses(image, symbol(recipe.digest))
        command += [f"--start-address={start}", f"--stop-address={end}"]
    listing = _disassemble(command, device_code(image).stream.getvalue())
    _, _, code = listing.partition("Disassembly of section .text:")
    # Each line ends in a comment with its address and its encoding, which is cut off.
    return "\n".join(line.partition("//")[0].rstrip() for line in code.strip().splitlines())


def _nvdisasm() -> Path:
    """Returns the `nvdisasm` that Triton ships. It does not import Triton, which is slow."""
    triton = importlib.util.find_spec("triton")
    assert triton and triton.origin  # Triton compiled this kernel, so it is installed
    return Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"


def _disassemble(command: list[Any], image: bytes) -> str:
    """Runs the disassembler `command` on a temporary file of `image`, and returns its output."""
    with tempfile.NamedTemporaryFile(prefix="tune-") as file:
        file.write(image)
        file.flush()
        try:
            result = subprocess.run(
                [*command, file.name], capture_output=True, text=True, check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise TuneError(
                f"{command[0]} cannot disassemble the kernel ({error}); install it, "
                "or set TUNE_ROCM=pinned to use the compiler that `tune setup` fetches"
            ) from None
    return result.stdout
