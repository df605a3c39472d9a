"""Finds a data set by name: built in, under the data folder, or at a path."""

import os
from collections.abc import Callable
from pathlib import Path

from fsray.config.errors import InputError, nearest
from fsray.config.paths import absolute
from fsray.data.dataset import Dataset
from fsray.data.digits import digit_dataset
from fsray.data.folders import LAYOUT, read_class_folders
from fsray.data.glyphs import DOMAINS, glyph_dataset

BUILT_IN: dict[str, Callable[[str], Dataset]] = {
    "digits": digit_dataset,
    **dict.fromkeys(DOMAINS, glyph_dataset),
}


class MissingDataError(InputError):
    """A data set, or a pretrained model's weights, is not on this machine."""


def open_dataset(name: str, data: Path, cache: Path | None = None) -> Dataset:
    """A name with a slash is a path; any other is looked up under `data`, then built in."""
    is_path = Path(name).name != name or name == ".."
    folder = absolute(name if is_path else data / name)
    if os.path.isdir(folder):  # noqa: PTH112 (pathlib raises on an overlong name)
        return read_class_folders(name, folder, cache)
    if name in BUILT_IN:
        return BUILT_IN[name](name)

    advice = ""
    if not is_path:
        present = _folders(data)
        match = f"./{name}" if name in _folders(Path()) else nearest(name, [*present, *BUILT_IN])
        advice = f" Did you mean {match!r}?" if match else ""
        advice += " --data DIR or FSRAY_DATA says where data sets are."
    raise MissingDataError(
        f"Data set {name!r} not found: {folder} is not a folder. Expected there: {LAYOUT}.{advice}"
    )


def _folders(parent: Path) -> list[str]:
    return [path.name for path in parent.glob("*/")]
