"""fsray as a user installs it: in a new environment, outside the checkout. Needs a registry."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import as_options

pytestmark = pytest.mark.installed

ROOT = Path(__file__).parents[1]
ONLINE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
REDUCED = {"norm": "fn", "method": "adabn", "target": "digits", "seed": 0, "train.epochs": 1}
CELLS = [
    """
import torch
from fsray import Study, register
from fsray.presets import DEMO

class Flat(torch.nn.Flatten):
    def forward(self, images):
        return shrink(super().forward(images))

def shrink(features):
    return features

@register.backbone
def pixels():
    return Flat()

settings = {**DEMO, "source": "none", "backbone": "pixels", "method": "centroid"}
study = Study("notebook", presets={"demo": settings})
first = study.run(workers=1).cells["accuracy"][0]
assert first > 70
assert study.plan()["stages"]["evaluate"]["cached"] == 1
""",
    """
def shrink(features):
    return features[:, 100:102]

assert study.run(workers=1).cells["accuracy"][0] < first - 20
""",
]


def call(folder, *words, env=None):
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, env=ONLINE)
    return next(folder.glob("fsray-*.whl"))


@pytest.fixture(scope="module")
def bin(wheel):
    call(wheel.parent, sys.executable, "-m", "venv", "venv")
    call(wheel.parent, "venv/bin/pip", "install", "--no-compile", wheel, env=ONLINE)
    yield wheel.parent / "venv" / "bin"
    call(wheel.parent, "rm", "-rf", "venv")  # gigabytes


def run_demo(bin, folder):
    options = [*as_options(REDUCED), "--json"]
    summary = json.loads(call(folder, bin / "fsray", "run", "ablation_affines", *options))
    assert summary["cells"] == {"finished": 2, "failed": 0}
    assert (folder / "fsray-out/ablation_affines/demo/report.html").is_file()
    home = call(folder, bin / "python", "-c", "import fsray; print(fsray.__file__)")
    assert Path(home.strip()).is_relative_to(bin.parent)


def test_the_wheel_has_every_file_of_the_package_and_the_studies(wheel):
    tracked = call(ROOT, "git", "ls-files", "fsray", "studies").split()
    expected = {name if name.startswith("fsray/") else f"fsray/{name}" for name in tracked}
    assert {"fsray/py.typed"} < expected <= set(zipfile.ZipFile(wheel).namelist())


def test_a_study_runs_from_the_wheel(bin, tmp_path):
    run_demo(bin, tmp_path)
    call(tmp_path, bin / "fsray", "new", "mine")
    assert json.loads(call(tmp_path, bin / "python", "mine.py", "--plan", "--json"))["cells"]


def test_a_notebook_runs_its_own_parts_and_sees_their_edits(bin, tmp_path):
    call(tmp_path, bin / "pip", "install", "--no-compile", "ipykernel", "nbclient", env=ONLINE)
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [cell | {"source": source} for source in CELLS]
    notebook = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    (tmp_path / "mine.ipynb").write_text(json.dumps(notebook))
    call(tmp_path, bin / "jupyter-execute", "mine.ipynb")
    assert (tmp_path / "fsray-out/notebook/demo/cells.csv").is_file()


def test_a_study_runs_after_an_install_from_a_git_url(bin, tmp_path):
    call(tmp_path, bin / "pip", "uninstall", "--yes", "fsray", env=ONLINE)
    call(tmp_path, bin / "pip", "install", f"git+{ROOT.as_uri()}", env=ONLINE)
    run_demo(bin, tmp_path)
