"""Holds the text of an export's three shell scripts."""

APPLY, UNDO, BUILD = "apply.sh", "undo.sh", "build.sh"
CODE = "deploy"
"""The folder of an export that holds the Python which the scripts run."""
FIRST_LINE = "# Source this in the shell that starts the server. It only sets variables."

# Replacing sys.path[0] takes the working folder off the path, so that a checkout there is not
# taken for an installed package. The scripts pass this text to `python -c` in single quotes.
_START = f"""import sys
sys.path[0] = sys.argv[1] + "/{CODE}"
try:
    from tuner.export.deploy import main
except (ImportError, SyntaxError) as error:
    sys.exit("error: %s is damaged, or Python is older than 3.10 (%s)" % (sys.path[0], error))
main(*sys.argv[1:])"""

# The script is a link into the export's current version. `readlink` resolves it once, so all files
# come from one version even if a new export arrives meanwhile.
_RUN = f"""\"${{PYTHON:-python3}}\" -B -c '{_START}' \\
    "$(dirname -- "$(readlink -f -- "$tune_script")")\""""

_SOURCED = f"""{FIRST_LINE}
tune_script=
if [ -n "${{BASH_VERSION:-}}" ]; then
    [ "$BASH_SOURCE" = "$0" ] || tune_script=$BASH_SOURCE
elif [ -n "${{ZSH_VERSION:-}}" ]; then
    case $ZSH_EVAL_CONTEXT in *file) eval 'tune_script=${{(%):-%x}}' ;; esac
fi
if [ -z "$tune_script" ]; then
    unset tune_script
    echo "error: ACTION.sh must be sourced by bash or zsh; use: source ACTION.sh" >&2
    echo "From another shell, use: bash -c 'source ACTION.sh && exec YOUR_SERVER'" >&2
    return 2 2>/dev/null || exit 2
fi
tune_commands=$({_RUN} ACTION) || tune_commands=false
eval "unset tune_script tune_commands; $tune_commands"
"""

_BUILD = f"""#!/bin/sh
# Compiles what the export changes, so that the server does not. It needs no GPU.
tune_script=${{BASH_SOURCE:-$0}}
{_RUN} build
"""

TEXTS = {
    APPLY: _SOURCED.replace("ACTION", "apply"),
    UNDO: _SOURCED.replace("ACTION", "undo"),
    BUILD: _BUILD,
}
