"""Transductive information maximisation (Boudiaf et al., 2020) by gradient descent, for many
episodes at once.

The gradient is written out. Classes come before images in it, since torch is slow along a short
last dimension.
"""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from fsray.fewshot import register
from fsray.fewshot.data.sampling import EpisodeSampler, ImbalancedEpisodes
from fsray.fewshot.methods.loops.predicting import (
    CACHED_FLOATS,
    FeatureScene,
    Predictor,
    all_together,
)
from fsray.fewshot.methods.loops.trainer import fused_adam
from fsray.fewshot.methods.steps.head import Head
from fsray.settings import Dimension, Range, Value

_LOG_FLOOR = 1e-12
# The authors' weight of two terms for even queries, and that of Veilleux et al. (2021) for uneven.
_IF_EVEN, _IF_UNEVEN = 0.1, 1.0


@register.head("tim")
class Tim(Head):
    """Class weights that fit the support set, and give the queries sure and even labels."""

    also_tunes: ClassVar[Mapping[str, Dimension]] = {
        f"tim.{term}_weight": [0.03, 0.1, 0.3, 1.0, 3.0] for term in ("support", "conditional")
    }
    uses = ("entropy_heads",)
    transductive = True

    steps: NonNegativeInt = 1000
    """The number of Adam's updates."""
    lr: Annotated[PositiveFloat, Range(1e-5, 1e-2, log=True)] = 1e-4
    """The learning rate."""
    temperature: PositiveFloat = 15.0
    """A logit is the squared distance times minus half of this."""
    support_weight: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of the support set's cross-entropy. `auto` is 0.1 if every class has as many
    queries, and 1 with `dirichlet` or `ways=all`."""
    marginal_weight: NonNegativeFloat = 1.0
    """The weight of the entropy of the queries' mean prediction."""
    conditional_weight: NonNegativeFloat | Literal["auto"] = "auto"
    """The weight of the entropy of each query's prediction. `auto` is as for the support set."""

    @property
    def assumes_class_counts(self) -> bool:
        return self.marginal_weight > 0

    def order(self, shots: int) -> float:
        """Of the entropy. 1 is Shannon's."""
        return 1

    def on_features(self, scene: FeatureScene) -> Predictor:
        logits = partial(self.logits, is_even=not isinstance(scene.episodes, ImbalancedEpisodes))
        return all_together(scene, F.normalize(scene.features), logits, 2 * CACHED_FLOATS)

    def logits(self, images: Tensor, ways: int, shots: int, is_even: bool) -> Tensor:
        """From features of unit length [episodes, support and then queries, d]."""
        support_weight, conditional_weight = (
            (_IF_EVEN if is_even else _IF_UNEVEN) if each == "auto" else each
            for each in (self.support_weight, self.conditional_weight)
        )
        count, order = ways * shots, self.order(shots)
        queries = images.shape[1] - count
        weights = images[:, :count].unflatten(1, (ways, shots)).mean(dim=2)
        targets = torch.eye(ways, device=images.device).repeat_interleave(shots, dim=1)

        def logits() -> Tensor:
            """−temperature/2 · ‖image − weight‖², but for a term that the classes share."""
            offsets = torch.linalg.vecdot(weights, weights)[..., None]
            scale = self.temperature
            return torch.baddbmm(offsets, weights, images.mT, beta=-scale / 2, alpha=scale)

        optimiser = fused_adam([weights], self.lr)
        for _ in range(self.steps):
            slopes = logits().softmax(dim=1)  # the chances, until each part is overwritten
            of_support, chances = slopes[..., :count], slopes[..., count:]
            pull = _entropy_slope(chances, order, conditional_weight / queries)
            marginal = chances.mean(dim=2, keepdim=True)
            pull -= _entropy_slope(marginal, order, self.marginal_weight / queries)
            chances *= pull.sub_((chances * pull).sum(dim=1, keepdim=True))
            of_support.sub_(targets).mul_(support_weight / count)
            weights.grad = (weights * slopes.sum(dim=2, keepdim=True)).baddbmm_(
                slopes, images, beta=-self.temperature, alpha=self.temperature
            )
            optimiser.step()
        return logits()[..., count:].mT

    def effort(self, sampler: EpisodeSampler) -> float:
        return sampler.episodes * (1 + self.steps) / 100

    def briefly(self) -> Mapping[str, Value]:
        return {"steps": min(self.steps, 20)}


def _entropy_slope(chances: Tensor, order: float, weight: float) -> Tensor:
    """Of `weight` times the entropy, but for a constant, which the softmax before it removes."""
    if order == 1:
        return (chances + _LOG_FLOOR).log_().mul_(-weight)
    return chances.pow(order - 1).mul_(-weight * order / (order - 1))
