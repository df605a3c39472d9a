"""Images decoded once into a memory-mapped uint8 array, and batches taken from it."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fsray.config.errors import InputError, first_few
from fsray.data.dataset import Dataset, Indices

# Several trials may share a card, and each needs most of its share for activations.
_RESIDENT_SHARE_OF_FREE_MEMORY = 0.2


def stored_side(image_size: int, zoom: float) -> int:
    """Images are stored at the size that evaluation resizes them to before its centre crop."""
    return int(image_size * zoom)


def decode(dataset: Dataset, side: int, folder: Path) -> Indices:
    """Write every image as a `side` × `side` square, and return the native sizes."""
    count = len(dataset.items)
    pixels = np.lib.format.open_memmap(
        folder / "pixels.npy", "w+", np.uint8, (count, side, side, 3)
    )
    native_sizes = np.zeros((count, 2), dtype=np.int64)

    def decode_one(index: int) -> str | None:
        item = dataset.items[index]
        try:
            image = item.read()
        except Exception as error:  # Pillow's decoders raise many kinds
            return f"{item.name} ({error})"
        native_sizes[index] = image.size
        pixels[index] = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
        return None

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        unreadable = [problem for problem in threads.map(decode_one, range(count)) if problem]
    if unreadable:
        raise InputError(
            f"Unreadable images in {dataset.name}: {first_few(unreadable)}. Mend or remove them."
        )
    pixels.flush()
    np.save(folder / "labels.npy", dataset.labels)
    np.save(folder / "native_sizes.npy", native_sizes)
    return native_sizes


@dataclass(frozen=True)
class ImageBank:
    pixels: NDArray[np.uint8] | Tensor  # [images, side, side, 3]; a tensor if on the device
    labels: Indices
    native_sizes: Indices  # [images, 2]: width and height
    device: torch.device

    @classmethod
    def open(cls, folder: Path, device: torch.device) -> Self:
        pixels = np.load(folder / "pixels.npy", mmap_mode="c")
        if device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            if pixels.nbytes < free * _RESIDENT_SHARE_OF_FREE_MEMORY:
                pixels = torch.from_numpy(pixels).to(device)
        return cls(
            pixels, np.load(folder / "labels.npy"), np.load(folder / "native_sizes.npy"), device
        )

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Indices) -> Tensor:
        """The stored images in [0, 1], as [batch, 3, side, side] in channels-last layout."""
        if isinstance(self.pixels, Tensor):
            batch = self.pixels[torch.from_numpy(indices).to(self.device)]
        else:
            batch = torch.from_numpy(self.pixels[indices]).to(self.device)
        return batch.permute(0, 3, 1, 2) / 255

    def centre_crops(self, indices: Indices, size: int) -> Tensor:
        """The view that evaluation sees."""
        start = centre_offset(self.pixels.shape[1], size)
        return self.take(indices)[:, :, start : start + size, start : start + size]


def centre_offset(side: int, size: int) -> int:
    return round((side - size) / 2)  # rounds as torchvision's centre crop does
