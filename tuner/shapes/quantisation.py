"""Finds the types of a model's layers, from its quantisation config or the user's flags.

Each quantiser (transformers' fp8, compressed-tensors, Quark, ModelOpt) writes a different
`quantization_config`. All are reduced to one form: a default `Precision`, and rules that give other
precisions to the modules that they name. `blocks.py` then asks for each module's precision.
"""

import re
from dataclasses import dataclass, replace

from tuner import dtypes
from tuner.grouping import grouped
from tuner.ops import scaling, schemes
from tuner.shapes.config import ModelConfig
from tuner.shapes.modules import Matching, ModuleList, ModuleNames
from tuner.shapes.shape import Options

_EXCLUSION_FIELDS = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude",
    "exclude_modules",
)
_MATCHING_BY_METHOD = {"compressed-tensors": Matching.EXACT, "quark": Matching.GLOB}
# compressed-tensors also targets classes of modules. Only these classes hold a layer's GEMMs.
_GEMM_CLASS = re.compile(r"\w*(Linear|MoE|Experts)\w*")
_TYPE_ALIASES = {"float8": "fp8", "fp8_e4m3": "fp8", "float4": "fp4"}


@dataclass(frozen=True)
class Precision:
    """The types and the scaling of one module's GEMM."""

    dtype: str
    """The type of the activations, and of the weights too unless `weight_dtype` is set."""
    scale: str = ""
    """The kind of scale, such as "rowwise". It is empty for the type's usual scale."""
    weight_dtype: str = ""
    """The weights' type if it differs from `dtype`, and otherwise empty."""
    unsupported: str = ""
    """If no kernel supports the config's types, this describes those types for a message."""

    @property
    def is_mixed(self) -> bool:
        """Whether the weights and the activations have different types."""
        return bool(self.weight_dtype)

    @property
    def suits_linear_layers(self) -> bool:
        """Whether a GEMM kernel supports the types. Mixed types and MXFP8 are only for experts."""
        is_mxfp8 = not self.is_mixed and self.scale == "block32"
        return not (self.unsupported or self.is_mixed or is_mxfp8)

    @property
    def refusal(self) -> str:
        """The message that says why a layer gets no shape, if not `suits_linear_layers`."""
        if self.unsupported:
            scheme = self.unsupported
        elif self.is_mixed:
            scheme = f"{self.weight_dtype} weights outside experts"
        else:
            scheme = "mxfp8 weights outside experts"
        return (
            f"tune has no kernels for {scheme}; if the server converts them as it loads, name the "
            "type that it computes in with --dtype and --scale"
        )


# The keys are values of `quant_method`, and of ModelOpt's `quant_algo`.
_PRECISION_BY_METHOD = {
    "fp8": Precision("fp8", "tensor"),
    "fbgemm_fp8": Precision("fp8", "rowwise"),
    "ptpc_fp8": Precision("fp8", "rowwise"),
    "fp8_per_channel_per_token": Precision("fp8", "rowwise"),
    "fp8_pb_wo": Precision("fp8", "block"),
    "w8a8_int8": Precision("int8", "rowwise"),
    "mxfp8": Precision("fp8", "block32"),
}
_SCALE_BY_BLOCK_SIZE = {"128x128": "block", "1x32": "block32"}

Rule = tuple[list[str], Precision]
"""A list of module names or patterns, and the types of those modules."""


