import copy

import numpy as np
import pytest
import torch
from helpers import (
    along_a_direction,
    of_kind,
    random_bank,
    run_without_ray,
    scramble_norms,
    small_encoder,
)

from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.data.sampling import EpisodeSampler
from fsray.fewshot.methods.episodic.gnn import Gnn
from fsray.fewshot.methods.episodic.lft import Lft, Noise
from fsray.fewshot.methods.episodic.matchingnet import MatchingNet
from fsray.fewshot.methods.episodic.protonet import ProtoNet
from fsray.fewshot.methods.episodic.relationnet import RelationNet
from fsray.fewshot.methods.loops.on_episodes import (
    Domain,
    EpisodicTrainer,
    Routine,
    loss_and_logits,
)
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.models.feature_wise import FeatureWise
from fsray.fewshot.models.norms import batch_norms, freeze_disabled_affines
from fsray.fewshot.settings import Augment, Shape
from fsray.store.store import Store
from fsray.streams import stream

FT = {"gamma": (0.3,) * 4, "beta": (0.5,) * 4}
HEADS = [
    MatchingNet(),
    RelationNet(transductive=False),
    RelationNet(transductive=True),
    Gnn(ways=3, width=4, transductive=False),
    Gnn(ways=3, width=4, transductive=True),
]


class DoubleAugmenter(Augmenter):
    def __call__(self, *arguments):
        return super().__call__(*arguments).double()


def episode_of(trainer, *which):
    return trainer._support_and_query(trainer._episodes(*which)[0]())


def trainer_for(design, lft=None, norm="bn", noise=FT, steps=3, epochs=1, auxiliary=False):
    encoder = scramble_norms(small_encoder()).double()
    freeze_disabled_affines(encoder, norm)
    sampler = EpisodeSampler(ways=3, shots=2, queries=2, episodes=1, min_class_size=0, seed=0)
    return EpisodicTrainer(
        design,
        design.model(encoder, 16, 0),
        [Domain.of(random_bank(count=count)) for count in (20, 30, 40)],
        DoubleAugmenter(Augment(), 16),
        Routine(sampler=sampler, steps=steps, lr=1e-3, auxiliary=auxiliary),
        noise and Noise(**noise, lft=lft),
        epochs,
    )


def test_it_follows_each_blocks_last_norm_and_shortcut_with_the_published_size():
    encoder = Encoder(Architecture(backbone="resnet10", shape=Shape()))
    layers = FeatureWise(encoder, (0.1, 0.2, 0.3, 1), (0.5,) * 4)
    assert [name.removeprefix("network.blocks.") for name in layers.layers] == [
        *(
            "0.norm2",
            "1.norm2",
            "1.shortcut.1",
            "2.norm2",
            "2.shortcut.1",
            "3.norm2",
            "3.shortcut.1",
        )
    ]
    assert sum(each.numel() for each in layers.parameters()) == 3712
    gammas, betas = torch.stack([each[:, 0] for each in layers.deviations()]).T.tolist()
    assert gammas == pytest.approx([0.1, 0.2, 0.2, 0.3, 0.3, 1, 1], abs=1e-6)
    assert betas == pytest.approx([0.5] * 7)
    assert len(FeatureWise(small_encoder("conv4"), **FT).layers) == 4


def test_theta_is_the_deviation_of_one_draw_for_the_whole_batch_and_only_while_applied():
    encoder = Encoder(Architecture(backbone="conv4", shape=Shape(width=500)))
    layers, norm = FeatureWise(encoder, **FT), encoder.network[1]
    maps = torch.arange(3.0).view(3, 1, 1, 1).expand(3, 500, 2, 2)
    plain = norm(maps)
    with layers.applied(encoder, layers.draw(stream(0, "test"))):
        zero, one, two = norm(maps)
    assert (zero.mean().item(), zero.std().item()) == pytest.approx((0, 0.5), abs=0.05)
    assert ((one - zero).mean().item(), (one - zero).std().item()) == pytest.approx(
        (1, 0.3), abs=0.04
    )
    torch.testing.assert_close(two - one, one - zero)
    assert torch.equal(zero, zero[:, :1, :1].expand_as(zero))
    assert torch.equal(norm(maps), plain)


@pytest.mark.parametrize("design", HEADS, ids=lambda design: type(design).__name__)
def test_lfts_gradient_matches_finite_differences_of_algorithm_1(design, monkeypatch):
    monkeypatch.setattr(
        "fsray.fewshot.methods.episodic.gnn._PAIRS_PER_PASS", 60
    )  # so that there are chunks
    trainer = trainer_for(design, Lft(inner_lr=0.01))
    for layer in batch_norms(trainer.learner).values():
        layer.momentum = 0  # running statistics are constants to the gradient
    learner, layers = copy.deepcopy(trainer.learner), copy.deepcopy(trainer.feature_wise)
    seen = episode_of(trainer, 0, "training", 0)
    other = 1 + stream(0, "pseudo-unseen domain", 0).randint(2)
    unseen = episode_of(trainer, other, "pseudo-unseen", 0)

    def unseen_loss():
        stepped = copy.deepcopy(learner).train()
        with layers.applied(stepped.encoder, layers.draw(stream(0, "noise", 0))):
            loss_and_logits(design, stepped, *seen)[0].backward(inputs=list(stepped.parameters()))
        torch.optim.SGD(stepped.parameters(), lr=0.01).step()
        return loss_and_logits(design, stepped.eval(), *unseen)[0]

    trainer.step(0, 0)
    for theta, trained in zip(layers.parameters(), trainer.theta, strict=True):
        theta.grad = trained.grad
    exact, estimate = along_a_direction(list(layers.parameters()), unseen_loss, step=1e-7)
    assert abs(exact) > 1e-4
    assert exact == pytest.approx(estimate, rel=1e-4)


