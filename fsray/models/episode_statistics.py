"""Norm layers that keep no running statistics, and can lend a support set's to its queries."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray.models.norms import norm_layers


class BatchOnlyNorm(nn.BatchNorm2d):
    """Normalises [batch, channels, ...] by the batch's statistics, in training and testing."""

    shares: bool = False
    statistics: tuple[Tensor, Tensor] | None = None

    def forward(self, batch: Tensor) -> Tensor:
        if not self.shares:
            return F.batch_norm(batch, None, None, self.weight, self.bias, True, 0, self.eps)
        if self.statistics is None:
            others = (0, *range(2, batch.ndim))
            self.statistics = torch.var_mean(batch, others, correction=0, keepdim=True)
        variance, mean = self.statistics
        scale = self.weight.view_as(mean) * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias.view_as(mean) - mean * scale, batch, scale)


@contextmanager
def first_batch_statistics(network: nn.Module) -> Iterator[None]:
    """Each norm layer takes statistics from the first batch it meets, for all later ones too.

    Gradients flow through them. Pass the support set first, and no query can affect another.
    """
    layers = [layer for layer in network.modules() if isinstance(layer, BatchOnlyNorm)]
    for layer in layers:
        layer.shares = True
    try:
        yield
    finally:
        for layer in layers:
            layer.shares, layer.statistics = False, None


def drop_running_statistics(network: nn.Module) -> None:
    """Replace the norm layers in place. They keep their γ, β and checkpoint layout."""
    for name, layer in norm_layers(network).items():
        replacement = BatchOnlyNorm(layer.num_features, layer.eps, device=layer.weight.device)
        replacement.weight, replacement.bias = layer.weight, layer.bias
        network.set_submodule(name, replacement)
