"""Defines the fused MoE op: gate and up projections, an activation, and a down projection.

`Moe` is a whole layer, and each of its fields is a flag of `tune moe` and a column of the table.
`MoeStage` is one of the layer's two GEMMs: stage 1 is gate and up, and stage 2 is down.

A pair is a token with one of its `topk` chosen experts, and its slot is the choice's index, from 0
to `topk - 1`. Under expert parallelism (`ep` above 1), the local experts are those on this GPU.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from tuner import dtypes, values
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.ops import routing, scaling, schemes
from tuner.ops.problem import Problem, column
from tuner.ops.schemes import Scaling, Scheme

if TYPE_CHECKING:
    from tuner.ops.workload import Workload

SLOT_SHIFT = 24
"""A sorted (token, expert) pair is stored as `slot << SLOT_SHIFT | token`, with slot < topk."""
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu", "situv2")
MAX_TOPK = 127
MAX_EXPERTS = 8192
# Routing draws a random number for each token and expert. If that would take more draws than this,
# `expert_loads` routes fewer tokens and scales the counts up.
MAX_DRAWS = 2**19


@dataclass(frozen=True, kw_only=True)
class Moe(Problem):
    """Tune a fused mixture-of-experts layer."""

    op = "moe"
    axis = "tokens"

    tokens: int = column(values.size, "Tokens in a batch, rounded up to a power of two.")
    model_dim: int = column(values.size, "The hidden size.")
    inter_dim: int = column(values.size, "An expert's intermediate size on this GPU.")
    experts: int = column(values.size, "Experts on all GPUs, including a fused shared expert.")
    topk: int = column(values.size, "Experts for each token, including a fused shared expert.")
    dtype: str = column(
        dtypes.parse_operand,
        "The activations' type in the products: int8, fp8, fp4, bf16 or fp16.",
    )
    weight_dtype: str = column(
        dtypes.parser("int8", "fp8", "fp4", "int4", "bf16", "fp16"),
        "The weights' type: int8, fp8, fp4, int4, bf16 or fp16. Default: --dtype.",
        default="",
    )
    out_dtype: str = column(
        dtypes.parser("bf16", "fp16"),
        "The hidden states' type. Default: fp16 for fp16 weights, else bf16.",
        default="",
    )
    scale: str = column(
        scaling.parse_for_moe,
        "rowwise (per token), tensor, block, block64 (blocks of 64 x 64), or block32 (MXFP8, and "
        "int4 in groups of 32). Default: rowwise for 8-bit weights.",
        default="",
    )
    preshuffle: bool | None = column(
        values.boolean,
        "The weights are preshuffled, as CK needs them. Default: on AMD GPUs.",
        default=None,
    )
    activation: str = column(
        values.one_of(*ACTIVATIONS, aliases={"gelutanh": "gelu_tanh"}),
        "silu, gelu, gelu_tanh, swiglu (gpt-oss's, with its clamps) or situv2.",
        default="silu",
    )
    gated: bool = column(values.boolean, "Experts have a gate projection.", default=True)
    weight_first: bool = column(
        values.boolean, "Routing weights apply in the first stage.", default=False
    )
    bias: bool = column(values.boolean, "Both projections add a bias.", default=False)
    ep: int = column(values.size, "GPUs that the experts are spread over.", default=1)
    no_masked_slot: bool = column(
        values.boolean,
        "With --ep, the caller appends no masked expert to each token's ids. AITER assumes such "
        "an expert, and so looks the row up under topk - 1.",
        default=False,
        in_repr=False,
    )
    model_pad: int = column(
        values.count,
        "How much of --model-dim is zeros that AITER may skip.",
        default=0,
        in_key=False,
        in_repr=False,
    )
    inter_pad: int = column(
        values.count,
        "How much of --inter-dim is zeros that AITER may skip.",
        default=0,
        in_key=False,
        in_repr=False,
    )
    routing: str = column(
        routing.parse,
        "skewed, uniform, or a file with a token count for each expert.",
        default="skewed",
        in_key=False,
    )

    def __post_init__(self) -> None:
        self._default("weight_dtype", self.dtype)
        self._default("out_dtype", "fp16" if self.dtype == "fp16" else "bf16")
        self._default("scale", schemes.usual_scale(self.weight_dtype))
        if self.topk > self.experts:
            raise TuneError(f"topk={self.topk} is more than experts={self.experts}; lower it")
        if self.experts > MAX_EXPERTS or self.ep > self.experts:
            raise TuneError(f"experts={self.experts} must be from ep={self.ep} to {MAX_EXPERTS}")
        if self.model_pad >= self.model_dim or self.inter_pad >= self.inter_dim:
            raise TuneError("model_pad and inter_pad must be less than model_dim and inter_dim")
        if self.no_masked_slot and self.ep == 1:
            raise TuneError("no_masked_slot needs ep above 1; leave it out")
        routing.require_match(self.routing, self.experts, self.topk)

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.dtype, self.weight_dtype, self.scale)

    def with_device_defaults(self, device: Device) -> Self:
        """Returns the layer with the device's default for `preshuffle` filled in."""
        if self.preshuffle is None:
            return replace(self, preshuffle=device.architecture.vendor == "amd")
        return self

    def lookup_shape(self, device: Device) -> Self:
        """Returns the shape whose row serves this call: 48 tokens use the row of 64."""
        tokens = min(values.next_power_of_two(self.tokens), 2**30)
        # A lookup at run time sees how many experts are local, but not how many GPUs there are.
        # With 8 experts, `ep` of 4 to 7 all give 2 local experts, so all use the row of `ep=4`.
        ep = routing.gpus(self.experts, self.topk, self.local_experts)
        return replace(self.with_device_defaults(device), tokens=tokens, ep=ep)

    @property
    def local_experts(self) -> int:
        return -(-self.experts // self.ep)  # rounded up

    def weight_shapes(self, stage: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shapes of a stage's weights and scales. Stage 1 has the gate's rows first."""
        if stage == 1:
            N = 2 * self.inter_dim if self.gated else self.inter_dim
            K = self.model_dim
        else:
            N, K = self.model_dim, self.inter_dim
        if block := self.scheme.weight_block:
            scale_shape = (N // block, K // block)
        elif self.is_microscaled:
            scale_shape = (N, K // scaling.MX_BLOCK)
        elif self.scheme.scaling is Scaling.TENSOR:
            scale_shape = (1, 1)
        else:
            scale_shape = (N, 1)
        stored_k = K // dtypes.values_per_element(self.weight_dtype)
        return (self.local_experts, N, stored_k), (self.local_experts, *scale_shape)

    @property
    def is_microscaled(self) -> bool:
        """Whether the weights have a scale for each 32 elements."""
        return self.scheme.scaling is Scaling.MICRO

    @property
    def has_shuffled_scales(self) -> bool:
        """Whether the weights' scales are reordered by `shuffle_scales` for the MXFP4 kernels."""
        in_whole_tiles = self.model_dim % 256 == 0 and self.inter_dim % 256 == 0
        return self.scheme.has_mxfp4_activations and in_whole_tiles

    @property
    def local_indices(self) -> list[int]:
        """Each expert's index on this GPU, or -1 for an expert on another GPU."""
        return routing.local_indices(self.experts, self.topk, self.local_experts)

    def choices(self, tokens: int) -> Any:
        """Returns the experts that each token chooses, as [tokens, topk].

        At least one choice is on this GPU. Otherwise the layer would do no work, and even a wrong
        kernel would pass the check.
        """
        import numpy as np

        ids = routing.choices(self.routing, tokens, self.experts, self.topk)
        if self.ep > 1:
            is_local = np.array(self.local_indices) >= 0
            if not is_local[ids].any():
                ids = ids.copy()  # `routing.choices` caches its array
                first_local_expert = self.local_indices.index(0)
                ids[0, 0] = first_local_expert
        return ids

    @functools.cached_property
    def expert_loads(self) -> list[float]:
        """How many tokens `routing` sends to each local expert. Idle experts are left out."""
        import numpy as np

        sampled_tokens = max(1, min(self.tokens, MAX_DRAWS // self.experts))
        ids = self.choices(sampled_tokens)
        counts = np.bincount(ids.ravel(), minlength=self.experts) * (self.tokens / sampled_tokens)
        is_local = np.array(self.local_indices) >= 0
        return list(counts[is_local & (counts > 0)].tolist())

    @property
    def expert_elements(self) -> int:
        """The number of weights in one expert."""
        projections = 3 if self.gated else 2
        return projections * self.model_dim * self.inter_dim

    @property
    def flops(self) -> float:
        return 2 * sum(self.expert_loads) * self.expert_elements

    @property
    def traffic_bytes(self) -> float:
        weights = len(self.expert_loads) * self.expert_elements * dtypes.BYTES[self.weight_dtype]
        return weights + 2 * self.tokens * self.model_dim * dtypes.BYTES[self.out_dtype]

    @property
    def footprint_bytes(self) -> float:
        weights = self.local_experts * self.expert_elements * dtypes.BYTES[self.weight_dtype]
        # Allow roughly `topk + 2` rows of activations for each token, at 2 bytes for each value.
        activation_rows = self.tokens * (self.topk + 2)
        return weights + 2 * activation_rows * (self.model_dim + self.inter_dim)

    def require_fit(self, device: Device) -> None:
        """Raises `TuneError` if the device or the kernels cannot take the types or the sizes."""
        super().require_fit(device)
        self.scheme.require_valid()
        if self.tokens >= 1 << SLOT_SHIFT or self.topk > MAX_TOPK:
            raise TuneError(
                f"{self}: use fewer than {1 << SLOT_SHIFT} tokens, and topk up to {MAX_TOPK}"
            )
        if self.scheme.scaling is Scaling.BLOCK and self.weight_dtype == "int8":
            scaling.refuse_block_int8(self, "--scale rowwise")
        self.scheme.require_whole_blocks(self, model_dim=self.model_dim, inter_dim=self.inter_dim)

    def stage_problem(self, stage: int, block_m: int) -> "MoeStage":
        """Returns stage 1 or 2 of this layer, with each expert's rows padded to `block_m`."""
        fields = {column.name: getattr(self, column.name) for column in Moe.columns()}
        return MoeStage(**fields, stage=stage, block_m=block_m)

    def workload(self) -> "Workload":
        from tuner.ops.moe_workload import MoeWorkload

        return MoeWorkload(self)


@dataclass(frozen=True, kw_only=True)
class MoeStage(Moe):
    """One of a layer's two products, on tokens that are already sorted and quantised."""

    stage: int = column(int, "1 is gate, up and activation; 2 is down and the routing weights.")
    block_m: int = column(int, "Each expert's tokens are padded to a multiple of this.")

    @property
    def N(self) -> int:
        (_experts, rows, _columns), _scale_shape = self.weight_shapes(self.stage)
        return rows

    @property
    def K(self) -> int:
        return self.model_dim if self.stage == 1 else self.inter_dim

    @property
    def out_shape(self) -> tuple[int, ...]:
        if self.stage == 1:
            return (self.tokens, self.topk, self.inter_dim)
        return (self.tokens, self.model_dim)

    @property
    def expert_elements(self) -> int:
        return self.N * self.K

    @property
    def blocks(self) -> int:
        """The number of blocks of `block_m` rows that the tokens fill under `routing`."""
        return max(1, sum(math.ceil(load / self.block_m) for load in self.expert_loads))

    @property
    def max_blocks(self) -> int:
        """The largest number of blocks that any routing can need."""
        pairs = self.tokens * self.topk
        max_padding = self.local_experts * (self.block_m - 1)
        # Every block has at least one pair, so there are never more blocks than pairs.
        return min(pairs, (pairs + max_padding) // self.block_m)

    def workload(self) -> "Workload":
        from tuner.ops.moe_workload import MoeStageWorkload

        return MoeStageWorkload(self)
