"""Defines the base of the families for CK's MoE stages: their names, rules, cost and launch.

A stage is one of a MoE layer's two GEMMs. It multiplies rows (A), which are sorted by expert, by
the expert's weights (B). A block takes `block_m` rows of one expert, in steps of `block_k` along K.
In stage 1, the block computes `block_n` columns of the gate and of the up projection, and writes
their activated product. In stage 2, the block computes `block_n` columns of the down projection,
multiplies each row by its routing weight, and adds the row atomically to its token's result.

`k` holds the kernels' parameters as numpy columns. A kernel's name, in AITER's format, states the
tile, the block's `threads`, their layout as `m_waves` x `n_waves` waves, and the `pipeline`, which
is the version of CK's main loop. `derived` computes the other parameters. A rule is a pair: the
reason for rejection, and a mask of the kernels that pass.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tuner import dtypes
from tuner.backends.ck import like_aiter, releases, xdl
from tuner.backends.ck.family import CkFamily
from tuner.backends.ck.library import entry_point
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels import cost, two_stage
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rule, Rules, ceil_div, divides, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.requirements import multiple_of
from tuner.kernels.space import Axes
from tuner.ops.moe import Moe, MoeStage
from tuner.ops.schemes import MXFP4, Scheme

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

# The matrix instruction is always 16 x 16, because preshuffling stores 16 rows of weights together.
# One 16 x 16 piece of a tile is a "repeat", and each wave computes `m_repeat` x `n_repeat` of them.
XDL = 16
MAX_GRID_ROWS = 65535
MAX_LOCAL_EXPERTS = 4096  # the sort keeps three LDS counters for each expert

SUFFIXES = {"aiter": "", "shuffle1": "_shuffle1", "shuffle2": "_shuffle2", "shuffle4": "_shuffle4"}
"""Maps each value of `epilogue` in a search space to the ending of the kernel's name.

A kernel without a suffix stores its tile as AITER's template does. A kernel with a suffix uses
`_own_epilogue`, and the suffix's digit is its `Epilogue.m_shuffle`.
"""
_AITER_TYPES = {"bf16": "B16", "fp16": "F16", "fp8": "F8", "int8": "I8", "fp4": "FP4X2"}
_TILE_FIELDS = ("threads", "block_m", "block_n", "block_k", "m_waves", "n_waves", "pipeline")
# Matches the name of a kernel of any stage, type and activation, such as
# moe_ck2stages_gemm2_256x32x128x128_1x4_TypeCastExpertWeight_v1_Nswizzle0_..._B16_B16_B16.
_ANY_NAME = re.compile(
    r"moe_ck2stages_gemm(?P<stage>\d)_(?P<tile>(\d+x){3}\d+_\d+x\d+)_\w+(?P<pipeline>_v\d)_\w+"
    r"_(?P<dtype>[A-Z0-9]+)_[A-Z0-9]+(?P<suffix>_shuffle\d|)"
)


class Epilogue(NamedTuple):
    """Says how a stage stores its tile.

    The tile passes through LDS in pieces called shuffles. A shuffle is as wide as the tile, and
    every thread of the block stores a part of it.
    """

    m_shuffle: Any
    """The height of a shuffle, as a count of each wave's 16-row repeats."""
    c_columns: Any
    """How many of the storing threads lie along N."""
    c_vector: Any
    """How many values a thread stores at a time."""

    def where(self, mask: Any, otherwise: "Epilogue") -> "Epilogue":
        """Returns this epilogue for the kernels in `mask`, and `otherwise` for the others."""
        return Epilogue(
            m_shuffle=np.where(mask, self.m_shuffle, otherwise.m_shuffle),
            c_columns=np.where(mask, self.c_columns, otherwise.c_columns),
            c_vector=np.where(mask, self.c_vector, otherwise.c_vector),
        )


