"""Images too many to decode ahead: their files, end to end in one, and decoded for each batch."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fsray.data.dataset import Indices, Item
from fsray.data.health import Finding, inspect
from fsray.data.images import as_shown
from fsray.data.parallel import map_blocks

PACKED_FILE = "images.bin"
_INDEX_FILE = "packing.npz"
_IMAGES_IN_A_BLOCK = 64


def pack(items: Sequence[Item], path: Path, start: int) -> Iterator[list[tuple[Finding, int]]]:
    """Write the files from byte `start` on, yielding each block's findings and lengths."""
    with path.open("r+b" if start else "wb") as file:
        file.truncate(file.seek(start))
        for block in map_blocks(_encode_block, items, _IMAGES_IN_A_BLOCK):
            file.writelines(content for _, content in block)
            file.flush()
            yield [(finding, len(content)) for finding, content in block]


def write_packing(lengths: Sequence[int], side: int, folder: Path) -> None:
    np.savez(folder / _INDEX_FILE, offsets=np.cumsum([0, *lengths]), side=side)


def _encode_block(items: Sequence[Item]) -> list[tuple[Finding, bytes]]:
    files = [_Encoded(item.label, item.name, item.digest, item) for item in items]
    findings = [inspect(file)[1] for file in files]
    return [
        (finding, b"" if finding.problem else file.file)
        for finding, file in zip(findings, files, strict=True)
    ]


@dataclass(frozen=True)
class _Encoded(Item):
    """Decodes the very bytes that are packed, so that a file is read once."""

    original: Item

    @cached_property
    def file(self) -> bytes:
        return self.original.encoded()

    def read(self) -> Image.Image:
        return as_shown(self.file)


@dataclass(frozen=True)
class PackedImages:
    """Indexes like the array of decoded squares, and holds only the batch in memory."""

    path: Path
    offsets: Indices
    side: int

    @classmethod
    def open(cls, folder: Path) -> Self:
        with np.load(folder / _INDEX_FILE) as index:
            return cls(folder / PACKED_FILE, index["offsets"], int(index["side"]))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.offsets) - 1, self.side, self.side, 3

    def __getitem__(self, indices: Indices) -> NDArray[np.uint8]:
        whole = np.tile([0, 0, self.side, self.side], (len(indices), 1))
        return self.crops(indices, whole, np.zeros(len(indices), bool), self.side)

    def crops(
        self, indices: Indices, boxes: Indices, flips: NDArray[np.bool_], size: int
    ) -> NDArray[np.uint8]:
        """[batch, size, size, 3]. A box is left, top, width and height within the square."""
        crops = np.empty((len(indices), size, size, 3), np.uint8)

        def fill(row: int) -> None:
            start, end = self.offsets[indices[row] : indices[row] + 2].tolist()
            image = as_shown(os.pread(file.fileno(), end - start, start))
            corners = np.stack([boxes[row, :2], boxes[row, :2] + boxes[row, 2:]])
            left, top, right, bottom = (corners * image.size / self.side).ravel().tolist()
            crop = image.resize((size, size), Image.Resampling.BILINEAR, (left, top, right, bottom))
            crops[row] = np.asarray(crop)[:, ::-1] if flips[row] else np.asarray(crop)

        # Pillow decodes and resizes outside the interpreter's lock, so threads are enough.
        with self.path.open("rb") as file, ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(fill, range(len(indices))))
        return crops
