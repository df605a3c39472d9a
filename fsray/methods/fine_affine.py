"""Fine-Affine (Yazdanpanah et al., 2022): γ and β are fitted with each episode's linear head.

The authors released no code for it. This is their full fine-tuning recipe with only γ and β
unfrozen. Many episodes go through the shared convolutions in one pass, each with its own γ and β.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray.config.settings import FineAffine, Head
from fsray.methods.linear_head import HeadDraws, head_logits
from fsray.models.encoder import Encoder
from fsray.models.norms import norm_layers
from fsray.models.precision import unrounded


class EpisodeNorm(nn.Module):
    """One copy of a norm layer for each episode, over maps [episodes × batch, channels, h, w]."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: nn.BatchNorm2d, episodes: int) -> None:
        super().__init__()
        copies = {name: state.repeat(episodes, 1) for name, state in layer.state_dict().items()}
        self.register_buffer("running_mean", copies["running_mean"])
        self.register_buffer("running_var", copies["running_var"])
        self.weight = nn.Parameter(copies.get("weight", torch.ones_like(self.running_mean)))
        self.bias = nn.Parameter(copies.get("bias", torch.zeros_like(self.running_mean)))
        self.eps, self.momentum = layer.eps, layer.momentum or 0.1
        self.activation = getattr(layer, "act", nn.Identity())  # timm fuses it into the norm

    def forward(self, maps: Tensor) -> Tensor:
        episodes = len(self.weight)
        mean, variance = self.running_mean, self.running_var
        if self.training:
            pixels = unrounded(maps).permute(0, 2, 3, 1).reshape(episodes, -1, maps.shape[1])
            variance, mean = torch.var_mean(pixels, dim=1, correction=0)
            unbiased = variance.detach() * pixels.shape[1] / (pixels.shape[1] - 1)
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(unbiased, self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        # For each image, so that the result is no view and a ReLU can work on it in place.
        scale, shift = (
            each[:, None].expand(-1, len(maps) // episodes, -1).reshape(len(maps), -1, 1, 1)
            for each in (scale, shift)
        )
        activated: Tensor = self.activation(torch.addcmul(shift, maps, scale))
        return activated


def fine_affine_logits(
    encoder: Encoder,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    draws: HeadDraws,
    head: Head,
    settings: FineAffine,
) -> Tensor:
    """Query logits [episodes, queries, ways] from images [episodes, images, 3, side, side].

    Every episode starts from `encoder`, which is left as it is. Queries always meet running
    statistics, so they do not influence each other.
    """
    episodes = len(support)
    network = copy.deepcopy(encoder).requires_grad_(False)
    norms = {name: EpisodeNorm(layer, episodes) for name, layer in norm_layers(network).items()}
    for name, norm in norms.items():
        network.set_submodule(name, norm)
    weights = draws.weights.to(support.dtype, copy=True).requires_grad_()

    def logits(images: Tensor) -> Tensor:
        batch = images.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        return head_logits(weights, network(batch).unflatten(0, images.shape[:2]))

    affines = [parameter for parameter in network.parameters() if parameter.requires_grad]
    head_options = head.model_dump(include={"lr", "momentum", "dampening", "weight_decay"})
    optimiser = torch.optim.SGD(
        [{"params": [weights], **head_options}, {"params": affines, "lr": settings.lr}],
        foreach=True,
    )

    network.eval()
    for norm in norms.values():
        norm.training = settings.statistics == "support"
    episode = torch.arange(episodes, device=support.device)[:, None]
    for batch in draws.batches(head.batch_size):
        # Episodes share no parameter, so the sum of their losses gives each its own gradient.
        total = F.cross_entropy(logits(support[episode, batch]).mT, labels[batch], reduction="sum")
        optimiser.zero_grad()
        (total / batch.shape[1]).backward()
        optimiser.step()

    network.eval()
    with torch.no_grad():
        return torch.cat([logits(part) for part in query.split(head.batch_size, dim=1)], dim=1)
