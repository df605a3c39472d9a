import io
import shutil
import tarfile
import zipfile

import pytest
from helpers import read

from fsray import InputError
from fsray.fewshot.data import archives


def zip_of(path, *members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return path


def tar_of(path, name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    with tarfile.open(path, "a") as archive:
        archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_under_the_data_folder_is_the_same_data_set(pets, tmp_path, format):
    (pets / "splits").mkdir()
    (pets / "splits" / "train.txt").write_text("class1")
    shutil.make_archive(tmp_path / "packed" / "pets", format, tmp_path, "pets")
    packed = read(tmp_path / "packed" / "pets")
    assert (packed.digest, packed.splits) == (read(pets).digest, {"train": ["class1"]})


def test_a_changed_archive_is_unpacked_again(tmp_path):
    first = read(zip_of(tmp_path / "set.zip", ("a/1.png", "x"), ("b/1.png", "y"))).digest
    assert read(zip_of(tmp_path / "set.zip", ("a/1.png", "x"), ("b/1.png", "z"))).digest != first


def test_names_as_windows_and_macos_write_them(tmp_path):
    path = zip_of(tmp_path / "set.zip", ("set\\cat\\1.png", "x"), ("set/caf??/1.png", "y"))
    path.write_bytes(path.read_bytes().replace(b"caf??", "café".encode()))
    assert read(path).classes == ["café", "cat"]


def test_a_link_inside_a_tar_is_its_target(tmp_path):
    path = tar_of(tmp_path / "set.tar", "cat/1.png", b"pixels")
    tar_of(path, "dog/1.png", type=tarfile.SYMTYPE, linkname="../cat/1.png")
    assert len({item.digest for item in read(path).items}) == 1


@pytest.mark.parametrize(
    "name", ["../../../escaped.png", "a\\..\\..\\..\\..\\escaped.png", "{}/escaped.png"]
)
@pytest.mark.parametrize("pack", [tar_of, lambda path, *member: zip_of(path, member)])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, pack, name):
    with pytest.raises(InputError, match="outside its folder"):
        read(pack(tmp_path / "set.tar", name.format(tmp_path), b"x"))
    assert not list(tmp_path.rglob("*escaped*"))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_to_the_disk_and_special_files_are_refused(tmp_path, kind):
    (tmp_path / "own.png").write_text("private")
    with pytest.raises(InputError, match="no file or link to one inside"):
        read(
            tar_of(tmp_path / "set.tar", "cat/1.png", type=kind, linkname=str(tmp_path / "own.png"))
        )


@pytest.mark.parametrize(("limit", "words"), [("MAX_BYTES", "1 TB"), ("MAX_FILES", "1 files")])
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, limit, words):
    monkeypatch.setattr(archives, limit, 1)
    with pytest.raises(InputError, match=words):
        read(zip_of(tmp_path / "set.zip", ("a/1.png", "x"), ("b/1.png", "y")))


def test_a_bomb_is_refused_by_its_header(tmp_path):
    info = tarfile.TarInfo("a/1.png")
    info.size = 2 * 10**9
    (tmp_path / "set.tar").write_bytes(info.tobuf())
    with pytest.raises(InputError, match="200 times its size"):
        read(tmp_path / "set.tar")


@pytest.mark.parametrize(("format", "length"), [("zip", 3000), ("gztar", 3000), ("tar", 3000)])
def test_half_an_archive_is_refused_and_leaves_nothing(pets, tmp_path, format, length):
    path = tmp_path / shutil.make_archive(tmp_path / "half", format, pets)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"Cannot unpack .*half"):
        read(path)
    assert not list((tmp_path / ".cache" / "unpacked").iterdir())


def test_a_tar_cut_between_two_files_is_refused(tmp_path):
    path = tar_of(tar_of(tmp_path / "set.tar", "cat/1.png", b"x"), "dog/1.png", b"y")
    path.write_bytes(path.read_bytes()[:1024])
    with pytest.raises(InputError, match="cut short"):
        read(path)


def test_an_archive_of_folders_nested_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="nested deeper than the limit of 100"):
        read(zip_of(tmp_path / "set.zip", ("d/" * 1100 + "1.png", "x")))
