"""Searches for several arms, and what is said where arms are not tuned alike."""

from dataclasses import replace
from typing import Annotated

import pytest
import torch.nn.functional as F
from helpers import BRIEF, METHODS, TINY

from fsray import Claim, InputError, Range, Search, Study, load_runs
from fsray.fewshot import register
from fsray.results.record_files import read_record
from fsray.search.records import spell_point
from fsray.study.places import Places

PLAIN, MIXED = {"method": "baseline"}, {"method": "mixstyle"}
SEARCHES = {
    arm["method"]: Search(
        {"train.lr": Range(1e-4, 0.1)}, arm=arm, trials=2, scored_on="glyphs_faded", share=False
    )
    for arm in (PLAIN, MIXED)
}


def study_of(search):
    return Study(
        "arms",
        presets={"demo": TINY | {"train.epochs": 1}},
        axes={"method": ["baseline", "mixstyle"]},
        baseline=PLAIN,
        search=search,
        claims=[Claim("MixStyle helps", MIXED, PLAIN)],
    )


@pytest.mark.slow
def test_a_mapping_tunes_one_arm_and_says_so_and_a_list_tunes_them_all(data, tmp_path):
    places = {"data": data, "out": tmp_path}
    warnings = study_of(SEARCHES).plan(**places)["warnings"]
    assert warnings == [
        "Only one search of a mapping runs, so the search 'mixstyle' did not run. To tune "
        "several arms, give a list: search=[Search(...), Search(...)].",
        "The arms are not tuned alike. Tuned by a search: method=baseline (2 trials). Not tuned: "
        "method=mixstyle.",
    ]
    one = study_of(SEARCHES).run(**places, in_process=True, progress=False)
    assert set(warnings) <= set(one.table.notes)
    assert "not tuned alike: 0 trials of a search against 2" in one.claims.at[0, "remarks"]

    both = study_of(list(SEARCHES.values())).run(**places, in_process=True, progress=False)
    assert "tuned alike" not in " ".join([*both.table.notes, both.claims.at[0, "remarks"]])
    record = read_record(both.folder)
    assert [search.name.split("/")[1] for search in record.searches] == ["baseline", "mixstyle"]
    assert [cell.settings["train.lr"] for cell in record.cells] == [
        search.best.point["train.lr"] for search in record.searches
    ]
    assert both.cells.at[0, "accuracy"] == one.cells.at[0, "accuracy"]


def test_a_search_of_what_an_arm_never_reads_does_not_tune_it(data, tmp_path):
    search = Search({"mixstyle.p": Range(0, 1)}, trials=3, scored_on="glyphs_faded")
    assert study_of(search).plan(data=data, out=tmp_path)["warnings"] == [
        "A search of mixstyle.p tunes nothing for the cells that never read it.",
        "The arms are not tuned alike. Tuned by a search: method=mixstyle (3 trials). Not tuned: "
        "method=baseline.",
    ]


@pytest.mark.parametrize(
    ("search", "overrides", "message"),
    [
        ([SEARCHES["baseline"]] * 2, {}, "Searches 1 and 2 of the list would tune the same cells"),
        (list(SEARCHES.values()), {"search": "baseline"}, "A list of searches runs them all"),
        (
            [replace(SEARCHES["baseline"], arm=PLAIN | {"seed": seed}) for seed in (0, 1)],
            {"seed": [0, 1]},
            "would run the same trials",
        ),
        ([{"train.lr": Range(0.1, 1)}], {}, "searches are fsray.Search objects"),
    ],
)
def test_a_list_with_no_clear_meaning_is_refused(search, overrides, message, data, tmp_path):
    with pytest.raises(InputError, match=message):
        study_of(search).plan(set=overrides, data=data, out=tmp_path)


def spaces(study, data, out, **options):
    places = Places.of(data, out, None)
    overrides = {"search.scored_on": "glyphs_faded"} | options
    planner = study._planner("demo", overrides, places, lambda *_: None, False, tune=3)
    return {e.cells[0]["method"]: e.search for e in planner.searches.objectives}


