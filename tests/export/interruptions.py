"""Runs a function in a forked process that is killed, or whose disk fills up."""

import itertools
import os
import resource
import signal
import sys
import traceback

_CHANGES = {"os.rename", "os.symlink", "os.remove", "os.mkdir", "os.chmod", "subprocess.Popen"}


def killed_at(step, action):
    """Kills the process before its `step`th change to a file. Returns whether it got that far."""

    def arm():
        steps = itertools.count()

        def hook(event, arguments):
            is_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (is_writing or event in _CHANGES) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)

    status = _in_child(arm, action)
    assert status in (0, -signal.SIGKILL)
    return status != 0


def with_room_for(size, action):
    """No file can grow past `size` bytes. Returns what the action returns, which is a status."""
    return _in_child(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)), action)


def _in_child(prepare, action):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 99
    try:
        prepare()
        status = action() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
