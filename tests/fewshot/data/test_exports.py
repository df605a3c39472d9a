"""Data sets as other tools save them: lists, arrays, shards, map tiles and scans."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from helpers import read, write_image
from PIL import Image, TiffImagePlugin
from pydicom import Dataset, uid

from fsray import InputError
from fsray.fewshot.data import dicom
from fsray.fewshot.data.images import as_shown

ROWS = [("oak 1.png", "red oak"), ("oak2.png", "red oak"), ("yew.png", "yew")]
PIXELS = np.random.RandomState(0).randint(256, size=(3, 6, 6, 3), dtype=np.uint8)


@pytest.fixture
def trees(tmp_path):
    for shade, (name, _) in enumerate(ROWS):
        write_image(tmp_path / "trees" / "pictures" / name, (shade, 90, 20))
    return tmp_path / "trees"


def rows_of(dataset):
    assert all(item.digest for item in dataset.items)
    return [(item.name.rpartition("/")[2], item.label) for item in dataset.items]


def lines(form, rows=ROWS):
    return "".join(form.format(*row, number=at) + "\n" for at, row in enumerate(rows))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.jsonl", lines('{{"file_name": "pictures/{}", "label": "{}"}}\r\n')),
        ("list.json", json.dumps([{"img": file, "class": label} for file, label in ROWS])),
        ("list.json", json.dumps(dict(ROWS))),
        ("list.json", json.dumps({"train": [[file, len(label), label] for file, label in ROWS]})),
        ("list.txt", lines("pictures/{} {}")),
        ("list.csv", ",file,tree\n" + lines("{number},{},{}")),
        ("list.csv", "code,tree\n" + lines("{},{}").replace(".png", "")),
    ],
)
def test_lists_of_every_form_give_the_same_labels(trees, name, content):
    (trees / name).write_text(content)
    assert rows_of(read(trees / name)) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"file": "yew.png", "label": "yew"}\n{"file": ', "line 2, is not JSON"),
        ('{"file": "yew.png", "label": "yew"}\n\n{"file": "oak2.png"}', "line 3, has no 'label'"),
        ('{"loss": 0.5}', "lists no images"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(4),
)
def test_a_broken_json_list_is_refused_by_its_line(trees, content, message):
    (trees / "list.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read(trees / "list.jsonl")


def test_train_and_test_are_never_the_classes(trees):
    (trees / "pictures").rename(trees / "train")
    write_image(trees / "test" / "unknown.png")
    (trees / "sample_submission.csv").write_text("id,label\nunknown.png,yew\n")
    with pytest.raises(InputError, match="parts and not classes"):
        read(trees)
    (trees / "answers.csv").write_text("id,tree\n" + lines("{},{}"))
    dataset = read(trees)
    assert (rows_of(dataset), "unknown.png" in dataset.warnings[0]) == (ROWS, True)


def test_a_part_whose_list_is_damaged_is_left_out_with_the_cause(tmp_path):
    for part, ending in {"train": ",", "test": ""}.items():
        for name in ("ash", "yew"):
            write_image(tmp_path / part / f"{name}.png")
        rows = (json.dumps({"file_name": f"{name}.png", "label": name}) for name in ("ash", "yew"))
        (tmp_path / part / "metadata.jsonl").write_text("\n".join(rows) + ending)
    assert "train/metadata.jsonl, line 2, is not JSON" in read(tmp_path).warnings[0]


def test_a_json_list_that_repeats_the_class_folders_leaves_them_their_names(pets):
    before = read(pets)
    rows = ({"file_name": item.name, "label": int(item.label[-1])} for item in before.items)
    (pets / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert (read(pets).classes, read(pets).digest) == (before.classes, before.digest)


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"images": PIXELS, "labels": [[4], [4], [7]]}, ""),
        ({"x_train": PIXELS[:2], "y_train": [4.0, 4.0], "x_test": PIXELS[2:], "y_test": [7]}, ""),
        ({"X": PIXELS.transpose(0, 3, 1, 2), "y": np.eye(8)[[4, 4, 7]]}, ""),
        ({"arr_0": PIXELS, "arr_1": ["4", "4", "7"]}, "#image=arr_0#label=arr_1"),
    ],
)
def test_arrays_of_images_and_labels(tmp_path, arrays, options):
    np.savez(tmp_path / "cells.npz", **arrays)
    items = read(tmp_path / f"cells.npz{options}").items
    assert [item.label for item in items] == ["4", "4", "7"]
    assert (np.stack([item.read() for item in items]) == PIXELS).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": PIXELS, "b": [0, 1, 1]}, "#image=NAME#label=NAME"),
        ({"x": PIXELS / 255, "y": [0, 1, 1]}, "float64"),
        ({"x": PIXELS.repeat(2, axis=3), "y": [0, 1, 1]}, "1 or 3 channels"),
        ({"x": PIXELS, "y": [0, 1]}, "for 3 images"),
        ({"x": PIXELS, "y": np.ones((3, 2))}, "just one class"),
        ({"x": PIXELS, "y": [0.5, 1, 1]}, "not whole"),
        ({"x": PIXELS, "y": np.array([{}, {}, {}])}, "allow_pickle"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "cells.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "cells.npz")


def test_a_series_of_shards_with_a_label_beside_each_image(trees, tmp_path):
    (tmp_path / "shards").mkdir()
    for number, (name, label) in enumerate(ROWS):
        (tmp_path / "label").write_text(f"{label}\n")
        with tarfile.open(tmp_path / "shards" / f"part-{number}.tar", "w") as shard:
            shard.add(trees / "pictures" / name, "0.png")
            shard.add(tmp_path / "label", "0.cls")
    (trees / "list.json").write_text(json.dumps(dict(ROWS)))
    assert read(tmp_path / "shards").digest == read(trees / "list.json").digest


def test_an_archive_beside_the_data_stays_packed(trees, tmp_path):
    (folder := tmp_path / "cells").mkdir()
    np.savez(folder / "cells.npz", x=PIXELS, y=[0, 1, 1])
    shutil.make_archive(folder / "notes", "zip", trees)
    assert len(read(folder).items) == 3
    assert not list((tmp_path / ".cache" / "unpacked").glob("notes*"))


def test_a_fourth_band_is_data_in_a_map_tile_and_on_request(tmp_path):
    tile, pixel_scale = Image.new("RGBA", (4, 4), (9, 70, 30, 51)), {33550: (1.0, 1.0, 0.0)}
    (tmp_path / "maps" / "bog").mkdir(parents=True)
    tile.save(tmp_path / "maps" / "bog" / "1.tif", tiffinfo=pixel_scale)
    tile.save(tmp_path / "maps" / "bog" / "2.png")
    with pytest.raises(InputError, match="#alpha=ignore"):
        read(tmp_path / "maps")
    plain, opaque = read(tmp_path / "maps#alpha=white"), read(tmp_path / "maps#alpha=ignore")
    colours = [item.read().getpixel((0, 0)) for item in (*plain.items, opaque.items[1])]
    assert colours == [(9, 70, 30), (206, 218, 210), (9, 70, 30)]
    # Results for the pixels that were laid over white must not be served for the true ones.
    assert [item.digest == item.content for item in plain.items] == [False, True]
    assert opaque.items[1].digest != plain.items[1].digest


def test_smaller_copies_in_a_tiff_are_no_further_pages():
    def pages(*sides):
        with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO(), new=True) as writer:
            for side in sides:
                Image.new("RGB", (side, side)).save(writer, "TIFF")
                writer.newFrame()
            return file.getvalue()

    assert as_shown(pages(16, 8, 4)).size == (16, 16)
    with pytest.raises(ValueError, match="several frames or pages"):
        as_shown(pages(16, 8, 16))


def scan(kind="MONOCHROME2", frames=1, **tags):
    file, values = Dataset(), np.array([[1000, 1100, 1200, 2000]], np.uint16)
    file.SOPClassUID = uid.SecondaryCaptureImageStorage
    file.set_pixel_data(np.stack([values] * frames) if frames > 1 else values, kind, 12)
    file.update(tags)
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


@pytest.mark.parametrize(
    ("tags", "greys"),
    [
        ({}, [0, 26, 51, 255]),
        ({"kind": "MONOCHROME1"}, [255, 230, 204, 0]),
        ({"WindowCenter": 1250.5, "WindowWidth": 501}, [0, 51, 102, 255]),
        (
            {
                "RescaleSlope": 2,
                "RescaleIntercept": -2200,
                "WindowCenter": 300.5,
                "WindowWidth": 1001,
            },
            [0, 51, 102, 255],
        ),
    ],
)
def test_a_scan_is_shown_in_its_own_window(tags, greys):
    assert np.asarray(as_shown(scan(**tags)))[0, :, 0].tolist() == greys


def test_scans_need_no_extension_but_their_library_and_one_frame(tmp_path, monkeypatch):
    for name, content in (("a/1.dcm", scan()), ("b/IM0002", scan(frames=2))):
        (tmp_path / "ct" / name).parent.mkdir(parents=True)
        (tmp_path / "ct" / name).write_bytes(content)
    with pytest.raises(ValueError, match="several frames"):
        read(tmp_path / "ct").items[1].read()
    monkeypatch.setattr(dicom, "has_library", lambda: False)
    with pytest.raises(InputError, match="pip install pydicom"):
        read(tmp_path / "ct")
