"""What an architecture has, for the steps that need something of it."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache

import torch

from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.attention import projections
from fsray.fewshot.models.backbones import block_ends
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.models.feature_wise import transformed_layers
from fsray.fewshot.models.norms import (
    affines,
    batch_norms,
    is_plain_batch_norm,
    keeps_statistics,
    norm_layers,
    use_batch_statistics,
)

# What a step that needs a trait does with it.
NEEDS = {
    "attention": "adapts a transformer's attention layers",
    "text_tower": "needs a text tower, as a clip:NAME backbone has",
    "prompt_tokens": "needs a text tower that takes learned vectors, as a clip:NAME backbone has",
}


@dataclass(frozen=True)
class Traits:
    name: str
    batch_norm: bool
    statistics: bool
    affines: bool
    transformable: bool
    maps: bool
    can_drop_statistics: bool
    attention: bool
    text_tower: bool
    prompt_tokens: bool
    weight_bytes: int

    def lacks(self, need: str) -> str:
        return f"{need}, and {self.name} has none."


@lru_cache(maxsize=1)
def bare_encoder(architecture: Architecture) -> Encoder:
    """A shared encoder to inspect and never change. Its weights mean nothing."""
    return Encoder.undrawn(architecture)


@cache
def traits_of(architecture: Architecture, name: str) -> Traits:
    encoder = bare_encoder(architecture)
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
        attention=bool(projections(encoder)),
        text_tower=hasattr(encoder.network, "text_features"),
        prompt_tokens=hasattr(encoder.network, "token_vectors"),
        weight_bytes=sum(each.nbytes for each in encoder.parameters()),
    )


@cache
@torch.no_grad()
def block_shapes(architecture: Architecture, size: int) -> list[torch.Size]:
    """The shape of one image's maps after each block."""
    encoder, shapes = bare_encoder(architecture), []
    with ExitStack() as hooks:
        for block in block_ends(encoder.network):
            hooks.enter_context(
                block.register_forward_hook(lambda *e: shapes.append(e[2].shape[1:]))
            )
        encoder(torch.zeros(1, 3, size, size))
    return shapes


@cache
@torch.no_grad()
def gives_negative_features(architecture: Architecture, size: int) -> bool:
    ramp = torch.linspace(0, 1, 3 * size**2).view(1, 3, size, size)
    return bool((Encoder(architecture)(ramp) < 0).any())


@cache
def failure_on_one_image(architecture: Architecture, size: int, training: bool) -> str | None:
    try:
        encoder = Encoder(architecture) if training else bare_encoder(architecture)
        if training:
            use_batch_statistics(encoder)
        with torch.no_grad():
            encoder(torch.zeros(1, 3, size, size))
    except (RuntimeError, ValueError, AssertionError) as error:
        return str(error)
    return None
