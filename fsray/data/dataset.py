"""A data set before it is decoded: labelled images, wherever they come from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Item(ABC):
    """One labelled image."""

    label: str
    name: str  # says where the image is, in messages
    digest: str  # of everything that its pixels depend on

    @abstractmethod
    def read(self) -> Image.Image:
        """The image in RGB."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """The order of the items matters: the 20/80 split and the episodes index into it."""

    name: str
    location: str
    items: tuple[Item, ...]
    splits: Mapping[str, Collection[str]] = field(default_factory=dict)  # class names
    warnings: tuple[str, ...] = ()  # what the reader left out

    @cached_property
    def classes(self) -> list[str]:
        return sorted({item.label for item in self.items})

    @cached_property
    def labels(self) -> Indices:
        index = {name: position for position, name in enumerate(self.classes)}
        return np.array([index[item.label] for item in self.items], dtype=np.int64)

    @cached_property
    def digest(self) -> str:
        """Of content, labels and order. A moved or copied data set keeps it."""
        lines = (
            f"{label} {item.digest}\n" for label, item in zip(self.labels, self.items, strict=True)
        )
        return hashlib.sha256("".join(lines).encode()).hexdigest()

    def split(self, name: str) -> Self:
        """The images of one split's classes."""
        classes = set(self.splits[name])
        return replace(self, items=tuple(item for item in self.items if item.label in classes))
