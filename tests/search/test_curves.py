"""The curves by which a few-shot search prunes."""

import numpy as np
import pytest
from helpers import BRIEF, TINY

from fsray import Range, Search, Study
from fsray.engine.in_process import run_here
from fsray.engine.schedule import Schedule
from fsray.fewshot.results.accuracies import read_accuracies
from fsray.results.record_files import read_record
from fsray.study.places import Places

RATE = Range(1e-4, 0.1, log=True)
KINDS = {
    "batches": ("pretrain", "train.lr", {"train.epochs": 3}),
    "episodes": (
        "adapt",
        "episodic.lr",
        {"method": "protonet", "episodic.epochs": 3, "episodic.validation_episodes": 0},
    ),
    "maml": ("adapt", "episodic.lr", {"method": "maml"}),
    "evaluation": ("evaluate", "head.lr", {"episodes": 90}),
}


def study_of(key, settings, **options):
    search = Search({key: RATE}, **{"trials": 3, "scored_on": "glyphs_faded"} | options)
    return Study("curves", presets={"demo": TINY | BRIEF | settings}, search=search)


def searches_of(study, data, out, **settings):
    places = Places.of(data, out, None)
    places.create()
    return study._planner("demo", settings, places, lambda *_: None, False).searches


@pytest.mark.parametrize("name", KINDS)
def test_a_curve_changes_no_result(name, data, tmp_path):
    kind, key, settings = KINDS[name]
    found = []
    for pruner in ("halving", "none"):
        searches = searches_of(study_of(key, settings, pruner=pruner), data, tmp_path)
        (objective,), store = searches.objectives, searches.store
        plan = objective.plan({key: 0.01}, searches.planner, store)
        run_here(Schedule(plan.pending), store, "cpu", lambda: None)
        accuracies = read_accuracies(store.get(plan.cells[0].node.key).folder)
        found.append(
            (objective.watched, objective.curve_in(plan), plan.cells[0].node.key, accuracies)
        )
    (watched, source, one, accuracies), (*unwatched, other, plain) = found
    assert (watched, unwatched, one != other) == (kind, ["", None], True)
    np.testing.assert_array_equal(accuracies, plain)
    curve = store.get(source.key).manifest.curves[source.name]
    assert len(curve) == source.steps
    if kind == "evaluate":
        assert curve == pytest.approx([np.mean(plain[:count]) for count in range(10, 91, 10)])


def test_a_training_with_no_validation_is_pruned_and_charged_for_what_it_ran(data, tmp_path):
    study = study_of("train.lr", {"train.epochs": 9}, trials=5)
    results = study.run(data=data, out=tmp_path, in_process=True, progress=False)
    (search,) = read_record(results.folder).searches
    whole = max(cost.flops for cost in search.trials[0].costs.values())
    pruned = [trial for trial in search.trials if trial.state == "pruned"]
    assert len(search.trials) > 5
    for trial in pruned:
        (cost,) = trial.costs.values()
        assert cost.flops == pytest.approx(whole * len(trial.curve) / 9)
    assert search.cost.flops <= 5 * sum(cost.flops for cost in search.trials[0].costs.values())
    assert results.cells["search_flops"].tolist() == [search.cost.flops]


def test_searches_share_a_pool_only_if_they_see_the_same_data(data, tmp_path):
    def pools(**settings):
        searches = searches_of(study_of("train.lr", {}), data, tmp_path, **settings)
        return [each.pool for each in searches.objectives]

    one, other = pools(norm=["bn", "fn"])
    assert one == other != ""
    assert pools(source=["base", "parted"]) == ["", ""]


def test_a_point_that_no_stage_reads_is_tried_once(data, tmp_path):
    space = {"method": ["centroid", "cosine"], "head.lr": RATE}
    search = Search(space, trials=9, scored_on="glyphs_faded", untuned=False)
    study = Study("once", presets={"demo": TINY | {"source": "none"}}, search=search)
    results = study.run(data=data, out=tmp_path, in_process=True, progress=False)
    (found,) = read_record(results.folder).searches
    assert sorted(trial.point["method"] for trial in found.trials) == ["centroid", "cosine"]
    assert "untuned_accuracy" not in results.cells
