"""Placement, on the meta device: a tensor left on the CPU raises, and so does reading a value."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import adapter_for, draw_episodes, random_bank, small_encoder

from fsray import Training
from fsray.config.settings import Augment, HeadSgd, Train
from fsray.data.augment import Augmenter
from fsray.data.sampling import EpisodeSampler
from fsray.methods.adaptation.adabn import AdaBN
from fsray.methods.adaptation.startup import Startup, StartupTrainer
from fsray.methods.episodic.gnn import Gnn
from fsray.methods.episodic.lft import Lft, Noise
from fsray.methods.episodic.maml import Maml
from fsray.methods.episodic.matchingnet import MatchingNet
from fsray.methods.episodic.protonet import ProtoNet
from fsray.methods.episodic.relationnet import RelationNet
from fsray.methods.features import extract_features
from fsray.methods.flops import count_work
from fsray.methods.heads.adam_head import AdamHead, adam_head_logits
from fsray.methods.heads.fine_affine import FineAffine
from fsray.methods.heads.linear import HeadDraws, linear_head_logits
from fsray.methods.loops.on_batches import BatchTrainer
from fsray.methods.loops.on_episodes import Domain, EpisodicTrainer, Routine

META = torch.device("meta")
AUGMENT = Augmenter(Augment(), 16)


@pytest.fixture(params=["mapped", "resident"])
def bank(request):
    bank = random_bank(device=META)
    if request.param == "resident":
        return dataclasses.replace(bank, pixels=torch.from_numpy(bank.pixels).to(META))
    return bank


def test_base_training_stays_on_the_device(bank):
    trainer = BatchTrainer(
        Training(), small_encoder(), bank, AUGMENT, Train(batch_size=20), "bn_beta", 0
    )
    losses, accuracies = trainer.run_epoch(0).values()
    assert (losses.device, accuracies.device, losses.shape) == (META, META, (2,))


def test_adabn_features_and_flop_counts_stay_on_the_device(bank):
    encoder = small_encoder().on(META)
    adapter_for(AdaBN(), encoder, bank, np.arange(8), AUGMENT).run_epoch(0)
    features = extract_features(encoder, bank, np.arange(40), 16)
    assert (features.device, features.shape) == (META, (40, 32))
    assert count_work(encoder, 16, trained=1) == count_work(small_encoder(), 16, trained=1)


@pytest.mark.parametrize("statistics", [None, "fixed", "support"])
def test_heads_stay_on_the_device(statistics):
    episodes, head = draw_episodes(np.arange(40) % 4), HeadSgd(epochs=1)
    draws = HeadDraws.of(episodes, 32, head.epochs, 0, META)
    labels = torch.from_numpy(episodes.support_labels).to(META)
    shape = (3, 16, 16) if statistics else (32,)
    support, query = (torch.empty(5, count, *shape, device=META) for count in (6, 12))
    if statistics:
        encoder, settings = small_encoder().on(META), FineAffine(head=head, statistics=statistics)
        logits = settings.logits(encoder, support, labels, query, draws)
    else:
        logits = linear_head_logits(support, labels, query, draws, head)
    assert (logits.device, logits.shape) == (META, (5, 12, 3))


@pytest.mark.parametrize(
    "design",
    [
        ProtoNet(),
        MatchingNet(),
        RelationNet(transductive=False),
        Gnn(ways=3, width=4, transductive=False),
        Gnn(ways=3, width=4, transductive=True),
        Maml(ways=3, norm="bn", steps=1, transductive=False),
    ],
    ids=lambda design: type(design).__name__,
)
def test_episodic_training_stays_on_the_device(design):
    learner = design.model(small_encoder("conv4").on(META), 16, 0)
    sampler = EpisodeSampler(ways=3, shots=1, queries=1, episodes=1, min_class_size=0, seed=0)
    noise = (
        Noise(gamma=(0.3,) * 4, beta=(0.5,) * 4, lft=Lft())
        if isinstance(design, ProtoNet)
        else None
    )
    domains, routine = (
        [Domain.of(random_bank(device=META))] * 2,
        Routine(sampler=sampler, steps=1, lr=1, auxiliary=bool(noise)),
    )
    steps = EpisodicTrainer(design, learner, domains, AUGMENT, routine, noise).run_epoch(0)
    assert {values.device for values in steps.values()} == {META}


def test_the_student_and_the_adam_head_stay_on_the_device():
    bank, teacher = random_bank(device=META), torch.nn.Linear(4, 4, device=META)
    encoder = small_encoder("conv4").on(META)
    trainer = StartupTrainer(
        encoder, teacher, bank, bank, np.arange(8), AUGMENT, Startup(), "bn", 0
    )
    assert trainer._steps(0)["train_loss"].device == META

    features, labels = torch.empty(2, 6, 4, device=META), torch.empty(2, 6, device=META).long()
    logits = adam_head_logits(features, labels, features, torch.zeros(2, 3, 5), AdamHead(steps=1))
    assert (logits.device, logits.shape) == (META, (2, 6, 3))
