"""Runs clang, to compile CK kernels and precompiled headers.

A failed compile is either the fault of the source, and would fail again, or the fault of the
machine, as with a full disk. Only the first kind is `lasting`, which lets the cache remember it.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tuner.backends.ck.toolchain import Toolchain
from tuner.build.fetch import DISK_FULL
from tuner.build.recipe import Failure

_MACHINE_FAULT = re.compile(
    rf"{DISK_FULL.pattern}|out of memory|bad_alloc|allocate memory|Killed|Terminated|Bus error"
)


def run_clang(
    tools: Toolchain,
    source: str | Path,
    flags: Sequence[str],
    cpu_limit_s: int,
    last_flags: Sequence[str] = (),
) -> bytes | Failure:
    """Compiles source text or a source file, and returns the content of the output file.

    The user's `TUNE_CK_FLAGS` override `flags`, and `last_flags` override both.
    """
    includes = [f"-I{include}" for include in tools.includes]
    arguments = [*flags, *tools.extra_flags, *tools.hip_flags, *includes, *last_flags]
    # A shell turns core dumps off and limits clang's CPU time. Unlike wall time, CPU time does not
    # depend on the machine's load.
    with_limits = ["sh", "-c", f'ulimit -c 0; ulimit -S -t {cpu_limit_s}; exec "$@"', "sh"]
    try:
        with tempfile.TemporaryDirectory(prefix="tune-") as folder:
            if isinstance(source, str):
                Path(folder, "kernels.hip").write_text(source)
                source = Path("kernels.hip")
            process = subprocess.run(
                [*with_limits, str(tools.clang), *arguments, str(source), "-o", "kernels.so"],
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if not process.returncode:
                return Path(folder, "kernels.so").read_bytes()
    except OSError as error:
        message = f"cannot compile in {tempfile.gettempdir()}: {error.strerror}"
        return Failure(message, lasting=False)
    if "CPU time limit" in process.stderr:
        return Failure(f"the compile took over {cpu_limit_s} CPU seconds")
    errors = [line for line in process.stderr.splitlines() if "error" in line.lower()]
    if not errors:
        return Failure(f"clang exited with {process.returncode}", lasting=False)
    was_killed = process.returncode < 0
    is_machine_at_fault = was_killed or _MACHINE_FAULT.search(process.stderr)
    # "/long/path/file.hpp:12:3: error: ..." becomes "file.hpp:12:3: error: ...".
    message = re.sub(r"^\S*/", "", errors[0])
    return Failure(message[:500], lasting=not is_machine_at_fault)
