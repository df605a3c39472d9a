"""After any fault, the same command gives what an undisturbed run gives."""

import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pandas as pd
import psutil
import pytest
import safetensors.torch
from helpers import S3_LOGIN, TINY, fsray_command
from processes import free_port, mlflow_runs, run_study, wait_for_port

from fsray.store.files import open_files
from fsray.store.store import Store

pytestmark = pytest.mark.slow

EPOCHS = 120
GRID = TINY | {
    "norm": "bn",
    "method": ["baseline", "adabn"],
    "shots": [1, 2],
    "seed": [0, 1],
    "train.epochs": EPOCHS,
}
CELLS = 8


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSRAY_CHECKPOINT_SECONDS", "0.2")
        patch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # someone else's Ray, which must be left alone
        yield


@pytest.fixture(scope="module")
def undisturbed(data, tmp_path_factory):
    run = run_study(tmp_path_factory.mktemp("undisturbed"), data, GRID)
    assert run.status == 0, run.stderr
    return run


@pytest.fixture
def assert_recovered(undisturbed):
    def check(run, uri=None):
        assert (run.status, run.survivors) == (0, []), run.stderr
        pd.testing.assert_frame_equal(
            *(pd.read_parquet(each.results / "episodes.parquet") for each in (run, undisturbed))
        )
        _, runs = mlflow_runs(run.out, uri)
        assert {each.info.status for each in runs.values()} == {"FINISHED"}
        assert set(Counter(each.data.tags["fsray.key"] for each in runs.values()).values()) == {1}
        cells = pd.read_csv(run.results / "cells.csv", dtype={"run_id": str})
        logged = [runs[run_id].data.metrics["accuracy"] for run_id in cells["run_id"]]
        assert logged == pytest.approx(cells["accuracy"].tolist())

    return check


class Trainings:
    """Follows the checkpoints of a store, whose epochs go back only if work was lost."""

    def __init__(self, folder):
        self._folder, self.seen = folder / "fsray-out/store/checkpoints", defaultdict(list)

    def have_passed(self, epoch):
        for file in self._folder.glob("?" * 64):
            with suppress(FileNotFoundError):
                notes = safetensors.torch.load(file.read_bytes()[32:])["notes.json"]
                losses = json.loads(notes.numpy().tobytes())["notes"].get("train_loss", ())
                self.seen[file.name].append(len(losses))
        return any(epochs[-1] > epoch for epochs in self.seen.values())

    def assert_none_went_back(self):
        assert self.seen
        assert all(epochs == sorted(epochs) for epochs in self.seen.values())


def once(condition, action):
    """A function for `on_poll`, which records in `.calls` that it acted."""

    def on_poll(process):
        if condition(process) and not on_poll.calls:
            on_poll.calls.append(action(process))

    on_poll.calls = []
    return on_poll


def children(process, title):
    with suppress(psutil.Error):
        return [each for each in process.children(True) if title in " ".join(each.cmdline()[:1])]
    return []


def status(folder, *options):
    result = fsray_command("status", "--out", folder / "fsray-out", "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)[-1]


def test_killed_workers_are_replaced_and_go_on_from_their_checkpoints(
    data, tmp_path, assert_recovered
):
    trainings = Trainings(tmp_path)
    kill = once(
        lambda _: trainings.have_passed(EPOCHS / 3),
        lambda process: [each.kill() for each in children(process, "ray::Implicit")],
    )
    assert_recovered(run_study(tmp_path, data, GRID, on_poll=kill))
    assert kill.calls[0]
    trainings.assert_none_went_back()


def test_a_driver_killed_at_random_moments(data, tmp_path, assert_recovered):
    draw, trainings, out = random.Random(5), Trainings(tmp_path), tmp_path / "fsray-out"
    epoch, stages, runs = draw.randint(30, 80), draw.randint(6, 12), draw.randint(11, 16)
    size = draw.randint(50_000, 200_000)  # of MLflow's database, while it is set up

    def logged():
        uri = f"file:{out}/mlflow.db?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, 0, uri=True)) as database:
            return database.execute("SELECT count(*) FROM runs").fetchone()[0]
        return 0

    def look_then_kill(process):
        process.suspend()
        seen = status(tmp_path)["state"], fsray_command("gc", "--out", out, "--delete")
        process.kill()
        return seen

    for moment in (
        lambda: any(file.stat().st_size > size for file in out.glob(".mlflow-draft-" + "?" * 32)),
        lambda: trainings.have_passed(epoch),
        lambda: trainings.have_passed(0) and len(list(out.glob("store/manifests/*.json"))) > stages,
        lambda: logged() >= runs,
    ):
        kill = once(lambda _, moment=moment: moment(), look_then_kill)
        assert run_study(tmp_path, data, GRID, on_poll=kill).status == -signal.SIGKILL
        ((state, refused),) = kill.calls
        assert (state, refused.exit_code, "is running" in refused.stderr) == ("running", 2, True)
        assert status(tmp_path)["state"] == "killed"
        assert fsray_command("gc", "--out", out, "--delete").exit_code == 0
    trainings.assert_none_went_back()
    assert_recovered(run_study(tmp_path, data, GRID))
    assert status(tmp_path)["cells"] == {"total": CELLS, "finished": CELLS, "failed": 0}


def test_signals_while_ray_starts_and_while_it_trains(data, tmp_path, assert_recovered):
    trainings = Trainings(tmp_path)
    for stop, moment in (
        (signal.SIGTERM, lambda process: children(process, "gcs_server")),
        (signal.SIGINT, lambda _: trainings.have_passed(EPOCHS / 3)),
    ):
        # A terminal sends Ctrl-C to the whole process group.
        send = os.killpg if stop == signal.SIGINT else os.kill
        stopper = once(moment, lambda process, send=send, stop=stop: send(process.pid, stop))
        run = run_study(tmp_path, data, GRID, on_poll=stopper)
        assert (run.status, run.survivors, "Traceback" in run.stderr) == (1, [], False)
        assert status(tmp_path)["state"] == "interrupted"
    never = once(lambda _: trainings.have_passed(EPOCHS), print)
    assert_recovered(run_study(tmp_path, data, GRID, on_poll=never))
    trainings.assert_none_went_back()


def test_damaged_and_cleared_artifacts_are_computed_again(
    undisturbed, data, tmp_path, assert_recovered
):
    store = shutil.copytree(undisturbed.out, tmp_path / "fsray-out") / "store"
    assert fsray_command("gc", "--storage", store, "--kind", "features", "--delete").exit_code == 0
    for results in store.glob("artifacts/*/*/episodes.parquet"):
        results.write_bytes(results.read_bytes()[:-1])
    trained = next(each for each in Store(store).find_all().values() if each.manifest.curves)
    weights = trained.folder / "encoder.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x01\x02\x03\x04")

    run = run_study(tmp_path, data, GRID)
    assert_recovered(run)
    assert f"{CELLS + 4 + 1} damaged" in run.stderr
    stages = json.loads((run.results / "summary.json").read_text())["stages"]
    assert stages["pretrain"] == {"computed": 1, "reused": 1}


