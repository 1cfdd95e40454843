"""The shape record of an op. Its fields are at once the CLI's flags and the tables' columns."""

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


@dataclass(frozen=True)
class Column:
    name: str
    parse: Callable[[str], Any]
    help: str
    flag: str
    default: Any
    in_key: bool
    """False for a condition of the measurement that dispatch cannot know."""

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING

    def read(self, text: str, place: str) -> Any:
        return values.read(self.parse, text, f"{place}: {self.name}")


def column(
    parse: Callable[[str], Any],
    help: str,
    *,
    default: Any = dataclasses.MISSING,
    flag: str = "",
    in_key: bool = True,
) -> Any:
    """Declares a field of a `Problem`."""
    details = {"parse": parse, "help": help, "flag": flag, "in_key": in_key}
    return dataclasses.field(default=default, metadata=details)


def cell(value: object) -> str:
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """What is computed, for one shape. Subclasses refuse nonsense in `__post_init__`."""

    op: ClassVar[str]
    axis: ClassVar[str]
    """The column that varies from call to call, along which lookup rounds up."""

    if TYPE_CHECKING:
        # Every op has this column, each at its own place in the table.
        dtype: str

    @property
    @abstractmethod
    def flops(self) -> float: ...

    @property
    @abstractmethod
    def traffic_bytes(self) -> float:
        """The least that must cross the memory bus."""

    @abstractmethod
    def workload(self) -> "Workload":
        """Inputs and reference. This is the one place where a problem imports torch."""

    @property
    def footprint_bytes(self) -> float:
        """Device memory that the operands and results take."""
        return self.traffic_bytes

    def as_run(self, device: Device) -> Self:
        """With the defaults that depend on the device filled in."""
        return self

    def as_tuned(self, device: Device) -> Self:
        """The shape under which this one is tuned and looked up."""
        return self.as_run(device)

    @classmethod
    @functools.cache
    def columns(cls) -> tuple[Column, ...]:
        return tuple(
            Column(
                name=field.name,
                default=field.default,
                **{**field.metadata, "flag": field.metadata["flag"] or _flag(field.name)},
            )
            for field in dataclasses.fields(cls)
        )

    @classmethod
    @functools.cache
    def key_columns(cls) -> tuple[str, ...]:
        return tuple(column.name for column in cls.columns() if column.in_key)

    @classmethod
    def from_cells(cls, cells: Mapping[str, str], place: str) -> Self:
        """An empty or absent cell takes its column's default."""
        fields = {}
        for column in cls.columns():
            text = cells.get(column.name, "")
            if text:
                fields[column.name] = column.read(text, place)
            elif column.required:
                raise TuneError(f"{place}: {column.name} is missing; give it with {column.flag}")
        try:
            return cls(**fields)
        except TuneError as error:
            raise TuneError(f"{place}: {error}") from None

    def fields(self) -> dict[str, Any]:
        """Each column's value, by name."""
        return {column.name: getattr(self, column.name) for column in self.columns()}

    def cells(self) -> dict[str, str]:
        return {column.name: cell(getattr(self, column.name)) for column in self.columns()}

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(cell(getattr(self, name)) for name in self.key_columns())

    @property
    def series(self) -> tuple[str, ...]:
        """The key without the axis: rows of one series can serve each other's sizes."""
        return tuple(cell(getattr(self, name)) for name in self.key_columns() if name != self.axis)

    @property
    def size(self) -> int:
        return int(getattr(self, self.axis))

    def resized(self, size: int) -> Self:
        change: dict[str, Any] = {self.axis: size}
        return dataclasses.replace(self, **change)

    def has_buckets(self, device: Device) -> bool:
        """Whether `as_tuned` moves sizes along the axis up to a power of two."""
        return self.resized(3).as_tuned(device).size != 3

    def shrunk(self, size: int) -> Self:
        """A shape that is cheaper to check, and that the same builds serve."""
        return self.resized(min(self.size, size))

    @property
    def kind(self) -> tuple[object, ...]:
        """Everything but the sizes: the op, its types and its layouts."""
        return type(self), *[getattr(self, name) for name in self._names(are_sizes=False)]

    def sizes(self) -> list[int]:
        return [getattr(self, name) for name in self._names(are_sizes=True)]

    @classmethod
    @functools.cache
    def _names(cls, *, are_sizes: bool) -> tuple[str, ...]:
        return tuple(c.name for c in cls.columns() if (c.parse is values.size) == are_sizes)

    def roofline_us(self, device: Device) -> float:
        """No kernel can be faster than this, at datasheet rates and with cold caches."""
        return max(
            self.flops / device.flops_per_us(self.dtype), self.traffic_bytes / device.bytes_per_us
        )

    def require_fit(self, device: Device) -> None:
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
        words = [self.op]
        for column in self.columns():
            value = getattr(self, column.name)
            if column.in_key and value != column.default:
                words.append(column.name if value is True else f"{column.name}={cell(value)}")
        return " ".join(words)

    def _default(self, name: str, value: object) -> None:
        """Fills in, from `__post_init__`, a column whose default depends on the others."""
        if not getattr(self, name):
            object.__setattr__(self, name, value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
