"""Programs and stores of b4abf3c keep working. Never record its pins again to pass a change."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import recording
from helpers import fsray_command

from fsray import Search, Study
from fsray.cli.study_files import load_study
from fsray.parts.values import default_settings
from fsray.running.places import Places

PINS = Path(__file__).with_name("b4abf3c")
# Its `paper` presets were not the published protocol. These settings give them as they were.
EARLIER_FORMS = {
    "transductive": False,
    "matchingnet.lstm": "bidirectional",
    "matchingnet.last_block": "pretrained",
    "episodic.auxiliary": "none",
    "startup.validation": "steady",
}
EARLIER_DEMO_TARGETS = {"target": ["digits", "glyphs_faded", "glyphs_printed"]}
METHODS_IN_ANOTHER_FORM = ("maml", "matchingnet", "relationnet", "gnn", "startup")


def pinned(name):
    return json.loads((PINS / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return recording.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def out(tmp_path):
    """The output folder of the stored study, as if it had been made here."""
    shutil.unpack_archive(PINS / "out.tar.xz", tmp_path)
    with closing(sqlite3.connect(tmp_path / "out" / "mlflow.db")) as database, database:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            moved = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(moved, (str(recording.MADE_IN), str(tmp_path)))
    return tmp_path / "out"


def records(out):
    """MLflow's runs and Optuna's trials."""
    queries = {
        "mlflow.db": "SELECT run_uuid, lifecycle_stage FROM runs",
        "optuna.db": "SELECT trial_id, state FROM trials",
    }
    found = {}
    for name, query in queries.items():
        with closing(sqlite3.connect(out / name)) as database:
            found[name] = sorted(database.execute(query))
    return found


def is_in_order_within(old, new):
    return [each for each in new if each in old] == old


def test_the_keys_of_every_method_transformation_search_and_own_part(data, tmp_path):
    assert recording.own_keys(data, tmp_path) == pinned("keys")


@pytest.mark.parametrize("name", pinned("shipped"))
def test_the_keys_of_a_shipped_study(name, tmp_path):
    forms = EARLIER_FORMS if name.endswith(" paper") else {}
    targets = EARLIER_DEMO_TARGETS if name == "ablation_affines demo" else {}
    keys = recording.shipped_keys(*name.split(), tmp_path, forms | targets)
    assert set(pinned("shipped")[name]) <= set(keys)


@pytest.mark.parametrize("name", [each for each in pinned("shipped") if each.endswith(" paper")])
def test_a_paper_preset_has_new_keys_only_for_the_methods_in_another_form(name, tmp_path):
    study = load_study(name.split()[0])
    old = {key for keys in pinned("shipped").values() for key in keys}  # studies share their cells
    narrowed = {"seed": 0} | ({} if study.name == "meta_dataset" else {"shots": 5})
    places = Places.of(tmp_path / "no data", tmp_path, None)
    for cell in study._planner("paper", narrowed, places, print, False).plan().cells:
        has_changed = cell.experiment.method in METHODS_IN_ANOTHER_FORM
        assert {task.key[:12] in old for task in (cell.task, *cell.measures)} == {not has_changed}


def test_settings_keep_their_defaults():
    assert pinned("settings").items() <= default_settings().items()


def test_flags_keep_their_defaults():
    now = recording.flags()
    for command, flags in pinned("flags").items():
        assert flags.items() <= now[command].items(), command


def test_public_names_keep_their_arguments_and_gain_only_optional_ones():
    now = recording.public_names()
    for name, old in pinned("names").items():
        assert is_in_order_within(old, now[name]), name
        by_position = [each for each in old if each[1] != "KEYWORD_ONLY"]
        assert now[name][: len(by_position)] == by_position, name
        assert all(each in old or each[2] != "required" for each in now[name]), name


@pytest.mark.parametrize("preset", pinned("outputs"))
def test_an_output_folder_is_reused_whole(preset, data, out):
    before, stored = records(out), pd.read_csv(out / "stored" / preset / "cells.csv")
    results, outputs = recording.outputs(recording.stored_study(), preset, data, out)
    assert all(count["computed"] == 0 for count in results.summary["stages"].values())
    assert records(out) == before
    written = pd.read_csv(results.folder / "cells.csv")
    pd.testing.assert_frame_equal(written[stored.columns], stored)
    for name, old in pinned("outputs")[preset].items():
        assert set(old) <= set(outputs[name]), name
    assert is_in_order_within(list(stored), list(written))


def test_an_output_folder_opens_without_its_study(out):
    before = records(out)
    for command in ("report", "status", "rebuild"):
        assert fsray_command(command, "--out", out).exit_code == 0
    assert records(out) == before


@pytest.mark.parametrize("preset", ["noise", "own"])
def test_a_preset_value_that_no_cell_reads_adds_no_run_and_restarts_no_search(preset, data, out):
    before, stored = records(out), pd.read_csv(out / "stored" / preset / "cells.csv")
    gained = {"maml.lr": 0.5, "adabn.epochs": 7, "logistic.c": 3, "transductive": True}
    results = recording.stored_study().run(preset, set=gained, data=data, out=out)
    assert all(count["computed"] == 0 for count in results.summary["stages"].values())
    assert records(out) == before
    assert results.cells["run_id"].tolist() == stored["run_id"].tolist()


def test_a_value_that_a_cell_reads_or_varies_gets_runs_of_its_own(data, out):
    stored = pd.read_csv(out / "stored/methods/cells.csv")
    changed = {"method": ["centroid", "logistic"], "logistic.c": 3, "head.lr": [0.01, 0.5]}
    run = recording.stored_study().run("methods", set=changed, data=data, out=out, in_process=True)
    assert run.cells["run_id"].is_unique
    assert run.cells["run_id"].isin(stored["run_id"]).tolist() == [True, False, False, False]


def test_a_search_starts_anew_for_a_value_that_some_of_its_points_read(data, tmp_path):
    def trials_done(**settings):
        space = {"head": ["centroid", "logistic"]}
        search = Search(space, trials=1, scored_on="bands")
        study = Study("heads", presets={"demo": size | settings}, search=search)
        return study, study.plan(data=data, out=tmp_path)["searches"][0]["done"]

    size = recording.stored_study().presets["methods"] | {"method": "baseline"}
    trials_done()[0].run(data=data, out=tmp_path, in_process=True)
    assert trials_done(**{"maml.lr": 0.5})[1] == 1
    assert trials_done(**{"logistic.c": 3})[1] == 0


def test_the_steps_of_a_short_name_compute_nothing_after_it(data, out):
    spelled = {"method": "adabn+fine_affine"}
    results = recording.stored_study().run("methods", set=spelled, data=data, out=out)
    assert results.finished
    assert all(count["computed"] == 0 for count in results.summary["stages"].values())