class Quantisation:
    """Gives each module of a model its types."""

    def __init__(self, config: ModelConfig, options: Options, modules: ModuleNames) -> None:
        section = config.section("quantization_config", "compression_config")
        is_fp16 = dtypes.SPELLINGS.get(config.text("torch_dtype", "dtype")) == "fp16"
        config_dtype = "fp16" if is_fp16 else "bf16"
        self.plain = Precision(options.dtype if options.dtype in ("bf16", "fp16") else config_dtype)
        """The model's 16-bit type. A module that the config excludes from quantisation keeps it."""
        self._options = options
        self._method_is_mxfp4 = section.text("quant_method") == "mxfp4"
        self._expert_dtype = config.text("expert_dtype")

        excluded: list[str] = []
        for field in _EXCLUSION_FIELDS:
            excluded += [str(name) for name in section.items(field)]
        default, config_rules = _default_and_rules(section, self.plain)
        self._default = self._with_flags(default) if default else self.plain
        # The first rule that matches a module wins, so the exclusions come first.
        rules = [(excluded, self.plain)]
        rules += [(names, self._with_flags(precision)) for names, precision in config_rules]

        matching = _matching_of(section)
        self._rules: list[tuple[ModuleList, Precision]] = []
        all_names: list[str] = []
        for names, precision in rules:
            self._rules.append((ModuleList(names, matching, section.place), precision))
            all_names += names
        self._root = modules.root_in(all_names)
        """The part of a module's full name before `.layers`, such as `model`."""

    def of(self, layer: int, module: str) -> Precision:
        """Returns the types of a linear module, given its name within its layer."""
        precision = self._precision_by_rules(layer, module)
        # The method `mxfp4` quantises only the experts, whatever its list of exclusions says. So a
        # linear module stays plain where the rules would give it that method's mixed types.
        if self._method_is_mxfp4 and precision.is_mixed:
            return self.plain
        return precision

    def of_experts(self, layer: int, module: str) -> Precision:
        """Returns the types of a layer's experts, given the name of one expert's module."""
        precision = self._precision_by_rules(layer, module)
        # In a block-scaled fp8 model, `expert_dtype` can say that the experts' weights are fp4.
        if self._expert_dtype == "fp4" and precision == Precision("fp8", "block"):
            return replace(precision, weight_dtype="fp4")
        return precision

    def _precision_by_rules(self, layer: int, module: str) -> Precision:
        name = f"{self._root}.layers.{layer}.{module}"
        for module_list, precision in self._rules:
            if module_list.covers(name):
                return precision
        return self._default

    def _with_flags(self, stated: Precision) -> Precision:
        """Returns the config's types, overridden by `--dtype` and `--scale`."""
        dtype, scale = self._options.dtype, self._options.scale
        # `--dtype fp8` on an fp8 model changes nothing, so the config's kind of scale is kept. But
        # `--dtype bf16` always means unquantised: a model with bf16 activations loses its fp4
        # weights too.
        repeats_quantised_type = dtype == stated.dtype and dtype != self.plain.dtype
        if dtype and not repeats_quantised_type:
            stated = Precision(dtype)
        if scale and not stated.unsupported:
            schemes.scheme_of(stated.dtype, stated.weight_dtype, scale).require_valid()
        return replace(stated, scale=scale or stated.scale)


def _matching_of(section: ModelConfig) -> Matching:
    """Returns how the config's quantiser matches the entries of a list against modules' names."""
    method = section.text("quant_method")
    if method in _MATCHING_BY_METHOD:
        return _MATCHING_BY_METHOD[method]
    is_modelopt = section.has("quant_algo")
    return Matching.GLOB_OR_PARTS if is_modelopt else Matching.REGEX_OR_PARTS


def _default_and_rules(
    section: ModelConfig, plain: Precision
) -> tuple[Precision | None, list[Rule]]:
    """Returns the default precision and the rules of a quantisation config.

    A default of None means that the modules which no rule names stay unquantised.
    """
    method, algorithm = section.text("quant_method"), section.text("quant_algo")
    if algorithm:  # ModelOpt
        layers = section.section("quantized_layers")
        by_scheme = grouped(layers.fields, lambda name: layers.section(name).text("quant_algo"))
        rules = [(names, _method_precision(scheme)) for scheme, names in by_scheme.items()]
        default = None if algorithm == "mixed_precision" else _method_precision(algorithm)
        return default, rules
    if method == "compressed-tensors":
        return _read_config_groups(section.section("config_groups"), plain)
    if method == "quark":
        layers = section.section("layer_quant_config")
        rules = [([name], _group_precision(layers.section(name), plain)) for name in layers.fields]
        return _group_precision(section.section("global_quant_config"), plain), rules
    if method == "mxfp4":
        return Precision(plain.dtype, "block", "fp4"), []
    if method == "fp8" and section.has("weight_block_size"):
        return _block_precision("fp8", section), []
    if not section.fields:
        return plain, []
    return _method_precision(method), []


