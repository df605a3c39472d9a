"""The options after a data set's name, and the files that only pass for images of their own."""

import json
import shutil

import numpy as np
import pytest
from helpers import fsray_command, plan_for, write_classes, write_image
from PIL import Image

from fsray import InputError
from fsray.fewshot.data.catalog import open_dataset
from fsray.fewshot.data.workspace import Workspace
from fsray.host.paths import split_options


@pytest.fixture
def make(tmp_path):
    """Writes distinct images and the texts given, and returns what reads them under options."""

    def make(*images, **texts):
        for shade, path in enumerate(images):
            write_image(tmp_path / "set" / path, (shade, 80, 80))
        for name, content in texts.items():
            (tmp_path / "set" / f"{name}.csv").write_text(content)
        return lambda options="": open_dataset(f"set{options}", tmp_path, Workspace(tmp_path / "c"))

    return make


def shown(dataset):
    return " ".join(f"{item.label}:{item.name.rpartition('/')[2]}" for item in dataset.items)


def together(dataset):
    names = np.array([item.name.rpartition("/")[2] for item in dataset.items])
    return sorted(sorted(names[dataset.groups == group]) for group in set(dataset.groups))


DOMAINS = [f"{site}/{kind}/{site}.png" for site in ("lab", "sea") for kind in ("cod", "eel")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("#level=2", "cod:lab.png cod:sea.png eel:lab.png eel:sea.png"),
        ("#LEVEL=1", "lab:lab.png lab:lab.png sea:sea.png sea:sea.png"),
        ("#only=SEA", "cod:sea.png eel:sea.png"),
        ("#exclude=s?a", "cod:lab.png eel:lab.png"),
        ("#only=lab/cod#only=sea/eel#label={}/*", "cod:lab.png eel:sea.png"),
        ("#label={}.png", "lab:lab.png lab:lab.png sea:sea.png sea:sea.png"),
    ],
)
def test_options_choose_the_files_and_the_classes(make, options, expected):
    dataset = make(*DOMAINS)(options)
    assert (shown(dataset), dataset.warnings) == (expected, ())


def test_domains_above_classes_are_refused_until_an_option_settles_them(make):
    read = make(*DOMAINS)
    with pytest.raises(InputError, match=r"domains.*#level=2 takes cod, eel.*#folders=keep"):
        read()
    assert read("#folders=keep").classes == ["lab/cod", "lab/eel", "sea/cod", "sea/eel"]
    assert read("#label={}/{}/*").digest == read("#folders=keep").digest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("#lavel=2", "Did you mean 'level'"),
        ("#level=0", "not a number from 1"),
        ("#level=", "needs a value"),
        ("#level=1#level=2", "given twice"),
        ("#level=1#label={}.png", "Give one"),
        ("#level=3", "above that level"),
        ("#exclude=lake", "fits no file"),
        ("#only=lake", "fits no file"),
        ("#label={}_x.png", "does not fit lab/cod/lab.png"),
        ("#group={}_x.png", "does not fit lab/cod/lab.png"),
        ("#label=kind", "names a column"),
        ("#alpha=keep", "ignore"),
        ("#label=" + "*a" * 7 + "{}", "more than 6"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(make, options, message):
    with pytest.raises(InputError, match=message):
        make(*DOMAINS)(options)


def test_a_folder_may_be_named_like_an_option(tmp_path):
    (tmp_path / "run#n=2").mkdir()
    assert split_options("run#n=2", tmp_path) == ("run#n=2", "")
    assert split_options("run#n=2#level=1", tmp_path) == ("run#n=2", "#level=1")


def test_a_pattern_groups_images_across_classes(make):
    read = make("ill/p1_left.png", "ill/p2_left.png", "well/p1_right.png")
    assert together(read("#group={}_*")) == [["p1_left.png", "p1_right.png"], ["p2_left.png"]]


TABLE = "scan,wet,salty,donor\n1.png,1,1,ann\n2.png,0,1,ann\n3.png,0,0,bo\n"


def test_options_name_the_columns_of_a_table(make):
    read = make("1.png", "2.png", "3.png", rows=TABLE)
    with pytest.raises(InputError, match=r"'wet', 'salty' is the label.*#label=wet"):
        read()
    dataset = read("#label=Salty#group=donor")
    assert shown(dataset) == "0:3.png 1:1.png 1:2.png"
    assert together(dataset) == [["1.png", "2.png"], ["3.png"]]
    assert read("#label=3#group=4").digest == dataset.digest
    assert shown(read("#label=wet#exclude=2.png")) == "0:3.png 1:1.png"
    with pytest.raises(InputError, match=r"no column 'salt'\. Did you mean 'salty'"):
        read("#label=salt")


def test_leaving_files_out_does_not_hide_a_missing_one(make):
    read = make("a/1.png", "b/2.png", rows="path,label\na/1.png,x\nb/2.png,y\na/3.png,y\n")
    assert [bool(item.digest) for item in read("#exclude=b").items] == [True, False]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/7.png", "{}/7_mask.png"),
        ("{}/7.png", "{}/7-Segmentation_2.png"),
        ("{}/images/7.png", "{}/masks/7.png"),
        ("JPEGImages/{}/7.png", "Annotations/{}/7.png"),
    ],
)
def test_masks_are_neither_images_nor_classes(make, image, mask):
    read = make(*(path.format(kind) for path in (image, mask) for kind in ("cyst", "fat")))
    dataset = read()
    assert shown(dataset) == "cyst:7.png fat:7.png"
    assert ["2 files that their names show to be masks" in each for each in dataset.warnings] == [
        True
    ]
    assert len(read("#masks=keep#folders=keep").items) == 4


