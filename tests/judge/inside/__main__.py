"""Starts a server on each model's folder, and leaves `calls.json` there.

python -m tests.judge.inside vllm|sglang MODEL...
"""

import importlib
import json
import os
import sys
from pathlib import Path

from tests.judge.inside import compiled, device, events

server, *models = sys.argv[1:]
compiled.install()
device.install()
driver = importlib.import_module(f"tests.judge.inside.{server}_driver")

failed = []
for model in map(Path, models):
    # Importing takes most of the time, and a server can start only once in a process.
    if child := os.fork():
        failed += [model.name] if os.waitpid(child, 0)[1] else []
        continue
    driver.serve(str(model), json.loads((model / "flags.json").read_text()))
    (model / "calls.json").write_text(json.dumps(events.EVENTS))
    sys.exit()
sys.exit(f"{server} could not serve {', '.join(failed)}" if failed else 0)
