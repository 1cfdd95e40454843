import io
import re
import shutil
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from tests import rig
from tests.backends.ck.test_gemm_rowwise import CASES
from tuner.backends.ck import recipe, toolchain
from tuner.backends.ck.recipe import CkRecipe
from tuner.errors import TuneError


@pytest.fixture
def fresh(monkeypatch):
    """Forgets the toolchain that other tests found, and then the one that this test found."""

    def forget():
        toolchain.locate.cache_clear()
        CkRecipe.toolchain.cache_clear()

    forget()
    yield monkeypatch
    forget()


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
    assert found.includes == (tmp_path / "rocm/include",)


@pytest.mark.slow
def test_the_pinned_compiler_needs_no_program_of_the_machine_but_a_shell(fresh):
    Path("bin").mkdir()
    Path("bin/sh").symlink_to(shutil.which("sh"))
    fresh.setenv("TUNE_ROCM", "pinned")
    toolchain.locate()
    fresh.setenv("PATH", str(Path("bin").absolute()))
    flags = (*recipe.BASE_FLAGS, "--offload-arch=gfx942", *recipe.LIBRARY_FLAGS, "-o", "empty.so")
    source = "#include <hip/hip_runtime.h>\n__global__ void empty() {}"
    assert recipe.run_clang(source, flags, Path.cwd(), cpu_limit_s=60) is None


@pytest.mark.slow
def test_ck_that_does_not_fit_is_named_once(fresh):
    touch("old/include/ck/ck.hpp")
    fresh.setenv("TUNE_CK", "old")
    with pytest.raises(TuneError, match=r"do not fit .*multiple_d_xdl.* not found.*TUNE_CK=pinned"):
        CkRecipe.toolchain()


@pytest.mark.slow
def test_library_loads_on_older_systems_and_brings_no_hip_runtime():
    (trial,) = rig.build_all([CASES["v1"]]).values()
    library = ELFFile(io.BytesIO(trial.builds[0].file.read_bytes()))
    needed = [tag.needed for tag in library.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
    assert all(re.match(r"libc\.|libm\.|ld-linux", name) for name in needed), needed
    versions = library.get_section_by_name(".gnu.version_r").iter_versions()
    glibc = [int(v.name.split(".")[1]) for _, wanted in versions for v in wanted]
    assert max(glibc) <= 35  # Ubuntu 22.04
