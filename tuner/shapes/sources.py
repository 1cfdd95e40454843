"""From model names, configs, logs and lists to shapes. `load_shapes` is the way in."""

import os
from collections.abc import Iterable
from pathlib import Path

from tuner.errors import TuneError
from tuner.shapes import builtin, lists
from tuner.shapes.config import read_config
from tuner.shapes.model import model_shapes
from tuner.shapes.shape import Note, Options, Shape, distinct


def load_shapes(
    sources: Iterable[str | os.PathLike[str]], options: Options, note: Note = lambda _: None
) -> list[Shape]:
    return distinct(shape for source in sources for shape in _load(str(source), options, note))


def _load(source: str, options: Options, note: Note) -> list[Shape]:
    path = Path(source)
    if not path.is_file() and (config := builtin.find(source)):
        return model_shapes(config, options, note)
    if not path.exists():
        raise TuneError(f"'{source}' is no file; name one, or one of {', '.join(builtin.names())}")
    if path.suffix == ".json":
        return model_shapes(read_config(path), options, note)
    return lists.complete(lists.read_entries(path), options.family_cells)
