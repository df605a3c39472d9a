"""The baselines' loops, as the papers have them: torch's own layers, and an episode at a time."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.plain_data import to_device
from fsray.fewshot.methods.heads.fine_affine import FineAffine
from fsray.fewshot.settings import HeadSgd

Batches = Iterable[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Start:
    """An episode's random draws. With fsray's, the two sides must predict the same."""

    weights: Tensor  # [d + 1, ways]; the last row is the bias
    orders: Tensor  # [epochs, support]

    @classmethod
    def random(cls, d: int, ways: int, support: int, head: HeadSgd) -> "Start":
        weights = torch.empty(d + 1, ways).uniform_(-(d**-0.5), d**-0.5)
        return cls(weights, torch.rand(head.epochs, support).argsort(dim=1))


def train_epoch(
    model: nn.Module, optimiser: torch.optim.Optimizer, batches: Batches, bf16: bool = False
) -> Tensor:
    """Gives the loss of each step."""
    device, losses = next(model.train().parameters()).device, []
    for images, labels in batches:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            logits = model(to_device(images, device))
        loss = F.cross_entropy(logits.float(), labels.to(device, non_blocking=True))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    model.eval()
    return torch.stack(losses)


@torch.no_grad()
def adabn_epoch(encoder: nn.Module, batches: Batches) -> None:
    """One view of each image; the papers' epoch has two."""
    device = next(encoder.train().parameters()).device
    for images, _ in batches:
        encoder(to_device(images, device))
    encoder.eval()


def head_episode(
    support: Tensor, labels: Tensor, query: Tensor, start: Start, head: HeadSgd
) -> Tensor:
    """Query logits from features."""
    layer = _fit(lambda batch: support[batch], labels, start, head)
    with torch.no_grad():
        logits: Tensor = layer(query)
    return logits


def frozen_episode(
    encoder: nn.Module, images: Tensor, labels: Tensor, start: Start, head: HeadSgd
) -> Tensor:
    """Query logits from the support images and then the queries. Each is encoded once."""
    with torch.no_grad():
        # In small batches, which a CPU passes faster than a whole episode.
        parts = images.split(8 if images.is_cpu and images.shape[-1] > 100 else 512)
        features = torch.cat([encoder(to_device(part, labels.device)) for part in parts])
    return head_episode(features[: len(labels)], labels, features[len(labels) :], start, head)


def fine_affine_episode(
    encoder: nn.Module,
    images: Tensor,
    labels: Tensor,
    start: Start,
    head: HeadSgd,
    settings: FineAffine,
) -> Tensor:
    """As `frozen_episode`, but γ and β are fitted with the head."""
    network = copy.deepcopy(encoder).requires_grad_(False).train(settings.statistics == "support")
    norms = nn.ModuleList(each for each in network.modules() if isinstance(each, nn.BatchNorm2d))
    affines = torch.optim.SGD(norms.requires_grad_().parameters(), settings.lr, fused=True)
    images = to_device(images, labels.device)
    layer = _fit(lambda batch: network(images[batch]), labels, start, head, affines)
    with torch.no_grad():
        logits: Tensor = layer(network.eval()(images[len(labels) :]))
    return logits


def _fit(
    features_of: Callable[[Tensor], Tensor],
    labels: Tensor,
    start: Start,
    head: HeadSgd,
    *others: torch.optim.Optimizer,
) -> nn.Linear:
    layer = nn.Linear(len(start.weights) - 1, start.weights.shape[1], device=labels.device)
    layer.load_state_dict({"weight": start.weights[:-1].T, "bias": start.weights[-1]})
    own = torch.optim.SGD(
        layer.parameters(), head.lr, head.momentum, head.dampening, head.weight_decay
    )
    for order in start.orders.to(labels.device):
        for batch in order.split(head.batch_size):
            F.cross_entropy(layer(features_of(batch)), labels[batch]).backward()
            for optimiser in (own, *others):
                optimiser.step()
                optimiser.zero_grad()
    return layer
