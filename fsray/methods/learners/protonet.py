"""Prototypical networks (Snell et al., 2017)."""

import torch
from torch import Tensor, nn

from fsray.methods.learners.learner import Design


class Prototypes(nn.Module):
    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """Negative squared distances to the class means."""
        return -(query[:, None] - support.mean(dim=1)).square().sum(dim=2)


class ProtoNet(Design):
    warm_start = False

    name: str = "protonet"

    def head(self, shape: torch.Size) -> nn.Module:
        return Prototypes()
