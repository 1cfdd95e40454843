"""Defines the kernel families that search the configs of vLLM's and SGLang's Triton MoE kernel.

A MoE layer has two GEMM stages, and each multiplies one row for each (token, expert) pair. Before
the GEMMs, a sort groups the pairs by expert, into blocks of `block_m` rows. A config gives a GEMM's
tile sizes and Triton options. SGLang has a config for each stage, so `SglangMoe` searches each
stage alone, as a `ServerMoeStage`. vLLM has one config for both, which `VllmMoe` searches.

A candidate config runs as a whole layer, so that it is checked like any other MoE kernel. The two
GEMMs are the server's `fused_moe_kernel`. The sort, the activation, the quantisers and the sum are
our own Triton kernels, which replace the server's compiled ops and cost each config about the same.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner import dtypes
from tuner.backends.triton import amd, tiles
from tuner.backends.triton import moe as our_moe
from tuner.backends.triton.recipe import TritonRecipe, is_supported, why_unavailable
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels import cost, two_stage
from tuner.kernels.candidate import JOINT, Candidate
from tuner.kernels.family import Family, Launch, P, Ranking
from tuner.kernels.grid import Grid, Rules, ceil_div, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.space import Space
from tuner.ops.moe import Moe, MoeStage
from tuner.ops.schemes import FP8_ROWWISE
from tuner.triton_moe import configs
from tuner.triton_moe.backend.recipe import ServerRecipe
from tuner.triton_moe.servers import SCHEMES, SGLANG, VLLM, MoeServer

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

BACKEND = "triton_moe"
ACTIVATE_ROWS, ACTIVATE_COLUMNS = 8, 128  # the tile of our activation kernel
CACHE_LINE_BYTES = 128
# A search's first batch times this many of the configs with the lowest estimated time.
FIRST_BATCH = 7
# On Hopper, the servers sum a whole row of fp8 products in the tensor cores, at less than fp32's
# precision. The correctness check sets its tolerance by how often a kernel rounds, and this count
# makes it accept an error of 1.7%.
FAST_SUM_ROUNDINGS = 32


class _ServerFamily(tiles.MatrixFamily[P]):
    """The base class of the families here, with the rules that say which configs to search.

    The server's kernel has the same main loop as our Triton GEMM, so it uses that GEMM's cost
    model. In each method, `k` holds many configs, with a numpy column for each parameter. A rule is
    a pair: the reason for rejection, and a mask of the configs that pass.
    """

    backend = BACKEND
    space_file = "triton/server_moe.json"  # the values to try for each parameter
    model_file = Path("triton/gemm.model.json")

    def __init__(self, server: MoeServer) -> None:
        super().__init__()
        self.server = server

    def why_unavailable(self, *, named: bool = False) -> str | None:
        return self.server.why_not_installed() or why_unavailable()

    def serves(self, problem: Any, device: Device) -> bool:
        """Returns whether the layer's types and layout can be tuned here, whatever its sizes."""
        is_known_layer = problem.scheme in SCHEMES and two_stage.can_generate_for(problem)
        return is_known_layer and not problem.preshuffle and is_supported(device)

    def kernel_rules(self, k: Grid, problem: Any, device: Device) -> Rules:
        """Rejects only the configs that cannot run.

        Any config that can run may be the server's default, and so it must pass these rules.
        """
        for name in ("block_m", "block_n", "block_k", "warps"):
            yield f"{name} is not a power of two", is_power_of_two(getattr(k, name))
        yield "group_m is 0", k.group_m > 0
        if problem.scheme.block_k:
            yield "block_k is over the scale block", k.block_k <= problem.scheme.block_k

    def shape_rules(self, k: Grid, problem: Any, device: Device) -> Rules:
        """Yields no rule, because a valid config can run a layer of any size."""
        yield from ()

    def worth_trying(self, k: Grid, problem: Any, device: Device) -> Rules:
        """Yields the rules that keep unpromising configs out of the default search."""
        # First come the rules of our own Triton GEMM. They read a `loads` parameter, which a
        # server's config lacks. Triton picks the kind of loads itself, and on AMD picks `buffer`.
        loads = "buffer" if device.is_amd else amd.UNSET["loads"]
        k = Grid(k.columns | {"loads": np.array(loads)})
        yield from tiles.rules(k, problem.dtype, problem.scale, device)
        # `largest_bytes` only decides between the kinds of loads, so it does not matter here.
        yield from tiles.worth_trying(k, problem.dtype, device, largest_bytes=0)
        line_elements = CACHE_LINE_BYTES // int(dtypes.BYTES[problem.dtype])
        # A K step cannot span two blocks of scales. If such a block is shorter than a cache line,
        # the rule below asks only for a whole block.
        line_elements = min(line_elements, problem.scheme.block_k or line_elements)
        has_whole_lines = (
            problem.model_dim % line_elements == 0 and problem.inter_dim % line_elements == 0
        )
        if has_whole_lines and not device.is_amd:
            yield "a step loads less than a cache line of each row", k.block_k >= line_elements
        most_expert_rows = max(problem.expert_loads)  # the tokens of the busiest expert
        # A tile of `WIDE_ROWS` is always kept, as Hopper's fast matrix instruction needs 64 rows.
        yield (
            "over half of the tile is padding",
            k.block_m <= max(2 * most_expert_rows, tiles.WIDE_ROWS),
        )
        # `group_m` blocks run together, so that they can share an expert's weights in the cache.
        expert_spans_blocks = k.block_m < most_expert_rows
        yield (
            "no blocks share an expert, so groups gain nothing",
            expert_spans_blocks | (k.group_m == 1),
        )


