"""A Hugging Face `config.json`, read field by field so that an error names the field."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner import values
from tuner.errors import TuneError
from tuner.files import read_json_object

CONFIG_FILE = "config.json"
# ModelOpt describes its quantisation in a file beside the config.
QUANTISATION_FILE = "hf_quant_config.json"
# Quantised models list every excluded module, which comes to a few MiB.
MAX_CONFIG_BYTES = 32 * 2**20
_TEXT_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config")


@dataclass(frozen=True)
class Config:
    """Where several names are given, the first that the config has is read."""

    fields: Mapping[str, Any]
    place: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the fields that are absent under all of their names."""
    asked: set[str] = field(default_factory=set)
    """Every name that was looked for. The other fields are those that we do not know."""

    def name_of(self, *names: str) -> str:
        self.asked.update(names)
        given = (name for name in names if self.fields.get(name) is not None)
        return next(given, None) or next(filter(self.defaults.__contains__, names), names[0])

    def get(self, *names: str) -> Any:
        name = self.name_of(*names)
        return (self.defaults if self.fields.keys().isdisjoint(names) else self.fields).get(name)

    def has(self, *names: str) -> bool:
        return bool(self.get(*names))

    def size(self, *names: str, default: int | None = None) -> int:
        name, value = self.name_of(*names), self.get(*names)
        if default is not None and (value is None or str(value) == "0"):
            return default
        if value is None:
            raise TuneError(f"{self.place}: {name} is missing; add it from the model's card")
        return values.read(values.size, str(value), f"{self.place}: {name}")

    def flag(self, *names: str, default: bool = False) -> bool:
        value, subject = self.get(*names), f"{self.place}: {self.name_of(*names)}"
        return default if value is None else values.read(values.boolean, str(value), subject)

    def text(self, *names: str) -> str:
        return str(self.get(*names) or "").strip().lower()

    def items(self, *names: str) -> list[Any]:
        found: list[Any] = self._typed(names, list, "a list in [ ]")
        return found

    def section(self, *names: str) -> "Config":
        fields = self._typed(names, dict, "an object in { }")
        return Config(fields, f"{self.place}: {self.name_of(*names)}")

    def updated(self, fields: Mapping[str, Any]) -> "Config":
        """With these fields in place of its own, but for those that are null."""
        given = {name: value for name, value in fields.items() if value is not None}
        return replace(self, fields={**self.fields, **given})

    def _typed(self, names: tuple[str, ...], kind: type, wanted: str) -> Any:
        value = self.get(*names) or kind()
        if not isinstance(value, kind):
            name = self.name_of(*names)
            raise TuneError(f"{self.place}: {name} is '{str(value)[:80]}'; make it {wanted}")
        return value


def read_config(path: Path) -> Config:
    """The language model's fields. A multimodal model nests them, and may keep some outside."""
    config = _read(path)
    for name in _TEXT_SECTIONS:
        if config.has(name):
            inner = config.section(name)
            config = replace(config.updated(inner.fields), place=inner.place)
    beside = path.with_name(QUANTISATION_FILE)
    if beside.is_file() and not config.has("quantization_config"):
        return config.updated({"quantization_config": _read(beside).section("quantization").fields})
    return config


def _read(path: Path) -> Config:
    return Config(read_json_object(path, MAX_CONFIG_BYTES, "give the model's own file"), str(path))
