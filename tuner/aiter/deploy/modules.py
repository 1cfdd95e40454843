"""Builds the AITER modules that an export's rows need (`build.sh`), and finds them (`apply.sh`).

A module is one of AITER's JIT-compiled `.so` files. Its C++ is written by a generator script, which
may read the tuned table, so new rows can need a new module. Each build is stored under a hash of
its inputs. A server therefore never gets a module made for other rows, sources or another GPU.
"""

import json
import mmap
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tuner.aiter.deploy import builder, sources
from tuner.aiter.deploy.gpu import find_rocm_tool
from tuner.aiter.deploy.overlay import AiterSetup
from tuner.export.deploy import DeployError, NoCompilerError, digest, make_whole

CSRC_MARK = "{csrc}"
"""In a generator's command, this stands for AITER's `csrc` folder."""
_COMMON_SOURCES = ("aiter/jit/core.py", "csrc/include", "csrc/pybind", sources.CK_HEADERS)
# This file beside a built module has the module's size in bytes, which exposes a partial copy.
_SIZE_FILE = "size"
_SHOWN_ERRORS = 3
# Matches a compiler's or a generator's error, but not the `RuntimeError` that AITER wraps it in.
_ERROR = re.compile(r"^(\S.*)?\berror: |^(?!RuntimeError)\w+Error: ")


class ModuleSpec(NamedTuple):
    """How AITER builds one of its modules."""

    name: str
    entry: str
    """The module's entry in `optCompilerConfig.json`. All the CK MoE modules share one entry."""
    commands: list[str]
    """The commands that run the generator. If this is empty, the entry's commands are used."""
    libtype: str
    """The `libtype` of the rows that the generator reads, or "" if the generator reads no table."""
    picks_by_name: bool
    """Whether AITER's Python passes the kernel's name at each call. Otherwise the table's rows are
    compiled into the module, and its C++ picks the kernel."""


