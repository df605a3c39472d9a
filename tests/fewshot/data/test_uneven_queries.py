"""Episodes whose queries fall to the classes in Dirichlet shares."""

import numpy as np
import pytest
from helpers import draw_episodes, plan_for

from fsray import InputError
from fsray.fewshot.data.sampling import apportioned

LABELS = np.arange(800) % 8
SIZE = {"ways": 5, "shots": 5, "queries": 15, "episodes": 400}


def test_shares_have_the_spread_of_their_distribution_and_the_right_labels():
    episodes = draw_episodes(LABELS, **SIZE, dirichlet=2)
    counts = np.array([np.bincount(each, minlength=5) for each in episodes.query_labels])
    assert set(counts.sum(axis=1)) == {75}
    assert (counts / 75).std() == pytest.approx(0.121, abs=0.005)
    assert counts.min() == 0
    classes = LABELS[episodes.support[:, ::5]]
    assert (np.take_along_axis(classes, episodes.query_labels, 1) == LABELS[episodes.query]).all()
    assert all(len(set(each)) == 100 for each in np.hstack([episodes.support, episodes.query]))
    assert set(episodes[3:9].accuracies(episodes.query_labels[3:9])) == {100}


def test_they_have_the_classes_and_support_of_the_even_episodes():
    even, uneven = (draw_episodes(LABELS, **SIZE, dirichlet=each) for each in ("none", 2))
    assert (even.support == uneven.support).all()
    assert even.digest != uneven.digest


def test_the_largest_remainders_are_rounded_up():
    assert apportioned(np.array([0.26, 0.26, 0.48]), 10).tolist() == [3, 2, 5]
    assert apportioned(np.array([0.14, 0.13, 0.73]), 10).tolist() == [2, 1, 7]


def test_groups_stay_on_one_side_and_a_small_class_gives_what_it_has():
    labels = np.r_[np.arange(300) % 4, np.full(24, 4)]
    groups = np.arange(len(labels)) // 4
    episodes = draw_episodes(labels, groups, **SIZE | {"episodes": 40}, dirichlet=2)
    for support, query in zip(episodes.support, episodes.query, strict=True):
        assert not set(groups[support]) & set(groups[query])
        assert len(set(query)) == 75


def test_planning_notes_redrawn_shares_and_refuses_what_has_no_meaning(data, tmp_path):
    notes = plan_for(data, tmp_path, {"dirichlet": 2, "queries": 7}).notes
    assert any("more even than dirichlet=2.0 means" in each for each in notes)
    notes = plan_for(data, tmp_path, {"dirichlet": 2, "target": "digits"}).notes
    assert not any("more even" in each for each in notes)
    for settings, reason in [
        ({"method": "gnn", "transductive": True}, "one query of each class"),
        ({"ways": "variable", "shots": "variable", "method": "adam_head"}, "leave out dirichlet"),
        ({"pool": "all", "queries": 13, "dirichlet": 0.01}, "too few images to spare"),
    ]:
        with pytest.raises(InputError, match=reason):
            plan_for(data, tmp_path, {"dirichlet": 2} | settings)
