"""Rebuilds the AITER tables that SGLang would load, so that an export does not lose SGLang's rows.

SGLang ships tuned rows of its own, and merges them into AITER's tables as it starts. It skips the
merge if an environment variable, such as `AITER_CONFIG_FMOE`, already selects the table. Our export
sets those variables, so this module repeats SGLang's merge. Tuning uses the merged tables as its
baseline, and an export adds our rows on top of them.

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
from tuner.export.deploy import HookContext, create_atomically, digest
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
    """Writes the `wanted` tables into `folder` as the installed SGLang would merge them.

    `aiter` is the root of the AITER that SGLang uses. The result maps each table's environment
    variable to the written file.
    """
    package = _package_folder("sglang")
    if not package or not is_on(environment.get("SGLANG_AITER_INTREE_GEMM_TUNE", "1")):
        return {}
    variables = {}
    for table in wanted:
        additions = sorted(package.glob(f"{_SGLANG_ROWS}/{table['name']}/*.csv"))
        if additions and not environment.get(table["variable"]):
            text = _merged(tables.shipped_files(aiter, table["stem"]), additions, table["key"])
            variables[table["variable"]] = str(_store(folder, f"{table['stem']}.csv", text))
    return variables


def _merged(shipped: Sequence[Path], additions: Sequence[Path], key: Sequence[str]) -> str:
    """Returns AITER's table with SGLang's rows merged in, as CSV text.

    `shipped` lists AITER's files of the table, and `additions` lists SGLang's.
    """
    records = tables.read_records(shipped, key)
    for row in filter(_can_run, _read(additions)):
        present = records.get(tables.key_of(row, key), {})
        if _goes_into_table(row, present):
            records[tables.key_of(row, key)] = present | row
    # Older files lack the key's first column, `gfx`, so it is listed explicitly.
    columns = [key[0]]
    for path in shipped:
        columns += tables.header_of(path)
    return tables.render(records.values(), list(dict.fromkeys(columns)))


def _goes_into_table(row: Record, present: Record) -> bool:
    """Returns whether SGLang's `row` goes into the table, whose row for that key is `present`.

    `row` may describe the AITER row that it beat, in cells such as `base_kernelName`. It then goes
    in only if `present` is that very row. Any other `row` goes in only if `present` is empty.
    """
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
    """Returns whether this machine can run the row's kernel, by SGLang's test.

    SGLang skips FlyDSL's rows if FlyDSL is missing, and hipBLASLt's rows for another ROCm version.
    """
    kernels = (
        row.get(name, "") for name in ("libtype", "kernelName", "kernelName1", "kernelName2")
    )
    if any(kernel.startswith("flydsl") for kernel in kernels) and not _package_folder("flydsl"):
        return False
    return not row.get("rocm") or row["rocm"] == _rocm_of_torch()


def _rocm_of_torch() -> str:
    """Returns a version such as `7.2`. It reads torch's file, as importing torch takes seconds."""
    package = _package_folder("torch")
    text = (package / "version.py").read_text(encoding="utf-8") if package else ""
    found = re.search(r"^hip\b.*= *['\"](\d+\.\d+)", text, re.MULTILINE)
    return found[1] if found else ""


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _store(folder: Path, name: str, text: str) -> Path:
    """Writes `text` into a subfolder that is named by its hash, and returns the file's path."""
    subfolder = folder / f"sglang-{digest(text.encode())}"

    def fill(draft: Path) -> None:
        (draft / name).write_text(text, encoding="utf-8")

    if not subfolder.is_dir():
        # The folder appears atomically, because several servers may start at the same time.
        create_atomically(subfolder, fill)
    return subfolder / name