class CkMoeStage(CkFamily[MoeStage]):
    """Generates, ranks and launches one GEMM stage. A subclass describes one CK device class."""

    problem_type = MoeStage
    aiter_module = like_aiter.MOE
    schemes: ClassVar[tuple[Scheme, ...]]
    preshuffle: ClassVar[bool] = True
    """Whether the family's kernels read preshuffled weights."""
    long_offsets: ClassVar[releases.CkChange | None] = None
    """The fix in newer CK, if any, without which offsets into the weights overflow at 2**31."""
    stage_with_256_threads: ClassVar[int] = 1
    """The stage that AITER always builds with 256 threads, whatever the kernel's name says."""

    @abstractmethod
    def operation(self, problem: MoeStage) -> tuple[str, int]:
        """Returns the two parts of AITER's kernel name that say how results are scaled.

        They are the C++ functor that is applied to each result, and the number after `Quant`. For
        stage 1 of a layer without scales, they are `("TypeCast", 0)`.
        """

    @abstractmethod
    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields the rules of this class's pipelines. `k` comes from `derived`."""

    def serves(self, problem: MoeStage, device: Device) -> bool:
        is_supported = problem.scheme in self.schemes and problem.preshuffle == self.preshuffle
        return is_supported and two_stage.can_generate_for(problem) and device.architecture.has_xdl

    def names(self, problem: MoeStage) -> NameFormat:
        """Returns the format of the kernels' names, which is AITER's with an optional suffix."""
        p = problem
        functor, quantisation = self.operation(p)
        parts = [f"moe_ck2stages_gemm{p.stage}", xdl.TILE, "{m_waves}x{n_waves}", functor]
        parts += ["v{pipeline}", "Nswizzle0", f"Quant{quantisation}"]
        if p.stage == 1:
            parts += ["MulRoutedWeight0", p.activation]
        else:
            parts += ["MulRoutedWeight1"]
        parts += [_AITER_TYPES[dtype] for dtype in (p.dtype, p.weight_dtype, p.out_dtype)]
        return NameFormat("_".join(parts) + "{suffix}", suffix=tuple(SUFFIXES.values()))

    def proven_kernels(self, problem: MoeStage) -> Iterator[dict[str, int | str]]:
        """Yields the parameters of this stage's kernels that were fastest on some measured shape.

        That shape may have had another activation or type. But kernels for 16-bit types and for
        narrower types are kept apart.
        """
        has_16_bits = _element_bytes(problem) == 2
        for name in self.coefficients.proven:
            match = _ANY_NAME.fullmatch(name)
            if not match or int(match["stage"]) != problem.stage:
                continue
            if match["dtype"].endswith("16") != has_16_bits:
                continue
            numbers = map(int, re.findall(r"\d+", match["tile"] + match["pipeline"]))
            yield dict(zip(_TILE_FIELDS, numbers, strict=True), suffix=match["suffix"])

    def generate(self, axes: Axes, problem: MoeStage, device: Device) -> Grid:
        """Returns a kernel for each combination of the space's values whose waves fit the tile."""
        k = Grid.product(**{name: axis for name, axis in axes.items() if name != "epilogue"})
        k = k.assign(n_waves=k.threads // xdl.WAVE // k.m_waves)
        k = k[divides(XDL * k.m_waves, k.block_m) & divides(XDL * k.n_waves, k.block_n)]
        k = k.cross(suffix=[SUFFIXES[str(name)] for name in axes["epilogue"]])
        # Drop a suffixed kernel whose epilogue equals AITER's, since it is a duplicate.
        derived = self.derived(k, problem)
        ours, aiters = _own_epilogue(derived, problem), self.aiters_epilogue(derived, problem)
        differs = (
            (ours.m_shuffle != aiters.m_shuffle)
            | (ours.c_columns != aiters.c_columns)
            | (ours.c_vector != aiters.c_vector)
        )
        return k[(k.suffix == "") | differs]

    def derived(self, k: Grid, problem: MoeStage) -> Grid:
        """Adds the parameters that a kernel's name implies but does not state."""
        # A and B are both loaded in 16-byte vectors. `k0` threads share one K step of a row, so the
        # block's threads copy `rows` rows at a time. CK calls this layout of threads a cluster.
        k0 = k.block_k * _element_bytes(problem) // xdl.MAX_VECTOR_BYTES
        rows = k.threads // np.maximum(k0, 1)
        k = _with_columns(
            k, xdl=XDL, scheduler="intrawave", a_k0=k0, b_k0=k0, a_rows=rows, b_rows=rows
        )
        m_repeat, n_repeat = k.block_m // (XDL * k.m_waves), k.block_n // (XDL * k.n_waves)
        k = _with_columns(k, m_repeat=m_repeat, n_repeat=n_repeat, n_shuffle=n_repeat)
        aiters = self.aiters_epilogue(k, problem)
        epilogue = aiters.where(k.suffix == "", otherwise=_own_epilogue(k, problem))
        k = _with_columns(k, **epilogue._asdict())
        # The threads that store a shuffle form a cluster of `c_rows` x `c_columns`.
        return _with_columns(k, c_rows=k.threads // k.c_columns)

    def tile_sizes(self, k: Grid, problem: MoeStage) -> tuple[Any, ...]:
        """Returns `block_m`, `block_n`, `block_k`, `m_repeat` and `n_repeat`."""
        return xdl.tile_sizes(self.derived(k, problem))

    def named_parameters(self, problem: MoeStage, candidate: Candidate) -> dict[str, Any]:
        """Returns one kernel's parameters under CK's names, such as `MPerBlock`."""
        (kernel,) = self.derived(self.grid_of(problem, [candidate]), problem).records()
        return xdl.template_parameters(SimpleNamespace(**kernel))

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        """Returns the epilogue that AITER's template gives a kernel whose name has no suffix."""
        if problem.stage == 1:
            return Epilogue(m_shuffle=2, c_columns=8, c_vector=8)
        return Epilogue(m_shuffle=2, c_columns=8 * k.n_waves, c_vector=2)

    def kernel_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to compile and fit the GPU, at any sizes."""
        k = self.derived(k, problem)
        step_bytes = k.block_k * _element_bytes(problem)
        yield from xdl.wave_rules(k)
        waves_make_up_block = k.m_waves * k.n_waves * xdl.WAVE == k.threads
        yield "the waves do not cover the tile", waves_make_up_block
        yield (
            "KPerBlock is not a power of two that holds a matrix instruction",
            is_power_of_two(k.block_k) & (step_bytes >= max(64, _mfma_bytes(problem, device))),
        )
        # Every thread must load (gather) rows of A, because a thread without a row would return
        # before the block's barriers.
        cause = "not every thread gathers rows"
        yield cause, multiple_of("MPerBlock", k.block_m, "the rows of A's cluster", k.a_rows)
        yield cause, k.a_k0 * k.a_rows == k.threads
        all_threads_store = xdl.covers_shuffle(k) & (k.c_rows * k.c_columns == k.threads)
        yield Rule.OUTPUT_CLUSTER, xdl.output_cluster_requirement(k, all_threads_store)
        yield from self.pipeline_rules(k, problem, device)
        used = self.usage(k, problem)
        yield from xdl.resource_rules(used.lds_bytes, used.registers, device)

    def shape_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields the rules that relate a kernel to the stage's sizes."""
        p = problem
        if p.scheme == MXFP4:
            yield "pad model_dim and inter_dim to multiples of 256", p.has_shuffled_scales
        whole_tiles = multiple_of("the width", p.out_shape[-1], "NPerBlock", k.block_n)
        yield "a stage's width is not a multiple of NPerBlock", whole_tiles
        whole_steps = multiple_of("K", _stored_k(p), "KPerBlock", k.block_k)
        yield "a stage's K is not a multiple of KPerBlock", whole_steps
        yield "K is too short for the pipeline", (k.pipeline != 2) | (_stored_k(p) > k.block_k)
        # Padding rows are addressed too, just past the last token, and their offsets must not wrap.
        # Stage 1 reads a row for each token and writes a row for each (token, expert) pair. Stage 2
        # does the reverse.
        token_rows = p.tokens + 1
        pair_rows = token_rows * p.topk + 1
        rows_in, rows_out = (token_rows, pair_rows) if p.stage == 1 else (pair_rows, token_rows)
        input_bytes = max(rows_in, p.N) * p.K * dtypes.BYTES[p.dtype]
        output_bytes = rows_out * p.out_shape[-1] * 2
        yield xdl.buffer_rule(max(input_bytes, output_bytes, self.scratch_bytes(p)))
        yield "an expert's offsets overflow", p.N * p.K < 2**31
        yield f"the rows fill over {MAX_GRID_ROWS} blocks", p.max_blocks <= MAX_GRID_ROWS
        yield f"over {MAX_LOCAL_EXPERTS} experts on a GPU", p.local_experts <= MAX_LOCAL_EXPERTS
        # One sort serves both stages, and pads each expert's rows to the problem's `block_m`.
        yield "the stages must share block_m", k.block_m == p.block_m

    def needs(self, k: Any, problem: MoeStage) -> Iterator[tuple[releases.CkChange, Any]]:
        """Yields `long_offsets`, with whether this layer's weights are large enough to need it."""
        if self.long_offsets:
            last_expert_offset = (problem.local_experts - 1) * problem.N * _stored_k(problem)
            yield self.long_offsets, last_expert_offset >= 2**31

    def scratch_bytes(self, problem: MoeStage) -> int:
        """Returns the size of the workspace that a launch needs."""
        return 0

    def usage(self, k: Grid, problem: MoeStage) -> xdl.Usage:
        """Estimates each kernel's LDS and registers.

        A's tile goes through LDS. B's tile goes straight into two buffers of registers.
        """
        step_bytes = k.block_k * _element_bytes(problem)
        # An LDS buffer holds A's tile during the main loop, and a shuffle of the result afterwards.
        buffer_bytes = np.maximum(k.block_m * step_bytes, xdl.shuffle_bytes(k))
        lds_buffers = np.where(k.pipeline == 1, 1, 2)
        # The next three are counts of one thread's registers, which hold four bytes each.
        accumulators = matrices(problem) * k.block_m * k.block_n / k.threads
        a_registers = k.block_m * step_bytes / k.threads / 4
        b_registers = 2 * matrices(problem) * k.block_n * step_bytes / k.threads / 4
        # A's tile is in registers twice: once on its way to LDS, and again when each wave along N
        # reads it back. Of the rows that a wave reads back, pipeline v1 keeps one copy and v2 keeps
        # two. Pipeline v3 keeps only two of the wave's `m_repeat` repeats.
        copies_per_wave = np.where(k.pipeline == 3, 2 / k.m_repeat, k.pipeline)
        a_copies = copies_per_wave * k.n_waves
        # `minimum_occupancy` is the launch bound: the waves that must fit on each SIMD. CK chooses
        # it from a simpler count of registers, which is the same for all pipelines.
        registers_by_ck = a_registers * (1 + k.n_waves) + b_registers + accumulators
        return xdl.Usage(
            lds_bytes=buffer_bytes * lds_buffers,
            registers=24 + accumulators + a_registers * (1 + a_copies) + b_registers * k.m_waves,
            loads_in_flight=np.where(k.pipeline == 2, 2, 1.5),
            minimum_occupancy=np.where(registers_by_ck < 256, 2, 1),
        )

    def tiling(self, k: Grid, problem: MoeStage, device: Device) -> cost.Tiling:
        """Describes each kernel's work for the cost model, as a GEMM with a few corrections."""
        p, k = problem, self.derived(k, problem)
        rows = max(1, sum(p.expert_loads) / p.blocks)  # a block's mean rows, without the padding
        columns = matrices(p) * k.block_n
        values_per_element = dtypes.values_per_element(p.dtype)  # 2 for fp4, and else 1
        tiling = xdl.tiling(
            k,
            "int8" if p.scheme == MXFP4 else p.dtype,  # a pair of fp4 values is loaded as one byte
            device,
            tiles=p.blocks * ceil_div(p.N, columns),
            rows=rows,
            K=_stored_k(p),
            memory_bytes=p.traffic_bytes,
            used=self.usage(k, p),
        )
        return replace(
            tiling,
            dtype=p.dtype,
            loop_flops=2 * k.block_m * columns * k.block_k * values_per_element,
            # Each wave along M loads the weights for itself.
            loop_bytes=(rows + columns * k.m_waves) * k.block_k * _element_bytes(p),
            wave_reuse=columns / k.n_waves,
            # Stage 2 zeroes its result and then adds atomically, so it is costed as a split GEMM.
            split_k=1 if p.stage == 1 else 2,
        )

    def deterministic(self, k: Any, problem: MoeStage) -> Any:
        """Returns whether the kernels give the same bits on every call.

        Stage 2 adds a token's `topk` rows in any order. With three or more rows, the order changes
        the rounding.
        """
        return problem.stage == 1 or problem.topk <= 2

    def roundings(self, problem: MoeStage, candidate: Candidate) -> int:
        """Returns how often a result is rounded, which stage 2 does at each atomic add."""
        return 1 if problem.stage == 1 else problem.topk

    def suits_aiter(self, k: Any, problem: MoeStage) -> Any:
        """Returns which kernels AITER can run. AITER lacks our epilogues and pipeline v2."""
        threads_fit = (problem.stage != self.stage_with_256_threads) | (k.threads == 256)
        return (k.suffix == "") & (k.pipeline != 2) & threads_fit

    def as_built(self, k: Grid, problem: MoeStage) -> Grid:
        """Returns the parameters to compile for one kernel, which `derived` has completed.

        A subclass changes them where the installed AITER's template builds the name differently.
        """
        return k

    def recipes(self, problem: MoeStage, device: Device, candidate: Candidate) -> list[Recipe]:
        p = problem
        grid = self.as_built(self.derived(self.grid_of(p, [candidate]), p), p)
        grid = grid.assign(minimum_occupancy=self.usage(grid, p).minimum_occupancy)
        k = SimpleNamespace(**grid.records()[0])
        prefetched_steps = 3 if k.pipeline == 2 else 2
        steps = _stored_k(p) // k.block_k
        arguments = {
            "k": k,
            "p": p,
            # The fewest K steps that give the same code, so that several K can share a build.
            "loops": xdl.fewest_loops(steps, prefetched_steps, period=2),
        }
        # Kernels that sort together by this key are compiled together, and share C++ templates.
        batch_order = (p.dtype, p.stage, *xdl.batch_order(k))
        return self.render(problem, device, candidate, arguments, batch_order)

    def load(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        import torch

        p, scratch_bytes = problem, self.scratch_bytes(problem)
        max_sorted_rows = p.max_blocks * p.block_m
        sizes = (p.tokens, p.topk, max_sorted_rows, p.out_shape[-1], p.K)
        call = entry_point(builds[0], gpu.stream, *sizes)
        shape, dtype = p.out_shape, dtypes.to_torch(p.out_dtype, gpu.device.gfx)

        def launch(empty: Any, *inputs: Any) -> Any:
            out = empty(shape, dtype=dtype)
            scratch = empty((scratch_bytes,), dtype=torch.uint8) if scratch_bytes else None
            kernel_inputs = inputs[:-1]  # CK does not take the last input, the mask `is_routed`
            call(*kernel_inputs, out, scratch)
            return out

        return launch


def example(stage: int, dtype: str, preshuffle: bool = True, **fields: Any) -> MoeStage:
    """Returns one stage of a small layer, to list in a family's `examples` of what it serves."""
    layer = Moe(
        tokens=8,
        model_dim=768,
        inter_dim=256,
        experts=4,
        topk=2,
        dtype=dtype,
        preshuffle=preshuffle,
        **fields,
    )
    return layer.stage_problem(stage, block_m=32)


def matrices(problem: MoeStage) -> int:
    """Returns how many matrices a block multiplies its rows with: gate and up, or down."""
    return 2 if problem.stage == 1 else 1


def loads(k: Grid, problem: MoeStage) -> tuple[Any, Any]:
    """Returns a thread's loads of A and of B in one K step, as CK's schedulers count them."""
    return k.block_m // k.a_rows, matrices(problem) * (k.block_n // k.b_rows)


def mfmas_per_repeat(k: Grid, problem: MoeStage, device: Device) -> Any:
    """Returns the matrix instructions that a wave issues in one K step for each repeat along M."""
    step_bytes = k.block_k * _element_bytes(problem)
    return matrices(problem) * k.n_repeat * step_bytes // _mfma_bytes(problem, device)


def _mfma_bytes(problem: MoeStage, device: Device) -> int:
    """Returns how many bytes of a row one matrix instruction takes."""
    if not device.architecture.has_double_k_mfma:
        return 32
    return 128 if problem.dtype == "fp8" else 64


def _element_bytes(problem: MoeStage) -> int:
    """Returns the size of CK's element, which for MXFP4 is a pair of values."""
    return int(max(1, dtypes.BYTES[problem.dtype]))


def _stored_k(problem: MoeStage) -> int:
    """Returns K as a count of CK's elements, which is half of K for MXFP4."""
    return problem.K // dtypes.values_per_element(problem.dtype)


def _own_epilogue(k: Grid, problem: MoeStage) -> Epilogue:
    """Returns our epilogue, in which neighbouring threads write neighbouring columns.

    A thread writes up to 8 values at a time in stage 1, and 2 with stage 2's atomic adds.
    """
    m_shuffle = np.select([k.suffix == "_shuffle2", k.suffix == "_shuffle4"], [2, 4], default=1)
    widest_write = 8 if problem.stage == 1 else 2
    values_per_thread = 4 * m_shuffle * k.n_repeat  # 64 threads share each 16 x 16 repeat
    c_vector = np.minimum(widest_write, values_per_thread)
    c_columns = np.minimum(k.block_n // c_vector, k.threads)
    return Epilogue(m_shuffle, c_columns, c_vector)


def _with_columns(k: Grid, **columns: Any) -> Grid:
    """Returns the grid with these columns added, each in the shape of the existing columns.

    That shape is [n, 1] while n kernels are tested against several splits at once. `Grid.assign`
    would always make the shape [n].
    """
    shape = np.shape(k.threads)
    added = {name: np.broadcast_to(value, shape) for name, value in columns.items()}
    return Grid(k.columns | added)
