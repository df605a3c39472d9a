"""The linear head and Fine-Affine against the papers' loop: one episode, torch's own layers."""

import copy
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import CPU, draw_episodes, scramble_norms, small_encoder
from plain_loops import fit_episode
from torch import nn

from fsray.fewshot.methods.heads.fine_affine import FineAffine
from fsray.fewshot.methods.heads.linear import HeadDraws, fit_heads, head_logits
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.models.stems import Stem
from fsray.fewshot.settings import HeadSgd, Shape

LABELS = np.arange(6).repeat(30)


def prepare(item_shape, d, head, dtype=torch.float64, **sampler):
    generator = torch.Generator().manual_seed(0)
    items = torch.rand(len(LABELS), *item_shape, generator=generator, dtype=dtype)
    episodes = draw_episodes(LABELS, episodes=3, **sampler)
    draws = HeadDraws.of(episodes, d, head.epochs, 0, CPU)
    labels = torch.from_numpy(episodes.support_labels)
    return items[episodes.support], labels, items[episodes.query], draws


def linear_head_logits(support, labels, query, draws, head):
    return head_logits(fit_heads(support, labels, draws, head), query)


def loop(encoder, support, labels, query, draws, head, fine_affine=None):
    episodes = zip(support, query, draws.weights, draws.orders, strict=True)
    return torch.stack(
        [fit_episode(encoder, s, labels, q, w, o, head, fine_affine) for s, q, w, o in episodes]
    )


@pytest.mark.parametrize(
    ("head", "shots"),
    [
        (HeadSgd(), 1),
        (HeadSgd(epochs=20), 5),
        (HeadSgd(epochs=5, batch_size=64, lr=0.1, dampening=0, weight_decay=0.1), 5),
        (HeadSgd(epochs=5, batch_size=1, momentum=0), 2),
    ],
)
def test_the_gram_head_follows_the_plain_loop(head, shots):
    inputs = prepare([16], 16, head, ways=5, shots=shots)
    torch.testing.assert_close(
        linear_head_logits(*inputs, head), loop(nn.Identity(), *inputs, head)
    )


def test_the_gram_head_stays_close_in_float32_over_the_whole_recipe():
    inputs = prepare([512], 512, HeadSgd(), torch.float32, ways=5, shots=5)
    expected = loop(nn.Identity(), *inputs, HeadSgd())
    torch.testing.assert_close(linear_head_logits(*inputs, HeadSgd()), expected, atol=1e-3, rtol=0)


def test_heads_start_as_torchs_and_do_not_depend_on_their_chunk():
    episodes = draw_episodes(LABELS, episodes=6)
    whole, part = (HeadDraws.of(each, 400, 3, 0, CPU) for each in (episodes, episodes[4:]))
    assert whole.weights.abs().max().item() == pytest.approx(1 / 20, rel=0.01)
    assert (whole.orders.sort().values == torch.arange(6)).all()
    assert torch.equal(whole.weights[4:], part.weights)
    assert torch.equal(whole.orders[4:], part.orders)


def encoder_named(backbone):
    if backbone == "fused norm and activation":
        torch.manual_seed(0)
        network = timm.create_model("test_efficientnet", num_classes=0)
        encoder = Encoder(Architecture(backbone="resnet10", shape=Shape()), network)
    else:
        encoder = small_encoder(backbone)
    return scramble_norms(encoder).double()


@pytest.mark.parametrize("statistics", ["fixed", "support"])
@pytest.mark.parametrize("backbone", ["resnet10", "conv4", "fused norm and activation"])
def test_fine_affine_follows_the_plain_loop_and_leaves_the_encoder_alone(backbone, statistics):
    encoder, head = encoder_named(backbone), HeadSgd(epochs=2)
    settings = FineAffine(head=head, lr=0.02, statistics=statistics)
    d = encoder(torch.zeros(1, 3, 40, 40).double()).shape[1]
    inputs, before = prepare([3, 40, 40], d, head), copy.deepcopy(encoder.state_dict())

    logits = settings.logits(encoder, *inputs)
    torch.testing.assert_close(logits, loop(encoder, *inputs, head, settings))
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert F.l1_loss(logits, loop(encoder, *inputs, head)) > 1e-4  # the affines did move


@pytest.mark.parametrize(
    "backbone", ["resnet10", "conv4", "timm:resnet10t", "torchvision:resnet18"]
)
def test_a_stem_that_runs_once_pools_rightly_under_a_negative_gamma(backbone):
    shape = Shape(width=4) if ":" not in backbone else Shape()
    architecture = Architecture(backbone="resnet10" if ":" in backbone else backbone, shape=shape)
    network = {
        "timm:resnet10t": partial(timm.create_model, "resnet10t", num_classes=0, stem_type=""),
        "torchvision:resnet18": partial(torchvision.models.resnet18, num_classes=8),
    }.get(backbone, partial(architecture.build, 0))()
    encoder, head = scramble_norms(Encoder(architecture, network)).double(), HeadSgd(epochs=1)
    stem, settings = Stem.of(encoder), FineAffine(head=head, lr=0.02)
    assert stem.pooling
    network.get_submodule(stem.norm).weight.data[::2] *= -1
    inputs = prepare([3, 32, 32], encoder(torch.zeros(1, 3, 32, 32).double()).shape[1], head)
    torch.testing.assert_close(
        settings.logits(encoder, *inputs), loop(encoder, *inputs, head, settings)
    )


@pytest.mark.parametrize("statistics", ["fixed", "support"])
def test_a_query_depends_on_no_other_query_and_no_other_episode(statistics):
    encoder, head = encoder_named("resnet10"), HeadSgd(epochs=2)
    settings = FineAffine(head=head, statistics=statistics)
    support, labels, query, draws = prepare([3, 32, 32], 32, head)
    before = settings.logits(encoder, support, labels, query, draws)
    support[1:], query[1:], query[0, 1:] = 0.3, 0.5, 0.7
    after = settings.logits(encoder, support, labels, query, draws)
    torch.testing.assert_close(after[0, 0], before[0, 0])
