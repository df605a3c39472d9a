"""fsray as a user installs it: outside the checkout, and into an environment that already has the
oldest libraries that it takes. Needs a registry."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from helpers import as_options

pytestmark = pytest.mark.installed

ROOT = Path(__file__).parents[1]
ONLINE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
REDUCED = {"norm": "fn", "method": "adabn", "target": "digits", "seed": 0, "train.epochs": 1}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [each for name in ("clip", "dicom") for each in PROJECT["optional-dependencies"][name]]
TOOLS = ["ipykernel", "nbclient", "moto[server]", "pytest", "pytest-xdist", "transformers"]
CORE_TESTS = [
    *(f"tests/{name}" for name in ("cli", "released", "report", "results", "stats", "store")),
    *(f"tests/fewshot/{name}" for name in ("data", "results")),
    *(f"tests/fewshot/methods/test_{name}.py" for name in ("clip", "heads", "learners")),
    *(f"tests/fewshot/models/test_{name}.py" for name in ("checkpoints", "derivatives", "models")),
    *("tests/parts/test_digests.py", "tests/tracking/test_tracking.py"),
    "tests/search/test_trials.py",
    "--ignore=tests/report/test_rendering.py",
    *("-m", ""),  # the slow ones too
    # These take a minute, and use no library.
    "--ignore=tests/results/test_replacement.py",
    # Of the old output folders, those with a search: the others call no library in another way.
    *("-k", "not test_upgrade or search or noise"),
]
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


def floors(*requirements):
    return [re.sub(r">=([^,]*).*", r"==\1", each) for each in requirements]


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
def environment_with(tmp_path_factory):
    """Makes an environment, and gives the folder of its commands. They all share their files."""
    folder = tmp_path_factory.mktemp("environments")
    call(folder, sys.executable, "-m", "pip", "install", "--target", "uv", "uv", env=ONLINE)

    def make(name, *packages):
        call(folder, sys.executable, "-m", "venv", name)
        into = "--python", f"{name}/bin/python", "--cache-dir", "cache"
        call(folder, folder / "uv/bin/uv", "pip", "install", *into, *packages, env=ONLINE)
        return folder / name / "bin"

    yield make
    shutil.rmtree(folder)  # gigabytes


@pytest.fixture(scope="module")
def oldest(environment_with):
    """The folder of its commands, and the packages that it has before fsray comes."""
    bin = environment_with("oldest", *floors(*PROJECT["dependencies"], *EXTRAS), *TOOLS)
    return bin, packages_of(bin)


@pytest.fixture(scope="module")
def bin(oldest, wheel):
    bin, _ = oldest
    call(wheel.parent, bin / "pip", "install", wheel, env=ONLINE)
    return bin


def packages_of(bin):
    return set(call(bin, bin / "pip", "list", "--format", "freeze").split())


def run_notebook(bin, file):
    """Gives what each of its cells of code showed."""
    call(file.parent, bin / "jupyter-execute", "--inplace", file)
    cells = json.loads(file.read_text())["cells"]
    return [cell["outputs"] for cell in cells if cell["cell_type"] == "code"]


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


def test_the_install_replaces_nothing(oldest, bin):
    _, before = oldest
    assert "torch==2.8.0" in before
    assert packages_of(bin) ^ before == {f"fsray=={PROJECT['version']}"}


def test_the_core_tests_pass_with_the_oldest_libraries(bin):
    call(ROOT, bin / "pytest", "--numprocesses", "2", "-p", "no:cacheprovider", *CORE_TESTS)


def test_the_tutorial_ends_with_its_table_as_a_notebook_and_as_a_script(bin, tmp_path):
    notebook = Path(shutil.copy(ROOT / "docs" / "tutorial.ipynb", tmp_path))
    _, *runs, (latex,) = run_notebook(bin, notebook)
    assert len(runs) == 3
    for outputs in runs:
        shown = "".join(outputs[-1]["data"]["text/markdown"])
        assert "\n| occluded |" in shown
        assert "**: Occlusion beats MixStyle. " in shown
        assert "![differences](data:image/png;base64," in shown
    table = "".join(latex["text"])
    assert re.search(r"Occlusion \(ours\) & .*\d\d\.\d\d", table)

    page = (ROOT / "docs" / "tutorial.md").read_text()
    script = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page))
    (tmp_path / "occlusion.py").write_text(script)
    assert call(tmp_path, bin / "python", "occlusion.py").endswith(table)
    summary = json.loads((tmp_path / "fsray-out/occlusion/demo/summary.json").read_text())
    assert not any(each["computed"] for each in summary["stages"].values())


def test_a_study_runs_from_the_wheel(bin, tmp_path):
    run_demo(bin, tmp_path)
    call(tmp_path, bin / "fsray", "new", "mine")
    assert json.loads(call(tmp_path, bin / "python", "mine.py", "--plan", "--json"))["cells"]


def test_a_notebook_runs_its_own_parts_and_sees_their_edits(bin, tmp_path):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [cell | {"source": source} for source in CELLS]
    notebook = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    (tmp_path / "mine.ipynb").write_text(json.dumps(notebook))
    run_notebook(bin, tmp_path / "mine.ipynb")
    assert (tmp_path / "fsray-out/notebook/demo/cells.csv").is_file()


def test_an_install_from_a_git_url_runs_a_study_and_names_the_extras_that_it_lacks(
    environment_with, tmp_path
):
    bin = environment_with("plain", *floors(*PROJECT["dependencies"]))
    call(tmp_path, bin / "pip", "install", f"git+{ROOT.as_uri()}", env=ONLINE)
    run_demo(bin, tmp_path)

    def refusal(*words):
        done = subprocess.run([bin / "fsray", *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode
        return " ".join((done.stdout + done.stderr).split())

    assert "pip install open_clip_torch" in refusal("evaluate", "digits", "--backbone", "clip:a/b")
    for label in ("healthy", "ill"):
        (folder := tmp_path / "scans" / label).mkdir(parents=True)
        (folder / f"{label}.dcm").write_bytes(bytes(128) + b"DICM")
    assert "pip install pydicom" in refusal("data", "check", "scans")
