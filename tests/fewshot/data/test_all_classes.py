"""Episodes with every class, cross-validation, and the scores of both against scikit-learn's."""

import numpy as np
import pytest
from helpers import draw_episodes
from sklearn import metrics

from fsray.fewshot.data.all_classes import AllClassesSampler
from fsray.fewshot.data.sampling import PADDING, EpisodePool
from fsray.fewshot.data.scoring import confusion_facts, episode_scores

SIZES = [40, 1, 22, 12, 2, 6]
LABELS = np.random.RandomState(0).permutation(np.arange(6).repeat(SIZES))
KEPT = [0, 2, 3, 4, 5]


def draw(shots, labels=LABELS, groups=None, seed=0):
    size = {"queries": 15, "episodes": 8, "min_class_size": 0}
    pool = EpisodePool.of(labels, groups, "all")
    return AllClassesSampler(shots=shots, seed=seed, **size).draw(pool), pool


def sides(episodes):
    for support, query, classes in zip(
        episodes.support, episodes.query, episodes.query_labels, strict=True
    ):
        yield np.unique(support), query[classes != PADDING]


def test_a_small_class_gives_what_it_has_and_one_image_is_left_out():
    episodes, _ = draw(10)
    for support, query in sides(episodes):
        assert np.bincount(LABELS[support]).tolist() == [10, 0, 10, 9, 1, 4]
        assert np.bincount(LABELS[query]).tolist() == [15, 0, 12, 3, 1, 2]
        assert not set(support) & set(query)
    assert (LABELS[episodes.support] == np.repeat(KEPT, 10)).all()
    assert episodes[2:3].is_distinct.sum(axis=2).tolist() == [[10, 10, 9, 1, 4]]


def test_each_image_is_asked_once_in_folds_that_share_out_every_class():
    episodes, _ = draw("all")
    usable = set(np.flatnonzero(LABELS != 1))
    assert sorted(np.concatenate([query for _, query in sides(episodes)])) == sorted(usable)
    for support, query in sides(episodes):
        assert set(support) == usable - set(query)
        assert (abs(np.bincount(LABELS[query], minlength=6) - np.divide(SIZES, 5)) < 1).all()
    assert episodes.digest != draw("all", seed=1)[0].digest


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("shots", [3, "all"])
def test_no_group_is_on_both_sides_and_every_class_is_learned(shots, seed):
    random = np.random.RandomState(seed)
    labels = random.choice(4, 80, p=[0.5, 0.3, 0.15, 0.05])
    groups = random.randint(25, size=80) if seed % 2 else labels * 4 + random.randint(4, size=80)
    episodes, _ = draw(shots, labels, groups, seed)
    divisible = {each for each in labels if len(set(groups[labels == each])) > 1}
    for support, query in sides(episodes):
        assert not set(groups[support]) & set(groups[query])
        assert set(labels[support]) == divisible
    asked = episodes.query_labels != PADDING
    assert (np.array(sorted(divisible))[episodes.query_labels] == labels[episodes.query])[
        asked
    ].all()


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("kind", ["folds", "uneven", "even"])
def test_scores_are_scikit_learns(kind):
    dirichlet = {"dirichlet": 0.5} if kind == "uneven" else {}
    episodes = draw("all")[0] if kind == "folds" else draw_episodes(np.arange(90) % 3, **dirichlet)
    truth, random = (
        np.broadcast_to(episodes.query_labels, episodes.query.shape),
        np.random.RandomState(0),
    )
    guesses = random.randint(episodes.ways, size=truth.shape)
    said = np.where(random.rand(*truth.shape) < 0.5, truth.clip(0), guesses)
    confidences = random.rand(*truth.shape)
    scores, asked = episode_scores(episodes, said, confidences), truth != PADDING
    for at, kept in enumerate(asked):
        pair = truth[at, kept], said[at, kept]
        assert scores["balanced_accuracy"][at] == pytest.approx(
            100 * metrics.balanced_accuracy_score(*pair)
        )
        assert scores["macro_f1"][at] == pytest.approx(
            100 * metrics.f1_score(*pair, average="macro")
        )
    right, sure = (said == truth)[asked], confidences[asked]
    bins = [(low / 15 <= sure) & (sure < (low + 1) / 15) for low in range(15)]
    error = sum(e.mean() * abs(sure[e].mean() - right[e].mean()) for e in bins if e.any())
    assert scores["calibration_error"] == pytest.approx(100 * error)  # in every episode
    pooled = episode_scores(episodes, said, confidences, range(episodes.ways), are_folds=True)
    pair = truth[asked], said[asked]
    for name, expected in {
        "accuracy": metrics.accuracy_score(*pair),
        "balanced_accuracy": metrics.balanced_accuracy_score(*pair),
        "macro_f1": metrics.f1_score(*pair, average="macro"),
        "recall:1": metrics.recall_score(*pair, average=None)[1],
    }.items():
        assert pooled[name] == pytest.approx(100 * expected)


def test_folds_are_pooled_however_unequal_their_classes_and_groups():
    def scores(episodes, said):
        return episode_scores(episodes, said, np.ones(said.shape), are_folds=True)

    episodes, _ = draw("all", np.arange(4).repeat([50, 2, 2, 2]))
    assert scores(episodes, np.zeros_like(episodes.query))["balanced_accuracy"] == pytest.approx(25)
    groups = np.arange(5).repeat([84, 4, 4, 4, 4])
    episodes, _ = draw("all", np.arange(100) % 2, groups)
    said = (episodes.query_labels + (groups[episodes.query] > 0)) % 2
    assert scores(episodes, said)["accuracy"] == pytest.approx(84)


def test_the_influence_of_equal_folds_is_their_own_score_less_the_pooled():
    episodes, _ = draw("all", np.arange(100) % 2)
    said = np.random.RandomState(0).randint(2, size=episodes.query.shape)
    scores = episode_scores(episodes, said, np.ones(said.shape), are_folds=True)
    own = scores["balanced_accuracy"] + scores["influence:balanced_accuracy"]
    np.testing.assert_allclose(own, episodes.accuracies(said), atol=1e-3)


def test_recalls_and_mistakes_name_classes_by_their_labels():
    episodes, pool = draw("all")
    said = np.where(
        episodes.query_labels == 2, 4, episodes.query_labels.clip(0)
    )  # 3 is taken for 5
    scores = episode_scores(episodes, said, np.ones(said.shape), KEPT)
    recalls = {name: np.nanmean(each) for name, each in scores.items() if name.startswith("recall")}
    assert recalls == {f"recall:{label}": 100 * (label != 3) for label in KEPT}
    facts = confusion_facts(episodes, said, pool)
    assert facts["confusion"] == [[0, 0, 40], [2, 2, 22], [3, 5, 12], [4, 4, 2], [5, 5, 6]]
    ((truth, taken, images),) = facts["mistakes"]
    assert (truth, taken, LABELS[images].tolist()) == (3, 5, [3] * 5)
