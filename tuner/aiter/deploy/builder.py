"""Compiles one of AITER's C++ modules with AITER's own JIT builder, without a GPU.

Usage: python builder.py REQUEST

`modules.py` runs this file as a subprocess. `REQUEST` is a JSON object, which `build` describes.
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

    The request has these keys:
        root: The folder that holds the `aiter` package.
        name: The module's name.
        entry: The module's entry in AITER's `optCompilerConfig.json`.
        commands: The commands that generate the module's C++. If empty, the entry's are used.
        csrc: A copy of AITER's `csrc` folder, whose kernel lists include the kernels that we add.
        csrc_mark: The placeholder for `csrc` in `commands`.
    """
    # Drop this script's folder from the path, so that its files cannot shadow an import.
    del sys.path[0]
    # Importing the package `aiter` needs a GPU. Import only `jit.core`, as AITER's setup.py does.
    sys.path += [str(Path(request["root"], "aiter")), request["root"]]
    core = importlib.import_module("jit.core")
    arguments = core.get_args_of_build(request["entry"])
    arguments["md_name"] = request["name"]

    commands = request["commands"] or arguments["blob_gen_cmd"]
    if isinstance(commands, str):
        commands = [commands]
    # Run the generators from our copy of `csrc`, so that they see the added kernels.
    arguments["blob_gen_cmd"] = []
    for command in commands:
        command = command.replace(core.AITER_CSRC_DIR, request["csrc"])
        command = command.replace(request["csrc_mark"], request["csrc"])
        arguments["blob_gen_cmd"].append(command)

    # The entry has more fields than `build_module` has parameters.
    accepted = inspect.signature(core.build_module).parameters
    core.build_module(**{name: value for name, value in arguments.items() if name in accepted})


if __name__ == "__main__":
    has_torch = importlib.util.find_spec("torch") is not None
    if not (has_torch and importlib.import_module("torch").version.hip):
        sys.exit(NO_ROCM_TORCH)
    build(json.loads(sys.argv[1]))
