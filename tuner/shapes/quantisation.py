"""Which types a model's layers compute in, from its quantisation config or the user's flags."""

import fnmatch
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tuner import dtypes
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.ops import scaling, schemes
from tuner.shapes.config import Config
from tuner.shapes.shape import Options

# Where checkpoints keep the decoder's layers.
_ROOTS = ("model", "language_model.model", "model.language_model", "backbone")
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
_ELEMENTS = {"float8": "fp8", "fp8_e4m3": "fp8", "float4": "fp4"}


@dataclass(frozen=True)
class Precision:
    """The types of one product. `dtype` is the activations'."""

    dtype: str
    scale: str = ""
    weight_dtype: str = ""
    """Where the weights have another type, which only MoE kernels support."""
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


# By `quant_method`, and by ModelOpt's `quant_algo`.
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
"""Modules, by name or pattern, and their scheme."""


class Quantisation:
    """Gives each module of a model its types."""

    def __init__(self, config: Config, options: Options) -> None:
        section = config.section("quantization_config", "compression_config")
        is_half = dtypes.SPELLINGS.get(config.text("torch_dtype", "dtype")) == "fp16"
        half = "fp16" if is_half else "bf16"
        self.plain = Precision(options.dtype if options.dtype in ("bf16", "fp16") else half)
        self._options = options
        self._has_mxfp4_experts = section.text("quant_method") == "mxfp4"
        self._has_fp4_under_fp8 = config.text("expert_dtype") == "fp4"
        excluded = [name for field in _EXCLUSIONS for name in section.items(field)]
        usual, special = _schemes(section, self.plain)
        self._usual = self._chosen(usual) if usual else self.plain
        self._rules = [(_Modules(excluded, section.place), self.plain)] + [
            (_Modules(names, section.place), self._chosen(scheme)) for names, scheme in special
        ]

    def of(self, layer: int, *modules: str) -> Precision:
        """`modules` are the names that checkpoints give one linear layer."""
        found = self._matching(layer, modules)
        # That method quantises experts alone, whatever its list of exclusions says.
        return self.plain if self._has_mxfp4_experts and found.weight_dtype else found

    def of_experts(self, layer: int, *modules: str) -> Precision:
        found = self._matching(layer, modules)
        is_mixed = self._has_fp4_under_fp8 and found == Precision("fp8", "block")
        return replace(found, weight_dtype="fp4") if is_mixed else found

    def _matching(self, layer: int, modules: Iterable[str]) -> Precision:
        names = [f"{root}.layers.{layer}.{module}" for root in _ROOTS for module in modules]
        matching = (types for rule, types in self._rules if any(map(rule.covers, names)))
        return next(matching, self._usual)

    def _chosen(self, stated: Precision) -> Precision:
        dtype, scale = self._options.dtype, self._options.scale
        if dtype and not dtype == stated.dtype != self.plain.dtype:
            stated = Precision(dtype)
        if scale and not stated.unsupported:
            schemes.scheme_of(stated.dtype, stated.weight_dtype, scale).require_valid()
        return replace(stated, scale=scale or stated.scale)


class _Modules:
    """Those that a config picks by name, by a part of the name, by a glob or by `re:`."""

    def __init__(self, entries: Iterable[object], place: str) -> None:
        names = set(map(str, entries))
        patterns = {name for name in names if name.startswith("re:") or "*" in name}
        self._names = names - patterns
        try:
            self._pattern = re.compile("|".join(map(_regex, sorted(patterns))) or "(?!)")
        except re.error as error:
            raise TuneError(
                f"{place} picks layers by a faulty pattern ({error}); mend it"
            ) from None

    def covers(self, name: str) -> bool:
        parts = name.split(".")
        spans = itertools.combinations(range(len(parts) + 1), 2) if self._names else ()
        return bool(self._pattern.match(name)) or any(
            ".".join(parts[start:end]) in self._names for start, end in spans
        )


def _regex(pattern: str) -> str:
    if pattern.startswith("re:"):
        return f"(?:{pattern[3:]})"
    return f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}"


def _schemes(section: Config, plain: Precision) -> tuple[Precision | None, list[Rule]]:
    """The scheme of any layer, if there is one, and those of the modules that the config names."""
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


def _of_config_groups(groups: Config, plain: Precision) -> tuple[Precision | None, list[Rule]]:
    usual, special = set(), []
    for group in map(groups.section, groups.fields):
        targets = [str(target) for target in group.items("targets")]
        # A target with a capital first is a class of modules, such as Linear.
        if not targets or any(target[:1].isupper() for target in targets):
            usual.add(_of_group(group, plain))
        else:
            special.append((targets, _of_group(group, plain)))
    if len(usual) > 1:
        return _unsupported("schemes that differ by class of module"), special
    return next(iter(usual), None), special


def _of_group(group: Config, plain: Precision) -> Precision:
    """compressed-tensors and Quark describe weights and activations alike, in other words."""
    if isinstance(steps := group.get("weight"), list) and steps:  # Quark's fp8, and then int4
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


def _element(side: Config) -> str:
    name = side.text("dtype") or f"{side.text('type')}{side.size('num_bits', default=0)}"
    return _ELEMENTS.get(name, name)


def _blocked(dtype: str, weights: Config) -> Precision:
    listed = weights.items("weight_block_size", "block_structure", "block_size")
    block = "x".join(str(side).removesuffix(".0") for side in listed)
    scale = _BLOCKS.get(block)
    return Precision(dtype, scale) if scale else _unsupported(f"scale blocks of {block}")


def _named(method: str) -> Precision:
    return _NAMED.get(method) or _unsupported(f"'{method}' weights")


def _unsupported(scheme: str) -> Precision:
    return Precision("", unsupported=scheme)
