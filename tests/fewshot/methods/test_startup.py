import copy
import math

import numpy as np
import pytest
import torch
from helpers import random_bank, scramble_norms, small_encoder
from torch import nn

from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.methods.adaptation import startup
from fsray.fewshot.methods.adaptation.startup import Startup, StartupTrainer
from fsray.fewshot.methods.loops import contrastive
from fsray.fewshot.methods.loops.contrastive import contrastive_loss
from fsray.fewshot.models.norms import batch_norms
from fsray.fewshot.settings import Augment
from fsray.presets import AUTHORS_FORMS
from fsray.streams import stream

AUGMENT = Augmenter(Augment(), 16)
UNLABELLED = np.arange(3, 40, 2)


def trainer_for(norm="bn", encoder=None, **settings):
    torch.manual_seed(0)
    banks = random_bank(count=20), random_bank(classes=2)
    settings = Startup(**{"batch_size": 8, "probe_steps": 1, "target_holdout": 0.16} | settings)
    encoder = encoder or small_encoder()
    return StartupTrainer(encoder, nn.Linear(32, 4), *banks, UNLABELLED, AUGMENT, settings, norm, 0)


def test_the_divergence_from_the_teacher_worked_out_on_paper():
    teacher = startup.soft_labels(torch.tensor([[0, math.log(3)], [0.0, 0.0]]).double())
    student = torch.tensor([[0, 0], [math.log(4), 0]]).double()
    pairs = [(0.25, 0.5), (0.75, 0.5), (0.5, 0.8), (0.5, 0.2)]
    expected = sum((p + 1e-6) * math.log((p + 1e-6) / q) for p, q in pairs) / 2
    assert startup.teacher_divergence(student, teacher).item() == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_the_contrastive_loss_worked_out_on_paper(temperature):
    # Directions of 0° and 90° in the first view, and of 60° and 180° in the second.
    first, second = torch.tensor([[2.0, 0], [0, 1]]), torch.tensor([[1, 3**0.5], [-5, 0]])
    partner_and_others = [(60, 90, 180), (90, 90, 30), (60, 30, 120), (90, 180, 120)]
    expected = 0
    for angles in partner_and_others:
        weights = [math.exp(math.cos(math.radians(angle)) / temperature) for angle in angles]
        expected -= math.log(weights[0] / sum(weights)) / 4
    assert contrastive_loss(first, second, temperature).item() == pytest.approx(expected)


def test_training_follows_a_plain_loop():
    teacher_encoder = scramble_norms(small_encoder())
    trainer = trainer_for(encoder=copy.deepcopy(teacher_encoder), lr=0.01)
    torch.manual_seed(0)
    teacher = nn.Sequential(teacher_encoder, nn.Linear(32, 4)).eval()
    model, source, target = copy.deepcopy(trainer.model).train(), trainer.source, trainer.target
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    for epoch in range(2):
        trainer.run_epoch(epoch)
        sources = stream(0, "startup source order", epoch).permutation(source.train)[:16]
        targets = stream(0, "startup target order", epoch).permutation(target.train)
        views = stream(0, "startup augmentation", epoch)
        for labelled, batch in zip(sources.reshape(2, 8), targets.reshape(2, 8), strict=True):
            logits = model.classifier(model.encoder(AUGMENT(source.bank, labelled, views)))
            loss = -logits.log_softmax(1)[range(8), source.bank.labels[labelled]].mean()
            p = teacher(target.bank.centre_crops(batch, 16)).softmax(1).detach() + 1e-6
            both = [model.encoder(AUGMENT(target.bank, batch, views)) for _ in range(2)]
            for features in both:
                loss += (p * (p / model.classifier(features).softmax(1)).log()).sum(1).mean() / 2
            loss += contrastive_loss(*map(model.projector, both), 1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


def test_validation_is_held_out_and_changes_nothing():
    trainer = trainer_for(lr=0.01)
    assert sorted([*trainer.target.train, *trainer.target.held_out]) == UNLABELLED.tolist()
    assert sorted([*trainer.source.train, *trainer.source.held_out]) == list(range(20))
    trainer.run_epoch(0)
    before, losses = copy.deepcopy(trainer.state()), trainer.validate()
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)

    bank, held_out = trainer.target.bank, trainer.target.held_out
    plain = trainer.encoder(bank.centre_crops(held_out, 16))
    view = trainer.encoder(AUGMENT(bank, held_out, stream(0, "startup validation")))
    apart = contrastive_loss(trainer.projector(plain), trainer.projector(view), 1)
    assert losses["val_contrastive"] == pytest.approx(apart.item())
    assert losses.pop("val_loss") == pytest.approx(sum(losses.values()))


