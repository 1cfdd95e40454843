"""Reads and validates the TOML file that `tune nightly` takes.

The keys at the top of the file apply to the whole run. Each `[[models]]` or `[[shapes]]` table
names one source of shapes. A value is parsed just as the command-line flag of the same name is, and
a path is relative to the file.
"""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from tuner import dtypes, paths, values
from tuner.aiter.install import Install
from tuner.all_consumers import CONSUMERS
from tuner.devices import Device, parse_target
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.kernels.registry import parse_backends
from tuner.ops import OPS, scaling
from tuner.search.request import Mode
from tuner.search.summary import DEFAULT_SLOWDOWN
from tuner.shapes.config import builtin_config, is_hub_id
from tuner.shapes.shape import Options, Server, parse_server, parse_tokens, parse_tp

MAX_CONFIG_BYTES = 2**20

Parsers = Mapping[str, Callable[[str], Any]]
"""Maps each allowed key to the function that parses its text."""


@dataclass(frozen=True)
class Source:
    """Describes one source of shapes in a config: a model, a shape list or a log."""

    location: str
    """A model's name or a path, as `tune run` would take it."""
    options: Options
    place: str
    """Where the source stands in the config, for error messages."""
    weight: int = 1
    """A factor on the source's count of calls. A higher one gets its shapes tuned earlier."""
    targets: tuple[Device, ...] = ()
    """The GPUs to tune this source for. An empty tuple means all the targets of the run."""

    def is_for(self, device: Device) -> bool:
        return not self.targets or device.key in {target.key for target in self.targets}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Holds the values of a nightly config's keys."""

    sources: tuple[Source, ...]
    results: Path | None = None
    budget: float | None = None
    """The run's time limit, in seconds."""
    targets: tuple[Device, ...] = ()
    mode: Mode = Mode.GUIDED
    backends: tuple[str, ...] | None = None
    space: Path | None = None
    deterministic: bool = False
    consumer: str | None = None
    """The key `for`: the server, or the one consumer, whose tables are tuned."""
    slowdown: float = DEFAULT_SLOWDOWN
    """A row that is slower than its recorded time by this share is reported."""
    aiter: Path | None = None
    """The folder of the AITER to compare with and export for. None means the installed AITER."""
    export: Path | None = None
    """The folder to export to at the end, for the server that `for` names, or else for AITER."""
    verify: bool = True
    bf16_only: bool = False
    """The user's guarantee that no quantised layer asks for an fp16 result."""
    one_activation: bool = False
    """The user's guarantee that no two MoE layers differ only in their activation."""

    @property
    def guarantees(self) -> dict[str, bool]:
        """The given guarantees, as fields of `Settings`. Each one allows more AITER kernels."""
        return {name: True for name in ("bf16_only", "one_activation") if getattr(self, name)}

    def aiter_root(self, path: Path) -> Path | None:
        """Returns the root of the AITER that the key `aiter` names, or None if the key is absent.

        If that folder holds no AITER, it raises a `TuneError` that names the config's `path`.
        """
        try:
            return Install.at(self.aiter).root if self.aiter else None
        except TuneError as error:
            raise TuneError(f"{path}: aiter: {error}") from None


def read_config(path: Path) -> Config:
    """Reads and validates a nightly config. Raises `TuneError` for any faulty key."""
    try:
        document = _with_normalised_keys(tomli.loads(read_text(path, MAX_CONFIG_BYTES)), path)
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise TuneError(f"{path} is not valid TOML ({error}); mend it") from None
    sources = []
    for table, location_key in _LOCATION_KEYS.items():
        for number, entry in enumerate(_entries(document, table, path), 1):
            place = f"{path}: [[{table}]] number {number}"
            sources.append(_parse_source(entry, location_key, path, place))
    settings = _parse(document, _run_parsers(path.parent), str(path), skipped=tuple(_LOCATION_KEYS))
    if not sources:
        raise TuneError(
            f'{path} names no shapes; add [[models]] with name = "deepseek-v3", '
            'or [[shapes]] with file = "shapes.csv"'
        )
    return Config(sources=tuple(sources), consumer=settings.pop("for", None), **settings)


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    """Turns a parser of one value into a parser of a comma-separated list."""
    return lambda text: tuple(map(parse, text.split(",")))


