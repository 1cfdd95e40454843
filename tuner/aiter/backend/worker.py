"""Sets up AITER in the process that times kernels, and detects when AITER runs the wrong kernel.

AITER compiles its C++ modules at first use. We point it at an overlay, which is a private folder
for modules and tables. That lets AITER's own folder be read-only, and keeps out modules that were
compiled for another AITER or another GPU. During tuning, the overlay holds none of our tuned rows,
so the baseline is AITER as the user has it.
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

_overlay_setup: AiterSetup | None = None
"""The AITER that `enter_overlay` has imported. It is None if something else imported AITER."""


def enter_overlay(install: Install, device: Device) -> None:
    """Creates the overlay, points AITER's environment variables at it, and imports AITER.

    AITER reads those variables only once, so this does nothing if AITER is already imported. That
    is how `tune export --verify` keeps the export's own overlay: it imports AITER before this call.

    Raises:
        OSError: If the overlay cannot be written.
    """
    global _overlay_setup
    if "aiter" in sys.modules:
        return
    _overlay_setup = AiterSetup(install.root, GpuModel(*device.key), dict(os.environ))
    # The overlay links to AITER's prebuilt modules. The MoE modules are withheld, because they may
    # lack kernels. `link_moe_modules` adds them later, after checking each one.
    overlay = Overlay(_overlay_setup, withheld=(probe.MOE_MODULES,))
    try:
        os.environ.update(overlay.create([home_folder()]))
    except DeployError as error:
        raise OSError(str(error)) from None
    os.environ["AITER_LOG_LEVEL"] = "WARNING"  # `refusing_fallbacks` reads the warnings
    core: Any = importlib.import_module("aiter.jit.core")
    core.build_module = _building_once(core.build_module, device.gfx)


def link_moe_modules(layer: Moe) -> None:
    """Symlinks the layer's prebuilt CK modules into the overlay, unless they lack kernels.

    AITER has a list of MoE kernels for each GPU, but a module that was prebuilt for both gfx942 and
    gfx950 has only the kernels of gfx950's list. On gfx942 that module is not linked, so AITER
    compiles a complete one in the overlay.
    """
    if not _overlay_setup:
        return
    root, prebuilt = _overlay_setup.root, _overlay_setup.stock_modules
    for splits in (False, True):  # AITER has a separate module for split-K kernels
        try:
            module_name = probe.moe_module(root, layer, splits=splits).name
        except TuneError:  # this AITER has no CK kernels for the type, or none that split K
            continue
        file = prebuilt.get(module_name)
        # The split-K module needs no check. It exists only for block scales, and their kernel list
        # is the same on every GPU.
        if file and (splits or _has_all_ck_kernels(_overlay_setup, layer, file)):
            link_module(_jit_folder(), file)


def _has_all_ck_kernels(aiter: AiterSetup, layer: Moe, file: Path) -> bool:
    """Returns whether `file` has every CK kernel that AITER lists for the layer's two GEMMs."""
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
    """Makes a call of AITER raise `LookupError` if AITER ignores our row and runs its default.

    AITER only logs a warning in that case, and we would time the wrong kernel. So a filter on
    AITER's logger turns the warning into an exception.
    """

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


# Given a compiled module and kernel names, this returns the kernels that the module lacks.
_cached_missing_kernels = functools.cache(missing_kernels)


def _jit_folder() -> Path:
    """Returns the folder in which AITER keeps its compiled modules, inside the overlay."""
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
