"""What the trainers have in common: epochs that can be resumed."""

from abc import ABC, abstractmethod
from collections import defaultdict

import torch
from torch import Tensor, nn

# By name, a value for each step. They stay on the device, so that no step waits for it.
Steps = dict[str, Tensor]


class Trainer(ABC):
    """Trains `model` in place. Each epoch has its own streams, so any epoch can be resumed."""

    model: nn.Module
    optimiser: torch.optim.Optimizer
    seed: int

    @abstractmethod
    def run_epoch(self, epoch: int) -> Steps:
        """Gives `train_loss`, and whatever else is worth a curve."""

    def state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, moments in self.optimiser.state_dict()["state"].items():
            state |= {f"optimiser/{index}/{name}": tensor for name, tensor in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        parameters = [each for group in self.optimiser.param_groups for each in group["params"]]
        weights: dict[str, Tensor] = {}
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for path, tensor in state.items():
            match path.split("/"):
                case ["model", name]:
                    weights[name] = tensor
                case [_, index, name]:
                    # In its parameter's memory layout, which fused updates need.
                    like = parameters[int(index)]
                    laid_out = torch.empty_like(like).copy_(tensor) if tensor.ndim else tensor
                    moments[int(index)][name] = laid_out
        self.model.load_state_dict(weights)
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})

    def set_lr(self, lr: float) -> None:
        for group in self.optimiser.param_groups:
            group["lr"] = lr

    def descend(self, loss: Tensor) -> None:
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()


def fused_adam(parameters: list[Tensor], lr: float, weight_decay: float = 0) -> torch.optim.Adam:
    """One pass over the weights for each step. Gradients must be laid out as their weights are."""
    fused = not parameters[0].is_meta
    return torch.optim.Adam(parameters, lr, weight_decay=weight_decay, fused=fused)


def stack_steps(steps: list[Steps]) -> Steps:
    return {name: torch.stack([step[name].detach() for step in steps]) for name in steps[0]}


def percent_correct(logits: Tensor, labels: Tensor) -> Tensor:
    return 100 * (logits.argmax(dim=-1) == labels).float().mean()
