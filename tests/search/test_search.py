"""Searches, on real Optuna, Ray and MLflow."""

import runpy
import shutil
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import optuna
import psutil
import pytest
from helpers import BRIEF, TINY, fsray_command, write_classes
from optuna.trial import TrialState

from fsray import InputError, Range, Search, Study
from fsray.engine.cluster import ray_for
from fsray.engine.resources import Resources
from fsray.fewshot import register
from fsray.fewshot.results.cell import KINDS
from fsray.report.wording import whole_seconds
from fsray.results.record_files import read_record
from fsray.search.records import Cost, SearchRecord, TrialRecord
from fsray.store.store import Store
from fsray.study.places import Places
from fsray.study.task import default_task
from fsray.tracking.addresses import default_uri
from fsray.tracking.tracker import MlflowClient

SETTINGS = (
    TINY
    | BRIEF
    | {
        "source": "parted+base+other",
        "method": "protonet",
        "feature_wise": ["none", "searched"],
        "episodic.epochs": 4,
        "episodic.validation_episodes": 4,
    }
)
SPACE = {"ft.gamma": Range(0, 1), "episodic.lr": Range(1e-4, 1e30, log=True)}
FIRST = [{"ft.gamma": 0.3, "episodic.lr": 1e-3}, {"ft.gamma": 0, "episodic.lr": 1e30}]
SCRIPT = """
from fsray import Range, Search, Study
space = dict.fromkeys(["ft.gamma", "ft.beta"], Range(0, 1))
first, arm = [dict.fromkeys(space, 0)], dict(feature_wise="searched")
search = Search(space, arm=arm, first=first, trials=5)
study = Study("killed", presets=dict(demo={settings}), search=search)
if __name__ == "__main__":
    study.main()
"""


def study_of(space=SPACE, settings=(), **options):
    search = Search(space, **{"arm": {"feature_wise": "searched"}} | options)
    return Study("tuned", presets={"demo": SETTINGS | dict(settings)}, search=search)


def optuna_trials(out):
    """As optuna-dashboard reads them."""
    storage = f"sqlite:///{out}/optuna.db"
    (name,) = optuna.get_all_study_names(storage)
    return optuna.load_study(study_name=name, storage=storage).trials


def runs_of_kind(out, study, kind):
    client = MlflowClient(default_uri(out))
    experiment = client.get_experiment_by_name(f"{study}/demo").experiment_id
    runs = client.search_runs([experiment], f"tags.`fsray.kind` = '{kind}'")
    return (
        {run.info.run_name: run for run in runs}
        if len({r.info.run_name for r in runs}) == len(runs)
        else None
    )


def test_a_range_of_fractions_is_never_drawn_in_whole_numbers():
    @register.training
    def weighted(model, images, labels, whole=1, fraction: float = 1, either: int | float = 1):
        return model(images).sum()

    def checked(name, *ends):
        return (
            Search({f"weighted.{name}": Range(*ends)})
            .checked(default_task(), {})
            .middle[f"weighted.{name}"]
        )

    assert (checked("fraction", 0, 1), checked("either", 0, 1.0)) == (0.5, 0.5)
    assert checked("whole", 2, 6) == 4
    for ends in ((0.0, 5.0), (0, 1)):
        with pytest.raises(InputError, match="takes whole numbers"):
            checked("whole", *ends)


def test_a_stage_that_trials_share_is_charged_once():
    def trial(own, seconds):
        costs = {"base": Cost(100, 7), own: Cost(seconds, 1)}
        return TrialRecord(0, {}, "complete", 1, False, [], costs, "", (0, 0))

    search = SearchRecord("", "", "", [], [], [trial("a", 10), trial("b", 20), trial("a", 10)])
    assert search.costs_so_far == [Cost(110, 8), Cost(130, 9), Cost(130, 9)]
    assert search.cost == Cost(130, 9)


@pytest.fixture(scope="module")
def one_ray():
    with ray_for(Resources(2, 1, 0)):
        yield


