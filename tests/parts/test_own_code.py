"""A user's files: which edits change a key, and how their code reaches the workers."""

import json
import linecache
import os
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    BRIEF,
    TINY,
    accuracies,
    fsray_command,
    plan_for,
    run_without_ray,
)

from fsray import load_runs
from fsray.fewshot.parts.registry import REGISTRY

HELPERS = """
from torch import nn

GAIN = 1.0


class Scaled(nn.GroupNorm):
    def forward(self, maps):
        return GAIN * super().forward(maps)


def distances(one, other):
    return (one[:, None] - other).square().sum(dim=2)


def unused():
    return 0
"""
PARTS = '''
import numpy as np
import torch
from torch import nn

import beside
from beside import Scaled
from fsray import Range, Search, Study, register


@register.backbone
def shallow(width: int = 4):
    layers = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten())


@register.norm("gn")
def group_norm(channels, groups: int = 2):
    return Scaled(groups, channels)


@register.head
def nearest(support, labels, query, heat: float = 1.0):
    """A vote."""
    votes = (-heat * beside.distances(query, support)).softmax(dim=1)  # by distance
    return votes @ torch.nn.functional.one_hot(labels).float()


@register.dataset
def noise(classes: int = 4):
    for label in range(classes):
        for _ in range(12):
            yield np.random.randint(40 * label, 40 * label + 99, (8, 8, 3), np.uint8), label
'''
AXES = {"backbone": "shallow", "norm": ["bn", "gn"], "method": ["baseline", "nearest"]}


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes the two files with some text replaced, and runs them as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def define(old="", new="", more=""):
        assert old in HELPERS + PARTS
        for name, text in (("beside.py", HELPERS), ("mine.py", PARTS + more)):
            (tmp_path / name).write_text(text.replace(old, new))
        sys.modules.pop("beside", None)
        linecache.clearcache()
        return runpy.run_path(str(tmp_path / "mine.py"), run_name="mine")

    yield define
    sys.modules.pop("beside", None)


def keys(data, store):
    plan = plan_for(data, store, AXES | {"target": "noise"})
    return {f"{cell.axes['norm']} {cell.axes['method']}": cell.node.key for cell in plan.cells}


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("# by distance", "# another remark\n\n", []),
        ("A vote.", "Votes.", []),
        ("return 0", "return 1", []),
        ("import numpy as np\n", "import numpy as np\n\nEXTRA = 1\n", []),
        ("for _ in range(12)", "for number in range(6 + 6)", []),
        ("-heat *", "-2 * heat *", ["bn nearest", "gn nearest"]),
        (".square()", ".abs()", ["bn nearest", "gn nearest"]),
        ("heat: float = 1.0", "heat: float = 2.0", ["bn nearest", "gn nearest"]),
        ("GAIN = 1.0", "GAIN = 0.5", ["gn baseline", "gn nearest"]),
        ("GAIN * super", "GAIN + super", ["gn baseline", "gn nearest"]),
        ("nn.ReLU()", "nn.GELU()", ["bn baseline", "bn nearest", "gn baseline", "gn nearest"]),
        ("+ 99", "+ 98", ["bn baseline", "bn nearest", "gn baseline", "gn nearest"]),
    ],
)
def test_an_edit_changes_the_keys_that_it_bears_on(old, new, changed, define, data, tmp_path):
    define()
    before = keys(data, tmp_path)
    define(old, new)
    after = keys(data, tmp_path)
    assert [name for name in before if before[name] != after[name]] == changed


@pytest.mark.parametrize(
    ("helper", "use"),
    [
        ("def one(): return 1", "getattr(beside, 'one')()"),
        ("def one(): return 1", "{'a': beside}['a'].one()"),
        ("def beside(): return 1", "beside.beside()"),
        ("import pydantic\nclass Sizes(pydantic.BaseModel):\n  w: int = 1", "beside.Sizes().w"),
        ("class One:\n  def __new__(cls): return 1", "beside.One()"),
        ("def one(): ...\none.value = 1", "beside.one.value"),
        ("import re\nONE = re.compile('1')", "int(beside.ONE.pattern)"),
        ("import enum\nE = enum.Enum('E', 'a b c')\nS = {E.a, E.b, 1}", "len(beside.S)"),
    ],
)
def test_an_edit_is_seen_however_the_code_is_reached(helper, use, define, data, tmp_path):
    def key(helper):
        more = f"@register.head\ndef odd(s, y, q): return q[:, :3] * {use}"
        define("def unused():", f"{helper}\ndef unused():", more)
        return plan_for(data, tmp_path, {"method": "odd"}).cells[0].node.key

    assert key(helper) == key(helper) != key(helper.replace("1", "2"))


def test_the_key_follows_the_code_that_runs_and_not_a_file_edited_since(define, data, tmp_path):
    define(".square()", ".abs()")
    edited = keys(data, tmp_path)
    define()
    (tmp_path / "beside.py").write_text(HELPERS.replace(".square()", ".abs()"))
    assert keys(data, tmp_path)["bn nearest"] != edited["bn nearest"]


def test_a_value_changed_after_registering_changes_the_key(define, data, tmp_path):
    define()
    before = keys(data, tmp_path)
    sys.modules["beside"].GAIN = torch.tensor(2.0)
    assert keys(data, tmp_path)["gn baseline"] != before["gn baseline"]


def test_registering_leaves_other_keys_alone(define, data, tmp_path):
    before = plan_for(data, tmp_path).cells[0]
    define()
    after = plan_for(data, tmp_path).cells[0]
    assert after.node.key == before.node.key


STUDY = f"""
study = Study(
    "mine",
    presets={{"demo": {TINY | BRIEF | AXES | {"target": "noise"}}}},
    search=Search({{"nearest.heat": Range(0.1, 2.0)}}, arm={{"method": "nearest", "norm": "gn"}},
                  trials=2, scored_on="novel"),
)
if __name__ == "__main__":
    import os
    study.plan(data=os.environ["FSRAY_DATA"])
    os.rename(beside.__file__, beside.__file__ + ".gone")  # as on a node that never had it
    study.main()
"""


@pytest.mark.slow
def test_parts_reach_the_workers_and_results_open_without_them(define, data, tmp_path):
    define(more=STUDY)

    def run():
        command = [sys.executable, "-B", "mine.py", "--json", "--workers", "1"]
        env = os.environ | {"FSRAY_DATA": str(data)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + done.stdout
        return json.loads(done.stdout)

    assert run()["cells"] == {"finished": 4, "failed": 0}
    out = tmp_path / "fsray-out"
    cells = pd.read_csv(out / "mine/demo/cells.csv")
    here = run_without_ray(data, tmp_path / "here", AXES | {"target": "noise"})
    np.testing.assert_allclose(cells["accuracy"][:3], accuracies(here, tmp_path / "here")[:3])

    define("def unused", "def renamed", STUDY)
    assert all(count["computed"] == 0 for count in run()["stages"].values())
    REGISTRY.clear()
    assert fsray_command("report", "--out", out).exit_code == 0
    assert len(load_runs("mine", out=out)) == 4
