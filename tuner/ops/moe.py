"""A fused mixture-of-experts layer: gate and up projection, activation, down projection."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from tuner import dtypes, values
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.ops import scaling
from tuner.ops.problem import Problem, column

if TYPE_CHECKING:
    from tuner.ops.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Moe(Problem):
    """Tune a fused mixture-of-experts layer."""

    op = "moe"
    axis = "tokens"

    tokens: int = column(values.size, "Tokens in a batch; moved up to a power of two.")
    model_dim: int = column(values.size, "The hidden size.")
    inter_dim: int = column(values.size, "An expert's intermediate size on this GPU.")
    experts: int = column(values.size, "Experts over all GPUs, a fused shared one included.")
    topk: int = column(values.size, "Experts a token, a fused shared one included.")
    dtype: str = column(
        dtypes.parser("int8", "fp8", "fp4", "bf16", "fp16"), "int8, fp8, fp4, bf16 or fp16."
    )
    weight_dtype: str = column(
        dtypes.parser("int8", "fp8", "fp4", "int4", "bf16", "fp16"), "Default: --dtype.", default=""
    )
    out_dtype: str = column(
        dtypes.parser("bf16", "fp16"),
        "The hidden states' type. Default: fp16 for fp16 weights, else bf16.",
        default="",
    )
    scale: str = column(
        scaling.parse_with_block32,
        "rowwise (per token) or block. Default: rowwise for 8-bit types.",
        default="",
    )
    preshuffle: bool | None = column(
        values.boolean,
        "The weights are preshuffled, as CK needs them. Default: on AMD GPUs.",
        default=None,
    )
    activation: str = column(
        values.one_of("silu", "gelu", "swiglu", "situv2"), "silu or gelu.", default="silu"
    )
    gated: bool = column(values.boolean, "Experts have a gate projection.", default=True)
    weight_first: bool = column(
        values.boolean, "Routing weights apply in the first stage.", default=False
    )
    ep: int = column(values.size, "GPUs that the experts are spread over.", default=1)
    routing: str = column(
        str,
        "skewed, uniform, or a file with a token count for each expert.",
        default="skewed",
        in_key=False,
    )

    def __post_init__(self) -> None:
        self._default("weight_dtype", self.dtype)
        self._default("out_dtype", "fp16" if self.dtype == "fp16" else "bf16")
        self._default("scale", scaling.usual(self.weight_dtype))
        if self.topk > self.experts:
            raise TuneError(f"topk={self.topk} is more than experts={self.experts}; lower it")

    def as_run(self, device: Device) -> Self:
        if self.preshuffle is None:
            return replace(self, preshuffle=device.architecture.vendor == "amd")
        return self

    def as_tuned(self, device: Device) -> Self:
        return self.as_run(device).resized(min(values.next_power_of_two(self.tokens), 2**30))

    @property
    def local_experts(self) -> int:
        return -(-self.experts // self.ep)

    @property
    def _expert_elements(self) -> int:
        return (3 if self.gated else 2) * self.model_dim * self.inter_dim

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.topk / self.ep * self._expert_elements

    @property
    def traffic_bytes(self) -> float:
        active = self.local_experts * (1 - (1 - self.topk / self.experts) ** self.tokens)
        weights = active * self._expert_elements * dtypes.BYTES[self.weight_dtype]
        return float(weights + 2 * self.tokens * self.model_dim * dtypes.BYTES[self.out_dtype])

    def require_fit(self, device: Device) -> None:
        super().require_fit(device)
        if self.scale == "block32":
            raise TuneError(f"{self}: no kernel of ours takes this scale; use rowwise or block")
        if self.scale == "block":
            scaling.require_whole_blocks(
                self, self.weight_dtype, model_dim=self.model_dim, inter_dim=self.inter_dim
            )

    def workload(self) -> "Workload":
        from tuner.ops.moe_workload import MoeWorkload

        return MoeWorkload(self)
