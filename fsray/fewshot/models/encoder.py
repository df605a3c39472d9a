"""An encoder is a backbone with the pixel normalisation that its weights expect."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.precision import computing_in, unrounded
from fsray.fewshot.models.weights import WithoutDrawing, save_weights
from fsray.fewshot.settings import FeatureLength, Precision

ENCODER_FILE = "encoder.safetensors"


class Encoder(nn.Module):
    """Maps RGB images in [0, 1], [batch, 3, side, side], to features [batch, d]."""

    mean: Tensor
    std: Tensor
    precision: Precision = "fp32"  # of the network alone: what comes out is in float32
    feature_length: FeatureLength = "same"
    takes_images = True  # or else the maps of a stem that was taken out

    def __init__(self, architecture: Architecture, network: nn.Module | None = None) -> None:
        super().__init__()
        self.network = architecture.build() if network is None else network
        self.has_own_code = bool(architecture.own_code)
        self.entrance = nn.Identity()  # a place for hooks that every image passes
        mean, std = architecture.pixel_statistics
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        features = self._through(self.network, images)
        if self.has_own_code and len(images) == 1 and getattr(features, "ndim", 2) == 1:
            features = features[None]  # it ends in squeeze()
        return at_length(features, self.feature_length)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Detaches what a user's layers keep of their last pass, which torch refuses to copy."""
        for layer in self.modules() if self.has_own_code else ():
            for each in _tensors_in(vars(layer)):
                if not each.is_leaf:
                    memo.setdefault(id(each), each.detach().clone())
        memo[id(self)] = copied = type(self).__new__(type(self))
        copied.__setstate__(copy.deepcopy(vars(self), memo))  # type: ignore[no-untyped-call]
        return copied

    def texts(self, texts: Sequence[str], context: Tensor | None = None) -> Tensor:
        """Features [texts, d], from a backbone that has a text tower."""
        network: Any = self.network
        with computing_in(self.precision, self.mean.device):
            if context is None:
                return unrounded(network.text_features(texts))
            return unrounded(network.text_features(texts, context))

    def token_vectors(self, text: str) -> Tensor:
        network: Any = self.network
        vectors: Tensor = network.token_vectors(text)
        return vectors

    def maps(self, images: Tensor) -> Tensor:
        """The last feature maps, before any pooling."""
        network: Any = self.network
        return self._through(network.forward_features, images)

    def _through(self, layers: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        if self.has_own_code:
            images = images.contiguous()
        with computing_in(self.precision, images.device):
            given = unrounded(layers(self.normalised(images) if self.takes_images else images))
        return given.float() if getattr(given, "dtype", None) == torch.float16 else given

    def normalised(self, images: Tensor) -> Tensor:
        entered: Tensor = self.entrance(images)
        return (entered - self.mean) / self.std

    def on(self, device: torch.device) -> Self:
        """Move to a device, channels-last for speed unless a user's code might call `view`."""
        layout = torch.contiguous_format if self.has_own_code else torch.channels_last
        return self.to(device, memory_format=layout)  # type: ignore[call-overload, no-any-return]

    @torch.no_grad()
    def feature_size(self, image_size: int) -> int:
        return int(self(self.mean.new_zeros(2, 3, image_size, image_size)).shape[1])

    def save(self, folder: Path) -> None:
        save_weights(self, folder / ENCODER_FILE)

    @classmethod
    def undrawn(cls, architecture: Architecture) -> Self:
        """Builds an encoder without drawing its weights, which takes seconds for a large one."""
        with nullcontext() if architecture.own_code else WithoutDrawing():
            return cls(architecture)

    @classmethod
    def load(cls, architecture: Architecture, folder: Path, device: torch.device) -> Self:
        encoder = cls.undrawn(architecture)
        encoder.load_state_dict(load_file(folder / ENCODER_FILE))
        return encoder.on(device)


def at_length(features: Tensor, length: FeatureLength) -> Tensor:
    return features if length == "same" else length * F.normalize(features, dim=-1)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)


def initial_encoder(architecture: Architecture, seed: int) -> Encoder:
    """Random weights that depend on the architecture and the seed, and so not on the norm."""
    return Encoder(architecture, architecture.build(seed))
