#!/usr/bin/env bash
# run.sh VENV [pytest options]
# Installs what the cluster tests need, and runs them as root.
set -euo pipefail
venv=$1
shift
as_root=()
((EUID == 0)) || as_root=(sudo)

packages=(git iproute2 munge openssh-client openssh-server postgresql procps rsync
    slurm-client slurmctld slurmd tmux)
installed=$(dpkg-query --show --showformat='${db:Status-Status}\n' "${packages[@]}" 2>/dev/null |
    grep -cx installed || true)
if ((installed < ${#packages[@]})); then
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi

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
