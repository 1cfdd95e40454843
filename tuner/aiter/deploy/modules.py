"""Builds the modules that an export's rows need with AITER's own builder, and finds them again.

Each build is stored under a hash of all that went into it. A server therefore never gets a module
that was made for other rows, other sources or another GPU.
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
_SIZE_FILE = "size"
_SHOWN_ERRORS = 3
# Matches a compiler's or a generator's error, but not the `RuntimeError` that AITER wraps it in.
_ERROR = re.compile(r"^(\S.*)?\berror: |^(?!RuntimeError)\w+Error: ")


class ModuleSpec(NamedTuple):
    """How AITER builds one of its modules."""

    name: str
    entry: str
    """Its entry in `optCompilerConfig.json`. All the CK MoE modules share one."""
    commands: list[str]
    """The generator's commands, where they are not those of the entry."""
    libtype: str
    """The `libtype` of the rows that its generator reads. Empty if it reads no table."""
    picks_by_name: bool
    """Whether each call names its kernel. Otherwise the rows are compiled into the module."""


@dataclass(frozen=True)
class ModuleBuild:
    """One module for one GPU, with everything that it is built from."""

    aiter: AiterSetup
    spec: ModuleSpec
    kernels: Sequence[str]
    """The names of our rows' kernels, which the module must hold."""
    lists: Mapping[str, str]
    """The text of each kernel list that has gained kernels, by its path in a checkout."""
    tables: Mapping[str, str]
    """The text of the table that its generator reads, by AITER's variable for it."""
    inputs: str
    """A hash of the rows and of the table's own sources."""

    @property
    def is_needed(self) -> bool:
        """Whether AITER's own build of the module cannot serve our rows."""
        stock = self.aiter.stock_modules.get(self.spec.name)
        return not (self.spec.picks_by_name and stock and not missing_kernels(stock, self.kernels))

    def find(self, places: Sequence[Path]) -> Path | None:
        """Returns the built file, if one of the folders in `places` has a complete copy."""
        name = self._folder_name()
        for folder in (place / name for place in places):
            file, size = folder / f"{self.spec.name}.so", folder / _SIZE_FILE
            if file.is_file() and size.is_file() and size.read_text() == str(file.stat().st_size):
                return None if self._lacks_kernels(file) else file
        return None

    def require_compiler(self) -> None:
        if not find_rocm_tool("hipcc", self.aiter.environment):
            raise NoCompilerError("AITER's compiler, hipcc, is not on this machine")

    def build(self, place: Path) -> None:
        """Compiles the module into `place`, and proves that it holds our kernels. Needs no GPU.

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
            proofs = [file] if self.spec.picks_by_name else headers
            missing = list(self.kernels)
            for proof in proofs:
                missing = missing_kernels(proof, missing)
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
        root, environment = self.aiter.root, self.aiter.environment
        entries = json.loads((root / "aiter/jit/optCompilerConfig.json").read_bytes())
        inputs = digest(
            [self.spec, self.aiter.gpu, self.lists, self.inputs, entries.get(self.spec.entry)],
            [sources.source_hash(root, name) for name in _COMMON_SOURCES],
            [sys.implementation.cache_tag, sources.torch_version(), environment.get("CK_DIR")],
        )
        return f"modules/{self.spec.name}-{inputs}"

    def _run_builder(self, scratch: Path, log: Path) -> int:
        root, gpu = self.aiter.root, self.aiter.gpu
        environment = {
            **self.aiter.environment,
            "AITER_JIT_DIR": str(scratch / "jit"),
            "AITER_REBUILD": "0",
            "GPU_ARCHS": gpu.gfx,
            "CU_NUM": str(gpu.cu_num),
            # The generators of 0.1.7 would keep only the rows of a GPU that they can see.
            "HIP_VISIBLE_DEVICES": "-1",
            "CUDA_VISIBLE_DEVICES": "-1",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        for variable, text in self.tables.items():
            table = scratch / f"{variable}.csv"
            table.write_text(text, encoding="utf-8")
            environment[variable] = str(table)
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
    """Returns the names that a file does not hold. A module keeps them as plain strings."""
    if not file.stat().st_size:
        return list(names)
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return [name for name in names if not re.search(rb"%b\b" % re.escape(name.encode()), data)]


def compiler_errors(output: str) -> str:
    """Returns the first errors in the output of a build, or else its last line."""
    lines = re.sub(r"\x1b\[\d+m", "", output).strip().splitlines()
    errors = dict.fromkeys(filter(_ERROR.search, lines))
    return "\n".join(line.strip()[:400] for line in list(errors)[:_SHOWN_ERRORS] or lines[-1:])


def _mirror(source: Path, to: Path, changes: Mapping[Path, str]) -> None:
    """Makes `to` a tree of links to `source`, in which the files of `changes` have a new text."""
    to.parent.mkdir(parents=True, exist_ok=True)
    if source in changes:
        to.write_text(changes[source], encoding="utf-8")
    elif source.suffix == ".py" and any(path.parent == source.parent for path in changes):
        shutil.copy(source, to)  # a generator imports its list from beside its real file
    elif any(path.is_relative_to(source) for path in changes):
        for child in source.iterdir():
            if child.name != "__pycache__":
                _mirror(child, to / child.name, changes)
    else:
        to.symlink_to(source)
