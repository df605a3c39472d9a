"""Real MLflow, on SQLite."""

import math
from dataclasses import replace

import pytest

from fsray.tracking import tracker as tracker_module
from fsray.tracking.runs import CURRENT_TAG, ERROR_TAG, KEY_TAG, SETTINGS_TAG, RunRecord
from fsray.tracking.tracker import MlflowClient, Tracker
from fsray.tracking.ui import default_uri

RECORD = RunRecord("key", "fn/5-shot", "FINISHED", {"norm": "fn"}, {}, {"accuracy": 70.1})


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracking") / "résultats 100%20 #1?"
    folder.mkdir()
    return folder


@pytest.fixture
def open_tracker(out, request):
    return lambda: Tracker(default_uri(out), out, request.node.name, "demo")


@pytest.fixture
def client(out, open_tracker):
    open_tracker()
    return MlflowClient(default_uri(out))


@pytest.fixture
def experiment_id(client, request):
    return client.get_experiment_by_name(f"{request.node.name}/demo").experiment_id


def test_the_database_is_in_the_output_folder_whatever_its_name(out, client):
    assert (out / "mlflow.db").stat().st_size > 0
    assert list(out.parent.iterdir()) == [out]


def test_logging_again_adds_nothing_past_the_first_page(
    open_tracker, client, experiment_id, monkeypatch
):
    monkeypatch.setattr(tracker_module, "_PAGE_SIZE", 2)
    records = [replace(RECORD, key=f"k{n}", curves={"loss": [3.0, 2.0]}) for n in range(5)]
    open_tracker().log(records)
    tracker = open_tracker()
    assert len(tracker.run_ids) == 5
    tracker.log(records)
    runs = client.search_runs([experiment_id])
    assert {run.info.run_id for run in runs} == set(tracker.run_ids.values())
    history = client.get_metric_history(runs[0].info.run_id, "loss")
    assert [(point.step, point.value) for point in history] == [(1, 3), (2, 2)]


def test_two_studies_at_once_share_a_run(open_tracker, client, experiment_id):
    for tracker in [open_tracker(), open_tracker()]:
        tracker.log([RECORD])
    assert len(client.search_runs([experiment_id])) == 1


def test_a_failed_cell_keeps_its_run_when_it_later_finishes(open_tracker, client, experiment_id):
    open_tracker().log([replace(RECORD, status="FAILED", metrics={}, tags={ERROR_TAG: "cause"})])
    (failed,) = client.search_runs([experiment_id])
    assert (failed.info.status, failed.data.tags[ERROR_TAG]) == ("FAILED", "cause")
    open_tracker().log([RECORD])
    open_tracker().log([replace(RECORD, metrics={"accuracy": 70.1, "train_overhead": 2.0})])
    (run,) = client.search_runs([experiment_id])
    assert (run.info.run_id, run.info.status) == (failed.info.run_id, "FINISHED")
    assert run.data.metrics == {"accuracy": 70.1, "train_overhead": 2}
    assert ERROR_TAG not in run.data.tags


def test_a_ratio_that_no_longer_holds_is_blanked(open_tracker, client, experiment_id):
    open_tracker().log([replace(RECORD, metrics={"accuracy": 70.1, "train_overhead": 2.0})])
    open_tracker().log([RECORD])
    (run,) = client.search_runs([experiment_id])
    assert math.isnan(run.data.metrics["train_overhead"])


def test_of_two_runs_with_the_same_settings_the_last_is_current(
    open_tracker, client, experiment_id
):
    for key in ("old data", "new data", "old data"):
        open_tracker().log(
            [replace(RECORD, key=key, tags={SETTINGS_TAG: "s", CURRENT_TAG: "true"})]
        )
        (run,) = client.search_runs([experiment_id], "tags.`fsray.current` = 'true'")
        assert run.data.tags[KEY_TAG] == key
    assert len(client.search_runs([experiment_id])) == 2


def test_half_written_runs_are_completed_or_closed(open_tracker, client, experiment_id):
    ours, stale = (client.create_run(experiment_id, tags={KEY_TAG: key}) for key in ("key", "old"))
    users_own = client.create_run(experiment_id)
    open_tracker().log([RECORD])
    statuses = [client.get_run(run.info.run_id).info.status for run in (ours, stale, users_own)]
    assert statuses == ["FINISHED", "KILLED", "RUNNING"]
    assert client.get_run(ours.info.run_id).data.params == {"norm": "fn"}


def test_a_deleted_experiment_comes_back(open_tracker, client, experiment_id):
    open_tracker().log([RECORD])
    client.delete_experiment(experiment_id)
    open_tracker().log([RECORD])
    assert len(client.search_runs([experiment_id])) == 1


def test_a_long_value_is_whole_in_the_settings_artifact(open_tracker, client, experiment_id, out):
    open_tracker().log([replace(RECORD, name="n" * 10_000, params={"target": "x" * 10_000})])
    (run,) = client.search_runs([experiment_id])
    (settings,) = out.glob(f"mlflow-artifacts/{run.info.run_id}/artifacts/settings.json")
    assert "x" * 10_000 in settings.read_text()