class ServerMoeStage(_ServerFamily[MoeStage]):
    """One of the server's GEMMs, with the activation or the sum that follows it."""

    title = "A server's Triton MoE stage"
    problem_type = MoeStage

    def names(self, problem: MoeStage) -> NameFormat:
        """Returns the format in which a kernel's name spells out its config."""
        return configs.name_format(self.server, problem.stage)

    def shape_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        yield "the stages must share block_m", k.block_m == problem.block_m

    def tiling(self, k: Grid, problem: MoeStage, device: Device) -> cost.Tiling:
        """Describes each config's work to the cost model, as for our own Triton MoE stage."""
        return our_moe.STAGES.tiling(k, problem, device)

    def roundings(self, problem: MoeStage, candidate: Candidate) -> int:
        """Returns the correctness check's tolerance, as a count of roundings to the result's type.

        It is more than 1, because the server rounds the GEMM's output before the activation or sum.
        """
        if problem.scheme == FP8_ROWWISE:
            return FAST_SUM_ROUNDINGS
        return 9 if problem.stage == 1 else 3

    def recipes(self, problem: MoeStage, device: Device, candidate: Candidate) -> list[Recipe]:
        """Returns what to compile: the GEMM, the kernel of `load_numbering`, and the epilogue."""
        epilogue_recipe = _activate_recipe if problem.stage == 1 else our_moe.combine_recipe
        gemm = self.gemm_recipe(problem, device, candidate)
        return [gemm, _number_recipe(problem, device), epilogue_recipe(problem, device)]

    def gemm_recipe(self, problem: MoeStage, device: Device, candidate: Candidate) -> ServerRecipe:
        """Returns the recipe of the server's kernel, with the candidate's config."""
        k = self.parameters(problem, candidate)
        return ServerRecipe.of(self.server, problem, device, k, configs.to_config(vars(k)))

    def load(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns the stage's launch, given the compiled `recipes`.

        A launch is a function of `empty`, which allocates like `torch.empty`, and of the inputs.
        """
        gemm_build, number_build, epilogue_build = builds
        number_pairs = load_numbering(problem, gpu, number_build)
        gemm = self.load_gemm(problem, gpu, candidate, gemm_build)

        def numbered_gemm(empty: Any, *inputs: Any) -> Any:
            a, a_scale, w, w_scale, *sorted_pairs = inputs
            numbered_pairs = number_pairs(empty, *sorted_pairs)
            return gemm(empty, a, a_scale, w, w_scale, *numbered_pairs)

        if problem.stage == 1:
            return _then_activate(problem, gpu, numbered_gemm, epilogue_build)
        # `combined` follows the GEMM with the sum of each token's `topk` rows.
        return our_moe.combined(problem, gpu, numbered_gemm, epilogue_build)

    def load_gemm(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, build: Build
    ) -> Launch:
        """Returns the launch of the server's kernel alone.

        The launch takes the operands and their scales, and then the result of `load_numbering`.
        """
        p, pairs = problem, problem.tokens * problem.topk
        recipe = self.gemm_recipe(p, gpu.device, candidate)
        if recipe.digest != build.digest:
            # The build is not this problem's. That happens when the correctness check runs a build
            # for 64 tokens on 63, and the server would specialise its kernel differently for 63.
            # The arguments must match the build, so take them from the recipe for 64.
            recipe = self.gemm_recipe(p.resized(p.tokens + 1), gpu.device, candidate)
        # With very few tokens, vLLM skips the sort and gives each pair a block of its own.
        is_unsorted = recipe.arguments["sorted_token_ids_ptr"] is None
        blocks = pairs if is_unsorted else p.max_blocks
        blocks_along_n = ceil_div(p.N, recipe.arguments["BLOCK_SIZE_N"])
        call = recipe.bind(build, blocks * blocks_along_n)
        dtype = dtypes.to_torch(p.out_dtype, gpu.device.gfx)

        def gemm(empty: Any, a: Any, a_scale: Any, w: Any, w_scale: Any, *numbered: Any) -> Any:
            ids, weights, block_experts, sorted_count, pair_experts, pair_count = numbered
            out = empty((p.tokens, p.topk, p.N), dtype=dtype)
            call(
                a_ptr=a,
                b_ptr=_with_row_stride(w, recipe.arguments["stride_bn"]),
                c_ptr=out,
                a_scale_ptr=a_scale,
                b_scale_ptr=w_scale,
                topk_weights_ptr=weights,
                sorted_token_ids_ptr=None if is_unsorted else ids,
                expert_ids_ptr=pair_experts if is_unsorted else block_experts,
                num_tokens_post_padded_ptr=pair_count if is_unsorted else sorted_count,
                EM=blocks * p.block_m,
                num_valid_tokens=pairs,
            )
            return out

        return gemm


class SglangMoe(our_moe.TritonMoe):
    """SGLang's layer, whose two GEMMs have separate configs and so are searched separately.

    It is our own Triton MoE layer, with the server's kernels as its `stages`.
    """

    backend = BACKEND
    title = "SGLang's Triton MoE"

    def why_unavailable(self, *, named: bool = False) -> str | None:
        return self.stages.why_unavailable()


class VllmMoe(_ServerFamily[Moe]):
    """vLLM's layer, whose two GEMMs share one config and so are searched together.

    To compile, check and run a config, it puts that config into both stages of `_layer`, which is
    our own Triton MoE layer with the server's kernels as its stages.
    """

    title = "vLLM's Triton MoE"
    problem_type = Moe

    def __init__(self) -> None:
        super().__init__(VLLM)
        self.stages = ServerMoeStage(VLLM)
        self._layer = our_moe.TritonMoe(self.stages)

    def names(self, problem: Moe) -> NameFormat:
        """Returns the format of a config's name, which is that of stage 1."""
        return configs.name_format(VLLM, 1)

    def rank(self, problem: Moe, device: Device, space: Space, limit: int | None) -> Ranking:
        """Returns the configs from most to least promising, and marks the search's first batch.

        The config that vLLM's heuristic picks joins this first batch, because it often beats the
        config in the file that vLLM ships.
        """
        ranking = super().rank(problem, device, space, limit)
        is_narrowed = space.axes or space.kernels is not None
        if is_narrowed or len(ranking.entries) <= FIRST_BATCH or VLLM.why_not_installed():
            return ranking
        heuristic_config = VLLM.default_config(problem, device)
        heuristic_name = configs.kernel_name(VLLM, problem, device, [heuristic_config])
        heuristic_entries = self.describe(problem, device, [Candidate(BACKEND, heuristic_name)])
        others = [entry for entry in ranking.entries if entry.candidate.kernel != heuristic_name]
        first_batch = others[:FIRST_BATCH] + heuristic_entries
        entries = [entry._replace(is_in_opening=True) for entry in first_batch] + others[
            FIRST_BATCH:
        ]
        return replace(ranking, entries=entries[:limit])

    def tiling(self, k: Grid, problem: Moe, device: Device) -> cost.Tiling:
        """Describes the first GEMM to the cost model. That GEMM does two thirds of the work."""
        # The cost model reads `block_m` from `k`, so the stage's `block_m` is only a placeholder.
        return self.stages.tiling(k, problem.stage_problem(stage=1, block_m=1), device)

    def estimate_us(self, k: Grid, problem: Moe, device: Device) -> Any:
        """Estimates each config's time for both GEMMs, plus the sort and the quantisers."""
        first, second = (problem.stage_problem(stage, block_m=1) for stage in (1, 2))
        gemms_us = sum(self.stages.estimate_us(k, stage, device) for stage in (first, second))
        return gemms_us + self._layer.glue_us(problem, device)

    def expected_us(self, problem: Moe, device: Device, candidate: Candidate) -> float:
        """Returns one config's modelled time, by which a lookup scales a row to another size."""
        return self._layer.expected_us(problem, device, _in_both_stages(candidate))

    def roundings(self, problem: Moe, candidate: Candidate) -> int:
        return self._layer.roundings(problem, _in_both_stages(candidate))

    def recipes(self, problem: Moe, device: Device, candidate: Candidate) -> Sequence[Recipe]:
        return self._layer.recipes(problem, device, _in_both_stages(candidate))

    def load(
        self, problem: Moe, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        return self._layer.load(problem, gpu, _in_both_stages(candidate), builds)


def load_numbering(stage: MoeStage, gpu: "Gpu", build: Build) -> Launch:
    """Returns a launch that converts the result of our sort into what a server's kernel reads.

    A pair's slot says which of the token's `topk` experts it is. Our sort (`moe_workload.Sorted`)
    stores a pair as `slot << 24 | token`. A server gives the pair the number `token * topk + slot`,
    and indexes the routing weights by that number.
    """
    import torch

    recipe = _number_recipe(stage, gpu.device)
    call = recipe.bind(build, gpu, (stage.max_blocks, 1, 1), stage.tokens)
    per_pair_shape = (stage.tokens * stage.topk,)

    def number_pairs(empty: Any, ids: Any, weights: Any, experts: Any, count: Any, _: Any) -> Any:
        """Takes the sorted pairs, their routing weights, each block's expert and the row count."""
        pair_ids = empty(ids.shape, dtype=ids.dtype)
        pair_weights = empty(per_pair_shape, dtype=torch.float32)
        # These two replace `experts` and `count` when vLLM skips the sort.
        pair_experts = empty(per_pair_shape, dtype=ids.dtype)
        pair_count = empty((1,), dtype=ids.dtype)
        call(ids, weights, experts, count, pair_ids, pair_weights, pair_experts, pair_count)
        return pair_ids, pair_weights, experts, count, pair_experts, pair_count

    return number_pairs


def _number_recipe(stage: MoeStage, device: Device) -> TritonRecipe:
    """Returns the recipe of the kernel that `load_numbering` launches."""
    sizes: dict[str, Any] = {"TOPK": stage.topk, "BLOCK_M": stage.block_m}
    pointer_types = (
        our_moe.SORTED_TYPES + our_moe.SORTED_TYPES
    )  # the outputs have the same types as the inputs
    return TritonRecipe.of(device.gfx, "moe.number_pairs", pointer_types, **sizes)


def _activate_recipe(first: MoeStage, device: Device) -> TritonRecipe:
    return TritonRecipe.of(
        device.gfx,
        "moe.activate",
        (first.out_dtype,) * 2,
        WIDTH=first.inter_dim,
        GELU=first.activation == "gelu",
        ROWS=ACTIVATE_ROWS,
        COLUMNS=ACTIVATE_COLUMNS,
    )


def _then_activate(first: MoeStage, gpu: "Gpu", gemm: Launch, build: Build) -> Launch:
    """Returns a launch that runs the first stage's `gemm`, and then the activation."""
    pairs = first.tokens * first.topk
    grid = (ceil_div(pairs, ACTIVATE_ROWS), ceil_div(first.inter_dim, ACTIVATE_COLUMNS), 1)
    activate = _activate_recipe(first, gpu.device).bind(build, gpu, grid, pairs)

    def launch(empty: Any, *inputs: Any) -> Any:
        projected = gemm(empty, *inputs)
        out = empty(first.out_shape, dtype=projected.dtype)
        activate(projected, out)
        return out

    return launch


def _with_row_stride(weights: Any, row_stride: int) -> Any:
    """Returns the weights with rows padded to `row_stride`. All candidates share one such copy."""
    import torch

    if row_stride == weights.shape[-1]:
        return weights
    copies = _padded_copies()
    if weights not in copies:
        copies[weights] = torch.nn.functional.pad(weights, (0, row_stride - weights.shape[-1]))
    return copies[weights]


@functools.cache
def _padded_copies() -> Any:
    """Returns the cache of padded weights, which drops a copy when its original is freed."""
    from torch.utils.weak import WeakTensorKeyDictionary

    return WeakTensorKeyDictionary()


def _in_both_stages(candidate: Candidate) -> Candidate:
    """Turns vLLM's one config `X` into `X+X`, the name of a layer with a config for each stage."""
    return candidate._replace(kernel=JOINT.join([candidate.kernel] * 2))


_SGLANG_STAGES = ServerMoeStage(SGLANG)
LAYERS = {VLLM: VllmMoe(), SGLANG: SglangMoe(_SGLANG_STAGES)}
"""Each server's family for a whole layer."""
OWN_FAMILIES: dict[MoeServer, list[Family[Any]]] = {
    VLLM: [LAYERS[VLLM]],
    SGLANG: [LAYERS[SGLANG], _SGLANG_STAGES],
}
FAMILIES = [*OWN_FAMILIES[VLLM], *OWN_FAMILIES[SGLANG]]
