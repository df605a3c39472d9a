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
    first = encode(bank.centre_crops(indices[:step], size))
    # Filled in place, since a pool's maps can take gigabytes.
    encoded = first.new_empty(len(indices), *first.shape[1:])
    encoded[:step] = first
    for start in range(step, len(indices), step):
        batch = bank.centre_crops(indices[start : start + step], size)
        encoded[start : start + step] = encode(batch)
    return encoded
