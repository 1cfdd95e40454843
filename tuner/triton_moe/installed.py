"""Loads single functions from the source files of an installed vLLM or SGLang.

We need the server's Triton MoE kernel and its default-config function. Importing a server takes
many seconds, a gigabyte of memory and a GPU, and every compiler process would pay that cost. So we
parse the file, and run only the definitions that we need.
"""

import __future__

import ast
import functools
import importlib.util
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tuner.errors import TuneError


def find_package(name: str) -> Path | None:
    """Returns the folder of an installed package, without importing it."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def source_text(file: Path) -> str:
    return file.read_text(encoding="utf-8")


def load_functions(file: Path, names: Collection[str], **imports: object) -> dict[str, Any]:
    """Runs the named top-level definitions of a file, which see `imports` as their globals.

    Raises:
        TuneError: The file does not define one of the names.
    """
    tree = ast.parse(source_text(file))
    definitions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if missing := [name for name in names if name not in definitions]:
        raise TuneError(f"{file} does not define {missing[0]}")
    tree.body = [definitions[name] for name in names]
    namespace = {"__name__": file.stem, **imports}
    # The annotations name types that the file imports, so they must not be evaluated.
    exec(compile(tree, file, "exec", __future__.annotations.compiler_flag), namespace)
    return namespace
