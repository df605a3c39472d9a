import os
import shutil
import unicodedata

import pytest
from helpers import read, write_image

from fsray import InputError


def write_splits(root, encoding="utf-8", **splits):
    (root / "splits").mkdir(exist_ok=True)
    for name, text in splits.items():
        (root / "splits" / f"{name}.txt").write_bytes(text.encode(encoding))


def tree(root, *paths):
    for path in paths:
        write_image(root / path)
    return read(root)


def test_images_are_ordered_by_class_and_file_name(pets):
    dataset = read(pets)
    assert dataset.classes == ["class0", "class1", "class2"]
    assert dataset.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert [item.name[-6:] for item in dataset.items] == ["00.png", "01.png"] * 3


def test_a_wrapped_linked_and_littered_copy_is_the_same_data_set(pets, tmp_path):
    copy = shutil.copytree(pets, tmp_path / "copy" / "2750")
    for litter in ("class0/.DS_Store", "class0/._00.png", "class1/Thumbs.db", "class1/notes.txt"):
        (copy / litter).touch()
    for litter in ("class0/.ipynb_checkpoints/00-checkpoint.png", "../__MACOSX/2750/class0/00.png"):
        write_image(copy / litter)
    (copy / "class2" / "00.png").rename(copy / "class2" / "00")
    (copy / "class2" / "01.png").rename(copy / "class2" / "01.JPG")
    (copy / "class1").rename(tmp_path / "elsewhere")
    (copy / "class1").symlink_to(tmp_path / "elsewhere")
    assert (read(copy.parent).digest, read(copy.parent).warnings) == (read(pets).digest, ())


@pytest.mark.parametrize(
    ("paths", "classes", "splits"),
    [
        (["a/b/cat/1.png", "a/b/dog/1.png"], ["cat", "dog"], {}),
        (["cat/images/1.png", "dog/images/1.png"], ["cat", "dog"], {}),
        (
            ["x/Train/cat/1.png", "x/valid/dog/1.png"],
            ["cat", "dog"],
            {"train": ["cat"], "val": ["dog"]},
        ),
        (["train/cat/1.png", "train/dog/1.png", "test/cat/1.png"], ["cat", "dog"], {}),
        (["cat/train/1.png", "cat/test/1.png", "dog/train/1.png"], ["cat", "dog"], {}),
        (["training_set/cat/1.png", "training_set/dog/1.png", "dev/cat/1.png"], ["cat", "dog"], {}),
        (["splits/train/cat/1.png", "splits/train/dog/1.png"], ["cat", "dog"], {}),
        (["bus/1.png", "train/1.png"], ["bus", "train"], {}),
        (
            ["train/train/1.png", "test/bus/1.png"],
            ["bus", "train"],
            {"train": ["train"], "test": ["bus"]},
        ),
        (
            [unicodedata.normalize("NFD", "crème brûlée/1.png"), "NA/1.png"],
            ["NA", "crème brûlée"],
            {},
        ),
    ],
)
def test_classes_at_any_depth_with_or_without_parts(tmp_path, paths, classes, splits):
    dataset = tree(tmp_path / "set", *paths)
    assert (dataset.classes, dataset.splits, len(dataset.items)) == (classes, splits, len(paths))


def test_classes_at_different_depths_can_be_confirmed(pets):
    write_image(pets / "Greek" / "01" / "1.png")
    assert read(pets.with_name("pets#folders=keep")).classes[:2] == ["Greek/01", "class0"]


def test_what_is_left_out_is_named(pets):
    (pets / "class0" / "scan.dcm").touch()
    (pets / "empty").mkdir()
    write_image(pets / "preview.png")
    assert read(pets).warnings == (
        "pets: left out preview.png, class0/scan.dcm, empty/ (no images).",
    )


