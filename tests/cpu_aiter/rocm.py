"""Stand-ins for ROCm's tools. AITER's builder and generators run for real around them."""

import sysconfig
from pathlib import Path

COMPILER_ERROR = "TUNE_TEST_COMPILER_ERROR"
"""A variable whose text the stand-in for the compiler reports as an error."""

# AITER imports what it has built. So this makes a real extension, whose only content is the
# generated C++ that picks a kernel. Each build adds a line to ~/builds.
_NINJA = rf"""[ "$1" = --version ] && exit
name=$(sed -n 's/^default \(.*\)\.so$/\1/p' build.ninja)
echo "$name" >>~/builds
[ -z "${COMPILER_ERROR}" ] || {{ echo "kernel.cuh:7:1: error: ${COMPILER_ERROR}"; exit 1; }}
cat ../blob/*lookup*.h >lookup.txt || {{ echo "main.cu:3: fatal error: no lookup header"; exit 1; }}
cc -shared -fPIC -I{sysconfig.get_path("include")} -o "$name.so" -x c - <<END
#include <Python.h>
__asm__(".section .rodata\n.incbin \"lookup.txt\"\n.byte 0\n.text");
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "$name"}};
PyMODINIT_FUNC PyInit_$name(void) {{ return PyModuleDef_Init(&definition); }}
END"""

# AITER's build flags depend on the version of ROCm that torch names.
_ROCM_TORCH = """import sys
if sys.orig_argv[1:] and sys.orig_argv[1].endswith("builder.py"):
    import torch
    torch.version.hip = "7.2.0"
"""


def write_tools(folder: Path, device) -> None:
    agents = (
        "Agent 1\n Name: EPYC\n Device Type: CPU\n Compute Unit: 96\n"
        f"Agent 2\n Name: {device.gfx}\n Device Type: GPU\n Compute Unit: {device.cu_num}"
    )
    scripts = {
        "rocminfo": f"printf '{agents}'",
        "hipconfig": "printf 7.2.0",
        "hipcc": "",
        "ninja": _NINJA,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(_ROCM_TORCH)
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
