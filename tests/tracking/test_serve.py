"""`fsray serve` on SQLite, and the snapshots that carry its runs from one head to the next."""

import re
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import psutil
import pytest
from mlflow import MlflowException

from fsray.errors import InputError
from fsray.store.files import open_files
from fsray.tracking.snapshots import Snapshots
from fsray.tracking.tracker import open_client
from fsray.tracking.ui import server_environment


@pytest.fixture(params=["disk", "s3"])
def files(request, tmp_path):
    on_s3 = request.param == "s3"
    return open_files(request.getfixturevalue("bucket") if on_s3 else tmp_path / "store")


@pytest.fixture
def head(files, tmp_path):
    """Starts on a machine of some name, as the server does."""

    def start(name):
        (tmp_path / name).mkdir(exist_ok=True)
        snapshots = Snapshots(files, tmp_path / name)
        snapshots.restore()
        return snapshots

    return start


def add_run(snapshots, name):
    with closing(sqlite3.connect(snapshots.database)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS runs (name)")
        database.execute("INSERT INTO runs VALUES (?)", [name])


def runs_of(snapshots):
    with closing(sqlite3.connect(snapshots.database)) as database:
        return "".join(name for (name,) in database.execute("SELECT name FROM runs"))


def save_runs(snapshots, names):
    for name in names:
        add_run(snapshots, name)
        snapshots.save()


def stored(files):
    return sorted(entry.name for entry in files.list("mlflow/snapshots"))


def test_a_new_head_has_the_last_saved_runs_and_old_snapshots_go(head, files):
    save_runs(head("first"), "abcd")
    second = head("second")
    assert runs_of(second) == "abcd"
    before = stored(files)
    second.save()
    assert stored(files) == before  # nothing has changed
    assert len(before) == 2


def test_a_restart_keeps_unsaved_runs_unless_another_head_has_saved_since(head):
    save_runs(first := head("first"), "a")
    add_run(first, "b")
    first = head("first")
    assert runs_of(first) == "ab"
    first.save()
    save_runs(head("second"), "c")
    assert runs_of(head("first")) == "abc"


def test_a_transaction_in_progress_is_not_saved(head):
    add_run(first := head("first"), "a")
    with closing(sqlite3.connect(first.database)) as writer:
        writer.execute("INSERT INTO runs VALUES ('half')")
        first.save()
    assert runs_of(head("second")) == "a"


def test_two_heads_at_once_keep_each_others_snapshots(head, files):
    first, second = head("first"), head("second")
    save_runs(first, "ab")
    theirs = set(stored(files))
    save_runs(second, "wxyz")
    assert theirs < set(stored(files))


@pytest.mark.parametrize("kept_bytes", [0, 5000])
def test_a_damaged_snapshot_is_refused_and_the_one_before_it_serves(head, files, kept_bytes):
    save_runs(head("first"), "ab")
    newest = stored(files)[-1]
    files.write(newest, files.read(newest)[:kept_bytes])
    with pytest.raises(InputError, match=f"{newest} is damaged"):
        head("second")
    files.delete(newest)
    assert runs_of(head("second")) == "a"


def test_an_emptied_database_is_not_saved(head, files):
    save_runs(first := head("first"), "a")
    before = stored(files)
    first.database.write_bytes(b"")
    with pytest.raises(OSError, match="damaged"):
        first.save()
    assert stored(files) == before


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def command(storage, out, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--storage", storage, "--out", out, "--port", port, *options]
    return [sys.executable, "-m", "fsray", "serve", *map(str, options)], f"http://127.0.0.1:{port}"


@pytest.fixture
def serve(monkeypatch):
    def start(*options):
        words, url = command(*options)
        server = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        token = re.match(rf"Serving MLflow at {url}/\?token=(\w+)", server.stdout.readline())[1]
        with pytest.raises(MlflowException, match="needs its token"):
            open_client(url).create_experiment("by another user")
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
        return server, open_client(url)

    with ExitStack() as stack:
        yield start


@pytest.mark.slow
def test_runs_and_artifacts_outlast_sigterm_and_a_killed_server(serve, bucket, tmp_path):
    files = open_files(bucket)
    server, client = serve(bucket, tmp_path / "first", "--save-every", 3600)
    run = client.create_run(client.create_experiment("study")).info.run_id
    client.log_text(run, "norm: fn", "settings.txt")
    refused = subprocess.run(command(bucket, tmp_path / "first")[0], capture_output=True, text=True)
    assert (refused.returncode, "Another `fsray serve`" in refused.stderr) == (2, True)
    assert stored(files) == []
    server.terminate()
    assert server.wait(120) == 0

    server, client = serve(bucket, tmp_path / "second", "--save-every", 0.2)
    assert [each.path for each in client.list_artifacts(run)] == ["settings.txt"]
    assert files.read(f"mlflow/artifacts/1/{run}/artifacts/settings.txt") == b"norm: fn"
    client.set_tag(run, "note", "saved unasked")
    wait_until(lambda: b"saved unasked" in (files.read(stored(files)[-1]) or b""))

    children = psutil.Process(server.pid).children(recursive=True)
    sockets = [each for child in children for each in child.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    server.kill()
    assert psutil.wait_procs(children, timeout=120)[1] == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("-missing", [], "bucket does not exist"),
        ("", ["--database", "mysql://me:hunter2@localhost/runs"], "takes a postgresql://"),
        ("", ["--stop-with", 2**22 + 1], "there is none"),
    ],
)
def test_a_server_that_could_not_keep_its_runs_is_refused(bucket, tmp_path, name, options, message):
    words, _ = command(bucket + name, tmp_path / "out", *options)
    refused = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert refused.returncode == 2
    assert message in refused.stderr
    assert "hunter2" not in refused.stderr
    assert list(tmp_path.rglob("*.db")) == []


def test_mlflow_is_given_an_address_without_its_password():
    environment = server_environment("postgresql://me:p%40ss/word@db:5433/runs?sslmode=require")
    address = "postgresql+psycopg2://me@db:5433/runs?sslmode=require"
    assert environment["MLFLOW_BACKEND_STORE_URI"] == address
    assert environment["PGPASSWORD"] == "p@ss/word"
