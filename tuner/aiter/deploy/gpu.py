"""Asks for this machine's GPU in the way that AITER does."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from tuner.export.deploy import DeployError


class GpuModel(NamedTuple):
    """What AITER's tables and built modules are specific to."""

    gfx: str
    cu_num: int

    def __str__(self) -> str:
        return f"{self.gfx} with {self.cu_num} CUs"


def find_rocm_tool(name: str, environment: Mapping[str, str]) -> str | None:
    """Returns the path of a tool that is on `PATH` or in ROCm's folder."""
    rocm = environment.get("ROCM_HOME") or environment.get("ROCM_PATH") or "/opt/rocm"
    return shutil.which(name, path=f"{environment.get('PATH', os.defpath)}:{rocm}/bin")


def gpu_at_hand(environment: Mapping[str, str]) -> GpuModel:
    """Returns the GPU that `rocminfo` lists. Without one, `GPU_ARCHS` and `CU_NUM` can name it.

    Raises:
        DeployError: If neither names one model.
    """
    listing = ""
    if rocminfo := find_rocm_tool("rocminfo", environment):
        listing = subprocess.run(
            [rocminfo], env=environment, capture_output=True, text=True, errors="replace"
        ).stdout
    pattern = r"Name: *(gfx\w+).*?Device Type: *GPU.*?Compute Unit: *(\d+)"
    agents = (re.search(pattern, text, re.DOTALL) for text in re.split(r"Agent *\d+", listing))
    found = {agent.groups() for agent in agents if agent}
    if len(found) > 1:
        raise DeployError("rocminfo lists GPUs of several models, which AITER cannot serve")
    gfx, cu_num = found.pop() if found else (environment.get("GPU_ARCHS", ""), "")
    cu_num = environment.get("CU_NUM") or cu_num
    if not (re.fullmatch(r"gfx\w+", gfx) and cu_num.isdecimal()):
        raise DeployError(
            "rocminfo lists no GPU; source apply.sh on the machine that serves, or name its GPU, "
            "as in GPU_ARCHS=gfx942 CU_NUM=304"
        )
    return GpuModel(gfx, int(cu_num))
