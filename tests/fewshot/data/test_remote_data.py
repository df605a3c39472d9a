"""`--data s3://...`, against a real S3 server."""

import shutil

import pytest
from helpers import read, write_classes

from fsray import InputError
from fsray.fewshot.data.remote import RemoteData
from fsray.store.files import open_files


@pytest.fixture
def remote(bucket, tmp_path):
    files = open_files(f"{bucket}/my data")
    for name in ("pets", "pets2"):
        for file in write_classes(tmp_path / name, classes=3, images=2).glob("*/*"):
            files.upload(file.relative_to(tmp_path).as_posix(), file)
    return files


def fetched(remote, name="pets", download=True):
    """The copy, and how many files it took."""
    copy, reports = RemoteData(remote.location + "/"), []
    copy.bring(name, lambda *report: reports.append(report), download)
    return copy.folder / name, len(reports)


def test_only_the_named_data_set_is_copied_and_only_once(remote, tmp_path):
    copy, count = fetched(remote)
    assert (count, read(copy).digest) == (6, read(tmp_path / "pets").digest)
    assert not copy.with_name("pets2").exists()
    assert fetched(remote)[1] == fetched(remote, download=False)[1] == 0


def test_the_copy_follows_changes_on_either_side(remote):
    copy, _ = fetched(remote)
    remote.write("pets/class0/00.png", b"new")
    for number in range(2):
        remote.delete(f"pets/class2/0{number}.png")
    (copy / "class1" / "00.png").write_bytes(b"damaged")
    assert fetched(remote)[1] == 2
    assert sorted(path.name for path in copy.iterdir()) == ["class0", "class1"]
    for name in ("pets/class0/00.png", "pets/class1/00.png"):
        assert (copy.parent / name).read_bytes() == remote.read(name)


def test_a_plan_fetches_nothing_and_a_missing_data_set_is_named(remote):
    with pytest.raises(InputError, match="pets is yet to fetch from s3://"):
        fetched(remote, download=False)
    with pytest.raises(InputError, match=r"there is no s3://.*/my data/cats/"):
        fetched(remote, "cats")
    assert fetched(remote, "digits")[1] == 0  # built in


def test_a_key_cannot_place_a_file_outside_the_copy(remote, tmp_path):
    remote.write("pets/../../escaped", b"x")
    with pytest.raises(InputError, match="cannot be a file's name"):
        fetched(remote)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("download", [False, True])
def test_a_copy_that_would_fill_the_disk_is_not_begun(download, remote, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"has 0 MB free\. Make room"):
        fetched(remote, download=download)
    assert not list((tmp_path / "node").rglob("*.png"))
