"""Text from users' files is shown on a terminal, and never obeyed by it."""

import json
import traceback

import pytest
from helpers import fsray_command, read, write_image

from fsray import InputError
from fsray.running.console import stderr_console

# It sets the window's title, clears the screen, returns to the line's start and reverses the rest.
NAME = "a\x1b]0;title\x07\x9b2J\r\u202eb"
SHOWN = r"a\x1b]0;title\x07\x9b2J\r\u202eb"


def acting(text):
    return {character for character in text if not character.isprintable()} - {"\n"}


def test_a_class_name_is_spelled_out_in_a_check_and_whole_in_its_json(pets, tmp_path):
    (pets / "class0").rename(pets / NAME)
    (pets / NAME / "torn.png").write_bytes(b"")
    write_image(pets / "two\nlines" / "1.png")
    check = ("data", "check", pets, "--out", tmp_path / "out")
    output = fsray_command(*check).output
    assert (acting(output), output.count(SHOWN)) == (set(), 2)
    assert "two\\nlines" in output
    assert json.loads(fsray_command(*check, "--json").stdout)["classes"][NAME] == 3


def test_a_tables_arms_and_headings_are_spelled_out(tmp_path):
    rows = [f"{arm},x,{seed},{60 + seed * len(arm)}" for arm in ("bn", "f\x1bc") for seed in (0, 1)]
    (tmp_path / "runs.csv").write_text("\n".join(["norm,t\x1bc,seed,accuracy", *rows]))
    compare = ("compare", tmp_path / "runs.csv", "--by", "norm", "--axes", "t\x1bc", "--baseline")
    for baseline, shown in (("bn", r"t\x1bc"), ("absent", r"f\x1bc")):
        output = fsray_command(*compare, baseline).output
        assert (acting(output), shown in output) == (set(), True)


def test_an_error_is_spelled_out_in_a_programs_traceback(pets):
    (pets / NAME).symlink_to("nowhere")
    with pytest.raises(InputError) as refusal:
        read(pets)
    assert SHOWN in "".join(traceback.format_exception(refusal.value))


def test_a_warning_is_spelled_out_even_with_a_file_name_that_is_not_utf8(capsys):
    stderr_console().print(f"left out {NAME}, caf\udce9 and 猫 [bold]", soft_wrap=True)
    assert capsys.readouterr().err == f"left out {SHOWN}, caf\\udce9 and 猫 [bold]\n"
