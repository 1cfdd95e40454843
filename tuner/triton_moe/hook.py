"""Points a server at the exported config files. `apply.sh` runs this in the server's Python."""

import importlib.metadata

from tuner.export.deploy import DeployError, HookContext


def apply(context: HookContext) -> dict[str, str]:
    """Returns the server's variable, unless setting it would hide files that we did not race."""
    package, variable = context.settings["package"], context.settings["variable"]
    folder = context.folder / context.settings["folder"]
    if theirs := context.environment.get(variable):
        raise DeployError(
            f"{variable} already names {theirs}; unset it, or copy the files of {folder} there"
        )
    release = installed_release(package)
    if release != context.settings["release"]:
        raise DeployError(
            f"it is for {package} {context.settings['release']}, and this Python has "
            f"{release or 'none'}; tune and export again here"
        )
    return {variable: str(folder)}


def installed_release(package: str) -> str:
    found = importlib.metadata.distributions(name=package)
    return next((distribution.version for distribution in found), "")
