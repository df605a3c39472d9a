"""Evaluation as the papers' code does it, for the fast paths to match."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def fit_episode(
    encoder, support, labels, query, weights, orders, head, fine_affine=None, whole=False
):
    """Query logits of one episode, from the head's initial `weights` and its batch `orders`."""
    encoder = copy.deepcopy(encoder).eval().requires_grad_(False)
    layer = nn.Linear(len(weights) - 1, weights.shape[1], dtype=support.dtype)
    layer.load_state_dict({"weight": weights[:-1].T, "bias": weights[-1]})
    optimisers = [
        torch.optim.SGD(
            layer.parameters(),
            lr=head.lr,
            momentum=head.momentum,
            dampening=head.dampening,
            weight_decay=head.weight_decay,
        )
    ]
    if fine_affine:
        kinds = nn.BatchNorm2d | nn.LayerNorm
        tuned = [encoder] if whole else [e for e in encoder.modules() if isinstance(e, kinds)]
        affines = [p.requires_grad_() for module in tuned for p in module.parameters()]
        optimisers.append(torch.optim.SGD(affines, lr=fine_affine.lr))
        encoder.train(fine_affine.statistics == "support")

    for order in orders:
        for batch in order.split(head.batch_size):
            for optimiser in optimisers:
                optimiser.zero_grad()
            F.cross_entropy(layer(encoder(support[batch])), labels[batch]).backward()
            for optimiser in optimisers:
                optimiser.step()
    return layer(encoder.eval()(query)).detach()
