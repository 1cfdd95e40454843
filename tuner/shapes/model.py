"""Derives the shapes that one GPU runs in a decoder's forward pass, as a server calls them."""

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
from tuner.shapes import architectures, blocks
from tuner.shapes.architectures import (
    ModelArchitecture,
    architecture_of,
    class_defaults,
    unknown_fields,
)
from tuner.shapes.blocks import FROM_A_LOG, Calls, Layer
from tuner.shapes.config import ModelConfig
from tuner.shapes.quantisation import Quantisation
from tuner.shapes.routes import Router
from tuner.shapes.shape import ABSORBED, DEFAULT_OPS, MAX_SEQUENCES, Note, Options, Server, Shape
from tuner.shapes.unknown_models import check_against_transformers
from tuner.values import round_up

VOCABULARY_PADDING = 64

_DERIVED = {
    architectures.ATTENTION: blocks.attention,
    architectures.LATENT_ATTENTION: blocks.latent_attention,
    architectures.DELTA_NET: blocks.delta_net,
    architectures.MAMBA: blocks.mamba,
    architectures.MAMBA_2: blocks.mamba_2,
    architectures.DENSE: blocks.dense,
    architectures.EXPERTS: blocks.experts,
}
# In these layers M counts sequences, and not tokens.
_PER_SEQUENCE = ("lm_head", *ABSORBED)


class _LayerCall(NamedTuple):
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
        note: Is called with a message for each part that is left out, and each assumption.

    Raises:
        TuneError: If a field is missing or faulty, or the model cannot be split in this way.
    """
    config, architecture = _with_architecture(config, note)
    left_out: dict[tuple[str, str], None] = {}
    whole = _whole_model(config, architecture, options, tp)
    whole = replace(whole, leave_out=lambda part, reason: left_out.setdefault((part, reason)))
    calls = Counter(_forward(whole))
    if _fuses_by_default(config, options, calls):
        options = replace(options, fuse_shared=True)
        calls = Counter(_forward(replace(whole, options=options)))
    omissions = [
        f"{config.place}: left out {', '.join(part for part, _ in parts)}: {reason}"
        for reason, parts in grouped(left_out, lambda item: item[1]).items()
    ]
    if omissions and all(c.name == "lm_head" for c in calls if c.problem.op in DEFAULT_OPS):
        raise TuneError(omissions[-1])
    for text in (*omissions, *_assumptions(config)):
        note(f"{text}.")
    ops = options.ops or DEFAULT_OPS
    wanted = {call: count for call, count in calls.items() if call.problem.op in ops}
    router, sizes = Router(options, config), list(tokens)
    return [
        shape
        for same in grouped(wanted, lambda call: call.problem).values()
        for size in sizes
        for shape in _shapes_at(size, {call: wanted[call] for call in same}, router)
    ]


def _shapes_at(tokens: int, calls: dict[_LayerCall, int], router: Router) -> Iterator[Shape]:
    """Yields the calls at one batch size. Layers that make the same call become one shape."""
    running = (c for c in calls if tokens <= MAX_SEQUENCES or c.name not in _PER_SEQUENCE)
    by_route = grouped(running, lambda c: router.route(c.name, c.problem.resized(tokens * c.ranks)))
    for (problem, route), same in by_route.items():
        count, label = sum(calls[call] for call in same), "+".join(call.name for call in same)
        yield Shape(
            problem, count, label, route=route, batch=0 if problem.size == tokens else tokens
        )


def _whole_model(
    config: ModelConfig, architecture: ModelArchitecture, options: Options, tp: int
) -> Layer:
    """Returns the `Layer` from which every layer is derived, with the server's parallelism."""
    dp = options.dp
    # SGLang's --tp counts all GPUs, and vLLM's counts those of one rank.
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


