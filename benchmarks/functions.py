"""Many cells of a function that does nothing, against a plain loop and plain Ray Tune."""

from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.command import time_fsray
from benchmarks.rows import Check, Row, Target
from fsray.engine.cluster import ray_for
from fsray.engine.resources import Resources
from fsray.host.allocation import allowed_cpus
from fsray.host.paths import sqlite_url
from fsray.running.tracked import load_runs

_ARMS, _SEEDS = 20, 100
_STUDY = f"""
from fsray import Study

def trivial(seed, x=0):
    return {{"score": x + seed / 10}}

axes = {{"x": range({_ARMS}), "seed": range({_SEEDS})}}
study = Study("trivial", function=trivial, metric="score", axes=axes, baseline={{"x": 0}})
"""


def run(bench: Bench) -> Iterator[Row]:
    import fsray.tracking  # noqa: F401 (turns MLflow's telemetry off)

    (folder := bench.scratch / "functions").mkdir()
    (folder / "trivial.py").write_text(_STUDY)
    with chdir(folder):  # MLflow keeps artifacts under the working directory
        seconds, _ = time_fsray("run", "trivial.py", "--out", folder / "out")
        runs = load_runs("trivial", out=folder / "out")
        are_right = (runs["score"] == runs["x"] + runs["seed"] / 10).sum()
        check = Check(are_right == _ARMS * _SEEDS, f"{are_right:,} right MLflow runs")
        work = f"{_ARMS * _SEEDS:,} cells of a trivial function, the whole command"
        loop, _ = bench.time(lambda: _plain_loop(folder))
        against = "a plain loop that logs to MLflow"
        yield Row(work, seconds, Target("speedup", 1), against, loop, "Without its imports", check)
        tuned = _plain_tune(bench, folder)
        sample = "On reused workers, without Ray's start"
        against = "Ray Tune with its MLflow callback"
        yield Row(work, seconds, Target("speedup", 5), against, tuned, sample, check)


def _plain_loop(folder: Path) -> None:
    import mlflow

    mlflow.set_tracking_uri(sqlite_url(folder / "loop.db"))
    mlflow.set_experiment("loop")
    for config in ({"x": x, "seed": seed} for x in range(_ARMS) for seed in range(_SEEDS)):
        with mlflow.start_run():
            mlflow.log_params(config)
            mlflow.log_metrics({"score": config["x"] + config["seed"] / 10})


def _plain_tune(bench: Bench, folder: Path) -> float:
    with (
        ray_for(Resources(allowed_cpus(), 1, 0)),
        (folder / "output").open("w") as output,
        redirect_stdout(output),
    ):
        from ray import tune
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        callback = MLflowLoggerCallback(sqlite_url(folder / "tune.db"), experiment_name="tune")
        space = {"x": range(_ARMS), "seed": range(_SEEDS)}
        tuner = tune.Tuner(
            lambda config: {"score": config["x"] + config["seed"] / 10},
            param_space={key: tune.grid_search(list(each)) for key, each in space.items()},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(folder), callbacks=[callback], verbose=0),
        )
        seconds, results = bench.time(tuner.fit)
    if results.errors:
        raise results.errors[0]
    return seconds
