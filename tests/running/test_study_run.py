"""The shipped study as a user runs it, at toy size: real Ray Tune, real MLflow."""

import html
import json
import re
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import requests
from helpers import TINY, plan_for
from processes import free_port, mlflow_runs, run_study, watch

from fsray.cli.study_files import load_study
from fsray.fewshot.data.scoring import OF_HALVES
from fsray.fewshot.results.metric_names import METRICS, SCORES
from fsray.presets import DEMO

EPISODE_SCORES = [each for each in SCORES if each not in OF_HALVES]
pytestmark = pytest.mark.slow

METHODS = ["baseline", "fine_affine", "adabn", "adabn_fine_affine"]
GRID = TINY | {"norm": ["bn", "fn"], "method": METHODS, "shots": [1, 2], "seed": [0, 1]}
AXES = ["norm", "method", "target", "shots", "seed"]


def computed(summary):
    return {
        kind: count["computed"] for kind, count in summary["stages"].items() if count["computed"]
    }


@pytest.fixture(scope="module")
def first(data, tmp_path_factory):
    run = run_study(tmp_path_factory.mktemp("first"), data, GRID, "--workers", 2)
    assert run.status == 0, run.stderr
    return run


@pytest.fixture
def folder(first, tmp_path):
    """A working folder with a copy of what the first run stored."""
    shutil.copytree(first.out, tmp_path / "fsray-out")
    return tmp_path


def test_the_files_hold_every_cell_and_episode(first):
    cells = pd.read_csv(first.results / "cells.csv")
    episodes = pd.read_parquet(first.results / "episodes.parquet")
    summary = json.loads((first.results / "summary.json").read_text())
    assert summary["cells"] == {"finished": 32, "failed": 0}
    assert computed(summary) == {
        "images": 2,
        "pretrain": 4,
        "adapt": 4,
        "features": 8,
        "evaluate": 32,
    }
    assert list(episodes)[: len(AXES) + 2] == [*AXES, "episode", "accuracy"]
    assert sorted(episodes.columns[len(AXES) + 2 :]) == sorted(
        [*EPISODE_SCORES, "influence:calibration_error"]
    )
    assert len(episodes) == 32 * 6
    means = episodes.groupby(AXES, sort=False)["accuracy"].mean()
    pd.testing.assert_series_equal(means, cells.set_index(AXES)["accuracy"])
    assert ((cells["adapt_seconds"] > 0) == cells["method"].str.startswith("adabn")).all()
    assert (cells.query("norm == 'bn' and method == 'baseline'").filter(like="overhead") == 1).all(
        axis=None
    )
    assert (cells.query("method == 'adabn'")["adaptation_flops_overhead"] > 1).all()


def test_the_user_sees_progress_the_table_and_where_things_are(first):
    (early,) = re.findall(r"(?ms)^First results.*?\n\n", first.stderr)
    cells = pd.read_csv(first.results / "cells.csv").set_index(AXES)
    assert "with method=baseline, target=novel, shots=1, seed=0." in early
    assert [line.split()[:2] for line in early.splitlines()[3:-1]] == [
        [norm, f"{cells['accuracy'][norm, 'baseline', 'novel', 1, 0]:.2f}"] for norm in ("bn", "fn")
    ]
    announcement, *progress = first.stderr.replace(early, "").splitlines()
    assert announcement.startswith("ablation_affines, demo preset: 32 cells")
    assert progress
    assert all(re.search(r"stages? done.*waiting", line) for line in progress)
    assert first.stdout.startswith("\nablation_affines, demo preset\n")
    for text in (
        "3-way 2-shot",
        "This is not the published protocol",
        "fsray-out/ablation_affines/demo",
        "fsray ui",
    ):
        assert text in first.stdout
    assert "train.epochs=2 (400)" in (first.results / "table.md").read_text()


def test_a_run_stays_on_loopback_and_leaves_nothing_behind(first):
    assert first.addresses == {"127.0.0.1"}
    assert first.survivors == []
    assert {path.name for path in first.out.parent.iterdir()} == {"fsray-out", "stdout", "stderr"}


