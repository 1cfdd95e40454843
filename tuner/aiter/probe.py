"""Runs single files of AITER's Python to learn two things, without torch or a GPU.

`why_loader_fails` tests whether an unfamiliar release of AITER can load a table that we export.
`moe_module` asks AITER which of its compiled modules holds the CK kernels of a MoE layer.

While one of AITER's files runs, each of its imports returns a mock, except that the standard
library is real. `why_loader_fails` also supplies a working pandas. Neither the file nor the
    mocks enter `sys.modules`.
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

    Args:
        root: The folder of the AITER to test.
        format: Describes the table: the environment variable that names it, and the op it serves.
    """
    if format.variable not in read_text(root / "aiter/jit/core.py"):
        return f"this AITER does not read {format.variable}"
    index_columns: list[set[str]] = []
    spying_pandas = _spying_pandas(index_columns)
    # An op's lookup function loads the table. An op that looks rows up in C++ has a separate loader
    # instead. Either function has had several names in AITER's releases.
    loader_names = format.op.lookups or format.op.loaders
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, format.file_name)
        dummy_row = dict.fromkeys(columns, "1")
        table.write_text(tables.render([dummy_row], columns))
        # Old releases import the table's path as a constant. New ones read the same name as an
        # attribute of `AITER_CONFIGS`.
        path_constant = {f"{format.variable}_FILE": str(table)}
        importable = {**path_constant, "AITER_CONFIGS": _mock(**path_constant)}
        try:
            file_globals = _run_file(
                root / format.op.file, attributes=importable, modules={"pandas": spying_pandas}
            )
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
    expected = set(key) - {TAG}  # AITER's lookups do not index by the column `_tag`
    if different := expected.symmetric_difference(index_columns[0]):
        return (
            f"AITER's loader of {format.file_name} has another key than we know: {min(different)}"
        )
    return None


def _spying_pandas(index_columns: list[set[str]]) -> Any:
    """Returns a copy of the pandas module that appends each `set_index` call's columns to a list.

    Only the frames that come from its `read_csv` are watched.
    """
    import pandas

    class SpyingFrame(pandas.DataFrame):
        @property
        def _constructor(self) -> type["SpyingFrame"]:
            return SpyingFrame  # pandas builds derived frames with this, so they are watched too

        def set_index(self, keys: Any, *arguments: Any, **options: Any) -> Any:
            index_columns.append({keys} if isinstance(keys, str) else set(keys))
            return super().set_index(keys, *arguments, **options)

    def read_csv(file: str, **_: Any) -> SpyingFrame:
        return SpyingFrame(pandas.read_csv(file))

    module = _mock(**vars(pandas))
    module.read_csv = read_csv
    return module


def moe_module(root: Path, layer: Moe, *, splits: bool = False) -> ModuleSpec:
    """Returns the module in which AITER looks for the CK kernels of a layer's type.

    The stage 1 kernels that split K have a module of their own, which `splits=True` returns.

    Raises:
        TuneError: If this AITER does not name its modules in a way that we know.
    """
    file = root / formats.MOE_OPS
    # These are the layer's cells in AITER's MoE table. Any GPU will do, because only the activation
    # (`act_type`) and the quantisation (`q_type`) are used.
    cells = formats.MOE.cells(layer, DEFAULT_TARGET.gfx)
    try:
        moe_ops = _moe_ops_globals(file, file.stat().st_mtime_ns)
        our_types = (layer.dtype, layer.weight_dtype, layer.out_dtype)
        types = [_aiter_dtype(moe_ops, dtype) for dtype in our_types]
        routing_weight_stage = 1 if layer.weight_first else 2
        is_preshuffled = True
        arguments = [*types, cells["act_type"], cells["q_type"]]
        arguments += [routing_weight_stage, is_preshuffled]
        if splits:  # False is left out, because a release without split-K lacks this parameter
            arguments.append(True)
        name, generator_commands = moe_ops["get_moe_stage_module"](*arguments)
    except Exception as error:
        raise TuneError(f"{file} names no CK module for this layer ({error!r})") from None
    return ModuleSpec(
        name, entry=MOE_MODULES, commands=list(generator_commands), libtype="", picks_by_name=True
    )


def _aiter_dtype(moe_ops: Mapping[str, Any], dtype: str) -> Any:
    """Returns the mock that stands for `dtype` in AITER's file, whose globals are `moe_ops`."""
    if dtype == "int4":
        return moe_ops["torch"].int4
    return getattr(moe_ops["dtypes"], _AITER_DTYPES.get(dtype, dtype))


@functools.cache
def _moe_ops_globals(file: Path, _changed_ns: int) -> dict[str, Any]:
    """Returns the file's globals. `_changed_ns` keys the cache, so a changed file runs again."""
    # The generator's commands get a placeholder for AITER's `csrc` folder, for a build to fill in.
    return _run_file(file, attributes={"AITER_CSRC_DIR": CSRC_MARK}, modules={})


def _run_file(
    file: Path, attributes: Mapping[str, Any], modules: Mapping[str, Any]
) -> dict[str, Any]:
    """Runs a file with mocked imports, and returns its globals.

    Args:
        attributes: The names that the file can import from any mock, with their real values.
        modules: The modules to use in place of mocks, by name.
    """

    def no_op_decorator(*_: Any, **__: Any) -> Callable[[Any], Any]:
        return lambda function: function

    def importer(name: str, _globals: Any, _locals: Any, fromlist: Any, level: int) -> Any:
        is_absolute = level == 0
        if is_absolute and name.partition(".")[0] in sys.stdlib_module_names:
            return builtins.__import__(name, fromlist=fromlist)
        # As a mock, AITER's decorator `torch_compile_guard` would replace its functions with mocks.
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
