"""A Ray of its own for a Slurm job of several nodes.

    slurm_ray.py run STUDY [options]     in the batch script: start the Ray, then the study
    slurm_ray.py node ADDRESS FOLDER     on each node, through srun

It has its own token, ports and folder, and ends with the job's step. `ray stop`, which would end
the user's other jobs on these nodes, is never called.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from unittest import mock

_PATIENCE_SECONDS = 600
_OBJECT_STORE_BYTES = 2**27  # artifacts travel through fsray's store, not Ray's
_FREE_PORT_OPTIONS = ("min-worker-port", "max-worker-port", "dashboard-agent-listen-port")


def run(study: list[str]) -> int:
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_worker_niceness="0",
    )
    with socket.create_server(("", 0)) as free:
        address = f"{_own_address()}:{free.getsockname()[1]}"
    folder = f"/tmp/fsray-{secrets.token_hex(4)}"  # socket paths must be short
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    step = ["srun", f"--ntasks={nodes}", "--ntasks-per-node=1", "--export=ALL", "--quiet"]
    step += [f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}", "--kill-on-bad-exit=0"]
    ray = subprocess.Popen(
        [*step, sys.executable, __file__, "node", address, folder], stdin=subprocess.PIPE
    )
    try:
        _wait_for_nodes(address, nodes, ray)
        driver = subprocess.Popen(
            [sys.executable, *study], env=os.environ | {"FSRAY_ADDRESS": address}
        )
        signal.signal(signal.SIGTERM, lambda *_: driver.terminate())
        return driver.wait()
    finally:
        with suppress(subprocess.TimeoutExpired):
            ray.communicate(timeout=60)  # the end of their input stops the nodes


def node(address: str, folder: str) -> int:
    host, port = address.split(":")
    listed_gpus = os.environ.get("SLURM_STEP_GPUS", "").replace(",", " ").split()
    options = [f"--{name}=0" for name in _FREE_PORT_OPTIONS]
    options += [
        f"--node-ip-address={_own_address()}",
        f"--num-cpus={os.environ['SLURM_CPUS_PER_TASK']}",
        f"--num-gpus={os.environ.get('SLURM_GPUS_ON_NODE', len(listed_gpus))}",
        f"--object-store-memory={_OBJECT_STORE_BYTES}",
        f"--temp-dir={folder}",
    ]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        options.append(f"--memory={megabytes * 2**20}")
    if host == _own_address():
        options += ["--head", f"--port={port}", "--no-monitor"]
        options += ["--include-dashboard=false", "--disable-usage-stats"]
    else:
        _wait_for_port(host, int(port))
        options.append(f"--address={address}")

    os.mkdir(folder, 0o700)  # noqa: PTH102
    # Ray's processes inherit this, and so outlive the study when Slurm ends the job. A study whose
    # Ray went first would wait for it in native code, deaf to signals, until Slurm killed it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        _start_ray(options)
        sys.stdin.read()
    finally:
        _stop_children()
        shutil.rmtree(folder, ignore_errors=True)
    return 0


def _own_address() -> str:
    """As Slurm knows it: a node's own name often stands for a loopback address."""
    record = subprocess.check_output(
        ["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]], text=True
    )
    return socket.gethostbyname(record.partition("NodeAddr=")[2].split()[0])


def _start_ray(options: list[str]) -> None:
    from ray.scripts.scripts import start

    # No option leaves these out. The dashboard process asks cloud metadata addresses where it
    # is, and the client server takes a fixed port.
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.node.Node.start_ray_client_server"),
    ):
        start.main(options, standalone_mode=False)


def _stop_children() -> None:
    import psutil

    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=10)


def _wait_for_port(host: str, port: int, ray: subprocess.Popen[bytes] | None = None) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and (ray is None or ray.poll() is None):
        with suppress(OSError):
            socket.create_connection((host, port), timeout=5).close()
            return
        time.sleep(0.5)
    sys.exit(f"Error: the job's Ray did not start on {host}.")


def _wait_for_nodes(address: str, count: int, ray: subprocess.Popen[bytes]) -> None:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    host, port = address.split(":")
    _wait_for_port(host, int(port), ray)
    client, deadline = GcsClient(address=address), time.monotonic() + _PATIENCE_SECONDS
    while (joined := len(client.get_all_node_info())) < count:
        if time.monotonic() > deadline or ray.poll() is not None:
            sys.exit(f"Error: only {joined} of the job's {count} nodes joined its Ray.")
        time.sleep(0.5)


if __name__ == "__main__":
    sys.exit(run(sys.argv[2:]) if sys.argv[1] == "run" else node(*sys.argv[2:]))
