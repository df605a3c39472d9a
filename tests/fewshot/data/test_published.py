"""Each published layout, on a small tree made here."""

import json
import os
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import plan_for, read, write_classes, write_image
from PIL import Image
from scipy.io import savemat

from fsray import InputError
from fsray.fewshot.data.known import KNOWN


def make(root, *images, **files):
    for path in images:
        write_image(root / path)
    for name, content in files.items():
        write(root / name, content)
    return root


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def contents(dataset):
    assert all(item.digest for item in dataset.items)
    return [(item.label, item.name.rpartition("/")[2]) for item in dataset.items]


def pretend_published_size(monkeypatch, name, classes):
    monkeypatch.setitem(KNOWN, name, replace(KNOWN[name], classes=classes))


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("eurosat", "2750/{}/1.jpg", None),
        ("crop_diseases", "dataset/train/{}/1.JPG", "dataset/test/{}/2.JPG"),
        ("imagenet", "ILSVRC/Data/CLS-LOC/train/{}/1.JPEG", "ILSVRC/Data/CLS-LOC/val/{}.JPEG"),
        ("imagenet_val", "val/{}/1.JPEG", "train/{}/2.JPEG"),
        ("cub", "CUB_200_2011/images/{}/1.jpg", "segmentations/{}/2.png"),
        ("birds", "CUB_200_2011/images/{}/1.jpg", None),
        ("dtd", "dtd/dtd/images/{}/1.jpg", "dtd/dtd/images/{}/.directory"),
        ("gtsrb", "GTSRB/Final_Training/Images/{}/1.ppm", "GTSRB/Final_Test/Images/{}.ppm"),
        ("isic", "{}/1.jpg", None),
    ],
)
def test_class_folders_in_their_official_places(tmp_path, name, wanted, unwanted):
    paths = [path.format(label) for path in filter(None, (wanted, unwanted)) for label in "ab"]
    root = make(tmp_path / name, *paths)
    write(root / wanted.format("a").rpartition("/")[0] / "GT-a.csv", "Filename;ClassId\n1.ppm;0")
    dataset = read(root)
    assert [(label, file[0]) for label, file in contents(dataset)] == [("a", "1"), ("b", "1")]
    assert dataset.warnings == ()
    assert dataset.splits == ({"test": ["a", "b"]} if name == "gtsrb" else {})


def test_of_plantvillages_three_versions_only_the_colour_one_counts(tmp_path):
    versions = ("color", "grayscale", "segmented")
    paths = (f"raw/{version}/{label}/{version}.jpg" for version in versions for label in "ab")
    dataset = read(make(tmp_path / "crop_diseases", *paths))
    assert contents(dataset) == [("a", "color.jpg"), ("b", "color.jpg")]
    assert "all of PlantVillage" in dataset.warnings[0]


def test_isic_is_ordered_by_file_name(tmp_path):
    root = make(
        tmp_path / "any_name", *(f"ISIC2018_Task3_Training_Input/ISIC_{n}.jpg" for n in (1, 2))
    )
    truth = "ISIC2018_Task3_Training_GroundTruth"
    write(root / truth / f"{truth}.csv", "image,MEL,NV\nISIC_2,1.0,0.0\nISIC_1,0.0,1.0")
    write(root / "HAM10000_metadata.csv", "lesion_id,image_id,dx\nL,ISIC_1,nv")
    assert contents(read(root)) == [("NV", "ISIC_1.jpg"), ("MEL", "ISIC_2.jpg")]
    assert read(root / truth / f"{truth}.csv").digest == read(root).digest


@pytest.mark.parametrize(
    ("folders", "table"),
    [
        (["images"] * 5, "Data_Entry_2017.csv"),
        ([f"images_00{n}/images" for n in range(5)], "Data_Entry_2017_v2020.csv"),
    ],
)
def test_chestx_keeps_single_findings_in_one_folder_or_many(tmp_path, folders, table):
    findings = ["Nodule", "Mass|Nodule", "No Finding", "Pneumonia", "Effusion"]
    root = make(tmp_path / "chestx", *(f"{folder}/{n}.png" for n, folder in enumerate(folders)))
    rows = [f"{n}.png,{finding},{n},1,1" for n, finding in enumerate(findings)]
    write(
        root / table,
        "\n".join(["Image Index,Finding Labels,Patient ID,OriginalImage[Width,Height]", *rows]),
    )
    write(root / "BBox_List_2017.csv", "Image Index,Finding Label\n0.png,Mass")
    dataset = read(root)
    assert contents(dataset) == [("Nodule", "0.png"), ("Effusion", "4.png")]
    assert (dataset.items[0].read().size, dataset.groups) == ((256, 256), None)
    assert read(root / table).digest == dataset.digest


