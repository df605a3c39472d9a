"""An archive repeats its study, and tells nothing of its maker."""

import json
import platform
import re
import shlex
import shutil
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, fsray_command, write_image
from synthetic import make_record

from fsray.fewshot.exhibits.presentation import FewShotPresentation
from fsray.fewshot.parts.registry import REGISTRY
from fsray.host.secrets import redact_code
from fsray.report.exhibits import evidence
from fsray.results.anonymity import Anonymiser
from fsray.results.folder import write_results
from fsray.results.record_files import read_record
from fsray.running.study_code import recipe_of
from fsray.study.task import default_task

STUDY = """
import json, os, sys
from pathlib import Path

import numpy as np

from fsray import Range, Search, Study, register

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "lib"))
from kept_apart import distances

GITHUB_TOKEN = "sesame-1234"
LOGIN = Path(__file__).with_name("token.txt").read_text()
LOGO = len(Path(__file__).with_name("logo.png").read_bytes())
with open(Path(__file__).with_name("size" + ".json")) as file:
    SIZE = json.load(file)


@register.head
def nearest(support, labels, query, lean: float = 0.0, api_key: str = "sesame-5678"):
    scores = -distances(support, labels, query)
    return scores + lean * support.std() * scores.new_tensor(np.load("prior" + ".npy"))


study = Study(
    "mine",
    presets={{"demo": SIZE | {{"method": "nearest", "target": "{data}/novel"}}}},
    search=Search({{"nearest.lean": Range(0.0, 1.0)}}, trials=2, scored_on="base"),
)
"""
MODULE = """
import torch

def distances(support, labels, query):
    means = torch.stack([support[labels == each].mean(0) for each in labels.unique()])
    return torch.cdist(query, means)
"""


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(FewShotPresentation, "exhibits", lambda _: [evidence.differences_table])


def test_an_archive_repeats_its_study_and_names_no_login_path_or_host(data, tmp_path, monkeypatch):
    project, here = tmp_path / "project", ["--data", data, "--in-process"]
    for name, text in {
        "code/mine.py": STUDY.format(data=data),
        "code/size.json": json.dumps(TINY | {"source": "none"}),
        "code/token.txt": "sesame-9012",
        "lib/kept_apart.py": MODULE,
    }.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    write_image(project / "code/logo.png")
    np.save(project / "prior.npy", [1.0, 0, 0])
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(platform, "node", lambda: "alices-laptop")
    ran = fsray_command("run", "code/mine.py", "--set", "seed=0,1", *here)
    assert ran.exit_code == 0, ran.output

    def trials_done(lean):
        np.save(project / "prior.npy", [lean, 0, 0])
        planned = fsray_command("run", "code/mine.py", "--data", data, "--plan", "--json")
        return json.loads(planned.stdout)["searches"][0]["done"]

    assert [trials_done(2.0), trials_done(1.0)] == [0, 2]
    (project / "code/mine.py").write_text("edited since")
    first = project / "fsray-out/mine/demo"
    (first / ".lock").unlink()
    before = sorted(first.rglob("*"))
    archived = fsray_command("archive", "mine", sent := tmp_path / "sent.zip")
    assert sorted(first.rglob("*")) == before  # so the folder may be read-only
    assert re.findall(r"It lacks (\S+),", archived.stderr) == ["logo.png", "token.txt"]

    with zipfile.ZipFile(sent) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
        archive.extractall(unpacked := tmp_path / "unpacked")
    private = f"sesame|alices-laptop|{re.escape(str(tmp_path.parent))}".encode()
    assert [name for name, content in files.items() if re.search(private, content)] == []
    assert [name for name, each in files.items() if b"torch.cdist" in each] == [
        "study/kept_apart.py"
    ]
    assert {name for name in files if not name.startswith("results/")} == {
        *("README.md", "settings.json", "versions.json", "inputs.json", "prior.npy"),
        *("study/mine.py", "study/kept_apart.py", "study/size.json"),
    }
    assert fsray_command("report", sent).exit_code == 0
    assert (tmp_path / "sent/cells.csv").read_bytes() == files["results/cells.csv"]

    for name in ("token.txt", "logo.png"):
        shutil.copy(project / "code" / name, unpacked / "study")
    monkeypatch.chdir(unpacked)
    shutil.rmtree(project / "lib")
    del sys.modules["kept_apart"]
    REGISTRY.clear()
    (command,) = re.findall("fsray (run .*) --data DIR", files["README.md"].decode())
    repeated = fsray_command(*shlex.split(command), *here)
    del sys.modules["kept_apart"]
    assert repeated.exit_code == 0, repeated.output
    old, new = read_record(first), read_record(unpacked / "fsray-out/mine/demo")
    assert new.searches[0].trials[1].times == old.searches[0].trials[1].times
    assert new.cells[0].settings["nearest.lean"] == old.searches[0].best.point["nearest.lean"]
    pd.testing.assert_series_equal(new.episodes["accuracy"], old.episodes["accuracy"])


def test_the_pictures_in_a_record_do_not_reach_an_archive(tmp_path):
    folder, file = write_results(make_record(), tmp_path / "demo").folder, tmp_path / "a.zip"
    content = json.loads((folder / "record.json").read_text())
    (folder / "record.json").write_text(json.dumps(content | {"pictures": {"a": "iVBORw0KGg"}}))
    write_image(folder / "figures/mistakes.png")
    assert fsray_command("archive", folder, file).exit_code == 0
    with zipfile.ZipFile(file) as archive:
        assert b"iVBORw0KGg" not in archive.read("results/record.json")
        assert not any("mistakes" in name for name in archive.namelist())


