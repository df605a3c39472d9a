"""Fine-Affine (Yazdanpanah et al., 2022): γ and β are fitted with each episode's linear head.

The authors released no code for it. This is their full fine-tuning recipe with only γ and β
unfrozen. Many episodes go through the shared convolutions in one pass, each with its own γ and β.
"""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from fsray.fewshot import register
from fsray.fewshot.methods.heads.finetune import Statistics, TunedWithHead, fit_with_heads
from fsray.fewshot.methods.heads.linear import HeadDraws
from fsray.fewshot.methods.steps.step import Situation
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.models.norms import (
    MOMENTUM,
    BatchNorm,
    affines,
    is_plain_batch_norm,
    norm_layers,
    replace_batch_norms,
)
from fsray.fewshot.models.precision import scaled_and_shifted, unrounded
from fsray.fewshot.models.stems import Stem
from fsray.fewshot.models.traits import Traits


class EpisodeNorm(nn.Module):
    """One copy of a norm layer for each episode, over maps [episodes × batch, channels, h, w]."""

    running_mean: Tensor
    running_var: Tensor
    takes_extremes = False  # the maxima and minima that a `Stem` has pooled

    def __init__(self, layer: BatchNorm, episodes: int, training: bool) -> None:
        super().__init__()
        self.training = training
        copies = {name: state.repeat(episodes, 1) for name, state in layer.state_dict().items()}
        self.register_buffer("running_mean", copies["running_mean"])
        self.register_buffer("running_var", copies["running_var"])
        self.weight = nn.Parameter(copies.get("weight", torch.ones_like(self.running_mean)))
        self.bias = nn.Parameter(copies.get("bias", torch.zeros_like(self.running_mean)))
        self.eps = layer.eps
        self.activation = getattr(layer, "act", nn.Identity())  # timm fuses it into the norm

    def forward(self, maps: Tensor) -> Tensor:
        episodes = len(self.weight)
        mean, variance = self.running_mean, self.running_var
        if self.training:
            pixels = unrounded(maps).permute(0, 2, 3, 1).reshape(episodes, -1, maps.shape[1])
            variance, mean = torch.var_mean(pixels, dim=1, correction=0)
            unbiased = variance.detach() * pixels.shape[1] / (pixels.shape[1] - 1)
            self.running_mean.lerp_(mean.detach(), MOMENTUM)
            self.running_var.lerp_(unbiased, MOMENTUM)
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        # For each image, so that the result is no view and a ReLU can work on it in place.
        scale, shift = (
            each[:, None].expand(-1, len(maps) // episodes, -1).reshape(len(maps), -1, 1, 1)
            for each in (scale, shift)
        )
        if self.takes_extremes:
            highest, lowest = maps.chunk(2, dim=1)
            maps = torch.where(scale >= 0, highest, lowest)
        activated: Tensor = self.activation(scaled_and_shifted(maps, scale, shift))
        return activated


@register.head("fine_affine")
class FineAffine(TunedWithHead):
    """Plain SGD on the norm layers' γ and β, in step with the linear head."""

    is_measured_in_bf16 = True

    statistics: Statistics = "fixed"
    """`fixed` keeps the running statistics. `support` also adapts them to the support set."""

    def learned(self, network: nn.Module) -> Iterator[nn.Parameter]:
        return affines(network)

    def shares_passes(self, encoder: Encoder) -> bool:
        """Whether episodes can share a pass, which needs batch norms and a known backbone.

        A user's backbone need not keep a batch's images in their order.
        """
        return not encoder.has_own_code and all(
            is_plain_batch_norm(layer) or type(layer).__name__ == "BatchNormAct2d"
            for layer in norm_layers(encoder).values()
        )

    def cached_floats(self, encoder: Encoder, size: int) -> int:
        stem = Stem.of(encoder) if self.shares_passes(encoder) else None
        image = encoder.mean.new_zeros(1, 3, size, size)
        return (stem(image) if stem and self.statistics == "fixed" else image).numel()

    def logits(
        self, encoder: Encoder, support: Tensor, labels: Tensor, query: Tensor, draws: HeadDraws
    ) -> Tensor:
        if not self.shares_passes(encoder):
            return super().logits(encoder, support, labels, query, draws)
        is_training = self.statistics == "support"
        stem = None if is_training else Stem.of(encoder)
        network = (stem.rest() if stem else copy.deepcopy(encoder)).eval().requires_grad_(False)
        replace_batch_norms(network, lambda layer: EpisodeNorm(layer, len(support), is_training))
        fit = partial(fit_with_heads, network, support, labels, query, draws, self.head, self.lr)
        if stem is None:
            return fit()
        vars(network.network.get_submodule(stem.norm))["takes_extremes"] = bool(stem.pooling)
        return fit(stem)

    def objections_to_network(self, cell: Situation, network: Traits) -> Iterator[str]:
        if not network.affines:
            yield network.lacks(f"{cell.name} works on norm layers with parameters")
        yield from super().objections_to_network(cell, network)
