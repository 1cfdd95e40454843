"""Points vLLM or SGLang at the exported Triton MoE config files.

This module is copied into the export, and `apply.sh` calls its `apply` in the server's Python.
`config_files.export_part` writes the settings that `apply` reads.
"""

import importlib.metadata

from tuner.export.deploy import DeployError, HookContext


def apply(context: HookContext) -> dict[str, str]:
    """Returns the server's config variable, such as `VLLM_TUNED_CONFIG_FOLDER`, with our folder.

    Raises:
        DeployError: If the user has set the variable, since our folder would hide configs that we
            never timed, or if the server's release is not the one that the export was made for.
    """
    package, variable = context.settings["package"], context.settings["variable"]
    folder = context.folder / context.settings["folder"]
    if user_value := context.environment.get(variable):
        raise DeployError(
            f"{variable} already names {user_value}; unset it, or copy the files of {folder} there"
        )
    release = installed_release(package)
    if release != context.settings["release"]:
        raise DeployError(
            f"it is for {package} {context.settings['release']}, and this Python has "
            f"{release or 'none'}; tune and export again here"
        )
    return {variable: str(folder)}


def installed_release(package: str) -> str:
    """Returns the package's version, or "" if it is not installed."""
    for distribution in importlib.metadata.distributions(name=package):
        return distribution.version
    return ""
