"""How AITER builds its CK kernels, so that an exported kernel is the one that was timed."""

import functools
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tuner.files import MAX_TEXT_BYTES, read_json_object, read_text


class Module(NamedTuple):
    name: str
    padded: tuple[str, ...] = ()
    """The types whose kernels it pads in M, N and K as soon as one of them needs it."""


_MOE = Module("module_moe_ck2stages")
MODULES = {
    "gemm_rowwise.hip.j2": Module("module_gemm_a8w8", ("int8", "fp8")),
    "gemm_preshuffle.hip.j2": Module("module_gemm_a8w8_bpreshuffle", ("fp8",)),
    "gemm_block.hip.j2": Module("module_gemm_a8w8_blockscale", ("fp8",)),
    "gemm_block_preshuffle.hip.j2": Module("module_gemm_a8w8_blockscale_bpreshuffle", ("fp8",)),
    "gemm_mx.hip.j2": Module("module_gemm_a4w4_blockscale"),
    "gemm_batched.hip.j2": Module("module_batched_gemm_a8w8", ("int8", "bf16")),
    **{f"moe{kind}.hip.j2": _MOE for kind in ("", "_block", "_mx", "_mx_plain")},
}
"""By our template."""

_GENERAL_OPTION = re.compile(r"-+amdgpu-(?:kernarg-preload-count|coerce-illegal-types)=\d+")
_MODULE_OPTION = re.compile(r"-mllvm (-[-\w=]+)")
_UNPADDED = re.compile(r"GemmSpecialization::(Default|KPadding)")


def padded(source: str) -> str:
    return _UNPADDED.sub("GemmSpecialization::MNKPadding", source)


def general_flags(aiter: Path, clang: Path) -> tuple[str, ...]:
    """Those of its code-generation flags that ours lack."""
    found = _GENERAL_OPTION.findall(read_text(aiter / "aiter/jit/core.py"))
    return _accepted(list({option.partition("=")[0]: option for option in found}.values()), clang)


def module_flags(aiter: Path, clang: Path) -> dict[str, tuple[str, ...]]:
    """Each entry is Python, and is only searched: of two spellings, clang accepts its own."""
    path = aiter / "aiter/jit/optCompilerConfig.json"
    entries = read_json_object(path, MAX_TEXT_BYTES, "reinstall AITER, or set TUNE_CK=pinned")
    texts = {m.name: str(entries.get(m.name, {}).get("flags_extra_hip")) for m in MODULES.values()}
    return {name: _accepted(_MODULE_OPTION.findall(text), clang) for name, text in texts.items()}


def _accepted(options: list[str], clang: Path) -> tuple[str, ...]:
    """Like AITER, drop what clang refuses."""
    return tuple(word for o in options if _accepts(clang, o) for word in ("-mllvm", o))


@functools.cache
def _accepts(clang: Path, option: str) -> bool:
    probe = [str(clang), "-mllvm", option, "-x", "c++", "-c", "-o", os.devnull, os.devnull]
    return not subprocess.run(probe, capture_output=True).returncode
