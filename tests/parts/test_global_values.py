"""Every stage meets the user's global values as they were when their digest was taken."""

import copy
import os
import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import CPU, of_kind, plan_for, run_without_ray, stop_halfway
from torch import nn

from fsray import InputError
from fsray.engine.execute import Order, execute
from fsray.fewshot import register
from fsray.fewshot.stages import job
from fsray.parts.code import Code
from fsray.store.store import Store

HEADING = """
import copy
import numpy as np
import torch
from torch import nn
from fsray import register

torch.manual_seed(0)
LAYER = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
START = torch.rand(4, 3, 3, 3)
RANDOM = np.random.default_rng(0)
CALLS = [0]

def pooled(layer):
    return nn.Sequential(layer, nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())

def from_weights(weights):
    layer = nn.Conv2d(3, 4, 3)
    layer.weight = nn.Parameter(weights)
    return pooled(layer)

class Holder:
    layer = LAYER
"""
BACKBONE = "@register.backbone\ndef mine():\n    "
HEAD = "@register.head\ndef mine(support, labels, query):\n    "
NOISE = "return torch.as_tensor(RANDOM.random((len(query), 3)))"
CHANGING = {
    "a layer": BACKBONE + "return pooled(LAYER)",
    "a class's layer": BACKBONE + "return pooled(Holder.layer)",
    "a tensor": BACKBONE + "return from_weights(START)",
    "a generator": BACKBONE + "return from_weights(START * RANDOM.random())",
    "a head's generator": HEAD + NOISE,
    "a head's count": HEAD + "CALLS[0] += 1\n    return query[:, :3] + CALLS[0] * START[0, 0, 0]",
}
COPIED_LAYER = BACKBONE + "return pooled(copy.deepcopy(LAYER))"


@pytest.fixture
def define(tmp_path):
    def define(part):
        (file := tmp_path / "mine.py").write_text(f"{HEADING}\n{part}\n")
        names = runpy.run_path(str(file), run_name="mine")
        return names, {"backbone" if part.startswith(BACKBONE) else "method": "mine"}

    return define


def contents(plan, store):
    return [[Store(store).get(key).content for key in cell.lineage] for cell in plan.cells]


@pytest.mark.parametrize("part", CHANGING.values(), ids=CHANGING)
def test_a_seed_gives_alone_what_it_gives_after_others(part, define, data, tmp_path):
    after = run_without_ray(data, tmp_path / "a", define(part)[1] | {"seed": [0, 1, 2]})
    alone = run_without_ray(data, tmp_path / "b", define(part)[1] | {"seed": 2})
    assert after.cells[2].node.key == alone.cells[0].node.key
    assert contents(after, tmp_path / "a")[2] == contents(alone, tmp_path / "b")[0]


@pytest.mark.parametrize("method", ["baseline", "adabn", "protonet", "startup"])
def test_a_layer_at_the_top_of_a_file_trains_like_a_copy_of_it(method, define, data, tmp_path):
    def results(part):
        return contents(
            run_without_ray(data, tmp_path, define(part)[1] | {"method": method}), tmp_path
        )

    assert results(CHANGING["a layer"]) == results(COPIED_LAYER)


def test_planning_and_running_leave_the_users_own_objects_alone(data, tmp_path):
    layer = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

    @register.backbone
    class Mine(nn.Sequential):
        def __init__(self):
            super().__init__(layer, nn.AdaptiveAvgPool2d(2), nn.Flatten())

    before, method = copy.deepcopy(layer.state_dict()), Mine.__init__
    run_without_ray(data, tmp_path, {"backbone": "Mine", "source": ["base", "none"]})
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert Mine.__init__ is method


def test_the_parts_of_a_stage_share_their_classes_and_values(data, tmp_path):
    seen = {"passes": 0}

    @register.norm
    class Counting(nn.BatchNorm2d):
        def __init__(self, channels):
            super().__init__(channels)

        def forward(self, maps):
            seen["passes"] += 1
            return super().forward(maps)

    @register.training
    def looking(model, images, labels):
        seen["passes"] = 0
        logits = model(images)
        counts = {"passes": seen["passes"]}
        counts["layers"] = sum(isinstance(each, Counting) for each in model.modules())
        return {"loss": nn.functional.cross_entropy(logits, labels), **counts}

    plan = run_without_ray(data, tmp_path, {"norm": "Counting", "method": "looking"})
    curves = Store(tmp_path).get(of_kind(plan, "pretrain")[0].key).manifest.curves
    assert curves["passes"] == curves["layers"] == [12, 12]


def test_a_module_and_its_functions_keep_one_set_of_globals(tmp_path, monkeypatch):
    text = "WIDTH = 4\ndef width(): return WIDTH\ndef widen():\n  global WIDTH\n  WIDTH += 1\n"
    (tmp_path / "beside_mine.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    helper = __import__("beside_mine")
    monkeypatch.setitem(sys.modules, "beside_mine", sys.modules.pop("beside_mine"))

    def part():
        before, helper.WIDTH = helper.WIDTH, 16
        helper.widen()
        return before, helper.width(), helper.WIDTH

    code = Code.of(part)
    assert code.copy()() == code.copy()() == (4, 17, 17)
    assert helper.WIDTH == 4


def test_a_data_set_gives_alone_what_it_gives_after_another(data, tmp_path):
    def last_key(sides):
        random = np.random.default_rng(0)

        @register.dataset
        def noise(side: int = 8):
            return [
                (random.integers(256, size=(side, 8), dtype=np.uint8), i % 4) for i in range(60)
            ]

        return plan_for(data, tmp_path, {"target": "noise", "noise.side": sides}).cells[-1].node.key

    assert last_key([8, 9]) == last_key([9])


def test_torchs_switches_do_not_outlive_the_part_that_set_them(data, tmp_path):
    @register.head
    def hasty(support, labels, query):
        torch.set_float32_matmul_precision("medium")
        torch.backends.mkldnn.enabled = False
        return query[:, :3]

    run_without_ray(data, tmp_path, {"method": "hasty"})
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.backends.mkldnn.enabled


def test_a_data_set_that_changes_what_two_parts_share_is_refused(data, tmp_path):
    random = np.random.default_rng(0)

    @register.backbone
    def drawn():
        return nn.Sequential(
            nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, random.integers(4, 9))
        )

    @register.head
    def first(support, labels, query):
        return query[:, :3]

    @register.dataset
    def noise():
        os.getenv("HOME")  # so it cannot be copied
        return [(random.integers(256, size=(8, 8), dtype=np.uint8), i % 4) for i in range(60)]

    with pytest.raises(InputError, match=r"drawn reads was changed .* a value of its own"):
        plan_for(data, tmp_path, {"backbone": "drawn", "method": "first", "target": "noise"})


@pytest.mark.parametrize(
    ("name", "kind", "goes_on"),
    [
        ("a layer", "pretrain", True),
        ("a generator", "pretrain", True),
        ("a head's generator", "evaluate", False),
    ],
)
def test_a_kill_changes_no_result(name, kind, goes_on, define, data, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    plan = run_without_ray(data, tmp_path, define(CHANGING[name])[1] | {"episodes": 20})
    store, (node,), shares = Store(tmp_path), of_kind(plan, kind), []
    whole = store.get(node.key).content
    store.withdraw(node.key)
    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(node), store, CPU, progress=stop_halfway)
    assert execute(Order.of(node), store, CPU, progress=shares.append).content == whole
    assert (0.5 not in shares) == goes_on
