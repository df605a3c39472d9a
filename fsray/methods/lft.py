"""Learning the feature-wise transformation: one iteration of Tseng et al.'s Algorithm 1."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fsray.models.weights import call_with, learned_parameters

Classify = Callable[[Tensor, Tensor], Tensor]


def look_ahead(
    learner: nn.Module, seen_loss: Tensor, inner_lr: float
) -> tuple[list[Tensor], Classify]:
    """The gradient of a pseudo-seen loss, and the learner as it would be after a plain step.

    That learner's outputs are differentiable through the step, and so with respect to the θ that
    perturbed the pseudo-seen episode. `learner` itself does not change.
    """
    weights = learned_parameters(learner)
    gradients = torch.autograd.grad(seen_loss, list(weights.values()), create_graph=True)
    stepped = {
        name: weight - inner_lr * gradient
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
    }
    return [gradient.detach() for gradient in gradients], partial(call_with, learner, stepped)
