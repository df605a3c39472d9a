import math

import pytest
import torch
import torchvision
from helpers import CPU, scramble_norms, small_encoder

from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.encoder import Encoder, initial_encoder
from fsray.fewshot.models.norms import batch_norms
from fsray.fewshot.settings import Shape


def full_size(backbone):
    return Architecture(backbone=backbone, shape=Shape())


@pytest.mark.parametrize(
    ("backbone", "parameters", "norms", "affines", "size", "features"),
    [
        ("resnet10", 4_905_792, 12, 5_760, 224, 512),
        ("resnet18", 11_176_512, 20, 9_600, 224, 512),
        ("conv4", 113_088, 4, 512, 84, 1_600),
    ],
)
def test_backbones_have_the_published_sizes(backbone, parameters, norms, affines, size, features):
    encoder = Encoder(full_size(backbone))
    layers = batch_norms(encoder).values()
    assert sum(parameter.numel() for parameter in encoder.parameters()) == parameters
    assert len(layers) == norms
    assert sum(layer.weight.numel() + layer.bias.numel() for layer in layers) == affines
    assert encoder.feature_size(size) == features


def test_resnet18_computes_what_torchvisions_does():
    encoder = scramble_norms(initial_encoder(full_size("resnet18"), seed=0))
    reference = torchvision.models.resnet18().eval()
    reference.fc = torch.nn.Identity()
    weights = encoder.network.state_dict().values()
    reference.load_state_dict(dict(zip(reference.state_dict(), weights, strict=True)))
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(encoder(images), reference(normalise(images)))


def test_convolutions_start_gaussian_by_their_fan_out():
    weight = initial_encoder(full_size("resnet10"), seed=0).network.blocks[3].conv1.weight
    assert weight.std().item() == pytest.approx(math.sqrt(2 / (9 * 512)), rel=0.01)


@pytest.mark.parametrize("backbone", ["resnet10", "conv4"])
def test_initial_weights_follow_the_seed_and_no_global_generator(backbone):
    first = small_encoder(backbone).state_dict()
    torch.rand(1)
    torch.testing.assert_close(small_encoder(backbone).state_dict(), first, rtol=0, atol=0)
    other = small_encoder(backbone, seed=1).state_dict()
    assert not all(torch.equal(first[name], other[name]) for name in first)


def test_a_saved_encoder_loads_whole(tmp_path):
    encoder = scramble_norms(small_encoder()).on(CPU)
    encoder.save(tmp_path)
    architecture = Architecture(backbone="resnet10", shape=Shape(width=4, stem="small"))
    loaded = Encoder.load(architecture, tmp_path, CPU)
    torch.testing.assert_close(loaded.state_dict(), encoder.state_dict(), rtol=0, atol=0)