MINI = {"train": ["n01"], "val": ["n02"], "test": ["n03"]}


@pytest.mark.parametrize(
    ("files", "first"),
    [
        (["images/{label}00000002.jpg"], "n0100000002.jpg"),
        (["ILSVRC/train/{label}/{label}_%d.JPEG" % n for n in (100, 9, 20)], "n01_20.JPEG"),  # noqa: UP031
        (["{part}/{label}/{label}_7.JPEG"], "n01_7.JPEG"),
    ],
)
def test_mini_imagenet_lists_beside_flat_images_imagenet_or_split_folders(tmp_path, files, first):
    root = tmp_path / "mini_imagenet"
    for part, (label,) in MINI.items():
        make(root, *(file.format(label=label, part=part) for file in files))
        write(root / f"{part}.csv", f"filename,label\n{label}00000002.jpg,{label}\n")
    dataset = read(root)
    assert (contents(dataset)[0], len(dataset.items), dataset.splits) == (("n01", first), 3, MINI)


@pytest.mark.parametrize("protocol", [2, 5])
def test_mini_imagenet_caches(tmp_path, protocol):
    pixels = np.random.RandomState(0).randint(256, size=(2, 84, 84, 3), dtype=np.uint8)
    for part, (label,) in MINI.items():
        content = pickle.dumps({"image_data": pixels, "class_dict": {label: [1, 0]}}, protocol)
        write(tmp_path / "mini_imagenet" / f"mini-imagenet-cache-{part}.pkl", content)
    dataset = read(tmp_path / "mini_imagenet")
    assert (dataset.splits, len(dataset.items)) == (MINI, 6)
    assert (np.asarray(dataset.items[0].read()) == pixels[1]).all()


def write_cifar(folder, names, pixels):
    write(folder / "meta", pickle.dumps({"fine_label_names": names}, 2))
    for part in ("train", "test"):
        labels = list(range(len(names)))[::-1]
        content = pickle.dumps({"data": pixels.reshape(len(names), -1), "fine_labels": labels}, 2)
        write(folder / part, content.replace(b"numpy._core", b"numpy.core"))


def test_cifar_100_as_torchvision_stores_it(tmp_path):
    planes = np.random.RandomState(0).randint(256, size=(2, 3, 32, 32), dtype=np.uint8)
    write_cifar(tmp_path / "cifar-100-python", ["apple", "bear"], planes)
    dataset = read(tmp_path / "cifar_fs")
    assert [item.label for item in dataset.items] == ["apple", "apple", "bear", "bear"]
    assert (np.asarray(dataset.items[0].read()) == planes[1].transpose(1, 2, 0)).all()


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(
        tmp_path / "set" / "mini-imagenet-cache-val.pkl",
        pickle.dumps({"image_data": MakesFolder()}),
    )
    with pytest.raises(InputError, match=r"cache-val\.pkl.*asks to run posix\.mkdir"):
        read(tmp_path / "set")
    assert not (tmp_path / "ran").exists()


def test_imagenets_flat_validation_images(tmp_path):
    root = make(
        tmp_path / "imagenet", "Data/val/v_1.JPEG", "Data/val/v_2.JPEG", "Data/train/n9/1.JPEG"
    )
    write(root / "Annotations" / "val" / "v_1.xml", "")
    write(
        root / "LOC_val_solution.csv",
        "ImageId,PredictionString\nv_1,n2 1 2 3 4 n2 5 6 7 8\nv_2,n1 1 2 3 4",
    )
    assert contents(read(tmp_path / "imagenet_val")) == [("n1", "v_2.JPEG"), ("n2", "v_1.JPEG")]


@pytest.mark.parametrize(
    ("name", "only"),
    [
        ("imagenet_val", "train/n1/1.JPEG"),
        ("imagenet_val", "n1/1.JPEG"),
        ("imagenet", "val/n1/1.JPEG"),
    ],
)
def test_one_part_of_imagenet_never_stands_in_for_the_other(tmp_path, name, only):
    make(tmp_path / "imagenet", only)
    with pytest.raises(InputError, match=r"has no (train|val)/ folder"):
        read(tmp_path / name)


def test_chestx_in_class_folders_is_the_same_data_set(tmp_path):
    flat = make(tmp_path / "flat" / "chestx", "images/1.png", "images/2.png")
    write(flat / "Data_Entry_2017.csv", "Image Index,Finding Labels\n1.png,Nodule\n2.png,Mass")
    assert read(make(tmp_path / "chestx", "Nodule/1.png", "Mass/2.png")).digest == read(flat).digest


