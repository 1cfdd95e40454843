"""Runs single files of AITER's Python to learn two things, without torch or a GPU.

`why_loader_fails` tests whether a release that we have not seen can load a table that we export.
`moe_module` asks which compiled module holds the CK kernels of a MoE layer.

While such a file runs, each of its imports returns a mock, except those of the standard library and
pandas. Neither the file nor the mocks enter `sys.modules`.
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
"""Maps our name for a type to its name in `aiter.dtypes`, where the two differ."""
_ANY_SIZE = 16
"""An arbitrary M, N or K, for a call that is made only to have AITER load its table."""


def why_loader_fails(
    root: Path, format: Format, columns: Sequence[str], key: Sequence[str]
) -> str | None:
    """Returns why AITER cannot load a table with these `columns` and this `key`, or None.

    This writes a table of one row, calls AITER's loader on it, and watches which columns the loader
    passes to pandas' `set_index`. Those columns must be `key`.
    """
    import pandas

    if format.variable not in read_text(root / "aiter/jit/core.py"):
        return f"this AITER does not read {format.variable}"
    index_columns: list[set[str]] = []

    class Frame(pandas.DataFrame):
        """A table that records the columns by which AITER indexes it."""

        @property
        def _constructor(self) -> type["Frame"]:
            return Frame  # pandas builds derived frames with this, so they record too

        def set_index(self, keys: Any, *arguments: Any, **options: Any) -> Any:
            index_columns.append(set(keys))
            return super().set_index(keys, *arguments, **options)

    def read_csv(file: str, **_: Any) -> Frame:
        return Frame(pandas.read_csv(file))

    spying_pandas = _mock(**vars(pandas))
    spying_pandas.read_csv = read_csv
    # The table is loaded by the op's lookup function, or by a separate loader if C++ looks rows up.
    # Both have had several names.
    loader_names = format.op.lookups or format.op.loaders
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, format.file_name)
        table.write_text(tables.render([dict.fromkeys(columns, "1")], columns))
        # Old releases import the table's path as a constant. New ones get it from `AITER_CONFIGS`.
        settings = {f"{format.variable}_FILE": str(table)}
        settings |= {"AITER_CONFIGS": _mock(**settings)}
        try:
            file_globals = _run_file(root / format.op.file, settings, {"pandas": spying_pandas})
            loaders = [file_globals[name] for name in loader_names if name in file_globals]
            if not loaders:
                return f"this AITER's {format.op.file} has no {loader_names[0]}"
            _call_with_any_shape(loaders[0], table)
        except Exception as error:
            # An error after `set_index` is harmless: the loader's later code may fail on a mock.
            if not index_columns:
                return f"AITER's loader of {format.file_name} raises {error!r}"
    if not index_columns:  # the loader ran without `set_index`, so there is no key to compare
        return None
    expected = set(key) - {TAG}
    if different := expected.symmetric_difference(index_columns[0]):
        return (
            f"AITER's loader of {format.file_name} has another key than we know: {min(different)}"
        )
    return None


def moe_module(root: Path, layer: Moe, *, splits: bool = False) -> ModuleSpec:
    """Returns the module in which AITER looks for the CK kernels of a layer's type.

    AITER keeps the stage 1 kernels that split K in a separate module. `splits=True` returns that.

    Raises:
        TuneError: If this AITER does not name its modules in a way that we know.
    """
    file = root / formats.MOE_OPS
    # Only `act_type` and `q_type` are used below, and they are the same on every GPU.
    cells = formats.MOE.cells(layer, DEFAULT_TARGET.gfx)
    try:
        moe_ops = _moe_ops(file, file.stat().st_mtime_ns)
        our_types = (layer.dtype, layer.weight_dtype, layer.out_dtype)
        types = [_aiter_dtype(moe_ops, dtype) for dtype in our_types]
        # This is the stage that multiplies by the router's weights.
        weighted_stage = 1 if layer.weight_first else 2
        is_shuffled = True
        arguments = [*types, cells["act_type"], cells["q_type"], weighted_stage, is_shuffled]
        if splits:  # a release without split-K stages lacks this last parameter
            arguments.append(True)
        name, commands = moe_ops["get_moe_stage_module"](*arguments)
    except Exception as error:
        raise TuneError(f"{file} names no CK module for this layer ({error!r})") from None
    return ModuleSpec(name, MOE_MODULES, list(commands), libtype="", picks_by_name=True)


def _aiter_dtype(moe_ops: Mapping[str, Any], dtype: str) -> Any:
    """Returns the mock that stands for `dtype` in AITER's file, whose globals are `moe_ops`."""
    if dtype == "int4":
        return moe_ops["torch"].int4
    return getattr(moe_ops["dtypes"], _AITER_DTYPES.get(dtype, dtype))


@functools.cache
def _moe_ops(file: Path, _changed_ns: int) -> dict[str, Any]:
    """Returns the file's globals. `_changed_ns` keys the cache, so a changed file runs again."""
    return _run_file(file, {"AITER_CSRC_DIR": CSRC_MARK}, {})


def _run_file(
    file: Path, attributes: Mapping[str, Any], modules: Mapping[str, Any]
) -> dict[str, Any]:
    """Runs a file with mocked imports, and returns its globals.

    Every mock module gets `attributes`. An import of a name in `modules` gets that value instead.
    """

    def no_op_decorator(*_: Any, **__: Any) -> Callable[[Any], Any]:
        return lambda function: function

    def importer(name: str, _globals: Any, _locals: Any, fromlist: Any, level: int) -> Any:
        if not level and name.partition(".")[0] in sys.stdlib_module_names:
            return builtins.__import__(name, fromlist=fromlist)
        return modules.get(name) or _mock(**attributes, torch_compile_guard=no_op_decorator)

    file_globals = {
        "__name__": __name__,
        "__file__": str(file),
        "__builtins__": vars(builtins) | {"__import__": importer, "print": _mock()},
    }
    exec(compile(read_text(file), file, "exec"), file_globals)
    return file_globals


def _mock(**members: Any) -> Any:
    """Returns a `MagicMock` with the public `members` as its attributes."""
    from unittest.mock import MagicMock

    public = {name: value for name, value in members.items() if not name.startswith("_")}
    return MagicMock(**public)


def _call_with_any_shape(loader: Callable[..., Any], table: Path) -> None:
    """Calls `loader` with `_ANY_SIZE` for each required parameter, to make it load `table`."""
    parameters = inspect.signature(loader).parameters
    arguments: dict[str, object] = {
        name: _ANY_SIZE
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
    }
    if "tuned_file" in parameters:
        arguments["tuned_file"] = str(table)
    loader(**arguments)
