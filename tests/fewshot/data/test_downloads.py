"""Downloads, with a real HTTP server on loopback standing in for every origin."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torchvision
from helpers import read, write_classes
from PIL import Image
from scipy.io import savemat
from typer.testing import CliRunner

from fsray.cli.app import app
from fsray.fewshot.api.fetch_and_check import download_for
from fsray.fewshot.data import transfer
from fsray.fewshot.data.fetch import split_digest
from fsray.fewshot.data.known import KNOWN, Download, SplitOrigin
from fsray.fewshot.data.workspace import Workspace
from fsray.study.grid import Grid

SPLIT = {"train": ["class0"], "val": ["class1"], "test": ["class2"]}


@pytest.fixture
def server(monkeypatch):
    state = SimpleNamespace(files={}, requests=[], cut_after=None, ranges=True, busy=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append((self.path, self.headers["Range"]))
            if state.busy:
                status, wait = state.busy.pop(0)
                self.send_response(status)
                self.send_header("Retry-After", wait)
                self.end_headers()
                return
            content = state.files.get(self.path)
            if content is None:
                self.send_error(404)
                return
            start = (
                int(self.headers["Range"][6:-1]) if self.headers["Range"] and state.ranges else 0
            )
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            self.wfile.write(content[start:][: state.cut_after])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("FSRAY_MIRROR", f"http://127.0.0.1:{http.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(transfer, "_PAUSE_SECONDS", 0)
        yield state
        http.shutdown()


@pytest.fixture
def published(server, tmp_path, monkeypatch):
    """`dtd`, as three classes in a 900 kB archive with a split beside it."""
    images = write_classes(tmp_path / "origin" / "dtd" / "images", classes=3, images=3, side=180)
    content = Path(shutil.make_archive(tmp_path / "dtd", "gztar", tmp_path / "origin")).read_bytes()
    split = {"train": ["class0"], "valid": ["class1"], "test": ["class2"]}
    server.files |= {"/home/dtd.tar.gz": content, "/home/split.json": json.dumps(split).encode()}
    known = replace(
        KNOWN["dtd"],
        classes=3,
        downloads=(Download("https://home/dtd.tar.gz", hashlib.md5(content).hexdigest()),),
        split=SplitOrigin("https://home/split.json", split_digest(SPLIT)),
    )
    monkeypatch.setitem(KNOWN, "dtd", known)
    return read(images).digest


def test_get_fetches_images_and_split_once(published, server, fsray_data, tmp_path):
    result = fsray_data("get", "dtd")
    assert (result.exit_code, "9 images in 3 classes" in result.stdout) == (0, True)
    dataset = read(tmp_path / "data" / "dtd")
    assert (dataset.digest, dataset.splits) == (published, SPLIT)
    assert (fsray_data("get", "dtd").exit_code, len(server.requests)) == (0, 2)
    present = [
        row["name"] for row in json.loads(fsray_data("list", "--json").stdout) if row["present"]
    ]
    assert present == ["dtd"]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(
    published, server, fsray_data, tmp_path, ranges
):
    server.cut_after, server.ranges = 2**17, ranges
    assert fsray_data("get", "dtd").exit_code == 2
    assert not (tmp_path / "data" / "dtd").exists()
    server.cut_after = None
    assert fsray_data("get", "dtd").exit_code == 0
    assert server.requests[4][1] == f"bytes={2**19 if ranges else 2**17}-"
    assert read(tmp_path / "data" / "dtd").digest == published


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "404"),
        (b"<!DOCTYPE html>Sign in", "a web page"),
        (b"other bytes", "published checksum"),
    ],
)
def test_a_bad_download_keeps_nothing_and_says_what_to_do(
    published, server, fsray_data, tmp_path, content, message
):
    server.files["/home/dtd.tar.gz"] = content
    result = fsray_data("get", "dtd")
    assert result.exit_code == 2
    assert all(
        text in result.stderr
        for text in (message, "robots.ox.ac.uk", str(tmp_path / "data" / "dtd"))
    )
    assert not [
        path for path in (tmp_path / "data").rglob("*") if path.is_file() and path.stat().st_size
    ]


def test_a_download_says_its_size_first_and_waits_for_a_busy_server(
    published, server, fsray_data, tmp_path, monkeypatch
):
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=(pauses := []).append))
    server.busy = [(429, "7200")]
    refused = fsray_data("get", "dtd").stderr
    assert refused.index("about 630 MB") < refused.index("asks to wait 120 minutes")
    server.busy = [(503, "0")] * 9
    assert "503" in fsray_data("get", "dtd").stderr.rpartition("failed")[2]
    pauses.clear()
    server.busy = [(429, "30"), (503, "soon")]
    assert (fsray_data("get", "dtd").exit_code, pauses) == (0, [30, 0])
    assert read(tmp_path / "data" / "dtd").digest == published


def packed(files, kind="tar"):
    content = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(content, "w") as archive:
            for name, inner in files.items():
                archive.writestr(name, inner)
        return content.getvalue()
    with tarfile.open(fileobj=content, mode="w:gz" if kind == "gz" else "w") as archive:
        for name, inner in files.items():
            (member := tarfile.TarInfo(name)).size = len(inner)
            archive.addfile(member, io.BytesIO(inner))
    return content.getvalue()


def picture(shade):
    Image.new("L", (4, 4), shade).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def offer(server, name, *contents):
    urls = (each.url.removeprefix("https:/") for each in KNOWN[name].downloads)
    server.files |= dict(zip(urls, contents, strict=True))


def test_isic_and_chestx_need_no_login(server, fsray_data):
    truth = "ISIC2018_Task3_Training_GroundTruth"
    labels = {f"{truth}/{truth}.csv": "image,MEL,NV\nI_1,1.0,0.0\nI_2,0.0,1.0"}
    images = {f"ISIC2018_Task3_Training_Input/I_{n}.jpg": picture(n) for n in (1, 2)}
    offer(
        server,
        "isic",
        packed(labels, "zip"),
        packed(images, "zip"),
        b"image,lesion_id\nI_1,a\nI_2,b",
    )
    assert "2 images in 2 classes" in fsray_data("get", "isic").stdout

    rows = [f"{n}.png,{('Mass', 'Nodule', 'No Finding')[n % 3]}" for n in range(12)]
    parts = [packed({f"images/{n}.png": picture(n)}, "gz") for n in range(12)]
    offer(server, "chestx", "\n".join(["Image Index,Finding Labels", *rows]).encode(), *parts)
    assert "8 images in 2 classes" in fsray_data("get", "chestx").stdout
    assert fsray_data("check", "chestx").exit_code == 0


@pytest.mark.parametrize("copy", [None, b"other bytes", "the same"])
def test_a_faster_copy_counts_only_with_the_checksum(
    published, server, fsray_data, monkeypatch, copy
):
    origin = replace(KNOWN["dtd"].downloads[0], copies=("https://copy/dtd",))
    monkeypatch.setitem(KNOWN, "dtd", replace(KNOWN["dtd"], downloads=(origin,)))
    server.files["/copy/dtd"] = server.files["/home/dtd.tar.gz"] if copy == "the same" else copy
    assert "9 images in 3 classes" in fsray_data("get", "dtd").stdout
    assert ("/home/dtd.tar.gz" in dict(server.requests)) == (copy != "the same")


def test_only_the_images_that_are_used_are_unpacked(server, fsray_data, tmp_path):
    names = [f"places/{part}/bay/{n:03}.jpg" for part in ("train", "val") for n in range(202)]
    server.files[KNOWN["places"].downloads[0].url.removeprefix("http:/")] = packed(
        dict.fromkeys(reversed(names), picture(0))
    )
    assert fsray_data("get", "places").exit_code == 0
    root = tmp_path / "data" / "places"
    assert sorted(str(path.relative_to(root)) for path in root.rglob("*.jpg")) == names[:200]


WORDNET = {"train": "n00000001", "val": "n00000002", "test": "n00000003"}


def write_imagenet(folder, form):
    """Four classes, each with the images 5, 30 and 100, and two validation images."""
    classes = [f"n{number:08}" for number in range(1, 5)]
    train = {c: {f"{c}_{n}.JPEG": picture(n) for n in (100, 30, 5)} for c in classes}
    val = {f"ILSVRC2012_val_{n:08}.JPEG": picture(n) for n in (1, 2)}
    if form.startswith("kaggle"):
        files = {f"train/{c}/{name}": each for c in classes for name, each in train[c].items()}
        files |= {f"val/{name}": each for name, each in val.items()}
        files = {f"ILSVRC/Data/CLS-LOC/{name}": each for name, each in files.items()}
        rows = (f"{name[:-5]},{c} 1 1 2 2" for name, c in zip(val, classes[::-3], strict=True))
        files["LOC_val_solution.csv"] = "\n".join(["ImageId,PredictionString", *rows]).encode()
        if form == "kaggle's zip":
            files = {"imagenet-object-localization-challenge.zip": packed(files, "zip")}
    else:
        synsets = np.array(list(enumerate(classes, 1)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
        savemat(meta := io.BytesIO(), {"synsets": synsets})
        truth = "data/ILSVRC2012_validation_ground_truth.txt"
        kit = packed({"data/meta.mat": meta.getvalue(), truth: b"4\n1\n"}, "gz")
        files = {f"{c}.tar": packed(train[c]) for c in classes}
        files = {"ILSVRC2012_img_train.tar": packed(files)} if form == "tar of tars" else files
        files |= {"ILSVRC2012_img_val.tar": packed(val), "ILSVRC2012_devkit_t12.tar.gz": kit}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


FORMS = ["kaggle's zip", "kaggle's folders", "tar of tars", "tars"]


@pytest.mark.parametrize("form", FORMS)
def test_imagenet_as_either_site_gives_it(tmp_path, form):
    write_imagenet(tmp_path / "imagenet", form)
    train, val = read(tmp_path / "imagenet"), read(tmp_path / "imagenet_val")
    assert (len(train.items), train.classes) == (12, [f"n0000000{n}" for n in "1234"])
    assert [(item.label[-1], item.name[-6]) for item in val.items] == [("1", "2"), ("4", "1")]


@pytest.mark.parametrize("folder", ["imagenet", "mini_imagenet"])
@pytest.mark.parametrize("form", FORMS)
def test_mini_imagenet_is_chosen_from_it(server, fsray_data, tmp_path, monkeypatch, form, folder):
    split = {part: [label] for part, label in WORDNET.items()}
    origin = SplitOrigin("https://home/{part}.csv", split_digest(split))
    monkeypatch.setitem(KNOWN, "mini_imagenet", replace(KNOWN["mini_imagenet"], split=origin))
    for part, label in WORDNET.items():
        server.files[f"/home/{part}.csv"] = f"filename,label\n{label}00000002.jpg,{label}".encode()
    write_imagenet(tmp_path / "data" / folder, form)
    assert "3 images in 3 classes" in fsray_data("get", "mini_imagenet").stdout
    assert not list((tmp_path / "out").rglob("n00000004*"))
    dataset = read(tmp_path / "data" / "mini_imagenet")
    assert [item.name[-8:] for item in dataset.items] == ["_30.JPEG"] * 3
    assert dataset.splits == split


def test_a_split_that_is_not_the_published_one_is_refused(published, server, fsray_data, tmp_path):
    server.files["/home/split.json"] = (
        b'{"train": ["class1"], "valid": ["class0"], "test": ["class2"]}'
    )
    assert "does not hold the published split" in fsray_data("get", "dtd").stderr
    assert read(tmp_path / "data" / "dtd").splits == {}


@pytest.mark.parametrize(
    ("suffix", "form"),
    [("csv", "filename,label\n1.jpg,{0}\n2.jpg,{0}\n"), ("json", '[["coarse", "{0}"]]')],
)
def test_a_split_in_three_files_is_put_beside_an_archive(
    server, fsray_data, pets, tmp_path, monkeypatch, suffix, form
):
    shutil.make_archive(tmp_path / "data" / "mini_imagenet", "zip", pets)
    server.files |= {
        f"/home/{part}.{suffix}": form.format(name).encode() for part, (name,) in SPLIT.items()
    }
    origin = SplitOrigin(f"https://home/{{part}}.{suffix}", split_digest(SPLIT))
    monkeypatch.setitem(
        KNOWN, "mini_imagenet", replace(KNOWN["mini_imagenet"], classes=3, split=origin)
    )
    assert fsray_data("get", "mini_imagenet").exit_code == 0
    assert read(tmp_path / "data" / "mini_imagenet").splits == SPLIT


def test_a_file_for_each_class(published, server, fsray_data, tmp_path, monkeypatch):
    np.save(tmp_path / "drawings.npy", np.ones((2, 784), np.uint8))
    server.files |= {
        f"/home/class{n}.npy": (tmp_path / "drawings.npy").read_bytes() for n in range(3)
    }
    changes = {
        "classes": 3,
        "file_of_class": "https://home/{name}.npy",
        "split": KNOWN["dtd"].split,
    }
    monkeypatch.setitem(KNOWN, "quickdraw", replace(KNOWN["quickdraw"], **changes))
    assert "6 images in 3 classes" in fsray_data("get", "quickdraw").stdout
    assert read(tmp_path / "data" / "quickdraw").splits == SPLIT


def test_only_the_first_drawings_are_fetched(published, server, fsray_data, tmp_path, monkeypatch):
    drawings = np.random.RandomState(0).randint(256, size=(1500, 784), dtype=np.uint8)
    np.save(content := io.BytesIO(), drawings)
    server.files |= {f"/home/class{n}.npy": content.getvalue() for n in range(3)}
    server.cut_after = 1200 * 784
    changes = {"file_of_class": "https://home/{name}.npy", "split": KNOWN["dtd"].split}
    monkeypatch.setitem(KNOWN, "quickdraw", replace(KNOWN["quickdraw"], **changes))
    assert fsray_data("get", "quickdraw").exit_code == 0
    assert not any(resumed for _, resumed in server.requests)
    assert (np.load(tmp_path / "data" / "quickdraw" / "class2.npy") == drawings[:1000]).all()


def test_a_study_downloads_only_what_it_needs(published, server, tmp_path):
    workspace = Workspace(tmp_path / "cache")
    download_for(
        Grid.of({"source": "glyphs", "target": ["dtd", "digits"]}), tmp_path / "data", workspace
    )
    assert [path for path, _ in server.requests] == ["/home/dtd.tar.gz"]
    download_for(Grid.of({"source": "dtd", "target": "digits"}), tmp_path / "data", workspace)
    assert [path for path, _ in server.requests][1:] == ["/home/split.json"]


def test_the_download_option_reaches_the_origin_and_the_run(published, tmp_path):
    options = [
        "--download",
        "--set",
        "target=dtd",
        "--data",
        tmp_path / "data",
        "--out",
        tmp_path / "out",
    ]
    result = CliRunner().invoke(app, list(map(str, ["run", "ablation_affines", *options])))
    assert "Too few classes in dtd (its labelled 80%): it has 3" in result.stderr


def test_what_needs_a_login_says_where_to_get_it_and_where_to_put_it(server, fsray_data, tmp_path):
    result = fsray_data("get", "crop_diseases")
    assert (result.exit_code, server.requests) == (2, [])
    assert f"plant-disease, and put it in {tmp_path}/data/crop_diseases" in result.stderr
    assert "Did you mean 'eurosat'" in fsray_data("get", "eurosa").stderr


def test_the_small_preset_needs_no_login_and_checksums_are_torchvisions():
    assert all(
        KNOWN[name].is_downloadable
        for name in ("cifar_fs", "eurosat", "dtd", "gtsrb", "flowers102")
    )
    source = "".join(
        path.read_text() for path in Path(torchvision.datasets.__file__).parent.glob("*.py")
    )
    checksums = [each.md5 for known in KNOWN.values() for each in known.downloads if each.md5]
    assert checksums
    assert [md5 for md5 in checksums if md5 not in source] == []
