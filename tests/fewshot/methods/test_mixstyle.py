"""MixStyle against its equations."""

import copy

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import of_kind, plan_for, random_bank, run_without_ray, small_encoder

from fsray import InputError
from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.methods.loops.on_batches import BatchTrainer
from fsray.fewshot.methods.training.mixstyle import MixStyle, mixed
from fsray.fewshot.models.backbones import block_ends
from fsray.fewshot.settings import Augment, Train
from fsray.store.store import Store
from fsray.streams import seeding_globals, stream

AUGMENT = Augmenter(Augment(), 16)


def plainly_mixed(maps, shares, partners):
    """An image at a time."""

    def statistics(image):
        values = image.detach().flatten(1)
        return values.mean(1)[:, None, None], (values.var(1) + 1e-6).sqrt()[:, None, None]

    images = []
    for image, share, partner in zip(maps, shares, partners, strict=True):
        (mean, sd), (other_mean, other_sd) = statistics(image), statistics(maps[partner])
        new_sd, new_mean = (
            share * sd + (1 - share) * other_sd,
            share * mean + (1 - share) * other_mean,
        )
        images.append(new_sd * (image - mean) / sd + new_mean)
    return torch.stack(images)


def trainer_for(step, device="cpu"):
    bank = random_bank(device=torch.device(device))
    settings = Train(batch_size=20, optimiser="sgd", lr=0.01)
    return BatchTrainer(step, small_encoder(), bank, AUGMENT, settings, "bn", 0)


def test_its_output_and_gradient_are_those_of_the_equations():
    generator = torch.Generator().manual_seed(0)
    maps, upstream = torch.rand(2, 4, 3, 5, 2, generator=generator).double()
    maps = (maps * torch.arange(1, 5)[:, None, None, None]).requires_grad_()
    shares, partners = torch.tensor([0, 0.3, 0.8, 1]).double(), torch.tensor([1, 2, 0, 3])
    ours, plain = mixed(maps, shares, partners), plainly_mixed(maps, shares, partners)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(e, maps, upstream) for e in (ours, plain)))
    means = maps.mean((2, 3))
    torch.testing.assert_close(
        ours.mean((2, 3))[1], 0.3 * means[1] + 0.7 * means[2], rtol=1e-6, atol=0
    )
    torch.testing.assert_close(mixed(maps, torch.ones(4), partners), maps)
    torch.testing.assert_close(mixed(maps[:1], shares[1:2], torch.tensor([0])), maps[:1])


def test_training_follows_a_plain_loop_with_a_coin_for_each_of_three_blocks():
    trainer, plain = trainer_for(MixStyle()), trainer_for(MixStyle(p=0))
    encoder, classifier = small_encoder().train(), copy.deepcopy(plain.given.classifier)
    optimiser = torch.optim.SGD([*encoder.parameters(), *classifier.parameters()], 0.01, 0.9)
    trainer.seeded_epoch(0)

    bank, views, coins = random_bank(), stream(0, "augmentation", 0), []
    random = np.random.RandomState(stream(0, "dropout", 0).randint(2**31))
    for batch in stream(0, "data order", 0).permutation(40).reshape(2, 20):
        maps = encoder.network.stem((AUGMENT(bank, batch, views) - encoder.mean) / encoder.std)
        for number, block in enumerate(encoder.network.blocks):
            maps = block(maps)
            coins.append(number < 3 and random.random_sample() < 0.5)
            if coins[-1]:
                maps = plainly_mixed(maps, random.beta(0.1, 0.1, 20), random.permutation(20))
        optimiser.zero_grad()
        F.cross_entropy(classifier(maps.mean((2, 3))), torch.tensor(bank.labels[batch])).backward()
        optimiser.step()
    assert 0 < sum(coins) < 6
    torch.testing.assert_close(
        trainer.given.encoder.state_dict(), encoder.state_dict(), atol=1e-4, rtol=1e-3
    )


def test_it_is_the_identity_in_evaluation_mode_and_stays_on_the_device():
    model, images = trainer_for(MixStyle(p=1, alpha=9)).given, torch.rand(6, 3, 16, 16)
    plain = trainer_for(MixStyle(p=0)).given
    assert torch.equal(model(images), plain(images))
    with seeding_globals(stream(0, "test")):
        assert not torch.allclose(model.train()(images), plain.train()(images), atol=1e-3)
    assert trainer_for(MixStyle(p=1), "meta").run_epoch(0)["train_loss"].is_meta


def test_without_mixing_it_trains_what_the_baseline_does(data, tmp_path):
    plan = run_without_ray(
        data, tmp_path, {"method": ["baseline", "mixstyle"], "mixstyle.p": [0, 1]}
    )
    base, never, always = (Store(tmp_path).get(e.key).content for e in of_kind(plan, "pretrain"))
    assert base == never != always


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"mixstyle.blocks": 4}, r"Block 4 gives \[32, 1, 1\].*Lower mixstyle.blocks"),
        ({"mixstyle.blocks": 5, "image_size": 32}, "finds 4 blocks"),
        ({"backbone": "timm:test_vit", "weights": "scratch", "image_size": 160}, "finds 0 blocks"),
    ],
)
def test_a_backbone_that_cannot_have_it_is_refused(settings, reason, data, tmp_path):
    with pytest.raises(InputError, match=reason):
        plan_for(data, tmp_path, {"method": "mixstyle"} | settings)


@pytest.mark.parametrize(
    ("make", "sides"),
    [
        (lambda: small_encoder("resnet18").network, [32, 16, 8, 4]),
        (lambda: small_encoder("conv4").network, [32, 16, 8, 4]),
        (torchvision.models.resnet18, [16, 8, 4, 2]),
        (lambda: timm.create_model("test_resnet"), [16, 8, 4, 2]),
        (lambda: timm.create_model("test_efficientnet"), [16, 8, 4, 2]),
        (lambda: timm.create_model("test_convnext"), [16, 8, 4, 2]),
    ],
)
def test_the_blocks_are_a_backbones_four_stages(make, sides):
    network, seen = make().eval(), []
    for block in block_ends(network):
        block.register_forward_hook(lambda *each: seen.append(each[2].shape[3]))
    network(torch.zeros(1, 3, 64, 64))
    assert seen == sides
