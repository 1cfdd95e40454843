"""Lists the inference servers that `tune` knows, and the release that each was checked against.

A *route* is the kernel that a server calls for a layer, and the table that this kernel reads.
"""

import importlib.metadata
import os
from collections.abc import Callable
from dataclasses import dataclass

from tuner.export.deploy import without_export
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.servers import common, hook, sglang, vllm
from tuner.servers.route import RoutedCall, unchecked, unreachable
from tuner.servers.serving import Serving


@dataclass(frozen=True, kw_only=True)
class ServerRelease:
    """Describes one server, with the functions that route its GEMM and MoE layers."""

    name: str
    """The word after `--for`, which is also the name of the server's package."""
    title: str
    version: str
    checked: str
    """The month in which the routes were last compared with the calls that `version` makes."""
    switch: str
    """The environment variable that turns AITER on."""
    route_gemm: Callable[[str, Gemm, Serving], RoutedCall]
    route_moe: Callable[[Moe, Serving], RoutedCall]

    def route(self, layer: str, problem: Problem, serving: Serving) -> RoutedCall:
        """Returns the server's call for a layer such as `qkv`, at the problem's size."""
        # The routes were checked only on MI300X and MI355X.
        is_checked = serving.device.gfx in ("gfx942", "gfx950")
        if isinstance(problem, Moe):
            if is_checked:
                return self.route_moe(problem, serving)
            return common.to_triton_moe(problem, self.name)
        if not isinstance(problem, Gemm):
            return unreachable(problem, f"its own {problem.op} kernel", "it reads no table")
        if problem.batched:
            return common.to_batched_product(problem)
        if not serving.device.is_amd:
            return unreachable(problem, "cuBLAS or a kernel of its own", "it reads no table")
        return self.route_gemm(layer, problem, serving) if is_checked else unchecked(problem)

    def uses_aiter(self) -> bool:
        """Returns True unless the user has turned the server's switch for AITER off."""
        # A sourced `apply.sh` also sets the switch, but only the user's own value counts here.
        users_value = without_export(os.environ).get(self.switch)
        return hook.is_on(users_value) if users_value else True

    def installed_version(self) -> str | None:
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return None

    def version_warning(self) -> str | None:
        """Returns a sentence for the user if the installed release is not the checked one."""
        installed = self.installed_version()
        # A suffix such as `+rocm720` names a build of the same release.
        if installed is None or installed.partition("+")[0] == self.version:
            return None
        return (
            f"{self.title} {installed} is installed, and the routes were checked against "
            f"{self.version} in {self.checked}; `tune record` shows what this release calls."
        )


VLLM = ServerRelease(
    name=vllm.NAME,
    title="vLLM",
    version="0.36.0",
    checked="January 2027",
    switch="VLLM_ROCM_USE_AITER",
    route_gemm=vllm.route_gemm,
    route_moe=vllm.route_moe,
)
SGLANG = ServerRelease(
    name=sglang.NAME,
    title="SGLang",
    version="1.0.1",
    checked="January 2027",
    switch="SGLANG_USE_AITER",
    route_gemm=sglang.route_gemm,
    route_moe=sglang.route_moe,
)
RELEASES = {release.name: release for release in (VLLM, SGLANG)}


def usual_server() -> ServerRelease:
    """Returns the server to assume where the user names none: vLLM, unless only SGLang is here."""
    return SGLANG if SGLANG.installed_version() and not VLLM.installed_version() else VLLM