def test_cubs_own_lists_under_any_name(tmp_path):
    root = make(
        tmp_path / "CUB", "images/001.Auk/b.jpg", "images/002.Jay/a.jpg", "masks/001.Auk/b.png"
    )
    write(root / "classes.txt", "1 001.Auk\n2 002.Jay\n")
    write(root / "images.txt", "1 002.Jay/a.jpg\n2 001.Auk/b.jpg\n")
    write(root / "image_class_labels.txt", "1 2\n2 1\n")
    assert contents(read(root)) == [("001.Auk", "b.jpg"), ("002.Jay", "a.jpg")]


def test_the_index_rule_applies_to_all_of_cub_and_to_a_subset_only_on_request(
    tmp_path, monkeypatch
):
    root = make(tmp_path / "cub", *(f"images/{label}/1.jpg" for label in "abcdef"))
    rule = {"train": ["a", "c", "e"], "val": ["b", "f"], "test": ["d"]}
    assert (read(root).splits, read(root, index_split=True).splits) == ({}, rule)
    pretend_published_size(monkeypatch, "cub", 6)
    assert read(root).splits == rule


def test_a_source_that_holds_its_published_test_classes_needs_a_split(data, tmp_path, monkeypatch):
    write_classes(tmp_path / "cifar_fs", classes=6, images=2)
    monkeypatch.setitem(KNOWN, "cifar_fs", replace(KNOWN["cifar_fs"], train_classes=4))
    settings = {"source": "cifar_fs", "target": data / "novel"}
    assert "fsray data get cifar_fs" in plan_for(tmp_path, tmp_path, settings).problems[0]
    declared = plan_for(tmp_path, tmp_path, settings | {"index_split": "dtd+cifar_fs"})
    assert (declared.problems, "6 images in 3 classes" in declared.notes[0]) == ([], True)


def test_cars_split_by_class_number_not_by_name(tmp_path, monkeypatch):
    names = ["Volvo", "Audi", "Fiat", "BMW"]
    root = make(
        tmp_path / "cars",
        *(f"cars_{part}/0{n}.jpg" for n in range(4) for part in ("train", "test")),
    )
    rows = np.array(
        [(n + 1, f"0{n}.jpg") for n in range(4)], dtype=[("class", "O"), ("fname", "O")]
    )
    (root / "devkit").mkdir()
    savemat(root / "devkit" / "cars_train_annos.mat", {"annotations": rows})
    savemat(root / "devkit" / "cars_meta.mat", {"class_names": np.array(names, dtype=object)})
    pretend_published_size(monkeypatch, "cars", 4)
    dataset = read(root)
    assert contents(dataset)[0] == ("Audi", "01.jpg")
    assert all("cars_train" in item.name for item in dataset.items)
    assert dataset.splits == {"train": ["Volvo", "Fiat"], "val": ["Audi"], "test": ["BMW"]}


def test_places_takes_the_first_200_of_each_class(tmp_path):
    for number in range(201):
        write(tmp_path / "places365_standard" / "train" / "abbey" / f"{number:03}.jpg", "x")
    make(tmp_path / "places365_standard", "train/alley/1.jpg", "val/abbey/0.jpg")
    assert contents(read(tmp_path / "places"))[-2:] == [("abbey", "199.jpg"), ("alley", "1.jpg")]


def test_plantae_takes_the_200_largest_in_ascending_order_and_caps_them(tmp_path):
    sizes = {"big": 601, "mid": 3, **{f"s{n:03}": 2 for n in range(198)}, "tiny": 1}
    for label, size in sizes.items():
        for number in range(size):
            write(tmp_path / "plantae" / "train_val2018" / "Plantae" / label / f"{number}.jpg", "x")
    make(tmp_path / "plantae", "train_val2018/Aves/bird/1.jpg")
    dataset = read(tmp_path / "plantae")
    counts = Counter(item.label for item in dataset.items)
    assert (len(counts), counts["big"], counts["tiny"]) == (200, 600, 0)
    assert (dataset.splits["train"][-1], dataset.splits["test"][-1]) == ("mid", "big")


