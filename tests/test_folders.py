import os
import shutil

import numpy as np
import pytest
from helpers import write_classes
from PIL import Image

from fsray import InputError
from fsray.data.bank import decode
from fsray.data.catalog import open_dataset


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "pets", classes=3, images=2)


def read(root, cache=None):
    return open_dataset(root.name, root.parent, cache)


def write_splits(root, **splits):
    (root / "splits").mkdir(exist_ok=True)
    for name, text in splits.items():
        (root / "splits" / f"{name}.txt").write_bytes(text.encode())


def test_images_are_ordered_by_class_and_file_name(root):
    dataset = read(root)
    assert dataset.classes == ["class0", "class1", "class2"]
    assert dataset.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert [item.name[-6:] for item in dataset.items] == ["00.png", "01.png"] * 3


def test_a_wrapped_and_littered_copy_is_the_same_data_set(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy" / "2750")
    for litter in ("class0/.DS_Store", "class0/._00.png", "class1/Thumbs.db", "README.txt"):
        (copy / litter).touch()
    for folder in (copy / ".ipynb_checkpoints", copy.parent / "__MACOSX"):
        folder.mkdir()
    (copy / "class2" / "01.png").rename(copy / "class2" / "01.JPG")
    assert (read(copy.parent).digest, read(copy.parent).warnings) == (read(root).digest, ())


def test_what_is_left_out_is_named(root):
    (root / "class0" / "scan.dcm").touch()
    (root / "empty").mkdir()
    assert read(root).warnings == ("pets: left out class0/scan.dcm, empty/ (no images).",)


def test_a_change_of_pixels_or_labels_changes_the_digest_despite_the_cache(root, tmp_path):
    cache, path = tmp_path / "cache", root / "class0" / "00.bmp"
    Image.new("RGB", (8, 8), "red").save(path)
    digests = {read(root, cache).digest, read(root, cache).digest}
    assert len(digests) == 1

    before = path.stat()
    Image.new("RGB", (8, 8), "blue").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    digests.add(read(root, cache).digest)
    (root / "class0" / "01.png").rename(root / "class1" / "0.png")  # the same order of images
    digests.add(read(root, cache).digest)
    assert len(digests) == 3


def test_split_files_as_editors_save_them(root):
    write_splits(root, train="\ufeffclass0\r\n\r\n class2 \r\n", test="class1")
    dataset = read(root)
    assert dataset.split("train").classes == ["class0", "class2"]
    assert dataset.split("train").labels.tolist() == [0, 0, 1, 1]
    assert dataset.split("test").classes == ["class1"]


def test_split_folders_with_their_own_classes(root):
    for label, split in enumerate(("train", "val", "test")):
        (root / split).mkdir()
        (root / f"class{label}").rename(root / split / f"class{label}")
    assert read(root).splits == {"train": ["class0"], "val": ["class1"], "test": ["class2"]}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: write_splits(root, train="class0\nclas1"), "'clas1'. Did you mean 'class1'"),
        (lambda root: write_splits(root, train="class0", test="class0"), "share classes"),
        (lambda root: write_splits(root, base="class0"), "none of train.txt"),
        (lambda root: (root / "class9" / "more").mkdir(parents=True), "further folders"),
        (lambda root: (root / "loose.png").touch(), "classes are unclear"),
        (lambda root: (root / "class0" / "x.png").symlink_to("gone"), "Cannot read .*x.png"),
        (lambda root: [shutil.rmtree(folder) for folder in list(root.iterdir())], "No images"),
    ],
)
def test_an_unclear_layout_is_refused(root, spoil, message):
    spoil(root)
    with pytest.raises(InputError, match=message):
        read(root)


def test_train_and_test_folders_of_the_same_classes_are_not_taken_for_a_class_split(tmp_path):
    for split in ("train", "test"):
        write_classes(tmp_path / "pets" / split, classes=2, images=1)
    with pytest.raises(InputError, match="Point at one of these folders"):
        read(tmp_path / "pets")


def test_unreadable_images_are_all_named(root, tmp_path):
    path = root / "class0" / "half.jpg"
    Image.open(root / "class0" / "00.png").save(path)
    path.write_bytes(path.read_bytes()[:-100])
    (root / "class1" / "page.png").write_text("<html>")
    with pytest.raises(InputError, match=r"half.jpg .*truncated.*page.png \(not an image\)"):
        decode(read(root), 8, tmp_path)


def test_an_image_that_changes_after_planning_is_not_stored_under_the_old_key(root, tmp_path):
    dataset = read(root)
    Image.new("RGB", (8, 8)).save(root / "class0" / "00.png")
    with pytest.raises(InputError, match="changed while"):
        decode(dataset, 8, tmp_path)


@pytest.mark.parametrize(
    ("image", "pixel"),
    [
        (Image.new("1", (4, 4), 1), (255, 255, 255)),
        (Image.new("L", (4, 4), 90), (90, 90, 90)),
        (Image.fromarray(np.full((4, 4), 90 * 257, np.uint16)), (90, 90, 90)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), (255, 0, 0)),
    ],
)
def test_pixels_read_as_a_viewer_shows_them(root, image, pixel):
    image.save(root / "class0" / "00.png")
    assert read(root).items[0].read().getpixel((0, 0)) == pixel


def test_16_bit_netpbm_is_scaled(root):
    (root / "class0" / "0.pgm").write_bytes(b"P5 1 1 65535\n" + (90 * 257).to_bytes(2))
    assert read(root).items[0].read().getpixel((0, 0)) == (90, 90, 90)


def test_the_orientation_tag_is_applied(root):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.new("RGB", (8, 4)).save(root / "class0" / "00.png", exif=tags)
    assert read(root).items[0].read().size == (4, 8)
