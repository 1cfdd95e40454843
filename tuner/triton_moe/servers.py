"""Describes how vLLM and SGLang choose a config for their Triton MoE kernel, and how they call it.

A config is a dict such as `{"BLOCK_SIZE_M": 16, ..., "num_warps": 4}`. A config file maps token
counts to configs, and a server takes the config of the nearest count. Without a file for the layer,
it uses a heuristic. A layer's stage 1 is the gate and up GEMM, and its stage 2 is the down GEMM.
The tuner and the export use `VLLM` and `SGLANG`, which follow vLLM 0.36.0 and SGLang 1.0.1.
"""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from tuner.backends.triton.recipe import installed_version
from tuner.devices import Device, MatrixUnit, card_name
from tuner.errors import TuneError
from tuner.files import read_json_object, read_text
from tuner.ops.moe import Moe, MoeStage
from tuner.ops.schemes import FP8_BLOCK, FP8_FINE_BLOCK, FP8_ROWWISE, UNSCALED
from tuner.triton_moe.installed import find_package, load_functions

Config = dict[str, Any]
SCHEMES = (*UNSCALED, FP8_ROWWISE, FP8_BLOCK, FP8_FINE_BLOCK)
"""The quantisation schemes for which we tune the servers' kernel."""
MAX_CONFIG_FILE_BYTES = 2**20
# The GPU driver's name for each NVIDIA card of `--target`. Config files are named after it.
_NVIDIA_NAMES = {
    "A100": "NVIDIA A100-SXM4-80GB",
    "H100": "NVIDIA H100 80GB HBM3",
    "H200": "NVIDIA H200",
}


@dataclass(frozen=True)
class MoeServer(ABC):
    """Holds what differs between the servers. Paths are relative to the installed package."""

    package: ClassVar[str]
    title: ClassVar[str]
    checked_release: ClassVar[str]
    """The release whose source this class was checked against."""
    variable: ClassVar[str]
    """The environment variable that names a folder of config files."""
    kernel_file: ClassVar[str]
    """The file that defines `fused_moe_kernel`."""
    config_module: ClassVar[str]
    """The file that defines `get_default_config`. The shipped `configs` folder lies beside it."""
    tuned_stages: ClassVar[tuple[int, ...]]
    """The stages that have a config file. If stage 2 has none, it runs with stage 1's config."""
    card_name_suffixes: ClassVar[tuple[str, ...]]
    """The suffixes that an AMD card's name may have, such as `_VF`. Each needs a config file."""

    @abstractmethod
    def file_name(self, layer: Moe, device: Device, stage: int, edition: str = "") -> str:
        """Returns the name of the config file for a layer's first or second GEMM."""

    @abstractmethod
    def shipped_files(self) -> Mapping[str, Path]:
        """Returns the server's own config files by name."""

    @abstractmethod
    def config_folder(self, files: Mapping[str, str]) -> dict[str, str]:
        """Returns the text of each file, by path, that the folder in `variable` must hold."""

    @abstractmethod
    def default_config(self, layer: Moe, device: Device) -> Config:
        """Returns the server's choice for a layer that has no config file."""

    @abstractmethod
    def specific_arguments(self, stage: MoeStage, device: Device, k: Any) -> dict[str, object]:
        """Returns the kernel arguments that only this server has.

        `k` is the config under our names, such as `k.block_n`.
        """

    def weight_row_stride(self, stage: MoeStage, device: Device) -> int:
        """Returns the distance in elements between two rows of the weights in the server."""
        return stage.K

    def why_not_installed(self) -> str | None:
        folder = find_package(self.package)
        if folder is None:
            return f"{self.title} is not installed; run tune in the server's environment"
        for file in (self.kernel_file, self.config_module):
            if not (folder / file).is_file():
                return f"the installed {self.title} has no {file}; {self.release_remedy}"
        return None

    @property
    def release_remedy(self) -> str:
        return f"use a release near {self.checked_release}"

    def path(self, file: str) -> Path:
        """Returns the path of a file in the installed package, and raises if there is no server."""
        if reason := self.why_not_installed():
            raise TuneError(reason)
        return Path(find_package(self.package) or "", file)

    def existing_configs(self, layer: Moe, device: Device) -> list[Config]:
        """Returns what the server runs without an export: one config for each of `tuned_stages`."""
        first = self.shipped_config(layer, device, 1) or self.default_config(layer, device)
        if len(self.tuned_stages) == 1:
            return [first]
        second = self.shipped_config(layer, device, 2) or first
        # Both stages read the same sorted tokens, which are padded to stage 1's `BLOCK_SIZE_M`.
        return [first, second | {"BLOCK_SIZE_M": first["BLOCK_SIZE_M"]}]

    def shipped_config(self, layer: Moe, device: Device, stage: int) -> Config | None:
        """Returns the config that the server's own file gives the layer, or None without a file."""
        configs = self.shipped_configs(layer, device, stage)
        if not configs:
            return None
        nearest = min(configs, key=lambda tokens: abs(tokens - layer.tokens))
        return configs[nearest]

    def shipped_configs(self, layer: Moe, device: Device, stage: int) -> Mapping[int, Config]:
        """Returns the configs by token count in the server's own file, or {} without a file."""
        file = self.shipped_files().get(self.file_name(layer, device, stage))
        return _read_configs(file) if file else {}