def test_mlflow_has_a_run_for_each_cell_and_shared_stage(first):
    client, runs = mlflow_runs(first.out)
    assert len(runs) == 32 + 18 + 8 + 1  # cells, shared stages, arms and the summary
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    pretrains = {
        run.data.tags["fsray.key"]: run
        for run in runs.values()
        if run.data.tags["fsray.kind"] == "pretrain"
    }
    for row in pd.read_csv(first.results / "cells.csv", dtype={"run_id": str}).to_dict("records"):
        run = runs[row["run_id"]]
        assert run.info.run_name == "{norm}/{method}/{target}/{shots}-shot/seed-{seed}".format(
            **row
        )
        assert all(run.data.params[axis] == str(row[axis]) for axis in AXES)
        metrics = dict(run.data.metrics)
        assert metrics.pop("eval_wall_seconds") > 0
        assert metrics.pop("eval_peak_memory_gb") > 0
        assert 0 <= metrics.pop("eval_data_wait_percent") <= 100
        assert metrics == pytest.approx({name: row[name] for name in (*METRICS, *EPISODE_SCORES)})
        tags = run.data.tags
        assert (tags["fsray.preset"], tags["fsray.device"]) == ("demo", "cpu")
        assert tags["fsray.commit"]
        pretrain = pretrains[tags["fsray.stage.pretrain"]]
        assert pretrain.info.run_name == "pretrain/{norm}/seed-{seed}".format(**row)
        assert len(client.get_metric_history(pretrain.info.run_id, "train_loss")) == 2


def test_a_summary_run_carries_the_verdicts_tables_figures_and_report(first):
    client, runs = mlflow_runs(first.out)
    (summary,) = (run for run in runs.values() if run.data.tags["fsray.kind"] == "summary")
    claims, cells = (pd.read_csv(first.results / f"{name}.csv") for name in ("claims", "cells"))
    assert summary.data.tags["fsray.claim.1"] == "{verdict}: {claim}".format(**claims.iloc[0])
    assert [summary.data.metrics[name] for name in ("claim_1/low", "mean_accuracy/fn/adabn")] == (
        pytest.approx(
            [claims["low"][0], cells.query("norm == 'fn' and method == 'adabn'")["accuracy"].mean()]
        )
    )
    paths = {
        file.path
        for folder in (None, "figures")
        for file in client.list_artifacts(summary.info.run_id, folder)
    }
    assert paths > {"report.html", "table.tex", "differences.csv", "figures/differences.pdf"}


def test_a_second_run_computes_nothing_adds_no_run_and_starts_no_ray(first, folder, data):
    second = run_study(folder, data, GRID, "--json")
    assert (second.status, computed(json.loads(second.stdout))) == (0, {})
    assert second.addresses == set()
    assert (second.results / "cells.csv").read_text() == (first.results / "cells.csv").read_text()
    assert (second.results / "report.html").read_text() == (
        first.results / "report.html"
    ).read_text()
    assert mlflow_runs(second.out)[1].keys() == mlflow_runs(first.out)[1].keys()


def test_mlflow_and_ratios_are_rebuilt_from_the_store_for_a_narrower_grid(first, data, tmp_path):
    narrow = GRID | {"norm": "fn", "method": "adabn"}
    results = load_study("ablation_affines").run(
        set=narrow, data=data, out=tmp_path, storage=first.out / "store"
    )
    expected = pd.read_csv(first.results / "cells.csv").query("norm == 'fn' and method == 'adabn'")
    assert computed(results.summary) == {}
    assert results.cells["adaptation_overhead"].tolist() == pytest.approx(
        expected["adaptation_overhead"].tolist()
    )
    assert set(results.cells["run_id"]) < mlflow_runs(tmp_path)[1].keys()


def test_one_worker_gives_the_same_accuracies_as_two(first, folder, data):
    shutil.rmtree(folder / "fsray-out" / "store")
    results = load_study("ablation_affines").run(
        set=GRID, data=data, out=folder / "fsray-out", workers=1
    )
    assert computed(results.summary)["pretrain"] == 4
    pd.testing.assert_frame_equal(
        results.episodes, pd.read_parquet(first.results / "episodes.parquet")
    )


