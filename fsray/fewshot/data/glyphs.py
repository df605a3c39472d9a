"""Data sets rendered from the fonts that matplotlib installs, so that the demo needs no download.

`glyphs` has Latin letters as its training classes and Greek and Cyrillic ones as its test
classes. The other two show those test classes in domains that training never meets.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from fsray.fewshot.data.dataset import Dataset, Item
from fsray.streams import stream

_DRAWING_VERSION = 1  # raise it with any change to the pixels
_SIDE = 32
_IMAGES_PER_CLASS = 60
# No letter that reads as a digit, and none whose two cases differ only in size.
_LATIN = "ACDEFGHJKLMNPQRTUVWXYabdefhjkmnrt"
_UNSEEN = "ΓΔΘΞΠΣΦΨΩδζλξЖЗИЛЧШЮЯ"
_FONTS = (
    *(f"DejaVuSans{face}" for face in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSansMono{face}" for face in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSerif{face}" for face in ("", "-Bold", "-Italic", "-BoldItalic")),
    *(f"STIXGeneral{face}" for face in ("", "Bol", "Italic", "BolIta")),
)

Pixels = NDArray[np.float64]
# Turns ink coverage [side, side, 1] into RGB in [0, 1].
Domain = Callable[[Pixels, np.random.RandomState], Pixels]


def _chalk(ink: Pixels, random: np.random.RandomState) -> Pixels:
    """Light grey on dark grey."""
    ground, chalk = random.uniform(0, 0.2), random.uniform(0.7, 1)
    return np.repeat(ground + ink * (chalk - ground), 3, axis=2)


def _faded(ink: Pixels, random: np.random.RandomState) -> Pixels:
    """Less contrast, on a brown ground, with sensor noise."""
    ground = np.array([0.5, 0.4, 0.2]) + random.uniform(-0.05, 0.05, 3)
    clean: Pixels = ground + ink * random.uniform(0.35, 0.5)
    return clean + random.normal(0, 0.06, clean.shape)


def _printed(ink: Pixels, random: np.random.RandomState) -> Pixels:
    """Dark, coloured ink on light paper."""
    paper, colour = random.uniform(0.8, 1, 3), random.uniform(0, 0.4, 3)
    return paper + ink * (colour - paper)


DOMAINS: dict[str, Domain] = {"glyphs": _chalk, "glyphs_faded": _faded, "glyphs_printed": _printed}


@dataclass(frozen=True)
class Glyph(Item):
    domain: str
    number: int

    def read(self) -> Image.Image:
        random = stream(ord(self.label), self.domain, self.number)
        font = font_path(_FONTS[self.number % len(_FONTS)])
        pixels = DOMAINS[self.domain](_ink(self.label, font, random), random)
        return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))


def glyph_dataset(name: str) -> Dataset:
    splits = {"train": list(_LATIN), "test": list(_UNSEEN)} if name == "glyphs" else {}
    items = tuple(
        Glyph(letter, f"{letter} {number}", _digest(name, letter, number), name, number)
        for letter in sorted(_LATIN + _UNSEEN if splits else _UNSEEN)
        for number in range(_IMAGES_PER_CLASS)
    )
    return Dataset(name, f"built-in {name}", items, splits)


def _ink(letter: str, font: Path, random: np.random.RandomState) -> Pixels:
    """The letter, turned a little, at a random size and place."""
    canvas = Image.new("L", (128, 128))
    face = ImageFont.truetype(font, 64, layout_engine=ImageFont.Layout.BASIC)
    ImageDraw.Draw(canvas).text((64, 64), letter, fill=255, font=face, anchor="mm")
    canvas = canvas.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
    canvas = canvas.crop(canvas.getbbox())

    width, height = (round(_SIDE * random.uniform(low, 0.95)) for low in (0.55, 0.75))
    corner = (random.randint(_SIDE - width + 1), random.randint(_SIDE - height + 1))
    page = Image.new("L", (_SIDE, _SIDE))
    page.paste(canvas.resize((width, height), Image.Resampling.BILINEAR), corner)
    return np.asarray(page, dtype=np.float64)[..., None] / 255


def font_path(name: str) -> Path:
    import matplotlib  # slow, and only these data sets need it

    return Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")


def _digest(domain: str, letter: str, number: int) -> str:
    return hashlib.sha256(f"{_renderer_digest()} {domain} {letter} {number}".encode()).hexdigest()


@cache
def _renderer_digest() -> str:
    """A digest of what decides the pixels, so that a key needs no drawing."""
    digest = hashlib.sha256(f"{_DRAWING_VERSION} {PIL.__version__}".encode())
    for font in _FONTS:
        digest.update(font_path(font).read_bytes())
    return digest.hexdigest()
