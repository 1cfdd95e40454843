"""Sets up AITER in the process that times kernels, and detects when AITER runs the wrong kernel.

AITER compiles its C++ modules at first use. We point it at an overlay, which is a private folder
for modules and tables. So AITER's own folder may be read-only, and no module comes from another
AITER or another GPU. During tuning, the overlay holds none of our tuned rows.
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

_FALLBACK_WARNING = re.compile(
    r"using default heuristics|using .* fallback|falling back to (next|torch)"
)
"""This matches the log lines in which AITER says that it will not run a row's kernel."""

_overlaid: AiterSetup | None = None
"""The AITER that `enter_overlay` has put into an overlay in this process."""


def enter_overlay(install: Install, device: Device) -> None:
    """Imports AITER, with its environment variables pointing at the overlay without our rows.

    AITER reads those variables only once, so this does nothing if AITER is already imported.
    `tune export --verify` relies on that: it imports AITER first, in the export's overlay.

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
    """Symlinks AITER's prebuilt CK modules for the layer's types into the overlay, if complete.

    A module that was prebuilt for `gfx942;gfx950` has only the MoE kernels of gfx950's list. On
    gfx942 we leave such a module out, so AITER builds a complete one in the overlay.
    """
    if not _overlaid:
        return
    root, prebuilt = _overlaid.root, _overlaid.stock_modules
    for splits in (False, True):  # AITER has a separate module for split-K kernels
        try:
            file = prebuilt.get(probe.moe_module(root, layer, splits=splits).name)
        except TuneError:  # this AITER has no CK kernels for the type, or none that split K
            continue
        # The split-K module needs no check. It exists only for block scales, and their kernel list
        # is the same on every GPU.
        if file and (splits or _has_all_ck_stages(_overlaid, layer, file)):
            link_module(_jit_folder(), file)


def _has_all_ck_stages(aiter: AiterSetup, layer: Moe, file: Path) -> bool:
    """Returns whether the module in `file` has each CK stage that AITER lists for this GPU."""
    first_stages, second_stages = inventory_of(Install(aiter.root), aiter.gpu.gfx).ck_stages(layer)
    return not _cached_missing_kernels(file, (*first_stages, *second_stages))


def require_moe_kernel(layer: Moe, kernel: str) -> None:
    """Raises unless the module that AITER has loaded contains this CK kernel.

    Given an unknown kernel name, AITER's C++ only logs a line, and runs a default kernel.
    """
    install = installed()
    assert install
    name = probe.moe_module(install.root, layer, splits="Splitk" in kernel).name
    # Some builds of AITER link all modules into this one library, and load no other file.
    library = install.package / "jit/aiter_.so"
    file = library if library.exists() else _jit_folder() / f"{name}.so"
    if _cached_missing_kernels(file, (kernel,)):
        raise LookupError(f"{file.name} lacks the kernel, so AITER would run another")


@contextlib.contextmanager
def refusing_fallbacks() -> Iterator[None]:
    """Raises if AITER's Python logs that it is ignoring our row and running its default."""

    def refuse(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if _FALLBACK_WARNING.search(message):
            raise LookupError(f"the op ignores the row for this kernel: {message}")
        return True

    logger = logging.getLogger("aiter")
    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)


_cached_missing_kernels = functools.cache(missing_kernels)


def _jit_folder() -> Path:
    return Path(importlib.import_module("aiter.jit.core").get_user_jit_dir())


def _building_once(build_module: Callable[..., None], gfx: str) -> Callable[..., None]:
    """Wraps AITER's `build_module`, so that it builds only for `gfx` and repeats no failed build.

    A failed build leaves a log file, which later workers of the same run find.
    """

    @functools.wraps(build_module)
    def build(md_name: str, *arguments: Any, **options: Any) -> None:
        import psutil

        log = _jit_folder() / f"{md_name}.log"
        # A worker is replaced after each crash, but its parent process lives as long as the run.
        run_start = psutil.Process(os.getppid()).create_time()
        has_failed_in_this_run = log.exists() and log.stat().st_mtime >= run_start
        if not has_failed_in_this_run:
            try:
                with mock.patch.dict(os.environ, GPU_ARCHS=gfx):
                    return build_module(md_name, *arguments, **options)
            except (Exception, SystemExit) as error:
                log.write_text("".join(traceback.format_exception(error)))
        first_error = compiler_errors(log.read_text()).partition("\n")[0]
        raise ChildProcessError(f"AITER's build failed: {first_error[-120:]} (see {log})")

    return build
