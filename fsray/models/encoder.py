"""An encoder is a backbone with the pixel normalisation that its weights expect."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fsray.config.settings import Precision
from fsray.models.architecture import Architecture
from fsray.models.precision import computing_in, unrounded
from fsray.models.weights import save_weights

ENCODER_FILE = "encoder.safetensors"


class Encoder(nn.Module):
    """Maps RGB images in [0, 1], [batch, 3, side, side], to features [batch, d]."""

    mean: Tensor
    std: Tensor
    precision: Precision = "fp32"  # of the network alone: what comes out is in float32

    def __init__(self, architecture: Architecture, network: nn.Module | None = None) -> None:
        super().__init__()
        self.network = architecture.build() if network is None else network
        self.has_own_code = bool(architecture.own_backbone or architecture.own_norm)
        mean, std = architecture.pixel_statistics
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
        if self.has_own_code:
            images = images.contiguous()
        with computing_in(self.precision, images.device):
            return unrounded(layers((images - self.mean) / self.std))

    def on(self, device: torch.device) -> Self:
        """Convolutions run fastest channels-last, which `view` in a user's code may not allow."""
        layout = torch.contiguous_format if self.has_own_code else torch.channels_last
        return self.to(device, memory_format=layout)  # type: ignore[call-overload, no-any-return]

    @torch.no_grad()
    def feature_size(self, image_size: int) -> int:
        return int(self(self.mean.new_zeros(2, 3, image_size, image_size)).shape[1])

    def save(self, folder: Path) -> None:
        save_weights(self, folder / ENCODER_FILE)

    @classmethod
    def load(cls, architecture: Architecture, folder: Path, device: torch.device) -> Self:
        encoder = cls(architecture)
        encoder.load_state_dict(load_file(folder / ENCODER_FILE))
        return encoder.on(device)


def initial_encoder(architecture: Architecture, seed: int) -> Encoder:
    """Random weights that depend on the architecture and the seed, and so not on the norm."""
    return Encoder(architecture, architecture.build(seed))
