"""Uses `transformers` to check the shapes of a model whose `model_type` we do not know.

Reading an unknown config as if it were Llama's gives wrong shapes for most new models. So
`transformers` builds the real model on torch's meta device, and that model is the reference. We
then derive the model's GEMMs and MoE layers under each architecture that we know, and accept an
architecture only if the sizes of its weights are exactly the reference's. An architecture is a set
of traits, such as which projections have a bias. `model.py` calls this check.
"""

import contextlib
import importlib.util
import json
import logging
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import TuneError
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.shapes.architectures import ModelArchitecture, layer_count, plain_architectures
from tuner.shapes.config import CONFIG_FILE, ModelConfig
from tuner.shapes.shape import MLA_DECODE_LAYERS

UNKNOWN_MODEL = "unknown-model"
MAX_NAMED_WEIGHTS = 3  # an error lists this many of the weights that differ

# vLLM runs the modules in each group as one GEMM.
_FUSED_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_GROUP_OF_MODULE = {module: group for group in _FUSED_GROUPS for module in group}
_NOT_A_GEMM_WEIGHT = re.compile(r"conv1d|A_log|norm|bias$")
# These config fields are not passed to `transformers`. They would make it fetch or run code, or
# build more than the language model.
_WITHHELD_FIELDS = re.compile(
    r"^_|_config$|_implementation$|^(auto_map|architectures|configuration_files)$"
)
# These fields match that pattern, but describe the language model's own layers.
_NEVER_WITHHELD = ("linear_attn_config", "per_layer_config", "sparse_attention_config")

LayerCalls = Iterable[tuple[str, Problem]]
"""The calls of a forward pass, each with the name of its layer, such as `lm_head`."""


class Weight(NamedTuple):
    """Describes the weight of one GEMM, or the weights of one projection of all experts."""

    dims: tuple[int, ...]
    """(N, K) for a GEMM. For a MoE, the number of experts and then N and K in ascending order,
    because some models store their experts transposed."""
    has_bias: bool


NamedWeights = list[tuple[str, Weight]]


def check_against_transformers(
    config: ModelConfig, derive: Callable[[ModelConfig, ModelArchitecture], LayerCalls]
) -> tuple[ModelConfig, ModelArchitecture]:
    """Returns the config with the defaults of `transformers`, and the architecture that matches.

    Args:
        config: A config whose `model_type` we do not know.
        derive: Returns the calls of a forward pass under an architecture, for the whole model on
            one GPU and without a server's padding.

    Raises:
        TuneError: If `transformers` cannot build the model, or no architecture matches.
    """
    if not config.text("model_type"):
        raise TuneError(
            "model_type is missing",
            code=UNKNOWN_MODEL,
            place=config.place,
            remedy="add it from the model's card, or add \"llama\" for a model of Llama's layout",
        )
    if not importlib.util.find_spec("transformers"):
        raise _unknown_model_error(
            config, "`transformers`, which could check its shapes, is not installed"
        )
    if config.has("num_hidden_layers"):
        # This raises if the count is absurd, before `transformers` makes lists of that length.
        layer_count(config)
    with _quietly_offline(config):
        reference = _reference_config(config)
        # `attribute_map` has the other names by which a config's fields can be read.
        aliases = {alias: getattr(reference, alias, None) for alias in reference.attribute_map}
        config = replace(config, defaults=aliases | reference.to_dict())
    calls_by_architecture = _calls_by_architecture(config, derive)
    with _quietly_offline(config):
        model = build_model(reference)
    # Servers pad the vocabulary, and some classes build no `lm_head`, so it is not compared.
    head = model.get_output_embeddings()
    head_names = {name for name, module in model.named_modules() if module is head}
    reference_weights = [
        (name, weight) for name, weight in weights_of_model(model).items() if name not in head_names
    ]
    architecture = _matching_architecture(config, reference_weights, calls_by_architecture)
    if getattr(head, "bias", None) is not None:
        architecture = replace(architecture, lm_head_bias=True)
    # A quantisation config selects modules by name. We assume the usual names, such as `self_attn`,
    # so with other names we could not tell which layers are quantised.
    module_names = [name for name, _ in reference_weights]
    if config.has("quantization_config") and not _has_usual_names(module_names):
        cause = "its modules have names that we cannot match to its quantisation"
        raise _unknown_model_error(config, cause)
    return config, architecture


def _matching_architecture(
    config: ModelConfig,
    reference_weights: NamedWeights,
    calls_by_architecture: dict[ModelArchitecture, LayerCalls],
) -> ModelArchitecture:
    """Returns the first architecture whose calls use exactly the reference's weights.

    Raises:
        TuneError: If none does. The message says where the closest architecture differs.
    """
    derived_weights, differences = {}, {}
    for architecture, calls in calls_by_architecture.items():
        weights = weights_of_calls((name, call) for name, call in calls if name != "lm_head")
        derived_weights[architecture] = weights
        differences[architecture] = _differences(reference_weights, weights)
    closest = min(differences, key=lambda architecture: differences[architecture].total())
    if not differences[closest]:
        return closest
    both_sides = reference_weights + derived_weights[closest]
    examples = list(differences[closest])[:MAX_NAMED_WEIGHTS]
    listed = ", ".join(_describe(weight, both_sides) for weight in examples)
    raise _unknown_model_error(config, f"its layers in `transformers` differ from ours in {listed}")


