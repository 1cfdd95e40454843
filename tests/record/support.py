"""Runs small programs under `tune record`. Each loads its plugins as a server's worker does."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tuner.shapes.recordings import read_recording

LOAD_PLUGINS = """
from importlib.metadata import entry_points
import torch

def load_plugins(group="vllm.general_plugins"):
    for plugin in entry_points(group=group):
        plugin.load()()
"""


def record_command(program, output="calls.jsonl"):
    Path("server.py").write_text(LOAD_PLUGINS + program)
    tune = [sys.executable, "-m", "tuner", "record", "--json", "-o", output]
    return [*tune, "--", sys.executable, "server.py"]


def environment(**variables):
    checkout = str(Path(__file__).parents[2])
    folders = [checkout, variables.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def record(program, **variables):
    """Returns the recording of a program that must succeed."""
    command = record_command(program)
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "could not record" not in done.stderr, done.stderr
    return read_recording(Path("calls.jsonl"), [].append)


def tensor(*dims, dtype="bfloat16", strides=None):
    packed = [1] * len(dims)
    for place in range(len(dims) - 2, -1, -1):
        packed[place] = packed[place + 1] * dims[place + 1]
    return {"dims": dims, "type": f"torch.{dtype}", "strides": strides or packed}


def mm(m, n, k, weight=1, pid=1, **more):
    """Returns the line that the plugin writes for `x @ w.T`."""
    arguments = [("self", tensor(m, k)), ("mat2", tensor(k, n, strides=[1, k]))]
    return {"pid": pid, "route": "aten::mm", "arguments": arguments, "weight": weight} | more


def write_recording(*lines, path="calls.jsonl"):
    texts = map(json.dumps, ({"tune_recording": 1}, *lines))
    Path(path).write_text("".join(f"{text}\n" for text in texts))
    return Path(path)