def _run_parsers(folder: Path) -> Parsers:
    """Returns the parsers of the keys at the top of a config that lies in `folder`."""

    def path(text: str) -> Path:
        if text in ("", "True", "False"):  # `export = true` arrives here as the text "True".
            raise ValueError('give a path in quotes, such as "folder"')
        return folder / paths.expanded(text)

    return {
        "results": path,
        "budget": values.duration_s,
        "targets": _list_of(parse_target),
        "mode": lambda text: Mode(values.one_of(Mode.GUIDED, Mode.EXHAUSTIVE)(text)),
        "backends": parse_backends,
        "space": path,
        "deterministic": values.boolean,
        "for": values.one_of(*Server, *CONSUMERS),
        "slowdown": values.share,
        "aiter": path,
        "export": path,
        "verify": values.boolean,
        "bf16_only": values.boolean,
        "one_activation": values.boolean,
    }


# This maps the name of each kind of table to the key that says where its shapes come from.
_LOCATION_KEYS = {"models": "name", "shapes": "file"}
# A source's other keys become fields of `Source` itself, or of its `Options`.
_SOURCE_SETTINGS: Parsers = {"weight": values.size, "targets": _list_of(parse_target)}
_SHAPE_OPTIONS: Parsers = {
    "tp": parse_tp,
    "server": parse_server,
    "dp": values.size,
    "ep": values.size,
    "fuse_shared": values.boolean,
    "tokens": parse_tokens,
    "ops": _list_of(values.one_of(*OPS)),
    "dtype": dtypes.parse_operand,
    "scale": scaling.parse,
    "preshuffle": values.boolean,
}


def _entries(document: dict[str, Any], table: str, path: Path) -> list[dict[str, Any]]:
    """Returns the entries under `models` or `shapes`, each as a dictionary.

    `models = ["llama-70b"]` is short for a `[[models]]` table that has only a name.
    """
    given = document.get(table, [])
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(entry, str | dict) for entry in listed):
        raise TuneError(f"{path}: {table} is {str(given)[:80]}; write each as a [[{table}]] table")
    location_key = _LOCATION_KEYS[table]
    return [
        {location_key: entry} if isinstance(entry, str) else _with_normalised_keys(entry, path)
        for entry in listed
    ]


def _parse_source(entry: dict[str, Any], key: str, path: Path, place: str) -> Source:
    """Parses one `[[models]]` or `[[shapes]]` table of the config at `path`.

    `key` is the key that says where the shapes come from: `name` or `file`.
    """
    # Refuse a key of the whole run, such as `budget`. It lands here by mistake if it is written
    # below a table's header, because TOML then makes it part of that table.
    for given in entry:
        if given in _run_parsers(path) and given not in _SOURCE_SETTINGS:
            raise TuneError(f"{place}: {given} is for the whole run; move it to the file's top")
    parsed = _parse(entry, {key: str, **_SOURCE_SETTINGS, **_SHAPE_OPTIONS}, place)
    name = parsed.pop(key, "")
    if not name:
        raise TuneError(f'{place} has no {key}; add {key} = "..."')
    # A built-in name or a Hugging Face id is kept as it is, unless a model's folder of that name
    # lies beside the config. Anything else is a path relative to the config.
    local_path = path.parent.absolute() / paths.expanded(name)
    is_name_or_id = key == "name" and (builtin_config(name) or is_hub_id(name))
    keeps_name = is_name_or_id and not (local_path / "config.json").exists()
    location = name if keeps_name else str(local_path)
    settings = {setting: parsed.pop(setting) for setting in _SOURCE_SETTINGS if setting in parsed}
    return Source(location, Options(**parsed), place, **settings)


def _parse(
    table: Mapping[str, Any], parsers: Parsers, place: str, skipped: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Parses each value as the flag of that name would. A list is first joined with commas.

    The `skipped` keys are allowed, but the caller parses them.
    """
    parsed = {}
    for name, value in table.items():
        if name in skipped:
            continue
        if name not in parsers:
            known = [*parsers, *skipped]
            advice = difflib.get_close_matches(name, known, n=1) or known
            raise TuneError(f"{place}: unknown key '{name[:80]}'; use {', '.join(advice)}")
        items = value if isinstance(value, list) else [value]
        if not items or any(isinstance(item, dict | list) or "\0" in str(item) for item in items):
            raise TuneError(f"{place}: {name} is {str(value)[:80]!r}; give a value, or omit it")
        try:
            parsed[name] = values.read(parsers[name], ", ".join(map(str, items)), name)
        except TuneError as error:
            raise TuneError(f"{place}: {error}") from None
    return parsed


def _with_normalised_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the table with its keys in lower case, and with `_` in place of `-`."""
    normalised = {}
    for name, value in table.items():
        key = name.lower().replace("-", "_")
        if key in normalised:
            raise TuneError(f"{path}: '{name}' sets {key} a second time; keep only one of the two")
        normalised[key] = value
    return normalised
