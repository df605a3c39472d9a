"""Relation networks (Sung et al., 2018): a small CNN scores each query against each class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray.methods.learners.learner import Design
from fsray.models.episode_statistics import BatchOnlyNorm, first_batch_statistics

_HIDDEN = 8
_UNPADDED_FROM = 10  # maps of this side or more


class Relation(nn.Module):
    def __init__(self, channels: int, side: int, transductive: bool) -> None:
        super().__init__()
        self.transductive, self.padding = transductive, int(side < _UNPADDED_FROM)
        self.pairing = nn.Conv2d(2 * channels, channels, 3, padding=self.padding)
        layers: list[nn.Module] = []
        for convolution in (nn.Identity(), nn.Conv2d(channels, channels, 3, padding=self.padding)):
            layers += [convolution, BatchOnlyNorm(channels), nn.ReLU()]
            side += 2 * self.padding - 2
            if side >= 2:
                layers.append(nn.MaxPool2d(2))
                side //= 2
        self.scoring = nn.Sequential(
            *layers,
            nn.Flatten(),
            nn.Linear(channels * side**2, _HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, 1),
        )

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        # A convolution of two stacked maps is the sum of one of each, so no pair needs its own.
        of_class, of_query = self.pairing.weight.chunk(2, dim=1)
        classes = F.conv2d(support.mean(dim=1), of_class, self.pairing.bias, padding=self.padding)

        def scores(maps: Tensor) -> Tensor:
            pairs = F.conv2d(maps, of_query, padding=self.padding)[:, None] + classes
            each: Tensor = self.scoring(pairs.flatten(0, 1))
            return each.view(len(maps), len(classes))

        if self.transductive:
            return scores(query)
        with first_batch_statistics(self):
            scores(support.flatten(0, 1))
            return scores(query)


class RelationNet(Design):
    reads = "maps"

    name: str = "relationnet"
    transductive: bool

    def head(self, shape: torch.Size) -> nn.Module:
        return Relation(shape[0], shape[1], self.transductive)
