"""Image files: their digests, and their pixels as a viewer would show them."""

import hashlib
import io
import json
import os
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fsray.data.dataset import Item

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in ("avif", "bmp", "gif", "jfif", "jpeg", "jpg", "pbm", "pgm", "png", "ppm")
) | {".tif", ".tiff", ".webp"}


@dataclass(frozen=True)
class ImageFile(Item):
    """`name` is the file's path."""

    def read(self) -> Image.Image:
        content = Path(self.name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise ValueError("the file changed while fsray was reading the data set")
        try:
            image: Image.Image = Image.open(io.BytesIO(content))
            if (image.format, image.mode) == ("PPM", "I"):  # Pillow's mode for 16-bit Netpbm
                image = image.convert("I;16")
            return _to_rgb(ImageOps.exif_transpose(image))
        except UnidentifiedImageError:
            raise ValueError("not an image") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips deep images to white and drops transparency.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no known range; save the image with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def file_digests(paths: Sequence[Path], cache: Path | None) -> list[str]:
    """The SHA-256 of each file. With a cache, files are read again only if any has changed."""
    entry = cache / f"{_fingerprint(paths)}.json" if cache else None
    if entry and entry.exists():
        try:
            remembered: list[str] = json.loads(entry.read_bytes())
            return remembered
        except ValueError:
            pass
    with ThreadPoolExecutor() as threads:
        digests = list(threads.map(_digest, paths))
    if entry:
        entry.parent.mkdir(parents=True, exist_ok=True)
        draft = entry.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(digests))
        draft.replace(entry)
    return digests


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _fingerprint(paths: Sequence[Path]) -> str:
    fingerprint = hashlib.sha256()
    for path in paths:
        status = path.stat()
        # The change time catches tools that put the modification time back.
        facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        fingerprint.update(os.fsencode(f"{path}{facts}"))
    return fingerprint.hexdigest()
