"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI), at 8 px."""

import hashlib
from dataclasses import dataclass
from importlib import metadata

import numpy as np
from PIL import Image

from fsray.fewshot.data.dataset import Dataset, Item

_SIDE = 8
_DARKEST_INK = 16


@dataclass(frozen=True)
class Digit(Item):
    pixels: bytes

    def read(self) -> Image.Image:
        return Image.frombytes("L", (_SIDE, _SIDE), self.pixels).convert("RGB")


def digit_dataset(name: str) -> Dataset:
    rows = np.loadtxt(_table(), delimiter=",", dtype=np.int64)
    images, labels = rows[:, :-1], rows[:, -1]
    items = []
    for index in np.argsort(labels, kind="stable"):
        pixels = (images[index] * 255 / _DARKEST_INK).round().astype(np.uint8).tobytes()
        digest = hashlib.sha256(pixels).hexdigest()
        items.append(Digit(str(labels[index]), f"digit {index}", digest, pixels))
    return Dataset(name, f"built-in {name}", tuple(items))


def _table() -> str:
    """The file behind `load_digits`: importing scikit-learn would add seconds to every run."""
    return str(
        metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    )
