"""Runs the real Python of vLLM and SGLang without a GPU, and lists the GEMM and MoE calls it makes.

    calls = judge.run("vllm", "mi300x", [judge.DEPLOYMENTS["llama-bf16"]], tmp_path)[0]

The server parses its own flags, loads the model as the first of its ranks, captures its graphs
and runs one prefill. Tensors hold no values, and compiled kernels only note that they were called.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests import cpu_aiter
from tests.judge import releases
from tests.judge.calls import Call, merged, recorded
from tests.judge.deployments import DEPLOYMENTS, Deployment
from tuner.paths import toolchain_dir

__all__ = ["DEPLOYMENTS", "Call", "Deployment", "command", "environment", "recorded", "run"]

SERVERS = ("vllm", "sglang")
TARGETS = ("mi300x", "mi355x")


def run(server, target, deployments, folder, *, aiter=False, apply=None, sizes=(), variables=None):
    """Returns the calls of each deployment. The server is imported once for all of them.

    Args:
        server: `vllm` or `sglang`.
        target: `mi300x` or `mi355x`.
        deployments: The models and how they are split.
        folder: A scratch folder.
        aiter: Whether the server's switch for AITER is on. That needs TUNE_TEST_AITER.
        apply: An export's `apply.sh`, which is sourced first.
        sizes: The batch sizes to capture graphs for, in place of the server's fifty or so.
        variables: More environment variables.
    """
    words = command(server, deployments, folder, sizes)
    if apply:
        words = ["bash", "-c", 'source "$1" && shift && exec "$@"', "bash", str(apply), *words]
    settings = environment(server, target, folder, aiter=aiter) | (variables or {})
    log = Path(folder, f"{server}.log")
    with log.open("w") as output:
        done = subprocess.run(words, env=settings, stdout=output, stderr=subprocess.STDOUT)
    assert done.returncode == 0, f"{server} failed:\n{log.read_text()[-5000:]}"
    return [read_calls(folder, deployment) for deployment in deployments]


def command(server, deployments, folder, sizes=()):
    """Writes each deployment's config, and returns the command that starts the server on them."""
    models = []
    for deployment in deployments:
        model = deployment.write(Path(folder).resolve() / deployment.name)
        (model / "flags.json").write_text(json.dumps(deployment.flags(server, sizes)))
        models.append(str(model))
    return [sys.executable, "-m", "tests.judge.inside", server, *models]


def read_calls(folder, deployment):
    """Returns the calls that `command` left in the folder."""
    return merged(json.loads(Path(folder, deployment.name, "calls.json").read_text()))


def environment(server, target, folder, *, aiter=False):
    """Returns the whole environment for `command`. The server finds AITER only if it is on."""
    folder = Path(folder).resolve()
    roots = [releases.server(server), releases.dependencies()]
    if aiter:
        cpu_aiter.needs(
            cpu_aiter.install().capabilities.keys_by_gfx, "the interfaces that the servers use"
        )
        roots.append(cpu_aiter.install().root)
    rocm = cpu_aiter.environment(os.pathsep.join(map(str, roots)), folder, target)
    del rocm["PYTHONDONTWRITEBYTECODE"]
    tools = Path(rocm["PATH"].partition(os.pathsep)[0])
    (tools / ".info").mkdir(exist_ok=True)
    (tools / ".info/version").write_text("7.2.0\n")
    return rocm | {
        "ROCM_PATH": str(tools),
        "TMPDIR": str(folder),
        "AITER_JIT_DIR": str(folder / "aiter-jit"),
        "PYTHONPYCACHEPREFIX": str(toolchain_dir() / "judge-bytecode"),
        "OMP_NUM_THREADS": "1",
        "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
        "VLLM_ROCM_USE_AITER": str(int(aiter)),
        "SGLANG_USE_AITER": str(int(aiter)),
        # The servers send no usage report, and do not search for an outside address.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "SGLANG_HOST_IP": "127.0.0.1",
    }
