"""Reads a model's `config.json`, from a file, from `shapes/` or from the Hugging Face Hub.

A config is read field by field, so that an error names the field.
"""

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


@dataclass(frozen=True)
class ModelConfig:
    """The fields of a config. Given several names, a method reads the first that the config has."""

    fields: Mapping[str, Any]
    place: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The value to use for each field that the config lacks."""
    asked: set[str] = field(default_factory=set)
    """Every name that has been looked for. Any other field is one that we do not know."""

    def name_of(self, *names: str) -> str:
        """Returns the first name that the config sets, else the first with a default.

        If there is neither, it returns `names[0]`.
        """
        self.asked.update(names)
        given = (name for name in names if self.fields.get(name) is not None)
        return next(given, None) or next(filter(self.defaults.__contains__, names), names[0])

    def get(self, *names: str) -> Any:
        name = self.name_of(*names)
        return (self.defaults if self.fields.keys().isdisjoint(names) else self.fields).get(name)

    def has(self, *names: str) -> bool:
        return bool(self.get(*names))

    def size(self, *names: str, default: int | None = None) -> int:
        """Returns a positive number. With a `default`, an absent field or a 0 gives that."""
        name, value = self.name_of(*names), self.get(*names)
        if default is not None and (value is None or str(value) == "0"):
            return default
        if value is None:
            raise TuneError(f"{self.place}: {name} is missing; add it from the model's card")
        return values.read(values.size, str(value), f"{self.place}: {name}")

    def size_or_zero(self, *names: str) -> int:
        """Returns a size that may be 0. Unlike `size` with a default, it requires the field."""
        return self.size(*names, default=None if self.get(*names) is None else 0)

    def flag(self, *names: str, default: bool = False) -> bool:
        value, subject = self.get(*names), f"{self.place}: {self.name_of(*names)}"
        return default if value is None else values.read(values.boolean, str(value), subject)

    def text(self, *names: str) -> str:
        return str(self.get(*names) or "").strip().lower()

    def items(self, *names: str) -> list[Any]:
        found: list[Any] = self._typed(names, list, "a list in [ ]")
        return found

    def section(self, *names: str) -> "ModelConfig":
        fields = self._typed(names, dict, "an object in { }")
        return ModelConfig(fields, f"{self.place}: {self.name_of(*names)}")

    def updated(self, fields: Mapping[str, Any]) -> "ModelConfig":
        """Returns a copy with these fields in place of its own. Null fields change nothing."""
        given = {name: value for name, value in fields.items() if value is not None}
        return replace(self, fields={**self.fields, **given})

    def _typed(self, names: tuple[str, ...], kind: type, wanted: str) -> Any:
        value = self.get(*names) or kind()
        if not isinstance(value, kind):
            name = self.name_of(*names)
            raise TuneError(f"{self.place}: {name} is '{str(value)[:80]}'; make it {wanted}")
        return value


def read_config(path: Path) -> ModelConfig:
    """Reads the language model's fields. A multimodal model nests most of them in a section."""
    config = _read(path)
    for name in _TEXT_SECTIONS:
        if config.has(name):
            inner = config.section(name)
            config = replace(config.updated(inner.fields), place=inner.place)
    beside = path.with_name(QUANTISATION_FILE)
    if beside.is_file() and not config.has("quantization_config"):
        return config.updated({"quantization_config": _read(beside).section("quantization").fields})
    return config


def _read(path: Path) -> ModelConfig:
    return ModelConfig(
        read_json_object(path, MAX_CONFIG_BYTES, "give the model's own file"), str(path)
    )


def builtin_names() -> list[str]:
    return sorted(path.stem for path in paths.SHAPES.glob("*.json"))


def builtin_config(name: str) -> ModelConfig | None:
    """Returns a built-in model's config, or None. `DeepSeek_V3` finds `deepseek-v3`."""
    for known in builtin_names():
        config = read_config(paths.SHAPES / f"{known}.json")
        if csvfile.fold(name) in map(csvfile.fold, [known, *config.items("aliases")]):
            return replace(config, place=known)
    return None


def is_hub_id(name: str) -> bool:
    """Returns whether `name` is like `owner/model`. A mistyped path is never sent to the Hub."""
    is_path = name.lower().endswith(_FILE_ENDINGS) or not _HUB_ID.fullmatch(name)
    return not (is_path or Path(name).parent.exists())


def hub_config(model_id: str) -> ModelConfig:
    """Fetches a model's config and no weights. With `--offline`, only the Hub's cache is read.

    Raises:
        TuneError: If the config cannot be fetched, or the model's quantisation stays unknown.
    """
    path = _fetch(model_id, CONFIG_FILE)
    if path is None:
        raise _hub_error(model_id, CONFIG_FILE, "the repository has no such file")
    # A snapshot with weights was downloaded whole, so it has the second file if there is one.
    if not (read_config(path).has("quantization_config") or any(path.parent.glob("*.safetensors"))):
        _fetch(model_id, QUANTISATION_FILE)  # it lands beside the config
    return replace(read_config(path), place=model_id)


def _fetch(model_id: str, name: str) -> Path | None:
    """Returns a file's path in the Hub's cache, or None if the Hub has said that there is none."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cause = "it is not in the cache, and --offline forbids fetching it"
    # The client calls the Hub even when it is told to use local files only.
    if not is_offline():
        try:
            return Path(hf_hub_download(model_id, name))
        except errors.GatedRepoError:
            cause = "the model is gated; accept its terms on the Hub, and set HF_TOKEN"
        except Exception as error:  # each release has its own HTTP library, with its own errors
            # The client raises `LocalEntryNotFoundError`, a subclass, when the Hub does not answer.
            is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_unanswered:
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
    cached = try_to_load_from_cache(model_id, name)
    if cached is None:
        raise _hub_error(model_id, name, cause)
    # The cache also remembers that a file does not exist.
    return Path(cached) if isinstance(cached, str) else None


def _hub_error(model_id: str, name: str, cause: str) -> TuneError:
    if name == CONFIG_FILE:
        return TuneError(
            f"{model_id} is no file, and Hugging Face gave no config for it: {cause}",
            remedy=f"check the name and the connection, or give the path of its {CONFIG_FILE}",
        )
    return TuneError(
        f"Hugging Face did not say whether {model_id} has a {name}, which would change its "
        f"types: {cause}",
        remedy="try again when the Hub answers, or give the path of the model's folder",
    )
