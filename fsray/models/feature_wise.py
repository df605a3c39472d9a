"""The feature-wise transformation (Tseng et al., 2020): random scales and shifts of channels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray.device import upload
from fsray.models.norms import norm_layers

BLOCKS = 4
_SHARPNESS = 100  # so that θ is all but the standard deviation itself


class FeatureWise(nn.Module):
    """θγ and θβ for each channel of each transformed layer of one encoder.

    It is no part of the encoder, which therefore computes the identity outside `applied`.
    """

    def __init__(self, encoder: nn.Module, gamma: Sequence[float], beta: Sequence[float]) -> None:
        """`gamma` and `beta` have a value for each of the four blocks."""
        super().__init__()
        layers = {
            name: layer
            for name, layer in norm_layers(encoder).items()
            if "stem" not in name and not name.endswith("norm1")
        }
        self.layers = list(layers)
        widths = [layer.num_features for layer in layers.values()]
        # A ResNet doubles its width with each block; Conv4 has one width, and a norm a block.
        blocks = [sorted(set(widths)).index(width) for width in widths]
        blocks = blocks if any(blocks) else list(range(BLOCKS))
        self.theta = nn.ParameterList(
            torch.tensor([[gamma[block]], [beta[block]]]).repeat(1, width)
            for block, width in zip(blocks, widths, strict=True)
        )

    def deviations(self) -> list[Tensor]:
        """For each layer, the standard deviations [2, channels] of the scale and the shift."""
        return [F.softplus(theta, beta=_SHARPNESS) for theta in self.theta]

    @contextmanager
    def applied(self, encoder: nn.Module, random: np.random.RandomState) -> Iterator[None]:
        """One draw for each channel, shared by all the images that pass within the block."""
        with ExitStack() as hooks:
            for name, deviation in zip(self.layers, self.deviations(), strict=True):
                normal = torch.from_numpy(random.standard_normal(deviation.shape))
                draws = upload(normal.to(deviation.dtype), deviation.device)
                transform = partial(_transform, *(draws * deviation)[..., None, None])
                hooks.enter_context(encoder.get_submodule(name).register_forward_hook(transform))
            yield


def _transform(scale: Tensor, shift: Tensor, _: nn.Module, __: object, maps: Tensor) -> Tensor:
    return torch.addcmul(shift, maps, 1 + scale)
