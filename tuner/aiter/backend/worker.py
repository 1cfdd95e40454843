"""Sets up AITER in a GPU worker, and detects when it would run another kernel than we asked for.

A race runs in the overlay that has none of our rows, so AITER's folder may be read-only, and no
module comes from another AITER or another GPU.
"""

import contextlib
import functools
import importlib
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from tuner.aiter import probe
from tuner.aiter.deploy.gpu import GpuModel
from tuner.aiter.deploy.modules import compiler_errors, missing_kernels
from tuner.aiter.deploy.overlay import AiterSetup, Overlay, home_folder, link_module
from tuner.aiter.install import Install, installed
from tuner.aiter.inventory import inventory_of
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.export.deploy import DeployError
from tuner.ops.moe import Moe

_FALLBACK = re.compile(r"using default heuristics|using .* fallback|falling back to (next|torch)")
"""This matches the log lines in which AITER says that it will not run a row's kernel."""

_overlaid: AiterSetup | None = None
"""The AITER that `enter_overlay` has put into an overlay in this process."""


def enter_overlay(install: Install, device: Device) -> None:
    """Imports AITER inside the overlay without our rows.

    AITER reads its variables once. A process that has imported it already therefore keeps what it
    has, which is how `--verify` runs in the overlay of an export.

    Raises:
        OSError: If the overlay cannot be written.
    """
    global _overlaid
    if "aiter" in sys.modules:
        return
    _overlaid = AiterSetup(install.root, GpuModel(*device.key), dict(os.environ))
    overlay = Overlay(_overlaid, withheld=(probe.MOE_MODULES,))  # see `link_moe_modules`
    try:
        os.environ.update(overlay.create([home_folder()]))
    except DeployError as error:
        raise OSError(str(error)) from None
    os.environ["AITER_LOG_LEVEL"] = "WARNING"  # `refusing_fallbacks` reads the warnings
    core: Any = importlib.import_module("aiter.jit.core")
    core.build_module = _building_once(core.build_module, device.gfx)


def link_moe_modules(layer: Moe) -> None:
    """Links AITER's prebuilt CK modules of a layer's type, if they hold this GPU's kernels.

    An AITER that was built for `gfx942;gfx950` has only the kernels of gfx950's list. Such a module
    is not linked, so AITER builds the right one in the overlay.
    """
    if not _overlaid:
        return
    root, stock = _overlaid.root, _overlaid.stock_modules
    for splits in (False, True):
        try:
            file = stock.get(probe.moe_module(root, layer, splits=splits).name)
        except TuneError:  # this AITER has no CK kernels for the type, or none that split K
            continue
        # The split-K module needs no check. It exists only for block scales, and their kernel list
        # is the same on every GPU.
        if file and (splits or _holds_listed_kernels(_overlaid, layer, file)):
            link_module(_jit_folder(), file)


def _holds_listed_kernels(aiter: AiterSetup, layer: Moe, file: Path) -> bool:
    first, second = inventory_of(Install(aiter.root), aiter.gpu.gfx).ck_stages(layer)
    return not _missing(file, (*first, *second))


def require_moe_kernel(layer: Moe, kernel: str) -> None:
    """Raises unless the module that AITER has loaded holds this CK kernel.

    For a name that it lacks, AITER's C++ only logs a line, and runs a kernel of its own choice.
    """
    install = installed()
    assert install
    name = probe.moe_module(install.root, layer, splits="Splitk" in kernel).name
    library = install.package / "jit/aiter_.so"  # where it exists, it stands in for every module
    file = library if library.exists() else _jit_folder() / f"{name}.so"
    if _missing(file, (kernel,)):
        raise LookupError(f"its {file.name} lacks the kernel, so it would run another")


@contextlib.contextmanager
def refusing_fallbacks() -> Iterator[None]:
    """Raises if AITER's Python logs that it is ignoring our row and running its default."""

    def refuse(record: logging.LogRecord) -> bool:
        if _FALLBACK.search(message := record.getMessage()):
            raise LookupError(f"it does not take the row: {message}")
        return True

    logger = logging.getLogger("aiter")
    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)


_missing = functools.cache(missing_kernels)


def _jit_folder() -> Path:
    return Path(importlib.import_module("aiter.jit.core").get_user_jit_dir())


def _building_once(build_module: Callable[..., None], gfx: str) -> Callable[..., None]:
    """Wraps AITER's builder, so that it builds for this GPU alone and repeats no failed build."""

    @functools.wraps(build_module)
    def build(md_name: str, *arguments: Any, **options: Any) -> None:
        import psutil

        log = _jit_folder() / f"{md_name}.log"
        # Our parent lives as long as the run, and starts a new worker after each crash.
        run_start = psutil.Process(os.getppid()).create_time()
        if not (log.exists() and log.stat().st_mtime >= run_start):
            try:
                with mock.patch.dict(os.environ, GPU_ARCHS=gfx):
                    return build_module(md_name, *arguments, **options)
            except (Exception, SystemExit) as error:
                log.write_text("".join(traceback.format_exception(error)))
        first_error = compiler_errors(log.read_text()).partition("\n")[0]
        raise ChildProcessError(f"AITER's build failed: {first_error[-120:]} (see {log})")

    return build
