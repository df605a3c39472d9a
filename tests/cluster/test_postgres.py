"""MLflow on a real PostgreSQL, whose password nothing may repeat."""

import json
import shlex
from pathlib import Path
from urllib.parse import quote

import pytest
from expected import STUDY, assert_one_run_a_cell, episodes_in, files_holding, of_seeds, options
from hosts import wait_for
from lab import STORE

pytestmark = pytest.mark.cluster

MARK = "kestrel4471"  # the part of the password that no escaping changes
PASSWORD = f"p@ss/{MARK}%"
TOKEN = "0123456789abcdef"
SERVER = "http://127.0.0.1:5000"


def address(database, password=PASSWORD):
    return f"postgresql://mlflow:{quote(password, safe='')}@storage/{database}"


def as_postgres(lab, command):
    programs = max(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: int(path.parent.name)
    )
    return lab["storage"].output(f"cd /tmp && runuser -u postgres -- {programs}/{command}")


def assert_no_password(lab, database, *folders):
    dump = as_postgres(lab, f"pg_dump -h /tmp {database}")
    assert "fsray.key" in dump
    assert MARK not in dump
    assert files_holding(MARK, lab.copy_of_store(), *folders) == []


@pytest.fixture(scope="module")
def laptop(lab):
    as_postgres(lab, "initdb --no-sync -D /tmp/postgres")
    with lab["storage"].path("/tmp/postgres/pg_hba.conf").open("a") as rules:
        rules.write("host all mlflow 192.0.2.0/24 scram-sha-256\n")
    settings = "-c listen_addresses=storage -c fsync=off -k /tmp"
    as_postgres(lab, f"pg_ctl start --wait -t 300 -D /tmp/postgres -l postgres.log -o '{settings}'")
    statements = [f"CREATE USER mlflow PASSWORD '{PASSWORD}'"]
    statements += [f"CREATE DATABASE {name} OWNER mlflow" for name in ("direct", "served")]
    as_postgres(lab, "psql -h /tmp " + " ".join(f"-c {shlex.quote(each)}" for each in statements))
    for name in ("FSRAY_MLFLOW_TOKEN", "MLFLOW_TRACKING_TOKEN"):
        lab["laptop"].add_to_profile(f"export {name}={TOKEN}")
    return lab["laptop"]


def run_study(laptop, out, uri, check=True):
    words = [STUDY, *options(0), "--storage", STORE, "--out", out, "--tracking-uri", uri]
    done = laptop.run(shlex.join(["python", *words]), check)
    assert MARK not in done.stdout + done.stderr
    return done


def test_a_study_logs_straight_to_postgresql_and_the_ui_shows_it(lab, laptop, undisturbed):
    run_study(laptop, "/tmp/direct", address("direct"))
    out = laptop.path("/tmp/direct")
    assert episodes_in(out) == of_seeds(undisturbed, 0)

    command = f"exec fsray ui --no-browser --port 5001 --tracking-uri {address('direct')}"
    laptop.start(command, "/tmp/direct/ui.log")
    laptop.wait_for_port(5001, "/tmp/direct/ui.log")
    assert_one_run_a_cell(lab.mlflow_runs("laptop", "http://127.0.0.1:5001"), out)
    assert f"/?token={TOKEN}#/experiments/" in (out / "ui.log").read_text()
    assert not laptop.is_running(MARK)
    assert_no_password(lab, "direct", out)


def test_a_study_logs_to_a_server_on_postgresql(lab, laptop):
    laptop.add_to_profile(f"export FSRAY_MLFLOW_DATABASE={address('served')}")
    laptop.run("mkdir /tmp/served")
    server = laptop.start(f"exec fsray serve --storage {STORE}", "/tmp/served/serve.log")
    laptop.wait_for_port(5000, "/tmp/served/serve.log")
    run_study(laptop, "/tmp/served", SERVER)

    out, runs = laptop.path("/tmp/served"), lab.mlflow_runs("laptop", SERVER)
    assert_one_run_a_cell(runs, out)
    assert not laptop.is_running(MARK)
    assert not lab["storage"].reaches(laptop.address, 5000)
    laptop.run("kill $(pgrep -f 'bin/fsray [s]erve')")
    wait_for(lambda: server.poll() is not None, "the server to stop")
    assert server.returncode == 0

    assert lab.mlflow_runs("laptop", address("served")) == runs
    settings = list(lab.copy_of_store().glob("mlflow/artifacts/*/*/artifacts/settings.json"))
    assert {json.loads(file.read_text()).get("norm") for file in settings} >= {"bn", "fn"}
    assert_no_password(lab, "served", out)


def test_a_wrong_password_is_refused_and_not_repeated(laptop):
    wrong = address("direct", f"not-{MARK}")
    for refused in (
        run_study(laptop, "/tmp/refused", wrong, check=False),
        laptop.run(f"fsray serve --port 5002 --database {wrong}", check=False),
        laptop.run(f"fsray ui --port 5002 --tracking-uri {wrong}", check=False),
    ):
        assert refused.returncode == 2
        assert "password authentication failed" in refused.stderr
        assert MARK not in refused.stdout + refused.stderr
