# Sourced by the other scripts: prepares .venv, with the extra named in $1, and sets $python.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
python=$venv/bin/python
stamp=$venv/installed-${1:-base}

install_environment() {
    local base=${PYTHON:-python3}
    "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "error: $base is older than Python 3.11; set PYTHON to a newer one" >&2
        return 2
    }
    echo "Setting up $venv (once)..." >&2
    [ -x "$python" ] || "$base" -m venv "$venv"
    # The user's torch may be a ROCm build in an environment of its own: see it, never replace it.
    "$base" -c 'import importlib.util as u, pathlib
if torch := u.find_spec("torch"): print(pathlib.Path(torch.origin).parents[1])' \
        >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/user-torch.pth"
    local install=("$python" -m pip install --quiet --disable-pip-version-check)
    if ! has torch; then
        [ ! -e /dev/kfd ] || echo "This machine has an AMD GPU: to time on it, install a ROCm" \
            "build of torch, delete $venv and run this again." >&2
        "${install[@]}" torch==2.13.0
    fi
    # An installed torch is pinned, so that pip fails rather than swap it for another build.
    "$python" -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))' \
        >"$venv/constraints.txt"
    "${install[@]}" --constraint "$venv/constraints.txt" --editable "$root${1:+[$1]}"
    # GPU builds of torch bring their own Triton; the tests need one beside a CPU build too.
    if [ "${1:-}" = dev ] && ! has triton; then "${install[@]}" triton==3.6.0; fi
    cp "$root/pyproject.toml" "$stamp"
}

has() { "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$1"; }

if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    mkdir -p "$venv"
    (
        flock 9
        if ! cmp -s "$root/pyproject.toml" "$stamp"; then install_environment "${1:-}" >&2; fi
    ) 9>"$venv/lock"
fi
