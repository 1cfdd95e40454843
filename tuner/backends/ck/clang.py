"""Runs a toolchain's compiler, and tells a faulty source from a fault of the machine."""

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
    """Compiles a text or a file, and returns the content of the output file.

    The user's `TUNE_CK_FLAGS` override `flags`, and `last_flags` override both. If the machine was
    at fault, as with a full disk, the `Failure` has `lasting=False`, so that it is not cached.
    """
    includes = [f"-I{include}" for include in tools.includes]
    arguments = [*flags, *tools.extra_flags, *tools.hip_flags, *includes, *last_flags]
    # The limit is on CPU time because, unlike the clock, it does not depend on the machine's load.
    limits = ["sh", "-c", f'ulimit -c 0; ulimit -S -t {cpu_limit_s}; exec "$@"', "sh"]
    try:
        with tempfile.TemporaryDirectory(prefix="tune-") as folder:
            if isinstance(source, str):
                Path(folder, "kernels.hip").write_text(source)
                source = Path("kernels.hip")
            done = subprocess.run(
                [*limits, str(tools.clang), *arguments, str(source), "-o", "kernels.so"],
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if not done.returncode:
                return Path(folder, "kernels.so").read_bytes()
    except OSError as error:
        return Failure(f"cannot compile in {tempfile.gettempdir()}: {error.strerror}", False)
    if "CPU time limit" in done.stderr:
        return Failure(f"the compile took over {cpu_limit_s} CPU seconds")
    errors = [line for line in done.stderr.splitlines() if "error" in line.lower()]
    lasting = bool(errors) and done.returncode > 0 and not _MACHINE_FAULT.search(done.stderr)
    message = errors[0] if errors else f"clang exited with {done.returncode}"
    return Failure(re.sub(r"^\S*/", "", message)[:500], lasting)