def test_a_change_of_pixels_or_labels_changes_the_digest_despite_the_cache(pets):
    path = write_image(pets / "class0" / "00.bmp", "red", format="BMP")
    digests = {read(pets).digest, read(pets).digest}
    assert len(digests) == 1

    before = path.stat()
    write_image(path, "blue", format="BMP")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    digests.add(read(pets).digest)
    (pets / "class0" / "01.png").rename(pets / "class1" / "0.png")  # the same order of images
    digests.add(read(pets).digest)
    assert len(digests) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_split_files_as_editors_save_them(pets, encoding):
    (pets / "class2").rename(pets / "crème")
    write_splits(pets, encoding, train="class0\r\n\r\n crème \r\n", test="class1")
    dataset = read(pets)
    assert dataset.split("train").classes == ["class0", "crème"]
    assert dataset.split("train").labels.tolist() == [0, 0, 1, 1]
    assert (dataset.split("test").classes, dataset.warnings) == (["class1"], ())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: write_splits(root, train="class0\nclas1"), "'clas1'. Did you mean 'class1'"),
        (lambda root: write_splits(root, train="class0", test="class0"), "share classes"),
        (lambda root: write_image(root / "class0" / "more" / "1.png"), "classes are unclear"),
        (lambda root: write_image(root / "more" / "class0" / "1.png"), "may not be classes"),
        (lambda root: (root / "class9").symlink_to("gone"), "class9 is a link to nothing"),
        (lambda root: (root / "class0" / "up").symlink_to(root), "links back"),
        (lambda root: [shutil.rmtree(each) for each in list(root.iterdir())], "No labelled images"),
    ],
)
def test_an_unclear_layout_is_refused(pets, spoil, message):
    spoil(pets)
    with pytest.raises(InputError, match=message):
        read(pets)


def test_an_unlabelled_test_folder_is_not_taken_for_a_class(tmp_path):
    with pytest.raises(InputError, match="laid out differently"):
        tree(tmp_path / "set", "train/cat/1.png", "train/dog/1.png", "test1/1.png")


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (
            lambda root: write_splits(root, all="class0"),
            "no train.txt, val.txt or test.txt, only all.txt",
        ),
        (
            lambda root: write_splits(root, train="class0\nclass1"),
            "in no part of the split: class2",
        ),
        (lambda root: (root / "birds.zip").touch(), "left out the archives birds.zip"),
        (
            lambda root: (root / "m.csv").write_text("file_name,text\nclass0/00.png,Hi"),
            "called 'label'",
        ),
        (
            lambda root: (root / "m.csv").write_text("id,label\n0,class0"),
            "names none of the images",
        ),
        (lambda root: (root / "m.csv").write_text("id,loss\n"), "no rows"),
    ],
)
def test_what_lies_beside_class_folders_does_not_replace_them_and_is_reported(pets, spoil, warning):
    spoil(pets)
    dataset = read(pets)
    assert dataset.classes[:3] == ["class0", "class1", "class2"]
    assert [warning in each for each in dataset.warnings] == [True]


@pytest.fixture
def nested(tmp_path):
    """1,100 folders, made and removed in a loop because Python's own tools recurse."""
    folders = [tmp_path.joinpath("deep", *"d" * depth) for depth in range(1101)]
    for folder in folders:
        folder.mkdir()
    yield folders[0]
    for folder in reversed(folders):
        folder.rmdir()


def test_folders_nested_past_the_limit_are_refused(nested, tmp_path):
    with pytest.raises(InputError, match=r"deep/d holds folders nested deeper than .* 100\."):
        read(nested)
    deepest = [f"{'d/' * 99}{name}/1.png" for name in ("cat", "dog")]
    assert tree(tmp_path / "set", *deepest).classes == ["cat", "dog"]


def test_links_that_multiply_are_refused(tmp_path):
    for level in range(9):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    write_image(tmp_path / "9" / "1.png")
    with pytest.raises(InputError, match="in more ways than the limit of 100"):
        read(tmp_path / "0")
