"""An export replaces the files of an earlier export, and no others."""

from collections.abc import Iterable
from pathlib import Path

from tuner.errors import TuneError
from tuner.files import read_text


def require_own(paths: Iterable[Path], landmark: Path, start: str) -> None:
    """An earlier export left `landmark` in the folder, and its text begins with `start`."""
    if landmark.is_file() and read_text(landmark).startswith(start):
        return
    if taken := next(filter(Path.exists, paths), None):
        raise TuneError(
            f"{taken} is not from an export, and would be overwritten; give -o another folder"
        )
