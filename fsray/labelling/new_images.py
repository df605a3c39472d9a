"""A folder of unlabelled images, decoded a part at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsray.data.dataset import Item
from fsray.data.decode import decoded_blocks
from fsray.data.images import Edit, as_shown, read_content, shared_edit
from fsray.data.layouts.tree import Tree, text
from fsray.errors import InputError, cause_of
from fsray.stages.intake import Images

_BYTES_DECODED_AT_ONCE = 2**27
_MOST_DECODED_AT_ONCE = 8192


@dataclass(frozen=True, slots=True)
class _File(Item):
    path: str
    edit: Edit

    def read(self) -> Image.Image:
        return as_shown(read_content(self.path, None), self.edit.opaque, self.edit.white)


@dataclass(frozen=True)
class Decoded:
    paths: list[str]
    pixels: NDArray[np.uint8]
    problems: dict[str, str]  # by path, for the files that are not among them


@dataclass(frozen=True)
class NewImages:
    root: Path
    names: list[str]  # below the root, in the order of their folders

    @classmethod
    def at(cls, place: Path) -> "NewImages":
        if place.is_file():
            return cls(place.parent, [place.name])
        try:
            found = Tree(place).images.items()
        except OSError as error:
            raise InputError(f"Cannot read the new images. {cause_of(error)}") from None
        if not (names := ["/".join((*folder, name)) for folder, own in found for name in own]):
            raise InputError(f"There is no image in {place}, or in the folders below it.")
        return cls(place, names)

    def decoded(self, like: Images) -> Iterator[Decoded]:
        """Prepared as the labelled images were."""
        size = min(max(_BYTES_DECODED_AT_ONCE // (3 * like.side**2), 1), _MOST_DECODED_AT_ONCE)
        edit = shared_edit(like.dataset.items if like.dataset else ())
        for start in range(0, len(self.names), size):
            names = self.names[start : start + size]
            files = [_File("", text(name), "", f"{self.root}/{name}", edit) for name in names]
            blocks = list(decoded_blocks(files, like.side, like.aspect, like.resizing))
            problems = [each.problem for _, findings in blocks for each in findings]
            pairs = list(zip(files, problems, strict=True))
            yield Decoded(
                [file.name for file, problem in pairs if not problem],
                np.concatenate([pixels for pixels, _ in blocks])[[not each for each in problems]],
                {file.name: problem for file, problem in pairs if problem},
            )
