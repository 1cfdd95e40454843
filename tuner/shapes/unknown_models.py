"""Checks the shapes of a model whose type we do not know against the model in `transformers`.

Reading an unknown config as Llama's gives wrong shapes for most new models. So `transformers`
builds the model on the meta device, and our shapes are accepted only if they match its weights.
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
from tuner.shapes.shape import ABSORBED

UNKNOWN_MODEL = "unknown-model"
MAX_NAMED_WEIGHTS = 3

# vLLM runs the modules in each group as one product.
_FUSED_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED = {part: group for group in _FUSED_GROUPS for part in group}
_NO_PRODUCT = re.compile(r"conv1d|A_log|norm|bias$")
# These fields would make `transformers` fetch or run code, or build more than the language model.
_NOT_PASSED_ON = re.compile(
    r"^_|_config$|_implementation$|^(auto_map|architectures|configuration_files)$"
)
_PASSED_ON = ("linear_attn_config", "per_layer_config", "sparse_attention_config")

LayerCalls = Iterable[tuple[str, Problem]]


class Weight(NamedTuple):
    """The weights of one product, or of one projection of all experts."""

    dims: tuple[int, ...]
    """N and K. For experts: their number, and then the two other sizes in rising order."""
    has_bias: bool


NamedWeights = list[tuple[str, Weight]]


def check_against_transformers(
    config: ModelConfig, derive: Callable[[ModelConfig, ModelArchitecture], LayerCalls]
) -> tuple[ModelConfig, ModelArchitecture]:
    """Returns the config with its class's defaults, and an architecture that gives its weights.

    Args:
        config: A config whose `model_type` we do not know.
        derive: Gives the unpadded calls of a whole forward pass on one GPU.

    Raises:
        TuneError: If `transformers` cannot build the model, or no architecture gives its weights.
    """
    name = config.text("model_type")
    if not name:
        raise TuneError(
            "model_type is missing",
            code=UNKNOWN_MODEL,
            place=config.place,
            remedy="add it from the model's card, or add \"llama\" for a model of Llama's layout",
        )
    if not importlib.util.find_spec("transformers"):
        raise _refusal(config, "`transformers`, which could check its shapes, is not installed")
    if config.has("num_hidden_layers"):
        layer_count(config)  # validate it first: `transformers` makes lists of this length
    with _quietly_offline(config):
        reference = _reference_config(config)
        aliases = {alias: getattr(reference, alias, None) for alias in reference.attribute_map}
        config = replace(config, defaults=aliases | reference.to_dict())
    derived = _derive_each(config, derive)
    with _quietly_offline(config):
        model = build_model(reference)
    # Servers pad the vocabulary, and some classes build no `lm_head`, so it is not compared.
    head = model.get_output_embeddings()
    head_names = {name for name, module in model.named_modules() if module is head}
    theirs = [item for item in weights_of_model(model).items() if item[0] not in head_names]
    ours = {
        architecture: weights_of_calls(call for call in calls if call[0] != "lm_head")
        for architecture, calls in derived.items()
    }
    closest = min(ours, key=lambda architecture: _differences(theirs, ours[architecture]).total())
    if wrong := list(_differences(theirs, ours[closest]))[:MAX_NAMED_WEIGHTS]:
        listed = ", ".join(_describe(weight, theirs + ours[closest]) for weight in wrong)
        raise _refusal(config, f"its layers in `transformers` differ from ours in {listed}")
    if getattr(head, "bias", None) is not None:
        closest = replace(closest, lm_head_bias=True)
    if config.has("quantization_config") and not _has_usual_names(name for name, _ in theirs):
        raise _refusal(config, "its modules have names that we cannot match to its quantisation")
    return config, closest


def weights_of_model(model: Any) -> dict[str, Weight]:
    """Returns the weights of each product of a torch model, by the name of its first module."""
    import torch

    parameters = dict(model.named_parameters(remove_duplicate=False))
    embeddings = {n for n, m in model.named_modules() if isinstance(m, torch.nn.Embedding)}
    weights: dict[str, Weight] = {}
    first_modules: dict[object, str] = {}
    for name, parameter in parameters.items():
        module = name.removesuffix(".weight")
        if parameter.dim() < 2 or module in embeddings or _NO_PRODUCT.search(name):
            continue
        parent, _, part = module.rpartition(".")
        # Mamba's scan adds the bias of `dt_proj`, and so its product has none.
        has_bias = part != "dt_proj" and not parameters.keys().isdisjoint(
            (f"{module}.bias", f"{module}_bias")
        )
        rows, *others = parameter.shape
        first = first_modules.setdefault((parent, _FUSED.get(part, part), *others), module)
        if first != module:
            rows += weights[first].dims[0]
        weights[first] = Weight((rows, *sorted(others)), has_bias)
    return weights


def weights_of_calls(calls: LayerCalls) -> NamedWeights:
    """Returns the weights that the calls of a forward pass use, each with its layer's name."""
    weights = []
    for name, problem in calls:
        if isinstance(problem, Moe):
            for stage in (1, 2):
                sizes = sorted(problem.weight_shapes(stage)[0][1:])
                weights.append((name, Weight((problem.experts, *sizes), problem.bias)))
        # The absorbed products use views of the weights of `kv_b`.
        elif isinstance(problem, Gemm) and name not in ABSORBED:
            weights.append((name, Weight((problem.N, problem.K), problem.bias)))
    return weights


