"""A Hugging Face `config.json`, read field by field so that an error names the field."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner import values
from tuner.errors import TuneError
from tuner.files import read_json_object

# Quantised models list every excluded module, which comes to a few MiB.
MAX_CONFIG_BYTES = 32 * 2**20
_TEXT_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config")
# What a model's class assumes, and its config may therefore leave out.
_DEFAULTS: dict[str, dict[str, object]] = {
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
    },
    "nemotron_h": {"rms_norm_eps": 1e-5},
    "qwen3_next": {"attn_output_gate": True},
}


@dataclass(frozen=True)
class Config:
    """Where several names are given, the first that the config has is read."""

    fields: Mapping[str, Any]
    place: str

    def name_of(self, *names: str) -> str:
        return next((name for name in names if self.fields.get(name) is not None), names[0])

    def has(self, *names: str) -> bool:
        return bool(self.fields.get(self.name_of(*names)))

    def size(self, *names: str, default: int | None = None) -> int:
        name = self.name_of(*names)
        value = self.fields.get(name)
        if isinstance(value, list) and len(value) > 1:
            if value.count(value[0]) < len(value):
                raise TuneError(
                    f"{self.place}: {name} differs between layers; take the shapes from a "
                    "server's log"
                )
            value = value[0]
        if default is not None and (value is None or str(value) == "0"):
            return default
        if value is None:
            raise TuneError(f"{self.place}: {name} is missing; add it from the model's card")
        return values.read(values.size, str(value), f"{self.place}: {name}")

    def flag(self, *names: str, default: bool = False) -> bool:
        name = self.name_of(*names)
        value = self.fields.get(name)
        subject = f"{self.place}: {name}"
        return default if value is None else values.read(values.boolean, str(value), subject)

    def text(self, *names: str) -> str:
        return str(self.fields.get(self.name_of(*names)) or "").strip().lower()

    def items(self, *names: str) -> list[Any]:
        found: list[Any] = self._typed(names, list, "a list in [ ]")
        return found

    def section(self, *names: str) -> "Config":
        fields = self._typed(names, dict, "an object in { }")
        return Config(fields, f"{self.place}: {self.name_of(*names)}")

    def _typed(self, names: tuple[str, ...], kind: type, wanted: str) -> Any:
        name = self.name_of(*names)
        value = self.fields.get(name) or kind()
        if not isinstance(value, kind):
            raise TuneError(f"{self.place}: {name} is '{str(value)[:80]}'; make it {wanted}")
        return value


def read_config(path: Path) -> Config:
    """The language model's fields. A multimodal model nests them, and may keep some outside."""
    fields = read_json_object(path, MAX_CONFIG_BYTES, "give the model's config.json")
    config = Config(fields, str(path))
    for name in _TEXT_SECTIONS:
        if config.has(name):
            inner = config.section(name)
            given = {key: value for key, value in inner.fields.items() if value is not None}
            config = Config({**config.fields, **given}, inner.place)
    return Config({**_DEFAULTS.get(config.text("model_type"), {}), **config.fields}, config.place)