def weights_of_model(model: Any) -> dict[str, Weight]:
    """Returns the weights of a torch model's GEMMs and experts, by the name of their module.

    Modules that a server fuses become one weight, under the first module's name. For example, the
    N of `k_proj` and of `v_proj` is added to the N of `q_proj`.
    """
    import torch

    parameters = dict(model.named_parameters(remove_duplicate=False))
    embeddings = {
        name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)
    }
    weights: dict[str, Weight] = {}
    first_modules: dict[object, str] = {}  # the first module of each set of fused modules
    for name, parameter in parameters.items():
        module = name.removesuffix(".weight")
        if parameter.dim() < 2 or module in embeddings or _NOT_A_GEMM_WEIGHT.search(name):
            continue
        parent, _, short_name = module.rpartition(".")
        has_bias = f"{module}.bias" in parameters or f"{module}_bias" in parameters
        if short_name == "dt_proj":  # Mamba's scan adds this bias, so the GEMM has none
            has_bias = False
        rows, *other_dims = parameter.shape
        # Modules are fused if they share a parent, a group, and every size but the rows.
        fusion_key = (parent, _GROUP_OF_MODULE.get(short_name, short_name), *other_dims)
        first = first_modules.setdefault(fusion_key, module)
        if first != module:
            rows += weights[first].dims[0]
        weights[first] = Weight((rows, *sorted(other_dims)), has_bias)
    return weights


def weights_of_calls(calls: LayerCalls) -> NamedWeights:
    """Returns the weights that the calls of a forward pass use, each with its layer's name."""
    weights = []
    for name, problem in calls:
        if isinstance(problem, Moe):
            for stage in (1, 2):
                (_experts, n, k), _scale_shape = problem.weight_shapes(stage)
                sizes = sorted((n, k))
                weights.append((name, Weight((problem.experts, *sizes), problem.bias)))
        # The `MLA_DECODE_LAYERS` GEMMs of MLA's decoding reuse the weight of `kv_b`, so they add
        # none.
        elif isinstance(problem, Gemm) and name not in MLA_DECODE_LAYERS:
            weights.append((name, Weight((problem.N, problem.K), problem.bias)))
    return weights


def _calls_by_architecture(
    config: ModelConfig, derive: Callable[[ModelConfig, ModelArchitecture], LayerCalls]
) -> dict[ModelArchitecture, LayerCalls]:
    """Returns the calls under each known architecture, except those that reject the config."""
    unquantised = config.updated({"quantization_config": {}, "compression_config": {}})
    derived: dict[ModelArchitecture, LayerCalls] = {}
    faults = []
    for architecture in plain_architectures():
        try:
            derived[architecture] = list(derive(unquantised, architecture))
        except TuneError as error:
            # The message has the form `place: fault; remedy`.
            fault, _, _remedy = str(error).removeprefix(f"{config.place}: ").partition(";")
            faults.append(fault)
    if not derived:
        raise _unknown_model_error(
            config, f"its config is not like those that we know ({faults[0]})"
        )
    return derived


def _reference_config(config: ModelConfig) -> Any:
    """Converts our config to a `transformers.PretrainedConfig`."""
    import transformers

    name = config.fields["model_type"]
    if name not in transformers.CONFIG_MAPPING:
        raise _unknown_model_error(
            config, f"`transformers` {transformers.__version__} does not know it either"
        )
    fields = {
        field: value
        for field, value in config.fields.items()
        if field in _NEVER_WITHHELD or not _WITHHELD_FIELDS.search(field)
    }
    # The fields go through a file, because `transformers` applies some conversions only when it
    # reads a file, such as the decoding of infinity.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(json.dumps(fields), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def build_model(reference: Any) -> Any:
    """Builds the model for a `transformers` config, with weights that have sizes but no memory."""
    import torch
    import transformers

    has_head = type(reference) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class: Any = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    with torch.device("meta"):
        return auto_class.from_config(
            reference, attn_implementation="eager", trust_remote_code=False
        )


@contextlib.contextmanager
def _quietly_offline(config: ModelConfig) -> Iterator[None]:
    """Keeps `transformers` silent and off the Hub, and turns its errors into `TuneError`."""
    from unittest import mock

    logging.disable(logging.CRITICAL)
    try:
        # Some models look for kernels on the Hub as they are imported.
        with (
            mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    except TuneError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:120]
        raise _unknown_model_error(config, f"`transformers` cannot build it ({cause})") from None
    finally:
        logging.disable(logging.NOTSET)


def _differences(reference: NamedWeights, derived: NamedWeights) -> Counter[Weight]:
    """Counts the weights that have no match in the other list. Names are not compared."""
    in_reference = Counter(weight for _, weight in reference)
    in_derived = Counter(weight for _, weight in derived)
    # Subtracting a `Counter` keeps only the positive counts.
    return (in_reference - in_derived) + (in_derived - in_reference)


def _describe(weight: Weight, named_weights: NamedWeights) -> str:
    """Returns a text such as `mlp.down_proj (4096 x 512)`, with up to two names for the weight."""
    names = []
    for name, other in named_weights:
        name_in_layer = re.sub(r".*?\.\d+\.", "", name, count=1)  # drops `model.layers.3.`
        if other == weight and name_in_layer not in names:
            names.append(name_in_layer)
    sizes = " x ".join(map(str, weight.dims))
    return f"{' or '.join(names[:2])} ({sizes})"


def _has_usual_names(modules: Iterable[str]) -> bool:
    return all(re.search(r"\.(self_attn|linear_attn|mamba|mlp)\.", name) for name in modules)


def _unknown_model_error(config: ModelConfig, cause: str) -> TuneError:
    return TuneError(
        f"model_type '{config.text('model_type')}' is unknown, and {cause}",
        code=UNKNOWN_MODEL,
        place=config.place,
        remedy="run its server under `tune record`, and give that file instead",
    )
