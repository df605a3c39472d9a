"""An encoder is a backbone with the pixel normalisation that its weights expect."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fsray.config.errors import unknown
from fsray.config.settings import Experiment, Precision, Settings, Shape
from fsray.config.streams import stream
from fsray.models import pretrained
from fsray.models.backbones import BACKBONES
from fsray.models.precision import computing_in, unrounded
from fsray.models.weights import draw_weights, save_weights

_IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_FILE = "encoder.safetensors"


class Architecture(Settings):
    """Enough to build an encoder. A pretrained one has a fixed shape, so none is given."""

    backbone: str
    shape: Shape | None

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        backbone = experiment.backbone
        if pretrained.is_pretrained(backbone):
            return cls(backbone=pretrained.full_name(backbone), shape=None)
        if backbone not in BACKBONES:
            raise unknown("backbone", backbone, [*BACKBONES, f"{pretrained.PREFIX}NAME"])
        return cls(backbone=backbone, shape=experiment.model)


class Encoder(nn.Module):
    """Maps RGB images in [0, 1], [batch, 3, side, side], to features [batch, d]."""

    mean: Tensor
    std: Tensor
    precision: Precision = "fp32"  # of the network alone: what comes out is in float32

    def __init__(self, architecture: Architecture, published_weights: Path | None = None) -> None:
        super().__init__()
        if architecture.shape is None:
            self.network = pretrained.create_network(architecture.backbone, published_weights)
            mean, std = pretrained.pixel_statistics(architecture.backbone)
        else:
            self.network = BACKBONES[architecture.backbone](architecture.shape)
            mean, std = _IMAGENET_STATISTICS
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self._through(self.network, images)

    def maps(self, images: Tensor) -> Tensor:
        """The last feature maps, before any pooling."""
        network: Any = self.network
        return self._through(network.forward_features, images)

    def _through(self, layers: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        with computing_in(self.precision, images.device):
            return unrounded(layers((images - self.mean) / self.std))

    def on(self, device: torch.device) -> Self:
        """Move to a device, in the memory layout that its convolutions run fastest in."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]

    @torch.no_grad()
    def feature_size(self, image_size: int) -> int:
        return int(self(self.mean.new_zeros(2, 3, image_size, image_size)).shape[1])

    def save(self, folder: Path) -> None:
        save_weights(self, folder / _FILE)

    @classmethod
    def load(cls, architecture: Architecture, folder: Path, device: torch.device) -> Self:
        encoder = cls(architecture)
        encoder.load_state_dict(load_file(folder / _FILE))
        return encoder.on(device)


def initial_encoder(architecture: Architecture, seed: int) -> Encoder:
    """Random weights that depend on the architecture and the seed, and so not on the norm."""
    return draw_weights(Encoder(architecture), stream(seed, "initial weights"))
