"""Exporting and applying as a user does it."""

import json
import os
import subprocess
from pathlib import Path

from tests import cpu_aiter
from tests.tables.samples import SMALL, WIDE, ours, read, theirs, write
from tuner.aiter.deploy.sources import hipblaslt_version

ROWWISE, MOE, BF16 = "a8w8_tuned_gemm.csv", "tuned_fmoe.csv", "bf16_tuned_gemm.csv"
RESULTS = "results/gfx942_cu304"
_IDS = {WIDE: 34, SMALL: 78}


def winner(**changes):
    """A rowwise row of ours that beat AITER."""
    return ours(aiter_us=20) | changes


def solution(number, **changes):
    """A bf16 row of ours that names a solution of hipBLASLt, and so needs no module."""
    kernel = f"hipblaslt:{number}@{hipblaslt_version()}"
    return winner(dtype="bf16", backend="aiter", kernelName=kernel, **changes)


def shipped(kernel=WIDE, **changes):
    return theirs(kernelName=kernel, kernelId=_IDS[kernel], **changes)


def served(environment, *problems):
    """The kernel that a server which starts in this environment runs for each."""
    with cpu_aiter.server(environment) as call:
        return [found and found[0] for found in (call("served", p) for p in problems)]


def export(tune, site, *records, name=None, flags=""):
    """What became of each row, and why."""
    name = name or f"{'moe' if 'tokens' in records[0] else 'gemm'}.aiter.csv"
    write(f"results/{records[0]['gfx']}_cu{records[0]['cu_num']}/{name}", *records)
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


def build(environment, folder="export"):
    """Runs build.sh, and returns what it said."""
    done = run(f"sh {folder}/build.sh", environment)
    assert done.returncode == 0, done.stderr
    return done.stderr


def deployed(site, target="mi300x"):
    """The environment of a server after build.sh and apply.sh."""
    build(shell(site, target))
    return source("export/apply.sh", shell(site, target))


def builds():
    """The names of the modules that were compiled so far, by anyone."""
    return Path("builds").read_text().split() if Path("builds").exists() else []


def snapshot(folder):
    """Each file's size and time, and where each link leads."""
    return {
        str(path): (path.lstat().st_size, path.lstat().st_mtime_ns)
        for parent, folders, files in os.walk(folder)
        for path in map(Path(parent).joinpath, files + folders)
        if path.is_symlink() or path.is_file()
    }
