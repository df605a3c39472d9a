"""What users stored with a release opens whole. Never record a folder again to pass a test."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import recording
from helpers import draw_episodes, fsray_command

from fsray import InputError, export_encoder, load_runs, register
from fsray.store.disk import DiskFiles
from fsray.store.files import open_files
from fsray.store.keys import key_of
from fsray.store.logbook import read_runs
from fsray.store.presence import this_process
from fsray.store.store import Store

HERE = Path(__file__).parent
RELEASES = ("b4abf3c", "3567bcd")
AS_IT_WAS = {"feature_length": "same"}  # a default that has changed since
TRAININGS = ("pretrain", "adapt")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return recording.write_data(tmp_path_factory.mktemp("data"))


def unpacked(release, folder):
    """The release's output folder, as if it had been made here."""
    shutil.unpack_archive(HERE / f"{release}.tar.xz", folder)
    with closing(sqlite3.connect(folder / "out" / "mlflow.db")) as database, database:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            moved = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(moved, (str(recording.MADE_IN), str(folder)))
    return folder / "out"


def query(file, text):
    with closing(sqlite3.connect(file)) as database:
        return set(database.execute(text))


def runs(out):
    """MLflow's runs, each with its kind."""
    found = "SELECT run_uuid, value FROM runs JOIN tags USING (run_uuid) WHERE key = 'fsray.kind'"
    return query(out / "mlflow.db", f"{found} AND lifecycle_stage = 'active'")


def trials(out):
    return query(out / "optuna.db", "SELECT trial_id, state FROM trials")


def tables(out):
    columns = ["accuracy", "train_seconds", "eval_seconds", "run_id"]
    return {path: pd.read_csv(path)[columns] for path in sorted(out.glob("*/*/cells.csv"))}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def run(name, preset, data, out, **options):
    options |= recording.OPTIONS.get(preset, {})
    study = recording.stored_studies()[name]
    return study.run(preset, data=data, out=out, in_process=True, progress=False, **options)


def computed(results):
    counts = results.summary["stages"].items()
    return {kind: each["computed"] for kind, each in counts if each["computed"]}


