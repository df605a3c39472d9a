import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from helpers import plan_for, read, run_without_ray, write_classes, write_image

from fsray import InputError, table_reading
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.sampling import EpisodeSampler

LABELS = {"a.png": "007", "b b.png": "7x", "c.png": "NA", "é.png": "crème, brûlée"}
CLEAN = 'path,label\nimg/a.png,007\nimg/b b.png,7x\nimg/c.png,NA\nimg/é.png,"crème, brûlée"\n'


@pytest.fixture
def flat(tmp_path):
    for shade, name in enumerate(LABELS):
        write_image(tmp_path / "flat" / "img" / name, (shade, 99, 99))
    return tmp_path / "flat"


def labelled(dataset):
    return {item.name.rpartition("/")[2]: item.label for item in dataset.items if item.digest}


def with_table(flat, content, name="labels.csv"):
    (flat / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return flat


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("g,", "g\t").replace("h,", "h\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace("g,", "g;").replace("h,", "h;"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n,,,\n\n"),
        "Name:,My scans\nScans, exported 2024\n\nImage,\n" + CLEAN,
        CLEAN.replace("path,label", " File Name , Class_Name"),
        CLEAN.replace("path,label", "Datei,Klasse"),
        CLEAN.replace("path,label\n", ""),
        CLEAN.replace("img/c", "path,label\nimg/c"),
        CLEAN.replace("img/", "C:\\Users\\me\\IMG\\"),
        CLEAN.replace("img/", "./img\\"),
        CLEAN.replace("img/", "").replace(".png", ""),
        ',id,label,file\n0,9,007,a.png\n1,8,7x,b b.png\n2,7,NA,c.png\n3,6,"crème, brûlée",é.png',
        'image,007,7x,NA,"crème, brûlée"\na,1,0,0,0\nb b,0,1.0e+00,0,0\nc,,,TRUE,\né,0,0,0,1\n',
        CLEAN.replace("e, b", "e,\xa0b"),
    ],
    ids=range(19),
)
def test_tables_as_people_save_them(flat, content):
    with_table(flat, content)
    for dataset in (read(flat), read(flat / "labels.csv")):
        assert (labelled(dataset), len(dataset.items), dataset.warnings) == (LABELS, 4, ())


ROWS = CLEAN.removeprefix("path,label\n")


@pytest.mark.parametrize(
    "content",
    [
        ROWS.replace("a.png", "a"),
        ROWS.replace("img/", "").replace("a.png", "a").replace("b.png", "b"),
        ROWS.replace(".png", ""),
        "My scans, 2024, all\n" + ROWS.replace(".png", ""),
        "Datei,Klasse\n" + ROWS.replace(".png", ""),
        "0,1\n" + ROWS,
        "007;a.png\n7x;b b.png\nNA;c.png\ncrème, brûlée;é.png",
        ROWS + "path,label\n",
        'a,007\nb b,7x\nc,NA\npath,label\né,"crème, brûlée"',
    ],
    ids=range(9),
)
def test_no_row_is_taken_for_a_header_or_a_title(flat, content):
    with_table(flat, content)
    for dataset in (read(flat), read(flat / "labels.csv")):
        assert (labelled(dataset), len(dataset.items), dataset.warnings) == (LABELS, 4, ())


def test_a_label_that_sounds_like_a_heading_makes_no_header(flat):
    dataset = read(with_table(flat, "a,photo\nc,sketch\né,photo") / "labels.csv")
    assert labelled(dataset) == {"a.png": "photo", "c.png": "sketch", "é.png": "photo"}


def test_a_header_that_sorting_put_far_down_is_found(tmp_path):
    root = write_classes(tmp_path / "set", classes=2, images=20, side=2)
    rows = [f"{path},{path.parent.name},p{path.stem}" for path in root.glob("*/*")]
    (tmp_path / "top.csv").write_text("\n".join(["path,label,group", *rows]))
    (tmp_path / "sorted.csv").write_text("\n".join(sorted(["path,label,group", *rows])))
    assert read(tmp_path / "sorted.csv").digest == read(tmp_path / "top.csv").digest


def test_a_log_whose_numbers_are_also_image_names_is_no_second_label_table(tmp_path):
    for number in (0, 1, 2):
        write_image(tmp_path / "set" / f"{number}.png")
    with_table(tmp_path / "set", "epoch,loss\n1,0.5\n2,0.4", "log.csv")
    dataset = read(with_table(tmp_path / "set", "0,1\n0.png,1\n1.png,0\n2.png,1"))
    assert labelled(dataset) == {"0.png": "1", "1.png": "0", "2.png": "1"}


