"""The fixed lists of CK kernels that an AITER can build, and the lines that add one.

The lists are Python source. They are parsed and never run.
"""

import ast
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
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
    """One dictionary of ids and calls of one constructor."""

    constructor: str
    parameters: list[str]
    """The constructor's, without those that have defaults."""
    names_waves: bool
    """Whether names spell the repeats of each wave."""
    kernels: dict[int, Fields]
    opening_line: int
    added: list[int]

    def find(self, fields: Mapping[str, Any]) -> int | None:
        wanted = {name: fields.get(name) for name in self.parameters}
        return next((number for number, found in self.kernels.items() if found == wanted), None)

    def add(self, fields: Mapping[str, Any]) -> int:
        """Under the lowest free id: old generators skip in silence an id above their count."""
        number = next(n for n in itertools.count() if n not in self.kernels)
        self.kernels[number] = {name: fields[name] for name in self.parameters}
        self.added.append(number)
        return number

    def added_lines(self) -> list[str]:
        calls = ((n, ", ".join(map(repr, self.kernels[n].values()))) for n in self.added)
        return [f"    {n}: {self.constructor}({arguments}),\n" for n, arguments in calls]


@dataclass
class ListFile:
    name: str
    """The path, as in a checkout."""
    text: str
    lists: dict[str, KernelList]
    """By the name of the variable."""

    @property
    def gemm_list(self) -> KernelList:
        return next(self.lists[name] for name in _GEMM_LISTS if name in self.lists)

    def names(self, format: Format) -> dict[int, str]:
        """Of a GEMM family's kernels, by id."""
        found = self.gemm_list
        return {
            number: kernel_names.gemm_name(format, fields, with_waves=found.names_waves)
            for number, fields in found.kernels.items()
        }

    def with_additions(self) -> str:
        lines = self.text.splitlines(keepends=True)
        for found in sorted(self.lists.values(), key=lambda found: -found.opening_line):
            lines[found.opening_line : found.opening_line] = found.added_lines()
        return "".join(lines)


def read_lists(install: Install, format: Format) -> ListFile | None:
    """None where the install has no CK sources for the family."""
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
                lists[name] = _kernel_list(classes[constructor], entries)
    return lists


def _kernel_list(definition: ast.ClassDef, entries: ast.Dict) -> KernelList:
    declared = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    parameters = [ast.unparse(node.target) for node in declared if node.value is None]
    kernels = {}
    for key, call in zip(entries.keys, entries.values, strict=True):
        if key and isinstance(call, ast.Call):
            given = dict(zip(parameters, call.args, strict=False))
            given |= {word.arg: word.value for word in call.keywords if word.arg in parameters}
            kernels[ast.literal_eval(key)] = {n: ast.literal_eval(v) for n, v in given.items()}
    spelt = {node.attr for node in ast.walk(definition) if isinstance(node, ast.Attribute)}
    return KernelList(
        definition.name, parameters, "WAVE_MAP_M" in spelt, kernels, entries.lineno, []
    )