def _fuses_by_default(config: ModelConfig, options: Options, calls: Iterable[_LayerCall]) -> bool:
    """Returns whether the server runs this model's shared experts in the MoE kernel unasked."""
    problems = {call.name: call.problem for call in calls}
    routed, shared = problems.get("experts"), problems.get("shared_down")
    if options.server is Server.SGLANG and isinstance(routed, Moe) and isinstance(shared, Gemm):
        return sglang.fuses_shared_experts(config.text("model_type"), routed, shared)
    return False


def _forward(whole: Layer) -> Iterator[_LayerCall]:
    config, architecture = whole.config, whole.architecture
    for index in range(architectures.layer_count(config)):
        layer = replace(
            whole, index=index, config=architectures.config_at(config, architecture, index)
        )
        for place, block in enumerate(architectures.blocks_at(layer.config, architecture, index)):
            yield _LayerCall(*_norm(layer, residual=index > 0 or place > 0))
            if block in (architectures.DENSE, architectures.EXPERTS):
                yield from _outside_attention(layer, _DERIVED[block])
            elif block in _DERIVED:
                yield from (_LayerCall(*call) for call in _DERIVED[block](layer))
            else:
                whole.leave_out(f"its {block.replace('_', ' ')}", FROM_A_LOG)
    yield _LayerCall(*_norm(whole, residual=True))
    if config.has("vocab_size"):
        yield from _outside_attention(whole, _lm_head)
    for encoder in ("vision", "audio"):
        if config.has(f"{encoder}_config"):
            whole.leave_out(f"its {encoder} encoder", FROM_A_LOG)


def _outside_attention(layer: Layer, derive: Callable[[Layer], Calls]) -> Iterator[_LayerCall]:
    """Yields the calls of an MLP or of `lm_head`, with the ranks whose tokens each one sees.

    Under DP attention, SGLang runs all of them on all ranks' tokens, and vLLM only the experts.
    """
    gathers_all = layer.options.server is Server.SGLANG
    for name, problem in derive(replace(layer, tp=layer.expert_gpus) if gathers_all else layer):
        is_gathered = gathers_all or isinstance(problem, Moe)
        yield _LayerCall(name, problem, layer.options.dp if is_gathered else 1)


def _lm_head(layer: Layer) -> Calls:
    # Pad the vocabulary as the servers do, and divide it over the GPUs, rounding up.
    share = -(-round_up(layer.config.size("vocab_size"), VOCABULARY_PADDING) // layer.tp)
    return layer.linear("lm_head", share, layer.hidden, bias=layer.architecture.lm_head_bias)


def _norm(layer: Layer, *, residual: bool) -> tuple[str, Problem]:
    is_centred = layer.config.has("layer_norm_eps", "layer_norm_epsilon")
    kind = "layer" if is_centred and not layer.config.has("rms_norm_eps") else "rms"
    return "norm", Norm(M=1, N=layer.hidden, dtype=layer.plain_dtype, norm=kind, residual=residual)


def _with_architecture(config: ModelConfig, note: Note) -> tuple[ModelConfig, ModelArchitecture]:
    """Returns the config with its class's defaults, and its architecture."""
    if known := architecture_of(config):
        return replace(config, defaults=class_defaults(config)), known
    checked = check_against_transformers(config, _unsplit_calls)
    note(
        f"{config.place}: model_type '{config.text('model_type')}' is unknown; its shapes match "
        "the weights of its model in `transformers`."
    )
    return checked


def _unsplit_calls(config: ModelConfig, architecture: ModelArchitecture) -> Calls:
    """Yields the calls of the whole model on one GPU, before any server pads them."""
    for call in _forward(_whole_model(config, architecture, Options(), tp=1)):
        yield call.name, call.problem


def _assumptions(config: ModelConfig) -> Iterable[str]:
    if architecture_of(config) and (fields := unknown_fields(config)):
        names = ", ".join(fields)
        yield f"{config.place}: took no account of {names}; check the shapes with `tune record`"
