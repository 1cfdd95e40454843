"""Lists the limits on the shapes that AITER's own kernels accept.

The limits come from the launchers in `csrc/py_itfs_cu/asm_*.cu` and from AITER's tuners. Several
launchers check nothing, so a kernel outside its limits reads out of bounds and raises no error.

Each function yields pairs of a cause and a numpy condition, as `tuner.kernels.grid` describes. A
kernel that passes at one M must pass at every smaller M, because AITER uses a row for smaller sizes
too. A kernel's `generator` says where it comes from, such as `asm`, `flydsl` or `opus`.
"""

from typing import Any

import numpy as np

from tuner.aiter.install import Install
from tuner.aiter.own_kernels import (
    AiterKernel,
    KernelColumns,
    MoeKernels,
    interleaves_gate,
    parse_gemm,
    parse_moe,
)
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.grid import Rules, ceil_div
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem

# A split bf16 kernel counts the finished blocks of each output tile in a buffer of this length.
ASSEMBLY_COUNTERS = 1024
FLYDSL_COUNTERS = 128
# The widths for which opus can add up partial sums that it stored in bf16.
OPUS_BF16_WORKSPACE_WIDTHS = (64, 128, 256, 512, 1024, 2048)
# opus takes its prefetch depth from gfx950's LDS, on every GPU.
OPUS_LDS_BYTES = 160 * 1024
OPUS_SPLIT_BLOCKS = 511


def why_refused(
    problem: Problem, device: Device, candidate: Candidate, install: Install | None
) -> str | None:
    """Returns the first limit that one of AITER's own kernels breaks on this shape, if any.

    Without an `install`, a kernel that hangs in some releases is refused.
    """
    if isinstance(problem, Moe) and (layer := parse_moe(candidate.kernel)):
        rules = layer_rules(layer, candidate.split_k, problem)
    elif isinstance(problem, Gemm) and (kernel := parse_gemm(candidate.kernel)):
        rules = gemm_rules(KernelColumns([kernel]), candidate.split_k, problem, device, install)
    else:
        return "its name is not that of one of AITER's kernels"
    return next((cause for cause, holds in rules if not np.all(holds)), None)


def gemm_rules(
    k: KernelColumns, split_k: Any, p: Gemm, device: Device, install: Install | None
) -> Rules:
    """Yields the limits of the GEMM kernels. `split_k` may be a column that broadcasts over `k`."""
    yield "a split would get too little of K", (split_k == 1) | (split_k * 64 <= p.K)
    yield from _only_for(k.generator == "asm", _assembly_rules(k, split_k, p))
    yield from _only_for(k.generator == "flydsl", _flydsl_rules(k, split_k, p))
    yield from _only_for(k.generator == "opus", _opus_rules(k, split_k, p))
    is_skinny = k.generator == "skinny"
    yield "the shape is too large for the skinny kernel", ~is_skinny | _is_skinny(p, device)
    is_plain_triton = (k.generator == "triton") & (p.scale == "none")
    yield "it takes and gives only bf16", ~is_plain_triton | (p.dtype == p.out_dtype == "bf16")

    assembly_hangs = k.has("bf16gemm.*_clean") & _keeps_counters(install, "ops/gemm_op_a16w16.py")
    flydsl_hangs = k.has(r"^flydsl_gemm\d") & _keeps_counters(install, "ops/flydsl/gemm_kernels.py")
    yield (
        "it splits K with counters that this AITER never resets, which can hang a graph's replay",
        (split_k == 1) | ~(assembly_hangs | flydsl_hangs),
    )


