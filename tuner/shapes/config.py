"""Reads a model's `config.json`: a local file, a built-in model in `shapes/`, or from Hugging Face.

`ModelConfig` gives the fields to the code that derives a model's shapes. It validates each field
when the field is read, so that an error can name the field.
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
_FILE_ENDINGS = (
    ".json",
    ".jsonl",
    ".csv",
    ".tsv",
    ".log",
    ".txt",
    ".out",
    ".err",
    ".gz",
    ".yaml",
    ".yml",
)


@dataclass(frozen=True)
class ModelConfig:
    """The fields of a config, or of a section within a config.

    One field can have different names in different models. So each method takes several names, and
    reads the first that the config has: `config.size("n_routed_experts", "num_experts")`.
    """

    fields: Mapping[str, Any]
    place: str
    """The file or model, and the section, for error messages."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The value to use for each field that the config lacks."""
    asked: set[str] = field(default_factory=set)
    """Every name that has been looked up, so that fields which nothing read can be reported."""

    def name_of(self, *names: str) -> str:
        """Returns the first name that the config sets, else the first with a default.

        If there is neither, it returns `names[0]`.
        """
        self.asked.update(names)
        for name in names:
            if self.fields.get(name) is not None:
                return name
        for name in names:
            if name in self.defaults:
                return name
        return names[0]

    def get(self, *names: str) -> Any:
        """Returns a field's value or default, or None. An explicit null overrides the default."""
        name = self.name_of(*names)
        is_absent = self.fields.keys().isdisjoint(names)
        if is_absent:
            return self.defaults.get(name)
        return self.fields.get(name)

    def has(self, *names: str) -> bool:
        return bool(self.get(*names))

    def size(self, *names: str, default: int | None = None) -> int:
        """Returns a positive number. If the field is absent or 0, a given `default` is returned."""
        name, value = self.name_of(*names), self.get(*names)
        if default is not None and (value is None or str(value) == "0"):
            return default
        if value is None:
            raise TuneError(f"{self.place}: {name} is missing; add it from the model's card")
        return values.read(values.size, str(value), f"{self.place}: {name}")

    def size_or_zero(self, *names: str) -> int:
        """Returns a size that may be 0. Unlike `size` with a default, it requires the field."""
        if self.get(*names) is None:
            return self.size(*names)  # raises the error for a missing field
        return self.size(*names, default=0)

    def flag(self, *names: str, default: bool = False) -> bool:
        value = self.get(*names)
        if value is None:
            return default
        return values.read(values.boolean, str(value), f"{self.place}: {self.name_of(*names)}")

    def text(self, *names: str) -> str:
        return str(self.get(*names) or "").strip().lower()

    def items(self, *names: str) -> list[Any]:
        entries: list[Any] = self._container(names, list, "a list in [ ]")
        return entries

    def section(self, *names: str) -> "ModelConfig":
        fields = self._container(names, dict, "an object in { }")
        return ModelConfig(fields, f"{self.place}: {self.name_of(*names)}")

    def updated(self, fields: Mapping[str, Any]) -> "ModelConfig":
        """Returns a copy in which `fields` are set. A value of None changes nothing."""
        given = {name: value for name, value in fields.items() if value is not None}
        return replace(self, fields={**self.fields, **given})

    def _container(self, names: tuple[str, ...], container_type: type, wanted: str) -> Any:
        """Returns a field that must be a list or a dict. An absent field is an empty container."""
        value = self.get(*names) or container_type()
        if not isinstance(value, container_type):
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
    quantisation_path = path.with_name(QUANTISATION_FILE)
    if quantisation_path.is_file() and not config.has("quantization_config"):
        quantisation = _read(quantisation_path).section("quantization")
        return config.updated({"quantization_config": quantisation.fields})
    return config


def _read(path: Path) -> ModelConfig:
    return ModelConfig(
        read_json_object(path, MAX_CONFIG_BYTES, "give the model's own file"), str(path)
    )


def builtin_names() -> list[str]:
    return sorted(path.stem for path in paths.SHAPES.glob("*.json"))


def builtin_config(name: str) -> ModelConfig | None:
    """Returns a built-in model's config, or None. `DeepSeek_V3` finds `deepseek-v3`."""
    for builtin_name in builtin_names():
        config = read_config(paths.SHAPES / f"{builtin_name}.json")
        spellings = [builtin_name, *config.items("aliases")]
        if csvfile.fold(name) in map(csvfile.fold, spellings):
            return replace(config, place=builtin_name)
    return None


def is_hub_id(name: str) -> bool:
    """Returns whether `name` is a Hugging Face id such as `owner/model`.

    A mistyped path must not be sent to the Hub. So a name is not taken for an id if it has a file's
    suffix, such as `.json`, or if `owner` is a local folder.
    """
    if name.lower().endswith(_FILE_ENDINGS) or not _HUB_ID.fullmatch(name):
        return False
    return not Path(name).parent.exists()


def hub_config(model_id: str) -> ModelConfig:
    """Fetches a model's config and no weights. With `--offline`, only the Hub's cache is read.

    Raises:
        TuneError: If the config cannot be fetched, or the model's quantisation stays unknown.
    """
    path = _fetch(model_id, CONFIG_FILE)
    if path is None:
        raise _hub_error(model_id, CONFIG_FILE, "the repository has no such file")
    # A cached model with weights was downloaded whole, and so includes any `QUANTISATION_FILE`.
    is_whole_download = any(path.parent.glob("*.safetensors"))
    if not read_config(path).has("quantization_config") and not is_whole_download:
        _fetch(model_id, QUANTISATION_FILE)  # `read_config` then finds this file beside the config
    return replace(read_config(path), place=model_id)


def _fetch(model_id: str, name: str) -> Path | None:
    """Returns a file's path in the Hub's cache, or None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cause = "it is not in the cache, and --offline forbids fetching it"
    # Offline, `hf_hub_download` is skipped, because it calls the Hub even with `local_files_only`.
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
    # A result that is no path is the cache's marker for a file that the model does not have.
    return Path(cached) if isinstance(cached, str) else None


def _hub_error(model_id: str, name: str, cause: str) -> TuneError:
    if name == CONFIG_FILE:
        return TuneError(
            f"{model_id} is not a file, and Hugging Face gave no config for it: {cause}",
            remedy=f"check the name and the connection, or give the path of its {CONFIG_FILE}",
        )
    return TuneError(
        f"Hugging Face did not say whether {model_id} has a {name}, which would change its "
        f"types: {cause}",
        remedy="try again when the Hub answers, or give the path of the model's folder",
    )