def test_the_pseudo_unseen_loss_moves_theta_and_never_the_weights():
    learned, fixed = trainer_for(ProtoNet(), Lft()), trainer_for(ProtoNet())
    learned.step(0, 0)
    fixed.step(0, 0)
    torch.testing.assert_close(learned.learner.state_dict(), fixed.learner.state_dict())
    assert all((theta[0] != 0.3).any() for theta in (each.float() for each in learned.theta))
    assert all((theta[0] == 0.3).all() for theta in (each.float() for each in fixed.theta))


def test_episodic_training_follows_a_plain_loop_with_equal_shares_of_the_domains():
    trainer = trainer_for(ProtoNet(), noise=None, steps=6)
    encoder, routine = copy.deepcopy(trainer.learner.encoder).train(), trainer.routine
    optimiser = torch.optim.Adam(encoder.parameters())
    trainer.run_epoch(0)
    for step, index in enumerate(stream(0, "domain order", 0).permutation([0, 1, 2] * 2)):
        domain = trainer.domains[index]
        drawn = routine.sampler.draw(domain.pool, "training episodes", step)
        positions = np.concatenate([drawn.support[0], drawn.query[0]])
        features = encoder(
            trainer.augment(domain.bank, positions, stream(0, "training views", step))
        )
        distances = torch.cdist(features[6:], features[:6].view(3, 2, -1).mean(1)) ** 2
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(-distances, torch.arange(6) // 2).backward()
        optimiser.step()
    torch.testing.assert_close(trainer.learner.encoder.state_dict(), encoder.state_dict())


@pytest.mark.parametrize("lft", [None, Lft()], ids=["ft", "lft"])
def test_the_auxiliary_loss_follows_a_plain_loop(lft):
    trainer = trainer_for(ProtoNet(), lft, steps=1, epochs=30, auxiliary=True)
    learner, mlp = copy.deepcopy((trainer.learner, trainer.auxiliary.classifier))
    assert [tuple(each.weight.shape) for each in mlp[::2]] == [(32, 32), (32, 32), (4, 32)]
    optimiser = torch.optim.Adam([*learner.parameters(), *mlp.parameters()])
    first = trainer.domains[0].bank
    for epoch, weight in {0: 1, 1: 1, 2: 0.9, 29: 0.9**19}.items():
        noise = copy.deepcopy(trainer.feature_wise)
        reported = trainer.run_epoch(epoch)["auxiliary_loss"]
        batch = stream(0, "auxiliary order", epoch).permutation(20)[:16]
        images = trainer.augment(first, batch, stream(0, "auxiliary views", epoch))
        logits = mlp(learner.eval().encoder(images))
        auxiliary = -logits.log_softmax(1)[range(16), batch % 4].mean()
        optimiser.zero_grad()
        (weight * auxiliary).backward()
        with noise.applied(learner.encoder, noise.draw(stream(0, "noise", epoch))):
            episode = episode_of(trainer, epoch % 3, "training", epoch)
            loss_and_logits(ProtoNet(), learner.train(), *episode)[0].backward()
        optimiser.step()
        assert reported.item() == pytest.approx(auxiliary.item())
    for ours, plain in (trainer.learner, learner), (trainer.auxiliary.classifier, mlp):
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_the_auxiliary_loss_is_no_part_of_thetas_gradient():
    helped, alone = (trainer_for(ProtoNet(), Lft(), auxiliary=each) for each in (True, False))
    helped.step(0, 0)
    alone.step(0, 0)
    torch.testing.assert_close(*([theta.grad for theta in each.theta] for each in (helped, alone)))


@pytest.mark.parametrize(
    ("auxiliary", "arms"), [("none", []), ("lft", ["lft"]), ("all", ["none", "ft", "lft"])]
)
def test_the_arms_that_get_the_auxiliary_loss(auxiliary, arms, data, tmp_path):
    grid = {"method": "protonet", "source": "base+other", "feature_wise": ["none", "ft", "lft"]}
    plan = run_without_ray(data, tmp_path, grid | {"episodic.auxiliary": auxiliary})
    curves = [Store(tmp_path).get(node.key).manifest.curves for node in of_kind(plan, "adapt")]
    by_arm = zip(grid["feature_wise"], curves, strict=True)
    assert [arm for arm, own in by_arm if "auxiliary_loss" in own] == arms


@pytest.mark.parametrize("norm", ["bn", "bn_gamma", "bn_beta", "fn"])
def test_it_goes_with_every_norm(norm):
    trainer = trainer_for(HEADS[1], Lft(), norm)
    before = copy.deepcopy(trainer.learner.encoder)
    trainer.run_epoch(0)
    for name, layer in batch_norms(trainer.learner.encoder).items():
        was = before.get_submodule(name)
        assert (layer.weight != was.weight).any() == (norm in ("bn", "bn_gamma"))
        assert (layer.bias != was.bias).any() == (norm in ("bn", "bn_beta"))
