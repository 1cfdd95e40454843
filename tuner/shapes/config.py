"""A model's `config.json`, from a file, from `shapes/` or from the Hugging Face Hub.

It is read field by field, so that an error names the field.
"""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner import csvfile, paths, values
from tuner.errors import TuneError
from tuner.files import read_json_object
from tuner.settings import is_offline

CONFIG_FILE = "config.json"
# ModelOpt describes its quantisation in a file beside the config.
QUANTISATION_FILE = "hf_quant_config.json"
# Quantised models list every excluded module, which comes to a few MiB.
MAX_CONFIG_BYTES = 32 * 2**20
_TEXT_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config")
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_ENDINGS = (".json", ".csv", ".tsv", ".log", ".txt", ".out", ".err", ".gz", ".yaml", ".yml")


class MissingFieldError(TuneError):
    def __init__(self, place: str, field: str) -> None:
        super().__init__(f"{place}: {field} is missing; add it from the model's card")
        self.field = field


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
            raise MissingFieldError(self.place, name)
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


def builtin_names() -> list[str]:
    return sorted(path.stem for path in paths.SHAPES.glob("*.json"))


def builtin_config(name: str) -> Config | None:
    """`DeepSeek_V3` is `deepseek-v3`."""
    for known in builtin_names():
        config = read_config(paths.SHAPES / f"{known}.json")
        if csvfile.fold(name) in map(csvfile.fold, [known, *config.items("aliases")]):
            return replace(config, place=known)
    return None


def is_hub_id(name: str) -> bool:
    """`owner/model`. What could be a mistyped path is never sent to the Hub."""
    is_path = name.lower().endswith(_FILE_ENDINGS) or not _HUB_ID.fullmatch(name)
    return not (is_path or Path(name).parent.exists())


def hub_config(model_id: str) -> Config:
    """Fetches no weights. The Hub's own cache is all that `--offline` allows."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    def fetch(name: str) -> Path:
        # The client calls the Hub even when it is told to use local files only.
        found = (try_to_load_from_cache if is_offline() else hf_hub_download)(model_id, name)
        if not isinstance(found, str):
            raise errors.LocalEntryNotFoundError(name)
        return Path(found)

    try:
        path = fetch(CONFIG_FILE)
        with contextlib.suppress(errors.EntryNotFoundError):
            fetch(QUANTISATION_FILE)  # it lands beside the config
    except (OSError, ValueError) as error:
        if is_offline():
            cause = "it is not in the cache, and --offline forbids fetching it"
        elif isinstance(error, errors.GatedRepoError):
            cause = "it is gated; accept its terms on the Hub, and set HF_TOKEN"
        else:
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise TuneError(
            f"{model_id} is no file, and Hugging Face gave no config for it: {cause}; "
            f"check the name, or give the path of its {CONFIG_FILE}"
        ) from None
    return replace(read_config(path), place=model_id)
