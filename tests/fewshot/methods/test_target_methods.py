"""SimCLR and dynamic distillation against plain loops."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as vision
from helpers import plan_for, random_bank, small_encoder

from fsray import InputError
from fsray.fewshot.data.augment import Augmenter, blurred, hue_turned
from fsray.fewshot.data.sampling import full_batches
from fsray.fewshot.methods.adaptation.dynamic_distillation import (
    DynamicDistillation,
    distillation_weight,
    strong_view,
)
from fsray.fewshot.methods.adaptation.simclr import SimClr
from fsray.fewshot.methods.loops.batches import Batches, SourceBatches
from fsray.fewshot.methods.loops.contrastive import contrastive_loss
from fsray.fewshot.methods.loops.on_target import TargetScene
from fsray.fewshot.models.classifiers import initial_classifier
from fsray.fewshot.settings import Augment
from fsray.streams import NUMPY_GLOBAL, seeding_globals, stream

AUGMENT = Augmenter(Augment(), 16)
IMAGES = torch.rand(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def scene_of(augment=AUGMENT):
    source = SourceBatches(random_bank(24), augment, 8, 0, initial_classifier(32, 4, 0))
    batches = Batches(random_bank(), np.arange(20), augment, 8, 0)
    return TargetScene(small_encoder(), batches, source, "bn", 0)


def plain_contrastive(projections):
    count, losses = len(projections), []
    for i, own in enumerate(projections):
        scores = F.cosine_similarity(own[None], projections).exp()
        losses.append(-(scores[(i + count // 2) % count] / (scores.sum() - scores[i])).log())
    return torch.stack(losses).mean()


def test_simclr_descends_the_contrastive_loss_of_two_separate_passes():
    trainer = SimClr(batch_size=8, lr=0.01).trainer(scene_of())
    plain = copy.deepcopy(trainer.model).train()
    optimiser = torch.optim.SGD(plain.parameters(), 0.01, 0.9, weight_decay=1e-4)
    order, views = stream(0, "simclr order", 0), stream(0, "simclr views", 0)
    for batch in full_batches(trainer.target.train, 8, order):
        both = [plain.encoder(AUGMENT(random_bank(), batch, views)) for _ in range(2)]
        optimiser.zero_grad()
        plain_contrastive(plain.projector(torch.cat(both))).backward()
        optimiser.step()
    trainer.run_epoch(0)
    torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
    assert sorted([*trainer.target.train, *trainer.target.held_out]) == list(range(20))
    assert len(trainer.target.held_out) == 2
    assert contrastive_loss(*torch.ones(2, 6, 4), 1).item() == pytest.approx(math.log(11))


def test_dynamic_distillation_follows_its_equations_through_its_schedule():
    step = DynamicDistillation(epochs=4, lr=0.001, teacher_momentum=0.9)
    trainer = step.trainer(scene := scene_of())
    other = scene_of(Augmenter(Augment(min_area=0.2, jitter=0), 16))
    student = torch.nn.Sequential(other.encoder, other.source.classifier).train()
    teacher = copy.deepcopy(student)
    optimiser = torch.optim.SGD(student.parameters(), 0.001, 0.9, weight_decay=1e-4)
    for epoch, lr in enumerate([1e-3, 1e-3, 1e-3, 1e-4]):
        trainer.seeded_epoch(epoch)
        optimiser.param_groups[0]["lr"] = lr
        target = itertools.chain(other.batches.views(2), other.batches.views(2))
        with seeding_globals(stream(0, "dropout", epoch)):
            for number, (images, labels) in enumerate(other.source, 3 * epoch):
                weak, strong = next(target)
                for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                    old.data = 0.9 * old.data + 0.1 * new.data
                soft = (teacher(weak) / 0.1).softmax(1).detach()
                logits = student(torch.cat([images, strong_view(strong, NUMPY_GLOBAL)]))
                weight = min(1, 0.75 * (1 - math.cos(math.pi * number / 12)))
                loss = F.cross_entropy(logits[:8], labels)
                optimiser.zero_grad()
                (loss - weight * (soft * logits[8:].log_softmax(1)).sum(1).mean()).backward()
                optimiser.step()
    close = {"atol": 1e-4, "rtol": 1e-3}
    torch.testing.assert_close(scene.encoder.state_dict(), other.encoder.state_dict(), **close)
    torch.testing.assert_close(step.teacher.state_dict(), teacher.state_dict(), **close)


@pytest.mark.parametrize("momentum", [0, 1])
def test_the_teacher_stays_or_copies_at_the_ends_of_its_momentum(momentum):
    step = DynamicDistillation(teacher_momentum=momentum)
    step.trainer(scene := scene_of()).seeded_epoch(0)
    step.follow(torch.nn.Sequential(scene.encoder, scene.source.classifier))
    expected = small_encoder() if momentum else scene.encoder
    torch.testing.assert_close(list(step.teacher[0].parameters()), list(expected.parameters()))


def test_the_distillation_weight_rises_to_one():
    weights = [distillation_weight(each) for each in (0, 0.5, 0.608, 0.609, 1)]
    assert weights == pytest.approx([0, 0.75, 0.9996, 1, 1], abs=1e-4)


def test_hue_and_blur_are_torchvisions_an_image_at_a_time():
    leases, deviations = torch.linspace(-0.1, 0.1, 5), torch.linspace(0.1, 2, 5)
    images = torch.cat([IMAGES[:4], IMAGES[4:, :1].expand(1, 3, -1, -1)])  # one is grey
    turned = [vision.adjust_hue(e, turn.item()) for e, turn in zip(images, leases, strict=True)]
    torch.testing.assert_close(hue_turned(images, leases), torch.stack(turned))
    pairs = zip(images, deviations.tolist(), strict=True)
    soft = [vision.gaussian_blur(each, [7, 7], [deviation] * 2) for each, deviation in pairs]
    torch.testing.assert_close(blurred(images, deviations, 3), torch.stack(soft))


def test_strong_views_are_grey_and_unchanged_as_often_as_their_chances_say():
    images = IMAGES[:1].expand(2000, -1, -1, -1)
    views = strong_view(images, stream(0, "test"))
    assert (views[:, 0] == views[:, 1]).all((1, 2)).float().mean() == pytest.approx(0.2, abs=0.03)
    unchanged = (views - images).abs().amax((1, 2, 3)) < 1e-3  # at 16 px the blur is next to none
    assert unchanged.float().mean() == pytest.approx(0.2 * 0.8, abs=0.03)


def test_its_effort_follows_the_source_and_it_needs_a_teacher(data, tmp_path):
    (cell,) = plan_for(data, tmp_path, {"method": "dynamic_distillation"}).cells
    stage = cell.node.parents["features"].parents["encoder"].stage
    assert stage.passes(10) == stage.passes(10_000) == 7 * 72 * 2
    for settings in ({"source": "none"}, {"training": "protonet"}):
        with pytest.raises(InputError, match="needs a teacher"):
            plan_for(data, tmp_path, settings | {"method": "dynamic_distillation"})
