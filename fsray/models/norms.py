"""The four norm variants: batch normalisation with γ, β, both or neither left to learn."""

from torch import nn

from fsray.config.settings import Norm

_LEARNED: dict[Norm, set[str]] = {
    "bn": {"weight", "bias"},
    "bn_gamma": {"weight"},
    "bn_beta": {"bias"},
    "fn": set(),
}


def norm_layers(network: nn.Module) -> dict[str, nn.BatchNorm2d]:
    return {
        name: layer for name, layer in network.named_modules() if isinstance(layer, nn.BatchNorm2d)
    }


def freeze_disabled_affines(network: nn.Module, norm: Norm) -> None:
    """A disabled γ or β stays in place at 1 or 0, so all variants share one checkpoint layout."""
    for layer in norm_layers(network).values():
        for name, parameter in layer.named_parameters(recurse=False):
            parameter.requires_grad_(name in _LEARNED[norm])


def use_batch_statistics(network: nn.Module) -> None:
    """Put the norm layers in training mode and nothing else: dropout would need its own stream."""
    network.eval()
    for layer in norm_layers(network).values():
        layer.training = True
