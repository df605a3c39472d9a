#!/usr/bin/env bash
# run.sh VENV [pytest options]
# Installs what the cluster tests need, and runs them as root.
set -euo pipefail
venv=$1
shift
as_root=()
((EUID == 0)) || as_root=(sudo)

xargs --arg-file tests/cluster/packages.txt .ci/apt-install

# What a node installs beyond this environment's packages.
wheels=$venv/node-wheels
versions=$("$venv/bin/python" clusters/versions.py)
if [[ $versions != "$(cat "$wheels/versions.txt" 2>/dev/null)" ]]; then
    rm -rf "$wheels"
    "$venv/bin/python" -m pip download --quiet --dest "$wheels" --constraint <(echo "$versions") \
        'ray[default]' uv hatchling editables
    echo "$versions" >"$wheels/versions.txt"
fi

"${as_root[@]}" "$venv/bin/python" -m pytest -m cluster --numprocesses 2 --dist loadfile "$@"