@pytest.mark.parametrize(
    ("name", "then", "now", "lack", "packed"),
    [
        ("prior.json", "[1]", "[1]", "", b"[1]"),
        (
            "prior.json",
            "[1]",
            "[2]",
            "prior.json, which the code reads and which has changed",
            None,
        ),
        ("isic/patients.json", "[1]", "[1]", "patients.json, which the code reads and", None),
        ("ids.json", '["/m/01g"]', '["/m/01g"]', "a path in study/ids.json", b'["01g"]'),
    ],
)
def test_a_file_is_packed_as_it_was_read_or_the_archive_says_why_not(
    name, then, now, lack, packed, tmp_path
):
    (tmp_path / "isic").mkdir()  # a target's folder
    (tmp_path / "mine.py").write_text(f"NAME = {name!r}")
    (tmp_path / name).write_text(then)
    record, recipe = (
        make_record(),
        recipe_of(tmp_path / "mine.py", {}, {"preset": "demo"}, default_task()),
    )
    write_results(
        replace(record, heading=replace(record.heading, recipe=recipe)), tmp_path / "demo"
    )
    (tmp_path / name).write_text(now)
    said = fsray_command("archive", tmp_path / "demo", tmp_path / "a.zip").stderr
    assert lack in said if lack else not said
    member = zipfile.Path(tmp_path / "a.zip", f"study/{name}")
    assert (member.read_bytes() if member.exists() else None) == packed


def test_an_archive_says_what_it_lacks_and_replaces_no_file(tmp_path):
    folder, file = write_results(make_record(), tmp_path / "demo").folder, tmp_path / "a.zip"
    assert "It lacks the study's file" in fsray_command("archive", folder, file).stderr
    before = file.read_bytes()
    for name, cause in (("a.zip", "exists"), ("a.tar", "ends in .zip")):
        refused = fsray_command("archive", folder, tmp_path / name)
        assert (refused.exit_code, cause in refused.stderr) == (2, True)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (None, "Cannot read the archive"),
        (["notes.txt"], "has no record.json"),
        (["a/record.json", "b/record.json"], "several results"),
        (["record.json", "episodes.parquet"], "damaged"),
    ],
)
def test_a_file_that_is_no_archive_is_refused(members, cause, tmp_path):
    (file := tmp_path / "a.zip").write_text("cut short")
    if members:
        with zipfile.ZipFile(file, "w") as archive:
            for name in members:
                archive.writestr(name, "text")
    refused = fsray_command("report", file)
    assert (refused.exit_code, cause in refused.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == [file]


def test_a_recipe_has_no_command_that_would_run_another_grid():
    flags = {"preset": "demo", "tune": None}
    assert recipe_of(None, {"seed": range(2)}, flags, default_task()).options == [
        *("--preset", "demo", "--set", "seed=0,1")
    ]
    assert recipe_of(None, {"norm": {"fn": {"train.lr": 0.1}}}, flags, default_task()).options == []


@pytest.mark.parametrize(
    "line",
    [
        'uri = "postgresql://SECRET:SECRET@host/db"',
        'f(password="SECRET", token=None)',
        'timm.create_model(name, token="SECRET")',
        'GITHUB_TOKEN: str = "SECRET"',
        'os.environ["WANDB_API_KEY"] = "SECRET"',
        'os.environ.setdefault("WANDB_API_KEY", "SECRET")',
        'parser.add_argument("--hf-token", default="SECRET")',
        "wandb.login(key='SECRET')",
        'headers = {"Authorization": "Bearer SECRET"}',
        'login = {"client_secret": "SECRET"}',
        'os.system("NEPTUNE_API_TOKEN=SECRET python upload.py")',
        'login("hf_SECRET")  # or ghp_SECRET',
    ],
)
def test_a_login_in_code_is_masked(line):
    masked = re.sub(r"(hf_|ghp_|SECRET:)?SECRET", "***", line)
    assert redact_code(line.replace("SECRET", "0a1b2c3d4e5f6a7b8c9d0e1f")) == masked


def test_a_login_in_a_settings_file_or_the_environment_is_masked(monkeypatch):
    monkeypatch.setenv("COMET_API_KEY", "open-sesame")
    text = "lr: 0.1\napi_key: abc\nnote: open-sesame\n"
    assert redact_code(text, is_python=False) == 'lr: 0.1\napi_key: "***"\nnote: ***\n'


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('DATA = Path("/home/alice/my data/cells")', 'DATA = Path("cells")'),
        ('f"/scratch/alice/runs/{name}"  # see ~/notes/a.txt.', 'f"runs/{name}"  # see a.txt.'),
        ('HOME = "/home/alice"', 'HOME = "home"'),
        ('study.run(tracking_uri="http://lab-server:5000")', 'study.run(tracking_uri="")'),
        ('ROOT + "/a/b.json", f"{ROOT}/a/b", "https://arxiv.org/abs/1", a/b/c, "/dev/null"', None),
        ('pool(token="cls", key="balanced_accuracy", cls_token="encoder.cls_token"), a @ b', None),
        ("f(token=token, password=given)", None),
    ],
)
def test_code_loses_its_absolute_paths_and_nothing_else(code, expected):
    assert Anonymiser(make_record(), {}).file("mine.py", code).decode() == (expected or code)
