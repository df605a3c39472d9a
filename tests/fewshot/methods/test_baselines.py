"""Nearest centroid, cosine, logistic regression and fine-tuning, against an episode at a time."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import CPU, accuracies, draw_episodes, run_without_ray, scramble_norms, small_encoder
from plain_loops import fit_episode
from sklearn.linear_model import LogisticRegression
from torch import nn

from fsray.fewshot.contract.toy_towers import ToyTowers
from fsray.fewshot.methods.flops import count_work
from fsray.fewshot.methods.heads.centroid import Centroid, class_means
from fsray.fewshot.methods.heads.cosine import Cosine
from fsray.fewshot.methods.heads.fine_affine import FineAffine
from fsray.fewshot.methods.heads.finetune import Finetune
from fsray.fewshot.methods.heads.linear import HeadDraws
from fsray.fewshot.methods.heads.logistic import logistic_logits
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.settings import HeadSgd, Shape


def features(shots, d, episodes=4, ways=5):
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(episodes, ways, 1, d, generator=generator)
    images = (means + 2 * torch.randn(episodes, ways, shots + 3, d, generator=generator)).relu()
    return images[:, :, :shots], images[:, :, shots:].flatten(1, 2)


@pytest.mark.parametrize("offset", [0, 100])
def test_centroids_rank_classes_by_distance(offset):
    support, query = (each + offset for each in features(3, 16))
    distances = torch.cdist(query.double(), support.double().mean(dim=2)).square()
    expected = (-distances / 2).log_softmax(dim=2).float()
    logits = Centroid().logits(support.mean(dim=2), query)
    torch.testing.assert_close(logits.log_softmax(dim=2), expected, atol=1e-3, rtol=0)


def test_the_cosine_head_compares_with_each_class_mean():
    support, query = features(3, 16)
    means = support.mean(dim=2)
    cosines = F.cosine_similarity(query[:, :, None], means[:, None], dim=3)
    torch.testing.assert_close(Cosine().logits(means, F.normalize(query, dim=2)), cosines)


@pytest.mark.parametrize("shots", [1, 7])
def test_class_means_are_those_of_the_gathered_features(shots):
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(30, 16, generator=generator)
    support = torch.randint(30, (4, 5, shots), generator=generator)
    torch.testing.assert_close(class_means(pool, support), pool[support].mean(dim=2))


@pytest.mark.parametrize(
    ("shots", "d", "c"),
    [(1, 64, 1), (5, 64, 1), (20, 8, 1), (5, 64, 0.01), (20, 8, 10), (5, 16, 1000)],
)
def test_logistic_regression_finds_scikit_learns_optimum(shots, d, c):
    support, query = (F.normalize(each, dim=-1) for each in features(shots, d))
    chances = logistic_logits(support, query, c).softmax(dim=2)
    for own, one, asked in zip(chances, support.double(), query.double(), strict=True):
        model = LogisticRegression(C=c, tol=1e-12, max_iter=10_000)
        model.fit(one.flatten(0, 1), np.arange(5).repeat(shots))
        np.testing.assert_allclose(own, model.predict_proba(asked), atol=1e-3)


def test_an_episodes_regression_does_not_depend_on_those_beside_it():
    support, query = (F.normalize(each, dim=-1) for each in features(5, 32))
    support[0] = support[0, 0, 0]  # one image throughout, which is solved at once
    alone = torch.cat(
        [logistic_logits(s[None], q[None], 1) for s, q in zip(support, query, strict=True)]
    )
    torch.testing.assert_close(logistic_logits(support, query, 1), alone)


def transformer():
    torch.manual_seed(0)
    architecture = Architecture(backbone="timm:test_vit.r160_in1k", shape=None)
    return Encoder(architecture, timm.create_model("test_vit", num_classes=0, img_size=32, depth=2))


SGD = HeadSgd(epochs=2, lr=0.1)


@pytest.mark.parametrize(
    ("make", "settings", "whole"),
    [
        (
            lambda: scramble_norms(small_encoder()),
            Finetune(
                head=SGD,
            ),
            True,
        ),
        (
            lambda: scramble_norms(small_encoder()),
            Finetune(head=SGD, statistics="fixed", lr=0.001),
            True,
        ),
        (transformer, FineAffine(head=SGD, lr=0.5), False),
    ],
)
def test_tuning_follows_the_plain_loop_and_leaves_the_encoder(make, settings, whole):
    encoder, head = make().double(), SGD
    images = torch.rand(90, 3, 32, 32, generator=torch.Generator().manual_seed(0)).double()
    episodes = draw_episodes(np.arange(3).repeat(30), episodes=1)
    support, query, before = images[episodes.support], images[episodes.query], encoder(images[:2])
    draws = HeadDraws.of(episodes, before.shape[1], head.epochs, 0, CPU)
    labels = torch.from_numpy(episodes.support_labels)
    logits = settings.logits(encoder, support, labels, query, draws)[0]

    given = encoder, support[0], labels, query[0], draws.weights[0], draws.orders[0], head
    torch.testing.assert_close(logits, fit_episode(*given, settings, whole))
    assert not torch.allclose(logits, fit_episode(*given), atol=1e-3)
    assert torch.equal(encoder(images[:2]), before)


def test_only_known_batch_norms_share_passes():
    class Doubling(nn.BatchNorm2d):
        def forward(self, maps):
            return 2 * super().forward(maps)

    encoder = small_encoder()
    assert FineAffine(head=SGD).shares_passes(encoder)
    encoder.network.stem[1] = Doubling(4)
    assert not FineAffine(head=SGD).shares_passes(encoder)
    assert not FineAffine(head=SGD).shares_passes(transformer())


def test_the_heads_share_features_and_beat_chance(data, tmp_path):
    methods = ["centroid", "cosine", "logistic", "finetune"]
    settings = {"method": methods, "model.width": 8, "image_size": 20, "head.epochs": 20}
    plan = run_without_ray(data, tmp_path, settings | {"head.lr": 0.1, "head.batch_size": 6})
    assert plan.counts()["features"]["total"] == 1
    assert len({cell.node.key for cell in plan.cells}) == 4
    assert min(accuracies(plan, tmp_path)) > 50


def test_a_transformers_flops_include_its_attention():
    encoder = transformer()
    d, tokens, hidden = 64, 1 + 2 * 2, encoder.network.blocks[0].mlp.fc1.out_features
    block = tokens * (4 * d * d + 2 * d * hidden + 2 * tokens * d)
    patches = (tokens - 1) * 3 * 16 * 16 * d
    assert count_work(encoder, 32, forward_only=1).flops == 2 * (patches + 2 * block)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_torchs_own_transformer_layers_are_counted(precision):
    encoder = Encoder(Architecture(backbone="conv4", shape=Shape()), ToyTowers())
    encoder.precision = precision
    d, tokens = 8, 4 * 4
    block = tokens * (6 * d * d + 2 * tokens * d)
    patches = tokens * 3 * 4 * 4 * d
    assert count_work(encoder, 16, forward_only=1).flops == 2 * (patches + 2 * block)
    assert torch.backends.mha.get_fastpath_enabled()
