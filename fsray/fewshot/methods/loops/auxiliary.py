"""The auxiliary loss that the code of Tseng et al. (2020) has for LFT, and their paper has not."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.feed import Request
from fsray.fewshot.methods.loops.endless import EndlessBatches
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.models.weights import draw_weights
from fsray.host.device import upload
from fsray.streams import stream

BATCH_SIZE = 16
_DECAY, _DECAYS = 0.9, 20


def auxiliary_weight(epoch: int, epochs: int) -> float:
    return _DECAY ** (_DECAYS * epoch // epochs)


class AuxiliaryLoss:
    """The cross-entropy of a three-layer classifier of one domain's classes."""

    def __init__(self, encoder: Encoder, bank: ImageBank, augment: Augmenter, seed: int) -> None:
        self.encoder, self.bank, self.augment, self.seed = encoder, bank, augment, seed
        self.batches = EndlessBatches(np.arange(len(bank)), BATCH_SIZE, seed, "auxiliary order")
        d, classes = encoder.eval().feature_size(augment.size), bank.class_count
        layers = nn.Linear(d, d), nn.ReLU(), nn.Linear(d, d), nn.ReLU(), nn.Linear(d, classes)
        self.classifier = draw_weights(nn.Sequential(*layers), stream(seed, "auxiliary classifier"))
        self.classifier.to(encoder.mean)

    def request(self, step: int) -> tuple[Request, Tensor]:
        """For a batch's images, with their labels."""
        batch = self.batches.at(step)
        images = self.augment.request(self.bank, batch, stream(self.seed, "auxiliary views", step))
        return images, upload(self.bank.labels[batch], self.bank.device)

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        """In evaluation mode, so that it leaves the running statistics alone."""
        return F.cross_entropy(self.classifier(self.encoder.eval()(images)), labels)
