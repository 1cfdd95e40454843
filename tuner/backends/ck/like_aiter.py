"""Finds out how AITER builds its CK kernels, so that we time the kernel that it will run."""

import functools
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tuner.files import MAX_TEXT_BYTES, read_json_object, read_text
from tuner.paths import aiter_root, aiter_sources


class Module(NamedTuple):
    """One of AITER's extension modules, which it compiles with flags of its own."""

    name: str = ""
    padded: tuple[str, ...] = ()
    """The types for which AITER pads all of M, N and K whenever one of them needs padding."""


ROWWISE = Module("module_gemm_a8w8", ("int8", "fp8"))
PRESHUFFLED = Module("module_gemm_a8w8_bpreshuffle", ("fp8",))
BLOCK = Module("module_gemm_a8w8_blockscale", ("fp8",))
PRESHUFFLED_BLOCK = Module("module_gemm_a8w8_blockscale_bpreshuffle", ("fp8",))
MX = Module("module_gemm_a4w4_blockscale")
BATCHED = Module("module_batched_gemm_a8w8", ("int8", "bf16"))
MOE = Module("module_moe_ck2stages")
_MODULES = (ROWWISE, PRESHUFFLED, BLOCK, PRESHUFFLED_BLOCK, MX, BATCHED, MOE)

_BLOCK_MOE_TEMPLATE = "csrc/ck_gemm_moe_2stages_codegen/gemm_moe_ck2stages_common_blockscale.cuh"
_GENERAL_OPTION = re.compile(r"-+amdgpu-(?:kernarg-preload-count|coerce-illegal-types)=\d+")
_MODULE_OPTION = re.compile(r"-mllvm (-[-\w=]+)")
_UNPADDED = re.compile(r"GemmSpecialization::(Default|KPadding)")


@functools.cache
def installed() -> Path | None:
    """Returns the AITER whose flags and padding our builds copy, even if they use another CK."""
    return aiter_root()


def padded(source: str) -> str:
    """Returns a kernel's source with `MNKPadding` in place of `Default` or `KPadding`."""
    return _UNPADDED.sub("GemmSpecialization::MNKPadding", source)


@functools.cache
def block_moe_store_columns(aiter: Path) -> tuple[int, ...]:
    """Returns each stage's `CSHUFFLE_N_THREADS`, or nothing if this AITER has no such constant."""
    path = aiter_sources(aiter) / _BLOCK_MOE_TEMPLATE
    text = read_text(path) if path.is_file() else ""
    return tuple(map(int, re.findall(r"CSHUFFLE_N_THREADS *= *(\d+);", text)))


def general_flags(aiter: Path, clang: Path) -> tuple[str, ...]:
    """Returns AITER's code-generation flags that `recipe.BASE_FLAGS` lacks."""
    found = _GENERAL_OPTION.findall(read_text(aiter / "aiter/jit/core.py"))
    # If an option occurs more than once, its last value is kept.
    return _accepted(list({option.partition("=")[0]: option for option in found}.values()), clang)


def module_flags(aiter: Path, clang: Path) -> dict[str, tuple[str, ...]]:
    """Returns the extra LLVM flags of each of AITER's modules.

    AITER's entries are Python expressions, which are searched and never evaluated. Where an entry
    chooses between two spellings of a flag, clang accepts only one of them.
    """
    path = aiter / "aiter/jit/optCompilerConfig.json"
    entries = read_json_object(path, MAX_TEXT_BYTES, "reinstall AITER")
    texts = {m.name: str(entries.get(m.name, {}).get("flags_extra_hip")) for m in _MODULES}
    return {name: _accepted(_MODULE_OPTION.findall(text), clang) for name, text in texts.items()}


def _accepted(options: list[str], clang: Path) -> tuple[str, ...]:
    """Returns the options that clang accepts, as `-mllvm` flags. AITER drops the others too."""
    return tuple(word for o in options if _accepts(clang, o) for word in ("-mllvm", o))


@functools.cache
def _accepts(clang: Path, option: str) -> bool:
    probe = [str(clang), "-mllvm", option, "-x", "c++", "-c", "-o", os.devnull, os.devnull]
    return not subprocess.run(probe, capture_output=True).returncode