@pytest.mark.cluster  # mounting needs root
def test_a_disk_that_fills_up(data, tmp_path, assert_recovered):
    out, trainings = tmp_path / "fsray-out", Trainings(tmp_path)

    def fill(_):
        with suppress(OSError), (out / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))

    out.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", out], check=True)
    try:
        full = run_study(
            tmp_path, data, GRID, on_poll=once(lambda _: trainings.have_passed(EPOCHS / 3), fill)
        )
        assert (full.status, full.survivors, "Traceback" in full.stderr) == (1, [], False)
        assert "No space left on device" in full.stdout + full.stderr
        (out / "filler").unlink()
        never = once(lambda _: trainings.have_passed(EPOCHS), print)
        assert_recovered(run_study(tmp_path, data, GRID, on_poll=never))
        trainings.assert_none_went_back()
    finally:
        subprocess.run(["umount", "--lazy", out], check=True)


def test_the_study_goes_on_while_mlflow_is_down_and_catches_up(
    undisturbed, data, tmp_path, assert_recovered
):
    port, servers, trainings = free_port(), [], Trainings(tmp_path)
    database = shutil.copy(undisturbed.out / "mlflow.db", tmp_path)  # migrating takes a while
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE experiments SET name = 'earlier' WHERE experiment_id > 0")
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{database}"]

    def start():
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        servers.append(subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True))
        wait_for_port(port)

    def kill(_=None):
        os.killpg(servers[-1].pid, signal.SIGKILL)
        servers[-1].wait()

    def restart(process):
        process.suspend()  # or so short a study would end before the server is up
        start()
        process.resume()

    crash = once(lambda _: trainings.have_passed(0), kill)
    mend = once(lambda _: "will catch up" in (tmp_path / "stderr").read_text(), restart)
    uri = f"http://me:pass-word@127.0.0.1:{port}"
    start()
    try:
        run = run_study(
            *(tmp_path, data, GRID, "--tracking-uri", uri),
            on_poll=lambda process: (crash(process), mend(process)),
        )
        assert (len(crash.calls), len(mend.calls)) == (1, 1), run.stderr
        assert "pass-word" not in run.stdout + run.stderr
        assert_recovered(run, uri)
    finally:
        with suppress(ProcessLookupError):
            kill()


def test_two_studies_at_once_on_one_s3_store_and_all_rebuilt_from_it(
    data, tmp_path, bucket, assert_recovered
):
    remote = open_files(f"{bucket}/data")
    for file in (*data.glob("base/*/*"), *data.glob("novel/*/*")):
        remote.upload(file.relative_to(data).as_posix(), file)
    uri = f"sqlite:///{tmp_path}/shared.db"
    options = ["--storage", f"{bucket}/store", "--data", remote.location, "--tracking-uri", uri]
    folders = [tmp_path / name for name in ("one", "two", "rebuilt")]
    for folder in folders:
        folder.mkdir()
    with ThreadPoolExecutor(2) as threads:
        runs = list(
            threads.map(lambda at: run_study(at, data, GRID, *options, "--workers", 1), folders[:2])
        )
    assert [run.status for run in runs] == [0, 0]
    counts = [json.loads((run.results / "summary.json").read_text())["stages"] for run in runs]
    for kind, count in counts[0].items():
        assert count["computed"] + counts[1][kind]["computed"] == sum(count.values()), kind
    repeated = run_study(folders[0], data, GRID, *options)
    assert_recovered(repeated, uri)

    shutil.rmtree(tmp_path / "node")
    out = folders[2] / "fsray-out"
    assert fsray_command("rebuild", "--storage", f"{bucket}/store", "--out", out).exit_code == 0
    rebuilt = vars(repeated) | {"out": out, "results": out / "ablation_affines" / "demo"}
    assert_recovered(type(repeated)(**rebuilt))
    for name in ("table.tex", "differences.csv", "report.html"):
        assert (rebuilt["results"] / name).read_text() == (repeated.results / name).read_text()

    stored = open_files(f"{bucket}/store")
    everything = [stored.read(entry.name) for entry in stored.list("")]
    everything += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    for secret in S3_LOGIN.values():
        assert not any(secret.encode() in content for content in everything)
