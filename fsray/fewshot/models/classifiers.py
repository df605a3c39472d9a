"""The classifiers that base training puts on an encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray.fewshot.models.weights import default_uniform
from fsray.streams import stream

_COSINE_SCALE = 10
_LENGTH_FLOOR = 1e-5


class CosineClassifier(nn.Module):
    """Features of unit length against weight-normalised rows, each with a learned length."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.lengths = nn.Parameter(weight.norm(dim=1, keepdim=True))

    def forward(self, features: Tensor) -> Tensor:
        rows = self.lengths * F.normalize(self.weight)
        return _COSINE_SCALE * F.linear(unit_length(features), rows)


def unit_length(features: Tensor) -> Tensor:
    units: Tensor = features / (features.norm(dim=-1, keepdim=True) + _LENGTH_FLOOR)
    return units


@torch.no_grad()
def initial_classifier(
    features: int, classes: int, seed: int, cosine: bool = False
) -> nn.Linear | CosineClassifier:
    weight = default_uniform(stream(seed, "classifier"), features, (classes, features))
    if cosine:
        return CosineClassifier(weight)
    layer = nn.Linear(features, classes)
    layer.weight.copy_(weight)
    layer.bias.zero_()
    return layer
