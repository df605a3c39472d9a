"""Base training: cross-entropy over the source classes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fsray.config.settings import Train
from fsray.data.augment import Augmenter
from fsray.data.bank import ImageBank
from fsray.data.sampling import full_batches
from fsray.host.device import upload
from fsray.methods.features import extract_features
from fsray.methods.trainer import Steps, Trainer, fused_adam, percent_correct, stack_steps
from fsray.models.classifiers import initial_classifier
from fsray.models.encoder import Encoder
from fsray.models.norms import freeze_disabled_affines
from fsray.models.precision import computing_in
from fsray.models.weights import learned_parameters
from fsray.streams import stream

_MOMENTUM = 0.9
_DECAY = 0.1


class SupervisedTrainer(Trainer):
    def __init__(
        self,
        encoder: Encoder,
        bank: ImageBank,
        augment: Augmenter,
        settings: Train,
        norm: str,
        seed: int,
        cosine: bool = False,
    ) -> None:
        self.encoder, self.bank, self.augment = encoder, bank, augment
        self.settings, self.seed = settings, seed
        freeze_disabled_affines(encoder, norm)
        features, classes = encoder.feature_size(augment.size), int(bank.labels.max()) + 1
        self.classifier = initial_classifier(features, classes, seed, cosine)
        self.model = nn.Sequential(encoder.on(bank.device), self.classifier.to(bank.device))
        self.optimiser = _optimiser(list(learned_parameters(self.model).values()), settings)

    def run_epoch(self, epoch: int) -> Steps:
        settings, device = self.settings, self.bank.device
        if settings.decay_every:
            self.set_lr(settings.lr * _DECAY ** (epoch // settings.decay_every))
        order = stream(self.seed, "data order", epoch)
        views = stream(self.seed, "augmentation", epoch)
        batches = full_batches(np.arange(len(self.bank)), settings.batch_size, order)
        all_labels = upload(self.bank.labels[batches], device)
        steps = []
        self.model.train()
        for batch, labels in zip(batches, all_labels, strict=True):
            logits = self._logits(self.augment(self.bank, batch, views))
            loss = F.cross_entropy(logits, labels)
            self.descend(loss)
            accuracy = percent_correct(logits, labels)
            steps.append({"train_loss": loss.detach(), "train_accuracy": accuracy})
        self.model.eval()
        return stack_steps(steps)

    @torch.no_grad()
    def accuracy_on(self, bank: ImageBank) -> float:
        """Top-1, in percent, on other images of the same classes."""
        features = extract_features(self.encoder, bank, np.arange(len(bank)), self.augment.size)
        labels = torch.from_numpy(bank.labels).to(bank.device)
        return percent_correct(self.classifier(features), labels).item()

    def _logits(self, images: torch.Tensor) -> torch.Tensor:
        with computing_in(self.settings.precision, images.device):
            logits: torch.Tensor = self.model(images)
        return logits.to(images.dtype)


def _optimiser(parameters: list[torch.Tensor], settings: Train) -> torch.optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    if settings.optimiser == "sgd":
        return torch.optim.SGD(parameters, lr, _MOMENTUM, weight_decay=decay, foreach=True)
    return fused_adam(parameters, lr, decay)