@pytest.fixture(scope="module")
def searched(one_ray, data, tmp_path_factory):
    """One worker. The first points validate on 2 ways, so that a trial with 3 lags."""
    out = tmp_path_factory.mktemp("searched")
    space = {"ft.gamma": Range(0, 1), "episodic.lr": [1e-3, 1e30], "episodic.ways": [3, 2]}
    points = [(0.3, 1e-3, 2), (0, 1e30, 2), (0, 1e-3, 2), (0.1, 1e-3, 2)]
    study = study_of(space, first=[dict(zip(space, p, strict=True)) for p in points], trials=9)
    return SimpleNamespace(study=study, out=out, results=study.run(data=data, out=out, workers=1))


@pytest.mark.slow
def test_pruned_and_diverged_trials_are_recorded_as_such(searched):
    trials, (search,) = optuna_trials(searched.out), read_record(searched.results.folder).searches
    states = [trial.state for trial in trials]
    assert states[:4] == [TrialState.COMPLETE, TrialState.FAIL, *[TrialState.COMPLETE] * 2]
    assert "The loss became nan" in trials[1].user_attrs["error"]
    pruned = search.trials[states.index(TrialState.PRUNED)]
    assert (len(pruned.curve), pruned.work < 0.3) == (1, True)
    (key,) = pruned.costs
    assert not (searched.out / "store" / "manifests" / f"{key}.json").exists()
    whole = max(cost.flops for cost in search.trials[0].costs.values())
    assert pruned.costs[key].flops == pytest.approx(whole * pruned.point["episodic.ways"] / 2 / 4)

    (parent,) = runs_of_kind(searched.out, "tuned", "search").values()
    runs = runs_of_kind(searched.out, "tuned", "trial")
    statuses = {
        TrialState.COMPLETE: "FINISHED",
        TrialState.PRUNED: "KILLED",
        TrialState.FAIL: "FAILED",
    }
    for trial in trials:
        run = runs[f"trial-{trial.number}"]
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert run.info.status == statuses[trial.state]
        assert run.data.params["ft.gamma"] == str(trial.params["ft.gamma"])
        assert run.data.metrics.get("score") == (
            trial.value if trial.state == TrialState.COMPLETE else None
        )


def stage_runs(out, study):
    """By key, of which none may have two."""
    client = MlflowClient(default_uri(out))
    runs = client.search_runs([client.get_experiment_by_name(f"{study}/demo").experiment_id])
    by_key = {run.data.tags["fsray.key"]: run for run in runs}
    assert len(by_key) == len(runs)
    return {key: run for key, run in by_key.items() if run.data.tags["fsray.kind"] in KINDS}


@pytest.mark.slow
def test_every_stage_of_a_trial_has_one_run_with_its_timing(searched):
    runs, store = stage_runs(searched.out, "tuned"), Store(searched.out / "store")
    record, trials = (
        read_record(searched.results.folder),
        runs_of_kind(searched.out, "tuned", "trial"),
    )
    of_cells = {cell.result_key for cell in record.cells}
    for key, artifact in store.find_all().items():
        assert key in of_cells or runs[key].data.metrics["seconds"] == artifact.manifest.seconds

    def nested(number):
        parent = trials[f"trial-{number}"].info.run_id
        return [run for run in runs.values() if run.data.tags.get("mlflow.parentRunId") == parent]

    seconds = sum(run.data.metrics["seconds"] for run in nested(0))
    assert seconds == pytest.approx(trials["trial-0"].data.metrics["seconds"])
    pruned = next(trial for trial in record.searches[0].trials if trial.state == "pruned")
    ((cost,), (run,)) = pruned.costs.values(), nested(pruned.number)
    assert (run.info.status, run.data.metrics["seconds"]) == ("KILLED", cost.seconds)

    assert fsray_command("rebuild", "--out", searched.out).exit_code == 0
    assert stage_runs(searched.out, "tuned").keys() == runs.keys()


