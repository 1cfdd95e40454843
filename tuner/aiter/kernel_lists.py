"""Reads the fixed lists of CK kernels that an AITER can build, and adds kernels to them.

The lists are Python source. This module parses them and never runs them.
"""

import ast
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tuner.aiter import kernel_names
from tuner.aiter.formats import MOE, Format
from tuner.aiter.install import Install
from tuner.aiter.kernel_names import Fields
from tuner.errors import TuneError
from tuner.files import read_text

_GEMM_LISTS = ("kernels_list", "candidate_kernels_dict")


@dataclass
class KernelList:
    """One dictionary in AITER's source, whose entries read `34: kernelInstance(256, 16, ...),`."""

    constructor: str
    parameters: list[str]
    """The constructor's parameters that have no default."""
    names_waves: bool
    """Whether the kernels' names include MXdlPerWave and NXdlPerWave (`WAVE_MAP_*`)."""
    kernels: dict[int, Fields]
    """Each kernel's arguments, by its id."""
    last_line: int
    """The line of the source after which new entries go."""
    added: list[int] = field(default_factory=list)
    """The ids of the kernels that the source does not have yet."""

    def find(self, fields: Mapping[str, Any]) -> int | None:
        """Returns the id of the kernel with these fields, if the list has it."""
        wanted = {name: fields.get(name) for name in self.parameters}
        return next((number for number, found in self.kernels.items() if found == wanted), None)

    def add(self, fields: Mapping[str, Any]) -> int:
        """Adds a kernel under the lowest free id, because old generators skip ids past a gap."""
        number = next(n for n in itertools.count() if n not in self.kernels)
        self.kernels[number] = {name: fields[name] for name in self.parameters}
        self.added.append(number)
        return number

    def added_lines(self) -> list[str]:
        calls = ((n, ", ".join(map(repr, self.kernels[n].values()))) for n in self.added)
        return [f"    {n}: {self.constructor}({arguments}),\n" for n, arguments in calls]


@dataclass
class ListFile:
    """A source file of AITER's that holds kernel lists."""

    name: str
    """The file's path, as a checkout spells it."""
    text: str
    lists: dict[str, KernelList]
    """The lists, by the names of their variables."""

    @property
    def gemm_list(self) -> KernelList:
        return next(self.lists[name] for name in _GEMM_LISTS if name in self.lists)

    def names(self, format: Format) -> dict[int, str]:
        """Returns the names of a GEMM family's kernels, by id."""
        found = self.gemm_list
        return {
            number: kernel_names.gemm_name(format, fields, with_waves=found.names_waves)
            for number, fields in found.kernels.items()
        }

    def with_additions(self) -> str:
        """Returns the file's text with the lines of the added kernels."""
        lines = self.text.splitlines(keepends=True)
        for found in sorted(self.lists.values(), key=lambda found: -found.last_line):
            lines[found.last_line : found.last_line] = found.added_lines()
        return "".join(lines)


def read_lists(install: Install, format: Format) -> ListFile | None:
    """Returns the file that lists a table's CK kernels, or None if the install lacks it."""
    folder = install.csrc / format.ck_folder
    paths = [*sorted(folder.glob("*_instance.py")), *sorted(folder.glob("*_common.py"))]
    for path in (path for path in paths if "cktile" not in path.name):
        text = read_text(path)
        try:
            lists = _lists_in(ast.parse(text), text.splitlines())
        except (SyntaxError, ValueError) as error:
            raise TuneError(f"{path} is no kernel list ({error}); restore AITER's file") from None
        if lists and (format is MOE or lists.keys() & _GEMM_LISTS):
            return ListFile(f"csrc/{format.ck_folder}/{path.name}", text, lists)
    return None


def _lists_in(module: ast.Module, lines: list[str]) -> dict[str, KernelList]:
    classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
    lists = {}
    for node in module.body:
        match node:
            case ast.Assign(
                targets=[ast.Name(name)],
                value=ast.Dict(values=[ast.Call(func=ast.Name(constructor)), *_]) as entries,
            ) if constructor in classes and re.search(r"\{\s*(#.*)?$", lines[node.lineno - 1]):
                lists[name] = _kernel_list(classes[constructor], entries, lines)
    return lists


def _kernel_list(definition: ast.ClassDef, entries: ast.Dict, lines: list[str]) -> KernelList:
    declared = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    parameters = [ast.unparse(node.target) for node in declared if node.value is None]
    kernels = {}
    for key, call in zip(entries.keys, entries.values, strict=True):
        if key and isinstance(call, ast.Call):
            given = dict(zip(parameters, call.args, strict=False))
            given |= {word.arg: word.value for word in call.keywords if word.arg in parameters}
            kernels[ast.literal_eval(key)] = {n: ast.literal_eval(v) for n, v in given.items()}
    spelt = {node.attr for node in ast.walk(definition) if isinstance(node, ast.Attribute)}
    # New entries go last if the last entry's line ends in a comma, and otherwise first.
    end = entries.values[-1].end_lineno or entries.lineno
    last_line = end if re.search(r"\)\s*,\s*(#.*)?$", lines[end - 1]) else entries.lineno
    return KernelList(definition.name, parameters, "WAVE_MAP_M" in spelt, kernels, last_line)
