"""Lists the limits on the shapes that AITER's shipped kernels accept, for the search and export.

The limits come from the launchers in `csrc/py_itfs_cu/asm_*.cu` and from AITER's tuners. Several
launchers check nothing, so a kernel outside its limits reads out of bounds and raises no error.
AITER pads M to find a row, so the row for M = 128 also runs M = 100. A kernel may therefore pass
at one M only if it can run every smaller M too.

Each `*_rules` function tests many kernels `k` at once on the problem `p`. It yields pairs of a
cause of rejection, in which "it" is the kernel, and a numpy array that is true where a kernel
passes. So `~is_fp4 | condition` reads "an fp4 kernel needs `condition`".

All that is known of a kernel is its name, its tile (M, N, K), and its generator, which is the part
of AITER that it comes from, such as `asm`, `flydsl` or `opus`. `k.has(regex)` searches each name.
`k.number(regex)` returns the number that the regex captures in each name, or 1 without a match.
"""

from typing import Any

import numpy as np

from tuner.aiter.formats import fine_bucket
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

# A bf16 kernel that splits K needs a counter of finished blocks for each output tile. The assembly
# and FlyDSL launchers have this many counters.
ASSEMBLY_COUNTERS = 1024
FLYDSL_COUNTERS = 128
# If M, N and K all reach this size, the launcher of FlyDSL's 16-bit GEMM accepts only the kernels
# that match the pattern: a 256x256x64 tile on 2 x 4 waves, with no split of K.
FLYDSL_LARGE_SIZE = 4096
FLYDSL_LARGE_KERNEL = (
    r"^flydsl_gemm2_\w+_t256x256x64_split_k1_block_m_warp2_block_n_warp4_(?!block_k_warp[2-9])"
)
# The values of N for which opus's split-K kernels can add up partial sums that they stored in bf16.
OPUS_BF16_WORKSPACE_WIDTHS = (64, 128, 256, 512, 1024, 2048)
# On every GPU, opus chooses how many steps to prefetch as if it had gfx950's LDS, of this size.
OPUS_LDS_BYTES = 160 * 1024
# A split-K opus kernel may launch at most this many blocks.
OPUS_SPLIT_BLOCKS = 511

# These regexes match the names of GEMM kernels, by their generator and the width of their inputs.
_ASSEMBLY_16_BIT = "bf16gemm"
_ASSEMBLY_8_BIT = "I8gemm|fp8gemm"
_FLYDSL_16_BIT = r"^flydsl_gemm\d"


def why_refused(
    problem: Problem, device: Device, candidate: Candidate, install: Install | None
) -> str | None:
    """Returns the first limit that one of AITER's own kernels breaks on this shape, if any.

    Some kernels hang only in some releases of AITER. If `install` is None, the release is unknown,
    so those kernels are refused.
    """
    moe_kernels, gemm_kernel = parse_moe(candidate.kernel), parse_gemm(candidate.kernel)
    if isinstance(problem, Moe) and moe_kernels:
        rules = layer_rules(moe_kernels, candidate.split_k, problem)
    elif isinstance(problem, Gemm) and gemm_kernel:
        k = KernelColumns([gemm_kernel])
        rules = gemm_rules(k, candidate.split_k, problem, device, install)
    else:
        return "its name is not that of one of AITER's kernels"
    for cause, passes in rules:
        if not np.all(passes):
            return cause
    return None


def gemm_rules(
    k: KernelColumns, split_k: Any, p: Gemm, device: Device, install: Install | None
) -> Rules:
    """Yields the limits of the GEMM kernels. `split_k` is a number, or an array that broadcasts."""
    yield "a split would get too little of K", (split_k == 1) | (split_k * 64 <= p.K)
    yield from _only_for(k.generator == "asm", _assembly_rules(k, split_k, p))
    yield from _only_for(k.generator == "flydsl", _flydsl_rules(k, split_k, p))
    yield from _only_for(k.generator == "opus", _opus_rules(k, split_k, p))
    is_skinny = k.generator == "skinny"
    yield (
        "the shape is too large for the skinny kernel",
        ~is_skinny | _fits_skinny_kernel(p, device),
    )
    is_unscaled_triton = (k.generator == "triton") & (p.scale == "none")
    yield "it takes and gives only bf16", ~is_unscaled_triton | (p.dtype == p.out_dtype == "bf16")

    assembly_is_unfixed = _never_resets_counters(install, "ops/gemm_op_a16w16.py")
    flydsl_is_unfixed = _never_resets_counters(install, "ops/flydsl/gemm_kernels.py")
    assembly_hangs = k.has("bf16gemm.*_clean") & assembly_is_unfixed
    flydsl_hangs = k.has(_FLYDSL_16_BIT) & flydsl_is_unfixed
    yield (
        "it splits K with counters that this AITER never resets, which can hang a graph's replay",
        (split_k == 1) | ~(assembly_hangs | flydsl_hangs),
    )