@pytest.mark.slow
def test_trials_train_without_the_domain_that_scores_them_and_cells_with_all(searched):
    record = read_record(searched.results.folder)
    (search,), (plain, tuned) = record.searches, record.cells
    params = runs_of_kind(searched.out, "tuned", "trial")["trial-0"].data.params
    assert [params[key] for key in ("source", "target", "seed")] == ["parted+base", "other", "1000"]
    best = max(
        (t for t in optuna_trials(searched.out) if t.state == TrialState.COMPLETE),
        key=lambda t: t.value,
    )
    assert tuned.has(best.params | {"source": "parted+base+other", "seed": 0})
    assert plain.has({"ft.gamma": 0.3, "episodic.lr": 1e-3})

    rows = (searched.results.folder / "tables" / "search.csv").read_text().splitlines()[1:]
    assert [row.split(",")[-3] for row in rows] == ["0", whole_seconds(search.cost.seconds)]
    assert (searched.results.folder / "figures" / "best_so_far.pdf").exists()


@pytest.mark.slow
def test_other_images_in_the_target_change_no_suggestion(searched, data, tmp_path):
    changed = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("novel"))
    write_classes(changed / "novel", classes=5, images=20, seed=9)
    results = searched.study.run(data=changed, out=tmp_path / "out", workers=1)
    ours, theirs = (
        [(trial.params, trial.state, trial.value) for trial in optuna_trials(out)]
        for out in (tmp_path / "out", searched.out)
    )
    assert ours == theirs
    assert results.cells["accuracy"].tolist() != searched.results.cells["accuracy"].tolist()


@pytest.mark.slow
def test_a_killed_search_ends_as_if_it_had_not_been_and_a_higher_one_goes_on(
    one_ray, data, tmp_path
):
    script, out = tmp_path / "killed.py", tmp_path / "out"
    script.write_text(SCRIPT.format(settings=SETTINGS))
    command = [sys.executable, script, "--data", data, "--out", out, "--workers", "2", "--json"]
    driver = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    settled = (line for line in driver.stderr if "/trial-" in line)
    for _ in range(4):
        next(settled)
    family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    driver.communicate()
    before = optuna_trials(out)
    done = [trial for trial in before if trial.state.is_finished()]
    assert 4 <= len(done) < len(before)

    study = runpy.run_path(script)["study"]
    study.run(data=data, out=out, workers=2)
    after = optuna_trials(out)
    assert [after[trial.number] for trial in done] == done
    study.run(data=data, out=tmp_path / "whole", in_process=True)
    whole = optuna_trials(tmp_path / "whole")
    assert [(e.params, e.state, e.value) for e in after] == [
        (e.params, e.state, e.value) for e in whole
    ]
    assert len(after) > max(len(before), 5)
    assert {trial.state for trial in after} <= {TrialState.COMPLETE, TrialState.PRUNED}
    assert len(runs_of_kind(out, "killed", "trial")) == len(after)
    scored = {key for t in after if t.state == TrialState.COMPLETE for key in t.user_attrs["costs"]}
    runs = stage_runs(out, "killed")
    assert {runs[key].info.status for key in scored} == {"FINISHED"}
    assert (out / "killed" / "demo" / "figures" / "landscape.png").exists()

    more = {"data": data, "out": out, "set": ["search.trials=6"]}
    assert [(each["done"], each["trials"]) for each in study.plan(**more)["searches"]] == [(4, 6)]
    study.run(**more, workers=1)
    assert optuna_trials(out)[: len(after)] == after != optuna_trials(out)


def test_targets_share_a_search_and_other_axes_do_not(data, tmp_path):
    axes = {"target": ["novel", "digits"], "seed": [0, 1], "shots": [1, 2]}
    plan = study_of(settings=axes).plan(data=data, out=tmp_path)
    assert [each["name"] for each in plan["searches"]] == ["search/1-shot", "search/2-shot"]
    assert (
        study_of(settings=axes).plan(data=data, out=tmp_path, set=["feature_wise=ft"])["searches"]
        == []
    )
    assert not (tmp_path / "optuna.db").exists()


