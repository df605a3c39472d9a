"""What an architecture has, for the steps that need something of it."""

from dataclasses import dataclass
from functools import cache

import torch

from fsray.models.architecture import Architecture
from fsray.models.encoder import Encoder
from fsray.models.feature_wise import transformed_layers
from fsray.models.norms import (
    affines,
    batch_norms,
    is_plain_batch_norm,
    keeps_statistics,
    norm_layers,
    use_batch_statistics,
)


@dataclass(frozen=True)
class Traits:
    name: str
    batch_norm: bool
    statistics: bool
    affines: bool
    transformable: bool
    maps: bool
    can_drop_statistics: bool

    def lacks(self, need: str) -> str:
        return f"{need}, and {self.name} has none."


@cache
def traits_of(architecture: Architecture, name: str) -> Traits:
    encoder = Encoder(architecture)
    return Traits(
        name,
        batch_norm=bool(batch_norms(encoder)),
        statistics=keeps_statistics(encoder),
        affines=bool(list(affines(encoder))),
        transformable=bool(transformed_layers(encoder)),
        maps=hasattr(encoder.network, "forward_features"),
        can_drop_statistics=all(
            is_plain_batch_norm(layer) or not (keeps_statistics(layer) or batch_norms(layer))
            for layer in norm_layers(encoder).values()
        ),
    )


@cache
def failure_on_one_image(architecture: Architecture, size: int, training: bool) -> str | None:
    try:
        encoder = Encoder(architecture)
        if training:
            use_batch_statistics(encoder)
        with torch.no_grad():
            encoder(torch.zeros(1, 3, size, size))
    except (RuntimeError, ValueError, AssertionError) as error:
        return str(error)
    return None
