"""Defines the base of CK's MoE stages, with AITER's names, the rules, the cost and the launch.

A block takes `block_m` sorted rows of one expert. In stage 1 it computes `block_n` columns of the
gate and as many of the up projection, and writes their activated product. In stage 2 it adds
`block_n` weighted columns to each row's token, atomically.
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

XDL = 16  # preshuffled weights store 16 rows together
MAX_GRID_ROWS = 65535
MAX_LOCAL_EXPERTS = 4096  # the sort keeps three LDS counters for each expert

SUFFIXES = {"aiter": "", **{f"shuffle{n}": f"_shuffle{n}" for n in (1, 2, 4)}}
"""The ending of a kernel's name for each epilogue.

A name without a suffix has AITER's epilogue. `_shuffle2` is our epilogue, in which one shuffle
takes two repeats along M.
"""
_AITER_TYPES = {"bf16": "B16", "fp16": "F16", "fp8": "F8", "int8": "I8", "fp4": "FP4X2"}
_TILE_FIELDS = ("threads", "block_m", "block_n", "block_k", "m_waves", "n_waves", "pipeline")
_ANY_NAME = re.compile(
    r"moe_ck2stages_gemm(?P<stage>\d)_(?P<tile>(\d+x){3}\d+_\d+x\d+)_\w+(?P<pipeline>_v\d)_\w+"
    r"_(?P<dtype>[A-Z0-9]+)_[A-Z0-9]+(?P<suffix>_shuffle\d|)"
)


class Epilogue(NamedTuple):
    """How a stage stores its tile. A shuffle is as wide as the tile, and uses every thread."""

    m_shuffle: Any
    c_columns: Any
    c_vector: Any


class CkMoeStage(CkFamily[MoeStage]):
    """Generates, ranks and launches one GEMM stage. A subclass describes one CK device class."""

    problem_type = MoeStage
    aiter_module = like_aiter.MOE
    schemes: ClassVar[tuple[Scheme, ...]]
    preshuffle: ClassVar[bool] = True
    """Whether its kernels read preshuffled weights."""
    long_offsets: ClassVar[releases.CkChange | None] = None
    """The `CkChange` that gives this class 64-bit offsets between experts, if it needs one."""
    aiters_fixed_stage: ClassVar[int] = 1
    """The stage for which AITER's template always has 256 threads, whatever its list says."""

    @abstractmethod
    def operation(self, problem: MoeStage) -> tuple[str, int]:
        """Returns the epilogue's functor and the kind of quantisation, as in AITER's names."""

    @abstractmethod
    def pipeline_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields the rules of this class's pipelines. `k` comes from `derived`."""

    def serves(self, problem: MoeStage, device: Device) -> bool:
        is_ours = problem.scheme in self.schemes and problem.preshuffle == self.preshuffle
        return is_ours and two_stage.is_standard(problem) and device.architecture.has_xdl

    def names(self, problem: MoeStage) -> NameFormat:
        p = problem
        functor, quantisation = self.operation(p)
        parts = (
            *(f"moe_ck2stages_gemm{p.stage}", xdl.TILE, "{m_waves}x{n_waves}", functor),
            f"v{{pipeline}}_Nswizzle0_Quant{quantisation}_MulRoutedWeight{p.stage - 1}",
            *([p.activation] if p.stage == 1 else []),
            *(_AITER_TYPES[dtype] for dtype in (p.dtype, p.weight_dtype, p.out_dtype)),
        )
        return NameFormat("_".join(parts) + "{suffix}", suffix=tuple(SUFFIXES.values()))

    def proven_kernels(self, problem: MoeStage) -> Iterator[dict[str, int | str]]:
        """Yields this stage's proven kernels, from any activation and any type of equal width."""
        wanted = str(problem.stage), _element_bytes(problem) == 2
        for found in filter(None, map(_ANY_NAME.fullmatch, self.coefficients.proven)):
            if (found["stage"], found["dtype"].endswith("16")) == wanted:
                numbers = map(int, re.findall(r"\d+", found["tile"] + found["pipeline"]))
                yield dict(zip(_TILE_FIELDS, numbers, strict=True), suffix=found["suffix"])

    def generate(self, axes: Axes, problem: MoeStage, device: Device) -> Grid:
        k = Grid.product(**{name: axis for name, axis in axes.items() if name != "epilogue"})
        k = k.assign(n_waves=k.threads // xdl.WAVE // k.m_waves)
        k = k[divides(XDL * k.m_waves, k.block_m) & divides(XDL * k.n_waves, k.block_n)]
        k = k.cross(suffix=[SUFFIXES[str(name)] for name in axes["epilogue"]])
        # Drop a suffixed kernel whose epilogue equals AITER's, since it is a duplicate.
        whole = self.derived(k, problem)
        pairs = zip(
            _own_epilogue(whole, problem), self.aiters_epilogue(whole, problem), strict=True
        )
        return k[(k.suffix == "") | np.any([ours != theirs for ours, theirs in pairs], axis=0)]

    def derived(self, k: Grid, problem: MoeStage) -> Grid:
        """Adds every template argument that follows from the name, named as in `xdl.py`."""
        k0 = k.block_k * _element_bytes(problem) // xdl.MAX_VECTOR_BYTES
        rows = k.threads // np.maximum(k0, 1)
        k = _with(k, xdl=XDL, scheduler="intrawave", a_k0=k0, b_k0=k0, a_rows=rows, b_rows=rows)
        n_repeat = k.block_n // (XDL * k.n_waves)
        k = _with(k, m_repeat=k.block_m // (XDL * k.m_waves), n_repeat=n_repeat, n_shuffle=n_repeat)
        chosen = np.where(
            k.suffix == "",
            np.broadcast_arrays(*self.aiters_epilogue(k, problem), k.threads)[:3],
            np.broadcast_arrays(*_own_epilogue(k, problem)),
        )
        k = _with(k, **Epilogue(*chosen)._asdict())
        return _with(k, c_rows=k.threads // k.c_columns)

    def tile_sizes(self, k: Grid, problem: MoeStage) -> tuple[Any, ...]:
        return xdl.tile_sizes(self.derived(k, problem))

    def named_parameters(self, problem: MoeStage, candidate: Candidate) -> dict[str, Any]:
        (kernel,) = self.derived(self.grid_of(problem, [candidate]), problem).records()
        return xdl.template_parameters(SimpleNamespace(**kernel))

    def aiters_epilogue(self, k: Grid, problem: MoeStage) -> Epilogue:
        """Returns the epilogue that AITER's template gives a kernel whose name has no suffix."""
        return Epilogue(2, 8, 8) if problem.stage == 1 else Epilogue(2, 8 * k.n_waves, 2)

    def kernel_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        k = self.derived(k, problem)
        step_bytes = k.block_k * _element_bytes(problem)
        yield from xdl.wave_rules(k)
        has_named_waves = k.m_waves * k.n_waves * xdl.WAVE == k.threads
        yield "the waves do not cover the tile", has_named_waves
        yield (
            "KPerBlock is not a power of two that holds a matrix instruction",
            is_power_of_two(k.block_k) & (step_bytes >= max(64, _mfma_bytes(problem, device))),
        )
        # A thread with no row to gather would leave before the barriers.
        cause = "not every thread gathers rows"
        yield cause, multiple_of("MPerBlock", k.block_m, "the rows of A's cluster", k.a_rows)
        yield cause, k.a_k0 * k.a_rows == k.threads
        all_store = xdl.covers_shuffle(k) & (k.c_rows * k.c_columns == k.threads)
        yield Rule.OUTPUT_CLUSTER, xdl.output_cluster_requirement(k, all_store)
        yield from self.pipeline_rules(k, problem, device)
        used = self.usage(k, problem)
        yield from xdl.resource_rules(used.lds_bytes, used.registers, device)

    def shape_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        p = problem
        if p.scheme == MXFP4:
            yield "pad model_dim and inter_dim to multiples of 256", p.has_shuffled_scales
        whole_tiles = multiple_of("the width", p.out_shape[-1], "NPerBlock", k.block_n)
        yield "a stage's width is not a multiple of NPerBlock", whole_tiles
        whole_steps = multiple_of("K", _stored_k(p), "KPerBlock", k.block_k)
        yield "a stage's K is not a multiple of KPerBlock", whole_steps
        yield "K is too short for the pipeline", (k.pipeline != 2) | (_stored_k(p) > k.block_k)
        # Padding rows are addressed too, just past the last token, and their offsets must not wrap.
        pairs = (p.tokens + 1) * p.topk + 1
        rows_in, rows_out = (p.tokens + 1, pairs) if p.stage == 1 else (pairs, p.tokens + 1)
        sizes = (max(rows_in, p.N) * p.K * dtypes.BYTES[p.dtype], rows_out * p.out_shape[-1] * 2)
        yield xdl.buffer_rule(max(*sizes, self.scratch_bytes(p)))
        yield "an expert's offsets overflow", p.N * p.K < 2**31
        yield f"the rows fill over {MAX_GRID_ROWS} blocks", p.max_blocks <= MAX_GRID_ROWS
        yield f"over {MAX_LOCAL_EXPERTS} experts on a GPU", p.local_experts <= MAX_LOCAL_EXPERTS
        yield "the stages must share block_m", k.block_m == p.block_m

    def needs(self, k: Any, problem: MoeStage) -> Iterator[tuple[releases.CkChange, Any]]:
        if self.long_offsets:
            last_expert = (problem.local_experts - 1) * problem.N * _stored_k(problem)
            yield self.long_offsets, last_expert >= 2**31

    def scratch_bytes(self, problem: MoeStage) -> int:
        return 0

    def usage(self, k: Grid, problem: MoeStage) -> xdl.Usage:
        """Estimates the resources. The A tile goes through LDS, and B has two register buffers."""
        step_bytes = k.block_k * _element_bytes(problem)
        lds = np.maximum(k.block_m * step_bytes, xdl.shuffle_bytes(k))
        products = matrices(problem)
        sums = products * k.block_m * k.block_n / k.threads
        a_words = k.block_m * step_bytes / k.threads / 4
        b_words = 2 * products * k.block_n * step_bytes / k.threads / 4
        # Pipeline v1 keeps a wave's A tile in registers, v2 two such tiles, and v3 two repeats.
        held = np.where(k.pipeline == 3, 2 / k.m_repeat, k.pipeline) * k.n_waves
        as_ck_counts = a_words * (1 + k.n_waves) + b_words + sums
        return xdl.Usage(
            lds_bytes=lds * np.where(k.pipeline == 1, 1, 2),
            registers=24 + sums + a_words * (1 + held) + b_words * k.m_waves,
            loads_in_flight=np.where(k.pipeline == 2, 2, 1.5),
            minimum_occupancy=np.where(as_ck_counts < 256, 2, 1),
        )

    def tiling(self, k: Grid, problem: MoeStage, device: Device) -> cost.Tiling:
        p, k = problem, self.derived(k, problem)
        rows, columns = max(1, sum(p.expert_loads) / p.blocks), matrices(p) * k.block_n
        tiling = xdl.tiling(
            k,
            "int8" if p.scheme == MXFP4 else p.dtype,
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
            loop_flops=2 * k.block_m * columns * k.block_k * (p.K // _stored_k(p)),
            # Each wave along M loads the weights for itself.
            loop_bytes=(rows + columns * k.m_waves) * k.block_k * _element_bytes(p),
            wave_reuse=columns / k.n_waves,
            split_k=p.stage,  # stage 2 zeroes and adds atomically, as a split does
        )

    def deterministic(self, k: Any, problem: MoeStage) -> Any:
        return problem.stage == 1 or problem.topk <= 2  # two terms give one sum in either order

    def roundings(self, problem: MoeStage, candidate: Candidate) -> int:
        return 1 if problem.stage == 1 else problem.topk

    def suits_aiter(self, k: Any, problem: MoeStage) -> Any:
        threads_fit = (problem.stage != self.aiters_fixed_stage) | (k.threads == 256)
        return (k.suffix == "") & (k.pipeline != 2) & threads_fit

    def as_built(self, k: Grid, problem: MoeStage) -> Grid:
        """Returns one `derived` kernel as the installed AITER's template would build it."""
        return k

    def recipes(self, problem: MoeStage, device: Device, candidate: Candidate) -> list[Recipe]:
        p = problem
        grid = self.as_built(self.derived(self.grid_of(p, [candidate]), p), p)
        grid = grid.assign(minimum_occupancy=self.usage(grid, p).minimum_occupancy)
        k = SimpleNamespace(**grid.records()[0])
        prefetched = 3 if k.pipeline == 2 else 2
        arguments = {
            "k": k,
            "p": p,
            "loops": xdl.fewest_loops(_stored_k(p) // k.block_k, prefetched, period=2),
        }
        order = (p.dtype, p.stage, *xdl.batch_order(k))
        return self.render(problem, device, candidate, arguments, order)

    def load(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        import torch

        p, scratch = problem, self.scratch_bytes(problem)
        sizes = (p.tokens, p.topk, p.max_blocks * p.block_m, p.out_shape[-1], p.K)
        call = entry_point(builds[0], gpu.stream, *sizes)
        shape, dtype = p.out_shape, dtypes.to_torch(p.out_dtype, gpu.device.gfx)

        def launch(empty: Any, *inputs: Any) -> Any:
            out = empty(shape, dtype=dtype)
            call(*inputs[:-1], out, empty((scratch,), dtype=torch.uint8) if scratch else None)
            return out

        return launch


def example(stage: int, dtype: str, preshuffle: bool = True, **kind: Any) -> MoeStage:
    """Returns one stage of a small layer, for a family's `examples`."""
    layer = Moe(
        tokens=8,
        model_dim=768,
        inter_dim=256,
        experts=4,
        topk=2,
        dtype=dtype,
        preshuffle=preshuffle,
        **kind,
    )
    return layer.stage_problem(stage, 32)


def matrices(problem: MoeStage) -> int:
    """Returns how many matrices a block multiplies its rows with: gate and up, or down."""
    return 2 if problem.stage == 1 else 1


def loads(k: Grid, problem: MoeStage) -> tuple[Any, Any]:
    """Returns a thread's loads of A and of B in one K step, as CK's schedulers count them."""
    return k.block_m // k.a_rows, matrices(problem) * (k.block_n // k.b_rows)


def mfmas_per_repeat(k: Grid, problem: MoeStage, device: Device) -> Any:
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
    return problem.K // dtypes.values_per_element(problem.dtype)


def _own_epilogue(k: Grid, problem: MoeStage) -> Epilogue:
    """Returns our epilogue, in which neighbouring threads write neighbouring columns.

    Each thread writes as many values at a time as stores or atomic adds allow.
    """
    m_shuffle = np.select([k.suffix == f"_shuffle{n}" for n in (2, 4)], [2, 4], 1)
    c_vector = np.minimum(8 if problem.stage == 1 else 2, 4 * m_shuffle * k.n_repeat)
    return Epilogue(m_shuffle, np.minimum(k.block_n // c_vector, k.threads), c_vector)


def _with(k: Grid, **columns: Any) -> Grid:
    """Adds columns as `Grid.assign` does, but also to a grid that `Grid.against` made."""
    shape = np.shape(k.threads)
    return Grid(k.columns | {name: np.broadcast_to(v, shape) for name, v in columns.items()})