def test_a_table_past_a_limit_is_refused_unless_it_only_lies_beside_classes(pets, monkeypatch):
    monkeypatch.setattr(table_reading, "MAX_ROWS", 2)
    with_table(pets, "path,label\n" + "class0/00.png,x\n" * 3)
    with pytest.raises(InputError, match="rows, more than the limit of 2"):
        read(pets / "labels.csv")
    dataset = read(pets)
    assert (len(dataset.items), "more than the limit of 2" in dataset.warnings[0]) == (6, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("labels", [("森林", "湖泊"), ("苹果", "玫瑰"), ("λ1", "Ж→"), ("😀", "é")])
def test_valid_unicode_is_never_taken_for_windows_text(flat, labels, encoding):
    content = "path,label\na.png,{}\nc.png,{}\n".format(*labels).encode(encoding)
    assert tuple(labelled(read(with_table(flat, content))).values()) == tuple(sorted(labels))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\nimg/a.png,x\nimg/c.png,\n", "line 3, has no 'label'"),
        ("path,label,group\nimg/a.png,x,\n", "line 2, has no 'group'"),
        ("path,label\nimg/a.png,x,y\n", "line 2, has more fields"),
        ("path,label\nimg/a.png,x\na.png,y\n", "listed as both x and y"),
        ("path,label,class\nimg/a.png,x,1\nimg/c.png,x,2\n", "both 'label' and 'class'"),
        ("image,x,y\na,1,0\nc,1,1\n", "line 3, marks 2"),
        ("image,x,y\na,1,0\nb,0,1\nc,#N/A,1\nd,1,0", "line 4, has '#N/A' under 'x'"),
        ('path,label,note\na.png,x,"blurry\nc.png,y,\n', "line 2, has a quote that is not closed"),
        ("path,label,split\na.png,x,train\nc.png,y,spare", "line 3, has 'spare'"),
        ("path,width,height\nimg/a.png,8,8\n", "no column of labels"),
        ("path,group\nimg/a.png,1\n", "no column of labels"),
        ("img/a.png,\nimg/c.png,x\n", "line 1, has no 'column 2'"),
        ("gone,x\nimg/c.png,x\n", "line 1, could be a header, or a row whose image is missing"),
        ("img/a.png,x,p1\nimg/c.png,y,p2\n", "no header to say which column is the label"),
        ("path,label\n", "no rows"),
        ("", "no column of images"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(flat, content, message):
    with pytest.raises(InputError, match=f"labels.csv.*{message}"):
        read(with_table(flat, content))


def test_an_empty_column_of_labels_is_not_replaced_by_another(flat):
    with pytest.raises(InputError, match="#label=age"):
        read(with_table(flat, "path,label,age\nimg/a.png,,31\nimg/c.png,,47\n"))


def test_a_name_is_never_matched_to_another_folders_file(flat):
    write_image(flat / "other" / "a.png")
    assert labelled(read(with_table(flat, "path,label\ncat/c.png,x\nimg/a.png,y"))) == {
        "a.png": "y"
    }
    with pytest.raises(InputError, match=r"'a\.png' could be"):
        read(with_table(flat, "path,label\na.png,x"))


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path):
    root = tmp_path / "set"
    for path in ("p1/img/1.png", "p2/img/2.png", "train/3.png", "test/3.png", "test/4.png"):
        write_image(root / path)
    for home in ("", "D:/scans/"):
        with_table(
            root,
            f"path,label\n{home}p1/img/1.png,x\n{home}p2/img/2.png,y\n{home}p3/img/1.png,z\n.,z",
        )
        assert [bool(item.digest) for item in read(root).items] == [True, True, False, False]
    dataset = read(with_table(root, "file,label\n3.png,x\n4.png,x", "train.csv") / "train.csv")
    assert [item.name.removeprefix(str(root)) for item in dataset.items if item.digest] == [
        "/train/3.png"
    ]


def test_repeated_rows_and_unlisted_images_are_reported(flat):
    dataset = read(with_table(flat, "path,label\na.png,x\nc.png,y\nimg/a.png,x\n"))
    assert len(dataset.items) == 2
    assert dataset.warnings == (
        "flat: listed twice, and counted once: a.png.",
        "flat: left out images that no row names: b b.png, é.png.",
    )


def test_a_missing_file_refuses_a_study_by_name(flat, data, tmp_path):
    with pytest.raises(InputError, match=r"gone.png \(No such file"):
        plan_for(data, tmp_path, {"target": with_table(flat, CLEAN + "img/gone.png,NA\n")})


def test_a_table_gives_the_same_data_set_as_its_class_folders(pets):
    expected = read(pets).digest
    rows = [f"{path},{path.parent.name}" for path in sorted(pets.glob("*/*"), reverse=True)]
    (pets.parent / "list.csv").write_text("\n".join(rows))
    assert read(pets.parent / "list.csv").digest == expected


def test_class_splits_come_from_a_column_or_from_the_files_names(flat):
    splits = {"train": ["x"], "test": ["y"]}
    assert read(with_table(flat, "file,label,split\na.png,x,Train\nc.png,y,test")).splits == splits
    with_table(flat, "file,label\na.png,x", "train.csv")
    with_table(flat, "file\tlabel\nc.png\ty", "test.tsv")
    with pytest.raises(InputError, match="several label files"):
        read(flat)
    (flat / "labels.csv").unlink()
    assert read(flat).splits == splits


def test_groups_reach_every_stage(data, tmp_path, monkeypatch):
    root = write_classes(tmp_path / "scans", classes=4, images=16)
    rows = [f"{path},{path.parent.name},p{int(path.stem) // 2}" for path in root.glob("*/*")]
    (root / "scans.csv").write_text("\n".join(["path,label,Patient ID", *rows]))
    groups, seen, pools = read(root).groups, set(), []
    request, draw = ImageBank.request, EpisodeSampler.draw
    monkeypatch.setattr(
        EpisodeSampler, "draw", lambda self, pool: pools.append(pool) or draw(self, pool)
    )
    settings = {"source": "none", "target": root, "method": ["baseline", "fine_affine"]}
    run_without_ray(data, tmp_path, settings)
    assert len(pools) == 3  # the check, and the two methods
    assert all((pool.groups == groups[pool.indices]).all() for pool in pools)

    monkeypatch.setattr(
        ImageBank, "request", lambda bank, at: seen.update(groups[at]) or request(bank, at)
    )
    monkeypatch.setattr("fsray.fewshot.stages.features.Features.run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):  # stops after AdaBN
        run_without_ray(data, tmp_path, settings | {"method": "adabn"})
    assert seen
    assert seen.isdisjoint(pools[0].groups)
    with pytest.raises(InputError, match="Too few groups"):
        plan_for(data, tmp_path, settings | {"shots": 5, "queries": 7, "pool": "labelled80"})


def test_closer_look_lists_from_another_machine(pets):
    expected, names = read(pets).digest, ["class0", "class1", "class2"]
    for label, part in enumerate(("base", "val", "novel")):
        files = [f"/home/other/images/class{label}/0{n}.png" for n in range(2)]
        content = {"label_names": names, "image_names": files, "image_labels": [label] * 2}
        (pets / f"{part}.json").write_text(json.dumps(content))
    dataset = read(pets)
    assert dataset.digest == expected
    assert dataset.splits == {"train": ["class0"], "val": ["class1"], "test": ["class2"]}
    assert read(pets / "novel.json").classes == ["class2"]
    (pets / "val.json").write_text("{}")
    with pytest.raises(InputError, match=r"val\.json: KeyError"):
        read(pets)


def test_hugging_face_parquet(pets, tmp_path):
    folder, names = tmp_path / "hub" / "data", ["class2", "class0", "class1"]
    folder.mkdir(parents=True)
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    for part, pattern in (("train", "*[01]/*"), ("test", "*2/*")):
        files = sorted(pets.glob(pattern))
        images = [{"bytes": path.read_bytes(), "path": path.name} for path in files]
        labels = [names.index(path.parent.name) for path in files]
        table = pyarrow.table(
            {"image": [*images, images[0]], "label": [*labels, -1]}, metadata=metadata
        )
        pyarrow.parquet.write_table(table, folder / f"{part}-00000-of-00001.parquet")
    dataset = read(folder.parent)
    assert dataset.digest == read(pets).digest
    assert dataset.splits == {"train": ["class0", "class1"], "test": ["class2"]}
    assert "1 row of test-00000-of-00001.parquet that has no label" in dataset.warnings[0]
    assert dataset.items[0].read().size == (20, 20)

    write_image(folder.parent / "assets" / "banner.png")
    assert read(folder.parent).digest == dataset.digest
    shutil.copytree(folder, folder.parent / "another configuration")
    with pytest.raises(InputError, match="data sets of their own"):
        read(folder.parent)

    shutil.copy(pets / "class0" / "00.png", folder / "broken.parquet")
    with pytest.raises(InputError, match=r"Cannot read .*broken\.parquet"):
        read(folder / "broken.parquet")


@pytest.mark.parametrize("name", ["base.json", "train.parquet"])
def test_a_list_past_a_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(table_reading, "MAX_ROWS", 2)
    monkeypatch.setattr(table_reading, "MAX_TEXT_BYTES", 2)
    columns = {"image": [b"x"] * 3, "label": [0] * 3}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "train.parquet")
    (tmp_path / "base.json").write_text('{"image_names": []}')
    with pytest.raises(InputError, match="than the limit of 2"):
        read(tmp_path / name)
