"""Exporting and applying as a user does it."""

import json
import os
import subprocess
from pathlib import Path

from tests import cpu_aiter
from tests.tables.samples import read, write

ROWWISE, MOE, BF16 = "a8w8_tuned_gemm.csv", "tuned_fmoe.csv", "bf16_tuned_gemm.csv"
RESULTS = "results/gfx942_cu304"


def export(tune, site, *records, name="gemm.csv", flags=""):
    """What became of each row, and why."""
    write(f"{RESULTS}/{name}", *records)
    report = json.loads(tune(f"export --to aiter --json {flags} --aiter", site).stdout)
    rows = sorted(report["rows"], key=lambda row: row["place"])
    return [row["why"] or row["outcome"] for row in rows]


def exported(name=ROWWISE):
    path = Path("export/rows", name)
    return read(path) if path.exists() else []


def shell(site, target="mi300x"):
    """The environment of a new shell on a server that has this AITER."""
    return cpu_aiter.environment(site, Path.cwd(), target)


def run(command, environment):
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=environment)


def source(script, environment):
    """The environment after the script."""
    done = run(f"source {script} >&2 && env -0", environment)
    assert done.returncode == 0, done.stderr
    found = dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)
    return {name: value for name, value in found.items() if name not in ("_", "PWD", "SHLVL")}


def snapshot(folder):
    """Each file's size and time, and where each link leads."""
    return {
        str(path): (path.lstat().st_size, path.lstat().st_mtime_ns)
        for parent, folders, files in os.walk(folder)
        for path in map(Path(parent).joinpath, files + folders)
        if path.is_symlink() or path.is_file()
    }
