"""Runs fsray as a user does, in a process of its own that a test can watch and disturb."""

import contextlib
import itertools
import os
import signal
import socket
import sys
import time
from types import SimpleNamespace

import psutil
from helpers import STUDY, as_options

from fsray.tracking.addresses import default_uri
from fsray.tracking.tracker import MlflowClient


def heed_ctrl_c():
    """A shell's background jobs, and their children, inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.setpgid(0, 0)


def watch(arguments, folder, on_poll=lambda process: None):
    """Run Python in `folder`, noting every process it starts and every address they use."""
    # MLflow keeps quiet by itself under pytest and CI, which would hide a missing setting of ours.
    hidden = ("MLFLOW_", "PYTEST_", "CI", "GITHUB_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(
            command, cwd=folder, env=env, stdout=stdout, stderr=stderr, preexec_fn=heed_ctrl_c
        )
    family, addresses, deadline = {process}, set(), time.monotonic() + 300
    polls = itertools.count()
    try:
        while process.poll() is None:
            assert time.monotonic() < deadline
            with contextlib.suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                family.update(members)
                for member in members if next(polls) % 5 == 0 else ():
                    ends = (end for each in member.net_connections() for end in each[3:5])
                    addresses |= {end.ip for end in ends if end}
            on_poll(process)
            time.sleep(0.1)
    finally:
        psutil.wait_procs(family - {process}, timeout=10)
        survivors = [each for each in family if each.is_running() and each.status() != "zombie"]
        for survivor in survivors:
            survivor.kill()
    return SimpleNamespace(
        status=process.returncode,
        stdout=(folder / "stdout").read_text(),
        stderr=(folder / "stderr").read_text(),
        addresses={address.removeprefix("::ffff:") for address in addresses},
        survivors=survivors,
        out=folder / "fsray-out",
        results=folder / "fsray-out" / "ablation_affines" / "demo",
    )


def run_study(folder, data, settings, *options, **watching):
    relative = os.path.relpath(data, folder)
    return watch([STUDY, "--data", relative, *as_options(settings), *options], folder, **watching)


def mlflow_runs(out, uri=None):
    client = MlflowClient(uri or default_uri(out))
    experiment = client.get_experiment_by_name("ablation_affines/demo")
    return client, {run.info.run_id: run for run in client.search_runs([experiment.experiment_id])}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_for_port(port):
    deadline = time.monotonic() + 180
    while True:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        assert time.monotonic() < deadline
        time.sleep(0.2)
