"""Defines `Serving`, which holds the facts by which a server chooses the kernel for a layer.

vLLM's choice depends on the GPU and its own flags, and also on what the installed AITER has been
tuned for. For example, it calls AITER for a rowwise fp8 layer only if AITER ships a row for that
layer's N and K. `facts_of` reads those facts from AITER's files.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tuner import dtypes
from tuner.aiter import formats
from tuner.aiter.deploy.gpu import GpuModel
from tuner.aiter.deploy.tables import Record, is_for
from tuner.aiter.install import Install
from tuner.devices import Device
from tuner.ops.gemm import Gemm

Weights = frozenset[tuple[int, int]]
"""A set of weight shapes, each as (N, K)."""

# These are three of AITER's Triton GEMMs, as the names of their JSON config files spell them.
BLOCK, PER_TENSOR, PER_TOKEN = "A8W8_BLOCKSCALE", "A8W8", "A8W8_PER_TOKEN_SCALE"
# vLLM probes the layer's config file at one M, and picks the GEMM if the file has an entry there.
_PROBED_M = {BLOCK: 128, PER_TENSOR: 256, PER_TOKEN: 256}
# The weight shapes that pass that probe on gfx950, in AITER's commit e4048607.
_DEFAULT_TRITON_WEIGHTS = {
    BLOCK: frozenset(
        {
            *((512, 7168), (1024, 8192), (2112, 7168), (3072, 1536), (4096, 7168), (4608, 7168)),
            *((7168, 256), (7168, 2048), (7168, 16384), (7168, 18432), (8192, 1024)),
            *((8192, 32768), (16384, 1536), (24576, 1536), (32768, 512), (32768, 8192)),
            (36864, 7168),
        }
    ),
    PER_TENSOR: frozenset({(1280, 8192), (2048, 7168), (2112, 7168)}),
    PER_TOKEN: frozenset({(8192, 1024), (8192, 32768), (32768, 8192)}),
}


@dataclass(frozen=True)
class AiterFacts:
    """Holds the facts about AITER that a server relies on.

    The defaults describe AITER's commit e4048607, except that the three sets of rows are empty.
    """

    expects_masked_slot: bool = True
    """Whether, under expert parallelism, `fused_moe` looks for a layer's row under topk - 1. It
    does so because it assumes that the last of each token's experts is a masked dummy."""
    triton_tiles: Mapping[str, Weights] = field(default_factory=lambda: _DEFAULT_TRITON_WEIGHTS)
    """For each Triton GEMM, the weights that it has tuned tiles for on gfx950."""
    preshuffled_rows: Weights = frozenset()
    """The rowwise fp8 weights that have a shipped row in the table for preshuffled weights."""
    plain_rows: Weights = frozenset()
    """The rowwise fp8 weights that have a shipped row in the table for plain weights."""
    mxfp4_rows: Weights = frozenset()
    """The MXFP4 weights that have shipped rows at both M = 1024 and 8192, which vLLM checks for."""


@dataclass(frozen=True)
class Serving:
    """Describes a running server: its GPU, its switches, its checkpoint and its AITER."""

    device: Device
    uses_aiter: bool = True
    """Whether `VLLM_ROCM_USE_AITER` or `SGLANG_USE_AITER` is on."""
    has_fused_shared: bool = False
    """Whether the model's shared experts run inside the MoE kernel."""
    quantiser: str | None = None
    """The checkpoint's `quant_method`, by which a server picks the code that loads its weights.
    That code may pad the weights. It is None for shapes from a file, which give their own padding.
    """
    model_type: str = ""
    aiter: AiterFacts = field(default_factory=AiterFacts)

    @property
    def is_gfx950(self) -> bool:
        return self.device.gfx == "gfx950"

    def has_triton_tiles(self, kernel: str, gemm: Gemm) -> bool:
        """Returns whether vLLM picks AITER's Triton GEMM `kernel`, such as `BLOCK`, for a layer."""
        considers_triton = self.uses_aiter and self.is_gfx950
        return considers_triton and (gemm.N, gemm.K) in self.aiter.triton_tiles[kernel]


def facts_of(install: Install | None, device: Device) -> AiterFacts:
    """Reads the facts from an AITER. An AITER too old for the servers gives the defaults."""
    # Neither server works with an AITER whose tables lack the `gfx` column.
    if install is None or not install.capabilities.keys_by_gfx or not device.is_amd:
        return AiterFacts()
    return AiterFacts(
        expects_masked_slot=install.capabilities.expects_masked_slot,
        triton_tiles={kernel: _triton_weights(install, kernel) for kernel in _PROBED_M},
        preshuffled_rows=_fp8_weights(install, formats.PRESHUFFLE, device),
        plain_rows=_fp8_weights(install, formats.ROWWISE, device),
        mxfp4_rows=_mxfp4_weights(install, device),
    )


def _records_for(install: Install, format: formats.Format, device: Device) -> list[Record]:
    """Returns the rows of one of AITER's tables that apply to this device."""
    gpu = GpuModel(*device.key)
    return [record for record in install.loaded_records(format).values() if is_for(record, gpu)]


def _weights(records: Iterable[Record]) -> Weights:
    sizes = ((record.get("N", ""), record.get("K", "")) for record in records)
    return frozenset((int(n), int(k)) for n, k in sizes if n.isdecimal() and k.isdecimal())


def _fp8_weights(install: Install, format: formats.Format, device: Device) -> Weights:
    fp8 = f"torch.{dtypes.torch_name('fp8', device.gfx)}"
    records = _records_for(install, format, device)
    return _weights(record for record in records if record.get("q_dtype_w") == fp8)


def _mxfp4_weights(install: Install, device: Device) -> Weights:
    records = _records_for(install, formats.A4W4, device)
    at_1024 = _weights(record for record in records if record.get("M") == "1024")
    at_8192 = _weights(record for record in records if record.get("M") == "8192")
    return at_1024 & at_8192


def _triton_weights(install: Install, kernel: str) -> Weights:
    """Returns the N and K for which AITER has tuned this Triton GEMM on gfx950.

    AITER is moving these files from `gemm/` to a folder for each GPU, so both are read.
    """
    configs, name = install.package / "ops/triton/configs", f"GEMM-{kernel}-N=*-K=*.json"
    weights = set()
    for path in (*configs.glob(f"gemm/gfx950-{name}"), *configs.glob(f"gfx950/*/gemm/*/{name}")):
        sizes = re.search(r"N=(\d+)-K=(\d+)\.json", path.name)
        ranges = json.loads(path.read_bytes())
        if sizes and any(_covers(key, _PROBED_M[kernel]) for key in ranges):
            weights.add((int(sizes[1]), int(sizes[2])))
    return frozenset(weights)


def _covers(key: str, size: int) -> bool:
    """Returns whether a key such as `M_LEQ_128` covers the size. The key `any` does not count."""
    match = re.fullmatch(r"M_(LEQ|GEQ)_(\d+)", key)
    if not match:
        return False
    relation, bound = match[1], int(match[2])
    return size <= bound if relation == "LEQ" else size >= bound
