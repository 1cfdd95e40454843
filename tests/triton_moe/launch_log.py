"""Runs the judge, and appends the arguments of each `fused_moe_kernel` launch to LAUNCH_LOG."""

import json
import os
import runpy
from pathlib import Path

import torch

from tests.judge.inside import compiled

note_launch = compiled._launch


def log_launch(kernel, *args, **kwargs):
    if kernel.fn.__name__ == "fused_moe_kernel":
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        plain = {name: "tensor" if torch.is_tensor(v) else v for name, v in named.items()}
        with Path(os.environ["LAUNCH_LOG"]).open("a") as log:
            print(json.dumps(plain, default=str), file=log)
    note_launch(kernel, *args, **kwargs)


if __name__ == "__main__":
    compiled._launch = log_launch
    runpy.run_module("tests.judge.inside", run_name="__main__")
