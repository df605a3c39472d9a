"""A user's metric and `results.predictions`, in whole studies."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, fsray_command

from fsray import Claim, InputError, Search, Study, load_runs, register
from fsray.fewshot.parts.registry import REGISTRY
from fsray.fewshot.results.predictions import BULK_FILES
from fsray.results import folder
from fsray.results.record_files import read_record

FIXED = TINY | {"source": "none", "seed": [0, 1], "episodes": 12}
AXES = {"method": ["baseline", "centroid"]}
ARMS = {"method": "centroid"}, {"method": "baseline"}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    derive = folder._derived_files
    monkeypatch.setattr(folder, "_derived_files", lambda *given: derive(*given[:2], False))


def run(data, out, settings=(), in_process=True, **declared):
    presets = {"demo": FIXED | dict(settings)}
    study = Study("mine", axes=AXES, baseline=ARMS[1], presets=presets, **declared)
    return study.run(data=data, out=out, in_process=in_process, progress=False)


def computed(results):
    counts = results.summary["stages"].items()
    return {kind: each["computed"] for kind, each in counts if each["computed"]}


def add_mistakes(scale):
    @register.metric(higher_is_better=False)
    def mistakes(logits, labels):
        return scale * (logits.argmax(axis=1) != labels).mean()


def drop_predictions(out):
    """Leaves the store as a release that kept none did."""
    for file in (out / "store" / "manifests").iterdir():
        manifest = json.loads(file.read_text())
        for name in manifest["checksums"].keys() & BULK_FILES:
            del manifest["checksums"][name]
        file.write_text(json.dumps(manifest))


@pytest.mark.slow
def test_a_metric_is_added_and_edited_with_no_evaluation_repeated(data, tmp_path):
    claim = Claim("Better", *ARMS)
    before = run(data, tmp_path, claims=[claim])
    assert before.cells[["auroc", "worst_class_accuracy"]].notna().all(axis=None)
    for scale in (1, 100):
        add_mistakes(scale)
        claims = [Claim("Better", *ARMS, metric="mistakes")]
        results = run(data, tmp_path, claims=claims, metric="mistakes")
        assert computed(results) == {"metric": 4}
        logged = load_runs("mine", out=tmp_path)
        for frame in (results.cells, results.episodes, logged):
            np.testing.assert_allclose(frame["mistakes"], scale * (1 - frame["accuracy"] / 100))
        assert set(logged["run_id"]) == set(before.cells["run_id"])
    # The weights are fixed, so both intervals allow for new images.
    ours, theirs = results.claims.iloc[0], before.claims.iloc[0]
    assert (ours["low"], ours["high"]) == pytest.approx((-theirs["high"], -theirs["low"]))
    assert (ours["verdict"], ours["p"]) == (theirs["verdict"], pytest.approx(theirs["p"]))
    assert "percent" not in results.table.markdown()

    REGISTRY.clear()
    names = "cells.csv", "claims.csv", "table.md", "episodes.parquet"
    files = {name: (results.folder / name).read_bytes() for name in names}
    assert fsray_command("gc", "--out", tmp_path, "--unused", "--delete").exit_code == 0
    for command in ("report", "rebuild"):
        if command == "rebuild":
            shutil.rmtree(results.folder)
        assert fsray_command(command, "--out", tmp_path).exit_code == 0
        assert {name: (results.folder / name).read_bytes() for name in names} == files
    add_mistakes(1)
    assert computed(run(data, tmp_path)) == {}


def test_a_search_by_a_metric_starts_anew_when_that_is_edited(data, tmp_path):
    def best_score(scale):
        add_mistakes(scale)
        search = Search(
            {"head.lr": [0.001, 0.1]}, arm=ARMS[1], trials=2, scored_on="base", metric="mistakes"
        )
        results = run(data, tmp_path, {"seed": 0}, search=search, metric="mistakes")
        (record,) = read_record(results.folder).searches
        assert results.finished
        return record.key, [trial.score for trial in record.trials]

    (key, score), (new_key, new_score) = best_score(1), best_score(100)
    assert key != new_key
    assert sorted(new_score) == pytest.approx(sorted(100 * each for each in score))


@pytest.mark.slow
def test_a_metric_runs_in_a_worker_and_its_fault_fails_only_its_cells(data, tmp_path):
    @register.metric
    def top(logits, labels, k: int = 2):
        return (np.argsort(-logits)[:, k - 1] == labels).mean()

    results = run(data, tmp_path, {"seed": 0, "top.k": [1, 9]}, in_process=False)
    good, bad = (results.cells[results.cells["top.k"] == k] for k in (1, 9))
    np.testing.assert_allclose(100 * good["top"], good["accuracy"])
    assert bad["error"].str.contains("The metric 'top' fails on episode 0: IndexError").all()
    assert computed(run(data, tmp_path, {"seed": 0, "top.k": 2})) == {"metric": 2}


def test_a_metric_needs_a_free_name_and_two_arguments(data, tmp_path):
    for name, words in (("accuracy", "name of one of fsray's columns"), ("one", "a metric takes")):
        register.metric(name)((lambda logits: 0) if name == "one" else lambda logits, labels: 0)
        with pytest.raises(InputError, match=words):
            run(data, tmp_path)
        REGISTRY.clear()


def test_predictions_name_images_and_nothing_that_is_shared_does(data, tmp_path):
    results = run(data, out := tmp_path / "out", {"target": ["novel", "base"]})
    frame = results.predictions
    assert len(frame) == 8 * 12 * 12
    paths = frame["image"].astype(str).map(Path)
    assert all(map(Path.is_file, set(paths)))
    assert [(e.parts[-3], e.parts[-2]) for e in paths] == list(
        zip(frame.target, frame.label, strict=True)
    )
    by = [frame[name] for name in ("method", "target", "seed", "episode")]
    shares = (frame["label"] == frame["predicted"]).groupby(by, sort=False, observed=True).mean()
    np.testing.assert_allclose(100 * shares, results.episodes["accuracy"])
    assert frame["confidence"].between(1 / 3, 1).all()
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(results)).predictions, frame)

    assert fsray_command("archive", "mine", tmp_path / "a.zip", "--out", out).exit_code == 0
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        # The study's code is this folder of tests, which writes images of such names.
        contents = [archive.read(e) for e in archive.namelist() if not e.endswith(".py")]
    record = json.loads((results.folder / "record.json").read_text())
    del record["heading"]["recipe"]["files"]
    contents += [(out / "mlflow.db").read_bytes(), json.dumps(record).encode()]
    assert not any(name.encode() in each for name in {e.name for e in paths} for each in contents)


@pytest.mark.parametrize("need", ["metric", "auroc", "frame"])
def test_an_evaluation_without_predictions_is_repeated_only_for_them(need, data, tmp_path):
    before = run(data, tmp_path, {"seed": 0})
    frame = before.predictions
    drop_predictions(tmp_path)
    results = run(data, tmp_path, {"seed": 0})
    assert computed(results) == {}
    if need == "metric":
        add_mistakes(1)
    if need != "frame":
        claims = [Claim("Better", *ARMS, metric="auroc")] if need == "auroc" else []
        results = run(data, tmp_path, {"seed": 0}, claims=claims)
        assert computed(results) == {"evaluate": 2} | ({"metric": 2} if need == "metric" else {})
    pd.testing.assert_frame_equal(results.predictions, frame)
    columns = ["accuracy", "run_id"]
    pd.testing.assert_frame_equal(results.cells[columns], before.cells[columns])


def test_damaged_logits_are_computed_again_once_they_are_read(data, tmp_path):
    run(data, tmp_path, {"seed": 0})
    next(tmp_path.glob("store/artifacts/*/*/logits.parquet")).write_bytes(b"")
    assert computed(run(data, tmp_path, {"seed": 0})) == {}
    add_mistakes(1)
    assert computed(run(data, tmp_path, {"seed": 0})) == {"evaluate": 1, "metric": 2}
