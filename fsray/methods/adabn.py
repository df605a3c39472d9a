"""AdaBN (Li et al., 2016) as the affines paper uses it: new statistics, the same weights."""

import torch

from fsray.config.settings import AdaBN
from fsray.data.augment import Augmenter
from fsray.data.bank import ImageBank
from fsray.data.dataset import Indices
from fsray.data.sampling import full_batches
from fsray.models.encoder import Encoder
from fsray.models.norms import use_batch_statistics
from fsray.streams import stream

VIEWS = 2


@torch.no_grad()
def adapt_statistics(
    encoder: Encoder,
    bank: ImageBank,
    unlabelled: Indices,
    augment: Augmenter,
    settings: AdaBN,
    seed: int,
    epoch: int,
) -> int:
    """One epoch that moves the running statistics, in place. Returns the images passed.

    Each batch passes twice, as two augmented views. Statistics go on from where they are.
    """
    batches = full_batches(unlabelled, settings.batch_size, stream(seed, "adabn order", epoch))
    views = stream(seed, "adabn augmentation", epoch)
    use_batch_statistics(encoder)
    for batch in batches:
        for _ in range(VIEWS):
            encoder(augment(bank, batch, views))
    encoder.eval()
    return VIEWS * batches.size