def gemm_search_rules(k: KernelColumns, split_k: Any, p: Gemm, device: Device) -> Rules:
    """Yields the extra rules by which AITER's own tuners prune their search.

    They apply only to our search. A row that breaks them still runs.
    """
    tile_m, tile_n, tile_k = k.tile.T
    tiles = _tiles(k, p)
    spare_cus = device.cu_num // tiles
    cktile_splits = np.minimum(spare_cus, (2 * p.K - 1) // tile_k)
    most_splits = np.select(
        [k.has("bf16gemm"), k.has("I8gemm|fp8gemm"), k.generator == "cktile"],
        [np.where(tiles < device.cu_num, spare_cus, 4), 8, cktile_splits],
        default=split_k,
    )
    yield "AITER's tuner tries no such split", (split_k == 1) | (split_k <= most_splits)

    fits_rows = tile_m <= max(p.M, 16)
    step = 16 if p.M <= 256 else 32 if p.M <= 1024 else 64 if p.M <= 4096 else 128
    fills_device = tiles >= np.clip(p.N // 64, 4, 16)
    lowest_tile = 64 if p.M >= 8192 else 32 if p.M >= 4096 else 16
    is_sliver = (tile_m == 16) & ((tile_n == 512) | ((tile_n <= 128) & (p.M >= 2048)))
    covers_rows = (ceil_div(p.M, step) * step % tile_m == 0) & (tile_m >= lowest_tile)
    suits_shape = np.select(
        [k.has(r"^flydsl_gemm\d"), k.has("^flydsl_bpreshuf(?!.*_8w_)")],
        [fits_rows, covers_rows & fills_device & ~is_sliver],
        default=True,
    )
    yield "AITER's tuner tries no such tile for this shape", suits_shape


def _assembly_rules(k: KernelColumns, split_k: Any, p: Gemm) -> Rules:
    tile_m, tile_n, _ = k.tile.T
    is_16_bit, is_8_bit, is_fp4 = k.has("bf16gemm"), k.has("I8gemm|fp8gemm"), k.has("f4gemm")
    gives_bf16 = ~k.has("outf32") & (p.out_dtype == "bf16")
    gives_type = gives_bf16 | (is_16_bit & (p.out_dtype == "fp32"))
    yield f"it cannot give {p.out_dtype}", gives_type
    masks_columns = is_fp4 & ~((tile_m == 128) & (tile_n == 512))
    yield "N is not a multiple of its tile", masks_columns | (p.N % tile_n == 0)
    yield "K is not a multiple of its step", p.K % np.where(is_8_bit, 128, 64) == 0
    share_of_k = ceil_div(ceil_div(p.K, split_k), 128) * 128
    yield "its last split would be empty", ~is_8_bit | (ceil_div(p.K, share_of_k) == split_k)
    yield "K is not a multiple of the split", ~is_fp4 | (p.K % split_k == 0)
    has_counters = ~is_16_bit | (_tiles(k, p) <= ASSEMBLY_COUNTERS)
    yield "it has too few counters to split so many tiles", (split_k == 1) | has_counters


def _flydsl_rules(k: KernelColumns, split_k: Any, p: Gemm) -> Rules:
    _, tile_n, tile_k = k.tile.T
    has_8_waves = k.has("_8w_")
    yield "N is not a multiple of its tile", p.N % np.where(has_8_waves, 16, tile_n) == 0
    yield "K is not a multiple of its step", p.K % (tile_k * split_k) == 0
    yield "K is too short for its pipeline", ~has_8_waves | (2 * tile_k <= p.K)
    is_addressable = max(2 * p.M * p.N, p.M * p.K, p.N * p.K) < 2**31 - 1
    yield "a tensor is 2 GiB or more", ~has_8_waves | is_addressable
    has_counters = _tiles(k, p) <= FLYDSL_COUNTERS
    yield "it has too few counters to split so many tiles", (split_k == 1) | has_counters
    # From September 2026, the name of a 16-bit kernel fixes its bias and the type of its result.
    is_named_for_layer = k.has(rf"_{p.out_dtype}_t\w+_bias{int(p.bias)}_")
    yield "it is for another bias or result type", ~k.has("^flydsl_hgemm_") | is_named_for_layer


def _opus_rules(k: KernelColumns, split_k: Any, p: Gemm) -> Rules:
    """Yields limits that are safe for every opus pipeline, and stricter than some of them need."""
    tile_m, tile_n, tile_k = k.tile.T
    yield "it needs whole tiles, and a row also serves smaller M", ~k.has("nooob|mono|persistent")
    yield "it cannot give fp16", p.out_dtype != "fp16"
    yield "it would drop the bias", not p.bias
    needs_whole_tiles = k.has("a8w8|bf16ws")
    yield "N is not a multiple of its tile", p.N % np.where(needs_whole_tiles, tile_n, 16) == 0
    yield "it cannot add up this N", ~k.has("bf16ws") | (p.N in OPUS_BF16_WORKSPACE_WIDTHS)
    # The waves of a "wkc" kernel take turns along K.
    waves_along_k = np.where(k.has("_wkc_"), k.number(r"_(\d+)x\d+x\d+x\d+_") // 64, 1)
    yield "K is not a multiple of its step", p.K % (tile_k * np.maximum(waves_along_k, 1)) == 0
    steps = p.K // tile_k
    steps_of_split = ceil_div(steps, split_k)
    steps_of_last = steps - (split_k - 1) * steps_of_split
    are_even = (steps_of_split % 2 == 0) & (steps_of_last % 2 == 0) & (steps_of_last >= 2)
    yield "a split would not get an even count of K steps", k.has("a8w8") | are_even
    lds_bytes = OPUS_LDS_BYTES // np.where(k.has("wgpcu1"), 1, 2)
    prefetched = lds_bytes // (2 * (tile_m + tile_n) * tile_k)
    yield "K is too short for its pipeline", ~k.has("splitk") | (split_k * prefetched <= steps)
    blocks = _tiles(k, p) * split_k
    yield "it would launch too many blocks", ~k.has("splitk") | (blocks <= OPUS_SPLIT_BLOCKS)
    sums_bytes = 4 * blocks * tile_m * tile_n
    yield "a tensor is 4 GiB or more", np.maximum(sums_bytes, 2 * max(p.M, p.N) * p.K) < 2**32


def _is_skinny(p: Gemm, device: Device) -> bool:
    """Whether the rows of x fit the skinny kernel's LDS, and its columns fit the GPU's CUs."""
    longest_k = 9216 if p.M <= 4 else 5120 if p.M <= 8 else 256 if p.M <= 16 else 0
    widest_n = device.cu_num * (2 if p.M == 1 else 1)
    return p.K % 8 == 0 and longest_k >= p.K and widest_n >= p.N


def _keeps_counters(install: Install | None, file: str) -> bool:
    """Whether this file of AITER's zeroes its split-K counters only once, outside any graph.

    A replay then starts from whatever the counters hold, and its waves can wait for ever (AITER's
    issue 4920 and pull request 4715). Each published fix asks whether a graph is being captured.
    """
    return not install or "is_current_stream_capturing" not in install.source(file)


def layer_rules(layer: MoeKernels, split_k: int, p: Moe) -> Rules:
    """Yields the limits of one MoE candidate."""
    if layer.is_one_stage:
        yield from one_stage_rules(KernelColumns(layer.stages), np.array([layer.flat]), p)
        return
    for stage, kernel in enumerate(layer.stages, 1):
        yield from stage_rules(KernelColumns([kernel]), stage, p)
    yield "its second stage cannot read what its first writes", can_pair(*layer.stages)
    yield "its first stage cannot split this K", split_k in stage_splits(layer.stages[0], p)


def one_stage_rules(k: KernelColumns, flat: Any, p: Moe) -> Rules:
    """Yields the limits of the assembly kernels that run a whole layer."""
    yield "the layer is not a multiple of its tile", p.inter_dim % k.tile[:, 1] == 0
    yield "it is for another activation", _suits_activation(k, p)
    yield "it would drop the experts' bias", not _needs_bias(p)
    yield "it cannot give fp16", ~k.has("blockscale") | (p.out_dtype == "bf16")
    yield "it cannot mask other GPUs' experts", (flat == 0) | (p.ep == 1)


def stage_rules(k: KernelColumns, stage: int, p: Moe) -> Rules:
    """Yields the limits of the kernels for stage 1 or stage 2 of a layer."""
    _, tile_n, tile_k = k.tile.T
    width, depth = (p.inter_dim, p.model_dim) if stage == 1 else (p.model_dim, p.inter_dim)
    needs_whole_steps = np.isin(k.generator, ("moe_ck2stages", "flydsl_moe2_layout"))
    needs_whole_tiles = needs_whole_steps | (k.generator == "fmoe_stage1")
    yield "the layer is not a multiple of its tile", ~needs_whole_tiles | (width % tile_n == 0)
    yield "the layer is not a multiple of its step", ~needs_whole_steps | (depth % tile_k == 0)
    yield "it is for another activation", _suits_activation(k, p)
    yield "it has no GELU", ~k.has("^(flydsl|opus)") | ("gelu" not in p.activation)
    adds_bias = k.has("^(flydsl_moe[12]_a|opus_moe1)|cktile") & p.scheme.has_mxfp4_weights
    yield "it would drop the experts' bias", adds_bias | (not _needs_bias(p))
    yield "it cannot mask other GPUs' experts", ~k.has("mxmoe") | (p.ep == 1)
    yield from _only_for(k.generator == "flydsl_moe1", _flydsl_first_stage_rules(k, p))
    yield from _only_for(k.generator == "flydsl_moe2", _flydsl_second_stage_rules(k, p))


def _flydsl_first_stage_rules(k: KernelColumns, p: Moe) -> Rules:
    _, tile_n, tile_k = k.tile.T
    yield (
        "it reads the gate in another layout than a server's",
        k.has("_gui") == interleaves_gate(p),
    )
    splits, waves_along_k = k.number(r"_kb(\d+)"), k.number(r"_kw(\d+)")
    step = splits * waves_along_k * tile_k
    yield "the layer is not a multiple of its step", p.model_dim % step == 0
    steps = p.model_dim // (splits * tile_k)
    if p.weight_dtype == "int4":
        yield "a split is too short", (splits == 1) | ((steps >= 4) & (steps % 2 == 0))
    elif p.dtype == "bf16":
        yield "a wave would get under 16 columns", tile_n // np.maximum(4 // waves_along_k, 1) >= 16
    else:
        yield "a split stage must quantise its result", (splits == 1) | k.has("_fp[48]$")


def _flydsl_second_stage_rules(k: KernelColumns, p: Moe) -> Rules:
    _, tile_n, tile_k = k.tile.T
    if p.dtype == "bf16":
        yield "it cannot take 16-bit rows in a taller sort", ~k.has("_sbm")
        yield "the layer is not a multiple of its step", p.inter_dim % tile_k == 0
    if p.weight_dtype == "int4":
        yield "it must add its result atomically", k.has("_atomic") & ~k.has("_persist")
    elif p.dtype == "bf16":
        yield "LDS is over the device's limit", tile_n < 256


def can_pair(first: AiterKernel, second: AiterKernel) -> bool:
    """Whether the second stage reads the layout that the first one writes.

    A "layout" stage reads sorted and quantised rows, which FlyDSL writes only without a split.
    """
    if not second.generator.endswith("_layout") or first.generator != "flydsl_moe1":
        return True
    return first.name.endswith(("_fp4", "_fp8")) and "_kb" not in first.name


def stage_splits(first: AiterKernel, p: Moe) -> list[int]:
    """Returns the splits of K that a row may give to this first stage."""
    if not first.is_split_stage:
        return [1]
    return [split_k for split_k in range(2, 9) if p.model_dim % (128 * split_k) == 0]


def _suits_activation(k: KernelColumns, p: Moe) -> Any:
    """Returns which kernels can run the activation. A name with no activation means any."""
    return ~k.has("_(silu|gelu|swiglu)_") | k.has(f"_{p.activation}_")


def _needs_bias(p: Moe) -> bool:
    """Returns whether the layer's kernels must be able to add a bias.

    AITER's table key does not say whether a layer has a bias. SwiGLU on MXFP4 weights is assumed to
    have one, because that combination is gpt-oss, whose experts do.
    """
    return p.bias or (p.activation == "swiglu" and p.scheme.has_mxfp4_weights)


def _tiles(k: KernelColumns, p: Gemm) -> Any:
    return ceil_div(p.M, k.tile[:, 0]) * ceil_div(p.N, k.tile[:, 1])


def _only_for(is_subject: Any, rules: Rules) -> Rules:
    """Applies `rules` only to the kernels for which `is_subject` is true. The others pass."""
    for cause, holds in rules:
        yield cause, ~is_subject | holds
