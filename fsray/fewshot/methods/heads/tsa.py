"""Task-specific adapters (Li et al., 2022): a 1×1 convolution beside each 3×3 one of the blocks,
and a square matrix on the features, fitted to the support set.

The rates are those that the authors give a domain which training has not seen.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from fsray.fewshot import register
from fsray.fewshot.methods.loops.trainer import descend
from fsray.fewshot.methods.steps.step import Situation
from fsray.fewshot.methods.steps.tuned_head import TestEpisode, TunedHead, cosine_logits
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.fixed_layers import repeated_passes
from fsray.fewshot.models.traits import Traits, bare_encoder
from fsray.settings import Range, Value

_OUTSIDE_THE_BLOCKS = re.compile(r"^(stem|conv1)\b|shortcut|downsample")

Rate = Annotated[NonNegativeFloat, Range(0.01, 3, log=True)]


@register.head("tsa")
class Tsa(TunedHead):
    """Small adapters in the frozen encoder, and the class mean with the highest cosine."""

    steps: NonNegativeInt = 40
    """The number of Adadelta's updates, each on the whole support set."""
    lr: Rate = 0.5
    """The learning rate of the added convolutions."""
    feature_lr: Rate = 1.0
    """The learning rate of the matrix on the features."""
    start: NonNegativeFloat = 1e-4
    """Each added convolution starts at this times the identity."""

    def step_count(self, shots: int) -> int:
        return self.steps

    def logits(self, episode: TestEpisode, steps: int) -> Tensor:
        encoder = episode.scene.encoder
        identity = partial(torch.eye, device=encoder.mean.device, dtype=encoder.mean.dtype)
        adapters = {
            layer: (self.start * identity(layer.out_channels, layer.in_channels)).requires_grad_()
            for layer in adapted_convolutions(encoder.network)
        }
        with ExitStack() as hooks:
            for layer, adapter in adapters.items():
                hooks.enter_context(layer.register_forward_hook(partial(_add_adapter, adapter)))
            passes, matrix = repeated_passes(encoder, encoder, episode.support), None
            optimiser = torch.optim.Adadelta(adapters.values(), self.lr, foreach=True)
            for _, features in zip(range(steps), passes, strict=False):
                if matrix is None:
                    matrix = identity(features.shape[1]).requires_grad_()
                    optimiser.add_param_group({"params": [matrix], "lr": self.feature_lr})
                mapped = F.linear(features, matrix)
                logits = cosine_logits(mapped, episode.class_means(mapped))
                descend(optimiser, F.cross_entropy(logits, episode.labels))
            support, query = episode.features(encoder)
        if matrix is not None:
            support, query = F.linear(support, matrix), F.linear(query, matrix)
        return cosine_logits(query, episode.class_means(support))

    def objections_to_network(self, cell: Situation, network: Traits) -> Iterator[str]:
        if not adapted_convolutions(bare_encoder(Architecture.of(cell.experiment)).network):
            yield network.lacks(f"{cell.name} adapts the 3×3 convolutions after the stem")

    def briefly(self) -> Mapping[str, Value]:
        return {"steps": min(self.steps, 3)}


def adapted_convolutions(network: nn.Module) -> list[nn.Conv2d]:
    layers = [(name, each) for name, each in network.named_modules() if isinstance(each, nn.Conv2d)]
    return [
        layer
        for name, layer in layers[1:]
        if layer.kernel_size == (3, 3)
        and layer.padding in (layer.dilation, "same")
        and not _OUTSIDE_THE_BLOCKS.search(name)
    ]


def _add_adapter(adapter: Tensor, layer: nn.Conv2d, inputs: tuple[Tensor], maps: Tensor) -> Tensor:
    # No strided 1×1 convolution, whose CPU gradient can corrupt memory: see `ResidualBlock`.
    is_strided = layer.stride != (1, 1)
    subsampled = F.avg_pool2d(inputs[0], 1, layer.stride) if is_strided else inputs[0]
    return maps + F.conv2d(subsampled, adapter[..., None, None])
