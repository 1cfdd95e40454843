# Sourced by the other scripts: prepares .venv, with the extra named in $1, and sets $python.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${TUNE_VENV:-$root/.venv}
python=$venv/bin/python
stamp=$venv/installed-${1:-base}

install_environment() {
    local base=${PYTHON:-python3}
    "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
        echo "error: $base is older than Python 3.10; set PYTHON to a newer one" >&2
        return 2
    }
    echo "Setting up $venv (once)..." >&2
    [ -x "$python" ] || "$base" -m venv "$venv"
    # A server's packages are seen, and never changed. Unlike a plain path, `addsitedir` also reads
    # the .pth files by which an editable AITER is found.
    "$base" -c 'import importlib.util, site, sys
if any(map(importlib.util.find_spec, ("torch", "aiter"))):
    for folder in filter(sys.path.__contains__, [site.getusersitepackages(), *site.getsitepackages()]):
        print(f"import site; site.addsitedir({folder!r})")' \
        >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/user-torch.pth"
    local install=("$python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts)
    "${install[@]}" --editable "$root${1:+[$1]}"
    # Ray installs a script named `tune` too, which may have replaced ours.
    cp "$venv/bin/tuner" "$venv/bin/tune"
    if ! has torch && [ -e /dev/kfd ]; then
        echo "This machine has an AMD GPU: to time on it, install a ROCm build of torch," \
            "delete $venv and run this again." >&2
    fi
    # Only timing and the tests need torch. GPU builds bring their own Triton.
    if ! has torch && [[ ${1:-} = dev || -e /dev/nvidiactl ]]; then "${install[@]}" torch==2.13.0; fi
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