@pytest.mark.parametrize(
    ("validation", "held_out", "weights"),
    [("steady", 10, (0.8, 0.2)), ("authors", 11, (0.5, 0.5))],
)
def test_validation_weighs_its_batches_by_their_images_or_alike(validation, held_out, weights):
    trainer = trainer_for(validation=validation, target_holdout=0.55)  # of 19 images
    bank, images = trainer.target.bank, trainer.target.held_out
    assert len(images) == held_out
    for epoch in (0, 1):
        views = stream(0, "startup validation", *([epoch] if validation == "authors" else []))
        expected = 0
        for weight, batch in zip(weights, (images[:8], images[8:]), strict=True):
            both = bank.centre_crops(batch, 16), AUGMENT(bank, batch, views)
            projections = (trainer.projector(trainer.encoder(each)) for each in both)
            expected += weight * contrastive_loss(*projections, 1).item()
        measured = trainer.validation.measure(epoch)["val_contrastive"]
        assert measured == pytest.approx(expected, rel=1e-6)


def test_the_paper_preset_validates_as_the_authors_do():
    settings = {
        key[8:]: value for key, value in AUTHORS_FORMS.items() if key.startswith("startup.")
    }
    trainer = trainer_for(target_holdout=10 / 19, **settings)
    assert len(trainer.target.held_out) == 10
    # Where all projections are alike, NT-Xent is ln(2n - 1) for a batch of n: here 8, then 2.
    nn.init.zeros_(trainer.projector[-1].weight)
    expected = (math.log(15) + math.log(3)) / 2
    assert trainer.validate()["val_contrastive"] == pytest.approx(expected)


def test_the_probe_starts_each_rate_afresh_and_passes_over_one_that_diverges(monkeypatch):
    monkeypatch.setattr(contrastive, "PROBED_RATES", (1e30, 0.1, 0.01, 0.001))
    trainer = trainer_for()
    initial = copy.deepcopy(trainer.model.state_dict())
    losses = trainer.prepare()
    assert math.isnan(losses.pop(1e30))
    for lr, loss in losses.items():
        alone = trainer_for(lr=lr)
        alone.run_epoch(0)
        assert alone.validate()["val_loss"] == loss
    assert trainer.first_lr == min(losses, key=losses.get)
    assert not trainer.optimiser.state
    torch.testing.assert_close(trainer.model.state_dict(), initial, rtol=0, atol=0)


def test_the_rate_halves_on_a_plateau_and_a_checkpoint_remembers_it(monkeypatch):
    monkeypatch.setattr(StartupTrainer, "_steps", lambda *_: {"train_loss": torch.ones(1)})
    first, second = trainer_for(lr=0.08), trainer_for(lr=0.5)
    rates = [first.run_epoch(epoch)["lr"].item() for epoch in range(15)]
    second.restore(first.state())
    rates += [second.run_epoch(epoch)["lr"].item() for epoch in range(15, 35)]
    assert rates == [0.08] * 12 + [0.04] * 21 + [0.02] * 2


@pytest.mark.parametrize(
    ("norm", "learned"),
    [
        ("bn", (True, True)),
        ("bn_gamma", (True, False)),
        ("bn_beta", (False, True)),
        ("fn", (False, False)),
    ],
)
def test_the_student_learns_only_its_norms_own_affines(norm, learned):
    trainer = trainer_for(norm)
    trainer.run_epoch(0)
    for layer in batch_norms(trainer.encoder).values():
        assert ((layer.weight != 1).any(), (layer.bias != 0).any()) == learned
