"""Reads the fixed lists of CK kernels that an AITER can build, and adds kernels to them.

A list is a Python dict in AITER's source, from which AITER generates C++. If a winning kernel is
not in the list, the export adds a line for it. This module parses the source and never runs it.
"""

import ast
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

# In a GEMM's file, the list has one of these variable names.
_GEMM_LISTS = ("kernels_list", "candidate_kernels_dict")


@dataclass
class KernelList:
    """One dictionary in AITER's source, whose entries read `34: kernelInstance(256, 16, ...),`."""

    constructor: str
    parameters: list[str]
    """The constructor's parameters that have no default."""
    name_has_repeats: bool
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
        for kernel_id, listed_fields in self.kernels.items():
            if listed_fields == wanted:
                return kernel_id
        return None

    def add(self, fields: Mapping[str, Any]) -> int:
        """Adds a kernel, and returns its id.

        The id is the lowest free one, because the code generators of old releases skip all kernels
        after a gap in the ids.
        """
        kernel_id = 0
        while kernel_id in self.kernels:
            kernel_id += 1
        self.kernels[kernel_id] = {name: fields[name] for name in self.parameters}
        self.added.append(kernel_id)
        return kernel_id

    def added_lines(self) -> list[str]:
        """Returns a line of Python source for each added kernel."""
        lines = []
        for kernel_id in self.added:
            arguments = ", ".join(map(repr, self.kernels[kernel_id].values()))
            lines.append(f"    {kernel_id}: {self.constructor}({arguments}),\n")
        return lines


@dataclass
class ListFile:
    """A source file of AITER's that holds kernel lists."""

    name: str
    """The file's path in a checkout of AITER."""
    text: str
    lists: dict[str, KernelList]
    """The lists, by the names of their variables."""

    @property
    def gemm_list(self) -> KernelList:
        return next(self.lists[name] for name in _GEMM_LISTS if name in self.lists)

    def names(self, format: Format) -> dict[int, str]:
        """Returns the name of each kernel in `gemm_list`, by the kernel's id."""
        gemm_list = self.gemm_list
        return {
            kernel_id: kernel_names.gemm_name(
                format, fields, with_repeats=gemm_list.name_has_repeats
            )
            for kernel_id, fields in gemm_list.kernels.items()
        }

    def with_additions(self) -> str:
        """Returns the file's text with the lines of the added kernels."""
        lines = self.text.splitlines(keepends=True)
        # Insert from the bottom up, so that the line numbers of the other lists stay right.
        for kernel_list in sorted(self.lists.values(), key=lambda each: -each.last_line):
            position = kernel_list.last_line
            lines[position:position] = kernel_list.added_lines()
        return "".join(lines)


def read_lists(install: Install, format: Format) -> ListFile | None:
    """Returns the file that lists a table's CK kernels, or None if the install lacks it."""
    folder = install.csrc / format.ck_folder
    paths = [*sorted(folder.glob("*_instance.py")), *sorted(folder.glob("*_common.py"))]
    for path in paths:
        if "cktile" in path.name:
            continue
        text = read_text(path)
        try:
            lists = _lists_in(ast.parse(text), text.splitlines())
        except (SyntaxError, ValueError) as error:
            message = f"{path} is not a kernel list ({error}); restore AITER's file"
            raise TuneError(message) from None
        has_gemm_list = any(name in lists for name in _GEMM_LISTS)
        if lists and (format is MOE or has_gemm_list):
            return ListFile(f"csrc/{format.ck_folder}/{path.name}", text, lists)
    return None


def _lists_in(module: ast.Module, lines: list[str]) -> dict[str, KernelList]:
    """Returns each top-level `name = {0: SomeClass(...), ...}` whose class is in the same file."""
    classes = {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
    lists = {}
    for node in module.body:
        # The pattern tests only the dict's first value, which must call a plain name.
        match node:
            case ast.Assign(
                targets=[ast.Name(name)],
                value=ast.Dict(values=[ast.Call(func=ast.Name(constructor)), *_]) as entries,
            ):
                # New entries are inserted as whole lines, so the `{` must end its line.
                brace_ends_line = re.search(r"\{\s*(#.*)?$", lines[node.lineno - 1])
                if constructor in classes and brace_ends_line:
                    lists[name] = _kernel_list(classes[constructor], entries, lines)
    return lists


def _kernel_list(definition: ast.ClassDef, entries: ast.Dict, lines: list[str]) -> KernelList:
    """Parses the dict `entries`, whose values are calls of the dataclass `definition`."""
    # A field is declared as `name: type`, and has a `value` only if it has a default.
    declared = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    parameters = [ast.unparse(node.target) for node in declared if node.value is None]
    kernels = {}
    for key, call in zip(entries.keys, entries.values, strict=True):
        if key and isinstance(call, ast.Call):
            arguments = dict(zip(parameters, call.args, strict=False))
            for keyword in call.keywords:
                if keyword.arg in parameters:
                    arguments[keyword.arg] = keyword.value
            fields = {name: ast.literal_eval(node) for name, node in arguments.items()}
            kernels[ast.literal_eval(key)] = fields
    # The class builds a kernel's name from its fields, so see whether it reads `self.WAVE_MAP_M`.
    attributes = {node.attr for node in ast.walk(definition) if isinstance(node, ast.Attribute)}
    name_has_repeats = "WAVE_MAP_M" in attributes
    # New entries go after the last entry. If that entry has no trailing comma, a line after it
    # would be a syntax error, so they go after the `{` instead.
    last_entry_line = entries.values[-1].end_lineno or entries.lineno
    ends_in_comma = re.search(r"\)\s*,\s*(#.*)?$", lines[last_entry_line - 1])
    insert_after = last_entry_line if ends_in_comma else entries.lineno
    return KernelList(definition.name, parameters, name_has_repeats, kernels, insert_after)