@dataclass(frozen=True)
class Vllm(MoeServer):
    """vLLM runs both GEMMs with one config."""

    package = "vllm"
    title = "vLLM"
    checked_release = "0.36.0"
    variable = "VLLM_TUNED_CONFIG_FOLDER"
    kernel_file = config_module = "model_executor/layers/fused_moe/fused_moe.py"
    tuned_stages = (1,)
    card_name_suffixes = ("", "_HF")

    def file_name(self, layer: Moe, device: Device, stage: int, edition: str = "") -> str:
        # vLLM writes `block_shape=[128,128]`, where SGLang has a space after the comma.
        return _file_stem(layer, device, edition).replace(" ", "") + _file_ending(stage)

    def config_folder(self, files: Mapping[str, str]) -> dict[str, str]:
        """Returns only our files, because vLLM falls back to its shipped files by itself."""
        return dict(files)

    def shipped_files(self) -> Mapping[str, Path]:
        return _files_in(self.path(self.config_module).with_name("configs"))

    def default_config(self, layer: Moe, device: Device) -> Config:
        choose = _vllm_heuristic(self.path(self.config_module), device.is_amd)
        return choose(*_heuristic_arguments(layer), block_shape=_block_shape(layer))

    def specific_arguments(self, stage: MoeStage, device: Device, k: Any) -> dict[str, object]:
        # If at most a quarter of the experts can get a token, vLLM skips the sort, and gives each
        # (token, expert) pair a block of its own.
        is_sparse = stage.ep == 1 and 4 * stage.tokens * stage.topk <= stage.experts
        has_whole_tiles = stage.N % k.block_n == 0 and stage.K % k.block_k == 0
        return {
            "naive_block_assignment": is_sparse,
            "USE_TMA_B": _is_hopper(device) and bool(_block_shape(stage)) and has_whole_tiles,
            "SWAP_AB": _swaps_operands(stage, device, k),
            "per_out_ch_quant": stage.scheme == FP8_ROWWISE,
            "SPLIT_K": 1,
            "HAS_BIAS": False,
            "b_bias_ptr": None,
            "stride_bbe": 0,
            "stride_bbn": 0,
        }

    def weight_row_stride(self, stage: MoeStage, device: Device) -> int:
        """On ROCm, vLLM pads a row of 16-bit weights by 128 elements if K is a multiple of 256."""
        is_padded = device.is_amd and not stage.scheme.is_scaled and stage.K % 256 == 0
        return stage.K + 128 if is_padded else stage.K


@dataclass(frozen=True)
class Sglang(MoeServer):
    """SGLang reads the second GEMM's config from a file whose name ends in `_down`."""

    package = "sglang"
    title = "SGLang"
    checked_release = "1.0.1"
    variable = "SGLANG_MOE_CONFIG_DIR"
    kernel_file = "kernels/ops/moe/fused_moe_triton_kernels.py"
    config_module = "srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py"
    tuned_stages = (1, 2)
    card_name_suffixes = ("", "_VF")

    def file_name(self, layer: Moe, device: Device, stage: int, edition: str = "") -> str:
        rowwise = ",per_channel_quant=True" if layer.scheme == FP8_ROWWISE else ""
        return _file_stem(layer, device, edition) + rowwise + _file_ending(stage)

    def config_folder(self, files: Mapping[str, str]) -> dict[str, str]:
        """Returns our files and the shipped ones, since SGLang reads only this folder."""
        shipped = {name: read_text(file) for name, file in self.shipped_files().items()}
        folder = f"configs/{self.triton_folder()}"
        return {f"{folder}/{name}": text for name, text in {**shipped, **files}.items()}

    def shipped_files(self) -> Mapping[str, Path]:
        """Returns the shipped config files by name.

        SGLang looks in the installed Triton's folder, and then in the others, newest first.
        """
        root = self.path(self.config_module).with_name("configs")
        oldest_first = sorted(
            root.glob("triton_*"), key=lambda folder: _version_numbers(folder.name)
        )
        files: dict[str, Path] = {}
        for folder in (*oldest_first, root / self.triton_folder()):
            files.update(_files_in(folder))  # a later folder overrides an earlier one
        return files

    def triton_folder(self) -> str:
        """Returns SGLang's folder name for the installed Triton, such as `triton_3_4_0`."""
        major_minor_patch = _version_numbers(installed_version() or "")[:3]
        return "triton_" + "_".join(map(str, major_minor_patch))

    def default_config(self, layer: Moe, device: Device) -> Config:
        choose = _sglang_heuristic(self.path(self.config_module), device.is_amd)
        is_marlin = False
        return choose(*_heuristic_arguments(layer), is_marlin, block_shape=_block_shape(layer))

    def specific_arguments(self, stage: MoeStage, device: Device, k: Any) -> dict[str, object]:
        unused = ("c_sorted", "FUSE_ADD_TO_OUTPUT", "MASK_OUTPUT", "FUSE_SUM_ALL_REDUCE")
        rows = stage.tokens if stage.stage == 1 else stage.tokens * stage.topk
        return {
            # GDC is grid dependency control, with which Hopper overlaps consecutive kernels.
            "GDC_EARLY": _is_hopper(device) and rows <= 512,
            "even_Ks": stage.K % k.block_k == 0,
            "swap_ab": _swaps_operands(stage, device, k),
            "USE_GDC": _is_hopper(device),
            "ROUTER_TOPK": 1 if stage.stage == 1 else stage.topk,
            "bias_ptr": None,
            "add_mask_ptr": None,
            "stride_bias_e": 0,
            "stride_bias_n": 0,
            **dict.fromkeys(unused, False),
        }


