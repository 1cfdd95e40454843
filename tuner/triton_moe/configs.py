"""Converts between a config of a server's Triton MoE kernel and a kernel name in our tables.

A config is a dict such as `{"BLOCK_SIZE_M": 16, ..., "num_warps": 4}`. The name
`vllm_16x64x128_g1_w4_s3` has the block sizes M, N and K, `GROUP_SIZE_M`, the warps and the pipeline
stages. On AMD a name may end with compiler options: `_i16_e0_p2` is `matrix_instr_nonkdim` = 16,
`waves_per_eu` = 0 and `kpack` = 2. SGLang has a config for each of a layer's two GEMMs, so its name
joins two: `sglang1_...+sglang2_...`.
"""

from collections.abc import Mapping, Sequence

from tuner.backends.triton import amd
from tuner.backends.triton.recipe import OPTIONS
from tuner.devices import Device
from tuner.kernels.candidate import JOINT
from tuner.ops.moe import Moe
from tuner.triton_moe.servers import Config, MoeServer, Vllm

KEYS = {
    "block_m": "BLOCK_SIZE_M",
    "block_n": "BLOCK_SIZE_N",
    "block_k": "BLOCK_SIZE_K",
    "group_m": "GROUP_SIZE_M",
    **OPTIONS,
}
"""Maps our name for each searched parameter (an axis) to its key in a config."""
KNOWN_KEYS = {*KEYS.values(), "SPLIT_K"}
"""The keys that we can reproduce. `SPLIT_K` needs no axis, because vLLM ignores its value."""
_FIELDS = "{block_m}x{block_n}x{block_k}_g{group_m}_w{warps}_s{stages}"
_NAMES = {
    prefix: amd.NamesWithOptions(f"{prefix}_{_FIELDS}", amd.COMPILER_OPTIONS)
    for prefix in ("vllm", "sglang1", "sglang2")
}


def name_format(server: MoeServer, stage: int) -> amd.NamesWithOptions:
    """Returns the format of the names for a server's first or second GEMM (`stage` 1 or 2)."""
    has_one_config = len(server.tuned_stages) == 1
    return _NAMES[server.package if has_one_config else f"{server.package}{stage}"]


def to_config(parameters: Mapping[str, int | str]) -> Config:
    """Returns the server's config for a kernel's parameters.

    AMD's options are left out where they are not set, since NVIDIA's compiler refuses them.
    """
    return {
        key: parameters[axis]
        for axis, key in KEYS.items()
        if parameters[axis] != amd.UNSET.get(axis)
    }


def configs_of(server: MoeServer, kernel: str) -> list[Config]:
    """Returns the config of each of the server's `tuned_stages`, from the name of its kernel."""
    stage_configs = []
    for stage, name in zip(server.tuned_stages, kernel.split(JOINT), strict=True):
        parameters = name_format(server, stage).parse(name) or {}
        stage_configs.append(to_config(parameters))
    return stage_configs


def kernel_name(server: MoeServer, layer: Moe, device: Device, configs: Sequence[Config]) -> str:
    """Returns the name of the kernel that the server runs with these configs."""
    triton_defaults = {"warps": 4, "stages": 2 if device.is_amd else 3, **amd.UNSET}
    names = []
    for stage, config in zip(server.tuned_stages, configs, strict=True):
        given = {axis: config[key] for axis, key in KEYS.items() if key in config}
        # With block scales, vLLM lowers `BLOCK_SIZE_K` to the scale block's K.
        if isinstance(server, Vllm) and layer.scheme.block_k:
            given["block_k"] = min(given["block_k"], layer.scheme.block_k)
        names.append(name_format(server, stage).format(triton_defaults | given))
    return JOINT.join(names)
