"""What follows from a search's trials."""

from dataclasses import replace

import numpy as np
import optuna
import pytest

from fsray import Range, Search
from fsray.search.ledger import importances
from fsray.search.records import SearchRecord, TrialRecord
from fsray.study.task import default_task


def search_of(scores, metrics=("accuracy",), points=(), **fields):
    trials = [
        TrialRecord(
            at,
            dict(points[at]) if points else {},
            "complete",
            first,
            False,
            [],
            {},
            "",
            (0, 0),
            {},
            second,
        )
        for at, (first, second) in enumerate(scores)
    ]
    fields = {"log_scales": [], "goals": list(map(default_task().search_metric, metrics))} | fields
    return SearchRecord("key", "search", "digits", [], trials=trials, **fields)


def test_the_front_is_the_trials_that_no_other_beats():
    scores = np.random.RandomState(0).randint(8, size=(40, 2)).tolist()
    unbeaten = {
        at
        for at, one in enumerate(scores)
        if not any(e != one and e[0] >= one[0] and e[1] <= one[1] for e in scores)
    }
    search = search_of(scores, ["accuracy", "train_flops"])
    assert {trial.number for trial in search.front} == unbeaten
    assert search.best is search.front[0]


@pytest.mark.parametrize(
    ("key", "value", "warns"),
    [
        ("lr", 0.09, True),
        ("lr", 1.1e-4, True),
        ("lr", 1e-3, False),
        ("p", 0, False),
        ("p", 1, True),
    ],
)
def test_a_best_point_at_the_edge_of_its_range_draws_a_warning(key, value, warns):
    ranges = {key: {"lr": (1e-4, 0.1), "p": (0, 1)}[key]}
    search = search_of([(50, None)], points=[{key: value}], ranges=ranges, log_scales=["lr"])
    assert ["at the edge of its range" in each for each in search.warnings] == [True] * warns


@pytest.mark.parametrize(("metric", "sign"), [("accuracy", 1), ("ci95", -1)])
def test_importance_goes_to_the_setting_that_the_best_trials_need(metric, sign):
    """The worst trials are told apart by the other setting."""
    space = dict.fromkeys(["ft.gamma", "ft.beta"], optuna.distributions.FloatDistribution(0, 1))
    trials = [
        optuna.create_trial(
            params={"ft.gamma": gamma, "ft.beta": beta},
            distributions=space,
            value=sign * (gamma if beta > 0.15 else beta - 9),
        )
        for gamma, beta in np.random.RandomState(0).rand(100, 2).tolist()
    ]
    shares = importances(
        trials, Search(dict.fromkeys(space, Range(0, 1)), metric=metric).checked(default_task(), {})
    )
    assert shares["ft.gamma"] > 0.7


def test_a_value_that_switches_its_own_setting_off_is_said_to_be_chosen():
    search = search_of([(50, None)], points=[{"ft.gamma": 0.0}])
    search = replace(search, trials=[replace(search.trials[0], reads=["train"])])
    assert "chose ft.gamma=0 from" in search.summary


@pytest.mark.parametrize(("reads", "is_read"), [(["train"], False), (["train", "head"], True)])
def test_a_setting_that_the_best_trial_never_read_is_not_said_to_be_chosen(reads, is_read):
    point = {"method": "any", "head.lr": 1.0}
    search = search_of([(50, None)], points=[point], ranges={"head.lr": (0.1, 1)})
    search = replace(search, trials=[replace(search.trials[0], reads=reads)])
    assert ("head.lr" in search.summary, len(list(search.warnings))) == (is_read, is_read)
