"""Names a checkpoint's modules, and matches those names against a quantisation config's lists.

A quantisation config excludes or targets modules, such as `model.layers.3.mlp.down_proj`, by name
or by pattern. Each quantiser reads such a list differently, and `quantisation.py` picks the rule.

A pattern such as `re:(?!.*mlp\\.experts)` matches almost any name, so trying a module under several
guessed names would match wrongly. `ModuleNames` therefore gives each module's one real name.
"""

import enum
import fnmatch
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.errors import TuneError

# A multimodal checkpoint nests its language model under a root that depends on the format's
# version. The root is the module that holds `layers`. If a config's entries contain the text on the
# left, the root is the name on the right.
_NESTED_ROOTS = {
    "model.language_model": "model.language_model",
    "language_model": "language_model.model",
    "thinker": "thinker.model",
}
_SPECIAL_CHARACTERS = re.compile(r"[*?\[\]()|\\^$+{}]")
# Servers rename the modules that they fuse. Each pattern's replacement gives the server's name.
_SERVER_NAMES = {
    r"\.q_proj$": ".qkv_proj",
    r"\.up_proj$": ".gate_up_proj",
    r"\.kv_a_proj_with_mqa$": ".fused_qkv_a_proj",
    r"\.in_proj_z$": ".in_proj_qkvz",
    r"\.in_proj_b$": ".in_proj_ba",
    r"\.experts\.(0\.)?\w+$": ".experts",
}


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """The names of a layer's modules in a model's checkpoints. The defaults are DeepSeek's.

    A server fuses `q_proj`, `k_proj` and `v_proj` into one GEMM, so all three must have the same
    type. For each fused GEMM, the name of one of its modules is therefore enough.
    """

    root: str = "model"
    """The module that holds `layers`."""
    attention: str = "self_attn"
    qkv: str = "q_proj"
    o: str = "o_proj"
    mamba: str = "mamba"
    delta_net_inputs: tuple[str, str] = ("in_proj_qkvz", "in_proj_ba")
    mlp: str = "mlp"
    up: str = "up_proj"
    down: str = "down_proj"
    experts: str = "mlp.experts.0.down_proj"
    shared_experts: str = "mlp.shared_experts"

    def root_in(self, entries: Iterable[str]) -> str:
        """Returns the module that holds `layers`, as a quantisation config's entries name it."""
        text = " ".join(entries).replace("\\", "")  # a regex escapes its dots
        for marker, root in _NESTED_ROOTS.items():
            if marker in text:
                return root
        return self.root


class Matching(enum.Enum):
    """How a quantiser reads an entry of a list of modules.

    An entry that starts with `re:` is always a regex. A name's parts lie between its dots. Matched
    by whole parts, `mlp.gate` picks `layers.0.mlp.gate`, but not `layers.0.mlp.gate_proj`.
    """

    EXACT = enum.auto()
    """compressed-tensors: an entry is a module's whole name."""
    GLOB = enum.auto()
    """Quark: an entry is a shell pattern for the whole name."""
    GLOB_OR_PARTS = enum.auto()
    """ModelOpt: an entry is a shell pattern, or some whole parts of the name."""
    REGEX_OR_PARTS = enum.auto()
    """transformers: an entry is a regex for the name's first parts, or some whole parts of it."""


class ModuleList:
    """A list of modules in a quantisation config."""

    def __init__(self, entries: Iterable[str], matching: Matching, place: str) -> None:
        self._matching = matching
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            is_glob_or_regex = matching is not Matching.EXACT and _SPECIAL_CHARACTERS.search(entry)
            if entry.startswith("re:") or is_glob_or_regex:
                self._patterns.append(_compiled(entry, matching, place))
            else:
                self._names.add(entry.strip("."))

    def covers(self, module: str) -> bool:
        """Returns whether the list picks a module, given its whole name in the checkpoint."""
        if any(pattern.match(module) for pattern in self._patterns):
            return True
        # Some configs list the server's name for a fused module instead, such as `qkv_proj`.
        names = {module}
        for pattern, fused_name in _SERVER_NAMES.items():
            names.add(re.sub(pattern, fused_name, module))
        if self._matching in (Matching.GLOB_OR_PARTS, Matching.REGEX_OR_PARTS):
            for name in list(names):
                names.update(_dotted_substrings(name))
        return not self._names.isdisjoint(names)


def _compiled(entry: str, matching: Matching, place: str) -> re.Pattern[str]:
    """Returns an entry as a regex that is matched from the start of a module's name."""
    # transformers' lists also hold shell patterns such as `*.o_proj`, which are no valid regex.
    is_regex = matching is Matching.REGEX_OR_PARTS and not entry.startswith("*")
    if entry.startswith("re:"):
        regex = entry.removeprefix("re:")
    elif is_regex:
        # The match must end where a part ends: just after a dot, before a dot, or at the end.
        regex = rf"(?:{entry})(?:(?<=\.)|(?=\.|$))"
    elif matching is Matching.GLOB:
        regex = fnmatch.translate(entry)
    else:
        # The pattern may match the module itself, or a module that contains it.
        regex = f"{fnmatch.translate(entry)}|{fnmatch.translate(entry + '.*')}"
    try:
        return re.compile(regex)
    except (re.error, RecursionError, OverflowError) as error:
        raise TuneError(
            f"{place} picks modules by the faulty pattern '{entry[:80]}' ({error}); mend it"
        ) from None


def _dotted_substrings(name: str) -> list[str]:
    """Returns `a`, `a.b` and `b` for `a.b`."""
    parts = name.split(".")
    spans = itertools.combinations(range(len(parts) + 1), 2)
    return [".".join(parts[start:end]) for start, end in spans]
