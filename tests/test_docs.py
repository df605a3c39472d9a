"""The commands and examples of the README and the manual, page by page and at reduced size.

Those for a cloud are validated, and those of the `small` and `paper` presets are planned.
"""

import importlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests
import timm
import torch
import typer
from helpers import as_options, write_classes
from safetensors.torch import save_file

from fsray.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BIN = Path(sys.executable).parent
REDUCED = {
    **{"train.epochs": 1, "adabn.epochs": 1, "head.epochs": 1, "startup.epochs": 1, "episodes": 2},
    **{"episodic.epochs": 1, "episodic.steps": 2, "startup.lr": 0.01},
}
NARROWED = {
    "ablation_affines": {"norm": ["bn", "fn"], "target": "digits", "shots": 5, "model.width": 4},
    "search_feature_wise": {"search.trials": 3, "seed": 0, "model.width": 4},
}
RUN_REDUCED = f"""
import fsray
def reduced(self, *args, run=fsray.Study.run, set=(), **options):
    fewer = {{"search.trials": 2}} if self.search else {{}}
    results = run(self, *args, set={REDUCED} | fewer | dict(set), **options)
    assert results.finished, results.cells
    return results
fsray.Study.run = reduced
"""
# What stands for the reader's own, or needs what a test has not.
ELSEWHERE = re.compile(
    r"s3://|postgresql://|path/to/|^fsray (serve|data get)|^fsray (ui|report) .*small"
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page) -> Iterator[list[str]]:
    for block in blocks(page, "sh"):
        for line in re.split(r"\n| && ", block.replace("\\\n", " ")):
            if words := shlex.split(re.sub(r"(^| )#.*|[][]", "", line)):
                yield words


def call(folder, *words):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{shlex.join(map(str, words))}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkout after `make run`, with the files that the pages speak of."""
    folder = tmp_path_factory.mktemp("docs")
    for name in ("studies", "benchmarks", "clusters", "cluster.yaml"):
        (folder / name).symlink_to(ROOT / name)
    write_classes(folder / "my_scans", classes=5, images=40)
    write_classes(folder / "data" / "eurosat", classes=5, images=70)

    hub = folder / "hub" / "models--timm--resnet18.a1_in1k"
    for part in (hub / "refs", hub / "snapshots" / ("0" * 40), folder / "checkpoints"):
        part.mkdir(parents=True)
    (hub / "refs" / "main").write_text("0" * 40)
    state = timm.create_model("resnet18").state_dict()
    save_file(state, hub / "snapshots" / ("0" * 40) / "model.safetensors")
    torch.save({"state": state}, folder / "checkpoints" / "399.tar")
    torch.save({"teacher": state}, folder / "checkpoints" / "dino.pth")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("HF_HUB_CACHE", str(folder / "hub"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        run_study(folder, ["python", "studies/ablation_affines.py"], "ablation_affines")
        table = (folder / "fsray-out/ablation_affines/demo/cells.csv").read_text()
        for name in ("runs.csv", "cells.csv"):
            (folder / name).write_text(table)
        yield folder


def run_study(folder, words, name):
    if {"small", "paper", "--plan"} & set(words):
        words = [word for word in words if word != "--download"]
        plan = json.loads(call(folder, *words, "--plan", "--json", "--data", "nothing"))
        assert plan["cells"]
        assert all(re.search("not found|to download", each) for each in plan["problems"])
    else:
        call(folder, *words, *as_options(REDUCED | NARROWED.get(name, {})))


def validate(group, words):
    """Parses the options as the command would, and starts nothing."""
    context = group.make_context(words[0], words[1:2], resilient_parsing=True)
    command = group.get_command(context, words[1])
    if hasattr(command, "get_command"):
        return validate(command, words[1:])
    return command.make_context(words[1], words[2:])


def serve_for_a_moment(folder, words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen([*words, "--port", str(port), "--no-browser"], cwd=folder)
    try:
        for _ in range(1200):
            assert server.poll() is None
            with suppress(requests.ConnectionError):
                assert requests.get(f"http://127.0.0.1:{port}/", timeout=60).ok
                return
            time.sleep(0.2)
        pytest.fail("The UI did not come up.")
    finally:
        for process in (*psutil.Process(server.pid).children(recursive=True), server):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def follow(folder, words):
    line = shlex.join(words)
    study = next((word for word in words if re.fullmatch(r"(studies/)?\w+\.py", word)), None)
    match words:
        case [setting, *rest] if "=" in setting:
            follow(folder, rest)
        case ["make", *_]:
            call(ROOT, *words, "--dry-run")
        case ["source" | "pip" | "aws" | "pytest", *rest]:
            named = [word for word in rest if re.match("clusters/|tests/", word)]
            assert all((ROOT / each).exists() for each in named)
        case ["ray" | "sbatch", *rest]:
            assert (folder / next(e for e in rest if e.endswith((".yaml", ".sbatch")))).is_file()
            if words[0] == "ray":
                validate(importlib.import_module("ray.scripts.scripts").cli, words)
            if study:
                options = [word for word in words[words.index(study) + 1 :] if word != "--"]
                run_study(folder, ["python", study, *options], "")
        case ["python", script, *_] if script.startswith("benchmarks/"):
            call(folder, "python", script, "--help")
        case ["python", *_]:
            run_study(folder, words, Path(study).stem)
        case ["fsray", "run", name, *_]:
            run_study(folder, words, name)
        case ["fsray", *_] if ELSEWHERE.search(line):
            validate(typer.main.get_command(app), words)
        case ["fsray", "ui", *_]:
            serve_for_a_moment(folder, words)
        case ["fsray", "evaluate", *_]:
            call(folder, *words, "--episodes", "2", "--image-size", "32")
        case ["fsray", *_]:
            call(folder, *words)
        case _:
            pytest.fail(f"No way to try: {line}")


@pytest.mark.docs
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_and_examples_work(page, folder):
    for words in commands(page):
        follow(folder, words)
    examples = [each for each in blocks(page, "python") if "StudyRecord" not in each]
    if examples:
        script = "\n".join([RUN_REDUCED, *examples]).replace("study.main()", "pass")
        script += "\nstudy.run()" * ("Study(" in script and "study.run(" not in script)
        (folder / f"{page.stem}_example.py").write_text(script)
        call(folder, "python", f"{page.stem}_example.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_example_of_a_figure_draws_one(tmp_path):
    from synthetic import make_record

    from fsray.analysis.exhibits import drawing

    (example,) = blocks(ROOT / "docs" / "outputs.md", "python")
    scope = {
        "drawing": drawing,
        "Chart": drawing.Chart,
        "Iterator": Iterator,
        "StudyRecord": object,
    }
    exec(example, scope)
    assert [chart.name for chart in scope["seed_spread"](make_record())] == ["seed_spread"]