VLLM, SGLANG = Vllm(), Sglang()


def _file_stem(layer: Moe, device: Device, edition: str) -> str:
    """Returns a name such as `E=8,N=1792,device_name=AMD_Instinct_MI300X,dtype=fp8_w8a8`."""
    card = _NVIDIA_NAMES.get(device.card) or card_name(device.card)
    parts = [
        f"E={layer.local_experts}",
        f"N={layer.inter_dim}",
        f"device_name={card.replace(' ', '_')}{edition}",
    ]
    if dtype := _dtype_name(layer):
        parts.append(f"dtype={dtype}")
    if block_shape := _block_shape(layer):
        parts.append(f"block_shape={block_shape}")
    return ",".join(parts)


def _file_ending(stage: int) -> str:
    return ".json" if stage == 1 else "_down.json"


def _dtype_name(layer: Moe) -> str | None:
    return "fp8_w8a8" if layer.dtype == "fp8" else None


def _block_shape(layer: Moe) -> list[int] | None:
    side = layer.scheme.weight_block
    return [side, side] if side else None


def _heuristic_arguments(layer: Moe) -> tuple[object, ...]:
    """Returns the first arguments of both servers' `get_default_config`: M, E, N, K, topk, type."""
    sizes = (layer.tokens, layer.local_experts, layer.inter_dim, layer.model_dim, layer.topk)
    return *sizes, _dtype_name(layer)


@functools.cache
def _vllm_heuristic(file: Path, is_amd: bool) -> Callable[..., Config]:
    """Loads vLLM's `get_default_config`, with fakes of the globals that it reads."""
    functions = load_functions(
        file,
        ["get_default_config"],
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(is_rocm=lambda: is_amd),
    )
    heuristic: Callable[..., Config] = functions["get_default_config"]
    return heuristic


@functools.cache
def _sglang_heuristic(file: Path, is_amd: bool) -> Callable[..., Config]:
    """Loads SGLang's `get_default_config`, with fakes of the globals that it reads."""
    flags = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
    functions = load_functions(
        file,
        ["get_default_config"],
        get_exec=lambda: flags,
        _is_hip=is_amd,
        _is_xpu=False,
        _use_low_smem_fp8_default=lambda: False,
    )
    heuristic: Callable[..., Config] = functions["get_default_config"]
    return heuristic


@functools.cache
def _files_in(folder: Path) -> Mapping[str, Path]:
    return {file.name: file for file in sorted(folder.glob("E=*.json"))}


@functools.cache
def _read_configs(file: Path) -> Mapping[int, Config]:
    document = read_json_object(file, MAX_CONFIG_FILE_BYTES, "install the server again")
    return {int(key): config for key, config in document.items() if key.isdigit()}


def _version_numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _is_hopper(device: Device) -> bool:
    return device.architecture.matrix_unit is MatrixUnit.WGMMA


def _swaps_operands(stage: MoeStage, device: Device, k: Any) -> bool:
    """Whether a server swaps A and B in the product, as both do for short fp8 tiles on Hopper."""
    return bool(_is_hopper(device) and stage.dtype == "fp8" and k.block_m < 64 <= k.block_n)
