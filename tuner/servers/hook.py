"""Computes the environment variables of vLLM and SGLang that an export's `apply.sh` has to set.

`apply.sh` calls `apply` last, when the variables that select the exported tables are already in
`context.environment`. The server's machine may not have `tune`, so each export carries a copy of
this module. The module must therefore import only the standard library and `deploy`.
"""

from collections.abc import Mapping
from pathlib import Path

from tuner.export.deploy import HookContext, digest

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_OUR_PREFIXES = ("AITER_", "PYTORCH_TUNABLEOP_")


def is_on(value: str) -> bool:
    return value.strip().lower() in ("1", "true", "yes", "y", "on")


def apply(context: HookContext) -> dict[str, str]:
    """Returns the variable that turns AITER on or off and, for vLLM, those for caches and Ray."""
    # The setting `switch` is the name of the server's variable that turns AITER on.
    variables = _aiter_switch(context) if context.settings["switch"] else {}
    if context.settings["server"] == "vllm":
        variables |= _own_compile_cache(context.environment)
        variables |= _copied_to_ray_workers(context.environment)
    return variables


def _aiter_switch(context: HookContext) -> dict[str, str]:
    """Turns AITER on or off as it was during tuning, unless the user has set the variable."""
    name, is_wanted = context.settings["switch"], context.settings["uses_aiter"]
    state = "on" if is_wanted else "off"
    given = context.environment.get(name)
    if not given:
        context.note(f"turned AITER {state} with {name}={int(is_wanted)}")
        return {name: str(int(is_wanted))}
    if is_on(given) != is_wanted:
        context.note(f"{name} is {given}, but this export is for a server with AITER {state}")
    return {}


def _own_compile_cache(environment: Mapping[str, str]) -> dict[str, str]:
    """Gives vLLM a separate compile cache for each set of AITER's tables.

    The tables choose a layer's kernel and the layout of its weights, but they are not in the key of
    vLLM's compile cache. A model that was compiled with other tables fails or gives wrong results.
    """
    # The path of an exported table contains a hash of its rows, so the paths identify the tables.
    tables = sorted(
        (name, path) for name, path in environment.items() if name.startswith("AITER_CONFIG_")
    )
    if not tables:
        return {}
    caches = environment.get("XDG_CACHE_HOME") or "~/.cache"
    usual = environment.get("VLLM_CACHE_ROOT") or f"{caches}/vllm"
    return {"VLLM_CACHE_ROOT": str(Path(usual).expanduser() / f"tune-{digest(tables)}")}


def _copied_to_ray_workers(environment: Mapping[str, str]) -> dict[str, str]:
    """Makes vLLM copy our variables to the workers that it starts through Ray."""
    given = [prefix.strip() for prefix in environment.get(_RAY_PREFIXES, "").split(",")]
    prefixes = dict.fromkeys([*filter(None, given), *_OUR_PREFIXES])  # each prefix once, in order
    return {_RAY_PREFIXES: ",".join(prefixes)}
