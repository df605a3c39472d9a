"""MAML (Finn et al., 2017): a few gradient steps on the support set, on all learned weights."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import grad

from fsray.config.settings import Maml
from fsray.methods.learners.learner import Design, Learner, class_labels
from fsray.models.encoder import Encoder
from fsray.models.episode_statistics import SharedStatistics, drop_running_statistics
from fsray.models.norms import freeze_disabled_affines
from fsray.models.weights import call_with, learned_parameters


class MamlLearner(Learner):
    """Its head is a linear classifier. Norm layers always use a batch's statistics."""

    def __init__(self, encoder: Encoder, head: nn.Module, design: "MamlDesign") -> None:
        freeze_disabled_affines(encoder, design.norm)
        drop_running_statistics(encoder)
        super().__init__(encoder, head, "images")
        self.settings, self.transductive = design.maml, design.transductive

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        network, images = nn.Sequential(self.encoder, self.head), support.flatten(0, 1)
        labels = class_labels(len(support), len(images), images.device)
        logits = partial(call_with, network)
        gradient = grad(lambda weights: F.cross_entropy(logits(weights, images), labels))
        weights = learned_parameters(network)
        for _ in range(self.settings.steps):
            # `grad` works within `no_grad`, which only keeps the outer gradient from passing.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.settings.first_order):
                step = gradient(weights)
            weights = {name: each - self.settings.lr * step[name] for name, each in weights.items()}

        if self.transductive:
            return logits(weights, query)
        with SharedStatistics(len(images)).within(network):
            return logits(weights, torch.cat([images, query]))[len(images) :]


class MamlDesign(Design):
    reads = "images"
    warm_start = False

    name: str = "maml"
    ways: int
    norm: str
    maml: Maml
    transductive: bool

    def head(self, shape: torch.Size) -> nn.Module:
        return nn.Linear(shape[0], self.ways)

    def learner(self, encoder: Encoder, image_size: int, seed: int) -> Learner:
        head = super().learner(encoder, image_size, seed).head
        assert isinstance(head, nn.Linear)
        nn.init.zeros_(head.bias)
        return MamlLearner(encoder, head, self)
