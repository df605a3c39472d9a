import numpy as np
import pytest
from helpers import draw_episodes

from fsray import StageError
from fsray.fewshot.data.sampling import EpisodePool, full_batches, split_20_80

LABELS = np.arange(8).repeat(25)


@pytest.mark.parametrize(
    ("unlabelled", "labelled"), [(5_400, 21_600), (8_691, 34_765), (2_003, 8_012), (5_169, 20_679)]
)
def test_the_20_80_rule_gives_the_published_sizes(unlabelled, labelled):
    count = unlabelled + labelled
    fifth, rest = split_20_80(count, None)
    assert set(fifth) == set(np.random.RandomState(1).permutation(count)[-unlabelled:])
    assert sorted([*fifth, *rest]) == list(range(count))
    assert EpisodePool.of(np.zeros(count), None, "labelled80").indices.tolist() == rest.tolist()


@pytest.mark.parametrize("seed", range(5))
def test_an_episode_has_distinct_images_of_distinct_classes_under_the_right_labels(seed):
    ways, shots, queries = np.random.RandomState(seed).randint(2, 9, size=3).tolist()
    episodes = draw_episodes(LABELS, ways=ways, shots=shots, queries=queries, seed=seed)
    for support, query in zip(episodes.support, episodes.query, strict=True):
        classes = LABELS[support[::shots]]
        assert len(set(classes)) == ways
        assert len({*support, *query}) == ways * (shots + queries)
        assert (LABELS[support] == classes[episodes.support_labels]).all()
        assert (LABELS[query] == classes[episodes.query_labels]).all()


def test_every_image_is_drawn_about_equally_often():
    counts = np.bincount(draw_episodes(LABELS, episodes=2000).query.ravel())
    assert counts.mean() == 120
    assert counts.std() < 1.3 * np.sqrt(120)


def test_episodes_are_shared_as_far_as_they_can_be():
    episodes = draw_episodes(LABELS, episodes=10)
    assert draw_episodes(LABELS, episodes=4).digest == episodes[:4].digest
    assert (draw_episodes(LABELS, episodes=10, shots=7).query == episodes.query).all()
    assert draw_episodes(LABELS, episodes=10, seed=1).digest != episodes.digest


def test_small_classes_are_left_out_on_request():
    episodes = draw_episodes(LABELS[20:], episodes=50, min_class_size=6)
    assert set(LABELS[20:][episodes.query].ravel()) == set(range(1, 8))


def test_a_batch_is_never_larger_than_its_pool():
    random = np.random.RandomState(0)
    assert full_batches(np.arange(10), 4, random).shape == (2, 4)
    assert sorted(full_batches(np.arange(10), 256, random)[0]) == list(range(10))
    with pytest.raises(StageError, match="No step"):
        full_batches(np.arange(1), 256, random)


@pytest.mark.parametrize("seed", range(5))
def test_no_group_is_on_both_sides_of_an_episode_or_of_the_20_80_split(seed):
    groups = np.random.RandomState(seed).randint(30, size=len(LABELS))  # they span classes
    episodes = draw_episodes(LABELS, groups, episodes=30, shots=5, queries=8, seed=seed)
    for support, query in zip(episodes.support, episodes.query, strict=True):
        classes = LABELS[support[::5]]
        assert set(groups[support]).isdisjoint(groups[query])
        assert len({*support, *query}) == 39
        assert (LABELS[support] == classes[episodes.support_labels]).all()
        assert (LABELS[query] == classes[episodes.query_labels]).all()
    fifth, rest = split_20_80(len(groups), groups)
    assert set(groups[fifth]).isdisjoint(groups[rest])
    assert len(fifth) == pytest.approx(40, abs=8)


def test_a_class_that_is_one_group_cannot_be_drawn():
    with pytest.raises(StageError, match="no group on both sides"):
        draw_episodes(LABELS, groups=LABELS)