@pytest.mark.parametrize(
    ("settings", "scored_on"),
    [
        ({"source": "parted"}, "parted (its validation classes)"),
        ({"search.scored_on": "parted"}, "parted (its training classes)"),
        ({"search.scored_on": "digits"}, "digits (its labelled 80%)"),
    ],
)
def test_what_scores_a_trial(settings, scored_on, data, tmp_path):
    settings |= {"episodic.validation_episodes": 0}
    (search,) = study_of(settings=settings).plan(data=data, out=tmp_path)["searches"]
    assert search["scored_on"] == scored_on


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({}, {"search.scored_on": "novel"}, "images of the target novel"),
        ({}, {"seed": [0, 1000]}, "need fresh ones"),
        ({}, {"ft.gamma": [0.1, 0.2]}, "is an axis"),
        ({}, {"search.trails": 3}, "Did you mean 'search.trials'"),
        ({}, {"search.trials": 0}, "greater than 0"),
        ({}, {"search.pruner": "asha"}, "'median', 'halving' or 'none'"),
        ({}, {"search": "blocks"}, "Unknown search 'blocks'"),
        ({"first": FIRST}, {"search.trials": 1}, "below the 2 points"),
        ({"first": [{"ft.gamma": 0.3}]}, {}, "must give ft.gamma, episodic.lr"),
        ({"first": [FIRST[0] | {"ft.gamma": 2}]}, {}, "outside the search's space"),
        ({"arm": {"feature_wise": "ft"}}, {}, "needs a search that has it"),
        ({"space": {"ft.gama": Range(0, 1)}}, {}, "Did you mean 'ft.gamma'"),
        ({"space": {"ft.gamma": (0, 1)}}, {}, r"write Range\(0, 1\)"),
        ({"space": {"train.batch_size": (8, 64, 8)}}, {}, r"Range\(8, 64, step=8\)"),
        ({"space": {"train.batch_size": [8, 64, 8]}}, {}, "8 twice"),
        ({"space": {"min_class_size": Range(0, 50)}}, {}, "defines the task"),
        ({"space": {"ft.gamma": Range(0, 1, log=True)}}, {}, "low > 0"),
        ({"space": {"head.epochs": Range(1, 2.5)}}, {}, "valid integer"),
        ({"space": {"norm": Range("bn", "fn")}}, {}, "no number"),
        ({"space": {"ft.gamma": Range(0.1, 1, log=True, step=0.1)}}, {}, "has no log scale"),
        ({"space": {"ft.gamma": Range(0, 1, step=2)}}, {}, "up to high - low"),
        ({"space": {"head.epochs": Range(1, 9, step=0.5)}}, {}, "takes whole numbers"),
        ({"space": {"norm": {"bn": Range(0, 1)}}}, {}, "give each choice the space"),
        ({"space": SPACE | {"norm": {"bn": SPACE}}}, {}, "ft.gamma two values at once"),
        ({"seeds": 2}, {"seed": [0, 1001]}, "seed=1001 is the search's own"),
        ({"seeds": 3}, {"search.trials": 2}, "with 3 seeds for a point"),
        ({"sampler": "gp", "metric": ["accuracy", "train_flops"]}, {}, "takes one metric"),
        ({"space": {"shots": Range(1, 5)}}, {}, "defines the task"),
        (
            {"arm": {}},
            {"method": "adabn", "source": "base", "feature_wise": "none"},
            "neither source nor target",
        ),
    ],
    ids=str,
)
def test_a_search_with_no_meaning_is_refused_at_planning(options, settings, reason, data, tmp_path):
    with pytest.raises(InputError, match=reason):
        study_of(settings=settings, **options).plan(data=data, out=tmp_path)


def test_a_copy_of_the_target_cannot_score_the_trials(data, tmp_path):
    copy = shutil.copytree(data / "novel", tmp_path / "copy")
    with pytest.raises(InputError, match="images of the target novel"):
        study_of(scored_on=str(copy)).plan(data=data, out=tmp_path)


def test_all_but_the_budget_and_the_target_starts_a_new_search(data, tmp_path):
    def key(settings=(), **options):
        places = Places.of(data, tmp_path, None)
        planner = study_of(SPACE, settings, **options)._planner("demo", (), places, print, False)
        return planner.searches.objectives[0].key

    assert key() == key(trials=3) == key({"target": "digits"})
    others = key(pruner="none"), key(first=FIRST), key(seed=7), key({"episodic.epochs": 9})
    assert len({key(), *others}) == 5