def test_omniglot_is_inverted_and_split_by_alphabet(tmp_path):
    alphabets = (
        "images_background/Greek",
        "images_background/Tagalog",
        "images_evaluation/Angelic",
    )
    dataset = read(
        make(tmp_path / "omniglot-py", *(f"{each}/character01/1.png" for each in alphabets))
    )
    assert dataset.splits == {
        "train": ["Greek/character01"],
        "val": ["Tagalog/character01"],
        "test": ["Angelic/character01"],
    }
    assert dataset.items[0].read().getpixel((0, 0)) == (127, 127, 127)


def test_aircraft_is_cropped_to_its_boxes(tmp_path):
    root = make(
        tmp_path / "aircraft" / "fgvc-aircraft-2013b" / "data", "images/01.jpg", "images/02.jpg"
    )
    write(root / "images_box.txt", "01 1 2 6 5\n02 0 0 8 8\n")
    write(root / "images_variant_trainval.txt", "01 F/A-18\n")
    write(root / "images_variant_test.txt", "02 Falcon 900\n")
    dataset = read(tmp_path / "aircraft")
    assert contents(dataset) == [("F/A-18", "01.jpg"), ("Falcon 900", "02.jpg")]
    assert [item.read().size for item in dataset.items] == [(5, 3), (8, 8)]
    write(root / "images_box.txt", "01 1 2 6 6\n02 0 0 8 8\n")
    assert read(tmp_path / "aircraft").digest != dataset.digest


def test_quickdraw(tmp_path):
    (tmp_path / "quickdraw").mkdir()
    drawings = np.random.RandomState(0).randint(256, size=(1001, 784), dtype=np.uint8)
    np.save(tmp_path / "quickdraw" / "animal migration.npy", drawings)
    np.save(tmp_path / "quickdraw" / "axe.npy", drawings[:2])
    dataset = read(tmp_path / "quickdraw")
    assert Counter(item.label for item in dataset.items) == {"animal migration": 1000, "axe": 2}
    assert (np.asarray(dataset.items[1].read())[..., 0] == drawings[1].reshape(28, 28)).all()


def coco_json(categories, images, annotations):
    return json.dumps({"categories": categories, "images": images, "annotations": annotations})


def test_fungi_merges_both_lists_and_matches_its_split_by_number(tmp_path):
    root = make(tmp_path / "fungi", "images/a/1.JPG", "images/b/1.JPG")
    categories = [{"id": 0, "name": "Agaricus "}, {"id": 8, "name": "Agaricus"}]
    for part, folder, category in (("train", "a", 0), ("val", "b", 8)):
        image, note = (
            {"id": 5, "file_name": f"images/{folder}/1.JPG"},
            {"image_id": 5, "category_id": category},
        )
        write(root / f"{part}.json", coco_json(categories, [image], [note]))
    write(root / "splits" / "test.txt", "0008.Agaricus campestris")
    dataset = read(root)
    assert (dataset.classes, dataset.splits) == (
        ["0000.Agaricus", "0008.Agaricus"],
        {"test": ["0008.Agaricus"]},
    )


def test_flowers(tmp_path):
    root = make(tmp_path / "flowers-102", *(f"jpg/image_0000{n}.jpg" for n in (1, 2, 3)))
    savemat(root / "imagelabels.mat", {"labels": np.array([[77, 5, 77]], dtype=np.uint8)})
    write(root / "splits" / "test.txt", "005.english marigold")
    dataset = read(tmp_path / "flowers102")
    assert contents(dataset) == [
        ("005", "image_00002.jpg"),
        ("077", "image_00001.jpg"),
        ("077", "image_00003.jpg"),
    ]
    assert dataset.splits == {"test": ["005"]}


def test_mscoco_crops_each_box_enlarged_and_clipped(tmp_path):
    pixels = np.random.RandomState(0).randint(256, size=(50, 100, 3), dtype=np.uint8)
    (tmp_path / "mscoco" / "train2017").mkdir(parents=True)
    Image.fromarray(pixels).save(tmp_path / "mscoco" / "train2017" / "000000000009.jpg", "PNG")
    boxes = [[10, 10, 20, 10], [0, 30, 100, 20], [5, 5, 0, 3]]
    notes = [{"image_id": 9, "category_id": 3, "bbox": box} for box in boxes]
    content = coco_json([{"id": 3, "name": "car"}], [{"id": 9, "width": 100, "height": 50}], notes)
    write(tmp_path / "mscoco" / "annotations" / "instances_train2017.json", content)
    dataset = read(tmp_path / "mscoco")
    first, second = (np.asarray(item.read()) for item in dataset.items)
    assert np.array_equal(first, pixels[9:21, 8:32])
    assert np.array_equal(second, pixels[28:50])
    assert dataset.warnings == ("mscoco: left out 1 box that holds no pixel.",)
