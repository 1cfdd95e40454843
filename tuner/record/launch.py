"""Implements `tune record`, which runs a server's command and records its GEMM and MoE calls.

The recorder is `plugin.py`. It is copied into a temporary folder on `PYTHONPATH`, where vLLM and
SGLang find it as a plugin. The server's processes then append their calls to one file.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tuner.errors import TuneError
from tuner.files import write_atomically
from tuner.record import plugin
from tuner.shapes import logs, recordings

PLUGIN_NAME = "tune_recorder"
# Each server's group of entry points, and the variable with which users restrict its plugins.
_PLUGIN_GROUPS = {"vllm.general_plugins": "VLLM_PLUGINS", "sglang.srt.plugins": "SGLANG_PLUGINS"}


def record(command: Sequence[str], output: Path) -> int:
    """Runs `command` until it ends, and returns its exit code.

    The calls go to `output` with `.partial` appended, which replaces `output` at the end. A run
    that records nothing therefore leaves an earlier recording as it was.

    Raises:
        TuneError: If the command cannot start or makes no call, or if `output` exists and is not a
            recording.
    """
    partial = output.absolute().with_name(f"{output.name}.partial")
    _require_safe_to_write(output, partial)
    write_atomically(partial, recordings.HEADER)
    try:
        with tempfile.TemporaryDirectory(prefix="tune-record-") as folder:
            install_plugin(Path(folder))
            exit_code = _run(command, _environment(Path(folder), partial))
    finally:
        is_empty = partial.stat().st_size == len(recordings.HEADER)
        if is_empty:
            partial.unlink()
        else:
            partial.replace(output)
    if is_empty:
        raise TuneError(
            f"{command[0]} ended with exit code {exit_code} and no GEMM or MoE call was recorded; "
            "give a command that starts vLLM or SGLang directly on this machine, and let it load "
            "its model before you stop it"
        )
    return exit_code


def install_plugin(folder: Path) -> None:
    """Writes the plugin into `folder` as an installed package, with each server's entry point."""
    shutil.copyfile(plugin.__file__, folder / f"{PLUGIN_NAME}.py")
    metadata = folder / f"{PLUGIN_NAME}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PLUGIN_NAME}\nVersion: 1\n")
    groups = (f"[{group}]\n{PLUGIN_NAME} = {PLUGIN_NAME}:start\n" for group in _PLUGIN_GROUPS)
    (metadata / "entry_points.txt").write_text("\n".join(groups))


def _require_safe_to_write(output: Path, partial: Path) -> None:
    if output.exists() and not (output.is_file() and recordings.is_recording(logs.head(output))):
        raise TuneError(f"{output} is not a recording, and would be overwritten; choose another -o")
    if partial.exists():
        raise TuneError(
            f"{partial} is from a run of `tune record` that is still going or was killed; "
            "rename it to keep its calls, or choose another -o"
        )


def _environment(plugin_folder: Path, recording: Path) -> dict[str, str]:
    """Returns the server's environment, in which the plugin can be found and is allowed."""
    environment = dict(os.environ)
    folders = [environment.get("PYTHONPATH"), str(plugin_folder)]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    environment[plugin.FILE_VARIABLE] = str(recording)
    for variable in _PLUGIN_GROUPS.values():
        allowed = environment.get(variable)
        # An empty list allows no plugin in vLLM, and every plugin in SGLang.
        allows_none = allowed == "" and variable == "VLLM_PLUGINS"
        if allowed or allows_none:
            environment[variable] = f"{allowed},{PLUGIN_NAME}"
    return environment


def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    """Runs the server, and returns its exit code.

    Ctrl-C and `kill` are forwarded to the server, so `tune` survives to finish the recording.
    """
    server: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def forward_pending_signals() -> None:
        while server is not None and pending_signals:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, pending_signals.pop(0))

    def on_signal(number: int, _frame: object) -> None:
        pending_signals.append(number)
        forward_pending_signals()

    with _handling_stop_signals(on_signal):
        try:
            # In a new session the server gets no Ctrl-C from the terminal, so it gets each signal
            # only once, from `on_signal`.
            server = subprocess.Popen(command, env=environment, start_new_session=True)
        except OSError as error:
            raise TuneError(
                f"cannot run {command[0]}: {error.strerror}; put the server's command after --"
            ) from None
        forward_pending_signals()  # signals may have come while the server was starting
        status = server.wait()
    # Shells report a death by signal as 128 plus the signal's number.
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    # Under `nohup`, SIGHUP is ignored and must stay so.
    active = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, handler) for number in active}
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)
