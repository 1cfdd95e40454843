"""Returns the source of a generated kernel, and the assembly of the build that a run would time."""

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
    """Returns CK's C++ file, or a Python kernel's file under a comment with its constants."""
    if isinstance(recipe, CkRecipe):
        return CkRecipe.source([recipe])
    if isinstance(recipe, TritonRecipe):
        file, kernel = INSTANCES / f"triton/{recipe.module}.py", recipe.function
        options = (("num_warps", recipe.warps), ("num_stages", recipe.stages), *recipe.amd_options)
        constants = (*recipe.constants, *options)
    else:
        assert isinstance(recipe, FlyRecipe)
        file, kernel, constants = (
            INSTANCES / "flydsl" / recipe.file,
            recipe.kernel,
            recipe.constants,
        )
    settings = "".join(f"#   {name} = {value!r}\n" for name, value in constants)
    return f"# The kernel `{kernel}` of this file is compiled with:\n{settings}\n{file.read_text()}"


def assembly(recipe: Recipe, build: Build, device: Device) -> str:
    """Returns the kernel's disassembly, in which branches name labels."""
    image = build.file.read_bytes()
    if isinstance(recipe, TritonRecipe):
        image = msgpack.unpackb(image)["image"]
    if not device.is_amd:
        return _disassemble([_nvdisasm(), "--print-code"], image)

    objdump = toolchain.locate().clang.with_name("llvm-objdump")
    command: list[Any] = [objdump, "-d", "--symbolize-operands", "--no-leading-addr"]
    if isinstance(recipe, CkRecipe):  # its library holds the other kernels of its batch too
        start, end = kernel_addresses(image, symbol(recipe.digest))
        command += [f"--start-address={start}", f"--stop-address={end}"]
    listing = _disassemble(command, device_code(image).stream.getvalue())
    _, _, code = listing.partition("Disassembly of section .text:")
    # Each line ends in a comment with its address and its encoding.
    return "\n".join(line.partition("//")[0].rstrip() for line in code.strip().splitlines())


def _nvdisasm() -> Path:
    """Returns the `nvdisasm` that Triton ships. It does not import Triton, which is slow."""
    triton = importlib.util.find_spec("triton")
    assert triton and triton.origin  # it compiled the kernel
    return Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"


def _disassemble(command: list[Any], image: bytes) -> str:
    with tempfile.NamedTemporaryFile(prefix="tune-") as file:
        file.write(image)
        file.flush()
        try:
            done = subprocess.run([*command, file.name], capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise TuneError(
                f"{command[0]} cannot disassemble the kernel ({error}); install it, "
                "or set TUNE_ROCM=pinned to use the compiler that `tune setup` fetches"
            ) from None
    return done.stdout
