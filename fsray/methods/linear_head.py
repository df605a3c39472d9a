"""The papers' linear head, fitted for many episodes at once.

Each episode gets a fresh linear layer and SGD over its support set in small shuffled batches.
Every gradient of the weights W is a combination of the support features X, and weight decay
only rescales, so W = c·W₀ + Aᵀ·X throughout, for a scalar c and a small matrix A. Stepping c and
A follows the same trajectory, and needs only the support's Gram matrix X·Xᵀ.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsray.config.settings import Head
from fsray.config.streams import stream
from fsray.data.sampling import Episodes
from fsray.models.weights import default_uniform


@dataclass(frozen=True)
class HeadDraws:
    """What is random in the heads. An episode's draws do not depend on those beside it."""

    weights: Tensor  # [episodes, d + 1, ways]; the last row is the bias
    orders: Tensor  # [episodes, epochs, support]

    @classmethod
    def of(cls, episodes: Episodes, d: int, epochs: int, seed: int, device: torch.device) -> Self:
        weights, orders = [], []
        for number in episodes.numbers.tolist():
            weights.append(default_uniform(stream(seed, "head", number), d, (d + 1, episodes.ways)))
            ranks = stream(seed, "head order", number).rand(epochs, episodes.support.shape[1])
            orders.append(ranks.argsort(axis=1))
        return cls(torch.stack(weights).to(device), torch.from_numpy(np.stack(orders)).to(device))

    def batches(self, batch_size: int) -> list[Tensor]:
        """Support positions [episodes, batch] for each step. An epoch's short batch is kept."""
        return [batch for epoch in self.orders.unbind(1) for batch in epoch.split(batch_size, 1)]


def with_bias(features: Tensor) -> Tensor:
    """The bias is the weight of a constant feature; the recipe treats the two alike."""
    return F.pad(features, (0, 1), value=1)


def linear_head_logits(
    support: Tensor, labels: Tensor, query: Tensor, draws: HeadDraws, settings: Head
) -> Tensor:
    """Query logits [episodes, queries, ways] from features [episodes, images, d].

    `labels` [support] is the same for every episode.
    """
    support, query = with_bias(support), with_bias(query)
    initial = draws.weights.to(support.dtype)
    episodes, count, _ = support.shape
    ways = initial.shape[2]

    # A row for each support image of each episode, so that a batch is one gather.
    gram, initial_logits = (support @ support.mT).flatten(0, 1), (support @ initial).flatten(0, 1)
    targets = torch.eye(ways, dtype=support.dtype, device=support.device)[labels].repeat(
        episodes, 1
    )
    first_row = torch.arange(episodes, device=support.device)[:, None] * count

    # Classes come before images in these: softmax is slow along a short last dimension.
    mix, mix_velocity = support.new_zeros(2, episodes, ways, count)
    scale, scale_velocity = 1.0, 0.0
    for step, batch in enumerate(draws.batches(settings.batch_size)):
        rows = (first_row + batch).flatten()
        logits = torch.bmm(mix, _gather(gram, rows, episodes))
        logits += scale * _gather(initial_logits, rows, episodes)
        error = logits.softmax(dim=1).sub_(_gather(targets, rows, episodes))

        gain = 1 - settings.dampening if step and settings.momentum else 1  # as torch's SGD
        decay = gain * settings.weight_decay
        mix_velocity.mul_(settings.momentum).add_(mix, alpha=decay)
        columns = batch[:, None].expand_as(error)
        mix_velocity.scatter_add_(2, columns, error.mul_(gain / batch.shape[1]))
        mix.sub_(mix_velocity, alpha=settings.lr)
        scale_velocity = settings.momentum * scale_velocity + decay * scale
        scale -= settings.lr * scale_velocity

    weights: Tensor = scale * initial + (mix @ support).mT
    return query @ weights


def _gather(table: Tensor, rows: Tensor, episodes: int) -> Tensor:
    """The rows of a batch, as columns: [episodes, the table's width, batch]."""
    return table.index_select(0, rows).view(episodes, -1, table.shape[1]).mT


def head_flops(episodes: Episodes, d: int, epochs: int) -> int:
    """Of the plain loop: logits and a weight gradient for each support pass, and query logits."""
    return 2 * d * episodes.ways * (2 * epochs * episodes.support.size + episodes.query.size)
