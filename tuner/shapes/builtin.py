"""The well-known models in `shapes/`, each a config with the fields that decide its shapes."""

from dataclasses import replace

from tuner import csvfile, paths
from tuner.shapes.config import Config, read_config


def names() -> list[str]:
    return sorted(path.stem for path in paths.SHAPES.glob("*.json"))


def find(name: str) -> Config | None:
    """`DeepSeek_V3` is `deepseek-v3`."""
    for known in names():
        config = read_config(paths.SHAPES / f"{known}.json")
        if csvfile.fold(name) in map(csvfile.fold, [known, *config.items("aliases")]):
            return replace(config, place=known)
    return None
