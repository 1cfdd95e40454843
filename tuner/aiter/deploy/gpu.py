"""Detects this machine's GPU from `rocminfo`, as AITER does, so that `apply.sh` picks its rows."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from tuner.export.deploy import DeployError


class GpuModel(NamedTuple):
    """An architecture and a CU count. AITER's rows and built modules are specific to this pair."""

    gfx: str
    cu_num: int

    def __str__(self) -> str:
        return f"{self.gfx} with {self.cu_num} CUs"


def find_rocm_tool(name: str, environment: Mapping[str, str]) -> str | None:
    """Returns the path of a tool that is on `PATH` or in ROCm's folder."""
    rocm = environment.get("ROCM_HOME") or environment.get("ROCM_PATH") or "/opt/rocm"
    return shutil.which(name, path=f"{environment.get('PATH', os.defpath)}:{rocm}/bin")


def detect_gpu(environment: Mapping[str, str]) -> GpuModel:
    """Returns the GPU model that `rocminfo` lists.

    `CU_NUM` overrides the CU count. If no GPU is listed, `GPU_ARCHS` and `CU_NUM` name the model.

    Raises:
        DeployError: If no model is found, or `rocminfo` lists several.
    """
    listing = ""
    if rocminfo := find_rocm_tool("rocminfo", environment):
        listing = subprocess.run(
            [rocminfo], env=environment, capture_output=True, text=True, errors="replace"
        ).stdout
    pattern = r"Name: *(gfx\w+).*?Device Type: *GPU.*?Compute Unit: *(\d+)"
    models = set()
    for agent in re.split(r"Agent *\d+", listing):  # each CPU and each GPU is an agent
        if match := re.search(pattern, agent, re.DOTALL):
            models.add(match.groups())
    if len(models) > 1:
        raise DeployError("rocminfo lists GPUs of several models, which AITER cannot serve")
    if models:
        gfx, cu_num = models.pop()
    else:
        gfx, cu_num = environment.get("GPU_ARCHS", ""), ""
    cu_num = environment.get("CU_NUM") or cu_num
    if not (re.fullmatch(r"gfx\w+", gfx) and cu_num.isdecimal()):
        raise DeployError(
            "rocminfo lists no GPU; source apply.sh on the machine that serves, or name its GPU, "
            "as in GPU_ARCHS=gfx942 CU_NUM=304"
        )
    return GpuModel(gfx, int(cu_num))
