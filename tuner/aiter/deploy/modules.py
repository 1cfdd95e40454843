"""A folder of AITER's built modules in which those that an export changes are built anew."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .folders import digest, in_aiter, made_once, places, sources_of

MOE = "module_moe_ck2stages"
"""The start of the name of each type's module."""
_DESCRIPTION = "modules.json"
_IDENTIFYING = ("_version.py", "jit/core.py", "jit/optCompilerConfig.json")

Stale = Mapping[str, str]
"""For each module that an export changes, a hash of what it is built from."""


def variables(
    export: Path,
    root: Path,
    stale: Stale,
    lists: Mapping[str, str],
    before: Mapping[str, str],
) -> dict[str, str]:
    """The environment variables that lead AITER to that folder.

    Args:
        export: The export's folder.
        root: The folder that holds the `aiter` package.
        stale: The modules that change.
        lists: The new text of each kernel list that gains kernels.
        before: The environment without the export.
    """
    package = root / "aiter"
    aiter = digest(
        *(path.read_bytes() for path in map(package.joinpath, _IDENTIFYING) if path.is_file())
    )
    changes = {in_aiter(root, file): text for file, text in lists.items()}
    if (library := package / "jit/aiter_.so").exists():  # it would stand in for every module
        changes[library] = ""

    def set_up(to: Path) -> None:
        (to / "jit/build").mkdir(parents=True)
        (to / _DESCRIPTION).write_text(json.dumps({"aiter": aiter, "stale": stale}))
        for part in (
            ("aiter", "aiter_meta", "csrc", "hsa", "3rdparty", "gradlib") if changes else ()
        ):
            if (root / part).exists():
                _mirror(root / part, to / "tree" / part, changes)

    state = made_once(export, f"modules-{digest(root, aiter, stale, changes)}", set_up)
    stock = filter(None, (before.get("AITER_JIT_DIR"), str(package / "jit"), "~/.aiter/jit"))
    built: dict[Path, Stale] = {Path(folder).expanduser().absolute(): {} for folder in stock}
    for place in places(export):
        for path in place.glob(f"modules-*/{_DESCRIPTION}"):
            if (other := json.loads(path.read_text()))["aiter"] == aiter:
                built[path.with_name("jit")] = other["stale"]
    _link_built(state / "jit", stale, built)
    found = {"AITER_JIT_DIR": str(state / "jit")}
    if changes and 'get("AITER_META_DIR")' in (package / "jit/core.py").read_text():
        found["AITER_META_DIR"] = str(sources_of(state / "tree"))
    elif changes:  # an early release takes its sources from beside the package
        paths = filter(None, [str(state / "tree"), before.get("PYTHONPATH")])
        found["PYTHONPATH"] = os.pathsep.join(paths)
    return found


def build(moe_types: Iterable[Sequence[Any]]) -> int:
    """Has AITER compile the modules that the rows need, with the export applied. Counts them."""
    description = Path(os.environ.get("AITER_JIT_DIR", "jit")).with_name(_DESCRIPTION)
    stale = json.loads(description.read_text())["stale"] if description.is_file() else {}
    jobs: list[tuple[str, dict[str, Any]]] = [(name, {}) for name in stale if name != MOE]
    jobs += [(MOE, _moe_module(*types)) for types in moe_types]
    for module, special in jobs:
        core = _builder()
        arguments = core.get_args_of_build(module) | {"md_name": module} | special
        if not Path(core.get_user_jit_dir(), f"{arguments['md_name']}.so").exists():
            taken = inspect.signature(core.build_module).parameters
            core.build_module(**{name: v for name, v in arguments.items() if name in taken})
    return len(jobs)


def _builder() -> Any:
    """Imported as AITER's own set-up does it, since the whole package asks for a GPU."""
    if "aiter.jit.core" in sys.modules:
        return sys.modules["aiter.jit.core"]
    spec = importlib.util.find_spec("aiter")
    assert spec and spec.origin
    sys.path.append(str(Path(spec.origin).parent))
    return importlib.import_module("jit.core")


def _moe_module(
    dtypes: Sequence[str], activation: str, scale: str, weighted_stage: int
) -> dict[str, Any]:
    torch, aiter, ops = map(importlib.import_module, ("torch", "aiter", "aiter.ops.moe_op"))
    choices = getattr(aiter.ActivationType, activation), getattr(aiter.QuantType, scale)
    types = (getattr(torch, name) for name in dtypes)
    name, command = ops.get_moe_stage_module(*types, *choices, weighted_stage, True)
    return {"md_name": name, "blob_gen_cmd": command}


def _link_built(jit: Path, stale: Stale, built: Mapping[Path, Stale]) -> None:
    """Takes over each module that another folder has built from the same rows."""
    for folder, theirs in built.items():
        for file in folder.glob("*.so"):
            module = MOE if file.name.startswith(MOE) else file.stem
            link = jit / file.name
            is_original = not (theirs and file.is_symlink())
            if is_original and theirs.get(module) == stale.get(module) and not link.exists():
                # Another replica may be at it too, and an image may be read-only.
                with contextlib.suppress(OSError):
                    link.unlink(missing_ok=True)
                    link.symlink_to(file)


def _mirror(source: Path, to: Path, changes: Mapping[Path, str]) -> None:
    """Links to `source`, but for the files that get another text, or that go if it is empty."""
    to.parent.mkdir(parents=True, exist_ok=True)
    if source in changes:
        if changes[source]:
            to.write_text(changes[source])
    elif source.suffix == ".py" and any(
        changes[path] and path.parent == source.parent for path in changes
    ):
        shutil.copy(source, to)  # a generator imports its list from beside its real file
    elif not any(path.is_relative_to(source) for path in changes):
        to.symlink_to(source)
    else:
        for child in source.iterdir():
            if child.name != "__pycache__":
                _mirror(child, to / child.name, changes)
