"""FLoR, ATA and StyleAdv against their equations, and what any wrapper gets."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    accuracies,
    encoder_of,
    of_kind,
    plan_for,
    random_bank,
    run_without_ray,
    scramble_norms,
    small_encoder,
)

import fsray
from fsray import InputError
from fsray.fewshot import register
from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.data.sampling import EpisodeSampler
from fsray.fewshot.methods.episodic.ata import Ata
from fsray.fewshot.methods.episodic.protonet import ProtoNet
from fsray.fewshot.methods.episodic.styleadv import (
    START,
    StyleAdv,
    _restyling,
    _score_with_features,
    style_of,
)
from fsray.fewshot.methods.loops.on_episodes import (
    Domain,
    EpisodicTrainer,
    Routine,
    loss_and_logits,
)
from fsray.fewshot.methods.norms.flor import Flor
from fsray.fewshot.methods.steps.wrapper import TrainingEpisode
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.settings import Augment
from fsray.store.store import Store
from fsray.streams import NUMPY_GLOBAL, seeding_globals, stream

IMAGES = torch.rand(12, 3, 24, 24, generator=torch.Generator().manual_seed(0)).double()
CLASSES = torch.tensor([5, 5, 0, 0, 3, 3] * 2)
QUERY_LABELS = torch.tensor([0, 0, 1, 1, 2, 2])


def seeded():
    return seeding_globals(stream(0, "test"))


def test_flor_blends_instance_and_batch_norm_by_a_share_for_each_image():
    layer, maps = Flor(3, a=0.5, b=1.5).double(), IMAGES[:4]
    for each in layer.parameters():
        each.data.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(int(each.sum())))
    by_image = F.instance_norm(maps, weight=layer.weight, bias=layer.bias)
    by_batch = F.batch_norm(maps, None, None, layer.batch.weight, layer.batch.bias, True)
    with seeded():
        shares = torch.from_numpy(NUMPY_GLOBAL.beta(0.5, 1.5, 4)).view(-1, 1, 1, 1)
    with seeded():
        torch.testing.assert_close(layer(maps), shares * by_image + (1 - shares) * by_batch)
    assert torch.equal(layer.blended(maps, torch.zeros(4).double()), by_batch)
    layer.eval()
    torch.testing.assert_close(layer(maps), by_image / 4 + 3 * layer.batch(maps) / 4)


def test_flor_is_a_norm_of_every_layer_that_enters_keys_by_its_version(data, tmp_path):
    settings = {"norm": "flor", "image_size": 20}
    plan = run_without_ray(data, tmp_path, settings)
    layers = [e for e in encoder_of(plan, tmp_path, "pretrain").modules() if isinstance(e, Flor)]
    assert len(layers) == 12
    wide = Architecture.of(
        plan_for(data, tmp_path, settings | {"model.width": 64}).cells[0].experiment
    )
    norms = (each for each in wide.build().modules() if isinstance(each, Flor))
    assert sum(weight.numel() for each in norms for weight in each.parameters()) == 11_520
    (node,) = of_kind(plan, "pretrain")
    assert node.description["settings"]["architecture"]["own_norm"] == {
        "name": "flor",
        "settings": {"a": 0.01, "b": 0.026},
        "code": "built in 1",
    }
    with pytest.raises(InputError, match=r"two positions.*Raise image_size"):
        plan_for(data, tmp_path, {"norm": "flor"})


def episode_of(model):
    def score(support, query):
        return loss_and_logits(ProtoNet(), model, support, query)

    return TrainingEpisode.of(model, IMAGES[:6].unflatten(0, (3, 2)), IMAGES[6:], CLASSES, score)


@pytest.fixture
def model():
    return ProtoNet().model(scramble_norms(small_encoder()), 24, 0).double()


def proto_logits(features):
    return -torch.cdist(features[6:], features[:6].unflatten(0, (3, 2)).mean(1)).square()


def test_ata_convolves_and_climbs_the_normalised_pixels_and_changes_no_weight(model):
    before, encoder = copy.deepcopy(model.state_dict()), model.encoder
    with seeded():
        hardened = Ata(steps=2, step_size=0.5, p=0).hardened(episode_of(model.train()))
    with seeded():
        NUMPY_GLOBAL.random_sample()
        side = NUMPY_GLOBAL.choice([1, 3, 5, 7, 11, 15])
        kernel = NUMPY_GLOBAL.normal(0, 1 / math.sqrt(3 * side**2), (3, 3, side, side))
    pixels = F.conv2d((IMAGES - encoder.mean) / encoder.std, torch.tensor(kernel), padding="same")
    for _ in range(2):
        loss = F.cross_entropy(proto_logits(encoder.network(pixels.requires_grad_())), QUERY_LABELS)
        pixels = (pixels + 0.5 * torch.autograd.grad(loss, pixels)[0]).detach()
    torch.testing.assert_close((hardened - encoder.mean) / encoder.std, pixels)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    episode = episode_of(model)
    harder = Ata(steps=1, step_size=1e-3, p=1).hardened(episode)
    assert episode.score(harder)[0] > episode.score(IMAGES)[0]


def statistics(maps):
    return maps.mean((2, 3), keepdim=True), (maps.var((2, 3), keepdim=True) + 1e-5).sqrt()


def plain_pass(encoder, styles, leaves_at=None):
    """Features, and the mean and deviation of the block that is written through them."""
    maps, leaves = encoder.network.stem((IMAGES - encoder.mean) / encoder.std), None
    for number, block in enumerate(encoder.network.blocks):
        mean, deviation = statistics(maps := block(maps))
        if number == leaves_at:
            leaves = mean.detach().requires_grad_(), deviation.detach().requires_grad_()
            maps = ((maps - mean) / deviation).detach() * leaves[1] + leaves[0]
        elif number < len(styles) and styles[number]:
            maps = (maps - mean) / deviation * styles[number][1] + styles[number][0]
    return maps.mean((2, 3)), leaves


@pytest.mark.parametrize("skip", [0, 0.4, 1])
def test_styleadv_has_the_loss_gradients_and_statistics_of_its_equations(model, skip):
    step, plain = StyleAdv(skip=skip), copy.deepcopy(model.encoder)
    step.setup(model, 32, 6)
    step.classifier.double()
    with seeded():
        loss = step.loss(episode_of(model.train()))

    with seeded():
        styles = []
        for block in range(3):
            features, leaves = plain_pass(plain.eval(), styles, block)
            slopes = torch.autograd.grad(
                F.cross_entropy(step.classifier(features), CLASSES), leaves
            )
            size = [0.8, 0.08, 0.008][NUMPY_GLOBAL.randint(3)]
            moved = zip(leaves, slopes, strict=True)
            styles.append([each.detach() + START + size * slope.sign() for each, slope in moved])
        kept = [None if NUMPY_GLOBAL.random_sample() < skip else each for each in styles]
    features = plain_pass(plain.train(), [])[0]
    clean, attacked = proto_logits(features), proto_logits(plain_pass(plain, kept)[0])
    divergence = (clean.softmax(1) * (clean.log_softmax(1) - attacked.log_softmax(1))).sum(1).mean()
    expected = divergence + F.cross_entropy(step.classifier(features), CLASSES)
    expected += F.cross_entropy(clean, QUERY_LABELS) + F.cross_entropy(attacked, QUERY_LABELS)
    assert (divergence == 0) == (skip == 1)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, list(model.encoder.parameters())),
        torch.autograd.grad(expected, list(plain.parameters())),
    )
    torch.testing.assert_close(model.encoder.state_dict(), plain.state_dict())


def test_each_image_keeps_its_style_in_whatever_batch_a_learner_passes_it(model):
    encoder, rows = model.eval().encoder, [7, 2, 3]
    with _restyling(episode_of(model), [style_of(torch.rand(12, 4, 5, 5).double())]):
        torch.testing.assert_close(encoder(IMAGES[rows]), encoder(IMAGES)[rows])
        with pytest.raises(fsray.StageError, match="has changed"):
            encoder(IMAGES.flip(3))


def test_styleadvs_classifier_meets_the_images_in_their_own_order(model):
    def score(support, query):
        return loss_and_logits(ProtoNet(), model, support, query.flip(0))

    episode = TrainingEpisode.of(
        model.eval(), IMAGES[:6].view(3, 2, 3, 24, 24), IMAGES[6:], CLASSES, score
    )
    torch.testing.assert_close(_score_with_features(episode)[2], model.encoder(IMAGES))


def test_a_wrapper_gets_each_images_class_among_all_the_domains():
    seen = []

    class Noting(fsray.Wrapper):
        def setup(self, model, features, classes):
            seen.append((features, classes))

        def loss(self, episode):
            seen.append(episode.classes.tolist())
            return episode.score(episode.images)[0]

    sampler = EpisodeSampler(ways=4, shots=1, queries=1, episodes=1, min_class_size=0, seed=0)
    learner, routine = (
        ProtoNet().model(small_encoder(), 16, 0),
        Routine(sampler=sampler, steps=2, lr=1),
    )
    images = [Domain.of(random_bank())] * 2, Augmenter(Augment(), 16)
    EpisodicTrainer(ProtoNet(), learner, *images, routine, None, 1, Noting()).run_epoch(0)
    assert seen[0] == (32, 8)
    assert sorted(sorted(each[:4]) for each in seen[1:]) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert all(each[:4] == each[4:] for each in seen[1:])


def test_a_wrapper_that_changes_nothing_gives_the_learners_weights(data, tmp_path):
    @register.training
    class Idle(fsray.Wrapper):
        def loss(self, episode):
            return episode.score(episode.images)[0]

    methods = ["protonet", "ata+protonet", "protonet+Idle"]
    settings = {"method": methods, "ata.steps": 0, "ata.p": 1, "feature_wise": "ft"}
    plan = run_without_ray(data, tmp_path, settings)
    store = Store(tmp_path)
    assert len({store.get(each.key).content for each in of_kind(plan, "adapt")}) == 1
    assert len(of_kind(plan, "adapt")) == 3


@pytest.mark.parametrize("wrapper", ["ata", "styleadv"])
def test_a_wrapper_goes_around_every_learner_and_the_learned_transformation(
    wrapper, data, tmp_path
):
    once = {"episodic.epochs": 1, "episodic.steps": 1, "maml.tasks": 1, "episodes": 2}
    learners = [f"{wrapper}+{each}" for each in ("matchingnet", "relationnet", "gnn", "maml")]
    lft = {"method": f"{wrapper}+protonet", "source": "base+other", "feature_wise": "lft"}
    for settings in ({"method": learners}, lft):
        plan = run_without_ray(data, tmp_path, once | settings)
        assert np.isfinite(accuracies(plan, tmp_path)).all()
        assert {each.stage.wrapper.name for each in of_kind(plan, "adapt")} == {wrapper}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"method": "ata"}, r"ata\+protonet"),
        ({"method": "styleadv+mixstyle"}, "around a training on episodes"),
        ({"method": "ata+styleadv+protonet"}, "one wrapper at most"),
        ({"method": "styleadv+protonet", "styleadv.blocks": 4}, "Lower styleadv.blocks"),
    ],
)
def test_a_wrapper_without_a_meaning_is_refused(settings, reason, data, tmp_path):
    with pytest.raises(InputError, match=reason):
        plan_for(data, tmp_path, settings)
