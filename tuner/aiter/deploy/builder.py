"""Compiles one module with AITER's own builder. `modules.py` runs this file as a process.

Usage: python builder.py REQUEST, where the request is JSON.
"""

import importlib
import importlib.util
import inspect
import json
import sys
from pathlib import Path
from typing import Any

NO_ROCM_TORCH = 3
"""The exit status where torch is missing or is not built for ROCm."""


def build(request: dict[str, Any]) -> None:
    """Builds the module that `request` describes.

    This script's folder is dropped from `sys.path`, so that its files cannot shadow an import.
    """
    # Importing the package `aiter` needs a GPU. Its own setup.py imports only `jit.core`, as here.
    sys.path[:] = [*sys.path[1:], str(Path(request["root"], "aiter")), request["root"]]
    core = importlib.import_module("jit.core")
    arguments = core.get_args_of_build(request["entry"])
    commands = request["commands"] or arguments["blob_gen_cmd"]
    arguments["md_name"] = request["name"]
    # The generators run from a copy of their folder, in which the kernel list may be longer.
    arguments["blob_gen_cmd"] = [
        command.replace(core.AITER_CSRC_DIR, request["csrc"]).replace(
            request["csrc_mark"], request["csrc"]
        )
        for command in ([commands] if isinstance(commands, str) else commands)
    ]
    taken = inspect.signature(core.build_module).parameters
    core.build_module(**{name: value for name, value in arguments.items() if name in taken})


if __name__ == "__main__":
    if not (importlib.util.find_spec("torch") and importlib.import_module("torch").version.hip):
        sys.exit(NO_ROCM_TORCH)
    build(json.loads(sys.argv[1]))
