"""The products of the blocks that mix tokens: attention, gated delta nets and Mamba."""

from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.shapes.blocks import MAMBA_2_HEADS
from tuner.shapes.layer import Calls, Layer
from tuner.shapes.shape import ABSORBED, EXPANDED, Server

FROM_A_LOG = "a server's log or a profiler trace shows these shapes"


def attention(layer: Layer) -> Calls:
    config, hidden, traits = layer.config, layer.hidden, layer.architecture
    all_heads = config.size("num_attention_heads")
    key_dim = config.size("head_dim", "attention_head_dim", default=max(1, hidden // all_heads))
    value_dim = config.size("v_head_dim", default=key_dim)
    heads = layer.shard("num_attention_heads")
    all_kv_heads = config.size("num_key_value_heads", default=all_heads)
    kv_heads = layer.shard_or_copy("num_key_value_heads", all_kv_heads)
    queries = heads * (2 if config.flag("attn_output_gate") else 1)
    width = (queries + kv_heads) * key_dim + kv_heads * value_dim
    modules = _modules("q_proj", "qkv_proj")
    yield from layer.linear("qkv", width, hidden, *modules, bias=traits.qkv_bias)
    if gating := config.text("gating"):
        gates = heads * (1 if gating in ("true", "per-head") else key_dim)
        yield from layer.linear("attention_gate", gates, hidden, *_modules("g_proj"))
    if config.has("sparse_attention_config", "index_n_heads"):
        layer.leave_out("its indexer", FROM_A_LOG)
    if key_dim == value_dim:
        prefill = Attention(
            batch=1,
            seq=1,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=key_dim,
            dtype=layer.plain_dtype,
            causal=True,
        )
        yield "attention", prefill
    else:
        _leave_out_attention(layer)
    yield from _output(layer, heads * value_dim)


def latent_attention(layer: Layer) -> Calls:
    """Multi-head latent attention (MLA), with DeepSeek-V3.2's indexer if the model has one."""
    size, hidden, bias = layer.config.size, layer.hidden, layer.architecture.qkv_bias
    heads = layer.shard("num_attention_heads")
    nope, rope, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
    q_rank, kv_rank = size("q_lora_rank", default=0), size("kv_lora_rank")
    # Every GPU computes the whole of both low-rank projections, in one product.
    down = _modules("kv_a_proj_with_mqa")
    yield from layer.linear("qkv_a", q_rank + kv_rank + rope, hidden, *down, bias=bias)
    up = _modules("q_b_proj" if q_rank else "q_proj")
    yield from layer.linear("q_b", heads * (nope + rope), q_rank or hidden, *up)
    yield from layer.linear(EXPANDED, heads * (nope + value), kv_rank, *_modules("kv_b_proj"))
    # Decoding leaves the cache latent, and applies each head's part of kv_b, in 16 bits, to its
    # query and its result instead.
    for name, (n, k) in zip(ABSORBED, ((kv_rank, nope), (value, kv_rank)), strict=True):
        yield name, Gemm(B=heads, M=1, N=n, K=k, dtype=layer.plain_dtype)
    if layer.config.has("index_n_heads") and _has_own_indexer(layer):
        yield from _indexer(layer, q_rank or hidden)
    if layer.config.flag("mla_use_output_gate"):
        yield from layer.linear("attention_gate", heads * value, hidden, *_modules("g_proj"))
    _leave_out_attention(layer)
    yield from _output(layer, heads * value)


def delta_net(layer: Layer) -> Calls:
    """Qwen3-Next's and Qwen3.5's linear attention."""
    size, hidden = layer.config.size, layer.hidden
    keys = layer.shard("linear_num_key_heads") * size("linear_key_head_dim")
    value_heads = layer.shard("linear_num_value_heads")
    values = value_heads * size("linear_value_head_dim")
    qkvz, ba = (
        [f"linear_attn.in_proj_{part}" for part in parts] for parts in (("qkvz", "z"), ("ba", "b"))
    )
    yield from layer.linear("linear_qkvz", 2 * (keys + values), hidden, *qkvz)
    yield from layer.linear("linear_ba", 2 * value_heads, hidden, *ba)
    yield from layer.linear("linear_out", hidden, values, "linear_attn.out_proj")


def mamba(layer: Layer) -> Calls:
    size, hidden, bias = layer.config.size, layer.hidden, "mamba_proj_bias"
    inner, rank = layer.shard("hidden_size") * size("mamba_expand"), size("mamba_dt_rank")
    yield from layer.linear("mamba_in", 2 * inner, hidden, "mamba.in_proj", bias=bias)
    yield from layer.linear("mamba_x", rank + 2 * size("mamba_d_state"), inner, "mamba.x_proj")
    yield from layer.linear("mamba_dt", inner, rank, "mamba.dt_proj")  # the scan adds its bias
    yield from layer.reduced_linear("mamba_out", hidden, inner, "mamba.out_proj", bias=bias)


def mamba_2(layer: Layer) -> Calls:
    config, hidden = layer.config, layer.hidden
    heads = layer.shard(config.name_of(*MAMBA_2_HEADS))
    inner = heads * config.size("mamba_d_head", "mamba_head_dim")
    field = config.name_of("mamba_n_groups", "n_groups")
    groups = layer.shard_or_copy(field, config.size(field))
    width = 2 * inner + 2 * groups * config.size("mamba_d_state", "ssm_state_size") + heads
    bias = config.name_of("use_bias", "mamba_proj_bias")
    out_bias = config.name_of("projectors_bias", bias)
    first, last = (
        [f"{block}.{name}" for block in ("mamba", "mixer")] for name in ("in_proj", "out_proj")
    )
    yield from layer.linear("mamba_in", width, hidden, *first, bias=bias)
    yield from layer.reduced_linear("mamba_out", hidden, inner, *last, bias=out_bias)


def _indexer(layer: Layer, q_rank: int) -> Calls:
    """Every GPU holds the whole of it."""
    heads, dim = layer.config.size("index_n_heads"), layer.config.size("index_head_dim")
    yield from layer.linear("indexer_q", heads * dim, q_rank, *_modules("indexer.wq_b"))
    if layer.options.server is Server.VLLM:
        yield from layer.linear("indexer_k_weights", dim + heads, layer.hidden)
    else:
        yield from layer.linear("indexer_k", dim, layer.hidden, *_modules("indexer.wk"))
        yield from layer.linear("indexer_weights", heads, layer.hidden)


def _has_own_indexer(layer: Layer) -> bool:
    """Some layers reuse the tokens that an earlier one picked."""
    config, index = layer.config, layer.index
    pattern = config.text("index_topk_pattern")
    kinds = config.items("indexer_types") or [letter.replace("s", "shared") for letter in pattern]
    offset = config.size("index_skip_topk_offset", default=2)
    if index < len(kinds):
        return bool(kinds[index] != "shared")
    return max(index - offset + 1, 0) % config.size("index_topk_freq", default=1) == 0


def _output(layer: Layer, k: int) -> Calls:
    bias = layer.architecture.o_bias
    return layer.reduced_linear("o", layer.hidden, k, *_modules("o_proj"), bias=bias)


def _leave_out_attention(layer: Layer) -> None:
    if "attention" in layer.options.ops:
        layer.leave_out("its attention", "the keys and values differ in size")


def _modules(*names: str) -> list[str]:
    return [f"{block}.{name}" for block in ("self_attn", "mixer") for name in names]
