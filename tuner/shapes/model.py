"""Derives the shapes that one GPU runs in a model's forward pass, from the model's config.

`model_shapes` walks the layers, and `blocks.py` gives the calls of each block, such as attention or
the MLP. If the user names a server, each call also gets its route: the op that the server uses.

Under data-parallel (DP) attention, each of `dp` ranks runs attention on a separate batch. The
experts then see the tokens of all ranks together.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.ops.problem import Problem
from tuner.servers import sglang
from tuner.servers.route import Route
from tuner.shapes import architectures, blocks
from tuner.shapes.architectures import (
    ModelArchitecture,
    architecture_of,
    class_defaults,
    unknown_fields,
)
from tuner.shapes.blocks import USE_TUNE_RECORD, Calls, Layer
from tuner.shapes.config import ModelConfig
from tuner.shapes.quantisation import Quantisation
from tuner.shapes.routes import Router
from tuner.shapes.shape import (
    DEFAULT_OPS,
    MAX_SEQUENCES,
    MLA_DECODE_LAYERS,
    Note,
    Options,
    Server,
    Shape,
)
from tuner.shapes.unknown_models import check_against_transformers
from tuner.values import round_up

VOCABULARY_PADDING = 64

_CALLS_OF_BLOCK = {
    architectures.ATTENTION: blocks.attention,
    architectures.LATENT_ATTENTION: blocks.latent_attention,
    architectures.DELTA_NET: blocks.delta_net,
    architectures.MAMBA: blocks.mamba,
    architectures.MAMBA_2: blocks.mamba_2,
    architectures.DENSE: blocks.dense,
    architectures.EXPERTS: blocks.experts,
}
# In these layers M counts sequences, and not tokens. `MLA_DECODE_LAYERS` are MLA's GEMMs for
# decoding.
_PER_SEQUENCE = ("lm_head", *MLA_DECODE_LAYERS)


class _LayerCall(NamedTuple):
    """One call in a forward pass. `_shapes_at` later gives its problem a batch size."""

    name: str
    problem: Problem
    ranks: int = 1
    """How many ranks of DP attention bring their tokens to the call."""


def model_shapes(
    config: ModelConfig, options: Options, tp: int, tokens: Iterable[int], note: Note
) -> list[Shape]:
    """Returns a model's shapes, with their routes if the options name a server.

    Args:
        config: The model's config.
        options: The server, the GPU, the ops to keep and the types.
        tp: The tensor-parallel size, as the server's own flag gives it.
        tokens: The batch sizes of one rank. Each shape is returned at each of them.
        note: Receives a message for each part of the model that is left out, and each assumption.

    Raises:
        TuneError: If a field is missing or faulty, or the model cannot be split in this way.
    """
    config, architecture = _with_architecture(config, note)
    left_out: dict[str, list[str]] = {}  # the parts of the model that get no shape, by reason

    def leave_out(part: str, reason: str) -> None:
        parts = left_out.setdefault(reason, [])
        if part not in parts:
            parts.append(part)

    template = replace(_layer_template(config, architecture, options, tp), leave_out=leave_out)
    call_counts = Counter(_forward_pass(template))
    # Whether the server fuses the shared experts into the MoE kernel depends on their shapes, so it
    # is known only after a first pass. Fusing changes the calls, which are then derived again.
    if _fuses_shared_experts(config, options, call_counts):
        options = replace(options, fuse_shared=True)
        call_counts = Counter(_forward_pass(replace(template, options=options)))

    omissions = [
        f"{config.place}: left out {', '.join(parts)}: {reason}"
        for reason, parts in left_out.items()
    ]
    gemm_and_moe_names = {call.name for call in call_counts if call.problem.op in DEFAULT_OPS}
    # With at most `lm_head` left, there is nothing useful to tune.
    if omissions and gemm_and_moe_names <= {"lm_head"}:
        raise TuneError(omissions[-1])
    for text in (*omissions, *_unknown_field_notes(config)):
        note(f"{text}.")

    wanted_ops = options.ops or DEFAULT_OPS
    wanted_calls = [call for call in call_counts if call.problem.op in wanted_ops]
    router, sizes = Router(options, config), list(tokens)
    shapes: list[Shape] = []
    for calls in grouped(wanted_calls, lambda call: call.problem).values():
        for size in sizes:
            shapes += _shapes_at(size, calls, call_counts, router)
    return shapes


def _shapes_at(
    tokens: int, calls: list[_LayerCall], call_counts: Counter[_LayerCall], router: Router
) -> Iterator[Shape]:
    """Yields the calls' shapes at a batch size. Calls with equal problems and routes are merged."""
    if tokens > MAX_SEQUENCES:  # a layer whose M counts sequences never reaches this size
        calls = [call for call in calls if call.name not in _PER_SEQUENCE]

    def problem_and_route(call: _LayerCall) -> tuple[Problem, Route | None]:
        return router.route(call.name, call.problem.resized(tokens * call.ranks))

    for (problem, route), equal_calls in grouped(calls, problem_and_route).items():
        count = sum(call_counts[call] for call in equal_calls)
        label = "+".join(call.name for call in equal_calls)
        # `batch` is set only if padding or other ranks make the call's size differ from `tokens`.
        batch = 0 if problem.size == tokens else tokens
        yield Shape(problem, count, label, route=route, batch=batch)