def gemm_search_rules(k: KernelColumns, split_k: Any, p: Gemm, device: Device) -> Rules:
    """Yields the extra rules by which AITER's own tuners prune their search.

    The thresholds are copied from those tuners. The rules only narrow our search, and a row that
    breaks one of them still runs.
    """
    is_split_tried = (split_k == 1) | (split_k <= _most_splits_tried(k, split_k, p, device))
    yield "AITER's tuner tries no such split", is_split_tried
    yield "AITER's tuner tries no such tile for this shape", _is_tile_tried(k, p)


def _most_splits_tried(k: KernelColumns, split_k: Any, p: Gemm, device: Device) -> Any:
    """Returns the largest split that AITER's tuner tries, or `split_k` where it sets no limit."""
    _, _, tile_k = k.tile.T
    tiles = _output_tiles(k, p)
    cus_per_tile = device.cu_num // tiles
    for_16_bit_assembly = np.where(tiles < device.cu_num, cus_per_tile, 4)
    for_8_bit_assembly = 8
    # A CK Tile split must get more than half a K step.
    for_cktile = np.minimum(cus_per_tile, (2 * p.K - 1) // tile_k)
    return np.select(
        [k.has(_ASSEMBLY_16_BIT), k.has(_ASSEMBLY_8_BIT), k.generator == "cktile"],
        [for_16_bit_assembly, for_8_bit_assembly, for_cktile],
        default=split_k,
    )


def _is_tile_tried(k: KernelColumns, p: Gemm) -> Any:
    """Returns whether AITER's tuner tries each kernel's tile. Only FlyDSL's tiles are pruned."""
    tile_m, tile_n, _ = k.tile.T
    is_16_bit = k.has(_FLYDSL_16_BIT)
    suits_16_bit = tile_m <= max(p.M, 16)

    is_preshuffled = k.has("^flydsl_bpreshuf(?!.*_8w_)")  # the eight-wave kernels are not pruned
    if p.M >= 8192:
        least_tile_m = 64
    elif p.M >= 4096:
        least_tile_m = 32
    else:
        least_tile_m = 16
    padded_m = fine_bucket(p.M)  # M as AITER's lookup first pads it, such as 80 for 70
    suits_m = (padded_m % tile_m == 0) & (tile_m >= least_tile_m)
    has_enough_tiles = _output_tiles(k, p) >= np.clip(p.N // 64, 4, 16)
    is_too_thin = (tile_m == 16) & ((tile_n == 512) | ((tile_n <= 128) & (p.M >= 2048)))
    suits_preshuffled = suits_m & has_enough_tiles & ~is_too_thin

    return np.select([is_16_bit, is_preshuffled], [suits_16_bit, suits_preshuffled], default=True)


def _assembly_rules(k: KernelColumns, split_k: Any, p: Gemm) -> Rules:
    """Yields the limits of AITER's assembly GEMM kernels."""
    tile_m, tile_n, _ = k.tile.T
    is_16_bit, is_8_bit, is_fp4 = k.has(_ASSEMBLY_16_BIT), k.has(_ASSEMBLY_8_BIT), k.has("f4gemm")
    # A kernel writes bf16 unless its name has "outf32". A 16-bit kernel can also write fp32.
    gives_bf16 = ~k.has("outf32") & (p.out_dtype == "bf16")
    gives_out_dtype = gives_bf16 | (is_16_bit & (p.out_dtype == "fp32"))
    yield f"it cannot give {p.out_dtype}", gives_out_dtype
    # The fp4 kernels can write a partial tile along N, except for the 128x512 kernel.
    takes_partial_tile = is_fp4 & ~((tile_m == 128) & (tile_n == 512))
    yield "N is not a multiple of its tile", takes_partial_tile | (p.N % tile_n == 0)
    yield "K is not a multiple of its step", p.K % np.where(is_8_bit, 128, 64) == 0
    # An 8-bit kernel rounds each split up to 128, so K = 512 in 3 splits gives 256, 256 and 0.
    k_per_split = ceil_div(ceil_div(p.K, split_k), 128) * 128
    yield "its last split would be empty", ~is_8_bit | (ceil_div(p.K, k_per_split) == split_k)
    yield "K is not a multiple of the split", ~is_fp4 | (p.K % split_k == 0)
    has_counters = ~is_16_bit | (_output_tiles(k, p) <= ASSEMBLY_COUNTERS)
    yield "it has too few counters to split so many tiles", (split_k == 1) | has_counters


def _flydsl_rules(k: KernelColumns, split_k: Any, p: Gemm) -> Rules:
    """Yields the limits of AITER's FlyDSL GEMM kernels."""
    _, tile_n, tile_k = k.tile.T
    has_8_waves = k.has("_8w_")
    yield "N is not a multiple of its tile", p.N % np.where(has_8_waves, 16, tile_n) == 0
    yield "K is not a multiple of its step", p.K % (tile_k * split_k) == 0
    yield "K is too short for its pipeline", ~has_8_waves | (2 * tile_k <= p.K)
    # A 16-bit kernel named `flydsl_gemm4_...` has four stages, and each needs a step of K.
    is_16_bit = k.has(_FLYDSL_16_BIT)
    pipeline_k = k.number(r"^flydsl_gemm(\d)") * tile_k * split_k
    yield "a split is too short for its pipeline", ~is_16_bit | (pipeline_k <= p.K)
    is_large = min(p.M, p.N, p.K) >= FLYDSL_LARGE_SIZE
    is_accepted = k.has(FLYDSL_LARGE_KERNEL) | (not is_large)
    yield "its launcher takes only one tile for so large a shape", ~is_16_bit | is_accepted
    # The eight-wave kernels have 1-byte inputs and a 2-byte output.
    largest_tensor_bytes = max(2 * p.M * p.N, p.M * p.K, p.N * p.K)
    is_addressable = largest_tensor_bytes < 2**31 - 1
    yield "a tensor is 2 GiB or more", ~has_8_waves | is_addressable
    has_counters = _output_tiles(k, p) <= FLYDSL_COUNTERS
    yield "it has too few counters to split so many tiles", (split_k == 1) | has_counters
    # AITER's releases from September 2026 name their 16-bit kernels `flydsl_hgemm_...`. Each is
    # compiled for the result type and the bias in its name, as in `_bf16_t..._bias0_`.
    is_named_for_layer = k.has(rf"_{p.out_dtype}_t\w+_bias{int(p.bias)}_")
    yield "it is for another bias or result type", ~k.has("^flydsl_hgemm_") | is_named_for_layer


def _opus_rules(k: KernelColumns, split_k: Any, p: Gemm) -> Rules:
    """Yields limits that are safe for every opus pipeline, and stricter than some of them need."""
    tile_m, tile_n, tile_k = k.tile.T
    # "nooob" stands for "no out-of-bounds checks".
    yield "it needs whole tiles, and a row also serves smaller M", ~k.has("nooob|mono|persistent")
    yield "it cannot give fp16", p.out_dtype != "fp16"
    yield "it would drop the bias", not p.bias
    # "bf16ws" marks a kernel that stores its partial sums in a bf16 workspace.
    needs_whole_tiles = k.has("a8w8|bf16ws")
    yield "N is not a multiple of its tile", p.N % np.where(needs_whole_tiles, tile_n, 16) == 0
    yield (
        "its split-K reduction does not support this N",
        ~k.has("bf16ws") | (p.N in OPUS_BF16_WORKSPACE_WIDTHS),
    )
    # The waves of a "wkc" kernel take turns along K, so K must have a step for each wave.
    threads = k.number(r"_(\d+)x\d+x\d+x\d+_")  # 256 in `_256x32x64x128_`
    waves_along_k = np.where(k.has("_wkc_"), threads // 64, 1)
    yield "K is not a multiple of its step", p.K % (tile_k * np.maximum(waves_along_k, 1)) == 0
    steps = p.K // tile_k
    steps_of_split = ceil_div(steps, split_k)
    steps_of_last = steps - (split_k - 1) * steps_of_split
    are_even = (steps_of_split % 2 == 0) & (steps_of_last % 2 == 0) & (steps_of_last >= 2)
    yield "a split would not get an even count of K steps", k.has("a8w8") | are_even
    # A split-K kernel prefetches as many K steps as fit its share of LDS, at 2 bytes an element.
    blocks_per_cu = np.where(k.has("wgpcu1"), 1, 2)  # "wgpcu" is workgroups per CU
    step_bytes = 2 * (tile_m + tile_n) * tile_k
    prefetched = OPUS_LDS_BYTES // blocks_per_cu // step_bytes
    yield "K is too short for its pipeline", ~k.has("splitk") | (split_k * prefetched <= steps)
    blocks = _output_tiles(k, p) * split_k
    yield "it would launch too many blocks", ~k.has("splitk") | (blocks <= OPUS_SPLIT_BLOCKS)
    partial_sums_bytes = 4 * blocks * tile_m * tile_n
    largest_input_bytes = 2 * max(p.M, p.N) * p.K
    yield "a tensor is 4 GiB or more", np.maximum(partial_sums_bytes, largest_input_bytes) < 2**32


def _fits_skinny_kernel(p: Gemm, device: Device) -> bool:
    """Returns whether AITER's "skinny" kernel, which is for M <= 16, takes the shape.

    The limits on K are those of AITER's own check, and the count of CUs limits N.
    """
    if p.M <= 4:
        longest_k = 9216
    elif p.M <= 8:
        longest_k = 5120
    elif p.M <= 16:
        longest_k = 256
    else:
        return False
    widest_n = device.cu_num * (2 if p.M == 1 else 1)
    return p.K % 8 == 0 and longest_k >= p.K and widest_n >= p.N


def _never_resets_counters(install: Install | None, file: str) -> bool:
    """Whether this file of AITER's zeroes its split-K counters only once, outside any graph.

    A graph's replay then starts from whatever the counters hold, and the kernel's waves can wait
    for ever (AITER's issue 4920 and pull request 4715). Every published fix calls
    `is_current_stream_capturing`, so we take that name as the sign of a fix.
    """
    return not install or "is_current_stream_capturing" not in install.source(file)


def layer_rules(kernels: MoeKernels, split_k: int, p: Moe) -> Rules:
    """Yields the limits of one MoE candidate: a kernel for the whole layer, or two GEMM stages."""
    if kernels.is_one_stage:
        yield from one_stage_rules(KernelColumns(kernels.stages), np.array([kernels.flat]), p)
        return
    for stage, kernel in enumerate(kernels.stages, 1):
        yield from stage_rules(KernelColumns([kernel]), stage, p)
    yield "its second stage cannot read what its first writes", can_pair(*kernels.stages)
    yield "its first stage cannot split this K", split_k in stage_splits(kernels.stages[0], p)


def one_stage_rules(k: KernelColumns, flat: Any, p: Moe) -> Rules:
    """Yields the limits of the assembly kernels that run a whole layer.

    `flat` is non-zero for each kernel that routes the tokens itself, without AITER's sort.
    """
    _, tile_n, _ = k.tile.T
    yield "the layer is not a multiple of its tile", p.inter_dim % tile_n == 0
    yield "it is for another activation", _suits_activation(k, p)
    yield "it would drop the experts' bias", not _needs_bias(p)
    yield "it cannot give fp16", ~k.has("blockscale") | (p.out_dtype == "bf16")
    # With expert parallelism (`ep` > 1), some of a token's experts are on other GPUs.
    yield "it cannot mask other GPUs' experts", (flat == 0) | (p.ep == 1)


def stage_rules(k: KernelColumns, stage: int, p: Moe) -> Rules:
    """Yields the limits of the kernels for stage 1 or stage 2 of a layer."""
    _, tile_n, tile_k = k.tile.T
    gemm_n, gemm_k = (p.inter_dim, p.model_dim) if stage == 1 else (p.model_dim, p.inter_dim)
    # These generators are CK's two stages, a FlyDSL stage 2, and the assembly stage 1.
    needs_whole_steps = np.isin(k.generator, ("moe_ck2stages", "flydsl_moe2_layout"))
    needs_whole_tiles = needs_whole_steps | (k.generator == "fmoe_stage1")
    yield "the layer is not a multiple of its tile", ~needs_whole_tiles | (gemm_n % tile_n == 0)
    yield "the layer is not a multiple of its step", ~needs_whole_steps | (gemm_k % tile_k == 0)
    yield "it is for another activation", _suits_activation(k, p)
    yield "it has no GELU", ~k.has("^(flydsl|opus)") | ("gelu" not in p.activation)
    # Only these FlyDSL, opus and CK Tile stages add a bias, and only with MXFP4 weights.
    adds_bias = k.has("^(flydsl_moe[12]_a|opus_moe1)|cktile") & p.scheme.has_mxfp4_weights
    yield "it would drop the experts' bias", adds_bias | (not _needs_bias(p))
    yield "it cannot mask other GPUs' experts", ~k.has("mxmoe") | (p.ep == 1)
    yield from _only_for(k.generator == "flydsl_moe1", _flydsl_first_stage_rules(k, p))
    yield from _only_for(k.generator == "flydsl_moe2", _flydsl_second_stage_rules(k, p))


def _flydsl_first_stage_rules(k: KernelColumns, p: Moe) -> Rules:
    _, tile_n, tile_k = k.tile.T
    # In these names, `_gui` means gate and up rows interleaved, `_kb2` means two splits of K,
    # `_kw2` means two waves along K, and a final `_fp4` or `_fp8` means a quantised result.
    has_servers_layout = k.has("_gui") == interleaves_gate(p)
    yield "it reads the gate in another layout than a server's", has_servers_layout
    splits, waves_along_k = k.number(r"_kb(\d+)"), k.number(r"_kw(\d+)")
    step = splits * waves_along_k * tile_k
    yield "the layer is not a multiple of its step", p.model_dim % step == 0
    steps = p.model_dim // (splits * tile_k)
    if p.weight_dtype == "int4":
        yield "a split is too short", (splits == 1) | ((steps >= 4) & (steps % 2 == 0))
    elif p.dtype == "bf16":
        waves_along_n = np.maximum(4 // waves_along_k, 1)  # a block has four waves
        yield "a wave would get under 16 columns", tile_n // waves_along_n >= 16
    else:
        yield "a split stage must quantise its result", (splits == 1) | k.has("_fp[48]$")


def _flydsl_second_stage_rules(k: KernelColumns, p: Moe) -> Rules:
    _, tile_n, tile_k = k.tile.T
    if p.dtype == "bf16":
        # `_sbm64` marks a kernel that takes rows sorted in blocks of 64, taller than its tile.
        yield "with 16-bit inputs, block_m must equal its tile's M", ~k.has("_sbm")
        yield "the layer is not a multiple of its step", p.inter_dim % tile_k == 0
    if p.weight_dtype == "int4":
        yield "it must add its result atomically", k.has("_atomic") & ~k.has("_persist")
    elif p.dtype == "bf16":
        yield "LDS is over the device's limit", tile_n < 256


def can_pair(first: AiterKernel, second: AiterKernel) -> bool:
    """Whether the second stage reads the layout that the first one writes.

    A second stage with `_layout` in its name reads rows that are already sorted and quantised.
    A FlyDSL first stage writes such rows only if it quantises (`_fp4` or `_fp8`) and does not split
    K (no `_kb`).
    """
    if not second.generator.endswith("_layout") or first.generator != "flydsl_moe1":
        return True
    return first.name.endswith(("_fp4", "_fp8")) and "_kb" not in first.name


def stage_splits(first: AiterKernel, p: Moe) -> list[int]:
    """Returns the splits of K that a row may give to this first stage.

    Only CK's `Splitk` kernels read a split from the row, and they must have at least two.
    """
    if not first.is_split_stage:
        return [1]
    return [split_k for split_k in range(2, 9) if p.model_dim % (128 * split_k) == 0]


def _suits_activation(k: KernelColumns, p: Moe) -> Any:
    """Returns which kernels can run the activation. A name with no activation suits them all."""
    return ~k.has("_(silu|gelu|swiglu)_") | k.has(f"_{p.activation}_")


def _needs_bias(p: Moe) -> bool:
    """Returns whether the layer's kernels must be able to add a bias.

    AITER's table key does not say whether a layer has a bias. SwiGLU on MXFP4 weights is assumed to
    have one, because that combination is gpt-oss, whose experts do.
    """
    return p.bias or (p.activation == "swiglu" and p.scheme.has_mxfp4_weights)


def _output_tiles(k: KernelColumns, p: Gemm) -> Any:
    """Returns how many of each kernel's tiles it takes to cover the M x N result."""
    tile_m, tile_n, _ = k.tile.T
    return ceil_div(p.M, tile_m) * ceil_div(p.N, tile_n)


def _only_for(is_subject: Any, rules: Rules) -> Rules:
    """Applies `rules` only to the kernels for which `is_subject` is true. The others pass."""
    for cause, passes in rules:
        yield cause, ~is_subject | passes
