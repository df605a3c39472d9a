"""Meta-Dataset's linear classifier, fitted for many episodes of different sizes at once.

Episodes are padded to one shape. A padded image has no weight in the loss, and a padded class no
probability, so neither gets a gradient; Adam treats each weight alone, so they change nothing.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsray.config.settings import AdamHead
from fsray.data.dataset import Indices
from fsray.data.sampling import PADDING, Episodes
from fsray.methods.linear_head import with_bias
from fsray.methods.trainer import fused_adam
from fsray.models.weights import default_uniform
from fsray.streams import stream


def labels_by_episode(episodes: Episodes) -> Indices:
    return np.broadcast_to(episodes.support_labels, episodes.support.shape).copy()


def initial_weights(episodes: Episodes, d: int, seed: int) -> Tensor:
    """[episodes, ways, d + 1]. An episode's draws do not depend on those beside it."""
    weights = torch.zeros(len(episodes), episodes.ways, d + 1)
    ways = labels_by_episode(episodes).max(axis=1) + 1
    for own, number, count in zip(weights, episodes.numbers.tolist(), ways.tolist(), strict=True):
        own[:count] = default_uniform(stream(seed, "adam head", number), d, (count, d + 1))
    return weights


def adam_head_logits(
    support: Tensor, labels: Tensor, query: Tensor, initial: Tensor, settings: AdamHead
) -> Tensor:
    """Query logits [episodes, queries, ways] from features [episodes, images, d].

    `labels` [episodes, support] may end in padding. A class that an episode lacks gets the lowest
    finite logit.
    """
    support, query = (with_bias(F.normalize(features, dim=2)) for features in (support, query))
    weights = initial.to(support, copy=True)
    classes = torch.arange(weights.shape[1], device=support.device)[:, None]
    # Classes come before images in these: softmax is slow along a short last dimension.
    targets = (labels[:, None] == classes).to(support.dtype)
    absent = (1 - targets.amax(dim=2, keepdim=True)) * torch.finfo(support.dtype).min
    real = (labels != PADDING).to(support.dtype)[..., None]
    averaging = support * real / real.sum(dim=1, keepdim=True)

    optimiser = fused_adam([weights], settings.lr)
    for _ in range(settings.steps):
        error = torch.baddbmm(absent, weights, support.mT).softmax(dim=1).sub_(targets)
        weights.grad = error @ averaging
        optimiser.step()
    return torch.baddbmm(absent, weights, query.mT).mT


def adam_head_flops(episodes: Episodes, d: int, steps: int) -> int:
    """Of the plain loop, without padding."""
    ways = labels_by_episode(episodes).max(axis=1) + 1
    support, query = ((part != PADDING).sum(axis=1) for part in (episodes.support, episodes.query))
    return int((2 * d * ways * (2 * steps * support + query)).sum())
