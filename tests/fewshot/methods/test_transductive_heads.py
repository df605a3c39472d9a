"""TIM, LaplacianShot, PT-MAP and the centred head, against their papers' equations."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, draw_episodes, of_kind, plan_for, run_without_ray

from fsray import InputError, StageError
from fsray.fewshot.data.all_classes import UnevenEpisodes
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.methods.heads.alpha_tim import AlphaTim
from fsray.fewshot.methods.heads.centred import Centred
from fsray.fewshot.methods.heads.laplacianshot import LaplacianShot, affinities
from fsray.fewshot.methods.heads.pt_map import PtMap
from fsray.fewshot.methods.heads.tim import Tim
from fsray.fewshot.methods.loops.predicting import FeatureScene
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.stages.head_inputs import load_values
from fsray.store.store import Store

LABELS = np.arange(120) % 4
GENERATOR = torch.Generator().manual_seed(0)
FEATURES = torch.rand(4, 12, generator=GENERATOR).double()[LABELS]
FEATURES = FEATURES + 1.5 * torch.rand(120, 12, generator=GENERATOR).double()


def both(head, plain, shots=2, features=FEATURES, dirichlet=2, **more):
    """Chances [episodes, queries, ways], from all episodes together and from one at a time."""
    episodes = draw_episodes(LABELS, shots=shots, episodes=10, dirichlet=dirichlet)
    scene = FeatureScene("head", episodes, 0, CPU, 1, None, None, features, **more)
    labels = torch.from_numpy(episodes.support_labels)
    pairs = zip(episodes.support, episodes.query, strict=True)
    expected = [plain(features[support], labels, features[query]) for support, query in pairs]
    return head.on_features(scene).logits(episodes).softmax(dim=2), torch.stack(expected)


def means(support, labels):
    return torch.stack([support[labels == each].mean(0) for each in labels.unique()])


def squared(rows, centres):
    return (rows[:, None] - centres).square().sum(2)


def plain_tim(weights, alpha=1, steps=30, lr=1e-2):
    def entropy(p):
        if alpha == 1:
            return -(p * (p + 1e-12).log()).sum(-1)
        return (1 - (p**alpha).sum(-1)) / (alpha - 1)

    def of_episode(support, labels, query):
        support, query = F.normalize(support), F.normalize(query)
        centres = means(support, labels).requires_grad_()
        optimiser = torch.optim.Adam([centres], lr)
        for _ in range(steps):
            p = (-7.5 * squared(query, centres)).softmax(1)
            fit = F.cross_entropy(-7.5 * squared(support, centres), labels)
            terms = fit, -entropy(p.mean(0)), entropy(p).mean()
            optimiser.zero_grad()
            sum(weight * term for weight, term in zip(weights, terms, strict=True)).backward()
            optimiser.step()
        return (-7.5 * squared(query, centres)).softmax(1).detach()

    return of_episode


@pytest.mark.parametrize(
    ("given", "dirichlet", "weights"),
    [
        ({}, "none", (0.1, 1, 0.1)),
        ({}, 2, (1, 1, 1)),
        ({"support_weight": 0.1, "conditional_weight": 0.3}, 2, (0.1, 1, 0.3)),
    ],
)
def test_tim_descends_its_loss_with_the_weights_that_suit_the_queries(given, dirichlet, weights):
    head = Tim(steps=30, lr=1e-2, **given)
    torch.testing.assert_close(*both(head, plain_tim(weights), dirichlet=dirichlet))


def test_tim_starts_from_the_class_means():
    torch.testing.assert_close(*both(Tim(steps=0), plain_tim((0.1, 1, 0.1), steps=0)))


@pytest.mark.parametrize(("shots", "alpha"), [(1, 2), (3, 5), (5, 7)])
def test_alpha_tim_has_the_entropy_of_its_shot_count(shots, alpha):
    head = AlphaTim(steps=30, lr=1e-2)
    torch.testing.assert_close(*both(head, plain_tim((1, 1, 1), alpha), shots))


def test_alpha_tim_tends_to_shannons_entropy():
    head = AlphaTim(steps=30, lr=1e-2, alpha=1.00001)
    torch.testing.assert_close(*both(head, plain_tim((1, 1, 1))), atol=1e-3, rtol=0)


def plain_laplacianshot(strength, rectify, centre):
    def of_episode(support, labels, query):
        mean = torch.cat([support, query]).mean(0) if centre is None else centre
        support, query = F.normalize(support - mean), F.normalize(query - mean)
        centres = means(support, labels)
        if rectify:
            query = query + support.mean(0) - query.mean(0)
            points = torch.cat([support, query])
            s = (10 * F.cosine_similarity(points[:, None], centres, dim=2)).softmax(1)
            centres = torch.stack(
                [(s[:, k, None] * points)[s.argmax(1) == k].mean(0) for k in range(3)]
            )
        a, w = squared(query, centres), torch.zeros(len(query), len(query)).double()
        for i, distances in enumerate(squared(query, query)):
            w[i, distances.argsort()[1:3]] = 1
        y, energy = (-a).softmax(1), None
        for step in range(20):
            y = (-a + strength * w @ y).softmax(1)
            before, energy = energy, (y * (y.log() + a - strength * w @ y)).sum()
            if step >= 2 and abs(energy - before) <= 1e-6 * abs(before):
                break
        return y

    return of_episode


@pytest.mark.parametrize(
    ("strength", "rectify", "centre"), list(itertools.product([0, 0.7], [False, True], [None, 1]))
)
def test_laplacianshot_follows_its_equations(strength, rectify, centre):
    centre = centre and FEATURES[:50].mean(0)
    head, plain = LaplacianShot(strength=strength, rectify=rectify), plain_laplacianshot
    torch.testing.assert_close(*both(head, plain(strength, rectify, centre), source_mean=centre))


def test_each_query_has_two_neighbours_and_is_not_one_of_them():
    weights = affinities((FEATURES @ FEATURES.T)[None], 2)[0]
    assert (set(weights.sum(1).tolist()), weights.trace()) == ({2}, 0)


def test_the_source_mean_is_computed_once_and_only_where_it_is_asked_for(data, tmp_path):
    authors = {"method": "laplacianshot", "laplacianshot.centre": "source"}
    settings = authors | {"shots": [1, 2], "target": ["novel", "digits"]}
    plan, store = run_without_ray(data, tmp_path, settings), Store(tmp_path)
    (node,) = {cell.node.parents["source_mean"].key: cell for cell in plan.cells}.values()
    node = node.node.parents["source_mean"]
    (base,) = of_kind(plan, "pretrain")
    bank = ImageBank.open(store.get(base.parents["images"].key).folder, CPU)
    encoder = Encoder.load(base.stage.architecture, store.get(base.key).folder, CPU)
    expected = encoder(bank.centre_crops(np.arange(len(bank)), 16)).mean(0)
    torch.testing.assert_close(load_values(store.get(node.key).folder, CPU), expected)
    for without in (authors | {"source": "none"}, {"method": "laplacianshot"}):
        assert list(plan_for(data, tmp_path, without).cells[0].node.parents) == ["features"]


def plain_pt_map(support, labels, query):
    def prepared(features):
        roots = F.normalize((features + 1e-6).sqrt())
        return F.normalize(roots - roots.mean(0))

    def transported():
        plan = (-10 * squared(query, centres)).exp()
        for _ in range(3000):
            plan = plan / plan.sum(1, keepdim=True)
            plan = 4 * plan / plan.sum(0)
            if (plan.sum(1) - 1).abs().max() < 1e-7:
                break
        return plan

    support, query = prepared(support), prepared(query)
    centres = means(support, labels)
    for _ in range(4):
        plan = torch.cat([F.one_hot(labels).double(), transported()])
        centres += 0.2 * (plan.T @ torch.cat([support, query]) / plan.sum(0)[:, None] - centres)
    return transported()


def test_pt_map_gives_equal_shares_whatever_the_queries_classes_and_the_features_scale():
    ours, plain = both(PtMap(steps=4), plain_pt_map)
    torch.testing.assert_close(ours, plain, atol=5e-3, rtol=0)
    torch.testing.assert_close(ours.sum(1), torch.full((10, 3), 4.0).double(), atol=5e-3, rtol=0)
    scaled, _ = both(PtMap(steps=4), lambda *_: ours[0], features=7 * FEATURES)
    torch.testing.assert_close(scaled, ours, atol=1e-4, rtol=0)


def test_pt_map_refuses_negative_features_unless_it_takes_no_root(data, tmp_path):
    with pytest.raises(StageError, match=r"pt_map\.power=1"):
        both(PtMap(), plain_pt_map, features=FEATURES - 1)
    vit = {"backbone": "timm:test_vit.r160_in1k", "image_size": 32, "weights": "scratch"}
    with pytest.raises(InputError, match=r"negative features.*pt_map\.power=1"):
        plan_for(data, tmp_path, vit | {"method": "pt_map"})
    assert plan_for(data, tmp_path, vit | {"method": "pt_map", "pt_map.power": 1}).cells


def test_the_centred_head_follows_its_equations():
    def plain(support, labels, query):
        centre = F.normalize(support).mean(0)
        support, query = (F.normalize(F.normalize(each) - centre) for each in (support, query))
        return (-squared(query, means(support, labels)) / 2).softmax(1)

    torch.testing.assert_close(*both(Centred(), plain))


@pytest.mark.parametrize("method", ["tim", "laplacianshot", "pt_map"])
def test_the_repeats_that_fill_a_short_row_of_queries_are_no_queries(method, data, tmp_path):
    stage = plan_for(data, tmp_path, {"method": method}).cells[0].node.stage
    members = [np.flatnonzero(each == LABELS) for each in range(3)]
    short, long = (([e[:2] for e in members], [e[2:end] for e in members]) for end in (4, 9))

    def logits(*splits):
        episodes = UnevenEpisodes.of(splits)
        scene = FeatureScene("head", episodes, 0, CPU, 1, None, None, FEATURES)
        return stage.fit(stage.step, scene).logits(episodes)

    together = logits(short, long)
    torch.testing.assert_close(together[0, :6], logits(short)[0])
    torch.testing.assert_close(together[1], logits(long)[0])


def test_tims_flops_count_both_products_of_a_step():
    def flops(steps):
        scene = FeatureScene("head", draw_episodes(LABELS), 0, CPU, 1, None, None, FEATURES)
        return Tim(steps=steps).on_features(scene).work.flops

    episodes, images, ways, d = 5, 18, 3, 12
    assert flops(3) - flops(2) == 2 * 2 * episodes * images * ways * d
