"""Plain torch, in a process that never imports us, loads our TunableOp file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

SERVER = """
import json, torch
w = torch.randn(256, 512, device="cuda", dtype=torch.bfloat16)
for M in (1, 32):
    x = torch.randn(M, 512, device="cuda", dtype=torch.bfloat16)
    error = torch.nn.functional.linear(x, w) - x.double() @ w.double().T
    assert error.norm() < 0.01 * (x.double() @ w.double().T).norm()
print(json.dumps([entry[:3] for entry in torch.cuda.tunable.get_results()]))
"""


def serve():
    switches = {"ENABLED": "1", "TUNING": "0", "FILENAME": "export/tunableop_results.csv"}
    environment = os.environ | {f"PYTORCH_TUNABLEOP_{k}": v for k, v in switches.items()}
    command = [sys.executable, "-c", SERVER]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_torch_loads_the_exported_file_and_looks_its_calls_up_in_it(tune):
    assert tune("gemm --M 1,32 --N 256 --K 512 --dtype bf16 --backend vendor").exit_code == 0
    done = tune("export --to tunableop")
    assert done.exit_code == 0, done.output
    file = Path("export/tunableop_results0.csv")
    text = file.read_text()
    entries = [line.split(",")[:3] for line in text.splitlines() if "TunableOp_" in line]
    assert len(entries) == 2

    served = serve()
    assert served.returncode == 0, served.stderr
    assert sorted(json.loads(served.stdout)) == sorted(entries)
    assert file.read_text() == text

    # A solution that torch lacks fails the call, so the call did find its line.
    file.write_text(text.replace(f",{entries[-1][2]},", ",Absent,"))
    assert "RuntimeError" in serve().stderr
    file.write_text(text.replace("PT_VERSION,", "PT_VERSION,0"))
    assert json.loads(serve().stdout) == []