def test_a_class_of_people_in_masks_stays(make):
    dataset = make("with_mask/1_mask.png", "without_mask/1.png")()
    assert (len(dataset.items), dataset.warnings) == (2, ())


def test_a_folder_that_may_hold_masks_is_refused_until_it_is_named(make):
    read = make("face/1.png", "face_mask/1.png")
    with pytest.raises(InputError, match="#exclude=face_mask"):
        read()
    assert read("#masks=keep").classes == ["face", "face_mask"]


def test_spellings_of_one_label_are_refused_until_merged_or_kept(make):
    rows = "path,label\n1.png,Sea lake\n2.png,sea_lake\n3.png,sea_lake\n4.png,5\n5.png,-5\n"
    read = make(*(f"{number}.png" for number in range(1, 6)), rows=rows)
    with pytest.raises(InputError, match="'Sea lake' and 'sea_lake'"):
        read()
    assert read("#spelling=merge").labels.tolist() == [0, 1, 2, 2, 2]
    assert read("#spelling=merge").classes == ["-5", "5", "sea_lake"]
    assert len(read("#spelling=keep").classes) == 4


@pytest.mark.parametrize("joined", ["ivy moss", "ivy|oak", "ivy; moss", "['ivy', 'moss']"])
def test_several_labels_in_a_cell_are_refused_until_dropped_or_kept(make, joined):
    rows = f'path,label\n1.png,ivy\n2.png,moss\n3.png,"{joined}"\n4.png,poison ivy\n'
    read = make(*(f"{number}.png" for number in range(1, 5)), rows=rows)
    with pytest.raises(InputError, match="several labels"):
        read()
    assert read("#multilabel=drop").classes == ["ivy", "moss", "poison ivy"]
    assert joined in read("#multilabel=keep").classes


@pytest.mark.parametrize("folder", ["labels", "about"])
def test_a_table_in_a_folder_of_its_own_finds_the_images_beside_that(make, tmp_path, folder):
    read = make("images/1.png", "images/2.png")
    (tmp_path / "set" / folder).mkdir()
    (tmp_path / "set" / folder / "all.csv").write_text("file,label\n1.png,ivy\n2.png,moss\n")
    table = open_dataset(f"{tmp_path}/set/{folder}/all.csv", tmp_path, Workspace(tmp_path / "c"))
    assert all(item.digest for item in table.items)
    assert table.digest == read().digest


@pytest.mark.parametrize(
    "copies",
    [
        [f"wing_jpg.rf.{digit * 32}.jpg" for digit in "0a"],
        ["wing.png", "wing_flipped.png", "wing_rot90.png"],
        ["wing - Copy.png", "wing.png"],
        [f"bee_original_wing.png_{'0' * 36}.png", "wing.png"],
    ],
)
def test_augmented_copies_stay_with_their_original(make, copies):
    read = make(*(f"bee/{name}" for name in copies), "bee/z_rot90.png", "fly/zz.png")
    assert together(read()) == [copies, ["z_rot90.png"], ["zz.png"]]
    assert read("#group=none").groups is None


def test_the_domains_of_one_folder_are_sources_and_target(tmp_path):
    for seed, site in enumerate(("lab", "sea", "lake")):
        write_classes(tmp_path / "fish" / site, classes=3, images=12, seed=seed)
    settings = {"source": "fish#only=lab+fish#only=sea", "method": "protonet"}
    assert plan_for(tmp_path, tmp_path, settings | {"target": "fish#only=lake"}).problems == []
    with pytest.raises(InputError, match="among the training domains"):
        plan_for(tmp_path, tmp_path, settings | {"target": "fish#exclude=lab#level=2#group=none"})


def test_new_images_lose_their_alpha_band_as_the_labelled_ones_do(tmp_path):
    for kind, colour in (("dark", (10, 10, 10)), ("pale", (240, 240, 240))):
        (folder := tmp_path / "tiles" / kind).mkdir(parents=True)
        for number in range(5):
            Image.new("RGBA", (16, 16), (*colour, 9 + number)).save(folder / f"{number}.png")
    shutil.copytree(tmp_path / "tiles", tmp_path / "new")
    result = fsray_command(
        *("predict", tmp_path / "new", "--support", f"{tmp_path}/tiles#alpha=ignore", "--json"),
        *("--backbone", "conv4", "--method", "centroid", "--image-size", 16, "--out", tmp_path),
    )
    assert [row["label"] for row in json.loads(result.stdout)] == ["dark"] * 5 + ["pale"] * 5
