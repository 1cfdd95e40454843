"""Builds the AITER modules that an export's rows need (`build.sh`), and finds them (`apply.sh`).

A module is one of AITER's JIT-compiled `.so` files. A script of AITER's, the codegen, writes the
module's C++ and may read the tuned table to do so. New rows can therefore need a new module.

Each build is stored under a hash of its inputs, so a server never gets a module that was made for
other rows, other sources or another GPU.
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
from tuner.export.deploy import DeployError, NoCompilerError, create_atomically, digest

CSRC_MARK = "{csrc}"
"""In a codegen command, this stands for AITER's `csrc` folder."""
_COMMON_SOURCES = ("aiter/jit/core.py", "csrc/include", "csrc/pybind", sources.CK_HEADERS)
# This file beside a built module has the module's size in bytes, which exposes a partial copy.
_SIZE_FILE = "size"
_SHOWN_ERRORS = 3
# Matches an error of the compiler or the codegen, but not AITER's `RuntimeError` around it.
_ERROR = re.compile(r"^(\S.*)?\berror: |^(?!RuntimeError)\w+Error: ")


class ModuleSpec(NamedTuple):
    """How AITER builds one of its modules."""

    name: str
    entry: str
    """The module's key in AITER's `optCompilerConfig.json`. All CK MoE modules share one key."""
    commands: list[str]
    """The commands that run the codegen. If there are none, those in AITER's config are used."""
    libtype: str
    """The `libtype` of the rows that the codegen reads, such as `ck`. Empty if it reads none."""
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
    kernel_lists: Mapping[str, str]
    """The codegen knows only the kernels in AITER's lists, which are Python files. This maps the
    path of each list that we add kernels to, as in a checkout, to the list's new text."""
    tables: Mapping[str, str]
    """Maps each environment variable that gives the codegen a table to that table's text."""
    rows_and_sources_hash: str
    """A hash of the rows that the codegen reads, and of AITER's sources for the table's op."""

    @property
    def is_needed(self) -> bool:
        """Whether we must build the module, because no prebuilt copy can run our rows."""
        prebuilt = self.aiter.stock_modules.get(self.spec.name)
        if not prebuilt:
            return True
        if not self.spec.picks_by_name:  # the prebuilt module has AITER's rows compiled in
            return True
        return bool(missing_kernels(prebuilt, self.kernels))

    def find(self, build_roots: Sequence[Path]) -> Path | None:
        """Returns the built `.so`, if one of the folders in `build_roots` has a complete copy."""
        folder_name = self._folder_name()
        for build_root in build_roots:
            file = build_root / folder_name / f"{self.spec.name}.so"
            size_file = build_root / folder_name / _SIZE_FILE
            if not (file.is_file() and size_file.is_file()):
                continue
            if size_file.read_text() == str(file.stat().st_size):
                return None if self._lacks_kernels(file) else file
        return None

    def require_compiler(self) -> None:
        if not find_rocm_tool("hipcc", self.aiter.environment):
            raise NoCompilerError("AITER's compiler, hipcc, is not on this machine")

    def build(self, build_root: Path) -> None:
        """Compiles the module under `build_root`, and checks that it has our kernels.

        The build needs no GPU.

        Raises:
            DeployError: If the build fails. The message has the compiler's first errors.
        """
        name, folder = self.spec.name, build_root / self._folder_name()
        log = build_root / f"{name}.log"
        build_root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="tune-aiter-") as temporary:
            scratch = Path(temporary)
            status = self._run_builder(scratch, log)
            file = scratch / "jit" / f"{name}.so"
            if status == builder.NO_ROCM_TORCH:
                raise NoCompilerError(f"AITER's builder needs torch for ROCm in {sys.executable}")
            if status or not file.is_file():
                errors = compiler_errors(log.read_text(errors="replace"))
                raise DeployError(f"AITER failed to build {name}; see {log}\n{errors}")
            if missing := self._kernels_not_built(file, scratch):
                raise DeployError(f"AITER built {name} without the kernel {missing[0]}; see {log}")

            def fill(draft: Path) -> None:
                shutil.copy(file, draft)
                (draft / _SIZE_FILE).write_text(str(file.stat().st_size))

            shutil.rmtree(folder, ignore_errors=True)  # it may hold an incomplete copy
            create_atomically(folder, fill)  # fills a draft folder, and renames it to `folder`
        log.unlink(missing_ok=True)

    def _kernels_not_built(self, file: Path, scratch: Path) -> list[str]:
        """Returns those of our kernels that are not in `file`, the module built in `scratch`."""
        if self.spec.picks_by_name:
            return missing_kernels(file, self.kernels)
        # A module with its rows compiled in holds no kernel names, so search the headers that the
        # codegen wrote.
        missing = list(self.kernels)
        for header in sorted((scratch / "jit/build" / self.spec.name / "blob").glob("*lookup*.h")):
            missing = missing_kernels(header, missing)
        return missing

    def _lacks_kernels(self, file: Path) -> bool:
        """Returns whether a stored module lacks one of our kernels, if its file has names."""
        return self.spec.picks_by_name and bool(missing_kernels(file, self.kernels))

    def _folder_name(self) -> str:
        """Returns the build's relative folder, whose name has a hash of all the build's inputs."""
        root, environment = self.aiter.root, self.aiter.environment
        entries = json.loads((root / "aiter/jit/optCompilerConfig.json").read_bytes())
        config = entries.get(self.spec.entry)
        inputs = digest(
            [self.spec, self.aiter.gpu, self.kernel_lists, self.rows_and_sources_hash, config],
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
            # Hide the GPUs: the codegen of AITER 0.1.7 would keep only a visible GPU's rows.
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
        changes = {sources.in_aiter(root, file): text for file, text in self.kernel_lists.items()}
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
    # AITER repeats an error with different prefixes, so only the first line of each message counts.
    line_by_message: dict[str, str] = {}
    for line in filter(_ERROR.search, lines):
        line_by_message.setdefault(line.rpartition("error: ")[2], line)
    shown = list(line_by_message.values())[:_SHOWN_ERRORS] or lines[-1:]
    return "\n".join(line.strip()[:400] for line in shown)


def _mirror(source: Path, to: Path, changes: Mapping[Path, str]) -> None:
    """Makes `to` a tree of links to `source`, in which the files of `changes` have a new text."""
    to.parent.mkdir(parents=True, exist_ok=True)
    if source in changes:
        to.write_text(changes[source], encoding="utf-8")
    elif source.suffix == ".py" and any(path.parent == source.parent for path in changes):
        # Copy the scripts beside a changed list. Python follows a script's symlink to find its
        # imports, so a linked codegen script would import the original list.
        shutil.copy(source, to)
    elif any(path.is_relative_to(source) for path in changes):
        for child in source.iterdir():
            if child.name != "__pycache__":
                _mirror(child, to / child.name, changes)
    else:
        to.symlink_to(source)
