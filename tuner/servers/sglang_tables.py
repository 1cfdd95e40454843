"""Keeps SGLang's own rows for AITER in force beside ours.

SGLang merges some rows into AITER's tables as it starts, but only into a table whose variable is
unset. So a race and an export both start from the table that SGLang would have made. This module is
also a hook that runs before AITER's part of an export, so it needs only the standard library.
"""

import csv
import importlib.util
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.aiter.deploy import tables
from tuner.aiter.deploy.sources import find_root
from tuner.aiter.deploy.tables import Record
from tuner.export.deploy import HookContext, digest, make_whole
from tuner.servers.hook import is_on

_ROWS = "srt/utils/aiter_tuned_configs"
_BASE = "base_"

Table = Mapping[str, Any]
"""The `name`, `stem`, `variable` and `key` columns of one of AITER's tables."""


def apply(context: HookContext) -> dict[str, str]:
    """Returns the variables that select the merged tables. `apply.sh` calls this hook."""
    root = find_root(Path(context.settings["aiter"]))
    try:
        return merged_tables(context.settings["tables"], root, context.environment, context.built)
    except OSError:  # The export can be on a read-only disk.
        folder = Path(tempfile.mkdtemp(prefix="tune-"))
        return merged_tables(context.settings["tables"], root, context.environment, folder)


def merged_tables(
    wanted: Iterable[Table], aiter: Path, environment: Mapping[str, str], folder: Path
) -> dict[str, str]:
    """Writes the tables that the installed SGLang would load, and returns their variables."""
    package = _package("sglang")
    if not package or not is_on(environment.get("SGLANG_AITER_INTREE_GEMM_TUNE", "1")):
        return {}
    variables = {}
    for table in wanted:
        additions = sorted(package.glob(f"{_ROWS}/{table['name']}/*.csv"))
        if additions and not environment.get(table["variable"]):
            text = _merged(tables.shipped_files(aiter, table["stem"]), additions, table["key"])
            variables[table["variable"]] = str(_stored(folder, f"{table['stem']}.csv", text))
    return variables


def _merged(shipped: Sequence[Path], additions: Sequence[Path], key: Sequence[str]) -> str:
    """Returns AITER's table with SGLang's rows merged in, as CSV text.

    A row with `base_` cells replaces the shipped row that they describe. Any other row is added
    only if its key has no row yet.
    """
    records = tables.read_records(shipped, key)
    for row in filter(_can_run, _read(additions)):
        base = {n.removeprefix(_BASE): text for n, text in row.items() if n.startswith(_BASE)}
        present = records.get(tables.key_of(row, key))
        if base and all(base.values()):
            is_taken = present and all(present.get(n) == text for n, text in base.items())
        else:
            is_taken = not present
        if is_taken:
            records[tables.key_of(row, key)] = (present or {}) | row
    columns = dict.fromkeys(name for path in shipped for name in tables.header_of(path))
    return tables.render(records.values(), list(dict.fromkeys([*key[:1], *columns])))


def _read(paths: Sequence[Path]) -> Iterable[Record]:
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                yield {name: re.sub(r"^(\d+)\.0$", r"\1", text) for name, text in row.items()}


def _can_run(row: Record) -> bool:
    """Returns whether SGLang would load the row.

    It skips FlyDSL's rows if FlyDSL is missing, and hipBLASLt's rows for another ROCm.
    """
    kernels = (
        row.get(name, "") for name in ("libtype", "kernelName", "kernelName1", "kernelName2")
    )
    if any(kernel.startswith("flydsl") for kernel in kernels) and not _package("flydsl"):
        return False
    return not row.get("rocm") or row["rocm"] == _rocm_of_torch()


def _rocm_of_torch() -> str:
    """Returns a version such as `7.2`. Importing torch would take seconds."""
    package = _package("torch")
    text = (package / "version.py").read_text(encoding="utf-8") if package else ""
    found = re.search(r"^hip\b.*= *['\"](\d+\.\d+)", text, re.MULTILINE)
    return found[1] if found else ""


def _package(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _stored(folder: Path, name: str, text: str) -> Path:
    """Returns the path of a file with this text, whose folder is named by the text's hash."""
    own = folder / f"sglang-{digest(text.encode())}"

    def fill(draft: Path) -> None:
        (draft / name).write_text(text, encoding="utf-8")

    if not own.is_dir():
        make_whole(own, fill)
    return own / name
