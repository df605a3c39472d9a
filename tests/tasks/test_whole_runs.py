"""Studies of a function and of a script from their files, on Ray, outside the checkout."""

import math
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
from own_studies import alive, function_in, write
from processes import watch
from typer.testing import CliRunner

from fsray import Claim, Range, Search, StageError, Study
from fsray.cli.app import app
from fsray.results.archive import write_archive
from fsray.results.record_files import read_record
from fsray.tracking.addresses import default_uri
from fsray.tracking.tracker import MlflowClient

REGRESSION = """
import sys
from typing import Annotated
from sklearn import datasets, linear_model
from fsray import Claim, Range, Search, Study

def fit(seed: int, alpha: Annotated[float, Range(1e-3, 1e3, log=True)] = 1.0, columns: int = 8):
    x, y = datasets.make_regression(300, 8, noise=20, random_state=seed)
    model = linear_model.Ridge(alpha).fit(x[:100, :columns], y[:100])
    errors = (model.predict(x[:, :columns]) - y) ** 2
    assert "torch" not in sys.modules and "fsray.fewshot" not in sys.modules
    return {"val_mse": errors[100:200].mean(), "test_mse": errors[200:].mean()}

try:
    Study("own", function=fit, metric="min:test_mse", axes={"columns": [2, 8], "seed": range(5)},
          baseline={"columns": 2}, search=Search("auto", trials=3, metric="min:val_mse"),
          claims=[Claim("More columns help", {"columns": 8}, {"columns": 2})]).main()
finally:
    print("Loaded:", sorted({"torch", "fsray.fewshot"} & set(sys.modules)), file=sys.stderr)
"""
NETWORK = """
import argparse, os, subprocess, time
import numpy as np

parser = argparse.ArgumentParser()
for name, kind in {"--lr": float, "--act": str, "--seed": int}.items():
    parser.add_argument(name, type=kind)
args, rng = parser.parse_args(), np.random.default_rng(0)
with open("starts", "a") as file:
    print(args, file=file)
if args.seed == 3 and not os.path.exists("pids"):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open("pids", "w") as file:
        print(os.getpid(), child.pid, file=file)
    time.sleep(600)
x = rng.normal(size=(3, 200, 2))
y, rng = np.sign(x[..., 0] * x[..., 1]), np.random.default_rng(args.seed)
first, second = rng.normal(size=(2, 16)), np.zeros(16)
act = {"relu": lambda z: z * (z > 0), "none": lambda z: z}[args.act]
for epoch in range(60):
    errors = (hidden := act(x @ first)) @ second - y
    first -= args.lr * x[0].T @ (np.outer(errors[0], second) * (hidden[0] != 0)) / 200
    second -= args.lr * hidden[0].T @ errors[0] / 200
    if epoch % 10 == 0:
        print(f"val loss: {np.mean(errors[1] ** 2):.4f}")
print(f"test acc: {np.mean(abs(errors[2]) < 1):.3f}")
"""
SCRIPT_STUDY = r"""
from fsray import Claim, Range, Search, Study

Study("own", command="python train.py --lr {lr} --act {act} --seed {seed}", metric="accuracy",
      metrics={"accuracy": r"test acc: ([\d.]+)", "val_loss": r"val loss: ([\d.]+)"},
      axes={"act": ["none", "relu"], "seed": range(5)}, baseline={"act": "none"},
      search=Search({"lr": Range(0.02, 0.1, log=True)}, trials=3, metric="min:val_loss"),
      claims=[Claim("ReLU helps", {"act": "relu"}, {"act": "none"})]).main()
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_tuned_judged_tracked_and_reported(done, claim, metric):
    assert done.status == 0, done.stderr
    assert done.survivors == []
    results = done.out / "own" / "demo"
    cells = pd.read_csv(results / "cells.csv")
    searches = read_record(results).searches
    assert [2 < sum(trial.work for trial in each.trials) <= 3 for each in searches] == [True] * 2
    assert list(pd.read_csv(results / "claims.csv")["verdict"]) == ["supported"]
    assert claim in (results / "report.html").read_text()
    client = MlflowClient(default_uri(done.out))
    logged = [client.get_run(each).data.metrics[metric] for each in cells["run_id"]]
    assert logged == pytest.approx(list(cells[metric]))
    assert len(logged) == 10


@pytest.mark.slow
def test_a_regression_is_a_study_that_loads_neither_torch_nor_few_shot_code(tmp_path):
    done = watch([write("study.py", REGRESSION), "--workers", "1"], tmp_path)
    assert_tuned_judged_tracked_and_reported(done, "More columns help", "test_mse")
    assert "Loaded: []" in done.stderr


@pytest.mark.slow
def test_a_script_is_a_study_that_survives_kill_9(tmp_path):
    def kill(process):
        if (pids := Path("pids")).exists() and pids.read_text():
            process.kill()

    write("train.py", NETWORK)
    command = [write("study.py", SCRIPT_STUDY), "--workers", "1"]
    killed = watch(command, tmp_path, kill)
    assert killed.status == -9, killed.stderr
    assert killed.survivors == alive(Path("pids").read_text().split()) == []

    assert_tuned_judged_tracked_and_reported(watch(command, tmp_path), "ReLU helps", "accuracy")
    starts = Path("starts").read_text().splitlines()
    runs = 10 + len(pd.read_csv("fsray-out/own/demo/tables/trials.csv"))
    assert (len(starts), len(set(starts))) == (runs + 1, runs)  # only the killed run began twice

    write_archive(Path("fsray-out/own/demo"), Path("own.zip"))
    with ZipFile("own.zip") as archive:
        assert archive.read("train.py").decode() == NETWORK.lstrip()


def descend(seed: int, x: float = 0.5, gain: float = 0.0):
    if x < 0.2:
        raise ValueError("too low")
    for epoch in range(1, 11):
        yield {"val": x + 1 / epoch, "test": gain + seed % 3 * (0.01 + gain / 50)}


@pytest.mark.slow
def test_a_search_prunes_and_outlasts_failed_trials_and_seeds_are_added_until_resolved():
    first = [{"x": each} for each in (0.1, 0.2, 0.21, 0.22)]
    results = Study(
        "own",
        function=descend,
        metric="test",
        axes={"gain": [0, 1], "seed": range(3)},
        search=Search({"x": Range(0.0, 9.0)}, arm={"gain": 1}, first=first, metric="min:val"),
        claims=[Claim("It gains", {"gain": 1}, {"gain": 0})],
    ).run(in_process=True, until_resolved=9, set={"search.trials": 7}, progress=False)
    assert results.finished
    trials = pd.read_csv("fsray-out/own/demo/tables/trials.csv")
    assert list(trials["state"][:4]) == ["failed", "complete", "complete", "complete"]
    assert "pruned" in set(trials["state"])
    assert list(results.claims["verdict"]) == ["supported"]


def diverge(seed: int, x: float = 0.5, arm_of: str = "fine"):
    yield {"val": x, "test": 1, "best": math.inf, "norm": 1}
    yield {
        "val": math.nan if x < 0.2 else x,
        "test": math.inf if arm_of == "test" else 2,
        "best": math.nan if arm_of == "best" else 3,
        "norm": math.inf,
    }


def test_only_a_last_value_that_is_used_must_be_finite():
    study = Study(
        "own",
        function=diverge,
        metric="test",
        axes={"arm_of": ["fine", "test", "best"]},
        search=Search(
            {"x": Range(0.0, 1.0)}, trials=2, first=[{"x": 0.1}, {"x": 0.3}], metric="min:val"
        ),
        claims=[Claim("Better", {"arm_of": "fine"}, {"arm_of": "best"}, metric="best")],
    )
    results = study.run(in_process=True, progress=False)
    cells = results.cells
    assert list(cells["status"]) == ["finished", "failed", "failed"]
    assert list(cells.loc[0, ["val", "test", "best"]]) == [0.3, 2, 3]
    assert "last value of test is NaN" in cells["error"][1]
    assert "last value of best is NaN" in cells["error"][2]
    assert "norm" not in cells
    assert CliRunner().invoke(app, ["report", "own"]).exit_code == 0

    again = replace(study, metric="val", claims=(), search=None, settings={"x": 0.3})
    assert again.plan()["stages"]["run"] == {"total": 3, "cached": 3}


def test_a_point_that_runs_out_of_memory_alone_fails_and_the_search_goes_on():
    def train(batch: int = 1):
        if batch > 2:
            raise RuntimeError("CUDA out of memory.")
        return {"val": batch, "test": batch}

    search = Search({"batch": [4, 3, 2]}, trials=3, metric="val")
    study = Study("own", function=train, metric="test", search=search)
    assert list(study.run(in_process=True, progress=False).cells["test"]) == [2]


def test_a_search_whose_trials_all_failed_starts_anew():
    def train(x: float = 0.5):
        return dict.fromkeys(["val", "test"], float(Path("data.txt").read_text()))

    search = Search({"x": Range(0.0, 1.0)}, trials=2, metric="val")
    study = Study("own", function=train, metric="test", search=search)
    with pytest.raises(StageError, match=r"No trial.*data\.txt"):
        study.run(in_process=True, progress=False)
    write("data.txt", "3")
    assert list(study.run(in_process=True, progress=False).cells["test"]) == [3]


def test_an_archive_holds_a_module_that_the_function_imports_as_it_runs(monkeypatch):
    write("late_module.py", "SCORE = 1")
    text = """
    from fsray import Study

    def train():
        from late_module import SCORE
        return {"score": SCORE}

    study = Study("own", function=train, metric="score")
    """
    monkeypatch.syspath_prepend(Path.cwd())
    assert function_in(write("study.py", text), "study").run(in_process=True).finished
    write_archive(Path("fsray-out/own/demo"), Path("own.zip"))
    with ZipFile("own.zip") as archive:
        assert archive.read("study/late_module.py") == b"SCORE = 1"


@pytest.mark.parametrize("kind", ["function", "command"])
def test_fsray_new_writes_a_working_study(kind):
    assert CliRunner().invoke(app, ["new", "my folder/my_start", f"--{kind}"]).exit_code == 0
    study = function_in("my folder/my_start.py", "study")
    assert study.plan(tune=3)["cells"]
    assert study.run(in_process=True, tune=1, set={"seed": 0}, progress=False).finished
