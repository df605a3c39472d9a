"""A user's study file as a command: in workers, and in its own process."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import BRIEF, TINY, fsray_command

from fsray.store.logs import StageLog
from fsray.store.store import Store
from fsray.tracking.addresses import default_uri
from fsray.tracking.tracker import MlflowClient

STUDY = f"""
import os, sys
import torch.nn.functional as F
import fsray
from beside import checked

@fsray.register.training
def smoothed(model, images, labels, smoothing: float = 0.1, then: str = "nothing"):
    if len(images) > 8:  # planning tries it on fewer
        print("a batch of", len(images))
        if then == "pause":
            breakpoint()
        if then == "exit":
            sys.exit()
        if then == "die":
            os._exit(1)
        checked(then)
    loss = F.cross_entropy(model(images), labels, label_smoothing=smoothing)
    return {{"loss": loss, "twice": 2 * loss}}

@fsray.register.adaptation
class refreshed(fsray.Adaptation):
    epochs: int = 2
    def __call__(self, encoder, batches):
        return [encoder.train()(images).mean() for images in batches]

size = {TINY | BRIEF}
search = fsray.Search({{"train.lr": [0.01], "smoothed.smoothing": fsray.Range(0.0, 1.0)}},
    first=[{{"train.lr": 0.01, "smoothed.smoothing": s}} for s in (0.0, 0.05, 0.1)],
    trials=7, scored_on="glyphs_faded")
study = fsray.Study("mine", presets={{"demo": size}}, search=os.environ.get("SEARCH") and search)
if __name__ == "__main__":
    try:
        study.main()
    finally:
        print("Ray was imported:", "ray" in sys.modules, file=sys.stderr)
"""
BESIDE = "def checked(then):\n    if then == 'raise':\n        raise ValueError('on purpose')\n"


@pytest.fixture
def run(data, tmp_path):
    (tmp_path / "mine.py").write_text(STUDY)
    (tmp_path / "beside.py").write_text(BESIDE)

    def run(*options, typed=""):
        command = [sys.executable, "-B", "mine.py", "--data", data, *options]
        return subprocess.run(command, cwd=tmp_path, input=typed, capture_output=True, text=True)

    return run


def cells_in(out):
    return pd.read_csv(out / "mine/demo/cells.csv", keep_default_na=False)


@pytest.mark.slow
def test_a_workers_output_and_traceback_are_saved_and_named(run, tmp_path):
    thens = "smoothed.then=pause,raise,exit,die"
    done = run("--set", "method=smoothed", "--set", thens, "--workers", "1")
    assert done.returncode == 1, done.stderr
    paused, raised, exited, died = cells_in(tmp_path / "fsray-out")["error"]

    def log_in(text):
        return Path(re.search(r"\S+/logs/\w+\.txt", text)[0]).read_text()

    assert paused == ""
    assert "breakpoint() is skipped here" in log_in(done.stderr)
    assert "In pretrain: ValueError: on purpose (beside.py, line 3)" in raised
    assert raised in " ".join(done.stdout.split())
    assert log_in(raised).startswith("a batch of 16\nTraceback")
    assert re.search(r'mine.py", line 17, in smoothed\n +checked\(then\)', log_in(raised))
    assert "SystemExit:  (mine.py, line 14)" in exited
    assert ("worker was lost" in died, log_in(died)) == (True, "a batch of 16\n")


@pytest.mark.slow
def test_in_its_own_process_a_study_prints_pauses_and_stores_what_workers_do(run, tmp_path):
    grid = ["--set", "training=supervised,smoothed", "--set", "adaptation=none,refreshed"]
    grid += ["--set", "smoothed.then=pause"]
    here = run(*grid, "--in-process", "--out", "here", typed="p len(labels) * 100\n" + "c\n" * 20)
    assert here.returncode == 0, here.stderr
    assert "a batch of 16" in here.stdout
    assert "(Pdb) 1600" in here.stdout
    assert "Ray was imported: False" in here.stderr

    assert run(*grid, "--out", "there", "--workers", "2").returncode == 0
    stores = (Store(tmp_path / name / "store").find_all() for name in ("here", "there"))
    one, two = ({key: each.content for key, each in store.items()} for store in stores)
    assert one == two
    assert len(cells_in(tmp_path / "here")) == 4

    client = MlflowClient(default_uri(tmp_path / "there"))
    runs = client.search_runs([client.get_experiment_by_name("mine/demo").experiment_id])
    ids = {each.info.run_name: each.info.run_id for each in runs}
    assert len(client.get_metric_history(ids["pretrain/bn/smoothed/seed-0"], "twice")) == 2
    adapted = ids["adapt/bn/smoothed+refreshed/novel/seed-0"]
    assert len(client.get_metric_history(adapted, "train_loss")) == 2
    assert client.get_run(adapted).data.metrics["flops"] > 0


@pytest.mark.slow
def test_in_its_own_process_a_failure_shows_its_traceback_and_json_stays_json(run):
    thens = "smoothed.then=nothing,raise"
    done = run("--set", "method=smoothed", "--set", thens, "--in-process", "--json")
    assert (done.returncode, json.loads(done.stdout)["cells"]) == (1, {"finished": 1, "failed": 1})
    assert "a batch of 16" in done.stderr
    assert "raise ValueError('on purpose')" in done.stderr


@pytest.mark.slow
def test_a_search_over_an_own_training_is_pruned_by_its_validation(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH", "1")
    settings = ["method=smoothed", "source=digits", "validation=holdout", "train.epochs=5"]
    settings += ["train.batch_size=128", "model.width=8"]
    done = run(*(word for each in settings for word in ("--set", each)), "--in-process", "--json")
    assert done.returncode == 0, done.stderr
    trials = pd.read_csv(tmp_path / "fsray-out/mine/demo/tables/trials.csv")
    assert set(trials["state"]) == {"complete", "pruned"}
    assert (trials["state"] == "complete").sum() < 7 < len(trials)  # its budget


def test_in_process_goes_with_no_workers_and_no_cluster(tmp_path):
    for options in (["--workers", 2], ["--address", "auto"]):
        result = fsray_command(
            "run", "ablation_affines", "--in-process", "--out", tmp_path, *options
        )
        assert (result.exit_code, "one stage at a time" in result.stderr) == (2, True)


def test_a_log_keeps_its_end_masks_secrets_and_is_gone_after_a_silent_attempt(tmp_path):
    store, file = Store(tmp_path), tmp_path / "logs" / "key.txt"
    log = StageLog(store, "key")
    for number in range(3000):
        print(number, "x " * 500, file=log)
    print("s3://me:hidden@bucket \udcff", file=log)
    assert log.end() == str(file)
    assert 2**20 < file.stat().st_size < 2.1 * 2**20
    assert file.read_text().endswith("s3://***@bucket \\udcff\n")
    assert (StageLog(store, "key").end(), file.exists()) == ("", False)
