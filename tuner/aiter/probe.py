"""Asks AITER's own Python how it loads a table and names a module, without torch or a GPU.

One AITER source file is run at a time. The file's imports are mocks, except for the standard
library and pandas. Neither the file nor the mocks enter `sys.modules`.
"""

import builtins
import functools
import inspect
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.aiter import formats
from tuner.aiter.deploy import tables
from tuner.aiter.deploy.modules import CSRC_MARK, ModuleSpec
from tuner.aiter.formats import Format
from tuner.devices import DEFAULT_TARGET
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.ops.moe import Moe
from tuner.tables.row import TAG

MOE_MODULES = "module_moe_ck2stages"
"""The prefix of every CK MoE module's name. It is also their key in `optCompilerConfig.json`."""
_AITER_DTYPES = {"int8": "i8", "fp4": "fp4x2"}
"""The types for which `aiter.dtypes` has another name than we have."""
_ANY_SIZE = 16


def why_loader_fails(
    root: Path, format: Format, columns: Sequence[str], key: Sequence[str]
) -> str | None:
    """Returns why AITER's loader does not take a table with these columns and this key, or None."""
    import pandas

    if format.variable not in read_text(root / "aiter/jit/core.py"):
        return f"this AITER does not read {format.variable}"
    indexed: list[set[str]] = []

    class Frame(pandas.DataFrame):
        """A table that records the columns by which AITER indexes it."""

        @property
        def _constructor(self) -> type["Frame"]:
            return Frame

        def set_index(self, keys: Any, *arguments: Any, **options: Any) -> Any:
            indexed.append(set(keys))
            return super().set_index(keys, *arguments, **options)

    def read_csv(file: str, **_: Any) -> Frame:
        return Frame(pandas.read_csv(file))

    spy = _mock(**vars(pandas) | {"read_csv": read_csv})
    names = format.op.lookups or format.op.loaders
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, format.file_name)
        table.write_text(tables.render([dict.fromkeys(columns, "1")], columns))
        settings = {f"{format.variable}_FILE": str(table)}
        settings |= {"AITER_CONFIGS": _mock(**settings)}
        try:
            members = _run_file(root / format.op.file, settings, {"pandas": spy})
            if not (loader := next((members[name] for name in names if name in members), None)):
                return f"this AITER's {format.op.file} has no {names[0]}"
            _call_with_any_shape(loader, table)
        except Exception as error:
            # After the table is loaded, the rest of the function may well trip over a mock.
            if not indexed:
                return f"AITER's loader of {format.file_name} raises {error!r}"
    if indexed and (different := indexed[0] ^ (set(key) - {TAG})):
        return (
            f"AITER's loader of {format.file_name} has another key than we know: {min(different)}"
        )
    return None


def moe_module(root: Path, layer: Moe, *, splits: bool = False) -> ModuleSpec:
    """Returns the module in which AITER looks for the CK kernels of a layer's type.

    A first stage that splits K has a module of its own, which `splits` asks for.

    Raises:
        TuneError: If this AITER does not name its modules in a way that we know.
    """
    file = root / formats.MOE_OPS
    # Only `act_type` and `q_type` are used below, and they are the same on every GPU.
    cells = formats.MOE.cells(layer, DEFAULT_TARGET.gfx)
    try:
        members = _moe_ops(file, file.stat().st_mtime_ns)
        types = [
            members["torch"].int4 if name == "int4" else getattr(members["dtypes"], name)
            for ours in (layer.dtype, layer.weight_dtype, layer.out_dtype)
            for name in [_AITER_DTYPES.get(ours, ours)]
        ]
        weighted_stage, is_shuffled = 1 if layer.weight_first else 2, True
        arguments = [*types, cells["act_type"], cells["q_type"], weighted_stage, is_shuffled]
        name, commands = members["get_moe_stage_module"](*arguments, *([True] if splits else []))
    except Exception as error:
        raise TuneError(f"{file} names no CK module for this layer ({error!r})") from None
    return ModuleSpec(name, MOE_MODULES, list(commands), libtype="", picks_by_name=True)


@functools.cache
def _moe_ops(file: Path, _changed_ns: int) -> dict[str, Any]:
    """Returns the file's globals. `_changed_ns` keys the cache, so a changed file runs again."""
    return _run_file(file, {"AITER_CSRC_DIR": CSRC_MARK}, {})


def _run_file(file: Path, names: Mapping[str, Any], modules: Mapping[str, Any]) -> dict[str, Any]:
    """Runs a file with mocked imports, and returns its globals.

    Each mock has `names` as its attributes. A module in `modules` is imported in place of a mock.
    """

    def keep_function(*_: Any, **__: Any) -> Callable[[Any], Any]:
        return lambda function: function

    def importer(name: str, _globals: Any, _locals: Any, wanted: Any, level: int) -> Any:
        if not level and name.partition(".")[0] in sys.stdlib_module_names:
            return builtins.__import__(name, fromlist=wanted)
        return modules.get(name) or _mock(**names, torch_compile_guard=keep_function)

    members = {
        "__name__": __name__,
        "__file__": str(file),
        "__builtins__": vars(builtins) | {"__import__": importer, "print": _mock()},
    }
    exec(compile(read_text(file), file, "exec"), members)
    return members


def _mock(**members: Any) -> Any:
    from unittest.mock import MagicMock

    return MagicMock(**{name: value for name, value in members.items() if name[:1] != "_"})


def _call_with_any_shape(loader: Callable[..., Any], table: Path) -> None:
    parameters = inspect.signature(loader).parameters
    arguments: dict[str, object] = {
        name: _ANY_SIZE for name, found in parameters.items() if found.default is found.empty
    }
    if "tuned_file" in parameters:
        arguments["tuned_file"] = str(table)
    loader(**arguments)
