"""Which types a model's layers compute in, from its quantisation config or the user's flags."""

import fnmatch
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops import scaling
from tuner.shapes.config import Config
from tuner.shapes.shape import Options

# Where checkpoints keep the decoder's layers.
_ROOTS = ("model", "language_model.model", "model.language_model")
_SCALES = {
    "tensor": "tensor",
    "channel": "rowwise",
    "block": "block",
    "group": "block",
}
_ELEMENTS = {"float8": "fp8", "fp8_e4m3": "fp8", "int8": "int8", "float4": "fp4", "fp4": "fp4"}


@dataclass(frozen=True)
class Precision:
    dtype: str
    scale: str = ""
    weight_dtype: str = ""
    """Where the weights alone are quantised, which only MoE kernels support."""


class Quantisation:
    def __init__(self, config: Config, options: Options) -> None:
        section = config.section("quantization_config", "compression_config")
        is_half = dtypes.SPELLINGS.get(config.text("torch_dtype", "dtype")) == "fp16"
        half = "fp16" if is_half else "bf16"
        self.plain = Precision(options.dtype if options.dtype in ("bf16", "fp16") else half)
        lists = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
        excluded = [name for field in lists for name in section.items(field)]
        usual, special = _schemes(section, self.plain)
        self._usual = self.plain
        if usual or not special:
            self._usual = _chosen(section, usual, options, self.plain)
        self._rules = [(_Modules(excluded, section.place), self.plain)] + [
            (_Modules(names, section.place), _chosen(section, [scheme], options, self.plain))
            for names, scheme in special
        ]

    def of(self, layer: int, *modules: str) -> Precision:
        """`modules` are the names that checkpoints give one part of a layer."""
        names = [f"{root}.layers.{layer}.{module}" for root in _ROOTS for module in modules]
        matching = (types for rule, types in self._rules if any(map(rule.covers, names)))
        return next(matching, self._usual)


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


def _schemes(
    section: Config, plain: Precision
) -> tuple[list[Precision | None], list[tuple[list[str], Precision | None]]]:
    """Those for any layer, and those for the modules that they name. None is one we lack."""
    if section.text("quant_method") == "compressed-tensors":
        usual, special = [], []
        groups = section.section("config_groups")
        for group in map(groups.section, groups.fields):
            targets = [str(target) for target in group.items("targets")]
            # A target with a capital first is a class of modules, such as Linear.
            if not targets or any(target[:1].isupper() for target in targets):
                usual.append(_of_group(group))
            else:
                special.append((targets, _of_group(group)))
        return usual, special
    layers = section.section("layer_quant_config")  # Quark's
    return (
        [_stated(section, plain) if section.fields else plain],
        [([name], _of_group(layers.section(name))) for name in layers.fields],
    )


def _chosen(
    section: Config, schemes: list[Precision | None], options: Options, plain: Precision
) -> Precision:
    stated = schemes[0] if len({*schemes}) == 1 else None
    if options.dtype and not (stated and options.dtype == stated.dtype != plain.dtype):
        stated = Precision(options.dtype)
    if stated is None:
        raise TuneError(
            f"{section.place}: tune has no kernels for this '{section.text('quant_method')}' "
            "scheme; name the type that the server computes in with --dtype, and --scale"
        )
    if options.scale:
        scaling.require_match(stated.weight_dtype or stated.dtype, options.scale)
    return replace(stated, scale=options.scale or stated.scale)


def _stated(section: Config, plain: Precision) -> Precision | None:
    match section.text("quant_method"):
        case "fp8" if not section.has("weight_block_size"):
            return Precision("fp8", "tensor")
        case "fp8":
            return Precision("fp8", "block") if _is_our_block(section, "fp8") else None
        case "fbgemm_fp8" | "ptpc_fp8":
            return Precision("fp8", "rowwise")
        case "w8a8_int8":
            return Precision("int8", "rowwise")
        case "modelopt" if section.text("quant_algo") == "fp8":
            return Precision("fp8", "tensor")
        case "mxfp4":
            return Precision(plain.dtype, "block", "fp4")
        case "quark":
            return _of_group(section.section("global_quant_config"))
    return None


def _of_group(group: Config) -> Precision | None:
    """compressed-tensors and Quark describe weights and activations alike, in other words."""
    weights = group.section("weights", "weight")
    inputs = group.section("input_activations", "input_tensors")
    dtype, input_dtype = (
        _ELEMENTS.get(
            side.text("dtype") or f"{side.text('type')}{side.size('num_bits', default=0)}"
        )
        for side in (weights, inputs)
    )
    scale, input_scale = (
        side.text("strategy", "qscheme").removeprefix("per_") for side in (weights, inputs)
    )
    if not dtype or dtype != input_dtype or scale not in _SCALES:
        return None
    if _SCALES[scale] == "block" and not _is_our_block(weights, dtype):
        return None
    is_per_token = scale == "tensor" and input_scale != "tensor"
    return Precision(dtype, "rowwise" if is_per_token else _SCALES[scale])


def _is_our_block(weights: Config, dtype: str) -> bool:
    if dtype == "fp4":
        return weights.size("group_size", default=0) == scaling.MX_BLOCK
    block = weights.items("weight_block_size", "block_structure", "block_size")
    return [str(side).removesuffix(".0") for side in block] == [str(scaling.BLOCK)] * 2
