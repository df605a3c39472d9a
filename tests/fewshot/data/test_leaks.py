"""No image, patient or track is both learned and tested, unless a study asks for that."""

import shutil

import numpy as np
import pyarrow.parquet
import pytest
from helpers import draw_episodes, plan_for, read, write_classes
from PIL import Image

from fsray import InputError
from fsray.fewshot.data.all_classes import AllClassesSampler
from fsray.fewshot.data.catalog import BUILT_IN, open_dataset
from fsray.fewshot.data.equal_images import for_testing
from fsray.fewshot.data.sampling import PADDING, EpisodePool, class_sizes, split_20_80
from fsray.fewshot.data.variable_episodes import VariableSampler
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.planning.chains import Inputs


def in_study(data, tmp_path, **settings):
    return plan_for(data, tmp_path / "store", settings).cells[0].datasets


def as_target(path, options=""):
    workspace = Workspace(path.parent / ".cache")
    return for_testing(open_dataset(path.name + options, path.parent, workspace), workspace)


def resaved(path, copy):
    """The same pixels in other bytes."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    Image.open(path).save(copy.with_suffix(".bmp"))


def doubled(root, **sizes):
    for path in list(write_classes(root, seed=7, **sizes).glob("*/*")):
        resaved(path, path.with_stem(f"{path.stem} (1)"))
    return root


def pixels(dataset, positions=None):
    items = dataset.items if positions is None else [dataset.items[at] for at in positions]
    return {item.read().tobytes() for item in items}


def renamed(root, name):
    """`name` takes the number of a class and of an image."""
    for path in list(root.glob("*/*")):
        new = path.parent / name(int(path.parent.name[-1]), int(path.stem))
        new.parent.mkdir(exist_ok=True)
        path.rename(new)
    return root


def test_equal_images_stay_on_one_side_of_episodes_folds_and_the_20_80_split(data, tmp_path):
    root = doubled(tmp_path / "twice", classes=3, images=8)
    target = in_study(data, tmp_path, target=root).target.dataset
    assert np.bincount(target.groups).tolist() == [2] * 24
    folds = AllClassesSampler(shots="all", queries=1, episodes=5, min_class_size=0, seed=0).draw(
        EpisodePool.of(target.labels, target.groups, "all")
    )
    sides = [split_20_80(48, target.groups)]
    for episodes in (folds, draw_episodes(target.labels, target.groups)):
        sides += zip(episodes.support, episodes.query, strict=True)
    assert [pixels(target, a) & pixels(target, b) for a, b in sides] == [set()] * 11


def test_equal_images_stay_on_one_side_of_a_holdout(data, tmp_path):
    root = doubled(tmp_path / "twice", classes=2, images=20)
    datasets = in_study(data, tmp_path, source=root, validation="holdout")
    trained, held_out = datasets.sources[0].dataset, datasets.validation.dataset
    assert (len(pixels(trained)), len(pixels(held_out))) == (32, 8)


def test_a_source_and_a_target_without_equal_images_keep_their_digests(data, tmp_path):
    root = doubled(tmp_path / "twice", classes=3, images=8)
    datasets = in_study(data, tmp_path, source=root)
    assert datasets.sources[0].dataset.digest == read(root).digest
    assert (
        datasets.target.dataset.digest
        == read(shutil.copytree(data / "novel", tmp_path / "n")).digest
    )
    assert as_target(root).digest != read(root).digest


def test_equal_images_join_their_patients(pets):
    resaved(pets / "class0" / "00.png", pets / "class0" / "copy")
    rows = "class0/00.png,a,ann\nclass0/01.png,a,bo\nclass0/copy.bmp,a,bo\nclass1/00.png,b,cy"
    (pets / "rows.csv").write_text(f"path,label,patient\n{rows}")
    assert as_target(pets).groups.tolist() == [0, 0, 0, 1]


def test_equal_images_with_different_labels_are_refused_until_dropped_or_kept(pets):
    resaved(pets / "class0" / "00.png", pets / "class1" / "copy")
    with pytest.raises(InputError, match=r"00.png \(class0\) = .*copy.bmp \(class1\)"):
        as_target(pets)
    assert class_sizes(as_target(pets, "#conflicts=drop"), "all") == {
        "class0": 1,
        "class1": 2,
        "class2": 2,
    }
    assert as_target(pets, "#conflicts=keep").groups.tolist() == [0, 1, 2, 3, 0, 4, 5]
    published = as_target(pets.rename(pets.with_name("dtd")))
    assert np.bincount(published.groups)[published.groups].tolist() == [2, 1, 1, 1, 2, 1, 1]


def test_the_built_in_digits_have_no_equal_images():
    assert len(pixels(BUILT_IN["digits"]("digits"))) == 1797


def test_a_target_with_training_images_is_refused_until_they_are_left_out(data, tmp_path):
    mixed = shutil.copytree(data / "novel", tmp_path / "mixed")
    for name in ("00", "01"):
        resaved(data / "base" / "class3" / f"{name}.png", mixed / "class0" / f"old{name}")
    with pytest.raises(InputError, match=r"2 images of the 92 .* target_without=base"):
        in_study(data, tmp_path, target=mixed, published_leaks=True)
    clean = in_study(data, tmp_path, target=mixed, target_without="base").target.dataset
    assert clean.digest == in_study(data, tmp_path).target.dataset.digest
    finder = Inputs(data, Workspace(tmp_path / "cache"), download=False).finder
    experiment = plan_for(data, tmp_path).cells[0].experiment
    assert finder.shared(read(mixed), in_study(data, tmp_path).sources[0].dataset, experiment) == 2


def test_only_the_source_images_of_a_size_that_the_target_has_are_decoded(tmp_path, monkeypatch):
    write_classes(tmp_path / "base", classes=3, images=2, side=30)
    write_classes(tmp_path / "novel", classes=3, images=12, seed=1)
    sizes, convert = set(), Image.Image.convert
    monkeypatch.setattr(Image.Image, "convert", lambda e, *a: sizes.add(e.size) or convert(e, *a))
    plan_for(tmp_path, tmp_path / "store")
    assert sizes == {(20, 20)}


def test_test_classes_and_validation_images_lose_those_that_training_has(data, tmp_path):
    root = shutil.copytree(data / "parted", tmp_path / "parted")
    first = {
        part: (root / "splits" / f"{part}.txt").read_text().split()[0] for part in ("train", "test")
    }
    resaved(root / first["train"] / "00.png", root / first["test"] / "copy")
    copied, clean = (
        in_study(data, tmp_path, source=each, target=each, pool="test_classes").target.dataset
        for each in (root, "parted")
    )
    assert copied.digest == clean.digest

    held_out = write_classes(tmp_path / "held", classes=6, images=2, seed=7)
    resaved(data / "base" / "class0" / "00.png", held_out / "class0" / "copy")
    assert len(in_study(data, tmp_path, validation=held_out).validation.dataset.items) == 12


def test_tracks_are_groups_unless_the_published_protocol_is_asked_for(tmp_path):
    write_classes(tmp_path / "base", classes=3, images=6)
    signs = write_classes(tmp_path / "gtsrb", classes=8, images=15, seed=1)
    renamed(signs, lambda _, number: f"{number // 3:05}_{number % 3:05}.png")
    apart = in_study(tmp_path, tmp_path, target="gtsrb").target.dataset
    assert np.bincount(apart.groups).tolist() == [3] * 40
    assert set(class_sizes(apart, "labelled80").values()) == {12}

    plain = read(tmp_path / "gtsrb#group=none").digest
    published = plan_for(tmp_path, tmp_path / "s", {"target": "gtsrb", "published_leaks": True})
    assert published.cells[0].datasets.target.dataset.digest == plain != apart.digest
    assert sum(note.startswith("Leak") for note in published.notes) == 1
    own = shutil.copytree(signs, tmp_path / "mine")
    assert (
        in_study(tmp_path, tmp_path, target=own, published_leaks=True).target.dataset.digest
        == apart.digest
    )
    assert (
        in_study(tmp_path, tmp_path, source=own, target="digits").sources[0].dataset.digest == plain
    )


@pytest.mark.parametrize(
    "name",
    [
        lambda label, number: f"{number // 2:08}_{2 * label + number % 2:03}.png",
        lambda label, number: f"x_Patient{number // 2}_{label}{number}.png",
        lambda label, number: f"sub-{'0' * label}{number // 2}_slice{number}.png",
        lambda label, number: f"subject_id_{number // 2}_{number}.png",
    ],
)
def test_file_names_give_patients_across_classes(tmp_path, name):
    root = renamed(write_classes(tmp_path / "scans", classes=2, images=4), name)
    groups = as_target(root).groups.tolist()
    assert groups == [groups[0], groups[0], 1 - groups[0], 1 - groups[0]] * 2


def test_a_date_is_no_patient(tmp_path):
    root = write_classes(tmp_path / "scans", classes=2, images=4)
    assert as_target(renamed(root, lambda _, e: f"2024010{e // 2}_{e:03}.png")).groups is None


def test_isic_needs_its_table_of_lesions(tmp_path):
    root = write_classes(tmp_path / "isic", classes=2, images=3)
    renamed(root, lambda label, number: f"ISIC_{3 * label + number:07}.png")
    with pytest.raises(InputError, match="LesionGroupings"):
        as_target(root)
    rows = [
        f"ISIC_{number:07},HAM_{lesion},histopathology" for number, lesion in enumerate("aabcdd")
    ]
    (root / "ISIC2018_Task3_Training_LesionGroupings.csv").write_text(
        "\n".join(["image,lesion_id,diagnosis_confirm_type", *rows])
    )
    target = as_target(root)
    assert np.bincount(target.groups)[target.groups].tolist() == [2, 2, 1, 1, 2, 2]
    assert target.classes == ["class0", "class1"]


def with_columns(root, header, *columns):
    """A table of six images, three of each label."""
    paths = sorted(write_classes(root, classes=2, images=3).glob("*/*"))
    rows = zip(map(str, paths), "xxxyyy", *columns, strict=True)
    (root / "rows.csv").write_text("\n".join([f"path,label,{header}", *map(",".join, rows)]))
    return root


@pytest.mark.parametrize("heading", ["participant_id", "slide_id", "video_id", "donor"])
def test_a_column_that_surely_holds_groups_is_used(tmp_path, heading):
    root = with_columns(
        tmp_path / "set",
        f"{heading},class_id,Patient Age",
        ["a", "A.", "7", "007", "c", "c"],
        "000111",
        "112112",
    )
    assert as_target(root).groups.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("heading", ["study_id", "lesion", "case", "Patient code", "treeID", "MRN"])
def test_a_column_that_may_hold_groups_must_be_named(tmp_path, heading):
    root = with_columns(tmp_path / "set", heading, "aabbcc")
    with pytest.raises(InputError, match=f"#group={heading}"):
        as_target(root)
    assert as_target(root, f"#group={heading}").groups.tolist() == [0, 0, 1, 1, 2, 2]
    assert as_target(root, "#group=none").groups is None


def test_a_second_column_of_groups_must_be_named_only_if_it_crosses_the_first(tmp_path):
    within = with_columns(tmp_path / "within", "patient,study_id", "aabbcc", "112345")
    assert as_target(within).groups.tolist() == [0, 0, 1, 1, 2, 2]
    with pytest.raises(InputError, match="#group=study_id"):
        as_target(with_columns(tmp_path / "across", "patient,study_id", "aabbcc", "122345"))


def test_a_parquet_column_that_may_hold_groups_must_be_named(pets, tmp_path):
    images = [path.read_bytes() for path in sorted(pets.glob("*/*"))]
    table = pyarrow.table({"image": images, "label": list("xxxyyy"), "case": [1, 1, 2, 2, 3, 3]})
    pyarrow.parquet.write_table(table, file := tmp_path / "set.parquet")
    with pytest.raises(InputError, match="#group=case"):
        as_target(file)
    assert as_target(file, "#group=case").groups.tolist() == [0, 0, 1, 1, 2, 2]


def test_the_advice_for_patients_below_classes_gives_groups(tmp_path):
    root = write_classes(tmp_path / "set", classes=2, images=4)
    renamed(root, lambda label, number: f"p{2 * label + number // 2}/{number}.png")
    with pytest.raises(InputError, match=r"#group=\{\}/\* "):
        as_target(root, "#level=1")
    assert as_target(root, "#level=1#group={}/*").groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    rows = (f"{path},{path.parts[-3]}\n" for path in root.glob("*/*/*"))
    (root / "rows.csv").write_text("".join(["path,label\n", *rows]))
    with pytest.raises(InputError, match=r"p0, p1, p2 .*#group=\{\}/\* "):
        as_target(root)


def test_the_advice_names_patients_before_the_folders_below_them(tmp_path):
    for patient in range(4):
        write_classes(tmp_path / "set" / "xy"[patient // 2] / f"p{patient}", 2, 1, seed=patient)
    with pytest.raises(InputError, match=r"^[^\n]* p0, p1, p2 .*#group=\{\}/\*/\* "):
        as_target(tmp_path / "set", "#level=1")


def test_a_table_of_patients_beside_class_folders_is_not_passed_over(tmp_path):
    root = write_classes(tmp_path / "set", classes=2, images=4)
    paths = sorted(path.relative_to(root) for path in root.glob("*/*"))
    rows = [f"{path},p{at // 2},{path.parent}" for at, path in enumerate(paths)]
    (root / "rows.csv").write_text("\n".join(["file,patient_id,folder", *rows]))
    with pytest.raises(InputError, match=r"'patient_id' in rows\.csv"):
        as_target(root)
    assert as_target(root, "#group=none").groups is None
    (root / "rows.csv").write_text("\n".join(["file,patient_id,label", *rows]))
    assert as_target(root).groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_patient_of_the_source_is_no_part_of_a_target_from_the_same_table(data, tmp_path):
    root = tmp_path / "set"
    write_classes(root / "old", classes=2, images=4)
    write_classes(root / "new", classes=5, images=15, seed=1)
    resaved(root / "new" / "class0" / "00.png", root / "new" / "class0" / "copy")
    paths = sorted(root.glob("*/*/*"))
    rows = (f"{e},{e.parent.name},{'ann' if e.stem == '01' else e}\n" for e in paths)
    (root / "rows.csv").write_text("".join(["path,label,patient\n", *rows]))
    sides = {"source": f"{root}#only=old", "target": f"{root}#only=new"}
    with pytest.raises(InputError, match="5 images of the 76 "):
        in_study(data, tmp_path, **sides)
    apart = in_study(data, tmp_path, **sides, target_without=sides["source"]).target.dataset
    assert len(apart.items) == 71


def test_copies_that_do_not_name_their_original_are_refused_until_left_out(pets):
    (pets / "class0" / "01.png").rename(pets / "class0" / "aug_0_4471.png")
    with pytest.raises(InputError, match="aug_0_4471"):
        as_target(pets)
    assert len(as_target(pets, "#exclude=aug_*").items) == 5


def test_episodes_of_variable_size_keep_groups_apart():
    labels = np.arange(8).repeat(60)
    groups = np.random.RandomState(0).randint(120, size=len(labels))  # they span classes
    sampler = VariableSampler(queries=10, episodes=30, min_class_size=0, seed=0)
    episodes = sampler.draw(EpisodePool.of(labels, groups, "all"))
    for row in range(30):
        support, query = (e[row][e[row] != PADDING] for e in (episodes.support, episodes.query))
        assert set(groups[support]).isdisjoint(groups[query])
        assert set(labels[support]) == set(labels[query])
        assert set(np.bincount(labels[query])) <= {0, 10}


def test_novel_classes_lose_the_images_that_training_has(data, tmp_path):
    root = write_classes(tmp_path / "wider", classes=9, images=12, seed=7)
    shutil.copy(next((data / "base" / "class0").iterdir()), root / "class8" / "copy.png")
    assert len(in_study(data, tmp_path, target=root, novel_classes=True).target.dataset.items) == 36


def test_a_published_data_set_takes_the_option_for_several_labels(pets):
    (pets / "class2").rename(pets / "class0|class1")
    root = pets.rename(pets.with_name("dtd"))
    assert [len(as_target(root, each).items) for each in ("", "#multilabel=drop")] == [6, 4]
