"""Base training: cross-entropy over the source classes, with Adam and no schedule."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray.config.settings import Norm, Train
from fsray.config.streams import stream
from fsray.data.augment import Augmenter
from fsray.data.bank import ImageBank
from fsray.data.sampling import full_batches
from fsray.models.encoder import Encoder, default_uniform
from fsray.models.norms import freeze_disabled_affines


class SupervisedTrainer:
    """Trains `encoder` in place. Each epoch has its own streams, so any epoch can be resumed."""

    def __init__(
        self,
        encoder: Encoder,
        bank: ImageBank,
        augment: Augmenter,
        settings: Train,
        norm: Norm,
        seed: int,
    ) -> None:
        self.bank, self.augment, self.settings, self.seed = bank, augment, settings, seed
        freeze_disabled_affines(encoder, norm)
        classes = int(bank.labels.max()) + 1
        self.classifier = _classifier(encoder.feature_size(augment.size), classes, seed)
        self.model = nn.Sequential(encoder.on(bank.device), self.classifier.to(bank.device))
        learned = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.Adam(learned, lr=settings.lr, foreach=True)

    def run_epoch(self, epoch: int) -> tuple[Tensor, Tensor]:
        """The loss and accuracy of each step. They stay on the device, so no step waits for it."""
        order = stream(self.seed, "data order", epoch)
        views = stream(self.seed, "augmentation", epoch)
        losses, accuracies = [], []
        self.model.train()
        for batch in full_batches(np.arange(len(self.bank)), self.settings.batch_size, order):
            labels = torch.from_numpy(self.bank.labels[batch]).to(self.bank.device)
            logits = self.model(self.augment(self.bank, batch, views))
            loss = F.cross_entropy(logits, labels)
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
            losses.append(loss.detach())
            accuracies.append((logits.argmax(dim=1) == labels).float().mean())
        self.model.eval()
        return torch.stack(losses), torch.stack(accuracies)

    def state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, moments in self.optimiser.state_dict()["state"].items():
            state |= {f"adam/{index}/{name}": tensor for name, tensor in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        weights: dict[str, Tensor] = {}
        moments: dict[int, dict[str, Tensor]] = {}
        for path, tensor in state.items():
            match path.split("/"):
                case ["model", name]:
                    weights[name] = tensor
                case ["adam", index, name]:
                    # In its parameter's memory layout, which fused CUDA updates need.
                    like = self.optimiser.param_groups[0]["params"][int(index)]
                    laid_out = torch.empty_like(like).copy_(tensor) if tensor.ndim else tensor
                    moments.setdefault(int(index), {})[name] = laid_out
        self.model.load_state_dict(weights)
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})


@torch.no_grad()
def _classifier(features: int, classes: int, seed: int) -> nn.Linear:
    layer = nn.Linear(features, classes)
    layer.weight.copy_(default_uniform(stream(seed, "classifier"), features, layer.weight.shape))
    layer.bias.zero_()
    return layer
