"""Tip-Adapter (Zhang et al., 2022): zero-shot logits plus a cache of the support set.

The authors search α and β on more labels, and keep the epoch with the best test accuracy. Here both
are settings, and the last epoch is kept. An image's views are drawn once for all episodes, so with
more epochs than views they come round again. An epoch is one batch.
"""

import math
from collections.abc import Iterator
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from fsray.fewshot import register
from fsray.fewshot.data.sampling import Episodes, EpisodeSampler
from fsray.fewshot.device import upload
from fsray.fewshot.methods.loops.predicting import (
    CACHED_FLOATS,
    FeatureScene,
    Predictor,
    feature_look_up,
)
from fsray.fewshot.methods.loops.trainer import descend
from fsray.fewshot.methods.prompts import TEXT_SCALE
from fsray.fewshot.methods.steps.head import Head, Views
from fsray.fewshot.settings import Augment
from fsray.settings import Range

_VIEWS = Augment(min_area=0.5, jitter=0)


@register.head("tip_adapter")
class TipAdapter(Head):
    """Zero-shot logits, plus each class's likeness to the query among the support images."""

    network_needs = ("text_tower",)
    sees_class_names = True

    alpha: Annotated[NonNegativeFloat, Range(0.1, 10, log=True)] = 1.0
    """The weight of the support set against the zero-shot logits."""
    beta: Annotated[NonNegativeFloat, Range(0.1, 12, log=True)] = 5.5
    """How fast a support image's weight falls with its distance from the query."""
    views: NonNegativeInt = 10
    """The number of augmented views of each support image. With 0 it is taken as it is."""
    epochs: NonNegativeInt = 0
    """For how many epochs the support set's features are trained. Above 0 this is Tip-Adapter-F."""
    lr: PositiveFloat = 1e-3
    """The learning rate of that training."""

    def support_views(self) -> Views | None:
        return Views(count=self.views, augment=_VIEWS) if self.views else None

    def on_features(self, scene: FeatureScene) -> Predictor:
        episodes, names = scene.episodes, scene.names
        assert names is not None
        views = scene.features[:, None] if scene.views is None else scene.views
        plain, viewed = feature_look_up(scene.features), feature_look_up(views)
        labels = upload(episodes.support_labels, scene.device)

        def logits(chunk: Episodes) -> Tensor:
            support, classes = viewed(chunk.support), names.vectors_of(chunk)
            keys = self.trained_keys(support, labels, classes)
            return self.logits(plain(chunk.query), keys, classes)

        floats = (views.shape[1] * len(labels) + episodes.query.shape[1]) * views.shape[2]
        return Predictor.counted(episodes, logits, scene.episodes_within(4 * CACHED_FLOATS, floats))

    def logits(self, features: Tensor, keys: Tensor, classes: Tensor) -> Tensor:
        """Each is [episodes, rows, d], and the keys stand in order of class."""
        features = F.normalize(features, dim=2)
        likeness = (-self.beta * (1 - features @ keys.mT)).exp()
        cached = torch.unflatten(likeness, 2, (classes.shape[1], -1)).sum(dim=3)
        return TEXT_SCALE * features @ classes.mT + self.alpha * cached

    def trained_keys(self, support: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
        """From the features [episodes, support, views, d]."""
        keys = F.normalize(support.mean(dim=2), dim=2).requires_grad_()
        optimiser = torch.optim.AdamW([keys], self.lr, eps=1e-4)
        for epoch, rate in enumerate(self._rates()):
            optimiser.param_groups[0]["lr"] = rate
            with torch.enable_grad():
                logits = self.logits(support[:, :, epoch % support.shape[2]], keys, classes)
                # Episodes share no key, so the sum of their losses gives each its own gradient.
                total = F.cross_entropy(logits.mT, labels.expand(len(keys), -1), reduction="sum")
                descend(optimiser, total / len(labels))
        return keys.detach()

    def _rates(self) -> Iterator[float]:
        for epoch in range(self.epochs):
            yield self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2

    def effort(self, sampler: EpisodeSampler) -> float:
        return sampler.episodes * sampler.shots * (1 + self.epochs) / 10
