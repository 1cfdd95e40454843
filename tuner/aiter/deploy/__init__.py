"""Makes a shell's AITER use an export, without changing a file of AITER's.

An export carries a copy of this package, which its scripts run with the server's Python: it needs
the standard library alone.

AITER takes its tables and its folder of built modules from environment variables. So `apply` merges
the export's rows into the tables that AITER has now, and sets up a folder that links to every built
module except those which the rows change. Both are named by a hash of their content: restarts and
replicas find them ready, and nothing that a running server uses is ever changed.
"""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import modules, tables
from .folders import MANIFEST, ROWS, MisfitError, digest, in_aiter, made_once

START = "import sys; sys.path[0] = sys.argv[1]; import deploy; deploy.main(*sys.argv[1:])"
"""For `python -c`, before the export's folder and the action. It takes the working folder off the
path, where a checkout named `aiter` would pass for the package."""
BEFORE = "TUNE_AITER_BEFORE"
"""The variable that remembers, for each one that `apply` set, its earlier value and ours."""

Environment = dict[str, str]


def main(folder: str, action: str) -> None:
    """`apply` and `undo` print shell commands, and `build` compiles the changed modules."""
    export = Path(folder).resolve()
    try:
        if action == "compile":
            print(
                f"Modules built for this export: {modules.build(_manifest(export)['moe_types'])}."
            )
        elif action == "build":
            sys.exit(_build(export))
        else:
            wanted = without_export(os.environ) if action == "undo" else applied(export, os.environ)
            for name in sorted(os.environ.keys() - wanted.keys()):
                print(f"unset {name}")
            for name, value in sorted(wanted.items() - os.environ.items()):
                print(f"export {name}={shlex.quote(value)}")
    except (MisfitError, OSError) as error:
        sys.exit(f"error: {error}")


def applied(export: Path, environment: Mapping[str, str]) -> Environment:
    """The environment in which AITER uses the export, in place of any that it used before.

    Raises:
        MisfitError: If this AITER lacks what the rows need.
    """
    manifest, before = _manifest(export), without_export(environment)
    root = _find_aiter(Path(manifest["aiter"]))
    for file, expected in manifest["needs"].items():
        if not (path := in_aiter(root, file)).is_file() or digest(path.read_bytes()) != expected:
            raise MisfitError(
                f"the AITER in {root} has another {file} than the one that this export was made "
                "for; run `tune export --to aiter` against it"
            )
    described = [tables.Table(**table) for table in manifest["tables"]]
    inputs = [
        (
            tables.shipped_files(root, t.stem),
            tables.own_files(t.variable, before),
            export / ROWS / f"{t.stem}.csv",
        )
        for t in described
    ]
    hipblaslt = hipblaslt_version()

    def merge(to: Path) -> None:
        merged = [
            tables.merge(table, *files, hipblaslt, to / f"{table.stem}.csv")
            for table, files in zip(described, inputs, strict=True)
        ]
        (to / "merged.json").write_text(json.dumps(merged))

    read = [path for shipped, own, ours in inputs for path in (*shipped, *own, ours)]
    content = digest(
        manifest, hipblaslt, [len(own) for _, own, _ in inputs], *map(Path.read_bytes, read)
    )
    folder = made_once(export, f"tables-{content}", merge)
    stale = dict.fromkeys(manifest["changed_lists"], "")
    for notes, changed in json.loads((folder / "merged.json").read_text()):
        sys.stderr.writelines(f"{note}\n" for note in notes)
        stale |= changed
    ours = {table.variable: str(folder / f"{table.stem}.csv") for table in described}
    if stale:
        stale = {
            name: digest(rows, manifest["changed_lists"].get(name)) for name, rows in stale.items()
        }
        ours |= modules.variables(
            export, root, stale, dict(manifest["changed_lists"].values()), before
        )
    remembered = json.dumps({name: (before.get(name), value) for name, value in ours.items()})
    return before | ours | ({BEFORE: remembered} if ours else {})


def without_export(environment: Mapping[str, str]) -> Environment:
    """The environment as it was before any export was applied. Later changes stay."""
    restored = dict(environment)
    for name, (earlier, ours) in json.loads(restored.pop(BEFORE, "{}")).items():
        if ours in restored.get(name, ""):
            restored[name] = restored[name].replace(ours, earlier or "").strip(os.pathsep)
            if earlier is None and not restored[name]:
                del restored[name]
    return restored


def hipblaslt_version() -> str:
    """A hash of torch's version file and of the library's size. Neither is loaded."""
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return "none"
    torch, rocm = Path(spec.origin).parent, Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    folders = (torch / "lib", *sorted(torch.parent.glob("_rocm_sdk_libraries*/lib")), rocm / "lib")
    files = [file for folder in folders for file in sorted(folder.glob("libhipblaslt.so*"))]
    return digest((torch / "version.py").read_bytes(), [f.stat().st_size for f in files[:1]])[:8]


def _build(export: Path) -> int:
    environment, devices = applied(export, os.environ), _manifest(export)["devices"]
    with tempfile.TemporaryDirectory() as tools:
        if len(devices) == 1 and not Path("/dev/kfd").exists():  # as in a Dockerfile
            ((gfx, cu_num),) = devices
            # Importing AITER asks this tool for the GPU, whatever the variables say.
            agent = f"Agent 1\n Name: {gfx}\n Device Type: GPU\n Compute Unit: {cu_num}"
            rocminfo = Path(tools, "rocminfo")
            rocminfo.write_text(f"#!/bin/sh\necho {shlex.quote(agent)}")
            rocminfo.chmod(0o755)
            path = os.pathsep.join([tools, environment.get("PATH", os.defpath)])
            environment |= {"GPU_ARCHS": gfx, "CU_NUM": str(cu_num), "PATH": path}
        command = [sys.executable, "-B", "-c", START, str(export), "compile"]
        return subprocess.run(command, env=environment).returncode


def _manifest(export: Path) -> Any:
    try:
        return json.loads((export / MANIFEST).read_text())
    except ValueError as error:
        raise MisfitError(f"{export / MANIFEST} is damaged ({error}); export again") from None


def _find_aiter(exported_for: Path) -> Path:
    spec = importlib.util.find_spec("aiter")
    root = Path(spec.origin).resolve().parents[1] if spec and spec.origin else exported_for
    if not (root / "aiter/configs").is_dir():
        raise MisfitError(f"{sys.executable} finds no AITER; set PYTHON to the server's Python")
    return root
