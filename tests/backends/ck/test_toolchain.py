import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from tests import rig
from tests.backends.ck.test_gemm_rowwise import CASES, FAMILY
from tuner.backends.ck import clang, pinned, recipe, toolchain
from tuner.backends.ck.recipe import CkRecipe
from tuner.build import fetch
from tuner.build.recipe import Failure
from tuner.devices import DEFAULT_TARGET


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_users_own_rocm_and_ck_come_first_and_nothing_is_fetched(fresh, tmp_path):
    touch("rocm/llvm/bin/clang++", "rocm/include/hip/hip_runtime.h", "rocm/include/ck/ck.hpp")
    fresh.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    fresh.setenv("TUNE_OFFLINE", "1")
    fresh.setenv("TUNE_TOOLCHAIN", "empty")
    found = toolchain.locate()
    assert found.clang == tmp_path / "rocm/llvm/bin/clang++"
    assert found.includes[0] == tmp_path / "rocm/include"


def test_rocm_from_wheels_is_found_with_its_device_libraries(fresh, tmp_path):
    rocm = tmp_path / "site/_rocm_sdk_core"
    names = ("lib/llvm/bin/clang++", "include/hip/hip_runtime.h", "include/ck/ck.hpp")
    touch(*(rocm / name for name in (*names, "__init__.py", "lib/llvm/amdgcn/bitcode/ocml.bc")))
    fresh.syspath_prepend(rocm.parent)
    fresh.setenv("PATH", "")
    assert f"--rocm-device-lib-path={rocm}/lib/llvm/amdgcn/bitcode" in toolchain.locate().hip_flags


@pytest.mark.slow
def test_the_pinned_compiler_needs_no_program_of_the_machine_but_a_shell(fresh):
    Path("bin").mkdir()
    Path("bin/sh").symlink_to(shutil.which("sh"))
    fresh.setenv("TUNE_ROCM", "pinned")
    toolchain.locate()
    fresh.setenv("PATH", str(Path("bin").absolute()))
    flags = (*recipe.BASE_FLAGS, "--offload-arch=gfx942", *recipe.LIBRARY_FLAGS)
    source = "#include <hip/hip_runtime.h>\n__global__ void empty() {}"
    assert clang.run_clang(toolchain.locate(), source, flags, cpu_limit_s=60)[:4] == b"\x7fELF"


def script(path, text):
    touch(path)
    Path(path).write_text(f"#!/bin/sh\n{text}\n")
    Path(path).chmod(0o755)
    return Path(path).absolute()


@pytest.mark.slow
def test_a_rocm_that_builds_nothing_gives_way_to_the_pinned_compiler(fresh, caplog):
    touch("rocm/include/hip/hip_runtime.h")
    complaint = "clang++: error: cannot find ROCm device library"
    script("rocm/llvm/bin/clang++", f'[ "$1" = --version ] || ! echo "{complaint}" >&2')
    fresh.setenv("TUNE_ROCM", "rocm")
    fresh.setenv("TUNE_CK", "pinned")
    fresh.setenv("TUNE_CACHE", "cache")
    assert not FAMILY.choice("gfx942").toolchain.own_compiler
    assert "the pinned compiler" in caplog.text and complaint in caplog.text
    assert not Path("cache").exists()  # the user may yet repair it


@pytest.mark.parametrize(
    "ending",
    [
        "kill -KILL $$",
        "echo 'clang++: error: unable to execute command: Killed' >&2; exit 1",
        "echo 'LLVM ERROR: out of memory' >&2; exit 1",
        "echo 'error: IO failure on output stream: No space left on device' >&2; exit 1",
    ],
)
def test_a_compiler_that_the_machine_stops_is_not_the_kernels_failure(ending):
    tools = toolchain.Toolchain(script("clang", ending), (), (), True, True, (), {})
    assert clang.run_clang(tools, "", (), 60).lasting is False


@pytest.mark.slow
def test_a_failure_lasts_only_if_the_file_compiles_without_the_kernel():
    (whole,) = FAMILY.recipes(CASES["v1"][0], DEFAULT_TARGET, CASES["v1"][1])
    broken = replace(whole, prelude=whole.prelude.partition('#include "ck/')[0], body="nonsense")
    assert CkRecipe.compile([broken]).lasting
    failure = CkRecipe.compile([replace(broken, prelude='#include "ck/removed.hpp"')])
    assert failure == Failure(failure.message, lasting=False) and "not found" in failure.message


@pytest.mark.slow
def test_library_loads_on_older_systems_and_brings_no_hip_runtime():
    (trial,) = rig.build_all([CASES["v1"]]).values()
    library = ELFFile(io.BytesIO(trial.builds[0].file.read_bytes()))
    needed = [tag.needed for tag in library.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
    assert all(re.match(r"libc\.|libm\.|ld-linux", name) for name in needed), needed
    versions = library.get_section_by_name(".gnu.version_r").iter_versions()
    glibc = [int(v.name.split(".")[1]) for _, wanted in versions for v in wanted]
    assert max(glibc) <= 35  # Ubuntu 22.04
    symbols = library.get_section_by_name(".dynsym").iter_symbols()
    assert not [symbol.name for symbol in symbols if re.match("_*hip[A-Z]", symbol.name)]


REAL_HIP = """
import ctypes, json, pathlib, sys
from tests.cpu_hip.build import Builder
from tuner.backends.ck.library import entry_point
from tuner.build.recipe import Build

clang, cache, torchs, digest, file = sys.argv[1:]
ctypes.CDLL(torchs)
ctypes.CDLL(str(Builder(pathlib.Path(clang), pathlib.Path(cache)).runtime), ctypes.RTLD_GLOBAL)
try:
    entry_point(Build(digest, "", pathlib.Path(file), None), int, 21, 40, 192, 1, 1)(*[None] * 6)
except RuntimeError as error:
    print(json.dumps([str(error), hasattr(ctypes.CDLL(None), "hsa_init")]))
"""


@pytest.mark.slow
@pytest.mark.skipif(rig.HAS_AMD_GPU, reason="every other test uses the real runtime here")
def test_library_launches_through_torchs_real_runtime_though_another_is_global(tmp_path):
    packages = Path(__file__).with_name("hip-runtime.lock").read_text()
    prefix = fetch.part("hip-runtime", packages, 90, lambda to: fetch.install_conda(packages, to))
    # Stands for torch's library, of which only the name and the link to HIP matter.
    link = (f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib,--no-as-needed", "-lamdhip64")
    compiler, torchs = pinned.compiler() / "bin/clang++", tmp_path / "libc10_hip.so"
    shared = ("-shared", "-nostdlib", "-Wl,-soname,libc10_hip.so", "-x", "c", os.devnull)
    subprocess.run([compiler, *shared, *link, "-o", torchs], check=True)
    (trial,) = rig.build_all([CASES["v1"]]).values()
    arguments = (
        compiler,
        rig.cache_dir() / "cpu",
        torchs,
        trial.builds[0].digest,
        trial.builds[0].file,
    )
    environment = os.environ | {
        "LD_PRELOAD": str(prefix / "lib/libstdc++.so.6"),
        "PYTHONPATH": str(Path(__file__).parents[3]),
    }
    answer = subprocess.check_output([sys.executable, "-c", REAL_HIP, *arguments], env=environment)
    error, is_global = json.loads(answer)
    assert "HIP error 100, no ROCm-capable device" in error
    assert not is_global
