"""Pixels that use only some of a 16-bit file's bits."""

import io
import struct
import zlib

import numpy as np
import pytest
from helpers import read
from PIL import Image

from fsray import InputError
from fsray.fewshot.data.images import as_shown
from fsray.fewshot.data.own_dataset import own_items
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.labelling.new_images import NewImages
from fsray.fewshot.stages.intake import Images


def ramp(brightest):
    return Image.fromarray(np.linspace(0, brightest, 256).round().astype(np.uint16)[None])


def write_ramps(root, *brightest, suffix="png"):
    (root / "scan").mkdir(parents=True)
    for number, each in enumerate(brightest):
        ramp(each).save(root / "scan" / f"{number}.{suffix}")
    return root


def greys(image):
    return np.asarray(image)[0, :, 0].tolist()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_all_images_are_scaled_by_the_depth_of_their_data_set(tmp_path, bits, suffix):
    white = 2**bits - 1
    bright, dark = read(write_ramps(tmp_path / "set", white, white / 5, suffix=suffix)).items
    assert greys(bright.read()) == greys(as_shown(bright.encoded())) == list(range(256))
    assert max(greys(dark.read())) == 51
    # Results from pixels that were scaled otherwise must not be served.
    assert (bright.digest == bright.content) == (bits == 16)


def test_images_from_a_function_are_scaled_alike():
    bright, dark = own_items([(ramp(4095), "a"), (ramp(819), "b")], list)
    assert (greys(bright.read()), max(greys(dark.read()))) == (list(range(256)), 51)


@pytest.mark.parametrize(
    ("labelled", "options", "new", "grey"),
    [
        (4095, "", 819, 51),
        (65535, "", 4095, 16),
        (None, "", 4095, 255),
        (None, "#bits=12", 819, 51),
    ],
)
def test_new_images_take_the_labelled_ones_depth_or_else_their_own(
    tmp_path, labelled, options, new, grey
):
    root = write_ramps(tmp_path / "set", labelled or 255)
    if not labelled:
        Image.new("L", (4, 4)).save(root / "scan" / "0.png")
    like = Images(content="", side=256, dataset=read(tmp_path / f"set{options}"))
    images = NewImages.at(write_ramps(tmp_path / "new", new))
    (decoded,) = images.decoded(like, Workspace(tmp_path / "cache"))
    assert decoded.pixels.max() == grey


def test_mixed_depths_are_refused_until_one_is_given(tmp_path):
    root = write_ramps(tmp_path / "set", 4095, 4095, 65535)
    with pytest.raises(InputError, match=r"0\.png.*#bits=N"):
        read(root)
    assert max(greys(read(tmp_path / "set#bits=16").items[0].read())) == 16
    first, _, too_bright = read(tmp_path / "set#bits=12").items
    assert greys(first.read()) == list(range(256))
    with pytest.raises(ValueError, match="not within 0 to 4095"):
        too_bright.read()


def colour_png(value):
    """One pixel of 16-bit colour, which Pillow cannot write."""
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    row = zlib.compress(struct.pack(">B3H", 0, value, 0, 0))
    for chunk in (b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), b"IDAT" + row, b"IEND"):
        file.write(struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)))
    return file.getvalue()


def test_deep_colour_is_refused_if_it_leaves_its_upper_bits_unused(tmp_path):
    (folder := tmp_path / "set" / "slide").mkdir(parents=True)
    (folder / "1.png").write_bytes(colour_png(4095))
    with pytest.raises(InputError, match="uses 12 bits"):
        read(tmp_path / "set")
    (folder / "1.png").write_bytes(colour_png(65535))
    assert read(tmp_path / "set").items[0].read().getpixel((0, 0)) == (255, 0, 0)
