"""Features of a frozen encoder."""

import torch
from torch import Tensor

from fsray.data.bank import ImageBank
from fsray.data.dataset import Indices
from fsray.models.encoder import Encoder


def images_per_pass(size: int, device: torch.device) -> int:
    """A CPU is fastest while activations stay in its cache; a GPU needs enough work to fill it."""
    pixels = 2**18 if device.type == "cpu" else 2**22
    return max(pixels // size**2, 8)


@torch.no_grad()
def extract_features(
    encoder: Encoder, bank: ImageBank, indices: Indices, size: int, maps: bool = False
) -> Tensor:
    """[images, d] or unpooled, in evaluation mode: no image's features depend on another image."""
    encode = encoder.eval().maps if maps else encoder.eval()
    step = images_per_pass(size, bank.device)
    batches = (indices[start : start + step] for start in range(0, len(indices), step))
    return torch.cat([encode(bank.centre_crops(batch, size)) for batch in batches])
