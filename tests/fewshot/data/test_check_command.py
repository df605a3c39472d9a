"""What `fsray data check` finds and prints."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import read, write_classes, write_image
from PIL import Image


def test_check_of_a_sound_data_set(fsray_data, tmp_path):
    root = write_classes(tmp_path / "[sound]", classes=2, images=25)
    result = fsray_data("check", root, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["images"], found["problems"]) == (0, 50, [])
    assert (found["classes"], found["max_shots"]["all"]) == ({"class0": 25, "class1": 25}, 10)
    assert Image.open(found["contact_sheet"]).height == 2 * 76 + 4
    shown = fsray_data("check", root).stdout
    assert all(text in shown for text in ("[sound]", "class folders", "No problems found"))


def test_check_says_that_one_class_is_too_few(fsray_data, tmp_path):
    root = write_classes(tmp_path / "lone", classes=1, images=1)
    problems = json.loads(fsray_data("check", root, "--json").stdout)["problems"]
    assert problems == ["It has one class, 'class0'. A study needs at least two."]
    shown = fsray_data("check", root).stdout
    assert "1 image in 1 class," in shown
    assert problems[0] in shown


def test_check_names_every_problem(fsray_data, pets):
    (pets / "splits").mkdir()
    (pets / "splits" / "train.txt").write_text("class0\nclass1")
    (pets / "splits" / "test.txt").write_text("class2")
    for source, copy in (("0/00", "1/copy"), ("1/00", "2/copy"), ("2/00", "2/again")):
        shutil.copy(pets / f"class{source}.png", pets / f"class{copy}.png")
    (pets / "class0" / "torn.png").write_bytes(b"\x89PNG")
    Image.new("RGB", (8, 8)).save(pets / "class0" / "black.png")
    write_image(pets / "class9" / "1.png")
    refused = fsray_data("check", pets, "--json")
    assert (refused.exit_code, "#conflicts=drop" in json.loads(refused.stdout)["refusal"]) == (
        2,
        True,
    )
    result = fsray_data("check", f"{pets}#conflicts=keep", "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["images"], found["groups"]) == (1, 12, 9)
    assert sorted(problem.replace(f"{pets}", "") for problem in found["problems"]) == [
        "#conflicts=keep: classes in no part of the split: class9.",
        "Equal images: /class0/00.png = /class1/copy.png",
        "Equal images: /class1/00.png = /class2/copy.png",
        "Equal images: /class2/00.png = /class2/again.png",
        "Of one colour, or nearly black: /class0/black.png",
        "Unreadable: /class0/torn.png (not an image)",
    ]


def test_checking_again_reads_only_the_image_that_changed(fsray_data, pets, monkeypatch):
    first, opened, read_bytes = fsray_data("check", pets, "--json").stdout, set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.add(path) or read_bytes(path))
    assert (fsray_data("check", pets, "--json").stdout, opened) == (first, set())
    changed = write_image(pets / "class0" / "00.png")
    read(pets)
    opened.clear()
    write_image(changed, "red")
    read(pets)
    assert opened == {changed}


def test_labels_are_spelled_out_on_a_terminal_that_lacks_their_script(pets, tmp_path):
    (pets / "class0").rename(pets / "猫")
    command = [sys.executable, "-m", "fsray", "data", "check", pets, "--out", tmp_path / "out"]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert rb"\u732b" in shown
