"""The shapes that one GPU runs in a decoder's forward pass, fused as vLLM and SGLang fuse them."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops import scaling
from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.ops.problem import Problem
from tuner.shapes.blocks import ATTENTION, DENSE, EXPERT_COUNT, EXPERTS, blocks
from tuner.shapes.config import Config
from tuner.shapes.quantisation import Precision, Quantisation
from tuner.shapes.shape import DEFAULT_OPS, DEFAULT_TOKENS, Note, Options, Shape

MAX_LAYERS = 2000
# Logits are computed for each sequence, not each token, and servers batch no more sequences.
MAX_SEQUENCES = 1024
VOCABULARY_PADDING = 64
MXFP4_EXPERT_PADDING = 256

_TOPK = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")
_SHARED_COUNT = (
    *("n_shared_experts", "num_shared_experts"),
    *("num_shared_expert", "moe_num_shared_experts"),
)
_SHARED_WIDTH = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    "shared_intermediate_size",
)
_EXPERT_MODULES = (
    *(f"{block}.experts.0.down_proj" for block in ("mlp", "block_sparse_moe", "feed_forward")),
    "block_sparse_moe.experts.0.w2",
)
_LATENT_WIDTH = ("routed_expert_hidden_size", "moe_latent_size")
_ACTIVATIONS = {"": "silu", "swish": "silu", "swigluoai": "swiglu", "situ": "situv2"}
_UNGATED_MODELS = ("gpt_neox", "gpt_bigcode", "nemotron", "nemotron_h", "phi", "starcoder2")
_QKV_BIAS_MODELS = ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl")

Calls = Iterator[tuple[str, Problem]]
"""A name and a problem, of size 1, for each kernel call."""


def model_shapes(config: Config, options: Options, note: Note) -> list[Shape]:
    calls: Counter[Problem] = Counter()
    names: dict[Problem, dict[str, None]] = defaultdict(dict)
    model = _Model(config, options)
    for name, problem in model.forward():
        if problem.op in (options.ops or DEFAULT_OPS):
            calls[problem] += 1
            names[problem][name] = None
    for part in model.left_out:
        note(f"{config.place}: left out {part}.")
    return [
        Shape(problem.resized(size), count, "+".join(names[problem]))
        for problem, count in calls.items()
        for size in options.tokens or DEFAULT_TOKENS
        if size <= MAX_SEQUENCES or [*names[problem]] != ["lm_head"]
    ]


class _Model:
    def __init__(self, config: Config, options: Options) -> None:
        self.config = config
        self.options = options
        self.hidden = config.size("hidden_size")
        self.types = Quantisation(config, options)
        self.left_out: dict[str, None] = {}

    def forward(self) -> Calls:
        config = self.config
        layers = config.size("num_hidden_layers")
        if layers > MAX_LAYERS:
            raise TuneError(f"{config.place} has {layers} layers; the limit is {MAX_LAYERS}")
        derived = {
            ATTENTION: self._latent_attention if config.has("kv_lora_rank") else self._attention,
            DENSE: self._dense,
            EXPERTS: self._experts,
        }
        for layer in range(layers):
            for place, block in enumerate(blocks(config, layer)):
                yield self._norm(residual=layer > 0 or place > 0)
                if block in derived:
                    yield from derived[block](layer)
                else:
                    self._leave_out(f"its {block} projections, which a server's log shows")
        yield self._norm(residual=True)
        if config.has("vocab_size"):
            padded = _round_up(config.size("vocab_size"), VOCABULARY_PADDING)
            yield self._gemm("lm_head", -(-padded // self.options.tp), self.hidden)

    def _leave_out(self, part: str) -> None:
        self.left_out[part] = None

    def _norm(self, *, residual: bool) -> tuple[str, Problem]:
        is_centred = self.config.has("layer_norm_eps", "layer_norm_epsilon")
        kind = "layer" if is_centred and not self.config.has("rms_norm_eps") else "rms"
        dtype = self.types.plain.dtype
        return "norm", Norm(M=1, N=self.hidden, dtype=dtype, norm=kind, residual=residual)

    def _attention(self, layer: int) -> Calls:
        config, tp = self.config, self.options.tp
        all_heads = config.size("num_attention_heads")
        head_dim = config.size("head_dim", default=max(1, self.hidden // all_heads))
        heads = self._shard("num_attention_heads", all_heads, tp)
        all_kv_heads = config.size("num_key_value_heads", default=all_heads)
        # With fewer key-value heads than GPUs, each GPU holds a copy of one.
        is_copied = tp % all_kv_heads == 0
        kv_heads = 1 if is_copied else self._shard("num_key_value_heads", all_kv_heads, tp)
        queries = heads * (2 if config.flag("attn_output_gate") else 1)
        is_qwen2 = config.text("model_type").removesuffix("_text") in _QKV_BIAS_MODELS
        bias = config.flag("qkv_bias", "attention_bias", "use_bias", default=is_qwen2)
        types = self.types.of(layer, "self_attn.q_proj", "self_attn.qkv_proj")
        yield self._gemm("qkv", (queries + 2 * kv_heads) * head_dim, self.hidden, types, bias)
        if "attention" in self.options.ops:
            yield "attention", self._prefill(heads, kv_heads, head_dim)
        yield self._gemm("o", self.hidden, heads * head_dim, self._types(layer, "o_proj"))

    def _prefill(self, heads: int, kv_heads: int, head_dim: int) -> Attention:
        dtype = self.types.plain.dtype
        return Attention(
            batch=1,
            seq=1,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            causal=True,
        )

    def _latent_attention(self, layer: int) -> Calls:
        size = self.config.size
        if "attention" in self.options.ops:
            self._leave_out("its attention, whose keys and values differ in size")
        heads = self._shard("num_attention_heads", size("num_attention_heads"), self.options.tp)
        nope, rope, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
        q_rank, kv_rank = size("q_lora_rank", default=0), size("kv_lora_rank")
        for name, module, n, k in (
            # Every GPU computes the whole of both low-rank projections, in one product.
            ("qkv_a", "kv_a_proj_with_mqa", q_rank + kv_rank + rope, self.hidden),
            ("q_b", "q_b_proj" if q_rank else "q_proj", heads * (nope + rope), q_rank),
            ("kv_b", "kv_b_proj", heads * (nope + value), kv_rank),
            ("o", "o_proj", self.hidden, heads * value),
        ):
            yield self._gemm(name, n, k or self.hidden, self._types(layer, module))

    def _dense(self, layer: int) -> Calls:
        field = self._width_field("intermediate_size_mlp", "dense_intermediate_size")
        yield from self._mlp(layer, "", field, self.config.size(field), "mlp", "feed_forward")

    def _width_field(self, *special: str) -> str:
        return self.config.name_of(*special) if self.config.has(*special) else "intermediate_size"

    def _mlp(self, layer: int, prefix: str, field: str, width: int, *modules: str) -> Calls:
        up, down = (
            self.types.of(layer, *(f"{module}.{name}" for module in modules for name in names))
            for names in (("up_proj", "gate_up_proj"), ("down_proj",))
        )
        width = self._shard(field, width, self.options.tp, down)
        is_gated = self.config.text("model_type") not in _UNGATED_MODELS
        name, n = ("gate_up", 2 * width) if is_gated else ("up", width)
        bias = self.config.flag("mlp_bias", "use_bias")
        yield self._gemm(prefix + name, n, self.hidden, up, bias)
        yield self._gemm(prefix + "down", self.hidden, width, down)

    def _experts(self, layer: int) -> Calls:
        config = self.config
        field = self._width_field("moe_intermediate_size")
        width, model_type = config.size(field), config.text("model_type")
        shared = config.size(*_SHARED_COUNT, default=int(model_type.startswith("llama4")))
        shared_width = config.size(*_SHARED_WIDTH, default=width * shared)
        fused = shared_width // width if self.options.fuse_shared else 0
        if self.options.fuse_shared and shared_width % width:
            raise TuneError(
                f"{config.place}: a shared expert of {shared_width} cannot be fused with "
                f"experts of {width}; drop --fuse-shared"
            )
        has_bias = model_type == "gpt_oss"
        yield self._gemm("router", config.size(*EXPERT_COUNT), self.hidden, bias=has_bias)
        if config.has(*_LATENT_WIDTH):
            self._leave_out("the projections around its experts, which a server's log shows")
        if (activation := self._activation()) in ("silu", "gelu", "swiglu", "situv2"):
            yield "experts", self._moe(layer, field, fused, activation)
        else:
            self._leave_out(f"its experts, since no kernel has their activation, {activation}")
        if shared_width and not fused:
            modules = ("mlp.shared_experts", "mlp.shared_expert", "feed_forward.shared_expert")
            yield from self._mlp(layer, "shared_", field, shared_width, *modules)

    def _activation(self) -> str:
        if self.config.text("model_type") == "gpt_oss":
            return "swiglu"
        name = self.config.text("mlp_hidden_act", "hidden_act", "hidden_activation")
        return "gelu" if "gelu" in name else _ACTIVATIONS.get(name, name)

    def _moe(self, layer: int, field: str, fused: int, activation: str) -> Moe:
        config, tp, ep = self.config, self.options.tp, self.options.ep
        experts, model_type = config.size(*EXPERT_COUNT), config.text("model_type")
        if (tp % ep and ep % tp) or experts % ep:
            raise TuneError(
                f"--ep {ep} does not fit --tp {tp} and {experts} experts; choose one that "
                "divides the experts, and is a divisor or a multiple of --tp"
            )
        types = self.types.of(layer, *_EXPERT_MODULES)
        if config.text("expert_dtype") == "fp4" and types == Precision("fp8", "block"):
            types = Precision("fp8", "block", "fp4")
        width = self._shard(field, config.size(field), max(1, tp // ep), types)
        padding = MXFP4_EXPERT_PADDING if types.weight_dtype else 1
        return Moe(
            tokens=1,
            model_dim=_round_up(config.size(*_LATENT_WIDTH, default=self.hidden), padding),
            inter_dim=_round_up(width, padding),
            experts=experts + fused * ep,  # each GPU holds its own copy of a shared expert
            topk=config.size(*_TOPK) + fused,
            dtype=types.dtype,
            weight_dtype=types.weight_dtype,
            out_dtype=self.types.plain.dtype,
            scale=types.scale,
            preshuffle=self.options.preshuffle,
            activation=activation,
            weight_first=model_type.startswith("llama4"),
            ep=ep,
        )

    def _types(self, layer: int, projection: str) -> Precision:
        return self.types.of(layer, f"self_attn.{projection}")

    def _gemm(
        self, name: str, n: int, k: int, types: Precision | None = None, bias: bool = False
    ) -> tuple[str, Problem]:
        if types is None or types.weight_dtype:
            types = self.types.plain
        return name, Gemm(
            M=1,
            N=n,
            K=k,
            dtype=types.dtype,
            out_dtype=self.types.plain.dtype,
            scale=types.scale,
            preshuffle=bool(self.options.preshuffle) and dtypes.is_quantised(types.dtype),
            bias=bias and types.scale != "block",  # block-scale kernels leave it to the caller
        )

    def _shard(self, field: str, size: int, gpus: int, types: Precision | None = None) -> int:
        is_blocked = types and types.scale == "block" and not types.weight_dtype
        block = scaling.block_size(types.dtype) if types and is_blocked else 1
        if size % (gpus * block):
            parts = f"whole scale blocks of {block}" if is_blocked else "equal parts"
            remedy = ", or spread the experts with --ep" if field.startswith("moe") else ""
            raise TuneError(
                f"{self.config.place}: {field} is {size}, which {gpus} GPUs cannot split into "
                f"{parts}; choose another --tp{remedy}"
            )
        return size // gpus


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
