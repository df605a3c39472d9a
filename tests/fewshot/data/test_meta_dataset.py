import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import draw_episodes, plan_for, run_without_ray, write_image
from torch import nn

from fsray.fewshot.data import variable_episodes
from fsray.fewshot.data.sampling import EpisodePool
from fsray.fewshot.data.variable_episodes import VariableSampler
from fsray.fewshot.methods.heads import adam_head
from fsray.fewshot.methods.heads.adam_head import (
    AdamHead,
    adam_head_logits,
    initial_weights,
    labels_by_episode,
)
from fsray.fewshot.results.accuracies import read_accuracies
from fsray.fewshot.stages.features import load_features
from fsray.store.store import Store

VARIABLE = {"ways": "variable", "shots": "variable", "method": "adam_head", "queries": 10}


def draw(sizes, episodes=40, seed=0, alphabets=()):
    labels = np.random.RandomState(0).permutation(np.arange(len(sizes)).repeat(sizes))
    sampler = VariableSampler(
        queries=10, episodes=episodes, min_class_size=0, seed=seed, alphabets=alphabets
    )
    return labels, sampler.draw(EpisodePool.of(labels, None, "all"))


def unpadded(episodes):
    """By number: support, its labels, queries and theirs."""
    arrays = episodes.support, episodes.support_labels, episodes.query, episodes.query_labels
    return [[each[row][each[row] >= 0] for each in arrays] for row in np.argsort(episodes.numbers)]


def plain_logits(support, labels, query, weights, settings):
    layer = nn.Linear(support.shape[1], int(labels.max()) + 1, dtype=support.dtype)
    own = weights[: layer.out_features]
    layer.load_state_dict({"weight": own[:, :-1], "bias": own[:, -1]})
    optimiser = torch.optim.Adam(layer.parameters(), settings.lr)
    for _ in range(settings.steps):
        optimiser.zero_grad()
        F.cross_entropy(layer(F.normalize(support)), torch.from_numpy(labels)).backward()
        optimiser.step()
    return layer(F.normalize(query)).detach()


@pytest.mark.parametrize("seed", range(12))
def test_episodes_keep_within_the_samplers_bounds(seed):
    random = np.random.RandomState(seed)
    smallest = random.choice([2, 7, 20, 150])
    sizes = random.randint(smallest, smallest * random.choice([2, 5]), random.randint(5, 80))
    labels, episodes = draw(sizes, seed=seed)
    for support, support_labels, query, query_labels in unpadded(episodes):
        shots, queries = np.bincount(support_labels), np.bincount(query_labels)
        classes = labels[query[:: queries[0]]]
        assert 5 <= len(shots) == len(set(classes)) <= min(50, len(sizes))
        assert set(queries) == {min(10, sizes[classes].min() // 2)}
        assert shots.min() >= 1
        assert shots.sum() <= min(500, (sizes[classes] - queries).clip(max=100).sum())
        assert len({*support, *query}) == len(support) + len(query)
        assert (labels[support] == classes[support_labels]).all()
        assert (labels[query] == classes[query_labels]).all()


def test_shots_worked_out_on_paper():
    class Given:
        def random_sample(self):
            return 0.5

        def uniform(self, low, high, count):
            assert (low, high) == (math.log(0.5), math.log(2))
            return np.log([1.9, 1, 0.5])

    # They contribute 6 + 21 + 51, and share 78 − 3 in the ratio 38 : 50 : 150.
    shots = variable_episodes._shots(np.array([20, 50, 300]), 10, Given())
    assert shots.tolist() == [10, 16, 48]


def test_ways_cover_their_range_and_a_shorter_list_is_a_prefix():
    long, short = (unpadded(draw([20] * 8, episodes)[1]) for episodes in (200, 9))
    np.testing.assert_equal(long[:9], short)
    counts = np.bincount([labels.max() + 1 for _, labels, _, _ in long])
    assert counts[:5].sum() == 0
    assert counts[5:].tolist() == pytest.approx([50] * 4, abs=18)


def test_an_episode_keeps_to_one_alphabet_and_each_is_as_likely():
    alphabets = (0,) * 5 + (1,) * 30 + (2,) * 4
    labels, episodes = draw([20] * 39, 200, alphabets=alphabets)
    used = [{alphabets[label] for label in labels[query]} for _, _, query, _ in unpadded(episodes)]
    assert used.count({0}) + used.count({1}) == 200
    assert used.count({0}) == pytest.approx(100, abs=21)


def test_omniglots_alphabets_reach_the_sampler(data, tmp_path):
    for number in range(20):
        folder = tmp_path / "omniglot" / "images_background" / "AB"[number // 10]
        write_image(folder / f"character{number // 2:02}" / f"{number}.png", (number, 0, 0))
    settings = VARIABLE | {"target": tmp_path / "omniglot", "pool": "all"}
    sampler = plan_for(data, tmp_path, settings).cells[0].node.stage.sampler
    assert sampler.alphabets == (0,) * 5 + (1,) * 5


@pytest.mark.parametrize("variable", [True, False])
def test_the_adam_head_matches_an_episode_at_a_time(variable):
    labels, episodes = draw([3, 9, 30, 12, 40, 7, 25, 16], episodes=5)
    episodes = episodes if variable else draw_episodes(labels, queries=1)
    features = torch.randn(len(labels), 6, generator=torch.Generator().manual_seed(0)).double()
    weights, settings, classes = (
        initial_weights(episodes, 6, 0),
        AdamHead(),
        labels_by_episode(episodes),
    )
    support, query = features[episodes.support], features[episodes.query]
    logits = adam_head_logits(support, torch.from_numpy(classes), query, weights, settings)
    assert len({row.max() for row in classes}) > 1 or not variable
    for row, own in enumerate(classes):
        expected = plain_logits(
            support[row][own >= 0], own[own >= 0], query[row], weights[row], settings
        )
        torch.testing.assert_close(logits[row, :, : own.max() + 1], expected)
        assert (logits[row].argmax(1) <= own.max()).all()


def test_a_cell_reports_each_episodes_accuracy_under_its_own_number(data, tmp_path, monkeypatch):
    monkeypatch.setattr(adam_head, "CACHED_FLOATS", 4000)
    node, store = run_without_ray(data, tmp_path, VARIABLE).cells[0].node, Store(tmp_path)
    features, pool = load_features(store.get(node.parents["features"].key).folder, "cpu")
    episodes = node.stage.sampler.draw(pool)
    weights = initial_weights(episodes, 32, 0)[np.argsort(episodes.numbers)]
    expected = []
    for own, (support, labels, query, truth) in zip(weights, unpadded(episodes), strict=True):
        logits = plain_logits(features[support], labels, features[query], own, node.stage.step.step)
        expected.append(100 * (logits.argmax(1).numpy() == truth).mean())
    assert episodes.numbers.tolist() != list(range(6))
    np.testing.assert_allclose(read_accuracies(store.get(node.key).folder), expected)
