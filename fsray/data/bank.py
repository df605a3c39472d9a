"""A data set's images as the store holds them, and batches taken from them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsray.data.dataset import PIXELS_FILE, Dataset, Indices
from fsray.data.packed import PACKED_FILE, PackedImages
from fsray.host.device import spare_bytes, upload

# A trial needs much of its memory for activations, and may open several data sets.
_RESIDENT_SHARE_OF_SPARE_MEMORY = 0.4


def write_index(dataset: Dataset, native_sizes: Indices, folder: Path) -> None:
    """What a bank needs besides its pixels."""
    np.save(folder / "labels.npy", dataset.labels)
    np.save(folder / "native_sizes.npy", native_sizes)
    if dataset.groups is not None:
        np.save(folder / "groups.npy", dataset.groups)


@dataclass(frozen=True)
class ImageBank:
    """Decoded once and memory-mapped, or held on the device, or decoded for each batch."""

    pixels: NDArray[np.uint8] | Tensor | PackedImages  # [images, side, side, 3]
    labels: Indices
    native_sizes: Indices  # [images, 2]: width and height
    device: torch.device
    groups: Indices | None = None
    sharing: int = 1  # the trials on the device

    @classmethod
    def open(cls, folder: Path, device: torch.device, sharing: int = 1) -> Self:
        is_packed = (folder / PACKED_FILE).exists()
        pixels = PackedImages.open(folder) if is_packed else _decoded(folder, device, sharing)
        labels, sizes = np.load(folder / "labels.npy"), np.load(folder / "native_sizes.npy")
        groups = np.load(folder / "groups.npy") if (folder / "groups.npy").exists() else None
        return cls(pixels, labels, sizes, device, groups, sharing)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Indices) -> Tensor:
        """The stored images in [0, 1], as [batch, 3, side, side] in channels-last layout."""
        return as_images(self._bytes(indices))

    def centre_crops(self, indices: Indices, size: int) -> Tensor:
        """The view that evaluation sees."""
        start = centre_offset(self.pixels.shape[1], size)
        return as_images(self._bytes(indices)[:, start : start + size, start : start + size])

    def _bytes(self, indices: Indices) -> Tensor:
        if isinstance(self.pixels, Tensor):
            return self.pixels.index_select(0, upload(indices, self.device))
        return upload(self.pixels[indices], self.device)


def _decoded(folder: Path, device: torch.device, sharing: int) -> NDArray[np.uint8] | Tensor:
    pixels: NDArray[np.uint8] = np.load(folder / PIXELS_FILE, mmap_mode="c")
    room = spare_bytes(device, sharing) if device.type == "cuda" else 0
    if pixels.nbytes < room * _RESIDENT_SHARE_OF_SPARE_MEMORY:
        with suppress(torch.OutOfMemoryError):  # another trial took the room
            return torch.from_numpy(pixels).to(device)
    return pixels


def as_images(pixels: Tensor) -> Tensor:
    """From bytes [batch, side, side, 3] to [0, 1] as [batch, 3, side, side], channels last."""
    return pixels.permute(0, 3, 1, 2) / 255


def centre_offset(side: int, size: int) -> int:
    return round((side - size) / 2)  # rounds as torchvision's centre crop does
