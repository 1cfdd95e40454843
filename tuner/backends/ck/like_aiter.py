"""Reads from the installed AITER's files how AITER compiles its CK kernels.

AITER compiles a tuned kernel again, from its own template and with its own flags. Our builds copy
AITER's compiler flags, padding and store layout, so that we time the code that AITER will run.
`aiter` is always the root folder of that installation.
"""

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
# Matches the LLVM options that AITER's `core.py` may add to the compiles of all modules.
_GENERAL_OPTION = re.compile(r"-+amdgpu-(?:kernarg-preload-count|coerce-illegal-types)=\d+")
_MODULE_OPTION = re.compile(r"-mllvm (-[-\w=]+)")
_UNPADDED = re.compile(r"GemmSpecialization::(Default|KPadding)")


@functools.cache
def installed() -> Path | None:
    """Returns the installed AITER's root, or None.

    Our builds copy that AITER's flags, even when we compile with a different release of CK.
    """
    return aiter_root()


def padded(source: str) -> str:
    """Returns a kernel's source with `MNKPadding` in place of `Default` or `KPadding`."""
    return _UNPADDED.sub("GemmSpecialization::MNKPadding", source)


@functools.cache
def block_moe_store_threads(aiter: Path) -> tuple[int, ...]:
    """Returns how many threads along N store a tile, in stages 1 and 2 of the block-scale MoE.

    The tuple is empty for an older AITER, whose template has no constant `CSHUFFLE_N_THREADS`.
    """
    path = aiter_sources(aiter) / _BLOCK_MOE_TEMPLATE
    text = read_text(path) if path.is_file() else ""
    return tuple(map(int, re.findall(r"CSHUFFLE_N_THREADS *= *(\d+);", text)))


def general_flags(aiter: Path, clang: Path) -> tuple[str, ...]:
    """Returns the LLVM flags that AITER gives all modules, and that our own base flags lack."""
    option_by_name = {}
    for option in _GENERAL_OPTION.findall(read_text(aiter / "aiter/jit/core.py")):
        name, _, _ = option.partition("=")
        option_by_name[name] = option  # if an option occurs more than once, its last value is kept
    return _accepted_flags(list(option_by_name.values()), clang)


def module_flags(aiter: Path, clang: Path) -> dict[str, tuple[str, ...]]:
    """Returns the extra LLVM flags of each of AITER's modules.

    AITER's config file gives the flags as Python expressions, which are searched here and never
    evaluated. Where an expression chooses between two spellings of a flag, the search finds both,
    and only the spelling that clang accepts is kept.
    """
    path = aiter / "aiter/jit/optCompilerConfig.json"
    entries = read_json_object(path, MAX_TEXT_BYTES, "reinstall AITER")
    flags = {}
    for module in _MODULES:
        expressions = str(entries.get(module.name, {}).get("flags_extra_hip"))
        flags[module.name] = _accepted_flags(_MODULE_OPTION.findall(expressions), clang)
    return flags


def _accepted_flags(options: list[str], clang: Path) -> tuple[str, ...]:
    """Returns the options that clang accepts, as `-mllvm` flags. AITER drops the others too."""
    flags = []
    for option in options:
        if _accepts(clang, option):
            flags += ["-mllvm", option]
    return tuple(flags)


@functools.cache
def _accepts(clang: Path, option: str) -> bool:
    """Returns whether clang can compile an empty file with this LLVM option."""
    command = [str(clang), "-mllvm", option, "-x", "c++", "-c", "-o", os.devnull, os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0