def _read_config_groups(
    groups: ModelConfig, plain: Precision
) -> tuple[Precision | None, list[Rule]]:
    """Returns the default precision and the rules of compressed-tensors' `config_groups`.

    A group targets modules by name, by regex or by class. A name overrides a regex, and a regex
    overrides a class. So a group that targets a class such as `Linear` gives the default.
    """
    defaults: set[Precision] = set()
    by_name: list[Rule] = []
    by_regex: list[Rule] = []
    for group_name in groups.fields:
        group = groups.section(group_name)
        targets = [str(target) for target in group.items("targets")]
        precision = _group_precision(group, plain)
        if not targets or any(_GEMM_CLASS.fullmatch(target) for target in targets):
            defaults.add(precision)
        by_name.append(([target for target in targets if not target.startswith("re:")], precision))
        by_regex += [([target], precision) for target in targets if target.startswith("re:")]
    by_regex.sort(key=lambda rule: rule[0])  # in alphabetical order of the regexes
    rules = by_name + by_regex
    if len(defaults) > 1:
        return _unsupported("schemes that differ by class of module"), rules
    default = defaults.pop() if defaults else None
    return default, rules


def _group_precision(group: ModelConfig, plain: Precision) -> Precision:
    """Returns the types that a config gives to one group of modules.

    Where two fields are named below, the first is compressed-tensors' and the second is Quark's.
    """
    # Quark may quantise in steps, such as fp8 and then int4. The last step is what is stored.
    steps = group.get("weight")
    if isinstance(steps, list) and steps:
        group = group.updated({"weight": steps[-1]})
    weights = group.section("weights", "weight")
    inputs = group.section("input_activations", "input_tensors")
    dtype = _element_type(weights)
    input_dtype = _element_type(inputs) if inputs.fields else plain.dtype
    scale = weights.text("strategy", "qscheme").removeprefix("per_")
    input_scale = inputs.text("strategy", "qscheme").removeprefix("per_")
    if scale == "group" and weights.size("group_size", default=0) == scaling.MX_BLOCK:
        scale = "block32"
    # `dtype` is the weights' type. `Precision` takes the activations' type first, then the scale,
    # and last the weights' type if that differs.
    # For fp4, whose blocks always have 32 values, `tune` calls the scale "block".
    match input_dtype, dtype, scale:
        case ("fp8", "fp8", "tensor" | "channel") | ("int8", "int8", "tensor" | "channel"):
            return Precision(dtype, "tensor" if scale == input_scale == "tensor" else "rowwise")
        case ("fp8", "fp8", "block") | ("int8", "int8", "block"):
            return _block_precision(dtype, weights)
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


def _element_type(operand: ModelConfig) -> str:
    """Returns the type of a group's weights or inputs."""
    name = operand.text("dtype")  # Quark's field
    if not name:  # compressed-tensors has two fields instead, whose defaults give int8
        number_type = operand.text("type") or "int"
        bits = operand.size("num_bits", default=8)
        name = f"{number_type}{bits}"
    return _TYPE_ALIASES.get(name, name)


def _block_precision(dtype: str, weights: ModelConfig) -> Precision:
    """Returns the precision of block-scaled weights, whose block size is a list: [128, 128]."""
    listed = weights.items("weight_block_size", "block_structure", "block_size")
    block = "x".join(str(side).removesuffix(".0") for side in listed)
    scale = _SCALE_BY_BLOCK_SIZE.get(block)
    return Precision(dtype, scale) if scale else _unsupported(f"scale blocks of {block}")


def _method_precision(method: str) -> Precision:
    return _PRECISION_BY_METHOD.get(method) or _unsupported(f"'{method}' weights")


def _unsupported(scheme: str) -> Precision:
    return Precision("", unsupported=scheme)
