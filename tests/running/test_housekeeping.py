"""`status`, `gc` and `rebuild`, on a stored study."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import TINY, fsray_command, run_without_ray
from processes import free_port

from fsray import Study
from fsray.host.secrets import redact
from fsray.running import whole_run
from fsray.store.store import Store
from fsray.tracking.addresses import default_uri
from fsray.tracking.tracker import MlflowClient

STORED = Study(
    "stored",
    presets={"demo": TINY | {"source": ["digits", "none"], "method": ["baseline", "fine_affine"]}},
)


@pytest.fixture(scope="module")
def first(data, tmp_path_factory):
    return STORED.run(data=data, out=tmp_path_factory.mktemp("first"), in_process=True)


@pytest.fixture
def out(first, tmp_path):
    """With nothing but the store."""
    return shutil.copytree(first.folder.parents[1] / "store", tmp_path / "out" / "store").parent


def files(out):
    return {path.relative_to(out) for path in out.rglob("*") if path.is_file()}


def test_a_store_alone_gives_the_tables_and_mlflow(first, out):
    result = fsray_command("rebuild", "--out", out)
    assert (result.exit_code, "4 of 4 cells finished" in result.stdout) == (0, True)
    cells = pd.read_csv(out / "stored/demo/cells.csv", dtype={"run_id": str})
    client = MlflowClient(default_uri(out))
    logged = [client.get_run(run).data.metrics["accuracy"] for run in cells["run_id"]]
    for accuracies in (cells["accuracy"].tolist(), logged):
        assert accuracies == pytest.approx(first.cells["accuracy"].tolist())


def test_results_of_a_parent_that_is_gone_or_replaced_are_not_counted(out):
    assert "4 of 4 cells finished" in fsray_command("status", "stored", "--out", out).stdout
    store = Store(out / "store")
    (trained,) = (each for each in store.find_all().values() if each.manifest.kind == "pretrain")
    other = trained.manifest.model_copy(update={"checksums": {"encoder.safetensors": "0"}})
    store.files.write(f"manifests/{other.key}.json", other.model_dump_json().encode())
    (row,) = json.loads(fsray_command("status", "--out", out, "--json").stdout)
    assert (row["cells"]["finished"], row["stages"]["pretrain"]) == (2, {"total": 1, "done": 1})


def test_gc_deletes_only_when_told_and_keeps_every_result(out, data):
    run_without_ray(data, out / "store")
    stages = len((store := Store(out / "store")).find_all())
    before, everything = files(out), ["--kind", "images,weights", "--unused"]
    assert "Nothing to delete" in fsray_command("gc", "--out", out).stdout
    shown = fsray_command("gc", "--out", out, *everything)
    assert ("unused pretrain" in shown.stdout, "--delete" in shown.stdout) == (True, True)
    assert files(out) == before

    listed = json.loads(fsray_command("gc", "--out", out, *everything, "--delete", "--json").stdout)
    assert before - files(out) == {Path("store", each["name"]) for each in listed["files"]}
    kinds = {each.manifest.kind for each in store.find_all().values() if store.is_intact(each)}
    assert (kinds, len(store.find_all())) == ({"pretrain", "features", "evaluate"}, stages)


def test_gc_keeps_the_work_of_a_grid_after_a_narrower_one(out, data):
    STORED.run(set={"source": "none"}, data=data, out=out, in_process=True)
    assert "Nothing to delete" in fsray_command("gc", "--unused", "--out", out).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gc", "--kind", "evaluate"], "never deleted"),
        (["gc", "--kind", "feature"], "Did you mean 'features'"),
        (["gc", "--storage", "/dev/null/x"], "There is no store"),
        (["status", "store"], "Did you mean 'stored'"),
        (["rebuild", "--preset", "paper"], "Unknown preset"),
    ],
)
def test_mistakes_are_refused(out, words, message):
    result = fsray_command(*words, "--out", out)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "words",
    [["gc", "--delete"], ["status"], ["rebuild"], ["run", "ways"], ["run", "ways", "--plan"]],
)
def test_every_command_refuses_a_newer_store(out, words):
    (out / "store" / "store.json").write_text('{"format": 3}')
    before, result = files(out), fsray_command(*words, "--out", out)
    assert (result.exit_code, "Upgrade fsray" in result.stderr, files(out)) == (2, True, before)


def test_without_an_outline_nothing_counts_as_unused(out):
    shutil.rmtree(out / "store" / "runs")
    result = fsray_command("gc", "--unused", "--out", out)
    assert (result.exit_code, "names no study" in result.stderr) == (2, True)


def test_an_mlflow_that_stays_down_costs_no_table(out, data, monkeypatch, capsys):
    monkeypatch.setattr(whole_run, "_PAUSES_FOR_MLFLOW", (0,))
    results = STORED.run(
        data=data,
        out=out,
        tracking_uri=f"postgresql://me:pass-word@127.0.0.1:{free_port()}/runs",
    )
    said = capsys.readouterr().err
    assert (results.finished, "missing some runs" in said, "pass-word" in said) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hunter22@host/db",
        "postgresql://me:a/b@hunter22@host",
        "postgresql://host/db?user=me&password=hunter22",
        "https://host/key?X-Amz-Signature=hunter22&x=1",
        "denied for hunter22-of-aws",
    ],
)
def test_credentials_are_masked(text, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter22-of-aws")
    assert "hunter22" not in redact(text)
    assert ("host" in redact(text)) == ("host" in text)
