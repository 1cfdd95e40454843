"""Rebuilds the AITER tables that SGLang would load, so that an export does not lose SGLang's rows.

SGLang ships tuned rows of its own, and merges them into AITER's tables as it starts. It skips that
step for a table whose variable, such as `AITER_CONFIG_FMOE`, is set, and an export sets those
variables. So this module repeats SGLang's merge. Tuning uses the result as its baseline, and an
export adds our rows on top of it.

`apply.sh` runs a copy of this module on the server, where `tune` may be missing. It therefore
imports only the standard library and modules that the export also carries.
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

_SGLANG_ROWS = "srt/utils/aiter_tuned_configs"
_BASE_PREFIX = "base_"

Table = Mapping[str, Any]
"""Describes one of AITER's tables: its `name`, the `stem` of its file names, the environment
`variable` that selects it, and its `key` columns."""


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
        additions = sorted(package.glob(f"{_SGLANG_ROWS}/{table['name']}/*.csv"))
        if additions and not environment.get(table["variable"]):
            text = _merged(tables.shipped_files(aiter, table["stem"]), additions, table["key"])
            variables[table["variable"]] = str(_stored(folder, f"{table['stem']}.csv", text))
    return variables


def _merged(shipped: Sequence[Path], additions: Sequence[Path], key: Sequence[str]) -> str:
    """Returns AITER's table with SGLang's rows merged in, as CSV text.

    SGLang's row may name the AITER row that it beat, in cells such as `base_kernelName`. It then
    replaces only that very row. Any other row of SGLang's is added only if its key has no row yet.
    """
    records = tables.read_records(shipped, key)
    for row in filter(_can_run, _read(additions)):
        present = records.get(tables.key_of(row, key), {})
        if _takes_place_of(row, present):
            records[tables.key_of(row, key)] = present | row
    # Older files lack the key's first column, `gfx`, so it is listed explicitly.
    columns = [key[0]]
    for path in shipped:
        columns += tables.header_of(path)
    return tables.render(records.values(), list(dict.fromkeys(columns)))


def _takes_place_of(row: Record, present: Record) -> bool:
    """Returns whether SGLang loads its `row`, given AITER's row for that key, if it has one."""
    beaten = {
        name.removeprefix(_BASE_PREFIX): text
        for name, text in row.items()
        if name.startswith(_BASE_PREFIX)
    }
    if beaten and all(beaten.values()):
        return all(present.get(name) == text for name, text in beaten.items())
    return not present


def _read(paths: Sequence[Path]) -> Iterable[Record]:
    """Yields the rows of CSV files, with a whole number such as `16.0` changed to `16`."""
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
    """Returns a version such as `7.2`. It reads torch's file, as importing torch takes seconds."""
    package = _package("torch")
    text = (package / "version.py").read_text(encoding="utf-8") if package else ""
    found = re.search(r"^hip\b.*= *['\"](\d+\.\d+)", text, re.MULTILINE)
    return found[1] if found else ""


def _package(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _stored(folder: Path, name: str, text: str) -> Path:
    """Returns the path of a file with this text, whose folder is named by the text's hash."""
    subfolder = folder / f"sglang-{digest(text.encode())}"

    def fill(draft: Path) -> None:
        (draft / name).write_text(text, encoding="utf-8")

    if not subfolder.is_dir():
        make_whole(
            subfolder, fill
        )  # The folder appears in one step, for servers that start at once.
    return subfolder / name
