"""Counted work: the FLOPs of convolutions and matrix products, with a multiply-add as two."""

import copy
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fsray.models.encoder import Encoder
from fsray.store.manifest import Work


def count_work(
    encoder: Encoder,
    size: int,
    *,
    forward_only: int = 0,
    trained: int = 0,
    learned: Callable[[nn.Module], Iterable[nn.Parameter]] = nn.Module.parameters,
    head_flops: int = 0,
) -> Work:
    """The work of passing images through `encoder`; `trained` ones also go back to `learned`."""
    network = copy.deepcopy(encoder).eval().requires_grad_(False)
    for parameter in learned(network) if trained else ():
        parameter.requires_grad_()
    with FlopCounterMode(display=False) as counter, torch.enable_grad():
        features = network(network.mean.new_zeros(1, 3, size, size))
        forward = counter.get_total_flops()
        if trained:
            features.sum().backward()
    return Work(
        images_forward=forward_only + trained,
        images_backward=trained,
        flops=forward_only * forward + trained * counter.get_total_flops() + head_flops,
    )
