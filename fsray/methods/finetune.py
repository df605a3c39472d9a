"""Fine-tuning of an encoder with an episode's linear head (Guo et al., 2020), one at a time."""

import copy
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray.config.settings import FineAffine, Head
from fsray.methods.linear_head import HeadDraws, head_logits
from fsray.models.encoder import Encoder
from fsray.models.norms import use_batch_statistics

Learned = Callable[[nn.Module], Iterable[nn.Parameter]]


def tuned_logits(
    encoder: Encoder,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    draws: HeadDraws,
    head: Head,
    settings: FineAffine,
    learned: Learned,
) -> Tensor:
    """As `fine_affine_logits`, for one episode and whichever parameters are `learned`."""
    assert len(support) == 1, "episodes would share the parameters that are learned"
    network = copy.deepcopy(encoder).eval().requires_grad_(False)
    for parameter in learned(network):
        parameter.requires_grad_()
    if settings.statistics == "support":
        use_batch_statistics(network)
    return fit_with_heads(network, support, labels, query, draws, head, settings.lr)


def fit_with_heads(
    network: Encoder,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    draws: HeadDraws,
    head: Head,
    lr: float,
) -> Tensor:
    """Plain SGD on what `network` has left to learn, in step with each episode's head."""
    weights = draws.weights.to(support.dtype, copy=True).requires_grad_()

    def logits(images: Tensor) -> Tensor:
        batch = images.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        return head_logits(weights, network(batch).unflatten(0, images.shape[:2]))

    learned = [parameter for parameter in network.parameters() if parameter.requires_grad]
    head_options = head.model_dump(include={"lr", "momentum", "dampening", "weight_decay"})
    optimiser = torch.optim.SGD(
        [{"params": [weights], **head_options}, {"params": learned, "lr": lr}], foreach=True
    )
    episode = torch.arange(len(support), device=support.device)[:, None]
    for batch in draws.batches(head.batch_size):
        # Episodes share no parameter, so the sum of their losses gives each its own gradient.
        total = F.cross_entropy(logits(support[episode, batch]).mT, labels[batch], reduction="sum")
        optimiser.zero_grad()
        (total / batch.shape[1]).backward()
        optimiser.step()

    network.eval()
    with torch.no_grad():
        return torch.cat([logits(part) for part in query.split(head.batch_size, dim=1)], dim=1)
