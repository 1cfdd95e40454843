"""Holds the text of the three shell scripts that `folder.py` writes into each export.

The user sources `apply.sh` to make a server use the tuned tables, and `undo.sh` to stop that.
`build.sh` compiles what the tables need. Each script runs `main` in the export's copy of
`deploy.py`. For `apply.sh` and `undo.sh`, `main` prints shell commands, which the script evaluates.
"""

APPLY, UNDO, BUILD = "apply.sh", "undo.sh", "build.sh"
CODE = "deploy"
"""The folder of an export that holds the Python which the scripts run."""
FIRST_LINE = "# Source this in the shell that starts the server. It only sets variables."

# Replacing sys.path[0] takes the working folder off the path, so that a checkout there is not
# taken for an installed package. The scripts pass this text to `python -c` in single quotes.
_PYTHON_PROGRAM = f"""import sys
sys.path[0] = sys.argv[1] + "/{CODE}"
try:
    from tuner.export.deploy import main
except (ImportError, SyntaxError) as error:
    sys.exit("error: %s is damaged, or Python is older than 3.10 (%s)" % (sys.path[0], error))
main(*sys.argv[1:])"""

# The script is a link into the export's current version. `readlink` resolves it once, so all files
# come from one version even if a new export arrives meanwhile.
_RUN_PYTHON = f"""\"${{PYTHON:-python3}}\" -B -c '{_PYTHON_PROGRAM}' \\
    "$(dirname -- "$(readlink -f -- "$tune_script")")\""""

# This is the text of both `apply.sh` and `undo.sh`, with `ACTION` in place of `apply` or `undo`.
# It sets `tune_script` to its own path only if bash or zsh sources it, since a script that is
# executed cannot change the caller's variables. If Python fails, the script evaluates `false`, so
# that `source` fails too. In zsh, `${(%):-%x}` is the path of the sourced file. It is wrapped in
# `eval` so that other shells never parse it.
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
tune_commands=$({_RUN_PYTHON} ACTION) || tune_commands=false
eval "unset tune_script tune_commands; $tune_commands"
"""

_BUILD = f"""#!/bin/sh
# Compiles what the export changes, so that the server does not. It needs no GPU.
tune_script=${{BASH_SOURCE:-$0}}
{_RUN_PYTHON} build
"""

TEXTS = {
    APPLY: _SOURCED.replace("ACTION", "apply"),
    UNDO: _SOURCED.replace("ACTION", "undo"),
    BUILD: _BUILD,
}
