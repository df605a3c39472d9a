"""What a TIFF's tags say about its further pages and its fourth band."""

import io

from PIL import Image, TiffImagePlugin

_KIND, _WIDTH, _HEIGHT = 254, 256, 257
_REDUCED_OR_MASK = 0b101
_GEO_TAGS = {33550, 33922, 34264, 34735}
_BIG_TIFF = 43


def is_tiff(content: bytes) -> bool:
    return content[:4] in TiffImagePlugin.PREFIXES


def has_one_picture(content: bytes, size: tuple[int, int]) -> bool:
    """Whether the pages after the first are only its smaller copies and masks."""
    # Seeking an image to a mask's page fails, since Pillow has no mode for it.
    tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if _BIG_TIFF in content[2:4] else 8])
    file, seen = io.BytesIO(content), set[int]()
    while (offset := tags.next) and offset not in seen:
        file.seek(offset)
        tags.load(file)
        if seen and not tags.get(_KIND, 0) & _REDUCED_OR_MASK:
            width, height = tags.get(_WIDTH, 0), tags.get(_HEIGHT, 0)
            is_to_scale = abs(width * size[1] - height * size[0]) <= max(size)
            if not (is_to_scale and 2 * width <= size[0] + 1):
                return False
        seen.add(offset)
    return True


def has_band_as_alpha(image: Image.Image) -> bool:
    """Mapping tools tag near infrared as alpha. A map's true alpha is all or nothing."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.mode in ("RGBA", "LA")
        and not _GEO_TAGS.isdisjoint(image.tag_v2)
        and any(image.getchannel("A").histogram()[1:255])
    )