def _derive_each(
    config: ModelConfig, derive: Callable[[ModelConfig, ModelArchitecture], LayerCalls]
) -> dict[ModelArchitecture, LayerCalls]:
    """Returns the calls under each architecture that can read the config."""
    unquantised = config.updated({"quantization_config": {}, "compression_config": {}})
    derived: dict[ModelArchitecture, LayerCalls] = {}
    faults = []
    for architecture in plain_architectures():
        try:
            derived[architecture] = list(derive(unquantised, architecture))
        except TuneError as error:
            faults.append(str(error).removeprefix(f"{config.place}: ").partition(";")[0])
    if not derived:
        raise _refusal(config, f"its config is not like those that we know ({faults[0]})")
    return derived


def _reference_config(config: ModelConfig) -> Any:
    import transformers

    name = config.fields["model_type"]
    if name not in transformers.CONFIG_MAPPING:
        raise _refusal(config, f"`transformers` {transformers.__version__} does not know it either")
    fields = {
        field: value
        for field, value in config.fields.items()
        if field in _PASSED_ON or not _NOT_PASSED_ON.search(field)
    }
    # Only a file is read with all of the library's conversions, such as that of infinity.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(json.dumps(fields), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def build_model(reference: Any) -> Any:
    """Builds the model of a config of `transformers`, with weights that hold no values."""
    import torch
    import transformers

    has_head = type(reference) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind: Any = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    with torch.device("meta"):
        return kind.from_config(reference, attn_implementation="eager", trust_remote_code=False)


@contextlib.contextmanager
def _quietly_offline(config: ModelConfig) -> Iterator[None]:
    """Keeps `transformers` silent and off the Hub, and turns any fault of it into a refusal."""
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
        raise _refusal(config, f"`transformers` cannot build it ({cause})") from None
    finally:
        logging.disable(logging.NOTSET)


def _differences(theirs: NamedWeights, ours: NamedWeights) -> Counter[Weight]:
    """Returns how many more times one side has each weight than the other side."""
    first, second = (Counter(weight for _, weight in side) for side in (theirs, ours))
    return (first - second) + (second - first)


def _describe(weight: Weight, named: NamedWeights) -> str:
    """Returns a weight's size, after the names of the modules that have that size."""
    names = dict.fromkeys(
        re.sub(r".*?\.\d+\.", "", name, count=1) for name, w in named if w == weight
    )
    return f"{' or '.join(list(names)[:2])} ({' x '.join(map(str, weight.dims))})"


def _has_usual_names(modules: Iterable[str]) -> bool:
    return all(re.search(r"\.(self_attn|linear_attn|mamba|mlp)\.", name) for name in modules)


def _refusal(config: ModelConfig, cause: str) -> TuneError:
    return TuneError(
        f"model_type '{config.text('model_type')}' is unknown, and {cause}",
        code=UNKNOWN_MODEL,
        place=config.place,
        remedy="run its server under `tune record`, and give that file instead",
    )
