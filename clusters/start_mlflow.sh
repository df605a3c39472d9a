#!/usr/bin/env bash
# Starts MLflow on the head for as long as its Ray lives, and returns once it answers.
set -euo pipefail
cd ~

# Ray has just been restarted, so its studies have ended, and their tmux has the old settings.
env -u TMUX TMUX_TMPDIR="$HOME/.fsray" tmux kill-server 2>/dev/null || true

address=http://127.0.0.1:$FSRAY_MLFLOW_PORT
[[ $FSRAY_TRACKING_URI == "$address" ]] || exit 0  # the cluster's file names another server

# The server inherits this lock, so the one before it has saved its runs and gone.
exec 9>~/.fsray/mlflow.lock
flock --wait 300 9 || {
    echo "Error: the previous MLflow server has not stopped; see ~/.fsray/mlflow.log." >&2
    exit 1
}

log=~/.fsray/mlflow.log
ray_head=$(pgrep --newest --euid "$EUID" --exact gcs_server)
: >"$log"
chmod 600 "$log"  # it has the link with the token
setsid fsray serve --out ~/.fsray --port "$FSRAY_MLFLOW_PORT" --stop-with "$ray_head" \
    </dev/null >>"$log" 2>&1 &
until grep -q "^Serving" "$log"; do
    kill -0 $! 2>/dev/null || {
        cat "$log" >&2
        exit 1
    }
    sleep 0.5
done
cat "$log"
