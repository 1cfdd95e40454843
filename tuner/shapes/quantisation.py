"""Finds the types of a model's layers, from its quantisation config or the user's flags."""

import re
from dataclasses import dataclass, replace

from tuner import dtypes
from tuner.grouping import grouped
from tuner.ops import scaling, schemes
from tuner.shapes.config import ModelConfig
from tuner.shapes.modules import Matching, ModuleList, ModuleNames
from tuner.shapes.shape import Options

_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
_MATCHING = {"compressed-tensors": Matching.EXACT, "quark": Matching.GLOB}
# compressed-tensors also targets classes of modules. Only these classes hold a layer's products.
_PRODUCT_CLASS = re.compile(r"\w*(Linear|MoE|Experts)\w*")
_ELEMENTS = {"float8": "fp8", "fp8_e4m3": "fp8", "float4": "fp4"}


@dataclass(frozen=True)
class Precision:
    """The types of one product. `dtype` is the type of the activations."""

    dtype: str
    scale: str = ""
    weight_dtype: str = ""
    """The weights' type if it is not `dtype`. Only MoE kernels support that."""
    unsupported: str = ""
    """The name of a scheme that no kernel has."""

    @property
    def suits_linear_layers(self) -> bool:
        return not (self.unsupported or self.weight_dtype or self.scale == "block32")

    @property
    def refusal(self) -> str:
        scheme = self.unsupported or f"{self.weight_dtype or 'mxfp8'} weights outside experts"
        return (
            f"tune has no kernels for {scheme}; if the server converts them as it loads, name the "
            "type that it computes in with --dtype and --scale"
        )


# The keys are values of `quant_method`, and of ModelOpt's `quant_algo`.
_NAMED = {
    "fp8": Precision("fp8", "tensor"),
    **dict.fromkeys(
        ("fbgemm_fp8", "ptpc_fp8", "fp8_per_channel_per_token"), Precision("fp8", "rowwise")
    ),
    "fp8_pb_wo": Precision("fp8", "block"),
    "w8a8_int8": Precision("int8", "rowwise"),
    "mxfp8": Precision("fp8", "block32"),
}
_BLOCKS = {"128x128": "block", "1x32": "block32"}

Rule = tuple[list[str], Precision]
"""A list of module names or patterns, and the types of those modules."""


class Quantisation:
    """Gives each module of a model its types."""

    def __init__(self, config: ModelConfig, options: Options, modules: ModuleNames) -> None:
        section = config.section("quantization_config", "compression_config")
        is_half = dtypes.SPELLINGS.get(config.text("torch_dtype", "dtype")) == "fp16"
        half = "fp16" if is_half else "bf16"
        self.plain = Precision(options.dtype if options.dtype in ("bf16", "fp16") else half)
        self._options = options
        self._has_mxfp4_experts = section.text("quant_method") == "mxfp4"
        self._has_fp4_under_fp8 = config.text("expert_dtype") == "fp4"
        excluded = [str(name) for field in _EXCLUSIONS for name in section.items(field)]
        usual, special = _schemes(section, self.plain)
        self._usual = self._chosen(usual) if usual else self.plain
        rules = [(excluded, self.plain), *((names, self._chosen(s)) for names, s in special)]
        default = Matching.GLOB_OR_PARTS if section.has("quant_algo") else Matching.REGEX_OR_PARTS
        matching = _MATCHING.get(section.text("quant_method"), default)
        self._rules = [(ModuleList(names, matching, section.place), s) for names, s in rules]
        self._root = modules.root_in(name for names, _ in rules for name in names)

    def of(self, layer: int, module: str) -> Precision:
        """Returns the types of a linear module, given its name within its layer."""
        found = self._matching(layer, module)
        # The method `mxfp4` quantises experts alone, whatever its list of exclusions says.
        return self.plain if self._has_mxfp4_experts and found.weight_dtype else found

    def of_experts(self, layer: int, module: str) -> Precision:
        """Returns the types of a layer's experts, given the name of one expert's module."""
        found = self._matching(layer, module)
        is_mixed = self._has_fp4_under_fp8 and found == Precision("fp8", "block")
        return replace(found, weight_dtype="fp4") if is_mixed else found

    def _matching(self, layer: int, module: str) -> Precision:
        name = f"{self._root}.layers.{layer}.{module}"
        return next((types for rule, types in self._rules if rule.covers(name)), self._usual)

    def _chosen(self, stated: Precision) -> Precision:
        """Returns the config's types, overridden by `--dtype` and `--scale`."""
        dtype, scale = self._options.dtype, self._options.scale
        # A flag that repeats the config's quantised type keeps the config's kind of scale.
        repeats_config = dtype == stated.dtype and dtype != self.plain.dtype
        if dtype and not repeats_config:
            stated = Precision(dtype)
        if scale and not stated.unsupported:
            schemes.scheme_of(stated.dtype, stated.weight_dtype, scale).require_valid()
        return replace(stated, scale=scale or stated.scale)


