import errno
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CPU,
    fsray_command,
    plan_for,
    read,
    run_without_ray,
    write_classes,
    write_image,
)
from PIL import Image
from torchvision import transforms

from fsray import InputError
from fsray.engine.execute import Order, execute
from fsray.fewshot.data import decode, images, parallel
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.health import inspect, scan
from fsray.fewshot.data.own_dataset import own_items
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.results.record import FewShotHeading
from fsray.fewshot.stages import job
from fsray.results.outline import outline_of
from fsray.running.collect import Collector
from fsray.store.store import Store

GREY = (90, 90, 90)


def saved(image, format, **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def filled(value, dtype):
    return Image.fromarray(np.full((4, 4), value, dtype))


def first_image(pets, content):
    (pets / "class0" / "00.png").write_bytes(content)
    return inspect(read(pets).items[0])


@pytest.mark.parametrize(
    ("content", "pixel"),
    [
        (saved(Image.new("1", (4, 4), 1), "PNG"), (255, 255, 255)),
        (saved(filled(90, np.uint8), "JPEG"), GREY),
        (saved(filled(90 * 257, np.uint16), "PNG"), GREY),
        (saved(filled(90 * 257, ">u2"), "TIFF"), GREY),
        (saved(filled(90 * 257, np.int32), "TIFF"), GREY),
        (saved(filled(90 / 255, np.float32), "TIFF"), GREY),
        (saved(filled(90 * 257, np.uint16), "TIFF", tiffinfo={262: 0}), (165, 165, 165)),
        (b"P5 1 1 65535\n" + (90 * 257).to_bytes(2), GREY),
        (saved(Image.new("LA", (4, 4), (90, 255)), "PNG"), GREY),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (saved(Image.new("RGB", (4, 4), "red").convert("P"), "GIF"), (255, 0, 0)),
        (saved(Image.new("RGB", (4, 4), "red").convert("CMYK"), "TIFF"), (255, 0, 0)),
        (saved(Image.new("RGB", (4, 4), GREY), "WEBP", lossless=True), GREY),
    ],
    ids=lambda value: None if isinstance(value, tuple) else "file",
)
def test_pixels_read_as_a_viewer_shows_them_whatever_the_extension(pets, content, pixel):
    assert first_image(pets, content)[0].getpixel((0, 0)) == pixel


def test_the_orientation_tag_is_applied(pets):
    tags = Image.Exif()
    tags[0x0112] = 6
    assert first_image(pets, saved(Image.new("RGB", (8, 4)), "JPEG", exif=tags))[0].size == (4, 8)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (saved(Image.effect_mandelbrot((64, 64), (-2, -2, 2, 2), 9), "JPEG")[:-99], "truncated"),
        (saved(filled(300, np.float32), "TIFF"), "not within 0 to 1"),
        (
            saved(filled(1, np.uint8), "TIFF", save_all=True, append_images=[filled(2, np.uint8)]),
            "pages",
        ),
        (b"P5 1 100001 255\n", "longer than the limit of 100,000"),
        (b"P5 17000 17000 255\n", f"limit of {images.MAX_PIXELS:,}"),
        (b"P5 90000 90000 255\n", f"limit of {images.MAX_PIXELS:,}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_cannot_be_read_rightly_says_why(pets, content, problem):
    assert problem in first_image(pets, content)[1].problem


def test_an_image_that_changes_after_planning_is_not_stored_under_the_old_key(pets):
    dataset = read(pets)
    write_image(pets / "class0" / "00.png")
    assert "changed while" in inspect(dataset.items[0])[1].problem


def test_skipping_an_unreadable_image_is_explicit_and_equals_removing_it(data, tmp_path):
    target = write_classes(tmp_path / "torn", classes=4, images=12, seed=7)
    whole = plan_for(data, tmp_path, {"target": target}).cells[0].node.key
    torn = target / "class1" / "03.png"
    torn.write_bytes(torn.read_bytes()[:200])
    with pytest.raises(InputError, match=r"class1/03.png .*skip_unreadable=true"):
        run_without_ray(data, tmp_path, {"target": target})

    skipping = run_without_ray(data, tmp_path, {"target": target, "skip_unreadable": True})
    assert "class1/03.png" in skipping.warnings[0]
    torn.unlink()
    assert (
        whole
        != skipping.cells[0].node.key
        == plan_for(data, tmp_path, {"target": target}).cells[0].node.key
    )


def test_decoding_resumes_and_processes_give_what_threads_give(data, tmp_path, monkeypatch):
    node = next(iter(plan_for(data, tmp_path).nodes.values()))
    whole, store = (
        execute(Order.of(node), Store(tmp_path / "whole"), CPU),
        Store(tmp_path / "broken"),
    )
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(decode, "_MOST_IMAGES_IN_A_BLOCK", 18)

    def stop_halfway(share):
        if share == 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(node), store, CPU, progress=stop_halfway)
    monkeypatch.setattr(parallel, "_BLOCKS_WORTH_PROCESSES", 1)
    shares = []
    resumed = execute(Order.of(node), store, CPU, progress=shares.append)
    assert shares == [0, 0.75, 1]
    assert (resumed.content, resumed.manifest.facts) == (whole.content, whole.manifest.facts)
    assert len(ImageBank.open(resumed.folder, CPU)) == 72


def raising(error):
    def read_bytes(_path):
        raise error

    return read_bytes


@pytest.mark.parametrize(
    "trouble",
    [raising(OSError(errno.EIO, "I/O error")), raising(MemoryError()), lambda _: b"half-copied"],
    ids=["disk", "memory", "being written"],
)
def test_only_a_fault_of_the_content_is_remembered(pets, tmp_path, monkeypatch, trouble):
    (pets / "class0" / "00.png").write_bytes(b"<html>")
    dataset, workspace = read(pets), Workspace(tmp_path / "cache")

    def problems(read_bytes):
        monkeypatch.setattr(Path, "read_bytes", read_bytes)
        return [finding.problem for finding in scan(dataset, workspace)]

    sound = Path.read_bytes
    assert all(problems(trouble))
    assert problems(sound) == ["not an image", *[""] * 5]
    assert problems(trouble) == ["not an image", *[""] * 5]


def test_a_file_past_the_limit_is_not_read(pets):
    os.truncate(pets / "class0" / "00.png", images.MAX_FILE_BYTES + 1)
    assert inspect(read(pets).items[0])[1].problem == "larger than the limit of 3 GB"


def square_of(pets, pixels, side):
    Image.fromarray(pixels).save(pets / "class0" / "00.png")
    list(decode.decode(read(pets).items[:1], side, pets.parent / "pixels.npy", aspect="keep"))
    return np.load(pets.parent / "pixels.npy")[0].astype(int)


@pytest.mark.parametrize("shape", [(1, 3001), (3000, 1), (7, 1500), (1501, 7), (50, 6000)])
def test_a_strip_keeps_its_aspect_as_in_torchvision(pets, shape):
    pixels = np.random.RandomState(0).randint(256, size=(*shape, 3), dtype=np.uint8)
    expected = transforms.CenterCrop(18)(transforms.Resize(18)(Image.fromarray(pixels)))
    assert np.abs(square_of(pets, pixels, 18) - np.asarray(expected)).max() <= 1


def test_a_strip_is_cropped_before_it_is_enlarged(pets):
    pixels = np.zeros((1, 30_001), np.uint8)
    pixels[:, 14_999:15_002] = 90
    allocated = Image.core.get_stats()["allocated_blocks"]
    assert (square_of(pets, pixels, 64) == 90).all()
    # Pillow takes memory in blocks of up to 16 MB. Enlarged whole, this would need 30 more.
    assert Image.core.get_stats()["allocated_blocks"] - allocated < 20


def test_a_check_and_a_study_name_strips(data, tmp_path):
    target = write_classes(tmp_path / "thin", classes=4, images=12)
    write_image(target / "class0" / "00.png", size=(30_000, 1))
    result = fsray_command("data", "check", target, "--out", tmp_path / "out", "--json")
    assert json.loads(result.stdout)["problems"] == [
        f"Over 100 times as long as wide: {target}/class0/00.png (30,000 × 1)"
    ]
    plan = run_without_ray(data, tmp_path, {"source": "none", "target": target})
    outline = outline_of(plan, FewShotHeading("thin", "tiny", "", ""))
    (warning,) = Collector(outline, Store(tmp_path), lambda _: False, {}).warnings()
    assert "1 image is a thin strip" in warning


def test_an_image_from_a_function_has_the_same_limits():
    with pytest.raises(InputError, match="Image 0 has a side longer than the limit of 100,000"):
        own_items([(np.zeros((100_001, 1), np.uint8), "thread")], list)
