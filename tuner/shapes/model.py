"""The shapes that one GPU runs in a decoder's forward pass, fused as vLLM and SGLang fuse them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tuner.devices import CARDS
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.ops.problem import Problem
from tuner.shapes import architectures, blocks
from tuner.shapes.architectures import Architecture, architecture_of, class_defaults, unknown_fields
from tuner.shapes.blocks import FROM_A_LOG, Calls, Layer
from tuner.shapes.config import Config
from tuner.shapes.quantisation import Quantisation
from tuner.shapes.shape import ABSORBED, DEFAULT_OPS, MAX_SEQUENCES, Note, Options, Shape
from tuner.shapes.unknown_models import check_against_transformers
from tuner.values import round_up

VOCABULARY_PADDING = 64
# From this many tokens on, AITER quantises the activations that meet MXFP4 weights.
MIN_QUANTISED_TOKENS = 256

_DERIVED = {
    architectures.ATTENTION: blocks.attention,
    architectures.LATENT_ATTENTION: blocks.latent_attention,
    architectures.DELTA_NET: blocks.delta_net,
    architectures.MAMBA: blocks.mamba,
    architectures.MAMBA_2: blocks.mamba_2,
    architectures.DENSE: blocks.dense,
    architectures.EXPERTS: blocks.experts,
}
# These have a row for each sequence, and not for each token.
_PER_SEQUENCE = ("lm_head", *ABSORBED)


def model_shapes(
    config: Config, options: Options, tp: int, tokens: Iterable[int], note: Note
) -> list[Shape]:
    """Derives a model's shapes.

    Args:
        config: The model's.
        options: The server, the GPU, the ops to keep and the types.
        tp: GPUs that each layer is split over.
        tokens: The batch sizes to give each shape at.
        note: Is told of every part that is left out, and of whatever had to be assumed.

    Raises:
        TuneError: If a field is missing or faulty, or the model cannot be split in this way.
    """
    config, architecture = _with_architecture(config, note)
    left_out: dict[tuple[str, str], None] = {}
    whole = Layer(
        index=0,
        config=config,
        architecture=architecture,
        quantisation=Quantisation(config, options, architecture.modules),
        options=options,
        tp=tp,
        leave_out=lambda part, reason: left_out.setdefault((part, reason)),
    )
    calls = Counter(_forward(whole))
    omissions = [
        f"{config.place}: left out {', '.join(part for part, _ in parts)}: {reason}"
        for reason, parts in grouped(left_out, lambda item: item[1]).items()
    ]
    if omissions and all(name == "lm_head" for name, p in calls if p.op in DEFAULT_OPS):
        raise TuneError(omissions[-1])
    for text in (*omissions, *_assumptions(config)):
        note(f"{text}.")
    wanted = (call for call in calls if call[1].op in (options.ops or DEFAULT_OPS))
    return [
        Shape(_served(problem, size, options), sum(map(calls.__getitem__, run)), _label(run))
        for problem, same in grouped(wanted, lambda call: call[1]).items()
        for size in tokens
        if (run := [c for c in same if size <= MAX_SEQUENCES or c[0] not in _PER_SEQUENCE])
    ]


def with_activations(moe: Moe, options: Options) -> Moe:
    """With the type that AITER's `fused_moe` gives the activations for this batch and GPU.

    Only MXFP4 weights leave it a choice. `moe` has the type that the checkpoint asks for.
    """
    if not moe.scheme.has_mxfp4_weights:
        return moe
    is_native = options.device().architecture.has_microscaling
    is_small = moe.tokens < MIN_QUANTISED_TOKENS
    if moe.activation == "situv2":
        dtype = moe.out_dtype
    elif moe.scheme.has_mxfp4_activations:
        dtype = moe.out_dtype if moe.activation == "swiglu" and is_small else moe.dtype
    else:
        dtype = "fp8" if is_native and (moe.dtype == "fp8" or not is_small) else moe.out_dtype
    return replace(moe, dtype=dtype)


def _forward(whole: Layer) -> Calls:
    config, architecture = whole.config, whole.architecture
    for index in range(architectures.layer_count(config)):
        layer = replace(
            whole, index=index, config=architectures.config_at(config, architecture, index)
        )
        for place, block in enumerate(architectures.blocks_at(layer.config, architecture, index)):
            yield _norm(layer, residual=index > 0 or place > 0)
            if block in _DERIVED:
                yield from _DERIVED[block](layer)
            else:
                whole.leave_out(f"its {block.replace('_', ' ')}", FROM_A_LOG)
    yield _norm(whole, residual=True)
    if config.has("vocab_size"):
        share = -(-round_up(config.size("vocab_size"), VOCABULARY_PADDING) // whole.tp)
        yield from whole.linear("lm_head", share, whole.hidden, bias=architecture.lm_head_bias)
    for encoder in ("vision", "audio"):
        if config.has(f"{encoder}_config"):
            whole.leave_out(f"its {encoder} encoder", FROM_A_LOG)


def _norm(layer: Layer, *, residual: bool) -> tuple[str, Problem]:
    is_centred = layer.config.has("layer_norm_eps", "layer_norm_epsilon")
    kind = "layer" if is_centred and not layer.config.has("rms_norm_eps") else "rms"
    return "norm", Norm(M=1, N=layer.hidden, dtype=layer.plain_dtype, norm=kind, residual=residual)


def _with_architecture(config: Config, note: Note) -> tuple[Config, Architecture]:
    """Returns the config with its class's defaults, and its architecture."""
    if known := architecture_of(config):
        return replace(config, defaults=class_defaults(config)), known
    checked = check_against_transformers(config, _unsplit_calls)
    note(
        f"{config.place}: model_type '{config.text('model_type')}' is unknown; its shapes match "
        "the weights of its model in `transformers`."
    )
    return checked


def _unsplit_calls(config: Config, architecture: Architecture) -> Calls:
    """Yields the calls of the whole model on one GPU, for which no server pads anything."""
    options = Options(device=lambda: CARDS["h100"])
    whole = Layer(
        index=0,
        config=config,
        architecture=architecture,
        quantisation=Quantisation(config, options, architecture.modules),
        options=options,
        tp=1,
        leave_out=lambda *_: None,
    )
    return _forward(whole)


def _assumptions(config: Config) -> Iterable[str]:
    if architecture_of(config) and (fields := unknown_fields(config)):
        names = ", ".join(fields)
        yield f"{config.place}: took no account of {names}; check the shapes with `tune record`"


def _served(problem: Problem, size: int, options: Options) -> Problem:
    problem = problem.resized(size)
    return with_activations(problem, options) if isinstance(problem, Moe) else problem


def _label(calls: Iterable[tuple[str, Problem]]) -> str:
    return "+".join(name for name, _ in calls)