def _schemes(section: ModelConfig, plain: Precision) -> tuple[Precision | None, list[Rule]]:
    """Returns the types of modules that no rule names, if stated, and the rules for the rest."""
    method, algorithm = section.text("quant_method"), section.text("quant_algo")
    if algorithm:
        layers = section.section("quantized_layers")
        by_scheme = grouped(layers.fields, lambda name: layers.section(name).text("quant_algo"))
        rules = [(names, _named(scheme)) for scheme, names in by_scheme.items()]
        return None if algorithm == "mixed_precision" else _named(algorithm), rules
    if method == "compressed-tensors":
        return _of_config_groups(section.section("config_groups"), plain)
    if method == "quark":
        layers = section.section("layer_quant_config")
        rules = [([name], _of_group(layers.section(name), plain)) for name in layers.fields]
        return _of_group(section.section("global_quant_config"), plain), rules
    if method == "mxfp4":
        return Precision(plain.dtype, "block", "fp4"), []
    if method == "fp8" and section.has("weight_block_size"):
        return _blocked("fp8", section), []
    return _named(method) if section.fields else plain, []


def _of_config_groups(groups: ModelConfig, plain: Precision) -> tuple[Precision | None, list[Rule]]:
    """Reads compressed-tensors' groups. A name overrides a regex, which overrides a class."""
    usual: set[Precision] = set()
    by_name: list[Rule] = []
    by_regex: list[Rule] = []
    for group in map(groups.section, groups.fields):
        targets, types = [str(target) for target in group.items("targets")], _of_group(group, plain)
        if not targets or any(map(_PRODUCT_CLASS.fullmatch, targets)):
            usual.add(types)
        by_name.append(([target for target in targets if not target.startswith("re:")], types))
        by_regex += [([target], types) for target in targets if target.startswith("re:")]
    special = by_name + sorted(by_regex, key=lambda rule: rule[0])
    if len(usual) > 1:
        return _unsupported("schemes that differ by class of module"), special
    return next(iter(usual), None), special


def _of_group(group: ModelConfig, plain: Precision) -> Precision:
    """Returns a group's types. compressed-tensors and Quark differ only in the fields' names."""
    # Quark may quantise in steps, such as fp8 and then int4. The last step is what is stored.
    if isinstance(steps := group.get("weight"), list) and steps:
        group = group.updated({"weight": steps[-1]})
    weights = group.section("weights", "weight")
    inputs = group.section("input_activations", "input_tensors")
    dtype, input_dtype = _element(weights), _element(inputs) if inputs.fields else plain.dtype
    scale, input_scale = (
        side.text("strategy", "qscheme").removeprefix("per_") for side in (weights, inputs)
    )
    if scale == "group" and weights.size("group_size", default=0) == scaling.MX_BLOCK:
        scale = "block32"
    match input_dtype, dtype, scale:
        case ("fp8", "fp8", "tensor" | "channel") | ("int8", "int8", "tensor" | "channel"):
            return Precision(dtype, "tensor" if scale == input_scale == "tensor" else "rowwise")
        case ("fp8", "fp8", "block") | ("int8", "int8", "block"):
            return _blocked(dtype, weights)
        case "fp8", "fp8", "block32":
            return Precision("fp8", "block32")
        case "fp4", "fp4", "block32":
            return Precision("fp4", "block")
        case "fp8" | "bf16" | "fp16", "fp4", "block32":
            return Precision(input_dtype, "block", "fp4")
        case "bf16" | "fp16", "int4", "block32":
            return Precision(input_dtype, "block32", "int4")
        case "fp8", "int4", "channel":
            return Precision("fp8", "rowwise", "int4")
    return _unsupported(f"{dtype} weights scaled by {scale} under {input_dtype} activations")


def _element(side: ModelConfig) -> str:
    """Returns the type of a group's weights or inputs. compressed-tensors' default is int8."""
    name = side.text("dtype") or f"{side.text('type') or 'int'}{side.size('num_bits', default=8)}"
    return _ELEMENTS.get(name, name)


def _blocked(dtype: str, weights: ModelConfig) -> Precision:
    listed = weights.items("weight_block_size", "block_structure", "block_size")
    block = "x".join(str(side).removesuffix(".0") for side in listed)
    scale = _BLOCKS.get(block)
    return Precision(dtype, scale) if scale else _unsupported(f"scale blocks of {block}")


def _named(method: str) -> Precision:
    return _NAMED.get(method) or _unsupported(f"'{method}' weights")


def _unsupported(scheme: str) -> Precision:
    return Precision("", unsupported=scheme)