def pending(plan):
    counts = plan["stages"].items()
    return {kind: e["total"] - e["cached"] for kind, e in counts if e["total"] > e["cached"]}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing takes most of the time, and no stored format bears on it alone."""
    from fsray.results import folder as results

    write = results.write_results
    for module in ("running.whole_run", "running.housekeeping"):
        monkeypatch.setattr(
            f"fsray.{module}.write_results", lambda *a, **_: write(*a, with_figures=False)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("release", "is_upgraded"), [("b4abf3c", False), ("3567bcd", True)])
def test_every_table_is_rebuilt_and_no_run_is_lost_or_doubled(release, is_upgraded, tmp_path):
    out = unpacked(release, tmp_path)
    before, stored, store = runs(out), tables(out), contents(out / "store")
    if is_upgraded:
        Store(out / "store").create()
    for path in stored:
        shutil.rmtree(path.parent)
    for command in ("status", "gc", "rebuild"):
        assert fsray_command(command, "--out", out).exit_code == 0
    for path, table in tables(out).items():
        pd.testing.assert_frame_equal(table, stored.pop(path))
    assert not stored
    added = {kind for _, kind in runs(out) - before}
    assert (before - runs(out), added) == (set(), {"arm"} if release == "b4abf3c" else set())
    assert (contents(out / "store") == store) != is_upgraded


@pytest.mark.parametrize(
    "folder", ["b4abf3c stored/noise", "3567bcd later/folds", "3567bcd spellings/classifier"]
)
def test_a_result_folder_gives_its_report_without_a_store(folder, tmp_path):
    release, name = folder.split()
    out = unpacked(release, tmp_path)
    shutil.rmtree(out / "store")
    stored = tables(out)[cells := out / name / "cells.csv"]
    assert fsray_command("report", cells.parent).exit_code == 0
    pd.testing.assert_frame_equal(tables(out)[cells], stored)
    assert (cells.parent / "report.html").is_file()


@pytest.mark.parametrize(
    "folder",
    [
        *(f"stored/{preset}" for preset in ("methods", "noise")),
        *(f"later/{preset}" for preset in ("steps", "measured", "tuned")),
    ],
)
def test_a_study_of_the_last_release_computes_and_logs_nothing_again(folder, data, tmp_path):
    out = unpacked("3567bcd", tmp_path)
    before, stored = (runs(out), trials(out)), tables(out)[out / folder / "cells.csv"]
    results = run(*folder.split("/"), data, out, set=AS_IT_WAS)
    assert (computed(results), (runs(out), trials(out))) == ({}, before)
    assert results.cells["run_id"].tolist() == stored["run_id"].tolist()
    in_episodes = pd.read_parquet(out / folder / "episodes.parquet")["calibration_error"]
    assert in_episodes.to_numpy() == pytest.approx(results.cells["calibration_error"].repeat(4))


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_the_encoder_of_an_old_result_folder_is_exported(is_upgraded, tmp_path):
    out = unpacked("b4abf3c", tmp_path)
    if is_upgraded:
        Store(out / "store").create()
    file = export_encoder(out / "stored/methods", tmp_path / "a.safetensors", where="method=adabn")
    assert file.stat().st_size


def test_a_users_parts_keep_their_results(data, tmp_path):
    """But for the two heads that name `InputError`, which a digest knows by its module."""
    out, study = unpacked("3567bcd", tmp_path), recording.stored_studies()["stored"]
    for heads, again in (("baseline,mixstyle", {}), ("nearest,linear", {"evaluate": 4})):
        settings = AS_IT_WAS | {"method": heads.split(",")}
        assert pending(study.plan("own", set=settings, data=data, out=out)) == again


def test_results_without_their_scores_gain_them_in_the_same_runs(data, tmp_path):
    out = unpacked("b4abf3c", tmp_path)
    stored = tables(out)[out / "stored/methods/cells.csv"][:1]
    narrowed = AS_IT_WAS | {"method": "baseline"}
    plan = recording.stored_studies()["stored"].plan("methods", set=AS_IT_WAS, data=data, out=out)
    assert pending(plan) == {"evaluate": 14}
    results = run("stored", "methods", data, out, set=narrowed)
    assert computed(results) == {"evaluate": 1}
    for column in ("accuracy", "run_id"):
        assert results.cells[column].tolist() == stored[column].tolist()
    assert load_runs("stored", "methods", out=out)["macro_f1"].notna().sum() == 1
    assert computed(run("stored", "methods", data, out, set=narrowed)) == {}


def test_a_search_of_the_first_release_goes_on(data, tmp_path):
    out = unpacked("b4abf3c", tmp_path)
    before = trials(out)
    more = {"feature_wise": "searched", "search.trials": 3}
    run("stored", "noise", data, out, set=more)
    assert (len(trials(out)), before < trials(out)) == (3, True)
    assert sum(kind == "trial" for _, kind in runs(out)) == 3


@pytest.mark.parametrize(
    ("state", "pruner", "done"),
    [("FAIL", "median", 0), ("PRUNED", "none", 0), ("PRUNED", "median", 2)],
)
def test_a_search_starts_anew_if_its_trials_would_differ(state, pruner, done, data, tmp_path):
    out, study = unpacked("b4abf3c", tmp_path), recording.stored_studies()["stored"]
    (file,) = out.glob("store/searches/*.json")
    copy = json.loads(file.read_text())
    copy["trials"][1]["state"] = state
    file.write_text(json.dumps(copy | {"checksum": key_of(copy["trials"])}))
    settings = {"feature_wise": "searched", "search.pruner": pruner}
    assert study.plan("noise", set=settings, data=data, out=out)["searches"][0]["done"] == done


@pytest.mark.parametrize(
    ("release", "folder", "settings", "again"),
    [
        # A worker's stages shared the global values of users' parts.
        (
            "b4abf3c",
            "stored/own",
            AS_IT_WAS | {"method": "nearest", "norm": "bn"},
            {"pretrain": 1, "features": 1, "evaluate": 1},
        ),
        # Scores were averaged over folds.
        ("3567bcd", "later/folds", {}, {"evaluate": 1}),
    ],
)
def test_a_wrong_result_is_computed_again(release, folder, settings, again, data, tmp_path):
    out = unpacked(release, tmp_path)
    before, cells = runs(out), len(load_runs(*folder.split("/"), out=out))
    assert computed(run(*folder.split("/"), data, out, set=settings)) == again
    assert before < runs(out)
    assert len(load_runs(*folder.split("/"), out=out, all_grids=True)) == cells


@pytest.mark.parametrize("release", RELEASES)
def test_todays_defaults_reuse_every_training(release, data, tmp_path):
    out = unpacked(release, tmp_path)
    plan = recording.stored_studies()["stored"].plan("methods", data=data, out=out)
    assert pending(plan).keys() == {"evaluate"}


def test_the_one_spelling_finds_the_results_of_a_second(data, tmp_path):
    out, study = unpacked("3567bcd", tmp_path), recording.stored_studies()["stored"]
    for settings, again in (
        ({"method": "adam_head", "adam_head.steps": 3}, set()),
        ({"method": "pmf", "pmf.steps": 1}, set()),
        ({"method": "pmf", "pmf.steps": 1, "precision": "bf16"}, {"evaluate"}),
    ):
        assert pending(study.plan("methods", set=settings, data=data, out=out)).keys() == again


def test_an_unfinished_training_keeps_its_checkpoint(data, tmp_path):
    """Here each training is taken out in turn, and a checkpoint put in its place."""
    from fsray.study.places import Places

    out = unpacked("3567bcd", tmp_path)
    old = [json.loads(each.read_text()) for each in out.glob("store/manifests/*.json")]
    for manifest in (each for each in old if each["kind"] in TRAININGS):
        content = f'"epochs done" {manifest["key"]}'.encode()
        DiskFiles(out / "store").write(f"checkpoints/{manifest['key']}", content)
    places = Places.of(data, out, None)
    places.create()
    takeover, seen = places.store.takeover, 0
    takeover.checkpoints.extend(each["key"] for each in old)
    for study in recording.stored_studies().values():
        for preset in study.presets:
            options = recording.OPTIONS.get(preset, {})
            plan = study._planner(preset, (), places, print, False, **options).plan()
            for key, node in plan.nodes.items():
                if node.stage.kind in TRAININGS and not places.store.read_checkpoint(key):
                    takeover.resume_training(places.store.files, key, node.description)
                    former = places.store.get(key).manifest.stored_under
                    assert places.store.read_checkpoint(key).endswith(former.encode())
                    seen += 1
    assert seen > 20


class KilledError(Exception):
    pass


def test_a_kill_at_any_point_of_the_upgrade_harms_nothing(tmp_path, monkeypatch):
    original = unpacked("b4abf3c", tmp_path) / "store"
    writes, left = [], [10**6]

    def dying(write):
        def counted(self, name, *content):
            if (remaining := left.pop()) == 0:
                left.append(10**6)
                raise KilledError
            left.append(remaining - 1)
            writes.append(name)
            return write(self, name, *content)

        return counted

    monkeypatch.setattr("fsray.store.disk.flush", lambda _: None)
    for name in ("write", "create", "delete"):
        monkeypatch.setattr(DiskFiles, name, dying(getattr(DiskFiles, name)))
    Store(whole := shutil.copytree(original, tmp_path / "whole")).create()
    expected, count = Store(whole).find_all().keys(), len(writes) - 1
    for kill_at in {0, 1, 2, 3, *range(20, count, 25), *range(count - 12, count)}:
        folder = shutil.copytree(original, tmp_path / str(kill_at))
        left[0] = kill_at
        with pytest.raises(KilledError):
            Store(folder).create()
        (reader := Store(folder)).exists()
        assert (reader.find_all().keys(), len(read_runs(reader))) == (expected, 3)
        Store(folder).create()
        journal = {"migrations/2.journal": b"{}"}  # nothing reads it once the marker is new
        assert contents(folder) | journal == contents(whole), kill_at


def test_a_command_that_reads_during_anothers_upgrade_sees_it_whole(tmp_path, monkeypatch):
    folder = unpacked("b4abf3c", tmp_path) / "store"
    second, listing = Store(folder), DiskFiles.list

    def after_the_first(name):
        if name == "outlines":
            Store(folder).create()
        return listing(DiskFiles(folder), name)

    monkeypatch.setattr(second.files, "list", after_the_first)
    assert second.exists()
    assert second.takeover == Store(folder).takeover


def test_a_store_on_s3_is_upgraded_alike(bucket, tmp_path):
    folder = unpacked("b4abf3c", tmp_path) / "store"
    files = open_files(bucket)
    for name, content in contents(folder).items():
        if not name.startswith("artifacts/"):
            files.write(name, content)
    stores = Store(folder), Store(bucket)
    for store in stores:
        store.create()
    on_disk, on_s3 = ({k: e.manifest for k, e in each.find_all().items()} for each in stores)
    assert (on_disk, len(on_disk) > 50) == (on_s3, True)


def test_the_upgrade_waits_for_an_earlier_fsray_that_is_running(tmp_path):
    folder = unpacked("b4abf3c", tmp_path) / "store"
    note = next(folder.glob("runs/*.json"))
    note.write_text(
        json.dumps(json.loads(note.read_text()) | this_process() | {"state": "running"})
    )
    before = contents(folder)
    with pytest.raises(InputError, match="Let it end first"):
        Store(folder).create()
    assert contents(folder) == before


def test_episodes_are_those_that_stored_results_met():
    support = draw_episodes(np.arange(8).repeat(25)).support[4]
    assert support.tolist() == [187, 199, 141, 138, 47, 30]


def test_a_metric_has_old_cells_evaluated_again_to_the_same_accuracies(data, tmp_path):
    out = unpacked("3567bcd", tmp_path)
    stored = tables(out)[out / "stored/methods/cells.csv"][:1]
    register.metric("share")(lambda logits, labels: (logits.argmax(axis=1) == labels).mean())
    results = run("stored", "methods", data, out, set=AS_IT_WAS | {"method": "baseline"})
    assert computed(results) == {"evaluate": 1, "metric": 1}
    for column in ("accuracy", "run_id"):
        assert results.cells[column].tolist() == stored[column].tolist()
    np.testing.assert_allclose(100 * results.cells["share"], stored["accuracy"])
