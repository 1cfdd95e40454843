"""Defines `Problem`, the base class that describes one call of an op: its sizes, types and layouts.

Each field of a problem is both a flag of the op's command and a column of the op's table, in which
a row names the best kernel for one problem. A cell is a field's value as text.

The axis is the one size that varies from call to call, such as a GEMM's M. A series is the set of
problems that differ only along the axis, such as one linear layer at every batch size.
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from typing_extensions import Self

from tuner import values
from tuner.devices import GIB, Device
from tuner.errors import TuneError

if TYPE_CHECKING:
    from tuner.ops.workload import Workload

MISSING_VALUE = "missing value"
"""The code of the error for a required column that has no value."""


@dataclass(frozen=True)
class Column:
    """Describes one field of a problem: its parser, its flag, its help text and its default."""

    name: str
    parse: Callable[[str], Any]
    help: str
    flag: str
    default: Any
    in_key: bool
    """This is False for a column that lookup ignores, such as MoE's routing or a norm's eps."""

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING

    def read(self, text: str, place: str) -> Any:
        """Parses a cell. `place` says where the cell is, for the error message."""
        return values.read(self.parse, text, f"{place}: {self.name}")


def column(
    parse: Callable[[str], Any],
    help: str,
    *,
    default: Any = dataclasses.MISSING,
    flag: str = "",
    in_key: bool = True,
    in_repr: bool = True,
) -> Any:
    """Declares a field of a `Problem`.

    Pass `in_repr=False` when adding a column to an existing op. An interrupted run resumes only if
    the `repr` of its problems is unchanged, so a new field in the `repr` would restart such runs.
    """
    details = {"parse": parse, "help": help, "flag": flag, "in_key": in_key}
    return dataclasses.field(default=default, metadata=details, repr=in_repr)


def cell(value: object) -> str:
    """Returns a field's value as it is written in a table."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "1" if value else "0"
    return str(value)


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """A problem is one call of an op: its sizes, types and layouts.

    A subclass declares its fields with `column`, and rejects invalid values in `__post_init__`. Its
    docstring is the help text of the op's command.
    """

    op: ClassVar[str]
    axis: ClassVar[str]
    """The name of the size that varies from call to call, such as M. Lookup may round it up."""

    if TYPE_CHECKING:
        # Every op declares its own `dtype` column, so this line is only for the type checker. As a
        # real field of the base class, `dtype` would become each table's first column.
        dtype: str

    @property
    @abstractmethod
    def flops(self) -> float:
        """Returns the number of floating-point operations in one call."""

    @property
    @abstractmethod
    def traffic_bytes(self) -> float:
        """Returns the fewest bytes that one call must read from and write to memory."""

    @abstractmethod
    def workload(self) -> "Workload":
        """Returns the `Workload` that makes inputs and references. No other method needs torch."""

    @property
    def footprint_bytes(self) -> float:
        """Returns the device memory that the operands and results take."""
        return self.traffic_bytes

    def with_device_defaults(self, device: Device) -> Self:
        """Returns the problem with device-dependent defaults set, such as MoE's `preshuffle`."""
        return self

    def lookup_shape(self, device: Device) -> Self:
        """Returns the problem under which this call is tuned and looked up.

        For example, a MoE call of 48 tokens uses the row that was tuned at 64 tokens.
        """
        return self.with_device_defaults(device)

    @classmethod
    @functools.cache
    def columns(cls) -> tuple[Column, ...]:
        columns = []
        for field in dataclasses.fields(cls):
            details = dict(field.metadata)
            details["flag"] = details["flag"] or _flag(field.name)
            columns.append(Column(name=field.name, default=field.default, **details))
        return tuple(columns)

    @classmethod
    @functools.cache
    def key_columns(cls) -> tuple[str, ...]:
        """Returns the names of the columns that identify a row."""
        return tuple(column.name for column in cls.columns() if column.in_key)

    @classmethod
    def from_cells(cls, cells: Mapping[str, str], place: str) -> Self:
        """Parses a table's row. An empty or absent cell takes its column's default."""
        fields = {}
        for column in cls.columns():
            text = cells.get(column.name, "")
            if text:
                fields[column.name] = column.read(text, place)
            elif column.required:
                raise TuneError(
                    f"{column.name} is missing",
                    code=MISSING_VALUE,
                    place=place,
                    remedy=f"give it with {column.flag}",
                )
        try:
            return cls(**fields)
        except TuneError as error:
            raise TuneError(f"{place}: {error}") from None

    def fields(self) -> dict[str, Any]:
        """Returns each column's value, by name."""
        return {column.name: getattr(self, column.name) for column in self.columns()}

    def cells(self) -> dict[str, str]:
        """Returns each column's value as a table writes it, by name."""
        return {column.name: cell(getattr(self, column.name)) for column in self.columns()}

    @property
    def key(self) -> tuple[str, ...]:
        """Returns the cells that identify this problem's row in a table."""
        return tuple(cell(getattr(self, name)) for name in self.key_columns())

    @property
    def series(self) -> tuple[str, ...]:
        """Returns the key without the axis. Lookup may use a row of the series for another size."""
        return tuple(cell(getattr(self, name)) for name in self.key_columns() if name != self.axis)

    @property
    def size(self) -> int:
        """Returns the value of the `axis` column."""
        return int(getattr(self, self.axis))

    def resized(self, size: int) -> Self:
        """Returns the same problem with another size along the axis."""
        change: dict[str, Any] = {self.axis: size}
        return dataclasses.replace(self, **change)

    def has_buckets(self, device: Device) -> bool:
        """Returns whether `lookup_shape` rounds sizes along the axis up to a power of two."""
        not_a_power_of_two = 3
        return self.resized(not_a_power_of_two).lookup_shape(device).size != not_a_power_of_two

    def shrunk(self, size: int) -> Self:
        """Returns the problem cut down to `size`, to check the same compiled kernels cheaply."""
        return self.resized(min(self.size, size))

    @property
    def kind(self) -> tuple[object, ...]:
        """Returns everything but the sizes: the op, its types and its layouts."""
        types_and_layouts = [getattr(self, name) for name in self._non_size_columns()]
        return (type(self), *types_and_layouts)

    def sizes(self) -> list[int]:
        """Returns the values of the size columns, such as M, N, K and B."""
        return [getattr(self, name) for name in self._size_columns()]

    @classmethod
    @functools.cache
    def _size_columns(cls) -> tuple[str, ...]:
        """Returns the names of the sizes. A column is a size if its parser is `values.size`."""
        return tuple(column.name for column in cls.columns() if column.parse is values.size)

    @classmethod
    @functools.cache
    def _non_size_columns(cls) -> tuple[str, ...]:
        return tuple(column.name for column in cls.columns() if column.parse is not values.size)

    def roofline_us(self, device: Device) -> float:
        """Returns the shortest possible time, at datasheet rates and with cold caches."""
        return max(
            self.flops / device.flops_per_us(self.dtype), self.traffic_bytes / device.bytes_per_us
        )

    def require_fit(self, device: Device) -> None:
        """Raises `TuneError` if the device lacks the type or the memory for this problem."""
        if self.dtype not in device.architecture.flops_per_clock:
            raise TuneError(
                f"{self}: {device.gfx} has no {self.dtype} matrix instructions; "
                "choose another --dtype or --target"
            )
        if self.footprint_bytes > device.memory_bytes:
            raise TuneError(
                f"{self} needs {self.footprint_bytes / GIB:,.0f} GiB and {device.card} has "
                f"{device.memory_bytes / GIB:.0f} GiB; choose a smaller shape"
            )

    def __str__(self) -> str:
        """Returns a text such as `gemm M=16 N=4096 K=512 ... bias`, without columns at defaults."""
        words = [self.op]
        for column in self.columns():
            value = getattr(self, column.name)
            if column.in_key and value != column.default:
                words.append(column.name if value is True else f"{column.name}={cell(value)}")
        return " ".join(words)

    def _default(self, name: str, value: object) -> None:
        """Sets a field if it is empty. `__post_init__` uses this for a default that is computed."""
        if not getattr(self, name):
            object.__setattr__(self, name, value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