def test_every_arm_is_searched_in_the_space_of_its_steps_from_its_own_point(data, tmp_path):
    @register.training
    def smoothed(model, images, labels, smoothing: Annotated[float, Range(0, 0.3)] = 0.5):
        return F.cross_entropy(model(images), labels, label_smoothing=smoothing)

    methods = ["smoothed+centroid", *METHODS]
    study = Study("all", presets={"demo": TINY | BRIEF}, axes={"method": methods})
    searches = spaces(study, data, tmp_path)
    assert list(searches) == methods
    assert {search.trials for search in searches.values()} == {3}
    assert searches["smoothed+centroid"].space == {
        "train.lr": Range(1e-4, 0.1, log=True),
        "smoothed.smoothing": Range(0, 0.5),
    }
    assert searches["smoothed+centroid"].first == [{"train.lr": 1e-3, "smoothed.smoothing": 0.5}]
    assert list(searches["relationnet"].space) == ["episodic.lr"]
    assert list(searches["logistic"].space) == ["train.lr", "logistic.c"]

    def of_baseline(**options):
        return list(spaces(study, data, tmp_path, method="baseline", **options)["baseline"].space)

    assert of_baseline(**{"train.lr": 0.01}) == ["head.lr", "head.weight_decay"]
    of_adam = spaces(study, data, tmp_path, method="adam_head", source="none")["adam_head"]
    assert list(of_adam.space) == ["adam_head.lr"]


def test_one_line_tunes_every_arm_and_the_table_has_them_untuned_too(data, tmp_path):
    places = {"data": data, "out": tmp_path, "in_process": True, "progress": False}
    plain = study_of(None).run(**places)
    tuned = study_of(Search("auto", trials=6, scored_on="glyphs_faded")).run(**places)
    assert tuned.cells["untuned_accuracy"].tolist() == plain.cells["accuracy"].tolist()
    searches, block = read_record(tuned.folder).searches, tuned.table.blocks[-1]
    for row, search, (_, cell) in zip(block.rows, searches, tuned.cells.iterrows(), strict=True):
        row = dict(zip(block.header, row, strict=True))
        assert row["untuned"] == f"{cell['untuned_accuracy']:.2f}"
        assert (row["trials"], row["point"]) == ("6", spell_point(search.best.point))
        assert search.best.score >= search.trials[0].score
        assert sum(search.importances.values()) == pytest.approx(1)
    assert not tuned.claims.at[0, "remarks"].count("tuned alike")
    last, both = (load_runs("arms", out=tmp_path, all_grids=each) for each in (False, True))
    assert sorted(last["run_id"]) == sorted(tuned.cells["run_id"])
    assert len(both) == both["name"].nunique() > len(last)
    assert last.set_index("method")["mixstyle.p"].isna().tolist() == [True, False]
    assert "train.lr" in (tuned.folder / "tables" / "importances.md").read_text()
    assert "The report lacks" not in (tuned.folder / "report.html").read_text()


@pytest.mark.slow
def test_a_search_for_two_metrics_has_a_front_and_goes_on_from_the_store(data, tmp_path):
    search = Search(
        {"model.width": Range(2, 12)},
        trials=4,
        scored_on="glyphs_faded",
        metric=["train_flops", "accuracy"],
    )
    study = Study("cheap", presets={"demo": TINY | {"train.epochs": 1}}, search=search)
    places = {"data": data, "storage": tmp_path / "store", "in_process": True, "progress": False}
    folder = study.run(**places, out=tmp_path / "a").folder
    (found,) = read_record(folder).searches
    assert found.best.point["model.width"] == min(e.point["model.width"] for e in found.trials)
    assert all(0 < each.second_score <= 100 < each.score for each in found.trials)
    assert (folder / "figures" / "pareto.png").exists()
    again = study.run(**places, out=tmp_path / "b", set={"search.trials": 5}).folder
    assert read_record(again).searches[0].trials[:4] == found.trials


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("acuracy", "search.metric 'acuracy'"),
        ("train_overhead", "search.metric 'train_overhead'"),
        ("nonzero_percent", "Say which way is better"),
        (["accuracy"] * 3, "search.metric="),
    ],
)
def test_a_metric_that_cannot_score_a_trial_is_refused(metric, message, data, tmp_path):
    with pytest.raises(InputError, match=message):
        study_of(replace(SEARCHES["baseline"], metric=metric)).plan(data=data, out=tmp_path)


def test_a_failed_untuned_run_is_shown_and_leaves_the_study_incomplete(data, tmp_path):
    search = Search({"train.lr": [1e-3]}, trials=1, scored_on="glyphs_faded")
    study = Study("diverges", presets={"demo": TINY | {"train.lr": 1e30}}, search=[search])
    results = study.run(data=data, out=tmp_path, in_process=True, progress=False)
    block = results.table.blocks[-1]
    row = dict(zip(block.header, block.rows[0], strict=True))
    assert (row["untuned"], results.finished) == ("failed", False)
    assert results.cells["status"].tolist() == ["finished"]
    assert "loss became" in results.table.notes[-1]