def _layer_template(
    config: ModelConfig, architecture: ModelArchitecture, options: Options, tp: int
) -> Layer:
    """Returns layer 0 with the server's parallelism. The other layers are altered copies of it."""
    dp = options.dp
    # A `Layer`'s `tp` counts the GPUs of one DP rank, as vLLM's --tp does. SGLang's --tp counts the
    # GPUs of all ranks, so its `--tp 8 --dp 2` gives a `tp` of 4.
    if options.server is Server.SGLANG and tp > 1:
        if tp % dp:
            raise TuneError(
                f"--dp {dp} does not divide --tp {tp}, which for SGLang is all its GPUs"
            )
        tp //= dp
    return Layer(
        index=0,
        config=config,
        architecture=architecture,
        quantisation=Quantisation(config, options, architecture.modules),
        options=options,
        tp=tp,
        expert_gpus=tp * dp,
        leave_out=lambda *_: None,
    )


def _fuses_shared_experts(
    config: ModelConfig, options: Options, calls: Iterable[_LayerCall]
) -> bool:
    """Returns whether the server runs this model's shared experts in the MoE kernel by default."""
    problems = {call.name: call.problem for call in calls}
    routed, shared = problems.get("experts"), problems.get("shared_down")
    if options.server is Server.SGLANG and isinstance(routed, Moe) and isinstance(shared, Gemm):
        return sglang.fuses_shared_experts(config.text("model_type"), routed, shared)
    return False


def _forward_pass(template: Layer) -> Iterator[_LayerCall]:
    """Yields every call of one forward pass, in order."""
    config, architecture = template.config, template.architecture
    for index in range(architectures.layer_count(config)):
        layer_config = architectures.config_at(config, architecture, index)
        layer = replace(template, index=index, config=layer_config)
        layer_blocks = architectures.blocks_at(layer_config, architecture, index)
        for position, block in enumerate(layer_blocks):
            # A norm precedes each block. Every norm but the model's first also adds the residual.
            yield _norm(layer, residual=index > 0 or position > 0)
            if block in (architectures.DENSE, architectures.EXPERTS):
                yield from _calls_outside_attention(layer, _CALLS_OF_BLOCK[block])
            elif block in _CALLS_OF_BLOCK:
                for name, problem in _CALLS_OF_BLOCK[block](layer):
                    yield _LayerCall(name, problem)
            else:
                template.leave_out(f"its {block.replace('_', ' ')}", USE_TUNE_RECORD)
    yield _norm(template, residual=True)
    if config.has("vocab_size"):
        yield from _calls_outside_attention(template, _lm_head)
    for encoder in ("vision", "audio"):
        if config.has(f"{encoder}_config"):
            template.leave_out(f"its {encoder} encoder", USE_TUNE_RECORD)


def _calls_outside_attention(
    layer: Layer, derive: Callable[[Layer], Calls]
) -> Iterator[_LayerCall]:
    """Yields the calls of an MLP or of `lm_head`, with how many ranks' tokens each call sees.

    Under DP attention, SGLang gathers all ranks' tokens for each of these calls, and splits the
    weights over all GPUs. vLLM does so only for the routed experts.
    """
    gathers_all = layer.options.server is Server.SGLANG
    if gathers_all:
        layer = replace(layer, tp=layer.expert_gpus)  # the GPUs of all ranks
    for name, problem in derive(layer):
        is_gathered = gathers_all or isinstance(problem, Moe)
        yield _LayerCall(name, problem, layer.options.dp if is_gathered else 1)


def _lm_head(layer: Layer) -> Calls:
    # Pad the vocabulary as the servers do, and divide it over the GPUs, rounding up.
    vocabulary = round_up(layer.config.size("vocab_size"), VOCABULARY_PADDING)
    n_per_gpu = -(-vocabulary // layer.tp)
    return layer.linear("lm_head", n_per_gpu, layer.hidden, bias=layer.architecture.lm_head_bias)


def _norm(layer: Layer, *, residual: bool) -> _LayerCall:
    # The name of the config's epsilon tells LayerNorm from RMSNorm.
    has_layer_norm_eps = layer.config.has("layer_norm_eps", "layer_norm_epsilon")
    kind = "layer" if has_layer_norm_eps and not layer.config.has("rms_norm_eps") else "rms"
    norm = Norm(M=1, N=layer.hidden, dtype=layer.plain_dtype, norm=kind, residual=residual)
    return _LayerCall("norm", norm)


def _with_architecture(config: ModelConfig, note: Note) -> tuple[ModelConfig, ModelArchitecture]:
    """Returns the config with the defaults that `transformers` gives it, and its architecture.

    An architecture is a set of traits, such as which projections have a bias. For an unknown
    `model_type`, it is the known architecture whose weights match the model in `transformers`.
    """
    if known := architecture_of(config):
        return replace(config, defaults=class_defaults(config)), known
    checked = check_against_transformers(config, _unsplit_calls)
    note(
        f"{config.place}: model_type '{config.text('model_type')}' is unknown; its shapes match "
        "the weights of its model in `transformers`."
    )
    return checked


def _unsplit_calls(config: ModelConfig, architecture: ModelArchitecture) -> Calls:
    """Yields the calls of the whole model on one GPU, without any server's padding."""
    for call in _forward_pass(_layer_template(config, architecture, Options(), tp=1)):
        yield call.name, call.problem


def _unknown_field_notes(config: ModelConfig) -> Iterable[str]:
    """Yields a warning if the config has fields that were never read, but may change a shape."""
    if not architecture_of(config):  # an unknown model is checked against `transformers` instead
        return
    if fields := unknown_fields(config):
        names = ", ".join(fields)
        yield f"{config.place}: took no account of {names}; check the shapes with `tune record`"