def test_a_failed_cell_stops_no_other_and_the_next_run_retries_it(folder, data):
    settings = GRID | {"shots": [2, 3], "seed": 0}
    study = load_study("ablation_affines")
    store = folder / "fsray-out" / "store"
    (cell,) = plan_for(data, store, {**DEMO, **TINY, "shots": 3}).cells
    obstacle = store / "artifacts" / cell.node.key
    obstacle.touch()  # a file, where the stage needs a folder

    failing = run_study(folder, data, settings)
    summary = json.loads((failing.results / "summary.json").read_text())
    assert (failing.status, summary["cells"]) == (1, {"finished": 15, "failed": 1})
    assert computed(summary) == {"evaluate": 7}  # a new shot count trains nothing
    assert (
        "Failed: bn/baseline/novel/3-shot/seed-0. In evaluate: NotADirectoryError" in failing.stdout
    )
    _, runs = mlflow_runs(failing.out)
    failed = [run.data.tags["fsray.kind"] for run in runs.values() if run.info.status == "FAILED"]
    assert sorted(failed) == ["arm", "cell"]

    obstacle.unlink()
    results = study.run(set=settings, data=data, out=failing.out)
    assert (results.finished, computed(results.summary)) == (True, {"evaluate": 1})
    _, after = mlflow_runs(failing.out)
    assert after.keys() == runs.keys()
    assert all(run.info.status == "FINISHED" for run in after.values())
    # The baseline's cell was timed by another command than the seven that stand against it.
    cells = results.cells.set_index("run_id")
    divided = cells.query("target == 'novel' and shots == 3").index[1:]
    assert len(divided) == 7
    for run_id in cells.index:
        lacking = set(METRICS) - set(after[run_id].data.metrics)
        assert lacking == ({"adaptation_overhead"} if run_id in divided else set())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_says_so_and_keeps_what_is_done(folder, data, stop):
    attempts = folder / "fsray-out" / "store" / "artifacts"
    before, sent = len(list(attempts.iterdir())), []

    def stop_once_training(process):
        # What `fsray report` would read if the run were killed instead.
        is_saved = (folder / "fsray-out/ablation_affines/demo/.progress/record.json").exists()
        if not sent and is_saved and len(list(attempts.iterdir())) > before:
            sent.append(process.send_signal(stop))

    settings = GRID | {"train.epochs": [2, 10**6]}
    run = run_study(folder, data, settings, "--workers", 1, on_poll=stop_once_training)
    assert (run.status, run.survivors) == (1, [])
    assert "Interrupted" in run.stdout
    assert "Traceback" not in run.stderr
    statuses = pd.read_csv(run.results / "cells.csv")["status"].value_counts()
    assert "Incomplete: 32 of 64 cells" in (run.results / "report.html").read_text()
    assert statuses.to_dict() == {"finished": 32, "unfinished": 32}


def test_the_ui_serves_the_experiment_on_loopback(folder, monkeypatch):
    opened = folder / "opened"
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("BROWSER", f"sh -c 'echo \"$0\" > {opened}' %s")
    port = free_port()
    url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/search?max_results=9"
    browser, replies, links = requests.Session(), [], []
    browser.trust_env = False

    def ask_then_stop(process):
        if not (opened.exists() and (page := opened.read_text().strip())):
            return
        if not links:
            file = Path(page.removeprefix("file://"))
            assert file.stat().st_mode & 0o077 == 0
            links.append(html.unescape(re.search('url=(.*)"', file.read_text())[1]))
            wrong = f"http://127.0.0.1:{port}/?token={'0' * 32}"
            statuses = [browser.get(each).status_code for each in (url, wrong, url, links[0])]
            assert statuses == [401, 401, 401, 200]
        if len(replies) <= 5:  # sockets are looked at in every fifth poll
            replies.append(browser.get(url).text)
        else:
            process.terminate()

    run = watch(["-m", "fsray", "ui", "--port", port], folder, ask_then_stop)
    assert "ablation_affines/demo" in replies[0]
    assert re.match(rf"http://127.0.0.1:{port}/\?token=\w{{32}}#/experiments/1/runs\?", links[0])
    assert links[0] in run.stdout
    assert list(folder.glob("fsray-ui-*")) == []
    assert (run.addresses, run.survivors) == ({"127.0.0.1"}, [])
