"""Describes everything besides the layer that a server's routes depend on."""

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
"""The values of N and K of some layers."""

BLOCK, PER_TENSOR, PER_TOKEN = "A8W8_BLOCKSCALE", "A8W8", "A8W8_PER_TOKEN_SCALE"
# vLLM takes one of AITER's Triton kernels if AITER has tuned its tiles for these values of M.
_TRITON_PROBES = {BLOCK: 128, PER_TENSOR: 256, PER_TOKEN: 256}
# The shapes for which AITER e4048607 has such tiles on gfx950.
_CHECKED_TRITON = {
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
    """Holds the facts about AITER that decide a server's routes. The defaults fit e4048607."""

    drops_masked_slot: bool = True
    """Whether `fused_moe` looks a layer with expert parallelism up under topk - 1."""
    triton_tiles: Mapping[str, Weights] = field(default_factory=lambda: _CHECKED_TRITON)
    """For each Triton GEMM, the weights that it has tuned tiles for on gfx950."""
    preshuffled_rows: Weights = frozenset()
    """The rowwise fp8 weights that have a shipped row in the table for preshuffled weights."""
    plain_rows: Weights = frozenset()
    """The rowwise fp8 weights that have a shipped row in the table for plain weights."""
    mxfp4_rows: Weights = frozenset()
    """The MXFP4 weights that have the rows at M = 1024 and M = 8192 for which vLLM looks."""


@dataclass(frozen=True)
class Serving:
    """Describes a running server: its GPU, its switches, its checkpoint and its AITER."""

    device: Device
    uses_aiter: bool = True
    """Whether the server's switch for AITER is on."""
    has_fused_shared: bool = False
    """Whether the model's shared experts run inside the MoE kernel."""
    quantiser: str | None = None
    """The checkpoint's `quant_method`, by which a server picks the code that loads its weights.
    It is None for shapes from a file, because the file already gives the strides."""
    model_type: str = ""
    aiter: AiterFacts = field(default_factory=AiterFacts)

    @property
    def is_gfx950(self) -> bool:
        return self.device.gfx == "gfx950"

    def has_triton_tiles(self, kernel: str, gemm: Gemm) -> bool:
        """Returns whether vLLM picks this one of AITER's Triton GEMMs for the layer."""
        is_open = self.uses_aiter and self.is_gfx950
        return is_open and (gemm.N, gemm.K) in self.aiter.triton_tiles[kernel]


def facts_of(install: Install | None, device: Device) -> AiterFacts:
    """Reads the facts from an AITER. An AITER too old for the servers gives the defaults."""
    if install is None or not (install.can.keys_by_gfx and device.is_amd):
        return AiterFacts()
    return AiterFacts(
        drops_masked_slot=install.can.drops_masked_slot,
        triton_tiles={kernel: _triton_tiles(install, kernel) for kernel in _TRITON_PROBES},
        preshuffled_rows=_fp8_rows(install, formats.PRESHUFFLE, device),
        plain_rows=_fp8_rows(install, formats.ROWWISE, device),
        mxfp4_rows=_mxfp4_rows(install, device),
    )


def _loaded(install: Install, format: formats.Format, device: Device) -> list[Record]:
    gpu = GpuModel(*device.key)
    return [record for record in install.loaded_records(format).values() if is_for(record, gpu)]


def _weights(records: Iterable[Record]) -> Weights:
    sizes = ((record.get("N", ""), record.get("K", "")) for record in records)
    return frozenset((int(n), int(k)) for n, k in sizes if n.isdecimal() and k.isdecimal())


def _fp8_rows(install: Install, format: formats.Format, device: Device) -> Weights:
    fp8 = f"torch.{dtypes.torch_name('fp8', device.gfx)}"
    return _weights(r for r in _loaded(install, format, device) if r.get("q_dtype_w") == fp8)


def _mxfp4_rows(install: Install, device: Device) -> Weights:
    records = _loaded(install, formats.A4W4, device)
    small, large = (_weights(r for r in records if r.get("M") == M) for M in ("1024", "8192"))
    return small & large


def _triton_tiles(install: Install, kernel: str) -> Weights:
    """Returns the N and K for which AITER has tuned this Triton GEMM on gfx950.

    AITER is moving these files from `gemm/` to a folder for each GPU, so both are read.
    """
    configs, name = install.package / "ops/triton/configs", f"GEMM-{kernel}-N=*-K=*.json"
    weights = set()
    for path in (*configs.glob(f"gemm/gfx950-{name}"), *configs.glob(f"gfx950/*/gemm/*/{name}")):
        sizes = re.search(r"N=(\d+)-K=(\d+)\.json", path.name)
        ranges = json.loads(path.read_bytes())
        if sizes and any(_covers(key, _TRITON_PROBES[kernel]) for key in ranges):
            weights.add((int(sizes[1]), int(sizes[2])))
    return frozenset(weights)


def _covers(key: str, size: int) -> bool:
    """Returns whether a key such as `M_LEQ_128` covers the size. The key `any` does not count."""
    if bound := re.fullmatch(r"M_([LG])EQ_(\d+)", key):
        return size <= int(bound[2]) if bound[1] == "L" else size >= int(bound[2])
    return False