@dataclass(frozen=True)
class ModuleBuild:
    """One module for one GPU, with everything that it is built from."""

    aiter: AiterSetup
    spec: ModuleSpec
    kernels: Sequence[str]
    """The names of our rows' kernels, which the module must hold."""
    lists: Mapping[str, str]
    """The new text of each of AITER's kernel lists that we add to, by its path in a checkout."""
    tables: Mapping[str, str]
    """The text of each table that the generator reads, by the variable that gives its path."""
    inputs: str
    """A hash of the rows that the generator reads, and of AITER's sources for the table's op."""

    @property
    def is_needed(self) -> bool:
        """Whether we must build the module, because no prebuilt copy can run our rows."""
        prebuilt = self.aiter.stock_modules.get(self.spec.name)
        if not prebuilt or not self.spec.picks_by_name:
            return True
        return bool(missing_kernels(prebuilt, self.kernels))

    def find(self, places: Sequence[Path]) -> Path | None:
        """Returns the built file, if one of the folders in `places` has a complete copy."""
        folder_name = self._folder_name()
        for place in places:
            file = place / folder_name / f"{self.spec.name}.so"
            size_file = place / folder_name / _SIZE_FILE
            if not (file.is_file() and size_file.is_file()):
                continue
            if size_file.read_text() == str(file.stat().st_size):
                return None if self._lacks_kernels(file) else file
        return None

    def require_compiler(self) -> None:
        if not find_rocm_tool("hipcc", self.aiter.environment):
            raise NoCompilerError("AITER's compiler, hipcc, is not on this machine")

    def build(self, place: Path) -> None:
        """Compiles the module into `place`, and checks that it has our kernels. Needs no GPU.

        Raises:
            DeployError: If the build fails. The message has the compiler's first errors.
        """
        name, folder = self.spec.name, place / self._folder_name()
        log = place / f"{name}.log"
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="tune-aiter-") as temporary:
            scratch = Path(temporary)
            status = self._run_builder(scratch, log)
            file = scratch / "jit" / f"{name}.so"
            if status == builder.NO_ROCM_TORCH:
                raise NoCompilerError(f"AITER's builder needs torch for ROCm in {sys.executable}")
            if status or not file.is_file():
                errors = compiler_errors(log.read_text(errors="replace"))
                raise DeployError(f"AITER failed to build {name}; see {log}\n{errors}")
            # A module with its rows compiled in has no kernel names, so search the headers that its
            # generator wrote.
            headers = sorted((scratch / "jit/build" / name / "blob").glob("*lookup*.h"))
            files_with_names = [file] if self.spec.picks_by_name else headers
            missing = list(self.kernels)
            for searched in files_with_names:
                missing = missing_kernels(searched, missing)
            if missing:
                raise DeployError(f"AITER built {name} without the kernel {missing[0]}; see {log}")

            def fill(draft: Path) -> None:
                shutil.copy(file, draft)
                (draft / _SIZE_FILE).write_text(str(file.stat().st_size))

            shutil.rmtree(folder, ignore_errors=True)  # it may hold an incomplete copy
            make_whole(folder, fill)
        log.unlink(missing_ok=True)

    def _lacks_kernels(self, file: Path) -> bool:
        return self.spec.picks_by_name and bool(missing_kernels(file, self.kernels))

    def _folder_name(self) -> str:
        """Returns the build's relative folder, whose name has a hash of all the build's inputs."""
        root, environment = self.aiter.root, self.aiter.environment
        entries = json.loads((root / "aiter/jit/optCompilerConfig.json").read_bytes())
        inputs = digest(
            [self.spec, self.aiter.gpu, self.lists, self.inputs, entries.get(self.spec.entry)],
            [sources.source_hash(root, name) for name in _COMMON_SOURCES],
            [sys.implementation.cache_tag, sources.torch_version(), environment.get("CK_DIR")],
        )
        return f"modules/{self.spec.name}-{inputs}"

    def _run_builder(self, scratch: Path, log: Path) -> int:
        """Runs `builder.py`, which builds into `scratch/jit`, and returns its exit status."""
        root, gpu = self.aiter.root, self.aiter.gpu
        environment = {
            **self.aiter.environment,
            "AITER_JIT_DIR": str(scratch / "jit"),
            "AITER_REBUILD": "0",
            "GPU_ARCHS": gpu.gfx,
            "CU_NUM": str(gpu.cu_num),
            # Hide the GPUs. If the generators of AITER 0.1.7 see a GPU, they keep only its rows.
            "HIP_VISIBLE_DEVICES": "-1",
            "CUDA_VISIBLE_DEVICES": "-1",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        for variable, text in self.tables.items():
            table = scratch / f"{variable}.csv"
            table.write_text(text, encoding="utf-8")
            environment[variable] = str(table)
        # AITER's folder must not change. So build from a copy made of symlinks, in which the kernel
        # lists that we add to are real files.
        changes = {sources.in_aiter(root, file): text for file, text in self.lists.items()}
        for part in ("aiter", "aiter_meta", "csrc"):
            if (root / part).exists():
                _mirror(root / part, scratch / "tree" / part, changes)
        request = {
            "root": str(root),
            "csrc": str(sources.sources_of(scratch / "tree") / "csrc"),
            "csrc_mark": CSRC_MARK,
            **self.spec._asdict(),
        }
        with log.open("wb") as output:
            command = [sys.executable, builder.__file__, json.dumps(request)]
            return subprocess.run(
                command, env=environment, cwd=scratch, stdout=output, stderr=subprocess.STDOUT
            ).returncode


def missing_kernels(file: Path, names: Iterable[str]) -> list[str]:
    """Returns the kernel names that do not occur in a file. A `.so` has them as plain strings."""
    if not file.stat().st_size:  # `mmap` refuses an empty file
        return list(names)
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        missing = []
        for name in names:
            whole_name = re.escape(name.encode()) + rb"\b"  # not the start of a longer name
            if not re.search(whole_name, data):
                missing.append(name)
        return missing


def compiler_errors(output: str) -> str:
    """Returns the first errors in the output of a build, or else its last line."""
    without_colours = re.sub(r"\x1b\[\d+m", "", output)
    lines = without_colours.strip().splitlines()
    errors = [line for line in lines if _ERROR.search(line)]
    distinct_errors = list(dict.fromkeys(errors))
    shown = distinct_errors[:_SHOWN_ERRORS] or lines[-1:]
    return "\n".join(line.strip()[:400] for line in shown)


def _mirror(source: Path, to: Path, changes: Mapping[Path, str]) -> None:
    """Makes `to` a tree of links to `source`, in which the files of `changes` have a new text."""
    to.parent.mkdir(parents=True, exist_ok=True)
    if source in changes:
        to.write_text(changes[source], encoding="utf-8")
    elif source.suffix == ".py" and any(path.parent == source.parent for path in changes):
        # Copy the scripts beside a changed list. Python follows a script's symlink to find its
        # imports, so a linked generator would import the original list.
        shutil.copy(source, to)
    elif any(path.is_relative_to(source) for path in changes):
        for child in source.iterdir():
            if child.name != "__pycache__":
                _mirror(child, to / child.name, changes)
    else:
        to.symlink_to(source)
